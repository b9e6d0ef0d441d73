"""Reading a chat reply, and the tool calls that the server renders and parses on that route.

The reasoning may come in a field, in tags, or half in tags. What comes both in the field and in
`content` is kept once. Markup of a call there stays text.
"""

import json
import re
from dataclasses import replace
from typing import Any

from msgspec import Struct

from thinkchat.backends.events import (
    AnswerDelta,
    Called,
    Closed,
    Forming,
    Miscalled,
    ReasoningDelta,
    Rethought,
    TextEvent,
)
from thinkchat.backends.reading import Reading
from thinkchat.backends.remote.chunks import Chunk
from thinkchat.backends.remote.kinds import ChatApi, Continuation
from thinkchat.backends.remote.stream import Json, at, count_at, read_json, records, text_at
from thinkchat.core.messages import Message, ToolCall, Transcript
from thinkchat.core.openai import new_call_id
from thinkchat.core.prefill import Prefill
from thinkchat.core.reply import SentPrompt
from thinkchat.core.request import Tools
from thinkchat.prompt.calls.convention import with_decoded_arguments
from thinkchat.prompt.dialect import KNOWN, THINK_TAGS, Dialect, squashed
from thinkchat.prompt.quoting import Code, is_subject
from thinkchat.support.errors import Unsupported

# Characters. An answer may well begin with the words of a shorter thought.
_SURELY_REPEATED = 120


