"""From a request in the form of OpenAI's chat API to thinkchat's own, or to a refusal."""

import itertools
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, TypeVar, get_args

import msgspec
from msgspec import Meta, Struct

from thinkchat.backends.protocol import Capabilities
from thinkchat.core.openai import SYSTEM_ROLES, Chat, Json, read_chat
from thinkchat.core.prefill import Prefill, Preset
from thinkchat.core.request import Request, Tools
from thinkchat.core.settings import SEEDS, Alternatives, Sampling, Settings, overlay
from thinkchat.generate.presets import PresetLibrary
from thinkchat.prompt.dialect import Dialect, read_tags
from thinkchat.prompt.template import TemplateRejects
from thinkchat.support import records
from thinkchat.support.errors import Overflow, ThinkchatError, Unsupported
from thinkchat.support.text import counted, one_line

# Claude Code's first line. It changes with each session, and tells the model nothing.
ATTRIBUTION = re.compile(r"(?m)^x-anthropic-billing-header:.*\n*")
_REMINDER = re.compile(r"(?s)\s*(?:<system-reminder>.*?</system-reminder>\s*)*+")
_Checked = TypeVar("_Checked", bound=Struct)
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
_Stop = Annotated[str, Meta(max_length=1000)]
_Name = Annotated[str, Meta(pattern=r"\A[\w.:/-]{1,128}\Z")]
_IN_WORDS = {
    "n": "Only one choice is written: n must be 1",
    "logit_bias": "logit_bias must map token ids to numbers from -100 to 100",
}
_TokenId = Annotated[str, Meta(pattern=r"\A[0-9]{1,9}\Z")]
# Each would change the reply, so that ignoring it would be a lie.
_REFUSED = (
    *("functions", "audio", "grammar"),
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar", "structured_outputs"),
)
BUDGETS = {"minimal": 128, "low": 512, "medium": 2048}  # Any higher effort has none.
# Template arguments that would replace the conversation, or the template itself.
_RESERVED = {
    *("messages", "conversation", "tools", "functions", "chat_template", "tokenize"),
    *("add_generation_prompt", "continue_final_message"),
}


class ApiError(ThinkchatError):
    """A failure that a client is told of. `param` names the request's field that is at fault."""

    sizes: tuple[int, int] | None = None  # Of a prompt that does not fit, and of the context.

    def __init__(
        self, message: str, status: int = 400, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code


def api_error(error: ThinkchatError, remote: bool, context: int | None = None) -> ApiError:
    match error:
        case ApiError():
            return error
        case Overflow():
            # Agents look for these words, and then shorten their history.
            message = f"The request exceeds the available context size. {error}"
            failure = ApiError(message, param="messages", code="context_length_exceeded")
            counts = re.findall(r"\b(\d[\d,]{0,12}) tokens", message)
            size = max((int(count.replace(",", "")) for count in counts), default=0)
            failure.sizes = (size, context) if context and size > context else None
            return failure
        case Unsupported() | TemplateRejects():
            return ApiError(str(error), code="unsupported")
    if not remote:
        # A process that dies is quoted in brackets, and may have been at any client's request.
        return ApiError(re.sub(r"(?s) \(.*\)", "", str(error)), 500)
    from thinkchat.backends.remote.connection import ServerFault

    if isinstance(error, ServerFault) and error.cause == "busy":
        return ApiError(str(error), 503)
    refused = isinstance(error, ServerFault) and error.status in (400, 422)
    return ApiError(str(error), 400 if refused else 502)


class Function(Struct):
    name: _Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Struct):
    function: Function
    type: Literal["function"] = "function"


class AllowedTools(Struct):
    tools: list[Tool]
    mode: Literal["auto", "required"] = "auto"


class ToolChoice(Struct):
    type: Literal["function", "allowed_tools"] = "function"
    function: Function | None = None
    allowed_tools: AllowedTools | None = None


class NamedSchema(Struct):
    schema: dict[str, Any] | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    schema: dict[str, Any] | None = None  # llama.cpp's spelling.


class StreamOptions(Struct):
    include_usage: bool | None = None


class Switches(Struct):
    """The ways to say how much to think, which clients also put in `chat_template_kwargs`."""

    enable_thinking: bool | None = None
    reasoning_effort: Effort | None = None
    # These come in many shapes, and one that is not known is no error.
    thinking: Any = None  # Anthropic's and DeepSeek's.
    reasoning: Any = None  # OpenRouter's.
    think: Any = None  # Ollama's.

    @property
    def effort(self) -> str | None:
        said: list[Any] = [self.enable_thinking, self.reasoning_effort]
        for value in self.thinking, self.reasoning, self.think:
            keys = "type", "enabled", "effort"
            said += map(value.get, keys) if isinstance(value, dict) else [value]
        if any(value is False or value in ("disabled", "none") for value in said):
            return "none"
        return next((value for value in said if value in get_args(Effort)), None)

    @property
    def budget(self) -> int | None:
        tokens = self.thinking.get("budget_tokens") if isinstance(self.thinking, dict) else None
        return tokens if isinstance(tokens, int) and tokens >= 0 else None


