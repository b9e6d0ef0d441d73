"""What the live checks share: short requests, what is known so far, and the form of a finding."""

import textwrap
from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import Literal

from thinkchat.backends.protocol import Backend, Capabilities
from thinkchat.errors import ThinkchatError
from thinkchat.generate.events import Ended, Event
from thinkchat.generate.fold import Fold
from thinkchat.generate.policies import policies_for
from thinkchat.generate.run import run
from thinkchat.generate.verdicts import Policy, Stop
from thinkchat.messages import Message
from thinkchat.prefill import BASELINE, Preset
from thinkchat.records import Record
from thinkchat.reply import Reply
from thinkchat.request import Request, Tools
from thinkchat.settings import Sampling, Settings

CheckOutcome = Literal["works", "fails", "does not apply", "unknown"]
# Some templates put a long text of their own in the place of a missing one.
_SYSTEM = "Be brief."


@dataclass(frozen=True)
class Assessment:
    """What one check concludes, and what the user can do about it."""

    outcome: CheckOutcome
    detail: str
    remedy: str | None = None


class ReplyExcerpt(Record, frozen=True):
    """What the model itself wrote in one reply, and how the request got to it."""

    route: str | None
    reasoning: str
    answer: str
    notices: tuple[str, ...]


class CheckResult(Record, frozen=True):
    """A check's line in the report, with the replies that it rests on."""

    check: str
    outcome: CheckOutcome
    detail: str
    remedy: str | None = None
    replies: tuple[ReplyExcerpt, ...] = ()


def own_reasoning(reply: Fold) -> str:
    return reply.message.thought.text_by("model")


def own_answer(reply: Fold) -> str:
    return reply.message.body.text_by("model")


def own_text(reply: Fold) -> str:
    return own_reasoning(reply) + own_answer(reply)


def quoted(text: str) -> str:
    """Only whole words are kept, so that a key which a server echoes can still be hidden."""
    short = textwrap.shorten(text, 64, placeholder="…", break_on_hyphens=False)
    return f'"{short}"' if short else "nothing"


class _StopAt(Policy):
    def __init__(self, text: str) -> None:
        self._text = text

    def watch(self, event: Event | None, reply: Fold) -> Stop | None:
        return Stop() if self._text in own_text(reply) else None


class Checkup:
    """One backend under test, and what is known of it so far. `hosted` is a provider's API."""

    def __init__(self, backend: Backend, settings: Settings, hosted: bool) -> None:
        self._backend = backend
        self._settings = Settings(_SYSTEM, settings.history, source=settings.source)
        self.remote, self.hosted = settings.source.remote, hosted
        self.outcomes: dict[str, CheckOutcome] = {}
        self.excerpts: list[ReplyExcerpt] = []
        self.repeats_numbers = False  # The model is able enough for the checks of prefills.
        self.thinks_unasked = False
        self.loses_prefills = False

    async def capabilities(self) -> Capabilities:
        return await self._backend.open()

    def works(self, check: str) -> bool:
        return self.outcomes.get(check) == "works"

    async def ask(
        self,
        text: str,
        tokens: int,
        preset: Preset = BASELINE,
        *,
        history: Sequence[Message] = (),
        until: str = "",
        logprobs: int | None = None,
        tools: Tools | None = None,
    ) -> Fold:
        """A greedy reply, which is stopped once it holds `until`. Raises what made it fail."""
        sampling = Sampling(temperature=0, max_tokens=tokens)
        settings = self._settings.replace(sampling=sampling, logprobs=logprobs)
        request = Request((*history, Message.user(text)), settings, preset.prefill, tools=tools)
        facts = Reply.under(preset)
        policies = policies_for(preset, request) + ([_StopAt(until)] if until else [])
        fold, error = Fold(request, facts), None
        async with aclosing(run(self._backend, request, policies)) as events:
            async for event in events:
                fold.add(event)
                error = event.error if isinstance(event, Ended) else None
        if isinstance(error, ThinkchatError):
            raise error
        reply = fold.reply
        self.excerpts.append(
            ReplyExcerpt(reply.route, own_reasoning(fold), own_answer(fold), reply.notices)
        )
        return fold
