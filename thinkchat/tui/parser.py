"""Cutting the terminal's input into pastes, key reports, and the rest, which Textual reads.

A report is `ESC [ key:shifted:base ; modifiers:event ; text:text:… u`, where all but the key can
be missing. Arrows and function keys end in another character, as they do in xterm.

Textual's parser replays part of a paste that holds escape sequences as keystrokes, Enter among
them. It types a long key report as text, and raises on one with alternate keys.
"""

import re
import sys
import unicodedata
from collections.abc import Iterable, Iterator
from time import monotonic
from typing import ClassVar

from textual import constants, events
from textual.message import Message

from thinkchat.support.text import held_back
from thinkchat.tui.internals import (
    FUNCTIONAL_KEYS,
    MODIFIER_FUNCTIONAL_KEYS,
    StockParser,
    character_to_key,
)

# Each letter, over the US key in the same place.
_ROWS = (
    ("йцукенгшщзхъфывапролджэячсмитьбюё", "qwertyuiop[]asdfghjkl;'zxcvbnm,.`"),
    ("іїєґў", "s]'\\o"),  # What Ukrainian and Belarusian have in place of Russian letters.
    ("ςερτυθιοπασδφγηξκλζχψωβνμ", "wertyuiopasdfghjklzxcvbnm"),
)
_LATIN_KEY = {own: latin for row in _ROWS for own, latin in zip(*row, strict=True)}
# Greek and Hebrew put these marks on letter keys.
_MARKS_ON_LETTERS = {(";", "q"), ("/", "q"), ("'", "w")}
_MODIFIERS = {"shift": 1, "alt": 2, "ctrl": 4, "super": 8, "hyper": 16, "meta": 32}
_CAPS_LOCK = 64
_RELEASE = 3
_CHARACTER_OF = {"enter": "\r", "tab": "\t", "backspace": "\x7f"}
_NO_CHARACTER = sys.maxunicode + 1
_PASTE_START, _PASTE_END = "\x1b[200~", "\x1b[201~"
_OURS = re.compile(
    r"\x1b\[(?P<fields>[\d:;]*)(?P<final>[u~ABCDEFHPQRS])"
    rf"|\x1b(?P<alt>[{''.join(_LATIN_KEY)}])"
    r"|(?P<unfinished>\x1b(?:\[[\d:;]*)?\Z)"
)
_KEYS_THAT_LOOK_UNFINISHED = ("\x1b", "\x1b[")  # Escape, and Alt+[.
_REPORT_PATIENCE_S = 2
_RIGHT_OF_WAY_S = 0.05


def _shortcut_key(key: str, base: str) -> str:
    """The Latin key of a shortcut. `base` is the US key in its place, if the terminal named it.

    A Latin key keeps its own meaning wherever it lies, as on Dvorak or AZERTY.
    """
    if key.isascii() and (key, base) not in _MARKS_ON_LETTERS:
        return key
    return base or _LATIN_KEY.get(key, key)


def _letter_key(character: str, base: str) -> str:
    """The Latin letter on a foreign letter's key, in the same case; or else the character."""
    latin = _shortcut_key(character.lower(), base)
    if not (character.isalpha() and latin.isascii() and latin.isalpha()):
        return character
    return latin.upper() if character.isupper() else latin


def decode(fields: str, final: str) -> Iterator[events.Event]:
    """A key report's events. A release, a lone modifier and a senseless report give none."""
    keys, state, points, *_ = map(_numbers, f"{fields};;".split(";"))
    code, shifted_code, base_code, *_ = *keys, 0, 0
    modifiers, event, *_ = *state, 0
    named = FUNCTIONAL_KEYS.get(f"{code if final == 'u' else code or 1}{final}")
    if event == _RELEASE or named in MODIFIER_FUNCTIONAL_KEYS or not (named or final == "u"):
        return
    bits = max(modifiers - 1, 0)
    held = {name for name, bit in _MODIFIERS.items() if bits & bit}
    key, shifted, base = map(_key_character, (code, shifted_code, base_code))
    text = "".join(map(_character, points))
    if text and _is_typing(held, text, key, shifted):
        yield from typed(text, base if text.lower() == key else "")
    elif named:
        yield _pressed(held, named)
    elif key and held - {"shift"}:
        yield _shortcut(held, key.lower()[0], shifted, base)
    elif key:
        yield from typed(_implied_text(key, shifted, "shift" in held, bool(bits & _CAPS_LOCK)))


def typed(text: str, base: str = "") -> Iterator[events.Event]:
    """Editors take an event's character, and one-letter shortcuts its Latin key."""
    for character in text:
        if character.isprintable():
            yield events.Key(character_to_key(_letter_key(character, base)), character)
        else:  # Editors ignore a joiner or a no-break space that comes as a key.
            yield events.Paste(character)


def _is_typing(held: set[str], text: str, key: str, shifted: str) -> bool:
    """Option and AltGr make other characters; a shortcut's text only repeats its key."""
    if held <= {"shift"}:
        return True
    return "alt" in held and text not in (key, key.upper(), shifted)


def _implied_text(key: str, shifted: str, shift: bool, caps_lock: bool) -> str:
    """For a report without text. A mark gives none, since it may be a dead key."""
    if key.isalpha():
        return key if shift == caps_lock else shifted or key.upper()
    if key == " " or (key.isdigit() and not shift):
        return key
    return shifted if shift else ""


def _shortcut(held: set[str], key: str, shifted: str, base: str) -> events.Key:
    latin = _shortcut_key(key, base)
    if "shift" in held and shifted and shifted.isascii() and not latin.isalpha():
        held, latin = held - {"shift"}, shifted  # Ctrl+Shift+= is how Ctrl++ is typed.
    return _pressed(held, character_to_key(latin))


def _pressed(held: set[str], name: str) -> events.Key:
    return events.Key("+".join([*sorted(held), name]), None if held else _CHARACTER_OF.get(name))


def _numbers(field: str) -> list[int]:
    return [int(part or 0) if len(part) < 10 else _NO_CHARACTER for part in field.split(":")]


def _character(code: int) -> str:
    """Empty for a control character, and for a number that is no character at all."""
    valid = code < _NO_CHARACTER and unicodedata.category(chr(code)) not in ("Cc", "Cs")
    return chr(code) if valid else ""


def _key_character(code: int) -> str:
    """The protocol numbers its function keys from the private use area."""
    return "" if 0xE000 <= code <= 0xF8FF else _character(code)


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
        patience = constants.ESCAPE_DELAY if is_key else _REPORT_PATIENCE_S
        if monotonic() - self._held_at >= patience:
            held, self._held = self._held, ""
            if is_key:
                yield from self._pass_on(held)
                yield from self.stop_waiting()

    def _take(self, match: re.Match[str]) -> Iterator[Message]:
        if match["unfinished"]:
            self._held = match[0]
        elif match["alt"]:
            yield events.Key(f"alt+{_LATIN_KEY[match['alt']]}", None)
        elif match[0] == _PASTE_START:
            self._pasted = []
        else:
            yield from decode(match["fields"], match["final"])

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
                yield from typed(event.character or "")
            else:
                yield event
