"""Getting from one thought the replies of all the rules that would only have ended it sooner.

The rules watch the thought as it is written, and where one would end it, a fork point is noted. A
fork is then the request that a run under that rule would have made next.
"""

from collections.abc import Mapping

from thinkchat.generate.events import Event
from thinkchat.generate.fold import Fold
from thinkchat.generate.leanings import ExitWhenSure, Probing
from thinkchat.generate.policies import Budget, policies_for
from thinkchat.generate.verdicts import Policy, Splice, Verdict
from thinkchat.lab.experiment import ForkPoint, Run
from thinkchat.messages import Message, Reasoning, Text
from thinkchat.node import Node
from thinkchat.prefill import BASELINE, CUE, Prefill, Preset
from thinkchat.reply import Reply
from thinkchat.request import Request


def _enders(preset: Preset) -> list[Policy]:
    enders: list[Policy] = [] if preset.budget is None else [Budget(preset.budget, preset.wrap_up)]
    exits = preset.exit_when_sure is not None
    return [*enders, ExitWhenSure(preset)] if exits else enders


class NoteForkPoints(Policy):
    """Notes where each of the arms would end the thought, and lets it go on."""

    probes = True  # For the transcript at each line's end, and checkpoints to fork from.

    def __init__(self, arms: Mapping[int, Preset]) -> None:
        self._watching = {arm: _enders(preset) for arm, preset in arms.items()}
        self._points = {arm: ForkPoint(arm) for arm in arms}
        exits = any(preset.exit_when_sure is not None for preset in arms.values())
        self.policies: list[Policy] = [self, Probing(CUE, to_stop=True)] if exits else [self]

    @property
    def points(self) -> tuple[ForkPoint, ...]:
        return tuple(self._points.values())

    def watch(self, event: Event | None, reply: Fold) -> Verdict:
        for arm, enders in list(self._watching.items()):
            verdicts = (ender.watch(event, reply) for ender in enders)
            if splice := next((said for said in verdicts if isinstance(said, Splice)), None):
                del self._watching[arm]
                self._points[arm] = _fork_point(arm, splice, reply)
        return None


def _fork_point(arm: int, splice: Splice, fold: Fold) -> ForkPoint:
    message, reply = fold.message, fold.reply
    thought, written = message.reasoning, message.transcript.text if message.transcript else ""
    dialect = fold.capabilities.dialect if fold.capabilities else None
    # Where the closing starts with a newline, the parser passes one on only if another follows.
    follows = bool(dialect and dialect.closing.startswith("\n") and thought.endswith("\n"))
    held = "\n" if follows or (thought and written.endswith(thought + "\n")) else ""
    costs = reply.usage.generated or 0, len(reply.probes), reply.usage.probed
    return ForkPoint(arm, splice.cause, len(thought), held, *costs, reply.timing.wall_s or 0.0)


class _WrapUp(Policy):
    """Closes the thought before the model adds to it."""

    def __init__(self, splice: Splice) -> None:
        self._splice: Splice | None = splice

    def watch(self, event: Event | None, reply: Fold) -> Verdict:
        splice, self._splice = self._splice, None
        return splice


def fork(
    request: Request, trunk: Run, point: ForkPoint, wrap_up: str
) -> tuple[Request, list[Policy]]:
    """The trunk's `request`, resumed at a fork point. The transcript pins the cached tokens."""
    assert point.cause
    whole, settings = trunk.message.message, request.settings
    thought = whole.thought.between(0, point.offset) + Reasoning.by("model", point.held)
    if limit := settings.sampling.max_tokens:
        sampling = settings.sampling.replace(max_tokens=max(1, limit - point.tokens))
        settings = settings.replace(sampling=sampling)
    start = Message.assistant(Text(), thought, whole.transcript)
    request = request.replace(settings=settings, prefill=Prefill(thought.text), resumes=start)
    return request, [_WrapUp(Splice(wrap_up, point.cause)), *policies_for(BASELINE, request)]


def joined(trunk: Run, point: ForkPoint, rest: Node) -> Node:
    """A fork's reply, with the figures of a run that had written the thought itself."""
    first, last = trunk.reply, rest.reply or Reply()
    generated, reasoning = last.usage.generated, last.usage.reasoning
    inexact = {"generated", "reasoning"} & set(last.usage.estimated)
    usage = (first if point.tokens else last).usage.replace(  # The prompt is the first pass's.
        generated=None if generated is None else point.tokens + generated,
        reasoning=None if reasoning is None else point.tokens + reasoning,
        probed=point.probed,
        estimated=tuple(sorted({*first.usage.estimated, *inexact})),
    )
    timing = first.timing.replace(
        wall_s=point.seconds + (last.timing.wall_s or 0),
        shared=first.timing.shared or last.timing.shared,
    )
    facts = {"settings": first.settings, "probes": first.probes[: point.probes]}
    return rest.replace(reply=last.replace(usage=usage, timing=timing, **facts))


def under(preset: Preset, shared: Node) -> Node:
    """A shared reply as this preset's own, which is probed only if it exits when sure."""
    reply = (shared.reply or Reply()).replace(preset=Reply.under(preset).preset, transcript=None)
    if preset.exit_when_sure is None:
        reply = reply.replace(probes=(), usage=reply.usage.replace(probed=0))
    return shared.replace(reply=reply)
