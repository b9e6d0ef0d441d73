"""Finding a template's call format by rendering sample calls through it.

A format is accepted only if further samples parse back to the same arguments.
"""

import json
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple

from thinkchat.core.messages import Message, Reasoning, Text, ToolCall
from thinkchat.core.openai import Json
from thinkchat.prompt.calls.convention import (
    FIRST,
    SECOND,
    TOOLS,
    TRIALS,
    Calling,
    Convention,
    Inline,
    answered,
    call_id,
)
from thinkchat.prompt.calls.format import (
    ID,
    KIND,
    MARKER,
    Body,
    Braces,
    CallFormat,
    Elements,
    Envelope,
    Keywords,
    Tags,
    atoms,
    shared_start,
    tags,
)
from thinkchat.prompt.calls.reader import CallReader, Place
from thinkchat.prompt.derive import PROBE_LIMIT_S, derive_dialect
from thinkchat.prompt.dialect import ASK, THOUGHT
from thinkchat.prompt.template import Template, TemplateRejects
from thinkchat.support.errors import Unsupported

# In the order of the alphabet, since some templates sort keys.
ARGUMENTS = {"qzkeya": "Qzone", "qzkeyb": 7351, "qzkeyc": "Qzlast"}
_IN_ORDER = re.compile("(.*?)".join(f"{key}(.*?){value}" for key, value in ARGUMENTS.items()), re.S)
_ID = re.compile(r"\b(call)?\d+\b")
_ID_BEFORE = re.compile(rf"\bcall\d+\s*(?:{MARKER.pattern})\s*\Z")
_TEXT, _RESULT, _MARKUP = "Qztext", "Qzresult", "Qz<&\nQz"


class SampleBody(NamedTuple):
    body: Body
    start: int
    end: int
    before_name: str
    after_name: str


def find_shape(text: str, name: str) -> SampleBody | None:
    """Of the call to `name` with ARGUMENTS."""
    start = text.find(name)
    pairs = _IN_ORDER.search(text, start) if start >= 0 else None
    if not pairs:
        return None
    end = start + len(name)
    shape = _envelope(text, start, end) or _braces(text, start, end, pairs)
    shape = shape or _keywords(text, start, end, pairs) or _elements(text, start, end, pairs)
    shape = shape or _tags(text, start, end, pairs)
    if shape and (own_id := _ID_BEFORE.search(text, max(0, start - 100), shape.start)):
        shape = shape._replace(start=own_id.start(), before_name=own_id[0] + shape.before_name)
    return shape and shape._replace(
        before_name=_ID.sub(ID, shape.before_name), after_name=_ID.sub(ID, shape.after_name)
    )


def _json_at(text: str, start: int) -> tuple[Any, int]:
    try:
        return json.JSONDecoder().raw_decode(text, start)
    except (ValueError, RecursionError):
        return None, start


def _envelope(text: str, start: int, end: int) -> SampleBody | None:
    brace, name = text.rfind("{", 0, start), text[start:end]
    call, call_end = _json_at(text, brace) if brace >= 0 else (None, 0)
    if not isinstance(call, dict):
        return None
    name_key = next((key for key, value in call.items() if value == name), None)
    arguments_key = next((key for key, value in call.items() if value == ARGUMENTS), None)
    if not (arguments_key == name or (name_key and arguments_key)):
        return None
    body = Envelope(name_key, arguments_key if name_key else None)
    return SampleBody(body, brace, call_end, text[brace:start], text[end : text.find("{", end)])


def _braces(text: str, start: int, end: int, pairs: re.Match[str]) -> SampleBody | None:
    brace = text.rfind("{", end, pairs.start())
    if brace < 0:
        return None
    arguments, arguments_end = _json_at(text, brace)
    if arguments == ARGUMENTS:
        return SampleBody(Braces(), start, arguments_end, "", text[end:brace])
    quote = pairs[1].removeprefix(pairs[3]).strip()
    if MARKER.fullmatch(quote) and text.startswith(quote + "}", pairs.end()):
        return SampleBody(Braces(quote), start, pairs.end() + len(quote + "}"), "", text[end:brace])
    return None


def _keywords(text: str, start: int, end: int, pairs: re.Match[str]) -> SampleBody | None:
    quoted = re.fullmatch(r"=(['\"])", pairs[1])
    if not (quoted and text[end : pairs.start()] == "(" and pairs[4].strip() == ","):
        return None
    return SampleBody(Keywords(), start, pairs.end() + len(quoted[1]), "", "(")


def _elements(text: str, start: int, end: int, pairs: re.Match[str]) -> SampleBody | None:
    prefix, closed, _ = pairs[2].partition("</qzkeya>")
    to_first_key, last = text[end : pairs.start()], f"{prefix}</qzkeyc>"
    if not (closed and to_first_key.endswith(f"{prefix}<") and text.startswith(last, pairs.end())):
        return None
    after_name = to_first_key.removesuffix(f"{prefix}<")
    return SampleBody(Elements(prefix), start, pairs.end() + len(last), "", after_name)


