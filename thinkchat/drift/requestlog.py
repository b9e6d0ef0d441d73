"""Reading another client's log of OpenAI-style chat requests."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, date, datetime
from pathlib import Path
from typing import Any

from thinkchat.core.openai import Json, check_message
from thinkchat.prompt.dialect import KEEP_SWITCHES, THINKING_ON
from thinkchat.support.errors import ThinkchatError
from thinkchat.support.files import MB, NESTING_LIMIT, TooComplex, decode_text, parse_json, too_deep
from thinkchat.support.text import size_label

LOG_LIMIT = 200 * MB
LINE_LIMIT = 16 * MB
REQUEST_LIMIT = 20_000
_WRAPPERS = ("request", "body", "payload")
_NOT_ASCII = bytes(range(128, 256))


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
    try:
        with path.open("rb") as file:
            data = file.read(LOG_LIMIT + 1)
    except OSError as error:
        raise ThinkchatError(f"Cannot read {path}: {error.strerror}.") from None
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
