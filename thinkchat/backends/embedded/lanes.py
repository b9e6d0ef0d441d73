"""The books of the KV cache: what each lane holds, and how far back it can go."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from thinkchat.backends.embedded.native import LANES, Model, NoRoom
from thinkchat.backends.embedded.snapshots import Checkpoint, Snapshot, shared_length

CHECKPOINT_EVERY = 128  # Tokens: the most that an edit inside a long text reads again.
_PROTECTED = 4  # The newest boundaries are those of the last turn.


@dataclass(eq=False)
class Lane:
    index: int
    tokens: list[int] = field(default_factory=list)
    checkpoints: list[Checkpoint] = field(default_factory=list)
    asked: int = 0  # Tokens after these were read by warm-up, and no request has used them yet.
    busy: bool = False


class Lanes:
    def __init__(self, model: Model, checkpoint_bytes: int) -> None:
        self.model = model
        self.all = [Lane(index) for index in range(LANES)]
        self.newest = self.all[0]
        self.needs_checkpoints = bool(model.recurrent or model.window)
        self._lane_budget = checkpoint_bytes // LANES

    def reusable(self, lane: Lane, wanted: Sequence[int]) -> int:
        shared = shared_length(lane.tokens, wanted)
        if shared == len(lane.tokens) or self.model.can_cut(lane.index, shared):
            return shared
        return max((c.position for c in lane.checkpoints if c.position <= shared), default=0)

    def claim(self, wanted: Sequence[int], keep_other: bool = True) -> Lane:
        """A free lane that holds as much of `wanted` as can be had. One must be free.

        Going back past a reply forks instead, so that the reply can still be continued.
        """
        source = max(self.all, key=lambda lane: (self.reusable(lane, wanted), lane is self.newest))
        position, lane = self.reusable(source, wanted), source
        spare = next((other for other in self.all if other is not source and not other.busy), None)
        if spare and (source.busy or (keep_other and 0 < position < source.asked)):
            self.model.fork(source.index, spare.index)
            spare.tokens, spare.checkpoints = source.tokens[:], source.checkpoints[:]
            lane, spare.asked = spare, source.asked
        elif spare and not (keep_other and position):
            self.rewind(spare, 0)
        self.rewind(lane, position)
        lane.busy, self.newest = True, lane
        return lane

    def rewind(self, lane: Lane, position: int) -> None:
        """`position` comes from `reusable`. If the engine refuses it, the lane starts empty."""
        model = self.model
        if 0 < position < len(lane.tokens):
            saved = next((c for c in lane.checkpoints if c.position == position), None)
            ready = model.can_cut(lane.index, position) or (
                saved is not None and model.restore(lane.index, saved.state, partial=True)
            )
            if not (ready and model.remove(lane.index, position)):
                position = 0
        if not position:
            model.remove(lane.index)
        del lane.tokens[position:]
        lane.checkpoints = [c for c in lane.checkpoints if c.position <= position]
        lane.asked = min(lane.asked, position)

    def extend(self, additions: Sequence[tuple[Lane, Sequence[int]]], outputs: int) -> None:
        entries = [
            (lane.index, len(lane.tokens) + offset, token)
            for lane, tokens in additions
            for offset, token in enumerate(tokens)
        ]
        try:
            self.model.decode(entries, outputs)
        except NoRoom:
            self._empty_idle()
            self.model.decode(entries, outputs)
        for lane, tokens in additions:
            lane.tokens += tokens

    def checkpoint(self, lane: Lane, boundary: bool) -> None:
        """Take one at a turn boundary, or elsewhere if the last lies far back."""
        position = len(lane.tokens)
        distance = position - (lane.checkpoints[-1].position if lane.checkpoints else 0)
        if not self.needs_checkpoints or distance < (1 if boundary else CHECKPOINT_EVERY):
            return
        state = self.model.save(lane.index, partial=True)
        lane.checkpoints.append(Checkpoint(position, state, boundary))
        self._thin_out(lane.checkpoints)

    def _thin_out(self, checkpoints: list[Checkpoint]) -> None:
        """Drop those whose loss costs the fewest tokens, so that the rest stay spread out."""
        while sum(len(each.state) for each in checkpoints) > self._lane_budget:
            recent = [each.position for each in checkpoints if each.boundary][-_PROTECTED:]
            starts = [0, *(each.position for each in checkpoints)]
            costs = [
                (each.position in recent, each.position - start)
                for each, start in zip(checkpoints, starts, strict=False)
            ]
            del checkpoints[costs.index(min(costs))]

    def snapshot(self) -> Snapshot:
        lane = self.newest
        boundaries = [each for each in lane.checkpoints if each.boundary]
        # The first follows the system text, which other conversations share.
        kept = boundaries[:1] + boundaries[1:][-_PROTECTED - 1 :]
        return Snapshot(lane.tokens[:], kept, self.model.save(lane.index, partial=False))

    def adopt(self, snapshot: Snapshot) -> None:
        """No lane may be busy."""
        self._empty_idle()
        lane = self.newest
        if self.model.restore(lane.index, snapshot.state, partial=False):
            lane.tokens, lane.checkpoints = snapshot.tokens, snapshot.checkpoints
            lane.asked = len(lane.tokens)
            self._thin_out(lane.checkpoints)
        else:
            self.rewind(lane, 0)

    def _empty_idle(self) -> None:
        for lane in self.all:
            if not lane.busy:
                self.rewind(lane, 0)
