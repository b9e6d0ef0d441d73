"""Removing a prefill that the server sends back."""

from thinkchat.prompt.words import squashed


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
