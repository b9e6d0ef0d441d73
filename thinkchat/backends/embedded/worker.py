"""The engine's process: loads one model, and serves its parent until the line closes."""

import os
import queue
import threading
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from weakref import WeakValueDictionary

from thinkchat import records
from thinkchat.backends.embedded import devices, native
from thinkchat.backends.embedded.engine import Engine
from thinkchat.backends.embedded.job import Job
from thinkchat.backends.embedded.snapshots import Snapshots
from thinkchat.backends.embedded.tokenizer import Tokenizer
from thinkchat.backends.embedded.wire import Load, Order
from thinkchat.child import Packet, Parent
from thinkchat.errors import ThinkchatError


class _Worker:
    def __init__(self, load: Load, report: Callable[[int, Packet], None]) -> None:
        model = native.Model(load.path, load.context, load.gpu_layers, load.threads)
        stat = Path(load.path).stat()
        identity = load.path, stat.st_size, stat.st_mtime_ns, native.api.__version__
        key = repr((*identity, load.context, native.LANES, bool(load.gpu_layers)))
        snapshots = Snapshots(key, load.snapshot_bytes)
        self.engine = Engine(model, snapshots, load.checkpoint_bytes, report)
        self.tokenizer = Tokenizer(model)
        self._report = report
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()

    def listen(self, packets: Iterator[Packet]) -> None:
        """Runs on its own thread, so that counting tokens never waits for a batch."""
        jobs: WeakValueDictionary[int, Job] = WeakValueDictionary()
        try:
            for packet in packets:
                number = packet["id"]
                if "order" in packet:
                    job = Job(number, records.load(Order, packet["order"]), self.tokenizer)
                    if packet["measure"]:
                        self._report(number, {"count": len(job.ids)})
                    else:
                        jobs[number] = job
                        self._tasks.put(partial(self.engine.submit, job))
                elif "text" in packet:
                    self._report(number, {"count": len(self.tokenizer.encode(packet["text"]))})
                elif "forget" in packet:
                    self._tasks.put(partial(self.engine.forget, packet["forget"]))
                elif cancelled := jobs.get(number):
                    cancelled.cancelled = True
        finally:
            self._tasks.put(None)

    def run(self) -> None:
        while True:
            while self.engine.jobs and self._tasks.empty():
                self.engine.step()
            if (task := self._tasks.get()) is None:
                break
            task()
        self.engine.save()


def main() -> None:
    parent, sending = Parent(), threading.Lock()

    def report(number: int, packet: Packet) -> None:
        with sending:
            parent.send({"id": number, **packet})

    packets = iter(parent)
    first = next(packets)
    gpus = devices.usable_gpus()
    report(first["id"], {"gpus": gpus})
    load = records.load(Load, first["load"] | ({} if gpus else {"gpu_layers": 0}))
    try:
        worker = _Worker(load, report)
    except ThinkchatError as error:
        report(first["id"], {"error": str(error)})
        return
    report(first["id"], {"special_tokens": worker.tokenizer.special_tokens()})
    threading.Thread(target=worker.listen, args=(packets,), daemon=True).start()
    worker.run()
    os._exit(0)  # Nothing is left to save, and freeing a large model is slow.
