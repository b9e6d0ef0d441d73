"""The KV cache: what each lane holds, whose it is, and how far back it can go.

Recurrent and sliding-window states cannot be cut back, so those models get checkpoints: at turn
boundaries, before the prefill and at intervals. When the cache is full, the idle lanes that cost
least to process again go first, so a short side request leaves a long conversation its lane.
One that goes is parked in the computer's memory, for as long as that budget lasts. So is a
long start that conversations share, such as an agent's system text and tools, and it goes last.
"""

import itertools
import time
from collections.abc import Iterable, Set
from dataclasses import dataclass, field, replace
from functools import partial

from thinkchat.core.request import PRIVATE_BLOCK
from thinkchat.engine.native import Model
from thinkchat.engine.snapshots import Checkpoint, Snapshot, Snapshots
from thinkchat.support.files import MB
from thinkchat.support.text import common_prefix

CHECKPOINT_EVERY = 128  # Tokens: the most that an edit inside a long text processes again.
_REDO_SECONDS = 0.5  # On a GPU, where a checkpoint costs more than processing so few.
_FORK_TOKENS = 40  # More than a probe's cue and answer.
_PROTECTED = 4  # The newest boundaries are those of the last turn.
_IDLE_LANES_EACH = 2  # For a conversation: its last reply, and the next prompt.
_WORTH_PARKING, _LONG_PREFIX = 128, 512  # Tokens.
_SLIGHT_TURN = 1024  # Tokens. Most are a thought, which the next prompt does not hold.
_SIBLING_OVERLAP = 32  # Tokens before a fork, by which a draft finds its place in the other.


@dataclass(frozen=True)
class Wanted:
    """The tokens that a request would like to find cached, for the conversation `owner`.

    `edges` are where its messages start. The first `own` tokens end with what the model wrote for
    this very conversation.
    """

    ids: list[int]
    owner: str | None = None
    edges: frozenset[int] = frozenset()
    scope: str = ""
    own: int = 0
    on_disk: bool = True  # Whether its conversation has snapshots.
    slight: bool = False  # It is a short first message that will seldom get a second.

    def shared_with(self, tokens: list[int], edges: Set[int], scope: str) -> int:
        """How many of another prompt's tokens may be reused.

        Both the count and the time would tell a client how far its guess at that prompt was right,
        token by token. So it gets nothing of another scope's, and of its own only whole messages
        and whole blocks.
        """
        shared = common_prefix(tokens, self.ids) if scope == self.scope else 0
        if not self.scope or shared == len(tokens):
            return shared
        blocks = shared - shared % PRIVATE_BLOCK
        return max(blocks, *(at for at in (0, self.own, *edges) if at <= shared))


@dataclass(eq=False)
class Lane:
    """One of llama.cpp's sequences. `owner` is the conversation that it was last used for."""

    index: int
    tokens: list[int] = field(default_factory=list)
    checkpoints: list[Checkpoint] = field(default_factory=list)
    edges: frozenset[int] = frozenset()  # Where the messages of its prompts start.
    tried: int = 0  # Where a checkpoint was last due, whether or not it was kept.
    requested: int = 0  # Tokens after these are from warm-up, and no request has used them.
    owner: str | None = None
    scope: str = ""
    lasting: int | None = None  # Tokens after these, such as a draft's, must not reach the disk.
    claimed: float = 0.0  # When its tokens were last known to be the conversation's.
    on_disk: bool = True
    slight: bool = False
    busy: bool = False
    last_use: int = 0


@dataclass(eq=False)
class _Parked:
    """A lane that had to give way, with its whole state; or a `prefix` that many share."""

    lane: Lane
    state: bytearray
    prefix: bool = False

    @property
    def size(self) -> int:
        return len(self.state) + _size(self.lane.checkpoints)