class ChatReader:
    """The chat route's Reader. `sent` is how any prefill travelled; `echoed` is what comes back."""

    overrun = False

    def __init__(
        self,
        prompt: SentPrompt,
        dialect: Dialect | None,
        prefill: Prefill,
        sent: Continuation | None,
        echoed: Prefill | None = None,
        tools: Tools | None = None,
        model: str = "",
    ) -> None:
        self._prompt, self._prefill, self._sent = prompt, prefill, sent
        opened = bool(dialect and dialect.opened and not dialect.off)
        self._left_open = opened or bool(prefill.reasoning)
        self._guessing = False
        if not (dialect and dialect.open):
            dialect = THINK_TAGS
        # Whether the server's prompt opened the block shows only in what follows.
        self._dialect = replace(dialect, opened="")
        self._openers = (dialect.open, *(known.open for known in KNOWN))
        self._mirror, self._repeat = Mirror(), Repeat(dialect.close)
        self._as_text = bool(sent and sent.as_text)
        echoed = echoed or Prefill()
        self._thought_echo, self._answer_echo = Echo(echoed.reasoning), Echo(echoed.answer)
        self._reading: Reading | None = None
        self._held = ""
        self._closed = prefill.closed
        self._field_used = False
        self._misfiled = False  # Text labelled as reasoning has been passed on as the answer.
        self._rethought = False
        self._events: list[TextEvent] = []
        self._calls, self._details = CallPieces(tools), Details(model)
        self._answered, self._has_tools = [prefill.answer], bool(tools)

    @property
    def thinking(self) -> bool:
        return not self._closed

    @property
    def applied(self) -> bool | None:
        if not self._sent:
            return None
        if self._rethought:
            return False
        echoed = self._thought_echo.seen or (self._answer_echo.seen and not self._prefill.reasoning)
        return True if self._sent.certain or echoed else None

    def feed(self, chunk: Chunk) -> list[TextEvent]:
        if chunk.reasoning:
            self._field(chunk.reasoning)
        if chunk.text:
            self._content(chunk.text)
        for piece in chunk.details or ():
            self._details.add(piece)
        for piece in chunk.calls or ():
            if not self._calls:
                self._flush_start()
            self._close()
            self._calls.add(piece, self._answered)
        if chunk.calls and (call := self._calls.preview()):
            self._events.append(Forming(call))
        events, self._events = self._events, []
        return events

    def finish(self, complete: bool, at_limit: bool = False) -> list[TextEvent]:
        self._flush_start()
        if self._reading:
            self._take(self._reading.finish())
        if complete:  # Otherwise what is held is most likely an echo that was cut short.
            self._emit_reasoning(self._thought_echo.release())
            self._emit_answer(self._answer_echo.release())
            self._events += self._calls.whole(at_limit)
        events, self._events = self._events, []
        return events

    def transcript(self) -> Transcript | None:
        return self._details.transcript() if self._has_tools else None

    async def account(self, cached: int | None) -> SentPrompt:
        return self._prompt

    def _flush_start(self) -> None:
        """Content that was held in case it began a marker, or repeated the thought."""
        if (self._held if self._prefill.answer else self._held.strip()) and not self._reading:
            self._content("", final=True)

    def _field(self, text: str) -> None:
        self._field_used = True
        if self._as_text and self._prefill.closed and not self._reading:
            # The server's parser is waiting for a closing marker that was in the prompt.
            self._misfiled = True
            self._answer(text)
        else:
            self._repeat.thought += squashed(text)
            self._reasoning("field", text)

    def _content(self, text: str, final: bool = False) -> None:
        if not self._reading:
            self._held += text
            self._repeat.content += squashed(text)
            lead = self._held.lstrip()
            markers = *self._openers, self._dialect.close
            in_marker = any(f"{marker} ".startswith(lead) for marker in markers)
            if (in_marker or self._repeat.possible) and not final:
                return
            text, self._held = self._repeat.removed_from(self._held), ""
            self._reading = self._start(lead)
        self._take(self._reading.feed(text))

    def _start(self, lead: str) -> Reading:
        """Where the model stands, judged by the first words of the content."""
        prefill, dialect = self._prefill, self._dialect
        if self._misfiled:  # So the model did think again.
            self._rethought = True
            self._events += [Rethought(), Closed()]
        is_over = self._field_used or prefill.closed
        mentioned = is_over and is_subject(lead.removeprefix(dialect.open))
        if lead.startswith(self._openers) and not mentioned:
            return Reading(dialect, Prefill())
        if prefill.answer or (self._as_text and not self._field_used):
            return Reading(dialect, prefill)
        unsplit = not (self._field_used or lead.startswith(dialect.close))
        self._guessing = unsplit and self._left_open
        return Reading(dialect, Prefill(closed=True), unseen_prompt=unsplit)

    def _take(self, events: list[TextEvent]) -> None:
        for event in events:
            match event:
                case ReasoningDelta(text):
                    self._reasoning("content", text)
                case AnswerDelta(text):
                    self._answer(text)
                case Closed():
                    self._close()
                case Rethought():
                    self._rethought, self._closed = self._prefill.closed, False
                    self._guessing, self._answered = False, []
                    self._events.append(event)

    def _reasoning(self, stream: str, text: str) -> None:
        self._emit_reasoning(self._thought_echo.strip(self._mirror.new_in(stream, text)))

    def _emit_reasoning(self, text: str) -> None:
        if self._prefill.closed and not self._rethought:
            if not text.strip():
                return
            self._rethought, self._closed = True, False
            text = "\n" + text.lstrip("\n") if self._prefill.reasoning else text
        if text:
            self._events.append(ReasoningDelta(text))

    def _close(self) -> None:
        self._emit_reasoning(self._thought_echo.release())
        if not self._closed:
            self._closed = True
            self._events.append(Closed(self._guessing))

    def _answer(self, text: str) -> None:
        if text:
            self._close()
            self._emit_answer(self._answer_echo.strip(text))

    def _emit_answer(self, text: str) -> None:
        if text:
            self._answered.append(text)
            self._events.append(AnswerDelta(text))


class Echo:
    """Holds text back while it repeats the prefill. Servers trim, so whitespace need not match."""

    def __init__(self, prefill: str) -> None:
        self.seen = False
        self._expected = squashed(prefill)
        self._trailing = prefill[len(prefill.rstrip()) :]
        self._matched = 0
        self._held: list[str] = []
        self._watching = bool(self._expected)

    def strip(self, text: str) -> str:
        if not self._watching:
            return text
        self._held.append(text)
        for index, character in enumerate(text):
            if self.seen:
                if not self._trailing.startswith(character):
                    self._watching = False
                    return text[index:]
                self._trailing = self._trailing[1:]
            elif character == self._expected[self._matched]:
                self._matched += 1
                self.seen = self._matched == len(self._expected)
            elif not character.isspace():
                return self.release()
        return ""

    def release(self) -> str:
        """Stop watching, and give back what turned out to be no echo."""
        held = "".join(self._held) if self._watching and not self.seen else ""
        self._watching = False
        return held


