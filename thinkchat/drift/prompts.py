"""What a server reads for a logged request, and what it has cached afterwards."""

import contextlib
import json
from dataclasses import replace
from typing import Any

from thinkchat.core.openai import Json, reasoning_of, text_of
from thinkchat.core.prefill import Prefill
from thinkchat.drift.requestlog import LoggedRequest
from thinkchat.prompt.calls.convention import decoded, with_decoded_arguments
from thinkchat.prompt.dialect import STRUCTURED_FIELDS, THINK_TAGS, Dialect, read_tags
from thinkchat.prompt.template import Template, TemplateRejects
from thinkchat.support.errors import ThinkchatError

_END = "<|end|>"
LISTING = replace(THINK_TAGS, stop=_END)
REPLY_HEADER = "<|assistant|>\n"


def list_tools(tools: list[Any]) -> str:
    return f"<|tools|>\n{_json(tools)}{_END}\n" if tools else ""


def list_message(message: Json) -> str:
    block = list_reasoning(reasoning_of(message))
    return f"<|{message['role']}|>\n{block}{text_of(message)}{list_calls(message)}{_END}\n"


def list_reasoning(reasoning: str | None) -> str:
    return f"{LISTING.opening}{reasoning}{LISTING.closing}" if reasoning else ""


def list_calls(message: Json) -> str:
    functions = (call["function"] for call in message.get("tool_calls") or [])
    pairs = ((function.get("name"), decoded(function.get("arguments"))) for function in functions)
    return "".join(f"<|call|>{name} {_json(arguments)}" for name, arguments in pairs)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def listed(request: LoggedRequest, entries: list[str]) -> tuple[str, str]:
    """As `rendered`, with no template. `entries` are the finished turns, from `list_message`."""
    prompt = turns = list_tools(request.tools) + "".join(entries)
    if request.prefill:
        prefill = _as_prefill(request.prefill)
        start = list_reasoning(prefill.reasoning) + prefill.answer
        prompt += REPLY_HEADER + (start if prefill.closed else LISTING.spell(prefill))
    reply = _whole_reply(request)
    return prompt, turns + list_message(reply) if reply else prompt


def rendered(request: LoggedRequest, template: Template, dialect: Dialect) -> tuple[str, str]:
    """The prompt, and what is cached afterwards, as far as the log shows the reply."""
    prompt = bare = _render(request, template, dialect)
    if request.prefill:
        prefill = _as_prefill(request.prefill)
        if not dialect.reasons:
            prefill = Prefill(answer=text_of(request.prefill))
        if prefill:
            prompt = dialect.header(bare) + dialect.spell(prefill)
    cached = _with_reply(bare, request, template, dialect)
    # A prefill can close a block that the reply, as the log has it, does not show.
    return prompt, prompt if request.prefill and not cached.startswith(prompt) else cached


def _as_prefill(message: Json) -> Prefill:
    return read_tags(Prefill(reasoning_of(message) or "", answer=text_of(message)))


def _whole_reply(request: LoggedRequest) -> Json | None:
    """Some servers repeat a prefill in their reply, and some leave it out."""
    if not (request.reply and request.prefill):
        return request.reply
    prefill = _as_prefill(request.prefill)
    reasoning, answer = reasoning_of(request.reply) or "", text_of(request.reply)
    return request.reply | {
        "reasoning_content": prefill.reasoning + reasoning.removeprefix(prefill.reasoning),
        "content": prefill.answer + answer.removeprefix(prefill.answer),
    }


def _render(
    request: LoggedRequest, template: Template, dialect: Dialect, reply: Json | None = None
) -> str:
    messages = [*request.turns, *([reply] if reply else [])]
    # Servers hand a system message to a template that knows no developer.
    roles = {} if "developer" in template.source else {"developer": "system"}
    messages = [turn | {"role": roles.get(turn["role"], turn["role"])} for turn in messages]
    variables = request.variables | ({"tools": request.tools} if request.tools else {})

    def render(decode: bool) -> str:
        chat = [_for_template(message, dialect, decode) for message in messages]
        return template.render(chat, generate=not reply, day=request.day, variables=variables)

    try:
        with contextlib.suppress(TemplateRejects):
            return render(decode=True)
        return render(decode=False)
    except ThinkchatError as error:
        raise ThinkchatError(f"The request on line {request.line}: {error}") from None


def _for_template(message: Json, dialect: Dialect, decode: bool) -> Json:
    shaped = {key: value for key, value in message.items() if value is not None}
    shaped["content"] = text_of(message)
    reasoning = reasoning_of(message)
    if reasoning is not None and dialect.field not in (None, *STRUCTURED_FIELDS):
        shaped[str(dialect.field)] = reasoning
    if calls := shaped.pop("tool_calls", None):
        shaped["tool_calls"] = list(map(with_decoded_arguments, calls)) if decode else calls
    return shaped


def _with_reply(prompt: str, request: LoggedRequest, template: Template, dialect: Dialect) -> str:
    if not (reply := _whole_reply(request)):
        return prompt
    reasoning, answer = reasoning_of(reply), text_of(reply)
    if reply.get("tool_calls"):
        # Only the template knows how calls are spelled.
        whole = _render(request, template, dialect, reply)
        end = whole.find(dialect.stop, len(prompt)) if dialect.stop else -1
        return (whole if end < 0 else whole[:end]) if whole.startswith(prompt) else prompt
    if dialect.reasons and reasoning:
        start = prompt.removesuffix(dialect.opened) + dialect.opening
        return start + reasoning.strip("\n") + dialect.closing + answer
    if dialect.opened and prompt.endswith(dialect.opened):
        # The block is open, so the log has either the whole turn as text or too little of it.
        return prompt + answer.removeprefix(dialect.opened) if dialect.close in answer else prompt
    return prompt + dialect.direct + answer
