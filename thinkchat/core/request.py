"""What a backend is asked to write."""

from typing import Any, Self

from msgspec import field

from thinkchat.core.messages import Message
from thinkchat.core.prefill import Prefill
from thinkchat.core.settings import Settings
from thinkchat.support.records import Record

PRIVATE_BLOCK = 128  # Tokens. Inside a message, other people's prompts are shared in such steps.


class Tools(Record, frozen=True):
    """The functions that a reply may call, each as OpenAI's `tools` lists it.

    With `required`, the answer is a call: to the function `named`, if one is. If `allowed` names
    any functions, the others stay in the prompt but may not be called. If calls are `forbidden`,
    that goes for all. Those that a message has `declared` are not listed at the prompt's head.
    """

    offered: tuple[dict[str, Any], ...]
    required: bool = False
    named: str | None = None
    parallel: bool = True  # Whether one reply may make several calls.
    allowed: tuple[str, ...] = ()
    forbidden: bool = False
    declared: tuple[str, ...] = ()
    streamed: bool = False  # Whether a call is reported while it is being written.

    @property
    def names(self) -> list[str]:
        return [tool.get("function", tool).get("name", "") for tool in self.offered]

    @property
    def listed(self) -> list[dict[str, Any]]:
        named = zip(self.names, self.offered, strict=True)
        return [tool for name, tool in named if name not in self.declared]

    @property
    def choices(self) -> list[str]:
        """The names of the functions that this reply may call."""
        return [self.named] if self.named else list(self.allowed) or self.names


class Request(Record, frozen=True):
    """A conversation that ends with the user's message or tool results, and the reply's start.

    `resumes` is that start as a message, where it comes from an earlier reply: it says who wrote
    what, and which token ids to use again. `reasoning_limit` keeps an engine from writing ahead
    of a policy that is going to end the reasoning there. The answer must match the JSON `schema`,
    and ends before the first of the `stops`.

    `picked` is the end of the prefill, where the user chose it as one token. A `probed` thought
    will be gone back to at its paragraph ends, by requests that are `is_probe`: nothing follows
    those.

    `effort` is the model's own reasoning effort, and `template_args` go over the source's. Both
    reach the template, or the server that renders it.

    A request finds in the engine's cache only what others of its `scope` left there. The user's
    own have none. A client of `serve` has one, and may speak for several people. One in the
    `background`, such as an experiment's, waits for the others. A `fleeting` one, such as
    `ask`'s, is seldom continued, so a short first turn gets no snapshot.
    """

    messages: tuple[Message, ...]
    settings: Settings = field(default_factory=Settings)
    prefill: Prefill = Prefill()
    resumes: Message | None = None
    conversation: str | None = None
    reasoning_limit: int | None = None
    tools: Tools | None = None
    schema: dict[str, Any] | None = None
    stops: tuple[str, ...] = ()
    picked: str = ""
    probed: bool = False
    is_probe: bool = False
    scope: str = ""
    background: bool = False
    fleeting: bool = False
    closes_reasoning: bool = True  # Where the model ends its turn inside it.
    effort: str | None = None
    template_args: dict[str, Any] = field(default_factory=dict)
    logit_bias: dict[int, float] = field(default_factory=dict)  # By token id.

    @property
    def images(self) -> int:
        return sum(len(message.images) for message in self.messages)

    def without_images(self) -> Self:
        if not self.images:
            return self
        return self.replace(messages=tuple(message.without_images() for message in self.messages))

    @property
    def may_call(self) -> bool:
        return bool(self.tools and not self.tools.forbidden)

    @property
    def binds_answer(self) -> bool:
        """Whether the answer has a set form. That takes effect once the prefill is closed."""
        return self.schema is not None or bool(self.tools and self.tools.required)
