"""Editors that give back exactly the text that went in."""

import os
import re
from collections.abc import Callable
from typing import Any

from rich.text import Text
from textual import events
from textual.actions import SkipAction
from textual.geometry import Offset
from textual.message import Message
from textual.widgets import Input, TextArea
from textual.widgets.text_area import Edit, EditResult, Location

from thinkchat.chat.attachments import MENTION, completions
from thinkchat.core.messages import Attached
from thinkchat.store.conversations import Typed
from thinkchat.support.errors import ThinkchatError
from thinkchat.support.text import visible
from thinkchat.tui.host import host
from thinkchat.tui.internals import PlainCheckbox
from thinkchat.tui.keys import SlashOffer

_LONGEST_UNFOLDED = 20_000  # Wrapping more would freeze the app.
_PLACEHOLDER = re.compile("⟦[^⟦⟧]*⟧")
_PASTED_AT = "\U00100040"  # A private-use character, drawn as @, which therefore attaches nothing.
_HOLD_PASTE_ABOVE_CHARS, _HOLD_PASTE_ABOVE_LINES = 2000, 20
_QUICKEST_ENTER_S = 0.02  # Some terminals deliver a paste as keys, all at once.


class LineInput(Input):
    """Lets no control character reach the screen."""

    def on_mount(self) -> None:
        self.cursor_blink = False

    def validate_value(self, value: str) -> str:
        return visible(value).replace("\n", " ").replace("\t", " ")


class Tick(PlainCheckbox):
    def __init__(self, label: str, value: bool = False, tooltip: str | None = None) -> None:
        super().__init__(label, value, tooltip=tooltip, compact=True)


class ExactArea(TextArea):
    """Keeps any text exactly, by stand-ins: TextArea rewrites line ends and lets escapes out."""

    def __init__(self, text: str = "", **options: Any) -> None:
        self._originals: dict[str, str] = {}
        super().__init__(highlight_cursor_line=False, **options)
        self.cursor_blink = False
        self._loaded = "", ""
        if text:
            self.value = text

    @property
    def value(self) -> str:
        return self._loaded[1] if self.text == self._loaded[0] else self.restored(self.text)

    @value.setter
    def value(self, text: str) -> None:
        self._originals = {}
        self._load(self._stand_in(text), text)

    def scroll_cursor_visible(self, center: bool = False, animate: bool = False) -> Offset:
        """In an undo or a redo, Textual asks for this before it moves the cursor off lost lines."""
        if self.cursor_location[0] >= self.document.line_count:
            return Offset()
        return super().scroll_cursor_visible(center, animate)

    def _load(self, shown: str, text: str) -> None:
        self._loaded = shown, text
        self.load_text(shown)
        self.move_cursor(self.document.end)

    def restored(self, text: str) -> str:
        if not self._originals:
            return text
        # In one pass: an original may hold what stands in for another.
        stand_ins = "|".join(map(re.escape, self._originals))
        return re.sub(stand_ins, lambda match: self._originals[match[0]], text)

    def _stand_in(self, text: str) -> str:
        table = {}
        for char in set(text):
            if (shown := visible(char)) != char:
                # Those that share one picture get a private-use character each, to tell them apart.
                table[ord(char)] = chr(0x100000 + ord(char)) if shown == "\ufffd" else shown
                self._originals[table[ord(char)]] = char
        return text.translate(table)

    def on_paste(self, event: events.Paste) -> None:
        event.stop().prevent_default()
        self.paste(event.text.replace("\r\n", "\n").replace("\r", "\n"))
        self.focus()

    def paste(self, text: str) -> None:
        self.type_in(self._stand_in(text))

    def action_paste(self) -> None:
        self.paste(self.app.clipboard)

    def action_copy(self) -> None:
        if not self.selected_text:
            raise SkipAction
        self.app.copy_to_clipboard(self.restored(self.selected_text))

    def action_cut(self) -> None:
        if not self.selected_text:
            self.action_select_line()
        if self.selected_text:
            self.action_copy()
            self.type_in("")

    def on_key(self, event: events.Key) -> None:
        if host(self).keymap.find(event.key, "editor") == "newline":
            event.stop().prevent_default()
            self.type_in("\n")

    def type_in(self, text: str) -> None:
        self.replace(text, *self.selection, maintain_selection_offset=False)