class Body(Switches, kw_only=True):
    messages: Annotated[list[Any], Meta(min_length=1)]
    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: Literal[1] | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repeat_penalty: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    logit_bias: dict[_TokenId, Annotated[float, Meta(ge=-100, le=100)]] | None = None
    logprobs: bool | None = None
    top_logprobs: Alternatives | None = None
    stop: _Stop | Annotated[list[_Stop], Meta(max_length=32)] | None = None
    tools: list[Tool] | None = None
    tool_choice: Literal["none", "auto", "required"] | ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    response_format: ResponseFormat | None = None
    json_schema: dict[str, Any] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    continue_final_message: bool | Literal["content", "reasoning_content"] | None = None
    close_reasoning: bool | None = None


class _Nested(Struct):
    chat_template_kwargs: Switches | None = None


def checked(data: Json, kind: type[_Checked]) -> _Checked:
    try:
        return msgspec.convert(data, kind)
    except msgspec.ValidationError as error:
        place = re.search(r"`\$\.(\w+)|missing required field `(\w+)`$", str(error))
        param = place and (place[1] or place[2])
        raise ApiError(f"{_IN_WORDS.get(param or '', error)}.", param=param) from None


def read_body(data: Json) -> Body:
    """The checked body, whose `reasoning_effort` is what the request asks for in any spelling."""
    body, nested = checked(data, Body), checked(data, _Nested).chat_template_kwargs or Switches()
    if refused := next((name for name in _REFUSED if data.get(name)), None):
        raise ApiError(f"`{refused}` is not supported.", param=refused, code="unsupported")
    effort = "none" if nested.effort == "none" else body.effort or nested.effort
    return msgspec.structs.replace(body, reasoning_effort=effort)


