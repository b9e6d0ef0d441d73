"""How one model spells its tool calls."""

import re
from dataclasses import dataclass
from functools import cached_property, lru_cache

ID = "\0"  # Stands in markup for a call's id or number.
KIND = "\1"  # And for the name of a value's JSON type.
MARKER = re.compile(r"<[^<>\s]{1,60}(?: \w{1,30})?>|\[/?[A-Z_]{2,40}\]")
_ATOM = re.compile(rf"{MARKER.pattern}|\w+|\S")
_TAG = re.compile(
    rf"(?:{MARKER.pattern})[\w:.-]{{1,30}}(?:{MARKER.pattern})"  # <|close|>call<|sep|>
    rf"|\](?:{MARKER.pattern})\[(?:{MARKER.pattern}|<[^<]*)"  # With a namespace before it.
    rf"|{MARKER.pattern}|<[^<]*|[\w.:]+|`+|\S"
)


@lru_cache(maxsize=512)
def atoms(markup: str) -> tuple[str, ...]:
    return tuple(_ATOM.findall(markup))


@lru_cache(maxsize=512)
def tags(markup: str) -> tuple[str, ...]:
    """The parts of markup that a model leaves out or repeats as a whole."""
    return tuple(tag.strip() for tag in _TAG.findall(markup))


@lru_cache(maxsize=512)
def lead(markup: str) -> str:
    """A start of the markup that is worth searching a text for."""
    markup = markup.strip()
    worded = (atom for atom in _ATOM.finditer(markup) if re.search(r"\w", atom[0]))
    return markup[: next((atom.end() for atom in worded), None)].partition("\n")[0]


def shared_start(text: str, other: str) -> str:
    """The start of `text`, up to the last atom that `other` begins with too."""
    end = 0
    for own, theirs in zip(_ATOM.finditer(text), _ATOM.finditer(other), strict=False):
        if own[0] != theirs[0]:
            break
        end = own.end()
    return text[:end]


@dataclass(frozen=True)
class Envelope:
    """One JSON object holds the name and the arguments. Without keys, it maps one to the other."""

    name_key: str | None
    arguments_key: str | None


@dataclass(frozen=True)
class Braces:
    """The name is followed by an object: JSON, or with bare keys and strings between `quote`s."""

    quote: str = ""


@dataclass(frozen=True)
class Tags:
    """The name is followed by: key_start, a key, key_end, its value, value_end, and so on."""

    key_start: str
    key_end: str
    value_end: str
    typed_key_end: str  # Before a value that is no string; most formats do not tell them apart.
    verbatim: tuple[str, str] | None = None  # Around a string that holds markup, as CDATA is.


@dataclass(frozen=True)
class Elements:
    """The name is followed by an XML element for each key, with `prefix` before every tag.

    An element holds text or more elements. Those of a list are all named `item`.
    """

    prefix: str
    item: str = "item"


@dataclass(frozen=True)
class Keywords:
    """The name is followed by Python's keyword arguments."""


Body = Envelope | Braces | Tags | Elements | Keywords


@dataclass(frozen=True)
class CallFormat:
    """Calls are: opening, body, call_end, then between, body, call_end for each more, closing."""

    body: Body
    opening: str  # At the start of the answer.
    opening_after_text: str
    before_name: str  # Within the body, as is `after_name`.
    after_name: str
    call_end: str
    between: str | None  # None if a turn holds only one call.
    closing: str
    stop: str  # Ends a turn that has calls.
    header_end: str = ""  # Set where a call is a message of its own, with the name in its header.
    text_end: str = ""  # The start of `opening_after_text` that only ends the text.

    @property
    def marked(self) -> bool:
        """Whether a marker leads to a call. If none does, only a known name tells it from text."""
        return bool(MARKER.search(self.opening) or "<" in self.opening or self.header_end)

    @property
    def value_end(self) -> str:
        """What ends a value in which nothing is escaped, and which can therefore quote it."""
        match self.body:
            case Tags(value_end=end) | Braces(quote=end):
                return end.strip()
            case Elements(prefix=prefix):
                return prefix + "</"
            case Keywords():
                return tags(self.call_end + self.closing)[-1]
        return ""

    @cached_property
    def openings(self) -> tuple[str, ...]:
        """What may stand before a call's body: all of the opening, or its last tags."""
        opening = self.opening_after_text.removeprefix(self.text_end)
        parts = tags(opening)
        shortened = [
            " ".join(parts[start:])
            for start in range(1, len(parts))
            if self.marked and "<" in parts[start]
        ]
        return tuple(text for text in dict.fromkeys([opening, *shortened]) if text.strip())

    @property
    def numbered(self) -> bool:
        """Whether a call shows a number or an id."""
        return ID in self.before_name + self.after_name

    def written_ids(self, turn: str) -> list[str]:
        """The ids that a model gave its calls, where they have the shape of our own."""
        if self.before_name.startswith(ID):
            return re.findall(rf"([\w-]+){re.escape(self.before_name.removeprefix(ID))}", turn)
        lead, has_id, _ = self.after_name.partition(ID)
        return re.findall(rf"{re.escape(lead)}([A-Za-z0-9]{{9}})\b", turn) if has_id else []

    @property
    def markers(self) -> set[str]:
        spelled = [self.opening, self.opening_after_text, self.after_name, self.call_end]
        spelled += [self.before_name, self.between or "", self.closing, self.stop]
        if isinstance(self.body, Braces | Tags):
            spelled += [text for text in vars(self.body).values() if isinstance(text, str)]
        found = set(MARKER.findall(" ".join(spelled)))
        return found | {self.body.prefix} - {""} if isinstance(self.body, Elements) else found

    def lead(self, after_text: bool) -> str:
        return self.opening_after_text if after_text else self.opening
