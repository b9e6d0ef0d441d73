"""The fields of a chat-completions request. Those that are not listed here are ignored."""

import re
from typing import Annotated, Any, Literal, get_args

import msgspec
from msgspec import Meta, Struct

from thinkchat.serve.errors import ApiError
from thinkchat.settings import Alternatives

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
_Stop = Annotated[str, Meta(max_length=1000)]
_Name = Annotated[str, Meta(pattern=r"\A[\w.:/-]{1,128}\Z")]
# Each would change the reply, so that ignoring it would be a lie.
_REFUSED = (
    *("logit_bias", "functions", "audio", "grammar"),
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar", "structured_outputs"),
)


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


class _Nested(Struct):
    chat_template_kwargs: Switches | None = None


def read_body(data: Any) -> Body:
    """Its `reasoning_effort` is what the request asks for in any spelling."""
    _refuse_custom_tools(data)
    try:
        body = msgspec.convert(data, Body)
        nested = msgspec.convert(data, _Nested).chat_template_kwargs or Switches()
    except msgspec.ValidationError as error:
        place = re.search(r"`\$\.(\w+)|missing required field `(\w+)`$", str(error))
        param = place and (place[1] or place[2])
        why = "Only one choice is written: n must be 1" if param == "n" else str(error)
        raise ApiError(f"{why}.", param=param) from None
    if refused := next((name for name in _REFUSED if data.get(name)), None):
        raise ApiError(f"`{refused}` is not supported.", param=refused, code="unsupported")
    effort = "none" if nested.effort == "none" else body.effort or nested.effort
    return msgspec.structs.replace(body, reasoning_effort=effort)


def _refuse_custom_tools(data: Any) -> None:
    for param in ("tools", "tool_choice") if isinstance(data, dict) else ():
        given = data.get(param)
        tools = given if isinstance(given, list) else [given]
        if any(isinstance(tool, dict) and tool.get("type") == "custom" for tool in tools):
            problem = "Custom tools are not supported. Offer a function that takes the text."
            raise ApiError(problem, param=param, code="unsupported")
