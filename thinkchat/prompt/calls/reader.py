"""Telling calls from text in an answer, the same however the stream is cut."""

import json
import re
from collections.abc import Iterable

from thinkchat.messages import ToolCall
from thinkchat.openai import Json, new_call_id
from thinkchat.prompt.calls.bodies import NAME, read_body, read_object
from thinkchat.prompt.calls.cursor import SPACE, Cursor, Malformed, Step
from thinkchat.prompt.calls.format import CallFormat
from thinkchat.prompt.calls.markup import atoms
from thinkchat.prompt.calls.schema import typed
from thinkchat.text import well_formed

_LONGEST_HEADER = 300
_CONTROL = re.compile(r"<\|\w+")


class CallReader:
    """Reads one answer. `forced` is the start of a call, which a closed prompt ends with."""

    def __init__(self, form: CallFormat, tools: Iterable[Json], forced: str = "") -> None:
        self.forced = forced
        self.lead, self.stop = form.opening_after_text, form.stop
        self.last_markup = ""  # Once the text has ended the turn: its last call, with the stop.
        self._form = form
        functions = (tool.get("function", tool) for tool in tools)
        self._schemas = {each.get("name"): each.get("parameters") for each in functions}
        self._cursor = Cursor()
        self._found: list[list[str] | ToolCall] = []
        self._has_text = False
        self._markup = ""  # What was passed since the newest call began; empty after text.
        self._steps = self._read()

    def feed(self, text: str) -> list[str | ToolCall]:
        if not self.last_markup:
            self._cursor.add(text)
            next(self._steps, None)
        found, self._found = self._found, []
        return [each if isinstance(each, ToolCall) else "".join(each) for each in found]

    def finish(self) -> list[str | ToolCall]:
        self._cursor.final = True
        return self.feed("")

    def _read(self) -> Step[None]:
        cursor, form = self._cursor, self._form
        trigger = form.opening_after_text.lstrip()[:1]
        at_start = True
        while not self.last_markup:
            yield from cursor.run(SPACE)  # Held back: it may only lead to a call.
            if not (yield from cursor.next_character()):
                if not self._markup:
                    self._give_up()
                return
            try:
                if at_start := (yield from self._read_calls(at_start)):
                    continue
            except Malformed:
                at_start = False
            else:
                end = cursor.text.find(trigger, cursor.at + 1) if trigger else -1
                cursor.at += len(cursor.text[cursor.at : end if end >= 0 else None].rstrip())
            self._give_up()

    def _give_up(self) -> None:
        """What was passed is text."""
        text = self._cursor.drain()
        if self._markup and not self._has_text:
            text = text.lstrip()
        if not text:
            return
        self._has_text, self._markup = True, ""
        if self._found and isinstance(self._found[-1], list):
            self._found[-1].append(text)
        else:
            self._found.append([text])

    def _read_calls(self, at_start: bool) -> Step[bool]:
        """False, with nothing passed, if no call starts here."""
        cursor, form = self._cursor, self._form
        if form.header_end:
            return at_start and (yield from self._read_message())
        if not (yield from self._read_opening(at_start)):
            return False
        while True:
            name, arguments = yield from read_body(cursor, form)
            yield from cursor.expect(form.call_end)
            self._accept(name, arguments)
            if not (form.between and (yield from cursor.skip(form.between))):
                break
        yield from self._read_closing()
        return True

    def _read_opening(self, at_start: bool) -> Step[bool]:
        cursor, form = self._cursor, self._form
        if atoms(form.opening_after_text) and (yield from cursor.skip(form.opening_after_text)):
            return True
        if not at_start:
            return False
        if atoms(form.opening):
            return (yield from cursor.skip(form.opening))
        # Models whose template marks no call may still put a control token before one.
        if (yield from cursor.sees("<")):
            token = yield from cursor.ahead("|>", _LONGEST_HEADER // 10)
            if token and _CONTROL.fullmatch(token):
                cursor.at += len(token) + len("|>")
        return True

    def _read_message(self) -> Step[bool]:
        """The parts of a header come in any order; the template shows only one of them."""
        cursor, form = self._cursor, self._form
        if not ((yield from cursor.sees("<")) or (yield from cursor.sees(form.opening))):
            return False
        header = yield from cursor.ahead(form.header_end, _LONGEST_HEADER)
        if header is None:
            return False
        cursor.at += len(header) + len(form.header_end)
        name = NAME.match(header.partition(form.opening.strip())[2])
        if not (name and name[0]):
            if "=" in header:  # Addressed to something other than a function.
                raise Malformed
            cursor.drain()
            return True
        self._accept(name[0], (yield from read_object(cursor)))
        yield from self._read_closing()
        return True

    def _accept(self, name: str, arguments: Json) -> None:
        if not (self._form.marked or name in self._schemas):
            raise Malformed
        try:
            spelled = json.dumps(typed(arguments, self._schemas.get(name)), ensure_ascii=False)
        except RecursionError:
            raise Malformed from None
        self._found.append(ToolCall(new_call_id(), well_formed(name), well_formed(spelled)))
        self._markup = self._cursor.drain()

    def _read_closing(self) -> Step[None]:
        """The calls are whole by now, so a part that is missing does no harm."""
        cursor = self._cursor
        for atom in atoms(self._form.closing):
            yield from cursor.skip(atom)
        stopped = yield from cursor.skip(self.stop)
        self._markup += cursor.drain()
        if stopped:
            self.last_markup = self._markup
