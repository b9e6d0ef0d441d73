"""The editor for the message, which tells a typed @ from a pasted one."""

import os
import re
from collections.abc import Callable

from rich.text import Text
from textual import events
from textual.message import Message

from thinkchat.chat.attachments import MENTION, completions
from thinkchat.store.drafts import Typed
from thinkchat.tui.host import host
from thinkchat.tui.slash import SlashOffer
from thinkchat.tui.widgets.editors import ChatEditor

_PASTED_AT = "\U00100040"  # A private-use character, drawn as @, which therefore attaches nothing.
_HOLD_PASTE_ABOVE_CHARS, _HOLD_PASTE_ABOVE_LINES = 2000, 20


class MessageEditor(ChatEditor):
    """Tab completes an @path or a slash command. `offer` gives the commands that fit a text."""

    class LeftUpwards(Message):
        """Up was pressed while it was empty."""

    class OfferMoved(Message):
        """Another of the offered commands is highlighted."""

    def __init__(self) -> None:
        super().__init__(id="message", placeholder="Write a message. @ attaches, / commands.")
        self.offer: Callable[[str], list[SlashOffer]] = lambda text: []
        self.detached: tuple[str, ...] = ()
        self._highlighted = "", 0  # It holds for this text only.

    @property
    def typed(self) -> Typed:
        text, own, at = self.value, set(), -1
        for piece in self.text.split("@")[:-1]:
            own.add(at := at + len(self.restored(piece)) + 1)
        signs = (each.start() for each in re.finditer("@", text))
        pasted = tuple(each for each in signs if each not in own)
        return Typed(text, pasted, self.detached, self.held)

    @typed.setter
    def typed(self, typed: Typed) -> None:
        self._originals, self.detached = {}, typed.detached
        text, shown, done = typed.text, "", 0
        for start, end in typed.held:
            shown += self._with_mentions(typed, done, start) + self._hold(text[start:end])
            done = end
        self._load(shown + self._with_mentions(typed, done, len(text)), text)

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
        event.stop()
        event.prevent_default()

    def _complete_path(self, typed: int, mentions: list[str]) -> None:
        row, column = self.cursor_location
        common = os.path.commonprefix(mentions)  # noqa: RUF071 (by character is meant)
        if len(common) >= typed:
            start, end = (row, column - typed), (row, column)
            self.replace(self._stand_in(common), start, end, maintain_selection_offset=False)
