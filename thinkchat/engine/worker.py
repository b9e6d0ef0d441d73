"""The engine's process: loads one model, and serves its parent until the line closes."""

import os
import queue
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from thinkchat.engine import devices, native, packets
from thinkchat.engine.cache import Cache, default_budgets
from thinkchat.engine.scheduler import Scheduler
from thinkchat.engine.sequence import Sequence
from thinkchat.engine.snapshots import Snapshots
from thinkchat.engine.tokenizer import Tokenizer
from thinkchat.support import records
from thinkchat.support.child import Parent
from thinkchat.support.errors import ThinkchatError

# Tokenisers' patterns and schemas are walked by recursion, and an overflow ends the process.
_STACK_BYTES = 64 * 2**20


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
            split=place.split,
            kv_cache=load.kv_cache,
            plain_kernels=load.plain_kernels,
        )
        stat = Path(load.path).stat()
        identity = load.path, stat.st_size, stat.st_mtime_ns, native.api.__version__
        settings = self.model.is_stretched, bool(place.gpu_layers), load.kv_cache or "f16"
        snapshots = Snapshots(repr((*identity, *settings)), load.snapshot_bytes, place.context)
        checkpoints, parked = default_budgets(self.model, devices.measure_memory().cpu_free)
        cache = Cache(
            self.model,
            snapshots,
            checkpoints if load.checkpoint_bytes is None else load.checkpoint_bytes,
            parked if load.parked_bytes is None else load.parked_bytes,
        )
        self.scheduler = Scheduler(cache, report)
        self.tokenizer = Tokenizer(self.model)
        self._report = report
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._preparing: dict[int, packets.GenerateRequest] = {}  # Only tasks touch this.

    def listen(self, parent: Parent) -> None:
        """Runs on its own thread, so that counting tokens never waits for a batch."""
        try:
            for data in parent:
                with self._failing_alone(data["call"]):
                    self._take(data["call"], records.load(packets.ToEngine, data).packet)
        finally:
            self._tasks.put(None)

    @contextmanager
    def _failing_alone(self, call: int) -> Iterator[None]:
        try:
            yield
        except BaseException as error:  # A panic in Rust is no Exception.
            self._report(call, packets.failure(error))

    def _take(self, call: int, packet: packets.Command) -> None:
        match packet:
            case packets.Measure() | packets.Count() | packets.GenerateRequest():
                if isinstance(packet, packets.GenerateRequest):
                    self._tasks.put(partial(self._preparing.__setitem__, call, packet))
                threading.Thread(target=self._prepare, args=(call, packet), daemon=True).start()
            case packets.Resume(one_token):
                self._tasks.put(partial(self.scheduler.resume, call, one_token))
            case packets.Cancel():
                self._tasks.put(partial(self._cancel, call))
            case packets.Forget(conversation):
                self._tasks.put(partial(self._forget, conversation))

    def _prepare(self, call: int, packet: packets.Command) -> None:
        """Tokenising and compiling a grammar can take seconds, so each request has a thread."""
        with self._failing_alone(call):
            match packet:
                case packets.Measure(prompt):
                    self._report(call, packets.Size(len(self.tokenizer.tokenize(prompt).ids)))
                case packets.Count(text):
                    ids = self.tokenizer.encode(text)
                    self._report(call, packets.Size(len(ids), *ids[:1]))
                case packets.GenerateRequest():
                    self._tasks.put(partial(self._submit, Sequence(call, packet, self.tokenizer)))

    def _submit(self, sequence: Sequence) -> None:
        if request := self._preparing.pop(sequence.call, None):
            sequence.request = request
            self.scheduler.submit(sequence)

    def _cancel(self, call: int) -> None:
        if self._preparing.pop(call, None):
            self._report(call, packets.Done("cancelled"))
        self.scheduler.cancel(call)

    def _forget(self, conversation: str) -> None:
        for call, request in self._preparing.items():
            if request.conversation == conversation:
                self._preparing[call] = request.replace(conversation=None)
        self.scheduler.forget(conversation)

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

    received = (records.load(packets.ToEngine, data) for data in parent)
    memory = devices.measure_memory()
    fault = native.take_error()
    report(next(received).call, packets.Devices(memory.replace(fault="" if memory.gpus else fault)))
    first = next(received)
    assert isinstance(first.packet, packets.Load)
    try:
        worker = _Worker(first.packet, report)
    except ThinkchatError as error:
        report(first.call, packets.Failed(str(error)))
        return
    special, model = tuple(worker.tokenizer.special_tokens()), worker.model
    loaded = packets.Loaded(special, model.lanes, model.lane_bytes, model.takes_all_cores)
    report(first.call, loaded)
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=worker.listen, args=(parent,), daemon=True).start()
    worker.run()
    os._exit(0)  # Nothing is left to save, and freeing a large model is slow.
