"""Running many sequences at once, one short batch a step, so that a stop is never kept waiting."""

import math
import time
from collections import defaultdict
from collections.abc import Callable

from thinkchat.engine import packets
from thinkchat.engine.cache import Cache, Lane, unshared
from thinkchat.engine.drafts import Drafts, Lookup
from thinkchat.engine.native import NoRoom
from thinkchat.engine.sequence import Sequence

# Stop takes effect between batches: aborting one would leave a recurrent state undefined.
_BATCH_SECONDS = 0.4
_ROWS = 4  # CPU kernels work on so many rows at a time.
_PROMPT_SHARE = 8  # With less, prompts that came together start apart, and so end apart.
_HEADROOM = 32  # Cells that each sequence must be able to grow by for another to be let in.
_WORTH_SHARING = 8  # Tokens of a common start that are worth waiting for.
Share = tuple[Sequence, Lane, int]  # A sequence, its lane, and its tokens in a batch.


class Scheduler:
    """Batches prompt processing and decoding. The older of `sequences` keep the cache first.

    Those in the background come last, and wait while any other is being written. A sequence that
    has a step to itself may fill it with a draft.
    """

    def __init__(
        self,
        cache: Cache,
        report: Callable[[int, packets.Report], None],
        drafts: Drafts | None = None,
    ) -> None:
        self.cache, self.model, self.drafts = cache, cache.model, drafts
        self.sequences: list[Sequence] = []
        self._report = report
        self._batch_size = self.model.max_batch if self.model.uploads else _ROWS
        self._may_admit = False  # Something has changed for those that wait.
        self._cramped = False  # One was put back to wait, and none has ended since.

    @property
    def _running(self) -> list[Sequence]:
        return [sequence for sequence in self.sequences if sequence.lane]

    @property
    def has_work(self) -> bool:
        return self._may_admit or any(not sequence.paused for sequence in self._running)

    def submit(self, sequence: Sequence) -> None:
        size, context = len(sequence.tokens.ids), self.model.context
        if size >= context and not (sequence.warm and len(sequence.ids) < context):
            error = (
                f"The prompt has {size:,} tokens, but the context holds {context:,}. "
                "Shorten it, or raise --ctx."
            )
            self._report(sequence.call, packets.Failed(error, "overflow"))
            return
        for other in [other for other in self.sequences if other.warm]:
            self._end(other, "cancelled")
        self.sequences.append(sequence)
        self.sequences.sort(key=lambda queued: queued.request.background)
        self._may_admit = True

    def cancel(self, call: int) -> None:
        for sequence in [own for own in self.sequences if own.call == call]:
            self._end(sequence, "cancelled")

    def resume(self, call: int, one_token: bool) -> None:
        for sequence in self.sequences:
            if sequence.call == call:
                sequence.paused, sequence.hold_after = False, 0 if one_token else None

    def forget(self, conversation: str) -> None:
        for sequence in self.sequences:
            if sequence.request.conversation == conversation:
                sequence.request = sequence.request.replace(conversation=None)
        self.cache.forget(conversation)

    def step(self) -> None:
        if self._may_admit:
            self._admit()
        if not (batch := self._fill_batch()):
            return
        (first, lane, _), *others = batch
        try:
            if self.drafts and first.request.drafts and first.decoding and not others:
                self._step_with_draft(self.drafts, first, lane)
                return
            rows = self._evaluate(batch)
        except NoRoom:
            self._make_room()
            return
        for sequence, lane, _ in batch:
            self._advance(sequence, lane, rows.get(sequence))

    def _admit(self) -> None:
        """Give lanes to the sequences that wait, oldest first."""
        self._may_admit, full = False, self._cramped and bool(self._running)
        for sequence in [waiting for waiting in self.sequences if not waiting.lane]:
            if sequence.warm and len(self.sequences) > 1:
                continue
            while (full or not self._fits(sequence)) and self._take_from_background(sequence):
                full = False
            full = full or not self._fits(sequence)
            if full and not sequence.told_to_wait:
                sequence.told_to_wait = True
                self._report(sequence.call, packets.Queued())
            if not (full or self._awaits_shared_start(sequence)):
                self._start(sequence)

    def _take_from_background(self, sequence: Sequence) -> bool:
        """Puts the newest of those back to wait, unless this is one itself."""
        behind = [other for other in self._running if other.request.background]
        if sequence.request.background or not behind:
            return False
        self._release(behind[-1])
        return True

    def _fits(self, sequence: Sequence) -> bool:
        """An estimate, which takes every common start to be shared. One alone always fits."""
        running, cells = self._running, 0
        earlier = defaultdict[str, list[list[int]]](list)
        for other in *running, sequence:
            cells += unshared(other.ids, earlier[other.request.scope]) + _HEADROOM
            earlier[other.request.scope].append(other.ids)
        return not running or (bool(self.cache.idle) and cells <= self.model.context)

    def _awaits_shared_start(self, sequence: Sequence) -> bool:
        """True while another is processing what this one can then fork from."""
        wanted = sequence.wanted
        at_hand = self.cache.longest(wanted)[1]
        for other in self._running:
            if other.request.background > sequence.request.background:
                break
            theirs = other.wanted
            shared = wanted.shared_with(theirs.ids, theirs.edges, theirs.scope)
            done = len(other.ids) - other.unprocessed
            if shared > done and (shared > at_hand + _WORTH_SHARING or shared in other.boundaries):
                other.boundaries.add(shared)
                return True
        return False

    def _start(self, sequence: Sequence) -> None:
        wanted = sequence.wanted
        if sequence.warm and (not wanted.ids or self.cache.holds(wanted)):
            self._end(sequence, "stop")
            return
        if self.drafts and sequence.cached is None and not sequence.warm:
            sequence.drafting.lookup = Lookup(self.cache.siblings(wanted))
        sequence.lane = lane = self.cache.claim(wanted, sequence.lasting)
        sequence.told_to_wait = False
        if sequence.cached is None:
            self._report(sequence.call, sequence.begin(lane))
        self.cache.checkpoint(lane, boundary=len(lane.tokens) in sequence.boundaries)
        if not sequence.unprocessed:
            self._end(sequence, "stop")

    def _fill_batch(self) -> list[Share]:
        """A token for each sequence that decodes; then prompt tokens, in equal shares."""
        ready = [(one, one.lane) for one in self.sequences if one.lane and not one.paused]
        ready = [pair for pair in ready if not pair[0].request.background] or ready
        batch = [(sequence, lane, 1) for sequence, lane in ready if sequence.decoding]
        prompts = [pair for pair in ready if not pair[0].decoding]
        prompts.sort(key=lambda pair: pair[0].unprocessed)
        rows = self._batch_size
        if batch:  # A shorter step, since those that decode get only one token out of it.
            rows = max(len(batch) + _ROWS, rows // 2)
        if len(ready) > 1:  # Small steps cost half as much again a token, and keep lanes waiting.
            rows = max(rows, 2 * len(ready), _PROMPT_SHARE * len(prompts))
            rows += -rows % _ROWS
        left = min(rows, self.model.max_batch) - len(batch)
        for served, (sequence, lane) in enumerate(prompts):
            share = math.ceil(left / (len(prompts) - served))
            start, size = len(lane.tokens), min(share, sequence.unprocessed)
            if self.cache.needs_checkpoints:
                size = min([size, *(at - start for at in sequence.boundaries if at > start)])
            if size:
                batch.append((sequence, lane, size))
                left -= size
        return batch

    def _evaluate(self, batch: list[Share]) -> dict[Sequence, int]:
        """Returns the row of logits for each sequence that is to sample."""
        entries: list[tuple[int, int, int]] = []
        rows = {}
        for sequence, lane, size in batch:
            start = len(lane.tokens)
            entries += [(lane.index, at, sequence.ids[at]) for at in range(start, start + size)]
            if size == sequence.unprocessed and not sequence.warm:
                rows[sequence] = len(entries) - 1
        began = time.perf_counter()
        self.model.decode(entries, rows.values())
        if not all(sequence.decoding for sequence, _, _ in batch):
            self._adjust_batch(len(entries), time.perf_counter() - began)
        for sequence, lane, size in batch:
            if not sequence.decoding:
                self._may_admit = True
                self._report(sequence.call, sequence.progress(len(lane.tokens) + size))
            lane.tokens += sequence.ids[len(lane.tokens) : len(lane.tokens) + size]
        return rows

    def _adjust_batch(self, size: int, seconds: float) -> None:
        self.cache.space_checkpoints(size / seconds)
        if self.model.uploads:  # A step costs about the same whatever its size.
            return
        if size >= self._batch_size // 2 or seconds > _BATCH_SECONDS:
            fits = max(1, min(int(size * _BATCH_SECONDS / seconds), size * 4))
            # Rounded up: most of a small batch's time is fixed, and it would never get to grow.
            rounded = fits + -fits % _ROWS if fits >= _ROWS else fits
            self._batch_size = min(rounded, self.model.max_batch)

    def _step_with_draft(self, drafts: Drafts, sequence: Sequence, lane: Lane) -> None:
        """Samples row by row, for as long as the draft has guessed each token."""
        ids, start = sequence.ids, len(lane.tokens)
        room = sequence.room_for_draft(self.model.context)
        draft = drafts.propose(sequence.drafting, lane.index, ids, room, sequence.request.scope)
        entries = [(lane.index, at, token) for at, token in enumerate([ids[-1], *draft], start)]
        began = time.perf_counter()
        self.model.decode(entries, range(len(entries)))
        seconds = time.perf_counter() - began
        for row in range(len(entries)):
            lane.tokens.append(ids[-1])
            probed = sequence.at_probed_point and self.cache.needs_checkpoints
            reason = self._sample(sequence, lane, row)
            if reason or sequence.paused or probed or draft[row : row + 1] != ids[-1:]:
                break
        if row < len(draft):
            self.model.take_back(lane.index, len(lane.tokens))
        drafts.learn(sequence.drafting, len(draft), row, seconds)
        self.cache.checkpoint(lane, False, probed)
        self._settle(sequence, reason)

    def _advance(self, sequence: Sequence, lane: Lane, row: int | None) -> None:
        boundary = len(lane.tokens) in sequence.boundaries
        self.cache.checkpoint(lane, boundary, sequence.at_probed_point and not sequence.unprocessed)
        if row is not None:
            self._settle(sequence, self._sample(sequence, lane, row))
        elif not sequence.unprocessed:
            self._end(sequence, "stop")

    def _sample(self, sequence: Sequence, lane: Lane, row: int) -> packets.EndReason | None:
        lane.requested = len(lane.tokens)
        try:
            token, reason = sequence.sample(self.model, row)
        except BaseException as error:  # A panic in Rust is no Exception.
            self._report(sequence.call, packets.failure(error))
            return "cancelled"
        self._report(sequence.call, token)
        return reason

    def _settle(self, sequence: Sequence, reason: packets.EndReason | None) -> None:
        if reason:
            self._end(sequence, reason)
        elif sequence.paused:
            self._report(sequence.call, packets.Paused())

    def _make_room(self) -> None:
        """Idle lanes go first. Then the newest sequence waits, and its lane is an idle one."""
        if self.cache.evict_cheapest():
            return
        *older, newest = self._running
        if older:
            self._release(newest)
            self._cramped = self._may_admit = True
        else:
            self._end(newest, "context")

    def _release(self, sequence: Sequence) -> None:
        if sequence.lane:
            self.cache.release(sequence.lane, by_request=not sequence.warm)
            if sequence.request.is_probe:
                self.cache.drop_fork(sequence.lane)
            self._cramped = False
        sequence.lane = None

    def _end(self, sequence: Sequence, reason: packets.EndReason) -> None:
        self._release(sequence)
        self.sequences.remove(sequence)
        self._may_admit = bool(self.sequences)
        self._report(sequence.call, sequence.end(reason))
