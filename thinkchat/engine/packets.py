"""What the engine's process and its clients say to each other."""

from typing import Any, Literal

from thinkchat.core import logprobs
from thinkchat.core.settings import CacheType, Sampling
from thinkchat.engine.devices import Memory
from thinkchat.engine.fit import Placement
from thinkchat.prompt.builder import Prompt
from thinkchat.prompt.calls.grammar import CallGrammar
from thinkchat.support.errors import Unsupported
from thinkchat.support.records import Record
from thinkchat.support.text import one_line


class Packet(Record, frozen=True, tag=True):
    pass


class ListDevices(Packet, frozen=True):
    """The first command. Its answer decides what Load asks for."""


class LoadOptions(Record, frozen=True):
    """What a command has set for the loading of its model. None leaves it to the engine."""

    ctx: int | None = None
    kv_cache: CacheType | None = None
    gpu_layers: int | None = None
    draft: str | None = None
    threads: int | None = None
    lanes: int | None = None
    checkpoint_mb: int | None = None
    parked_mb: int | None = None


class Load(Packet, frozen=True):
    """`address` is where to listen for other commands, if anywhere. They are told all the rest.

    `memory` is what was free beforehand, and `place` and `notices` are for the user.
    """

    path: str
    options: LoadOptions
    placement: Placement
    plain_kernels: bool
    mtp: bool
    address: str | None
    version: str
    memory: Memory
    gpu_bytes: int
    place: str
    notices: tuple[str, ...]


class Attach(Packet, frozen=True):
    """Become a client. The last one to leave says how long the engine then stays."""

    name: str
    pid: int
    keep_alive_s: int
    snapshot_bytes: int


class GenerateRequest(Packet, frozen=True):
    """Generate a reply; or, with `warm_until`, only process the prompt up to that offset.

    `stop` is a token that ends the turn, besides the vocabulary's own. `closing` is one that does
    not the first time, since it also closes the reasoning. After `hold_after` tokens the engine
    waits for Resume or Cancel. A `schema` binds what follows a closed reasoning; with an open one
    it is only checked. `calls` binds each tool call from its start. `probed`, `is_probe`,
    `scope`, `background` and `fleeting` are as in a Request. Its cache reaches the disk only
    `on_disk`; with a scope, only if there are `kept_bytes`, which the snapshots of all scopes may
    take together.
    """

    prompt: Prompt
    sampling: Sampling
    conversation: str | None = None
    warm_until: int | None = None
    stop: str = ""
    closing: str = ""
    hold_after: int | None = None
    schema: dict[str, Any] | None = None
    calls: CallGrammar | None = None
    logprobs: int | None = None
    probed: bool = False
    is_probe: bool = False
    logit_bias: tuple[tuple[int, float], ...] = ()
    scope: str = ""
    background: bool = False
    on_disk: bool = True
    kept_bytes: int = 0
    drafts: bool = True
    fleeting: bool = False


class Resume(Packet, frozen=True):
    """Go on after Paused. With `one_token`, the engine then pauses again."""

    one_token: bool = False


class Cancel(Packet, frozen=True):
    pass


class Measure(Packet, frozen=True):
    prompt: Prompt


class Count(Packet, frozen=True):
    text: str


class Forget(Packet, frozen=True):
    conversation: str


class Devices(Packet, frozen=True):
    memory: Memory


class Loaded(Packet, frozen=True):
    """The answer to Attach."""

    load: Load
    special_tokens: tuple[str, ...]
    lanes: int
    lane_bytes: int
    takes_all_cores: bool


class Size(Packet, frozen=True):
    tokens: int
    first: int | None = None  # The first id, in answer to Count.


class Queued(Packet, frozen=True):
    """The cache has no room for this sequence until another one ends."""


class Started(Packet, frozen=True):
    """Counts of the prompt. `written_from` is the offset at which the sampled tokens start."""

    prompt: int
    cached: int
    cached_end: int
    warmed: int
    prefill: int
    written_from: int


class Processed(Packet, frozen=True):
    done: int
    total: int


class Generated(Packet, frozen=True):
    """A sampled token, with the characters that it completes.

    `retyped`: healing took it off the prompt, and the model chose it again.
    """

    id: int
    text: str
    ends_turn: bool = False
    retyped: bool = False
    probabilities: logprobs.Token | None = None


class Paused(Packet, frozen=True):
    pass


EndReason = Literal["stop", "length", "context", "cancelled"]


class Done(Packet, frozen=True):
    """The last report. `rest` stands in for a character that the last token left unfinished.

    Drafts have saved `saved_s`. It is `shared` if another client's request ran at the same time.
    """

    reason: EndReason
    rest: str = ""
    tokens_per_s: float | None = None
    drafted: int = 0
    accepted: int = 0
    saved_s: float = 0.0
    shared: bool = False


class Failed(Packet, frozen=True):
    message: str
    kind: Literal["overflow", "unsupported"] | None = None


def failure(error: BaseException) -> Failed:
    """The report of an error that ends one request, and no other."""
    if isinstance(error, Unsupported):
        return Failed(str(error), "unsupported")
    cause = one_line(f"{type(error).__name__}: {error}", 300)
    return Failed(f"The engine could not serve this request ({cause}).")


Command = ListDevices | Load | Attach | GenerateRequest | Resume | Cancel | Measure | Count | Forget
Report = Devices | Loaded | Size | Queued | Started | Processed | Generated | Paused | Done | Failed


class ToEngine(Record, frozen=True):
    call: int
    packet: Command


class ToParent(Record, frozen=True):
    call: int
    packet: Report
