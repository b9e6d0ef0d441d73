"""Reading the calls that start at one place of a reply, the same however the stream is cut.

In code, a quote or quotation marks a call is text. In a thought it counts if it ends the turn.
"""

import re
from collections.abc import Collection, Iterable
from typing import NamedTuple

from thinkchat.core.messages import ToolCall
from thinkchat.core.openai import Json, new_call_id
from thinkchat.prompt.calls.bodies import NAME, Bodies, spell
from thinkchat.prompt.calls.format import MARKER, CallFormat, Envelope, lead, tags
from thinkchat.prompt.calls.preview import arguments_so_far, being_called
from thinkchat.prompt.calls.values import CUT_OFF, MOST_CLOSERS, TOO_DEEP, Cursor, Malformed, Step
from thinkchat.prompt.quoting import is_subject
from thinkchat.support.text import well_formed

_LONGEST_HEADER = 300
_PREVIEWS = 256  # Each spells the call anew, so the next waits for it to grow by such a part.
_CONTROL = re.compile(r"\w{0,30}")
_TWO = re.compile(r"(?s).{0,2}")
_NAMESPACE = re.compile(r"\w+ ?[.:]\s*\Z")


class Place(NamedTuple):
    """Where a call may start. What cannot be read in a thought or a span is only text.

    Where markup may just be `mentioned`, so is what does not go on to the name of a tool.
    """

    at_start: bool = False
    mentioned: bool = False
    in_span: bool = False
    in_thought: bool = False
    forced: bool = False


class Found(NamedTuple):
    """A stretch of the reply: a call, one that has a problem, or else markup around calls."""

    text: str
    call: ToolCall | None = None
    problem: str = ""
    is_scrap: bool = False  # The problem came before any argument.


class CallReader:
    """Knows one request's tools. `forced` is the start of a call, which a closed prompt ends with.

    With `single`, only the first call counts, so nothing is gained by waiting for the rest. With
    `previews`, a call is also wanted while it is being written.
    """

    def __init__(
        self,
        form: CallFormat,
        tools: Iterable[Json],
        forced: str = "",
        single: bool = False,
        previews: bool = False,
    ) -> None:
        self.form, self.forced, self.single, self.previews = form, forced, single, previews
        functions = (tool.get("function", tool) for tool in tools)
        self.schemas = {function.get("name"): function.get("parameters") for function in functions}
        starts = [form.text_end] if form.header_end else [form.text_end, *form.openings]
        if isinstance(form.body, Envelope):
            starts.append(form.before_name if form.call_end else "" if form.openings else "<|")
        self.leads = tuple(dict.fromkeys(lead(start) for start in starts if start.strip()))

    def attempt(self, place: Place, stop: str = "") -> "Attempt":
        return Attempt(self, place, {self.form.stop, stop} - {""})