class HoldingArea(ExactArea):
    """Holds a long text behind a placeholder, which is edited as one character."""

    def _stand_in(self, text: str) -> str:
        return self._hold(text) if len(text) > _LONGEST_UNFOLDED else super()._stand_in(text)

    def _hold(self, text: str) -> str:
        number = sum(len(stand_in) > 1 for stand_in in self._originals) + 1
        placeholder = f"⟦text {number}: {len(text):,} characters⟧"
        self._originals[placeholder] = text
        return placeholder

    @property
    def held(self) -> tuple[tuple[int, int], ...]:
        """Where in `value` each held text starts and ends."""
        ranges, gained = [], 0
        for match in _PLACEHOLDER.finditer(self.text):
            if (text := self._originals.get(match[0])) is not None:
                ranges.append((match.start() + gained, match.start() + gained + len(text)))
                gained += len(text) - len(match[0])
        return tuple(ranges)

    def _edges(self, location: Location) -> tuple[Location, Location]:
        """Those of the placeholder that the location is inside; or else the location, twice."""
        row, column = location
        if self._originals and row < self.document.line_count:
            for match in _PLACEHOLDER.finditer(self.document[row]):
                if match.start() < column < match.end() and match[0] in self._originals:
                    return (row, match.start()), (row, match.end())
        return location, location

    def edit(self, edit: Edit) -> EditResult:
        start, end = self._edges(edit.top)[edit.top == edit.bottom], self._edges(edit.bottom)[1]
        if (start, end) != (edit.top, edit.bottom):
            edit = Edit(edit.text, start, end, maintain_selection_offset=False)
        return super().edit(edit)

    def get_cursor_left_location(self) -> Location:
        return self._edges(super().get_cursor_left_location())[0]

    def get_cursor_right_location(self) -> Location:
        return self._edges(super().get_cursor_right_location())[1]

    @property
    def selected_text(self) -> str:
        start, end = sorted(self.selection)
        if start == end:
            return ""
        return self.get_text_range(self._edges(start)[0], self._edges(end)[1])

    def unfold(self) -> None:
        """Put each held text in its placeholder's place."""
        if len(self.value) > _LONGEST_UNFOLDED:
            raise ThinkchatError("This is too long to unfold here. Edit it in $EDITOR.")

        def opened(match: re.Match[str]) -> str:
            return self._unfolded(self._originals[match[0]]) if match[0] in held else match[0]

        held = set(self._originals)
        text = _PLACEHOLDER.sub(opened, self.text)
        self.replace(text, (0, 0), self.document.end, maintain_selection_offset=False)

    def _unfolded(self, text: str) -> str:
        return self._stand_in(text)


class ChatEditor(HoldingArea):
    """One of the editors under the conversation, where Enter sends."""

    def on_key(self, event: events.Key) -> None:
        host(self).dispatch_action_key(event, ("editor", "chat", "app"))


class LineEditor(ChatEditor):
    """For words that go into a thought. Up and Down pick a sentence where they have no row left."""

    def on_key(self, event: events.Key) -> None:
        navigator, cursor = self.navigator, self.cursor_location
        if event.key == "up" and not navigator.is_first_wrapped_line(cursor):
            return
        if event.key != "down" or navigator.is_last_wrapped_line(cursor):
            host(self).dispatch_action_key(event, ("line",))