class Mirror:
    """Merges two streams that may repeat each other. Whitespace need not match."""

    def __init__(self) -> None:
        self._leader: str | None = None
        self._ahead = ""  # What only the leader has said.
        self._held = ""  # What the other has said, in case it goes on differently.
        self._differ = False

    def new_in(self, stream: str, text: str) -> str:
        if self._differ:
            return text
        if stream != self._leader:
            text = self._catch_up(text)
            if self._differ or not text:
                return text
            self._leader, self._held = stream, ""
        self._ahead += text
        return text

    def _catch_up(self, text: str) -> str:
        for index, character in enumerate(text):
            if not character.isspace():
                self._ahead = self._ahead.lstrip()
            if not self._ahead:
                return text[index:]
            if self._ahead.startswith(character):
                self._ahead = self._ahead[1:]
            elif not character.isspace():
                self._differ = True
                return self._held + text
        self._held += text
        return ""


class Repeat:
    """Content that gives the field's reasoning again, with only the closing marker or with none."""

    def __init__(self, close: str) -> None:
        self._close = close
        self.thought = self.content = ""  # So far, and without whitespace.

    @property
    def possible(self) -> bool:
        """The content so far is a part of such a repeat."""
        whole = self.thought + squashed(self._close)
        return bool(self.thought) and whole.startswith(self.content) and whole != self.content

    def removed_from(self, content: str) -> str:
        """The content without the repeat. The closing marker stays."""
        thought, close = self.thought, self._close
        if thought and self.content.startswith(thought + squashed(close)):
            return close + content.split(close, thought.count(close) + 1)[-1]
        goes_on = self.content.startswith(thought) and self.content != thought
        if goes_on and len(thought) >= _SURELY_REPEATED:
            return re.sub(rf"^(?:\s*\S){{{len(thought)}}}\s*", "", content)
        return content


def tool_fields(tools: Tools | None, how: ChatApi) -> Json:
    """Where `tool_choice` cannot say which functions may be called, only those are sent."""
    if not tools or (tools.forbidden and not how.tool_choice):
        return {}
    if tools.required and not how.tool_choice:
        raise Unsupported('This server cannot be made to call a tool: use tool_choice "auto".')
    fields: Json = {"tools": list(tools.offered)}
    if tools.forbidden:
        return fields | {"tool_choice": "none"}
    if not (tools.parallel or how.native_calls):
        fields["parallel_tool_calls"] = False
    choices = tools.choices
    listed = [{"type": "function", "function": {"name": name}} for name in choices]
    if tools.named and how.tool_choice in ("named", "listed"):
        return fields | {"tool_choice": listed[0]}
    if tools.allowed and how.tool_choice == "listed":
        allowed = {"mode": "required" if tools.required else "auto", "tools": listed}
        return fields | {"tool_choice": {"type": "allowed_tools", "allowed_tools": allowed}}
    by_name = zip(tools.names, tools.offered, strict=True)
    fields["tools"] = [tool for name, tool in by_name if name in choices]
    return fields | {"tool_choice": "required"} if tools.required else fields


def as_ollama_takes_them(messages: list[Json]) -> list[Json]:
    """With arguments as objects, each result under the name of its function, and images apart."""
    names, written = {}, []
    for message in messages:
        if calls := list(map(with_decoded_arguments, message.get("tool_calls", ()))):
            for call in calls:
                function = call["function"]
                names[call.get("id")] = function["name"]
                if not isinstance(function["arguments"], dict):  # Or it refuses the conversation.
                    function["arguments"] = {"arguments": function["arguments"]}
            message = message | {"tool_calls": calls}
        elif message["role"] == "tool" and (name := names.get(message.get("tool_call_id"))):
            message = message | {"tool_name": name}
        elif isinstance(parts := message.get("content"), list) and message["role"] == "user":
            urls = filter(None, (text_at(part, "image_url.url") for part in parts))
            text = "\n".join(filter(None, (text_at(part, "text") for part in parts)))
            message = message | {"content": text, "images": [url.split(",")[1] for url in urls]}
        written.append(message)
    return written


class _Call(Struct):
    id: str
    quoted: bool
    name: str = ""
    arguments: str = ""


