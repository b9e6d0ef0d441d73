"""The engine's scheduler: one short batch a step, so that a stop is never kept waiting."""

import time
from collections.abc import Callable

from thinkchat.backends.embedded.job import Job
from thinkchat.backends.embedded.lanes import CHECKPOINT_EVERY, Lanes
from thinkchat.backends.embedded.native import Model, NoRoom, Sampler
from thinkchat.backends.embedded.snapshots import Snapshots, delete_snapshots, shared_length
from thinkchat.child import Packet

# Stop takes effect between batches: aborting one would leave a recurrent state undefined.
_BATCH_SECONDS = 0.4


class Engine:
    def __init__(
        self,
        model: Model,
        snapshots: Snapshots,
        checkpoint_bytes: int,
        report: Callable[[int, Packet], None],
    ) -> None:
        self.model = model
        self.lanes = Lanes(model, checkpoint_bytes)
        self.jobs: list[Job] = []
        self._snapshots = snapshots
        self._report = report
        self._batch_size = 4
        self._conversation: str | None = None
        self._unsaved = False

    def submit(self, job: Job) -> None:
        if len(job.ids) >= self.model.context:
            error = (
                f"The prompt has {len(job.ids):,} tokens, but the context holds "
                f"{self.model.context:,}. Shorten it, or raise --ctx."
            )
            self._report(job.id, {"error": error})
            return
        for other in self.jobs:
            other.cancelled |= other.warm
        self.jobs.append(job)

    def step(self) -> None:
        for job in [job for job in self.jobs if job.cancelled]:
            self._finish(job, "cancelled")
        requests = [job for job in self.jobs if not job.warm]
        active = requests[: len(self.lanes.all)] or self.jobs[:1]
        # Prompts are read one after the other, so that the second can fork the first.
        reading = next((job for job in active if job.pending is None), None)
        try:
            if reading and reading.lane:
                self._read(reading)
            elif reading:
                self._begin(reading)
            elif active:
                self._write(active)
        except NoRoom:
            self._finish(reading or active[-1], "length", context_full=True)

    def save(self) -> None:
        if self._conversation and self._unsaved and self._snapshots.limit_bytes:
            self._snapshots.save(self._conversation, self.lanes.snapshot())
        self._unsaved = False

    def forget(self, conversation: str) -> None:
        if conversation == self._conversation:
            self._conversation = None
        delete_snapshots(conversation)

    def _begin(self, job: Job) -> None:
        lanes, wanted = self.lanes, job.reusable_ids
        same = job.order.conversation == self._conversation
        if not same and not any(lane.busy for lane in lanes.all):
            self._switch(job.order.conversation, wanted)
        if job.warm and any(
            shared_length(each.tokens, wanted) == len(wanted) for each in lanes.all
        ):
            self._finish(job, "stop")
            return
        job.lane = lane = lanes.claim(wanted, keep_other=same)
        job.cached = len(lane.tokens)
        start = {
            "prompt": len(job.ids),
            "cached": job.cached,
            "cached_end": job.tokens.ends[job.cached - 1] if job.cached else 0,
            "warmed": job.cached - lane.asked,
            "prefill": job.tokens.count_after(job.order.prompt.prefill_start),
        }
        self._report(job.id, start)
        lanes.checkpoint(lane, boundary=job.cached in job.boundaries)

    def _switch(self, conversation: str | None, wanted: list[int]) -> None:
        self.save()
        self._conversation, lanes = conversation, self.lanes
        if conversation and self._snapshots.limit_bytes:
            held = max(lanes.reusable(lane, wanted) for lane in lanes.all)
            found = self._snapshots.best(conversation, wanted, held, not lanes.needs_checkpoints)
            if found:
                lanes.adopt(found)

    def _read(self, job: Job) -> None:
        assert job.lane
        lane, start = job.lane, len(job.lane.tokens)
        end = min(len(job.ids), start + self._batch_size)
        if self.lanes.needs_checkpoints:
            end = min(end, next((at for at in job.boundaries if at > start), end))
        done = end == len(job.ids)
        began = time.perf_counter()
        self.lanes.extend([(lane, job.ids[start:end])], outputs=int(done and not job.warm))
        self._adjust_batch(end - start, time.perf_counter() - began)
        self._unsaved |= not job.warm or end - lane.asked > CHECKPOINT_EVERY
        self.lanes.checkpoint(lane, boundary=end in job.boundaries)
        self._report(job.id, {"done": end - job.cached, "total": len(job.ids) - job.cached})
        if done and job.warm:
            self._finish(job, "stop")
        elif done:
            job.sampler = Sampler(self.model, job.order.sampling, job.ids)
            self._sample([job], first_row=-1)

    def _adjust_batch(self, size: int, seconds: float) -> None:
        if size == self._batch_size or seconds > _BATCH_SECONDS:
            fits = min(int(size * _BATCH_SECONDS / seconds), size * 4, self.model.max_batch)
            # CPU kernels work on four rows at a time.
            self._batch_size = fits - fits % 4 if fits >= 4 else max(1, fits)

    def _write(self, jobs: list[Job]) -> None:
        additions = [
            (job.lane, [job.pending]) for job in jobs if job.lane and job.pending is not None
        ]
        self.lanes.extend(additions, outputs=len(jobs))
        self._sample(jobs, first_row=0)
        for lane, _ in additions:
            self.lanes.checkpoint(lane, boundary=False)

    def _sample(self, jobs: list[Job], first_row: int) -> None:
        for row, job in enumerate(jobs, first_row):
            assert job.sampler and job.lane
            job.lane.asked = len(job.lane.tokens)
            packet, reason = job.accept(job.sampler.sample(row))
            self._report(job.id, packet)
            if reason:
                self._finish(job, reason)
            elif len(job.lane.tokens) + 1 >= self.model.context:
                self._finish(job, "length", context_full=True)

    def _finish(self, job: Job, reason: str, context_full: bool = False) -> None:
        self.jobs.remove(job)
        if job.lane:
            job.lane.busy = False
            if not job.warm:
                job.lane.asked = len(job.lane.tokens)
        if job.sampler:
            job.sampler.close()
        self._report(job.id, job.last_report(reason) | {"context_full": context_full})
