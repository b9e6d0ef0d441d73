"""Removing reasoning that a server sends twice: in its own field, and again in the content."""

import re

from thinkchat.prompt.words import squashed

# Characters. An answer may well begin with the words of a shorter thought.
_SURELY_REPEATED = 120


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
        self._thought = self._content = ""

    def add_thought(self, text: str) -> None:
        self._thought += squashed(text)

    def add_content(self, text: str) -> None:
        self._content += squashed(text)

    @property
    def possible(self) -> bool:
        """The content so far is a part of such a repeat."""
        whole = self._thought + squashed(self._close)
        return bool(self._thought) and whole.startswith(self._content) and whole != self._content

    def removed_from(self, content: str) -> str:
        """The closing marker stays."""
        thought, close = self._thought, self._close
        if thought and self._content.startswith(thought + squashed(close)):
            return close + content.split(close, thought.count(close) + 1)[-1]
        goes_on = self._content.startswith(thought) and self._content != thought
        if goes_on and len(thought) >= _SURELY_REPEATED:
            return re.sub(rf"^(?:\s*\S){{{len(thought)}}}\s*", "", content)
        return content
