"""The engine's process: loads one model, and serves its clients until it is time to leave."""

import os
import queue
import select
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from thinkchat.core.config import folder
from thinkchat.engine import devices, native, packets
from thinkchat.engine.cache import Cache, default_budgets
from thinkchat.engine.drafters import DraftModel, MtpHead
from thinkchat.engine.drafts import Drafter, Drafts
from thinkchat.engine.host import Host, client_of
from thinkchat.engine.resident import EngineStatus
from thinkchat.engine.scheduler import Scheduler
from thinkchat.engine.sequence import Sequence
from thinkchat.engine.snapshots import Snapshots
from thinkchat.engine.tokenizer import Tokenizer
from thinkchat.support import records
from thinkchat.support.child import Json, Line
from thinkchat.support.errors import ThinkchatError
from thinkchat.support.files import MB

# Tokenisers' patterns and schemas are walked by recursion, and an overflow ends the process.
_STACK_BYTES = 64 * 2**20
_IDLE_LOOK_S = 0.5


def _drafts(model: native.Model, load: packets.Load) -> Drafts | None:
    if not model.longest_draft:
        return None
    drafter: Drafter | None = None
    if (named := load.options.draft) and named != "off":
        drafter = DraftModel(named, model)
    elif load.mtp:
        drafter = MtpHead(model)
    return Drafts(model.longest_draft, drafter)


class Engine:
    """Only its own thread touches the model. The clients' threads hand it tasks."""

    def __init__(self, load: packets.Load, host: Host) -> None:
        place, options = load.placement, load.options
        self.model = model = native.Model(
            load.path,
            place.context,
            place.gpu_layers,
            options.threads,
            options.lanes or place.lanes,
            cpu_experts=place.cpu_experts,
            batch=place.batch,
            split=place.split,
            kv_cache=options.kv_cache,
            plain_kernels=load.plain_kernels,
            rollback=place.rollback,
            mtp=load.mtp,
        )
        drafts = _drafts(model, load)
        if options.draft not in (None, "off") and not drafts:
            notice = "The draft model is not used: this model cannot take a draft back here."
            load = load.replace(notices=(*load.notices, notice))
        stat = Path(load.path).stat()
        identity = load.path, stat.st_size, stat.st_mtime_ns, native.api.__version__
        settings = model.is_stretched, bool(place.gpu_layers), options.kv_cache or "f16"
        self._snapshots = Snapshots(repr((*identity, *settings)), 0, place.context)
        checkpoints, parked = default_budgets(model, devices.measure_memory().cpu_free)
        cache = Cache(
            model,
            self._snapshots,
            checkpoints if options.checkpoint_mb is None else options.checkpoint_mb * MB,
            parked if options.parked_mb is None else options.parked_mb * MB,
        )
        self.scheduler = Scheduler(cache, host.report, drafts)
        self.tokenizer = Tokenizer(model)
        special = tuple(self.tokenizer.special_tokens())
        self._loaded = packets.Loaded(
            load, special, model.lanes, model.lane_bytes, model.takes_all_cores
        )
        self._host, self._report = host, host.report
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._preparing: dict[int, packets.GenerateRequest] = {}  # Only tasks touch this.

    def attach(self, attach: packets.Attach) -> packets.Loaded:
        self._snapshots.limit_bytes = attach.snapshot_bytes or self._snapshots.limit_bytes
        return self._loaded

    def detach(self, client: int) -> None:
        self._tasks.put(partial(self._cancel_all, client))

    def status(self) -> EngineStatus:
        load, lanes = self._loaded.load, self.scheduler.cache.lanes
        return EngineStatus(
            os.getpid(),
            load.version,
            load.path,
            records.dump(load.options),
            load.place,
            load.placement.context,
            len(lanes),
            sum(lane.busy for lane in lanes),
            load.gpu_bytes,
            records.dump(load.memory),
        )

    def leave(self) -> None:
        self._tasks.put(None)

    def take(self, call: int, data: Json) -> None:
        with self._failing_alone(call):
            match packet := records.load(packets.ToEngine, data).packet:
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

    @contextmanager
    def _failing_alone(self, call: int) -> Iterator[None]:
        try:
            yield
        except BaseException as error:  # A panic in Rust is no Exception.
            self._report(call, packets.failure(error))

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
            if request.scope:
                self._snapshots.kept_bytes = request.kept_bytes or self._snapshots.kept_bytes
                request = request.replace(on_disk=bool(request.kept_bytes))
            sequence.request = request
            for other in () if sequence.warm else self.scheduler.sequences:
                if client_of(other.call) != client_of(sequence.call) and not other.warm:
                    other.shared = sequence.shared = True
            self.scheduler.submit(sequence)

    def _cancel(self, call: int) -> None:
        if self._preparing.pop(call, None):
            self._report(call, packets.Done("cancelled"))
        self.scheduler.cancel(call)

    def _cancel_all(self, client: int) -> None:
        for call in [*self._preparing, *(sequence.call for sequence in self.scheduler.sequences)]:
            if client_of(call) == client:
                self._cancel(call)

    def _forget(self, conversation: str) -> None:
        for call, request in self._preparing.items():
            if request.conversation == conversation:
                self._preparing[call] = request.replace(conversation=None)
        self.scheduler.forget(conversation)

    def run(self) -> None:
        model, threads = self.model, self.model.threads
        spare = devices.SpareCores(threads)
        while True:
            while self.scheduler.has_work and self._tasks.empty():
                if (model.uploads or not model.on_gpu) and (count := spare.count()) != threads:
                    model.use_threads(threads := count)
                self.scheduler.step()
            if self._tasks.empty():
                spare.rest()
            try:
                task = self._tasks.get(timeout=_IDLE_LOOK_S)
            except queue.Empty:
                task = self._host.leave_if_due
            if task is None:
                break
            task()
        if not self._host.was_cleared:
            self.scheduler.cache.save_all()


def _end_with(starter: socket.socket, loaded: threading.Event) -> None:
    """Loading cannot be interrupted, and nobody would be left to use the model."""
    select.select([starter], [], [])
    if not loaded.is_set():
        os._exit(0)


def main() -> None:
    link, host = socket.socket(fileno=0), Host()
    line = Line(link)
    if "THINKCHAT_HOME" in os.environ:
        os.environ["THINKCHAT_HOME"] = str(folder("cache").parent)
    os.chdir("/")  # It outlives the command, and must keep no disk from being ejected.

    def answer(asked: Json, packet: packets.Report) -> None:
        line.send(records.dump(packets.ToParent(asked["call"], packet)))

    memory, fault = devices.measure_memory(), native.take_error()
    with suppress(StopIteration):
        answer(next(line), packets.Devices(memory.replace(fault="" if memory.gpus else fault)))
        load = records.load(packets.ToEngine, asked := next(line)).packet
        assert isinstance(load, packets.Load)
        threading.Thread(
            target=_end_with, args=(link, done := threading.Event()), daemon=True
        ).start()
        try:
            engine = Engine(load, host)
        except ThinkchatError as error:
            answer(asked, packets.Failed(str(error)))
            threading.Event().wait()  # Until the starter has heard that, and hangs up.
        done.set()
        threading.stack_size(_STACK_BYTES)
        signal.signal(signal.SIGTERM, lambda *_: threading.Thread(target=host.stop).start())
        host.open(engine, line, load.address)
        answer(asked, packets.Done("stop"))
        engine.run()
        host.close()
    os._exit(0)  # Nothing is left to save, and freeing a large model is slow.