class CallPieces:
    """Joins the pieces of a stream's calls. Not every server numbers them."""

    def __init__(self, tools: Tools | None) -> None:
        self._choices = tools.choices if tools and (tools.named or tools.allowed) else None
        self._previewed = tools.choices if tools and tools.streamed else []
        self._calls: list[_Call] = []
        self._by_index: dict[int | None, _Call] = {}

    def __bool__(self) -> bool:
        return bool(self._calls)

    def add(self, piece: Json, answer: list[str]) -> None:
        """Take a piece of a call, which follows the text in `answer`."""
        index, name = count_at(piece, "index"), text_at(piece, "function.name")
        call, given_id = self._by_index.get(index), text_at(piece, "id")
        if not call or (name and call.name and (index is None or given_id not in ("", call.id))):
            call = _Call(given_id or new_call_id(), quoted=_ends_in_code("".join(answer)))
            self._by_index[index] = call
            self._calls.append(call)
        call.name = call.name or name
        if (arguments := at(piece, "function.arguments")) is not None:
            call.arguments += arguments if isinstance(arguments, str) else json.dumps(arguments)

    def preview(self) -> ToolCall | None:
        """The first call, less its last braces: some clients run one as soon as it is valid."""
        call = self._calls[0]
        if call.quoted or call.name not in self._previewed:
            return None
        start = call.arguments.rstrip("} \t\r\n")
        escape = start.find("\\", max(0, len(start) - 5))  # It may turn out to be a joiner.
        start = start if escape < 0 else start[:escape].rstrip("} \t\r\n")
        return ToolCall(call.id, call.name, start) if start.lstrip().startswith("{") else None

    def whole(self, at_limit: bool) -> list[Called | Miscalled]:
        events: list[Called | Miscalled] = []
        for call in self._calls:
            cut_off = at_limit and call is self._calls[-1]
            arguments = call.arguments if call.arguments.strip() or cut_off else "{}"
            if problem := self._problem(call, arguments):
                events.append(Miscalled(f"{call.name}({call.arguments})", problem))
            else:
                events.append(Called(ToolCall(call.id, call.name, arguments)))
        return events

    def _problem(self, call: _Call, arguments: str) -> str:
        if call.quoted:
            return "the server took it out of a code block, where it is only quoted"
        if not call.name:
            return "it names no function"
        if self._choices and call.name not in self._choices:
            return f"tool_choice does not allow {call.name}"
        try:
            # NaN and Infinity are not JSON, and `int` refuses them.
            value = json.loads(arguments, object_pairs_hook=_unique, parse_constant=int)
        except KeyError as repeated:
            return f"its arguments repeat the key {repeated}"
        except (ValueError, RecursionError):
            return "its arguments are not valid JSON"
        return "" if isinstance(value, dict) else "its arguments are not a JSON object"


def _ends_in_code(answer: str) -> bool:
    """Servers trim the text before a call, so only a fence or an opening backtick is sure."""
    return Code(f"{answer}\n").quotes() or (answer.endswith("`") and Code(answer).quotes())


def _unique(pairs: list[tuple[str, Any]]) -> Json:
    table = {}
    for key, value in pairs:
        if key in table:
            raise KeyError(key)
        table[key] = value
    return table


class Details:
    """A reply's `reasoning_details`: blocks, often signed, that a tool loop must send back whole.

    They travel as the reply's transcript, which only the same model can take.
    """

    def __init__(self, model: str) -> None:
        self._fingerprint = f"reasoning_details:{model}"
        self._blocks: list[Json] = []

    def of(self, reply: Message) -> list[Json]:
        if not (reply.transcript and reply.transcript.template == self._fingerprint):
            return []
        return records(read_json(reply.transcript.text.encode()))

    def add(self, piece: Json) -> None:
        """The text of a block streams in pieces, and its signature ends it."""
        key = {"reasoning.text": "text", "reasoning.summary": "summary"}.get(text_at(piece, "type"))
        last = self._blocks[-1] if self._blocks else {}
        same = all(last.get(name) == piece.get(name) for name in ("type", "index"))
        if key and same and not last.get("signature"):
            text = text_at(last, key) + text_at(piece, key)
            last |= {name: value for name, value in piece.items() if value} | {key: text}
        else:
            self._blocks.append(dict(piece))

    def transcript(self) -> Transcript | None:
        text = json.dumps(self._blocks, ensure_ascii=False)
        return Transcript(text, self._fingerprint) if self._blocks else None