def _tags(text: str, start: int, end: int, pairs: re.Match[str]) -> SampleBody | None:
    key_end, to_next_key, typed_key_end = pairs[1], pairs[2], pairs[3]
    shared = tags(shared_start(to_next_key, text[pairs.end() :]))
    if not (first := next(filter(MARKER.match, shared), "")):
        return None
    padding, _, key_start = to_next_key.partition(first)
    value_end, key_start = padding + first, key_start.lstrip()
    to_first_key = text[end : pairs.start()]
    if not (key_start and key_end.strip() and to_first_key.endswith(key_start)):
        return None
    body = Tags(key_start, key_end, value_end, re.sub("number|integer", KIND, typed_key_end))
    after_name = to_first_key.removesuffix(key_start)
    return SampleBody(body, start, pairs.end() + len(value_end), "", after_name)


_ONE, _TWO = [(FIRST, ARGUMENTS)], [(FIRST, ARGUMENTS), (SECOND, ARGUMENTS)]
_CALL_IN_PROSE = re.compile(
    rf'((?:{MARKER.pattern})\s*)\{{"(\w+)": [^\n,]{{1,60}}, "(\w+)": [^\n]{{1,60}}\}}'
    rf"(\s*(?:{MARKER.pattern}))"
)


class _Refusal(Exception):
    """Its text goes on from "it"."""


def derive_calling(template: Template) -> Calling:
    """How a template takes and spells calls. Raises Unsupported, with the reason, if it cannot."""
    if isinstance(found := _derive(template), str):
        raise Unsupported(
            f"{template.name} cannot be used with tools: it {found}. "
            "Leave the tools out, or give another template with --template."
        )
    return found


@lru_cache(maxsize=16)
def _derive(template: Template) -> Calling | str:
    try:
        return _Probe(template).calling()
    except _Refusal as refusal:
        return str(refusal)


