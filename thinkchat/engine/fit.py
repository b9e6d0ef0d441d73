"""What fits where: layers, experts and context, chosen from the header before anything loads."""

from collections import deque
from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass, replace

from thinkchat.core.settings import Source
from thinkchat.engine.devices import Memory
from thinkchat.models.catalogue import resolve
from thinkchat.models.header import Header, Layer, read_header
from thinkchat.support.errors import ThinkchatError
from thinkchat.support.files import MB
from thinkchat.support.text import size_label

USUAL_BATCH, GPU_OUTPUTS = 512, 64
LARGE_BATCH = 2048  # A GPU processes prompts faster so, for more working memory.
_LARGEST_CONTEXT, _USUAL_CONTEXT, _SMALL_CONTEXT = 65536, 16384, 8192
_FEWEST_LANES, _MOST_LANES = 2, 16
_ROLLBACK, _LANES_BEFORE_DRAFTS = 3, 4
_SHARE_FOR_ROLLBACK = 0.125  # Of the free RAM, where drafts seldom pay.
_SHARE_FOR_LANES = 0.1  # Of the weights' size: what the lanes beyond the fewest may take.
_SHARE_FOR_BATCHES = 0.05  # Of a full GPU: what larger batches may take from the layers.
_RESERVE = 400 * MB  # For each GPU's own libraries, which take theirs late.
_BYTES_A_VALUE = {"f16": 2, "q8_0": 34 / 32, "q4_0": 18 / 32}


@dataclass(frozen=True)
class Placement:
    """Where a model goes: its last `gpu_layers` to the GPU, with the output counted as one.

    The experts of the first `cpu_experts` layers stay on the CPU, wherever the rest of them is.
    `lanes` is set where there is no room for the usual number. Several GPUs get as many layers
    each as `split` says. Each lane keeps `rollback` more recurrent states, for drafts.
    """

    context: int
    gpu_layers: int = 0
    cpu_experts: int = 0
    batch: int = USUAL_BATCH
    lanes: int | None = None
    split: tuple[int, ...] = ()
    rollback: int = 0