def declaration(tools: Iterable[Json]) -> str:
    """Tells the model of tools that the head of its prompt does not list."""
    lines = (json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    return "\n".join(["From here on, you can also call these functions:", *lines])


@dataclass
class Hints:
    """What a request says, or its adapter has done, that the form of a chat request cannot hold."""

    signatures: set[str] = field(default_factory=set)  # Of the replies that it returns.
    declared: list[str] = field(default_factory=list)  # Tools that its messages declare.
    may_think: bool = True
    side_job: bool = False
    compacts: bool = False
    notices: list[str] = field(default_factory=list)
    repairs: list[str] = field(default_factory=list)  # What was done for the sake of the cache.


@dataclass(frozen=True)
class ParsedRequest:
    """What a client asks for. `own` is the start of the reply that it wrote, and is not sent back.

    `choices` is whatever else the client chose for this one reply, and its thought may show.
    """

    request: Request
    preset: Preset
    own: Prefill
    choices: Json
    notices: tuple[str, ...]
    hints: Hints = field(default_factory=Hints)
    rendered_here: bool = True


class Defaults:
    """What the server was started with. `pinned` is the sampling that no preset overrides.

    After a tool's result, `after_tool` takes the place of any other preset.
    """

    def __init__(
        self,
        settings: Settings,
        preset: Preset,
        pinned: Sampling,
        fields: Mapping[str, str],
        after_tool: Preset | None = None,
    ) -> None:
        self.settings = settings
        self._preset, self._pinned, self._fields = preset, pinned, fields
        self._after_tool = after_tool

    def names(self, model: str) -> list[str]:
        presets = PresetLibrary().presets.values()
        usable = (preset.name for preset in presets if self._fields.keys() >= set(preset.blanks))
        return [model, *(f"{model}@{name}" for name in usable)]

    def read(
        self, body: Body, data: Json, hints: Hints, capabilities: Capabilities
    ) -> ParsedRequest:
        chat = _chat(body, keep_images=not capabilities.no_images)
        own = _own_prefill(chat, body, capabilities.dialect)
        preset = self._named(body.model or "", capabilities.model)
        named = preset.name if preset != self._preset else None
        if self._after_tool and _follows_tool(body.messages):
            preset = self._after_tool
        if hints.side_job:
            preset = Preset(sampling=preset.sampling)
        sampling = overlay(self.settings.sampling, overlay(preset.sampling, self._pinned))
        if own:
            preset = preset.replace(name="", prefill=own)
        notices = [*hints.notices, *_notices(body, chat, capabilities)]
        system, attributed = ATTRIBUTION.subn("", chat.system)
        if attributed:
            hints.repairs.append("the attribution block was left out")
        hints.compacts |= body.tools == [] and chat.messages[-1].role == "user"
        effort, arguments = body.reasoning_effort, _template_args(body, capabilities)
        if hints.side_job or not hints.may_think:
            effort = "none"
        eased = _with_effort(preset, effort, body.budget)
        if not capabilities.no_prefill:
            # A skip is a prefill, since a template's own switch can rewrite the whole prompt.
            preset, effort = eased, None if effort == "none" else effort
        elif eased != preset:
            limit = "thinkchat's own limit for this reasoning effort"
            notices.append(f"{limit} was not applied: {capabilities.no_prefill}")
        settings = self.settings.replace(
            system=system or self.settings.system,
            sampling=overlay(sampling, _sampling(body)),
            logprobs=body.top_logprobs or (0 if body.logprobs else None),
        )
        stops = [body.stop] if isinstance(body.stop, str) else body.stop or []
        request = Request(
            tuple(chat.messages),
            settings,
            preset.prefill,
            tools=_tools(body, data, hints, capabilities),
            schema=_schema(body),
            stops=tuple(filter(None, stops)),
            effort=effort,
            template_args=arguments,
            logit_bias={int(token): by for token, by in (body.logit_bias or {}).items()},
            closes_reasoning=body.close_reasoning is not False,
        )
        choices: Json = {"preset": named, "effort": body.reasoning_effort}
        choices |= {"schema": request.schema, "stops": request.stops or None}
        choices |= {"logit_bias": body.logit_bias or None}
        request = _without_conflicts(request, capabilities)
        return ParsedRequest(
            request, preset, own, choices, tuple(notices), hints, bool(capabilities.builder)
        )

    def _named(self, asked_for: str, model: str) -> Preset:
        """Any name means the one model. It is never looked up, so it cannot name a file."""
        rest = asked_for.removeprefix(model)  # The model's own name can hold an @ too.
        if "@" not in rest:
            return self._preset
        try:
            return PresetLibrary().get(rest.partition("@")[2]).filled(self._fields)
        except ThinkchatError as error:
            raise ApiError(one_line(str(error), 400), 404, "model", "model_not_found") from None


def _chat(body: Body, keep_images: bool) -> Chat:
    try:
        chat = read_chat(body.messages, keep_images)
    except ThinkchatError as error:
        raise ApiError(f"In `messages`, {error}.", param="messages") from None
    if not chat.messages or chat.messages[-1].role == "assistant":
        problem = "The reply needs a user's message or tool results to answer, before any prefill."
        raise ApiError(problem, param="messages")
    return chat


def _follows_tool(messages: list[Json]) -> bool:
    """Whether a tool spoke last. Agents add notes of their own to a result."""
    for message in itertools.dropwhile(_is_reply, reversed(messages)):
        role, content = message["role"].lower(), message.get("content") or ""
        parts = content if isinstance(content, list) else [content]
        texts = (part.get("text") or "" if isinstance(part, dict) else part for part in parts)
        is_note = role == "user" and all(_REMINDER.fullmatch(str(text)) for text in texts)
        if not (is_note or role in SYSTEM_ROLES):
            return role in ("tool", "function")
    return False


def _is_reply(message: Json) -> bool:
    return bool(message["role"].lower() == "assistant")


def _own_prefill(chat: Chat, body: Body, dialect: Dialect | None) -> Prefill:
    reasoning, content = chat.start
    if dialect and dialect.open:
        content = content.replace(dialect.open, "<think>").replace(dialect.close, "</think>")
    if "</think>" in content and "<think>" not in content:  # The template is to open the block.
        reasoning, content = "", f"<think>\n{reasoning}{content}"
    goes_on_with_answer = body.continue_final_message == "content" or bool(reasoning and content)
    closes = goes_on_with_answer and "<think>" not in content
    read = read_tags(Prefill(reasoning, closes, content if content.strip() else ""))
    return read if read.reasoning.strip() else read.replace(reasoning="")


def _notices(body: Body, chat: Chat, capabilities: Capabilities) -> Iterator[str]:
    for kind, count in Counter(chat.left_out).items():
        parts = counted(count, f"{kind} part")
        by_address = kind == "image" and not capabilities.no_images
        why = (
            "Only images in base64 are passed on" if by_address else "The model is given only text"
        )
        yield f"{why}, so {'the model' if by_address else 'it'} saw a placeholder for {parts}."
    if reserved := ", ".join(filter(_is_reserved, body.chat_template_kwargs or ())):
        yield f"Ignored in `chat_template_kwargs`, as thinkchat sets it: {one_line(reserved, 200)}."
    if any(tool.function.strict for tool in body.tools or ()) and not capabilities.enforces_schemas:
        yield "thinkchat enforces `strict` only on the embedded engine: check the arguments."


def _is_reserved(argument: str) -> bool:
    return argument in _RESERVED or argument.endswith(("_token", "special_tokens"))


def _template_args(body: Body, capabilities: Capabilities) -> Json:
    """The switches have become the effort, and are left to a server that takes no prefill."""
    switches = () if capabilities.no_prefill else Switches.__struct_fields__
    given = body.chat_template_kwargs or {}
    return {name: given[name] for name in given if not (name in switches or _is_reserved(name))}


def _with_effort(preset: Preset, effort: str | None, budget: int | None) -> Preset:
    """A prefill or a budget that was chosen by name outranks what a client sends each time."""
    if effort == "none":
        return preset if preset.prefill else preset.replace(prefill=Prefill(closed=True))
    if preset.budget is None and not preset.prefill.closed:
        limits = (limit for limit in (BUDGETS.get(effort or ""), budget) if limit is not None)
        return preset.replace(budget=min(limits, default=None))
    return preset


def _sampling(body: Body) -> Sampling:
    """To llama.cpp's clients, -1 means that there is no limit, or no seed."""
    values = {name: getattr(body, name) for name in Sampling.__struct_fields__}
    if body.max_completion_tokens is not None:
        values["max_tokens"] = body.max_completion_tokens
    if body.repetition_penalty is not None:
        values["repeat_penalty"] = body.repetition_penalty
    for name, meaning in {"max_tokens": None, "seed": None, "top_k": 0}.items():
        values[name] = meaning if values[name] == -1 else values[name]
    values["seed"] = values["seed"] and values["seed"] % SEEDS
    values["max_tokens"] = values["max_tokens"] and min(values["max_tokens"], 2**31 - 1)
    try:
        return records.load(Sampling, values)
    except records.RecordError as error:
        raise ApiError(f"{error}.", param=error.keys[0]) from None


def _tools(body: Body, data: Json, hints: Hints, capabilities: Capabilities) -> Tools | None:
    names = {tool.function.name for tool in body.tools or ()}
    mode, allowed = _tool_choice(body)
    required = mode == "required"
    if required and not names:
        raise ApiError(
            "`tool_choice` demands a call, but there are no `tools`.", param="tool_choice"
        )
    if not names.issuperset(allowed):
        raise ApiError("`tool_choice` asks for a tool that `tools` lacks.", param="tool_choice")
    builder = capabilities.builder
    if not names or (mode == "none" and builder and not builder.takes_tools):
        return None
    if mode == "none":
        hints.repairs.append("the tools stayed in the prompt, although none may be called")
    offered = tuple({"type": "function"} | tool for tool in data["tools"])
    tools = Tools(
        offered,
        required,
        parallel=body.parallel_tool_calls is not False,
        declared=tuple(hints.declared),
        forbidden=mode == "none",
        streamed=bool(body.stream) or mode == "none",  # A forbidden call is stopped at its start.
    )
    if required and len(allowed) == 1:
        return tools.replace(named=allowed[0])
    return tools.replace(allowed=allowed)


def _tool_choice(body: Body) -> tuple[str | None, tuple[str, ...]]:
    """The mode, and the only functions that may be called, if it names any."""
    match body.tool_choice:
        case str() | None as mode:
            return mode, ()
        case ToolChoice("function", function) if function:
            return "required", (function.name,)
        case ToolChoice("allowed_tools", _, limit) if limit and limit.tools:
            return limit.mode, tuple(dict.fromkeys(tool.function.name for tool in limit.tools))
        case ToolChoice("allowed_tools", _, limit) if limit and limit.mode == "auto":
            return "none", ()
    raise ApiError("`tool_choice` names no function.", param="tool_choice")


def _schema(body: Body) -> dict[str, Any] | None:
    form = body.response_format
    if not form or form.type == "text":
        return body.json_schema
    if form.type == "json_schema" and form.json_schema is None and form.schema is None:
        raise ApiError("`response_format` lacks its `json_schema`.", param="response_format")
    schema = form.json_schema.schema if form.json_schema else form.schema
    return {"type": "object"} if schema is None else schema


def _without_conflicts(request: Request, capabilities: Capabilities) -> Request:
    if request.tools and request.tools.required:  # The answer is a call.
        request = request.replace(schema=None)
    dialect = capabilities.dialect
    if dialect and not dialect.reasons:  # There is no thought to skip, steer or end.
        prefill = request.prefill
        if prefill.reasoning and not prefill.closed:
            problem = "This model has no reasoning block, so its reasoning cannot be prefilled."
            raise ApiError(problem, param="messages", code="unsupported")
        return request.replace(prefill=Prefill(answer=prefill.answer))
    return request
