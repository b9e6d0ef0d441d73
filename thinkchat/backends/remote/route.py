"""What the raw and the chat route have in common.

A marker that is only text is kept so. A server that takes token ids gets them cut inside it, and
one that takes only text gets an invisible joiner there, which is taken out of the reply again.
"""

import re
from typing import Protocol

from thinkchat.backends.events import (
    AnswerDelta,
    Called,
    Event,
    Miscalled,
    ReasoningDelta,
    TextEvent,
)
from thinkchat.backends.remote.chunks import Chunk
from thinkchat.backends.remote.faults import ServerFault
from thinkchat.backends.remote.stream import Json
from thinkchat.core.messages import Message, Transcript
from thinkchat.core.prefill import Prefill
from thinkchat.core.reply import SentPrompt, Usage
from thinkchat.core.request import Request
from thinkchat.prompt.frame import Markers, escapes, texts_of
from thinkchat.support.errors import Unsupported
from thinkchat.support.records import Record
from thinkchat.support.text import one_line, visible

_INVISIBLE = "\u2060\u2061\u2062\u2063\u2064\u200b"
_ESCAPED_IN_JSON = re.compile(r'\\.|["\n\t]')


class Unrenderable(Unsupported):
    """The template fails here on this conversation. The server may still manage."""


class Reader(Protocol):
    """Turns the chunks of one reply into text events, with the prefill left out."""

    @property
    def thinking(self) -> bool: ...

    @property
    def overrun(self) -> bool:
        """The turn is over, though the server goes on."""

    @property
    def applied(self) -> bool | None: ...

    def feed(self, chunk: Chunk) -> list[TextEvent]: ...

    def finish(self, complete: bool, at_limit: bool = False) -> list[TextEvent]:
        """Give up the text that was held back."""

    def transcript(self) -> Transcript | None: ...

    async def account(self, cached: int | None) -> SentPrompt:
        """The prompt, with what is known of it now that the reply is over."""


class HttpCall(Record, frozen=True):
    """A request that is ready to be sent. `joiner` stands inside the markers that it quotes."""

    path: str
    body: Json
    prompt: SentPrompt
    reader: Reader
    usage: Usage
    notices: tuple[str, ...]
    alternatives: int | None = None
    joiner: str = ""


class Route(Protocol):
    name: str

    async def prepare(self, request: Request) -> HttpCall:
        """The call for a request. Unsupported: try another route. CannotPrefill has no remedy."""

    def adapt(self, call: HttpCall, fault: ServerFault) -> bool:
        """Learn from a refusal. True if the same request is now worth preparing again."""


def with_cuts(reply: Message, markers: Markers) -> Message:
    """The reply, whose transcript is cut inside each marker that its parts hold as text.

    A transcript does not say which markers were tokens: a server gives no ids, and takes no pins.
    """
    transcript, said = reply.transcript, "\n".join(texts_of([reply]))
    if not (transcript and (found := set(markers.find(said)))):
        return reply
    written = transcript.text
    spans = [(0, len(written), {name for name in found if written.count(name) <= said.count(name)})]
    # The others also stand there as real markers, so the text is followed through the transcript.
    position = 0
    for piece in _ESCAPED_IN_JSON.split(said):
        # Bare punctuation may be JSON's own, which not every format of calls has.
        if re.search(r"[\w`]", piece) and (start := written.find(piece, position)) >= 0:
            position = start + len(piece)
            spans.append((start, position, set(markers.find(piece))))
    cuts = set(transcript.cuts)
    for start, end, names in spans:
        for name in names:
            inside = markers.mask(name, "\0").index("\0")
            matches = re.compile(re.escape(name)).finditer(written, start, end)
            cuts |= {match.start() + inside for match in matches}
    return reply.replace(transcript=transcript.replace(cuts=tuple(sorted(cuts))))


def unused_joiner(text: str) -> str:
    """An invisible character that the text does not hold, so any in the reply is a copy of ours."""
    unused = (char for char in _INVISIBLE if char not in text and escapes(char)[0] not in text)
    return next(unused, "\U000e0001")


def without_joiner(events: list[TextEvent], joiner: str) -> list[TextEvent]:
    kept: list[TextEvent] = []
    for event in events:
        if isinstance(event, Called):
            arguments = event.call.arguments.replace(joiner, "").replace(escapes(joiner)[0], "")
            kept.append(event.replace(call=event.call.replace(arguments=arguments)))
        elif not isinstance(event, ReasoningDelta | AnswerDelta | Miscalled):
            kept.append(event)
        elif (text := event.text.replace(joiner, "")) or isinstance(event, Miscalled):
            kept.append(event.replace(text=text))
    return kept


def marker_notices(markers: Markers, request: Request, joiner: str) -> list[str]:
    texts = [request.settings.system, request.prefill.reasoning, request.prefill.answer]
    texts += texts_of(request.messages)
    if not (found := markers.find("\n".join(texts))):
        return []
    outcome = "it went with an invisible character inside" if joiner else "it went as it is"
    return [
        f"The text holds {visible(one_line(found[0]))}, which the server may read as a chat "
        f"marker: {outcome}."
    ]


class HeldSpaces:
    """Keeps a prefill's last spaces back: they would garble the next token, or be refused.

    `prefill` is what to send. The reply keeps the user's spaces, and not the model's copy.
    """

    def __init__(self, prefill: Prefill, newlines: bool = False) -> None:
        text = prefill.open_text
        kept = text.rstrip(None if newlines else " \t") or text
        self._held = text[len(kept) :]
        self._kind = AnswerDelta if prefill.closed else ReasoningDelta
        self.prefill = Prefill(prefill.reasoning, True, kept) if prefill.closed else Prefill(kept)

    def without_copy(self, event: Event) -> Event | None:
        if not (self._held and isinstance(event, ReasoningDelta | AnswerDelta)):
            return event
        text = event.text
        while text and isinstance(event, self._kind) and self._held.startswith(text[0]):
            text, self._held = text[1:], self._held[1:]
        self._held = "" if text else self._held
        return event.replace(text=text) if text else None
