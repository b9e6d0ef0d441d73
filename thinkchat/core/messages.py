"""A message as a list of parts, with who wrote each piece of its text."""

from collections.abc import Iterator
from typing import Annotated, Literal, Self

from msgspec import Meta

from thinkchat.support.records import Record
from thinkchat.support.text import fenced

Role = Literal["user", "assistant", "tool"]
Author = Literal["user", "model", "thinkchat"]


# These hold no cycles. Tracked, a long branch's thousands would set off full garbage collections.
class Span(Record, frozen=True, gc=False):
    author: Author
    length: Annotated[int, Meta(ge=0)]


class Written(Record, frozen=True, omit_defaults=True, gc=False):
    """Text whose spans, end to end, say who wrote each character."""

    text: str = ""
    spans: tuple[Span, ...] = ()

    @classmethod
    def by(cls, author: Author, text: str) -> Self:
        return cls(text, (Span(author, len(text)),) if text else ())

    def __add__(self, more: "Written") -> Self:
        spans, added = list(self.spans), list(more.spans)
        if spans and added and spans[-1].author == added[0].author:
            spans[-1] = Span(added[0].author, spans[-1].length + added.pop(0).length)
        return type(self)(self.text + more.text, (*spans, *added))

    def ranges(self) -> Iterator[tuple[int, int, Author]]:
        start = 0
        for span in self.spans:
            yield start, start + span.length, span.author
            start += span.length

    def between(self, low: int, high: int) -> Self:
        sizes = ((author, min(end, high) - max(start, low)) for start, end, author in self.ranges())
        spans = tuple(Span(author, size) for author, size in sizes if size > 0)
        return type(self)(self.text[low:high], spans)

    def text_by(self, author: Author) -> str:
        return "".join(self.text[start:end] for start, end, who in self.ranges() if who == author)


class Text(Written, frozen=True, tag="text"):
    """What a user says, or a model answers."""


class Origin(Record, frozen=True):
    """The file that an attachment came from, as it was then. `span` is a range such as ":3-5"."""

    path: str
    digest: str
    span: str = ""


class Attached(Text, frozen=True, tag="attached"):
    """A file or a command's output. Its `text` is what the model reads: the name, and a fence."""

    name: str = ""
    origin: Origin | None = None

    @classmethod
    def of(cls, name: str, content: str, origin: Origin | None = None) -> Self:
        return cls.by("user", f"\n\n{name}:\n{fenced(content)}").replace(name=name, origin=origin)

    @property
    def content(self) -> str:
        block = self.text.removeprefix(f"\n\n{self.name}:\n")
        return block.partition("\n")[2].rpartition("\n")[0]


class Image(Record, frozen=True, omit_defaults=True, tag="image"):
    """A picture in a user's message or among tool results. `data` is in base64."""

    media_type: Annotated[str, Meta(pattern=r"\Aimage/[\w.+-]{1,40}\Z")]
    data: Annotated[str, Meta(pattern=r"\A[A-Za-z0-9+/=]+\Z")]
    name: str = ""
    origin: Origin | None = None

    @property
    def url(self) -> str:
        return f"data:{self.media_type};base64,{self.data}"


class Reasoning(Written, frozen=True, tag="reasoning"):
    """What stands inside the think block."""


class ToolCall(Record, frozen=True, tag="tool_call"):
    """`arguments` is JSON, as it was written: spelled again, it would break the cache."""

    id: str
    name: str
    arguments: str


class ToolResult(Record, frozen=True, tag="tool_result"):
    call: str
    content: str


Attachment = Attached | Image
Part = Text | Attached | Image | Reasoning | ToolCall | ToolResult


def placeholder(kind: str) -> str:
    return f"[{kind} left out: this model is given only text]"


class Pin(Record, frozen=True):
    """Token ids to use from `offset` on, for as long as they spell the text there.

    Generated text does not always tokenise back to the ids that it came from.
    """

    offset: int
    ids: tuple[int, ...]


class Transcript(Record, frozen=True):
    """A reply as the model saw and wrote it, from the end of the assistant header.

    `cuts` are offsets that no token may span; `template` is the fingerprint of the template
    whose spelling this is.
    """

    text: str
    template: str
    cuts: tuple[int, ...] = ()
    pins: tuple[Pin, ...] = ()


class BaseMessage(Record, frozen=True, gc=False):
    """What one side says, in order."""

    role: Role
    parts: tuple[Part, ...] = ()

    @property
    def thought(self) -> Reasoning:
        return sum((part for part in self.parts if isinstance(part, Reasoning)), Reasoning())

    @property
    def body(self) -> Text:
        return sum((part for part in self.parts if isinstance(part, Text)), Text())

    @property
    def calls(self) -> tuple[ToolCall, ...]:
        return tuple([part for part in self.parts if isinstance(part, ToolCall)])

    @property
    def results(self) -> tuple[ToolResult, ...]:
        return tuple(part for part in self.parts if isinstance(part, ToolResult))

    @property
    def images(self) -> tuple[Image, ...]:
        return tuple([part for part in self.parts if isinstance(part, Image)])

    @property
    def attachments(self) -> tuple[Attachment, ...]:
        return tuple(part for part in self.parts if isinstance(part, Attachment))

    @property
    def typed(self) -> str:
        """The text without what is attached."""
        return "".join([part.text for part in self.parts if type(part) is Text])

    @property
    def visible(self) -> str:
        """All but the reasoning: the text, and then each call and result."""
        texts = [self.content]
        for part in self.parts:
            if isinstance(part, ToolCall):
                texts += [part.name, part.arguments]
            elif isinstance(part, ToolResult):
                texts.append(part.content)
        return "\n".join(texts)

    @property
    def reasoning(self) -> str:
        return "".join([part.text for part in self.parts if isinstance(part, Reasoning)])

    @property
    def content(self) -> str:
        return "".join([part.text for part in self.parts if isinstance(part, Text)])


class Message(BaseMessage, frozen=True):
    """A message for a prompt. A reply's `transcript` lets a later prompt repeat it exactly."""

    transcript: Transcript | None = None

    @classmethod
    def user(cls, text: str, *attachments: Attachment) -> Self:
        """Images go first, where vision models were trained to find them."""
        parts = [Text.by("user", text), *attachments]
        return cls("user", tuple(sorted(parts, key=lambda part: not isinstance(part, Image))))

    def without_images(self) -> Self:
        """With a placeholder for each, for a model that cannot see."""
        if not (images := self.images):
            return self
        note = placeholder("image")
        if results := self.results:
            last = results[-1].replace(content=results[-1].content + f"\n{note}" * len(images))
            return self.replace(parts=(*results[:-1], last))
        stand_in = Text.by("thinkchat", f"{note}\n")
        parts = (stand_in if isinstance(part, Image) else part for part in self.parts)
        return self.replace(parts=tuple(parts))

    @classmethod
    def assistant(
        cls, answer: Text, thought: Reasoning, transcript: Transcript | None = None
    ) -> Self:
        return cls("assistant", tuple(part for part in (thought, answer) if part.text), transcript)

    @classmethod
    def plain(cls, role: Role, content: str, reasoning: str = "") -> Self:
        """A message that was all written by its own side."""
        if role == "assistant":
            return cls.assistant(Text.by("model", content), Reasoning.by("model", reasoning))
        return cls.user(content)
