"""Another client's log of chat requests, and what a server reads and caches for each."""

import contextlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime
from functools import partial
from pathlib import Path
from typing import Any

from thinkchat.core.openai import Json, check_message, reasoning_of, text_of
from thinkchat.core.prefill import Prefill
from thinkchat.prompt.calls.convention import decoded, with_decoded_arguments
from thinkchat.prompt.dialect import (
    KEEP_SWITCHES,
    STRUCTURED_FIELDS,
    THINK_TAGS,
    THINKING_ON,
    Dialect,
    read_tags,
)
from thinkchat.prompt.template import Template, TemplateRejects
from thinkchat.support.errors import ThinkchatError
from thinkchat.support.files import (
    MB,
    NESTING_LIMIT,
    TooComplex,
    decode_text,
    explaining,
    parse_json,
    too_deep,
)
from thinkchat.support.text import size_label

LOG_LIMIT = 200 * MB
LINE_LIMIT = 16 * MB
REQUEST_LIMIT = 20_000
_WRAPPERS = ("request", "body", "payload")
_NOT_ASCII = bytes(range(128, 256))
_END = "<|end|>"
LISTING = replace(THINK_TAGS, stop=_END)
REPLY_HEADER = "<|assistant|>\n"
_json = partial(json.dumps, ensure_ascii=False)


@dataclass(frozen=True)
class LoggedRequest:
    """One line of a log. `reply` is the assistant's message, where the log has the response too."""

    line: int
    messages: list[Json]
    tools: list[Any]
    variables: Json
    model: str = ""
    day: date | None = None
    reply: Json | None = None

    @property
    def prefill(self) -> Json | None:
        """A last message of the assistant's is the start of the reply, not a finished turn."""
        *earlier, last = self.messages
        starts_reply = earlier and last["role"] == "assistant" and not last.get("tool_calls")
        return last if starts_reply else None

    @property
    def turns(self) -> list[Json]:
        return self.messages[:-1] if self.prefill else self.messages


class RequestLog:
    """A log's requests. Afterwards, `cut_line` names a last line that was left unfinished."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.cut_line: int | None = None

    def __iter__(self) -> Iterator[LoggedRequest]:
        path, count = self._path, 0
        for line, entry, ended in _lines(_read(path), str(path)):
            if count and not ended and _is_cut_off(entry):
                self.cut_line = line
                break
            if (count := count + 1) > REQUEST_LIMIT:
                raise ThinkchatError(f"{path} has more than {REQUEST_LIMIT:,} requests. Split it.")
            try:
                yield _request(line, _parse(entry, str(path), line), str(path))
            except ValueError as problem:
                raise ThinkchatError(f"{path}, line {line}: {problem}.") from None
        if not count:
            raise ThinkchatError(f"{path} holds no requests.")


def _read(path: Path) -> str:
    """Unlike `read_text`, this takes a file that ends in the middle of a character."""
    with explaining(f"read {path}"), path.open("rb") as file:
        data = file.read(LOG_LIMIT + 1)
    if len(data) > LOG_LIMIT:
        raise ThinkchatError(f"{path} is larger than the limit of {size_label(LOG_LIMIT)}.")
    if json.detect_encoding(data).startswith("utf-8"):
        data = data.rstrip(_NOT_ASCII)  # A whole line of JSON never ends in one of these.
    return decode_text(data, str(path))


def _is_cut_off(entry: str) -> bool:
    try:
        json.loads(entry)
    except (ValueError, RecursionError) as error:
        return entry.startswith("{") and isinstance(error, json.JSONDecodeError)
    return False


def _lines(text: str, name: str) -> Iterator[tuple[int, str, bool]]:
    """Each line that is not blank, with its number and whether a line break ends it."""
    for line, match in enumerate(re.finditer(r"([^\n]*)(\n?)", text), start=1):
        if len(match[1]) > LINE_LIMIT:
            limit = size_label(LINE_LIMIT)
            raise ThinkchatError(f"{name}, line {line}: longer than the limit of {limit}.")
        entry = match[1].lstrip("\ufeff").strip()  # Joined files bring their own BOMs.
        if entry in ("[", "{") and match[2]:
            raise ThinkchatError(
                f"{name}, line {line}: this is indented JSON, but a log has one request on each "
                "line. `jq -c` writes that."
            )
        if entry:
            yield line, entry, bool(match[2])


def _parse(text: str, name: str, line: int) -> Any:
    try:
        value = parse_json(text, name, line)
    except TooComplex:
        raise ThinkchatError(f"{name}, line {line}: nested too deeply, or a huge number.") from None
    if too_deep(value):
        raise ThinkchatError(f"{name}, line {line}: nested more than {NESTING_LIMIT} levels deep.")
    return value


def _request(line: int, entry: Any, name: str) -> LoggedRequest:
    body = _unwrapped(entry, name, line)
    if not isinstance(body, dict) or not isinstance(body.get("messages"), list):
        raise ValueError('not a chat request, which is an object with a "messages" list')
    if not body["messages"]:
        raise ValueError('"messages" is empty')
    for number, message in enumerate(body["messages"], start=1):
        check_message(message, f"message {number}")
    tools, variables = body.get("tools") or [], body.get("chat_template_kwargs") or {}
    if not isinstance(tools, list) or not isinstance(variables, dict):
        raise ValueError('"tools" must be a list, and "chat_template_kwargs" an object')
    variables = _thinking_variables(body) | variables
    model = str(body.get("model", ""))
    messages = body["messages"]
    return LoggedRequest(line, messages, tools, variables, model, _day(entry), _reply(entry))


def _thinking_variables(body: Json) -> Json:
    """What the fields of the various APIs come to in a template."""
    variables: Json = {}
    thinking, reasoning = (
        value if isinstance(value, dict) else {"enabled": value}
        for value in (body.get("thinking"), body.get("reasoning"))
    )
    kind = thinking.get("type")
    said = [kind != "disabled" if isinstance(kind, str) else None, thinking.get("enabled")]
    said += [reasoning.get("enabled"), body.get("enable_thinking"), body.get("think")]
    if switches := [value for value in said if isinstance(value, bool)]:
        variables |= dict.fromkeys(THINKING_ON, switches[0])
    for place in (body, thinking):
        variables |= {name: place[name] for name in KEEP_SWITCHES if place.get(name) is not None}
    if isinstance(effort := body.get("reasoning_effort") or reasoning.get("effort"), str):
        variables["reasoning_effort"] = effort
    return variables


def _unwrapped(entry: Any, name: str, line: int) -> Any:
    """Proxies and batch files put the request under a key, some as a JSON string."""
    while isinstance(entry, dict) and "messages" not in entry:
        entry = next((entry[key] for key in _WRAPPERS if key in entry), None)
        if isinstance(entry, str):
            entry = _parse(entry.replace("\n", " "), name, line)
    return entry


def _reply(entry: Json) -> Json | None:
    try:
        message: Json = entry["response"]["choices"][0]["message"]
    except (KeyError, IndexError, TypeError):
        return None
    check_message(message, "the response")
    return message


def _day(entry: Json) -> date | None:
    stamp = entry.get("timestamp")
    try:
        if isinstance(stamp, int | float):
            return datetime.fromtimestamp(stamp, UTC).date()
        return date.fromisoformat(stamp[:10]) if isinstance(stamp, str) else None
    except (ValueError, OverflowError, OSError):
        return None  # The time is an extra: loggers write it in too many ways to insist on one.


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