def default_budgets(model: Model, free: int) -> tuple[int, int]:
    """The bytes for checkpoints and for parked lanes, out of so much free memory."""
    wanted = 2 * (_PROTECTED + 4) * model.lane_bytes  # A lane may have half.
    return max(1000 * MB, min(wanted, free // 4)), min(8000 * MB, free // 4)


def unshared(tokens: list[int], others: Iterable[list[int]]) -> int:
    """How many of the tokens lie beyond the longest start that one of the others has too."""
    return len(tokens) - max((common_prefix(tokens, other) for other in others), default=0)


class Cache:
    """Hands out lanes. One that is evicted leaves a snapshot, if its conversation has no newer."""

    def __init__(
        self, model: Model, snapshots: Snapshots, checkpoint_bytes: int, parked_bytes: int
    ) -> None:
        self.model = model
        self.lanes = [Lane(index) for index in range(model.lanes)]
        self.needs_checkpoints = bool(model.recurrent or model.window)
        self._snapshots, self._checkpoint_bytes = snapshots, checkpoint_bytes
        self._checkpoint_every = CHECKPOINT_EVERY
        self._parked: list[_Parked] = []  # The oldest first.
        self._parked_bytes = parked_bytes
        self._clock = itertools.count(1)
        self._unsaved: set[str | None] = set()
        self._in_memory: set[str | None] = set()  # Whose snapshot holds no more than their lanes.

    @property
    def idle(self) -> list[Lane]:
        return [lane for lane in self.lanes if not lane.busy]

    def _owned_by(self, owner: str | None) -> list[Lane]:
        """Least recently used first."""
        own = (lane for lane in self.lanes if lane.owner == owner and lane.tokens)
        return sorted(own, key=lambda lane: lane.last_use)

    def holds(self, wanted: Wanted) -> bool:
        ids = wanted.ids
        return any(lane.tokens[: len(ids)] == ids for lane in self._owned_by(wanted.owner))

    def siblings(self, wanted: Wanted) -> list[list[int]]:
        """What the conversation's other branches hold, from just before they part from this."""
        lanes = self._owned_by(wanted.owner) if wanted.owner and not wanted.scope else []
        forks = ((lane.tokens, common_prefix(lane.tokens, wanted.ids)) for lane in lanes)
        return [held[max(0, at - _SIBLING_OVERLAP) :] for held, at in forks if at < len(held)]

    def reusable(self, lane: Lane, wanted: Wanted, parked: bool = False) -> int:
        points = [point.position for point in lane.checkpoints]
        shared = wanted.shared_with(lane.tokens, lane.edges.union(points), lane.scope)
        if shared == len(lane.tokens):
            return shared
        can_cut = not self.needs_checkpoints if parked else self.model.can_cut(lane.index, shared)
        if can_cut:
            return shared
        return max((at for at in points if at <= shared), default=0)

    def longest(self, wanted: Wanted) -> tuple[Lane, int]:
        """The lane from which most of `wanted` can be had, and how much that is."""
        owner = wanted.owner
        sizes = {lane: self.reusable(lane, wanted) for lane in self.lanes}
        best = max(
            sizes, key=lambda lane: (sizes[lane], lane.owner == owner, not lane.busy, lane.last_use)
        )
        return best, sizes[best]

    def claim(self, wanted: Wanted, lasting: int | None = None) -> Lane:
        """A lane that holds as much of `wanted` as can be had. One must be idle.

        A snapshot of it holds at most `lasting` tokens.
        """
        now = time.time()
        is_new = not (wanted.owner and self._owned_by(wanted.owner))
        lane = self._unpark(wanted) or self._from_snapshot(wanted) or self._from_lanes(wanted)
        lane.owner, lane.scope = wanted.owner, wanted.scope
        lane.busy, lane.last_use = True, next(self._clock)
        lane.edges = wanted.edges.union(at for at in lane.edges if at <= len(lane.tokens))
        lane.lasting, lane.claimed, lane.on_disk = lasting, now, wanted.on_disk
        lane.slight = wanted.slight
        if is_new and len(lane.tokens) <= min(wanted.edges, default=0) + _WORTH_PARKING:
            self._keep_prefix(lane)
        return lane

    def release(self, lane: Lane, by_request: bool) -> None:
        lane.busy, lane.last_use = False, next(self._clock)
        warmed = len(lane.tokens[: lane.lasting]) - lane.requested
        quick_to_read = lane.slight and len(lane.tokens) <= _SLIGHT_TURN
        if lane.on_disk and not quick_to_read and (by_request or warmed > CHECKPOINT_EVERY):
            self._unsaved.add(lane.owner)
        if by_request:
            lane.requested = len(lane.tokens)

    def drop_fork(self, lane: Lane) -> None:
        """Empty it, unless it alone holds much, which the next probe will need."""
        if self._loss(lane) <= _FORK_TOKENS:
            self._rewind(lane, 0)

    def _unpark(self, wanted: Wanted) -> Lane | None:
        """Bring a parked lane back, if it holds much more of what is wanted than any other."""

        sizes = {parked: self.reusable(parked.lane, wanted, parked=True) for parked in self._parked}
        best = max(reversed(sizes), key=sizes.__getitem__, default=None)
        if not best or sizes[best] < self.longest(wanted)[1] + _WORTH_PARKING // 2:
            return None
        old = best.lane
        self._parked.remove(best)
        lane = self._restore(Snapshot(old.tokens[:], old.checkpoints[:], best.state), wanted, old)
        if not lane or best.prefix or len(old.tokens) - len(lane.tokens) >= _WORTH_PARKING:
            self._keep_parked(best)  # It has only lent its start.
        return lane

    def _restore(self, saved: Snapshot, wanted: Wanted, was: Lane | None = None) -> Lane | None:
        """A lane with as much of the saved state as is wanted. None if there is no room."""
        lane = self._vacate(wanted.owner)
        while not self.model.restore(lane.index, saved.state, partial=False):
            self._rewind(lane, 0)
            if not self.evict_cheapest():
                return None
        lane.tokens, lane.checkpoints, lane.scope = saved.tokens, saved.checkpoints, wanted.scope
        lane.requested = was.requested if was else len(lane.tokens)
        lane.edges = was.edges if was else saved.edges
        self._rewind(lane, self.reusable(lane, wanted))
        self._thin_out(lane)
        return lane

    def _park(self, lane: Lane, kept: int = 0) -> None:
        """Call it before the lane is cut back to `kept` tokens."""
        parked = (parked.lane for parked in self._parked)
        others = [lane.tokens[:kept], *_akin(lane, [*self.lanes, *parked])]
        if lane.lasting == 0 or unshared(lane.tokens, others) < _WORTH_PARKING:
            return
        if self.model.state_size(lane.index, partial=False) <= self._parked_bytes:
            copy = replace(lane, tokens=lane.tokens[:], checkpoints=_essential(lane.checkpoints))
            self._keep_parked(_Parked(copy, self.model.save(lane.index, partial=False)))

    def _keep_prefix(self, lane: Lane) -> None:
        """Call it when a new conversation has found the start of another's cached."""
        kept = _akin(lane, (parked.lane for parked in self._parked if parked.prefix))
        if unshared(lane.tokens, kept) < _LONG_PREFIX:
            return
        if self.model.state_size(lane.index, partial=False) <= self._parked_bytes // 2:
            points = _essential(lane.checkpoints)[:1]
            copy = replace(lane, tokens=lane.tokens[:], checkpoints=points, owner=None)
            self._keep_parked(_Parked(copy, self.model.save(lane.index, partial=False), True))

    def _keep_parked(self, newest: _Parked) -> None:
        points = newest.lane.checkpoints
        while points and newest.size > self._parked_bytes:
            _drop_cheapest(points)
        self._parked.append(newest)
        while sum(parked.size for parked in self._parked) > self._parked_bytes:
            # Prefixes stay, while they have no more than half.
            prefixes = sum(parked.size for parked in self._parked if parked.prefix)
            too_many = prefixes > self._parked_bytes // 2
            self._parked.remove(next(old for old in self._parked if old.prefix == too_many))

    def _from_snapshot(self, wanted: Wanted) -> Lane | None:
        owner, snapshots = wanted.owner, self._snapshots.of(wanted.scope)
        if not (owner and wanted.on_disk and snapshots.limit_bytes) or owner in self._in_memory:
            return None
        held, lane = self.longest(wanted)[1], None
        shared_with = partial(wanted.shared_with, scope=wanted.scope)
        found = snapshots.best(owner, shared_with, held, not self.needs_checkpoints)
        if found and not (lane := self._restore(found, wanted)):
            return None
        self._in_memory.add(owner)
        return lane

    def _from_lanes(self, wanted: Wanted) -> Lane:
        """Going back past a reply forks instead, so that the reply can still be continued."""
        owner = wanted.owner
        source, position = self.longest(wanted)
        if not position:
            return self._vacate(owner)
        lane, foreign = source, source.owner != owner
        if self._is_cheapest_to_cut(source, position, owner):
            if foreign:
                self._save(source)
                self._park(source, position)
                position = self.reusable(source, wanted)
        elif source.busy or foreign or position < source.requested:
            lane = self._vacate(owner, source)
            self.model.fork(source.index, lane.index)
            lane.tokens, lane.checkpoints = source.tokens[:], source.checkpoints[:]
            lane.requested, lane.edges = source.requested, source.edges
        self._rewind(lane, position)
        if lane is not source and not self.model.copy_window(lane.index):
            self._rewind(lane, 0)
        return lane

    def _is_cheapest_to_cut(self, source: Lane, position: int, owner: str | None) -> bool:
        """Whether a fork would cost another lane more than this one loses by going back."""
        others = [lane for lane in self.idle if lane is not source]
        if source.busy or (others and source.owner == owner):
            return False
        at_stake = len(source.tokens) - position
        return all(self._loss(lane) > at_stake for lane in others)

    def _vacate(self, owner: str | None, spared: Lane | None = None) -> Lane:
        """An empty lane, made at the least loss."""
        own = [lane for lane in self._owned_by(owner) if not lane.busy]
        if len(own) >= _IDLE_LANES_EACH:
            lane = next(lane for lane in own if lane is not spared)
            self._rewind(lane, 0)
        else:
            lane = self._cheapest([lane for lane in self.idle if lane is not spared])
            self._evict(lane)
        return lane

    def _cheapest(self, lanes: list[Lane]) -> Lane:
        empty = next((lane for lane in lanes if not lane.tokens), None)
        return empty or min(lanes, key=lambda lane: (self._loss(lane), lane.last_use))

    def _loss(self, lane: Lane) -> int:
        """The tokens that would have to be processed again without it."""
        return unshared(lane.tokens, _akin(lane, self.lanes))

    def evict_cheapest(self) -> bool:
        """Make room. False if no idle lane holds anything."""
        if filled := [lane for lane in self.idle if lane.tokens]:
            self._evict(self._cheapest(filled))
        return bool(filled)

    def _evict(self, lane: Lane) -> None:
        self._save(lane)
        self._park(lane)
        self._rewind(lane, 0)

    def _save(self, lane: Lane) -> None:
        """Call it before a lane is taken from its owner. It may lose its draft here."""
        owner, snapshots = lane.owner, self._snapshots.of(lane.scope)
        worth_saving = [own for own in self._owned_by(owner) if own.lasting != 0]
        if not (owner and worth_saving[-1:] == [lane]):
            return
        self._in_memory.discard(owner)
        if (lane.busy or owner in self._unsaved) and lane.on_disk and snapshots.limit_bytes:
            lasting = Wanted(lane.tokens[: lane.lasting], scope=lane.scope)
            self._rewind(lane, self.reusable(lane, lasting))
            kept = _essential(lane.checkpoints)
            if lane.tokens:
                state = self.model.save(lane.index, partial=False)
                saved = Snapshot(lane.tokens[:], kept, state, lane.edges)
                snapshots.save(owner, saved, lane.claimed)
        self._unsaved.discard(owner)

    def save_all(self) -> None:
        for lane in sorted(self.lanes, key=lambda lane: lane.last_use):
            self._save(lane)

    def forget(self, owner: str) -> None:
        for lane in self.lanes:
            if lane.owner == owner:
                lane.owner = None
                if not lane.busy:
                    self._rewind(lane, 0)
        self._parked = [parked for parked in self._parked if parked.lane.owner != owner]
        self._snapshots.remove(owner)

    def _rewind(self, lane: Lane, position: int) -> None:
        """Go back to a position from `reusable`. If the engine refuses, the lane is emptied."""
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
        lane.requested, lane.tried = min(lane.requested, position), min(lane.tried, position)

    def space_checkpoints(self, tokens_per_s: float) -> None:
        """Give it the speed of prompt processing."""
        if self.model.on_gpu:
            tokens = int(tokens_per_s * _REDO_SECONDS)
            self._checkpoint_every = max(self._checkpoint_every, tokens)

    def checkpoint(self, lane: Lane, boundary: bool, wanted: bool = False) -> None:
        """Take one at a turn boundary or where it is wanted, or if the last lies far back."""
        position, last = len(lane.tokens), lane.checkpoints[-1].position if lane.checkpoints else 0
        if not self.needs_checkpoints or position == last:
            return
        room = self._checkpoint_bytes // 2 // self.model.lane_bytes
        if not (boundary or wanted):
            # Once the room is full, they spread out as the text grows.
            spacing = max(self._checkpoint_every, position // max(1, room))
            if position - max(last, lane.tried) < spacing:
                return
        lane.tried = position
        size = self.model.state_size(lane.index, partial=True)
        kept = [*lane.checkpoints, new := Checkpoint(position, bytearray(), boundary)]
        while kept[-1:] == [new] and _size(kept) + size > self._checkpoint_bytes // 2:
            _drop_cheapest(kept, spare_last=boundary or wanted)
        if kept[-1:] == [new]:  # Copying a large state takes longer than a step.
            kept[-1] = replace(new, state=self.model.save(lane.index, partial=True))
            lane.checkpoints = kept
            self._thin_out(lane)

    def _thin_out(self, grown: Lane) -> None:
        """A lane may have half of the memory. When all have too much, idle ones lose first."""
        while _size(grown.checkpoints) > self._checkpoint_bytes // 2:
            _drop_cheapest(grown.checkpoints)
        while _size(c for lane in self.lanes for c in lane.checkpoints) > self._checkpoint_bytes:
            holders = (lane for lane in self.lanes if lane.checkpoints)
            richest = max(holders, key=lambda lane: (not lane.busy, len(lane.checkpoints)))
            _drop_cheapest(richest.checkpoints)


def _akin(lane: Lane, lanes: Iterable[Lane]) -> list[list[int]]:
    """The tokens of the others with which it may share."""
    return [other.tokens for other in lanes if other is not lane and other.scope == lane.scope]


def _size(checkpoints: Iterable[Checkpoint]) -> int:
    """Forks share theirs."""
    return sum({id(point): len(point.state) for point in checkpoints}.values())


def _essential(checkpoints: list[Checkpoint]) -> list[Checkpoint]:
    """Those of the last turns, and the one after the system text, which others share."""
    boundaries = [point for point in checkpoints if point.boundary]
    return boundaries[:1] + boundaries[1:][-_PROTECTED - 1 :]


def _drop_cheapest(checkpoints: list[Checkpoint], spare_last: bool = False) -> None:
    """Drop the one whose loss costs the fewest tokens, so that the rest stay spread out."""
    boundaries = [point.position for point in checkpoints if point.boundary]
    protected = boundaries[:1] + boundaries[-_PROTECTED:]
    starts = [0, *(point.position for point in checkpoints)]
    costs = [
        (
            spare_last and point is checkpoints[-1],
            point.position in protected,
            point.position - start,
        )
        for point, start in zip(checkpoints, starts, strict=False)
    ]
    del checkpoints[costs.index(min(costs))]
