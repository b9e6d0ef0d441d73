"""The engine's process: loads one model, and serves its parent until the line closes."""

import os
import queue
import threading
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from thinkchat import records
from thinkchat.child import Parent
from thinkchat.engine import devices, native, packets
from thinkchat.engine.cache import Cache
from thinkchat.engine.scheduler import Scheduler
from thinkchat.engine.sequence import Sequence
from thinkchat.engine.snapshots import Snapshots
from thinkchat.engine.tokenizer import Tokenizer
from thinkchat.errors import ThinkchatError, Unsupported


class _Worker:
    def __init__(self, load: packets.Load, report: Callable[[int, packets.Report], None]) -> None:
        place = load.placement
        self.model = native.Model(
            load.path,
            place.context,
            place.gpu_layers,
            load.threads,
            load.lanes,
            cpu_experts=place.cpu_experts,
            batch=place.batch,
            kv_cache=load.kv_cache,
            plain_kernels=load.plain_kernels,
        )
        stat = Path(load.path).stat()
        identity = load.path, stat.st_size, stat.st_mtime_ns, native.api.__version__
        quantised = (load.kv_cache,) if load.kv_cache not in (None, "f16") else ()
        key = repr((*identity, place.context, bool(place.gpu_layers), *quantised))
        cache = Cache(self.model, Snapshots(key, load.snapshot_bytes), load.checkpoint_bytes)
        self.scheduler = Scheduler(cache, report)
        self.tokenizer = Tokenizer(self.model)
        self._report = report
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()

    def listen(self, received: Iterator[packets.ToEngine]) -> None:
        """Runs on its own thread, so that counting tokens never waits for a batch."""
        try:
            for each in received:
                self._take(each.call, each.packet)
        finally:
            self._tasks.put(None)

    def _take(self, call: int, packet: packets.Command) -> None:
        scheduler, tokenizer = self.scheduler, self.tokenizer
        match packet:
            case packets.Measure(prompt):
                self._report(call, packets.Size(len(tokenizer.tokenize(prompt).ids)))
            case packets.Count(text):
                self._report(call, packets.Size(len(tokenizer.encode(text))))
            case packets.Order():
                try:
                    self._tasks.put(partial(scheduler.submit, Sequence(call, packet, tokenizer)))
                except Unsupported as error:
                    self._report(call, packets.Failed(str(error), "unsupported"))
            case packets.Proceed(one_token):
                self._tasks.put(partial(scheduler.proceed, call, one_token))
            case packets.Cancel():
                self._tasks.put(partial(scheduler.cancel, call))
            case packets.Forget(conversation):
                self._tasks.put(partial(scheduler.forget, conversation))

    def run(self) -> None:
        while True:
            while self.scheduler.has_work and self._tasks.empty():
                self.scheduler.step()
            if (task := self._tasks.get()) is None:
                break
            task()
        self.scheduler.cache.save_all()


def main() -> None:
    parent, sending = Parent(), threading.Lock()

    def report(call: int, packet: packets.Report) -> None:
        with sending:
            parent.send(records.dump(packets.ToParent(call, packet)))

    received = (records.load(packets.ToEngine, each) for each in parent)
    report(next(received).call, packets.Devices(devices.measure_memory()))
    first = next(received)
    assert isinstance(first.packet, packets.Load)
    try:
        worker = _Worker(first.packet, report)
    except ThinkchatError as error:
        report(first.call, packets.Failed(str(error)))
        return
    special, model = tuple(worker.tokenizer.special_tokens()), worker.model
    report(
        first.call, packets.Loaded(special, model.lanes, model.lane_bytes, model.takes_all_cores)
    )
    threading.Thread(target=worker.listen, args=(received,), daemon=True).start()
    worker.run()
    os._exit(0)  # Nothing is left to save, and freeing a large model is slow.