class MessageEditor(ChatEditor):
    """Where Tab completes an @path, or one of the slash commands that `offer` gives for a text."""

    class LeftUpwards(Message):
        """Up was pressed while it was empty."""

    class OfferMoved(Message):
        """Another of the offered commands is highlighted."""

    def __init__(self) -> None:
        super().__init__(id="message", placeholder="Write a message, @file, !shell or /help")
        self.offer: Callable[[str], list[SlashOffer]] = lambda text: []
        self.detached: tuple[str, ...] = ()
        self.outputs: tuple[Attached, ...] = ()
        self._bang_typed = self._has_paste = False
        self._key_at = self._key_gap_s = 0.0
        self._highlighted = "", 0  # It holds for this text only.

    @property
    def typed(self) -> Typed:
        text, own, at = self.value, set(), -1
        for piece in self.text.split("@")[:-1]:
            own.add(at := at + len(self.restored(piece)) + 1)
        signs = (sign.start() for sign in re.finditer("@", text))
        pasted = tuple(sign for sign in signs if sign not in own)
        return Typed(text, pasted, self.detached, self.held, self.outputs)

    @typed.setter
    def typed(self, typed: Typed) -> None:
        self._originals, self.detached, self.outputs = {}, typed.detached, typed.outputs
        self._bang_typed, self._has_paste = False, bool(typed.text)
        text, shown, done = typed.text, "", 0
        for start, end in typed.held:
            shown += self._with_mentions(typed, done, start) + self._hold(text[start:end])
            done = end
        self._load(shown + self._with_mentions(typed, done, len(text)), text)

    @property
    def is_command(self) -> bool:
        """Whether it starts with a ! that the user has typed here."""
        return self._bang_typed and self.text.startswith("!")

    @property
    def is_all_typed(self) -> bool:
        """Ask at the key that sends it."""
        return self._key_gap_s >= _QUICKEST_ENTER_S and not self._has_paste

    def _with_mentions(self, typed: Typed, done: int, end: int) -> str:
        """That range of the text as it is shown, in which only a typed @ is a real one."""
        text, pasted, shown = typed.text, set(typed.pasted), ""
        for match in MENTION.finditer(text, done, end):
            if match.start() not in pasted:
                shown += self._unfolded(text[done : match.start()])
                shown += "@" + self._unfolded(match[0][1:])
                done = match.end()
        return shown + self._unfolded(text[done:end])

    def _unfolded(self, text: str) -> str:
        self._originals[_PASTED_AT] = "@"
        return self._stand_in(text).replace("@", _PASTED_AT)

    def paste(self, text: str) -> None:
        self._has_paste = True
        if min(self.selection) == (0, 0):
            self._bang_typed = False
        long = len(text) > _HOLD_PASTE_ABOVE_CHARS or text.count("\n") > _HOLD_PASTE_ABOVE_LINES
        self.type_in(self._hold(text) if long else self._unfolded(text))

    def get_line(self, line_index: int) -> Text:
        line = super().get_line(line_index)
        line.plain = line.plain.replace(_PASTED_AT, "@")
        return line

    def path_completions(self) -> tuple[int, list[str]]:
        row, column = self.cursor_location
        return completions(self.document[row][:column])

    @property
    def offers(self) -> tuple[list[SlashOffer], int]:
        """The commands that fit, and which of them is highlighted."""
        offers = self.offer(self.text) if self.text.startswith("/") else []
        text, index = self._highlighted
        return offers, index % len(offers) if offers and text == self.text else 0

    def on_key(self, event: events.Key) -> None:
        offers, index = self.offers
        self._key_at, self._key_gap_s = event.time, event.time - self._key_at
        if event.character == "!" and min(self.selection) == (0, 0):
            self._bang_typed = True
            self._has_paste &= bool(self.text)
        elif event.key in ("ctrl+z", "ctrl+y"):  # They can bring back what was pasted.
            self._has_paste = True
        if event.key == "up" and not self.text:
            self.post_message(self.LeftUpwards())
        elif offers and event.key in ("up", "down"):
            self._highlighted = self.text, index + (1 if event.key == "down" else -1)
            self.post_message(self.OfferMoved())
        elif offers and event.key == "tab":
            self.value = offers[index].text
        elif offers and host(self).keymap.find(event.key, "editor") == "send":
            if offers[index].implied or self._highlighted[0] == self.text:
                self.value = offers[index].text
            return
        elif event.key == "tab" and (found := self.path_completions())[1]:
            self._complete_path(*found)
        else:
            return
        event.stop().prevent_default()

    def _complete_path(self, typed: int, mentions: list[str]) -> None:
        row, column = self.cursor_location
        common = os.path.commonprefix(mentions)  # noqa: RUF071 (by character is meant)
        if len(common) >= typed:
            start, end = (row, column - typed), (row, column)
            self.replace(self._stand_in(common), start, end, maintain_selection_offset=False)