class Attempt:
    """Reads the calls at one place. Feed it until `rest` holds what is not part of any call.

    `looked` is how much of that it has read in vain. `stopped`: the rest starts with a stop.
    """

    def __init__(self, reader: CallReader, place: Place, stops: Collection[str]) -> None:
        self.rest: str | None = None
        self.looked = 0
        self.stopped = self.broken = False
        self._id, self._preview_due = new_call_id(), 0
        self._form, self._schemas = reader.form, reader.schemas
        self._place, self._stops = place, sorted(stops)
        self._cursor = Cursor()
        self._bodies = Bodies(self._cursor, reader.form, reader.schemas, self._stops)
        self._begun = place.forced  # What follows is meant as a call, whether or not it reads.
        self._found: list[Found] = []
        self._steps = self._read()

    def feed(self, text: str) -> list[Found]:
        self._cursor.add(text)
        next(self._steps, None)
        found, self._found = self._found, []
        return found

    def finish(self, complete: bool) -> list[Found]:
        self._cursor.final, self._cursor.complete = True, complete
        return self.feed("")

    def preview(self) -> ToolCall | None:
        """The call under way, if it is surely meant as one, and has grown since the last time."""
        cursor, body, place = self._cursor, self._form.body, self._place
        if cursor.position < self._preview_due or self.broken or place.in_thought or place.in_span:
            return None
        name, arguments = being_called(body, cursor, self._bodies.name)
        if not (self._begun and arguments and name in self._schemas):
            return None
        self._preview_due = cursor.position + 1 + cursor.position // _PREVIEWS
        try:
            start = arguments_so_far(body, cursor, arguments, self._schemas[name])
        except (Malformed, RecursionError):
            self.broken = True
            return None
        return ToolCall(self._id, name, well_formed(start))

    def _read(self) -> Step[None]:
        cursor, passed = self._cursor, ""
        try:
            if not self._place.in_thought:
                yield from cursor.skip(self._form.text_end)
            yield from self._read_message() if self._form.header_end else self._read_calls()
        except Malformed as error:
            self.broken = True
            if self._begun and not self._place.in_thought:
                # Where a broken call ends is unknown, and it may quote another.
                yield from cursor.up_to(self._stops)
                passed = cursor.drain()
                if not (self._place.in_span and "`" in passed):
                    is_scrap = not self._bodies.in_arguments
                    self._found.append(Found(passed, None, str(error), is_scrap))
                    passed, self.stopped = "", cursor.at < len(cursor.text)
        passed += cursor.drain()
        self.rest, self.looked = passed + cursor.text[cursor.at :], len(passed)

    def _read_calls(self) -> Step[None]:
        cursor, form = self._cursor, self._form
        needs_closer = yield from self._read_opening()
        while True:
            if not (self._begun or needs_closer):
                self._begun = (yield from cursor.peek(self._bodies.read_name())) in self._schemas
                if not (self._begun or form.marked or isinstance(form.body, Envelope)):
                    raise Malformed
            name, arguments = yield from self._bodies.read()
            if needs_closer and not cursor.has_passed(form.call_end.strip()):
                raise Malformed
            self._accept(name, arguments)
            self._begun = needs_closer = self._bodies.in_arguments = False
            if not (yield from self._read_between()):
                break
            self._begun = form.marked
        yield from self._read_closing()

    def _read_opening(self) -> Step[bool]:
        """Returns whether all of it is missing, so that only the closer marks the call."""
        cursor, form = self._cursor, self._form
        if form.marked and not (self._begun or self._place.mentioned):
            self._begun = yield from cursor.peek(self._sees_first_tag())
        shortened = (_NAMESPACE.sub("", opening) for opening in form.openings)
        for opening in dict.fromkeys([*form.openings, *shortened]):
            if (yield from self._skip_opening(opening)):
                return False
        if not form.opening.strip():
            if (yield from cursor.skip("<|")):  # A control token that the template does not show.
                yield from cursor.word(_CONTROL)
                yield from cursor.expect("|>")
                return False
            if self._place.at_start:
                return False
        has_closer = form.call_end and isinstance(form.body, Envelope)
        if has_closer and not self._begun and (yield from cursor.peek(self._opens(""))):
            return True
        raise Malformed("its opening is broken or cut off")

    def _sees_first_tag(self) -> Step[bool]:
        """Whether the opening begins, and not as the subject of a sentence."""
        cursor, opening = self._cursor, self._form.openings[0]
        first = next(filter(MARKER.search, tags(opening)), opening)
        return (yield from cursor.skip(first)) and not is_subject((yield from cursor.word(_TWO)))

    def _opens(self, opening: str) -> Step[bool]:
        """Less than the whole opening counts only before the name of a tool."""
        if not (yield from self._cursor.skip(opening)):
            return False
        whole = (opening,) == self._form.openings[:1]
        return whole or (yield from self._bodies.read_name()) in self._schemas

    def _skip_opening(self, opening: str) -> Step[bool]:
        opens = yield from self._cursor.peek(self._opens(opening))
        return opens and (yield from self._cursor.skip(opening))

    def _read_between(self) -> Step[bool]:
        """Whether another call follows."""
        cursor, form = self._cursor, self._form
        if form.between is None:
            return False
        if not form.between.strip():
            return isinstance(form.body, Envelope) and (yield from cursor.sees("{"))
        if form.between == "," and (yield from cursor.sees(form.between + form.closing)):
            yield from cursor.skip(form.between)
        if (yield from cursor.skip(form.between)):
            return True
        return (yield from self._skip_opening(_NAMESPACE.sub("", form.between)))

    def _read_message(self) -> Step[None]:
        """The parts of a header come in any order; the template shows only one of them."""
        cursor, form = self._cursor, self._form
        if self._place.in_thought:
            raise Malformed
        addressing, equals, namespace = form.opening.strip().partition("=")
        addressing += equals
        after_text = cursor.has_passed(form.text_end.strip()) and form.text_end
        if not (after_text or self._place.at_start):
            raise Malformed
        if not (yield from cursor.peek(cursor.skip_any(["<", addressing]))):
            raise Malformed
        header = yield from cursor.ahead(form.header_end, _LONGEST_HEADER)
        if header is None:
            cut = cursor.text[cursor.at : cursor.at + _LONGEST_HEADER]
            self._begun = self._begun or addressing + namespace in cut
            raise Malformed(CUT_OFF if len(cut) < _LONGEST_HEADER else "its header does not end")
        addressee = NAME.match(header.partition(addressing)[2])
        if not (addressee and addressee[0]):
            if after_text or self._begun or "\n" in header or not MARKER.match(header):
                raise Malformed("it names no function")
            cursor.at += len(header) + len(form.header_end)
            self._found.append(Found(cursor.drain()))
            return
        self._begun, name = True, addressee[0].removeprefix(namespace)
        cursor.at += len(header) + len(form.header_end)
        if not (name in self._schemas or (name and addressee[0].startswith(namespace))):
            raise Malformed(f"it is addressed to {addressee[0]}, which is no function")
        self._bodies.name = name
        arguments = yield from self._bodies.read_object()
        yield from self._bodies.read_end()
        self._accept(name, arguments)
        yield from self._read_closing()

    def _accept(self, name: str, arguments: Json) -> None:
        if not (self._begun or self._form.marked or name in self._schemas):
            raise Malformed
        try:
            spelled = spell(arguments, self._schemas.get(name))
        except RecursionError:
            raise Malformed(TOO_DEEP) from None
        call = ToolCall(self._id, well_formed(name), well_formed(spelled))
        self._id = new_call_id()
        self._found.append(Found(self._cursor.drain(), call))

    def _read_closing(self) -> Step[None]:
        """The calls are whole by now, so a part that is missing or repeated does no harm."""
        cursor, form = self._cursor, self._form
        closers = [tag for tag in tags(form.call_end + form.closing) if MARKER.search(tag)]
        if form.value_end in closers:  # One more of these would show that a value went on.
            closers = []
        for closer in tags(form.closing):
            yield from cursor.skip(closer)
        for _ in range(MOST_CLOSERS):
            if not (yield from cursor.skip_any(closers)):
                break
        if stop := (yield from cursor.peek(cursor.skip_any(self._stops))):
            yield from cursor.up_to([stop])
        self._found.append(Found(cursor.drain()))
        self.stopped = bool(stop)
