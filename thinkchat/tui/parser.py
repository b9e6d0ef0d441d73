"""Cutting the terminal's input into pastes, key reports, and the rest, which Textual reads.

Textual's parser replays part of a paste that holds escape sequences as keystrokes, Enter among
them. It types a long key report as text, and raises on one with alternate keys.
"""

import re
from collections.abc import Iterable, Iterator
from time import monotonic
from typing import ClassVar

from textual import constants, events
from textual.message import Message

from thinkchat.text import held_back
from thinkchat.tui import kitty
from thinkchat.tui.internals import StockParser
from thinkchat.tui.layouts import LATIN_KEY

_PASTE_START, _PASTE_END = "\x1b[200~", "\x1b[201~"
_OURS = re.compile(
    r"\x1b\[(?P<fields>[\d:;]*)(?P<final>[u~ABCDEFHPQRS])"
    rf"|\x1b(?P<alt>[{''.join(LATIN_KEY)}])"
    r"|(?P<unfinished>\x1b(?:\[[\d:;]*)?\Z)"
)
_KEYS_THAT_LOOK_UNFINISHED = ("\x1b", "\x1b[")  # Escape, and Alt+[.
_REPORT_PATIENCE_S = 2
_RIGHT_OF_WAY_S = 0.05


def right_of_way_s() -> float:
    """How long heavy drawing should still wait, so that the last key gets a quick frame first."""
    return max(0.0, InputParser.last_input_at + _RIGHT_OF_WAY_S - monotonic())


class InputParser(StockParser):
    last_input_at: ClassVar[float] = 0.0

    def __init__(self, debug: bool = False) -> None:
        super().__init__(debug)
        self._held, self._held_at = "", 0.0
        self._pasted: list[str] | None = None

    def feed(self, data: str) -> Iterable[Message]:
        if not data:
            yield from super().feed(data)
        data, self._held, self._held_at = self._held + data, "", monotonic()
        InputParser.last_input_at = self._held_at
        while data:
            if self._pasted is not None:
                data = self._add_to_paste(self._pasted, data)
                if data.startswith(_PASTE_END):
                    yield events.Paste("".join(self._pasted).replace("\0", ""))
                    data, self._pasted = data.removeprefix(_PASTE_END), None
            elif match := _OURS.search(data):
                yield from self._pass_on(data[: match.start()])
                yield from self.stop_waiting()
                yield from self._take(match)
                data = data[match.end() :]
            else:
                yield from self._pass_on(data)
                return

    def tick(self) -> Iterable[Message]:
        yield from super().tick()
        if not self._held or self._pasted is not None:
            return
        is_key = self._held in _KEYS_THAT_LOOK_UNFINISHED
        if monotonic() - self._held_at >= (
            constants.ESCAPE_DELAY if is_key else _REPORT_PATIENCE_S
        ):
            held, self._held = self._held, ""
            if is_key:
                yield from self._pass_on(held)
                yield from self.stop_waiting()

    def _take(self, match: re.Match[str]) -> Iterator[Message]:
        if match["unfinished"]:
            self._held = match[0]
        elif match["alt"]:
            yield events.Key(f"alt+{LATIN_KEY[match['alt']]}", None)
        elif match[0] == _PASTE_START:
            self._pasted = []
        else:
            yield from kitty.decode(match["fields"], match["final"])

    def _add_to_paste(self, pasted: list[str], data: str) -> str:
        """Returns the input from the end marker on, if that has come."""
        part, found, rest = data.partition(_PASTE_END)
        if not found:
            self._held = _PASTE_END[: held_back(part, [_PASTE_END])]
        pasted.append(part.removesuffix(self._held))
        return found + rest

    def _pass_on(self, data: str) -> Iterator[Message]:
        for event in super().feed(data) if data else ():
            if isinstance(event, events.Key) and (event.character or "") > "\x9f":
                yield from kitty.typed(event.character or "")
            else:
                yield event