class _Probe:
    """Tries one template with sample calls. Texts here start after the user's first message."""

    def __init__(self, template: Template) -> None:
        self.template, self.dialect = template, derive_dialect(template)
        self.deadline = time.monotonic() + PROBE_LIMIT_S
        self.convention = Convention()

    def render(self, *messages: Message) -> str:
        if time.monotonic() > self.deadline:
            raise _Refusal("is too slow to render them")
        chat = self.convention.write("", [Message.user(ASK), *messages], self.dialect.field)
        try:
            variables = self.dialect.thinking_on | self.convention.variables(TOOLS)
            return self.template.render(chat, variables=variables)
        except TemplateRejects:
            return ""

    def step(
        self, calls: Sequence[tuple[str, Json]], *, text: bool = False, then_user: bool = False
    ) -> str:
        """A reply with these calls, and their results."""
        made = [
            ToolCall(call_id(number), name, json.dumps(arguments, ensure_ascii=False))
            for number, (name, arguments) in enumerate(calls, 1)
        ]
        said = (Reasoning(THOUGHT), Text(_TEXT)) if text else ()
        later = [Message.user("Next")] if then_user else []
        return self.render(*answered(made, _RESULT, *said), *later).partition(ASK)[2]

    def calling(self) -> Calling:
        prompt = self.find_listing()
        turn, shape = self.find_convention(prompt)
        header = prompt.partition(ASK)[2].removesuffix(self.dialect.opened)
        opening, opening_after_text = self.openings(turn[: shape.start], header)
        between = self.between()
        call_end, closing, stop = self.ending(turn[shape.end :].partition(_RESULT)[0], between)
        if between is not None:
            between = between[len(shared_start(between, call_end)) :]
        dialect, after_text = self.dialect, opening_after_text
        text_end = dialect.ending if (after_text or "").startswith(dialect.ending) else ""
        if after_text is None:  # Text is then a message of its own, if the model has such.
            text_end = dialect.close + dialect.restart if dialect.restart else ""
            after_text = text_end + opening
        form = CallFormat(
            body=self.body(shape),
            opening=opening,
            opening_after_text=after_text,
            before_name=shape.before_name,
            after_name=shape.after_name,
            call_end=call_end,
            between=between and (between.strip() or between),
            closing=closing,
            stop=stop,
            header_end=self.header_end(shape),
            text_end=text_end,
        )
        self.convention = replace(
            self.convention,
            takes_text=opening_after_text is not None,
            parallel=between is not None,
            needs_reply=not self.step(_ONE, then_user=True),
        )
        calling = Calling(self.convention, form, turn[: shape.start - len(opening)])
        self.check(calling)
        if self.convention.listing != "system":
            return calling
        example = calling.cut_calls(self.step([("function_name", {"parameter": "value"})]))
        return replace(calling, example=example)

    def find_listing(self) -> str:
        """Returns the first prompt of a conversation."""
        for listing in ("tools", "functions", "system"):
            self.convention = Convention(listing)
            if SECOND in (prompt := self.render()):
                break
        return prompt

    def conventions(self, prompt: str) -> Iterator[Convention]:
        plain = self.convention
        for null_content, string_arguments in product((False, True), repeat=2):
            yield replace(plain, null_content=null_content, string_arguments=string_arguments)
        if plain.listing != "system" and (described := _CALL_IN_PROSE.search(prompt)):
            yield replace(plain, inline=Inline(*described.groups()))

    def find_convention(self, prompt: str) -> tuple[str, SampleBody]:
        reason = "lists tools, but shows nowhere how a call is written"
        if self.convention.listing == "system":
            reason = "renders neither tools nor calls"
        found = []
        for convention in self.conventions(prompt):
            self.convention = convention
            turn = self.step(_ONE)
            if (shape := find_shape(turn, FIRST)) and _RESULT in turn[shape.end :]:
                found.append((self.convention, turn, shape))
            elif shape:
                reason = "leaves tool results out"
            elif "qzkeya" in turn:
                reason = "writes calls in a form that is neither JSON, tagged values nor Python"
        if not found:
            raise _Refusal(reason)
        # Given an empty text, some templates write an empty turn after the calls.
        self.convention, turn, shape = min(
            found, key=lambda tried: tried[1].count(self.dialect.stop)
        )
        return turn, shape

    def openings(self, lead: str, header: str) -> tuple[str, str | None]:
        """At the start of the answer, and after text if the template puts any before calls."""
        turn = self.step(_ONE, text=True)
        shape = find_shape(turn, FIRST)
        _, has_text, after_text = (turn[: shape.start] if shape else "").partition(_TEXT)
        shared = shared_start(lead, header)
        opening = lead[len(shared) :]
        if atoms(shared) != atoms(header):
            if not (has_text and lead.endswith(after_text.lstrip())):
                raise _Refusal("does not start a turn with calls as its prompt does")
            opening = after_text.lstrip()
        elif opening.startswith(padding := header[len(header.rstrip()) :]):
            opening = opening[len(padding) :]
        if self.dialect.close:
            opening = opening.rpartition(self.dialect.close)[2]
        if not self.dialect.direct:  # Then every reply opens its answer, even an empty one.
            opening = opening.removeprefix(self.dialect.answer_opener)
        if self.dialect.stop in opening:
            raise _Refusal(f"writes calls after {self.dialect.stop}, where a reply ends")
        return opening.lstrip("\n"), after_text if has_text else None

    def between(self) -> str | None:
        turn = self.step(_TWO).partition(_RESULT)[0]
        first, second = find_shape(turn, FIRST), find_shape(turn, SECOND)
        between = turn[first.end : second.start] if first and second else None
        return None if between is None or self.dialect.stop in between else between

    def ending(self, tail: str, between: str | None) -> tuple[str, str, str]:
        """What ends each call, all calls, and the turn. `tail` runs up to the first result."""
        call_end = shared_start(tail, between or "")
        if (namespace := tags(call_end)[-3:]) and namespace[::2] == ("]", "["):
            call_end = call_end.removesuffix("".join(namespace)).rstrip()  # The next tag's.
        rest = tail[len(call_end) :]
        known = [stop for stop in (self.dialect.stop, self.template.eos) if stop and stop in rest]
        stop = next(iter(known or MARKER.findall(rest)), "")
        if not stop.strip():
            raise _Refusal("has no marker that ends a turn with calls")
        closing = rest.partition(stop)[0]
        return (closing, "", stop) if between is None else (call_end, closing, stop)

    def body(self, shape: SampleBody) -> Body:
        """With what shows only in other values than the first sample's."""
        body = shape.body
        if isinstance(body, Elements):
            turn = self.step([(FIRST, {"qzkeya": ["Qzone"]})])
            if item := re.search(r"<(\w+)>Qzone", turn):
                return replace(body, item=item[1])
        if isinstance(body, Tags):
            turn = self.step([(FIRST, {"qzkeya": _MARKUP})]).partition("qzkeya" + body.key_end)[2]
            before, found, behind = turn.partition(body.value_end)[0].partition(_MARKUP)
            if before and found and behind:
                return replace(body, verbatim=(before, behind))
        return body

    def header_end(self, shape: SampleBody) -> str:
        """The marker that leads to an answer's text, if it leads to a call's arguments too."""
        last = atoms(self.dialect.direct)[-1:]
        shared = shape.body == Braces() and last and atoms(shape.after_name)[-1:] == last
        return last[0] if shared else ""

    def check(self, calling: Calling) -> None:
        trials = [[trial] for trial in TRIALS]
        for calls in [*trials, TRIALS] if calling.convention.parallel else trials:
            attempt = CallReader(calling.form, TOOLS).attempt(Place(at_start=True))
            found = attempt.feed(calling.cut_calls(self.step(calls))) + attempt.finish(True)
            made = [stretch.call for stretch in found if stretch.call]
            read = [(call.name, json.loads(call.arguments)) for call in made]
            if read != calls or (attempt.rest or "").strip():
                raise _Refusal("writes calls that do not parse back to the same arguments")