def default_lanes(weights: int, lane_bytes: int) -> int:
    return min(_MOST_LANES, _FEWEST_LANES + int(weights * _SHARE_FOR_LANES) // max(1, lane_bytes))


class Fit:
    """One model on this machine. Whatever the user has set is left as it is."""

    def __init__(
        self, header: Header, source: Source, memory: Memory, lanes: int | None = None
    ) -> None:
        self._shape, self._source, self.memory = header.shape, source, memory
        self._draft = read_header(resolve(source.draft_model)).shape if source.draft_model else None
        self._trained = header.context_length or _USUAL_CONTEXT
        self._total = (header.block_count or 0) + 1
        self._value_bytes = _BYTES_A_VALUE[source.kv_cache or "f16"]
        wanted = source.gpu_layers
        self._wanted = self._total if wanted is None or wanted < 0 else min(wanted, self._total)
        layers = self._shape.layers
        lane = sum(
            layer.state + layer.window * layer.cached * self._value_bytes for layer in layers
        )
        self._lanes = lanes or default_lanes(self._shape.weights, int(lane))
        self._fewest_lanes = self._lanes if lanes or not lane else _FEWEST_LANES
        self._expert_layers = len(layers) if any(layer.experts for layer in layers) else 0

    def _cache(self, layer: Layer, placement: Placement) -> int:
        cells, lanes = placement.context, placement.lanes or self._lanes
        states = lanes * (1 + placement.rollback)
        if layer.window:
            cells = min(cells, layer.window * lanes + placement.batch)
        return int(cells * layer.cached * self._value_bytes) + layer.state * states

    def _on_gpu(self, placement: Placement) -> list[int]:
        """The bytes of weights and cache of each layer that is on a GPU. The output is the last."""
        sizes = [
            layer.weights
            + (layer.experts if at >= placement.cpu_experts else 0)
            + self._cache(layer, placement)
            for at, layer in enumerate(self._shape.layers)
        ]
        first = self._total - placement.gpu_layers
        return [*sizes[first:], self._shape.output] if placement.gpu_layers else []

    def _working(self, placement: Placement) -> int:
        """What each GPU needs beside its layers."""
        shape = self._shape
        working = placement.batch * (4 * placement.context + 16 * shape.widest)
        working += 4 * GPU_OUTPUTS * shape.vocabulary
        if placement.cpu_experts:  # For prompt processing, a layer's experts are copied over.
            working += max(layer.experts for layer in shape.layers)
        return working + _RESERVE + self._draft_bytes(placement)

    def _draft_bytes(self, placement: Placement) -> int:
        """A draft model goes wholly to the GPU, if any layer does."""
        if not self._draft:
            return 0
        own = Placement(placement.context, lanes=_FEWEST_LANES)
        return self._draft.weights + sum(self._cache(layer, own) for layer in self._draft.layers)

    def gpu_bytes(self, placement: Placement) -> int:
        if not placement.gpu_layers:
            return 0
        return sum(self._on_gpu(placement)) + self._working(placement) * len(self.memory.gpus)

    def _ram_bytes(self, placement: Placement) -> int:
        shape = self._shape
        whole = shape.weights + sum(self._cache(layer, placement) for layer in shape.layers)
        on_cpu = max(0, whole - sum(self._on_gpu(placement)))
        on_cpu += 0 if placement.gpu_layers else self._draft_bytes(placement)
        return on_cpu + self.gpu_bytes(placement) if self.memory.unified else on_cpu

    def _dealt(self, placement: Placement, share: float) -> tuple[int, ...] | None:
        """How many layers each GPU takes in turn, in that share of its memory. None if too few."""
        layers, counts = deque(self._on_gpu(placement)), []
        for free in self.memory.each_free or [self.memory.gpu_free or 0]:
            room, before = free * share - self._working(placement), len(layers)
            while layers and layers[0] <= room:
                room -= layers.popleft()
            counts.append(before - len(layers))
        return None if layers else tuple(counts)

    def _with_split(self, placement: Placement) -> Placement:
        """llama.cpp would deal the layers out by their number, whatever they weigh."""
        if len(self.memory.each_free) < 2 or not placement.gpu_layers:
            return placement
        deals = (self._dealt(placement, percent / 100) for percent in range(1, 101))
        return replace(placement, split=next(filter(None, deals), ()))

    def _fits_gpus(self, placement: Placement, share: float = 1) -> bool:
        return self.memory.gpu_free is None or self._dealt(placement, share) is not None

    def _fits(self, placement: Placement, share: float = 1) -> bool:
        in_ram = self._ram_bytes(placement) <= self.memory.cpu_free
        return in_ram and self._fits_gpus(placement, share)

    def _context(self, wanted: int) -> int:
        return self._source.ctx or min(wanted, self._trained)

    def choose(self) -> Placement:
        """Lanes give way first; then drafts; the context, down to 8,192; experts; and layers."""
        return self._with_split(self._best())

    def _best(self) -> Placement:
        layers = self._wanted if self.memory.gpus else 0
        for rollback in (_ROLLBACK, 0) if self._may_roll_back(layers) else (0,):
            if whole := self._with_usual_context(layers, rollback):
                return whole
        lanes = self._fewest_lanes if self._fewest_lanes < self._lanes else None
        small = Placement(self._context(_SMALL_CONTEXT), layers, lanes=lanes)
        free = self.memory.gpu_free
        if self._source.gpu_layers is not None or not free or self._fits_gpus(small):
            return small
        # Each step of a prompt uploads the weights that are left on the CPU, so large ones pay.
        large = replace(small, batch=LARGE_BATCH)
        cheap = self.gpu_bytes(large) - self.gpu_bytes(small) <= free * _SHARE_FOR_BATCHES
        start = large if cheap and not self.memory.unified else small
        return next(filter(self._fits_gpus, self._lighter(start, 1)))

    def _may_roll_back(self, gpu_layers: int) -> bool:
        states = _ROLLBACK * self._lanes * sum(layer.state for layer in self._shape.layers)
        cheap = gpu_layers or self._draft or states <= self.memory.cpu_free * _SHARE_FOR_ROLLBACK
        return bool(states and cheap and self._source.draft != "off")

    def _with_usual_context(self, layers: int, rollback: int) -> Placement | None:
        """Or with a larger one, where there is much room."""
        usual = Placement(self._context(_USUAL_CONTEXT), layers, rollback=rollback)
        if layers == self._total and self.memory.gpu_free:
            for context in (_LARGEST_CONTEXT, _LARGEST_CONTEXT // 2, _USUAL_CONTEXT):
                generous = replace(usual, context=self._context(context), batch=LARGE_BATCH)
                if self._fits(generous, share=0.6):  # Other programs want the GPU too.
                    return generous
        fewest = max(self._fewest_lanes, _LANES_BEFORE_DRAFTS if rollback else 0)
        counts = None, *range(self._lanes - 1, fewest - 1, -1)
        return next(filter(self._fits, (replace(usual, lanes=lanes) for lanes in counts)), None)

    def _lighter(self, placement: Placement, step: int) -> Iterator[Placement]:
        """This placement, and then ever less on the GPU, down to nothing."""
        if placement.gpu_layers:
            for experts in range(placement.cpu_experts, self._expert_layers, step):
                yield replace(placement, cpu_experts=experts)
        for layers in range(placement.gpu_layers, 0, -step):
            yield replace(placement, gpu_layers=layers, cpu_experts=self._expert_layers)
        yield Placement(placement.context, lanes=placement.lanes)

    def attempts(self, too_much: int | None = None) -> Iterator[Placement]:
        """The choice; then, in case that the estimate was wrong, an eighth less at a time.

        All take less of the GPU than `too_much` bytes.
        """
        chosen = self._best()
        usual = min(chosen.context, self._context(_USUAL_CONTEXT))
        modest = replace(chosen, context=usual, batch=USUAL_BATCH, rollback=0)
        for placement in dict.fromkeys([chosen, *self._lighter(modest, max(1, self._total // 8))]):
            if too_much is None or self.gpu_bytes(placement) < too_much:
                yield self._with_split(placement)

    def place(self, placement: Placement) -> str:
        """The device, for the status line."""
        if not placement.gpu_layers:
            return "CPU"
        name = " + ".join(self.memory.gpus)
        if placement.gpu_layers < self._total:
            return f"{name} ({placement.gpu_layers}/{self._total} layers)"
        experts = placement.cpu_experts
        return f"{name} (experts of {experts} layers on the CPU)" if experts else name

    def notices(self, placement: Placement) -> Iterator[str]:
        """What had to give way."""
        layers, experts = placement.gpu_layers, placement.cpu_experts
        if self.memory.gpus and (layers < self._wanted or experts):
            share = f"the experts of {experts} of {self._total - 1} layers are on the CPU"
            if layers < self._total:
                share = f"{layers} of {self._total} layers are on it"
            yield f"The model does not fit on the GPU: {share}."
        if placement.context < self._context(_USUAL_CONTEXT):
            yield (
                f"Memory is short, so the context is {placement.context:,} tokens. "
                "--kv-cache q8_0 halves what a token takes, and --ctx sets the size."
            )
        if self.memory.fault and self._source.gpu_layers != 0:
            yield f"The engine cannot use the GPU, so it runs on the CPU ({self.memory.fault})."
        elif self._source.gpu_layers and not self.memory.gpus:
            yield "This build of the engine sees no GPU; `thinkchat doctor` says why."

    @property
    def is_cramped(self) -> bool:
        """Whether more memory would change the choice."""
        plenty, roomy = 2**50, copy(self)
        gpu_free = None if self.memory.gpu_free is None else plenty
        roomy.memory = self.memory.replace(cpu_free=plenty, gpu_free=gpu_free, each_free=())
        return roomy._best() != self._best() or bool(self.lacking_bytes())

    def lacking_bytes(self) -> float:
        return max(0, self._ram_bytes(self.choose()) - self.memory.cpu_free)

    def verdict(self) -> str:
        """A few words, for a list of models."""
        chosen = self.choose()
        if lacking := self.lacking_bytes():
            return f"needs {size_label(lacking)} more memory"
        if not chosen.gpu_layers:
            return "fits in memory"
        if self.memory.gpu_free is None:
            return "the GPU's free memory is unknown"
        if not self._fits_gpus(chosen):
            return "too large for the GPU"
        if chosen.gpu_layers < self._total:
            return f"{chosen.gpu_layers}/{self._total} layers fit on the GPU"
        return "fits on the GPU, less some experts" if chosen.cpu_experts else "fits on the GPU"

    def explanation(self) -> str:
        chosen, memory = self.choose(), self.memory
        needs = [f"{size_label(self._ram_bytes(chosen))} of {size_label(memory.cpu_free)} free"]
        if chosen.gpu_layers and memory.gpu_free is not None and not memory.unified:
            on_gpu = f"{size_label(self.gpu_bytes(chosen))} of {size_label(memory.gpu_free)} free"
            needs = [f"{on_gpu} on the GPU", f"{needs[0]} beside it"]
        return f"{self.verdict()}, with {chosen.context:,} tokens: about {' and '.join(needs)}"


def verdict_on(source: Source, memory: Memory, lanes: int | None) -> str:
    """How a model fits, in a few words. Empty if it cannot be read: loading it says why."""
    try:
        header = read_header(resolve(source.model or ""))
        fit = None if header.needs_ollama else Fit(header, source, memory, lanes)
        return fit.verdict() if fit else "needs Ollama"
    except ThinkchatError:
        return ""
