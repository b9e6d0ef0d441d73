"""Which messages of a conversation the model is given."""

from collections.abc import Iterable

from thinkchat.backends.protocol import Backend
from thinkchat.core.messages import Message, Written
from thinkchat.core.node import Node
from thinkchat.core.reply import Reply
from thinkchat.core.request import Request
from thinkchat.support.text import CHARS_PER_TOKEN

# Drop turns when the prompt passes the first share of the context, down to the second. One
# large step costs one cache miss; a turn at a time would cost one on every turn.
_FULL, _AFTER_DROP = 0.8, 0.45


def for_prompt(nodes: Iterable[Node]) -> tuple[Message, ...]:
    """A reply with no answer is left out, and neighbours of one role are joined.

    A blank turn teaches the model to give another, and many templates refuse one, as they do
    roles that do not alternate. Deleting a message and importing can also leave such neighbours.
    """
    messages: list[Message] = []
    for message in (node.message for node in nodes if not node.unanswered):
        if messages and messages[-1].role == message.role and _is_text(messages[-1], message):
            texts = dict.fromkeys([messages.pop().content, message.content])
            message = Message.plain(message.role, "\n\n".join(texts), message.reasoning)
        messages.append(message)
    return tuple(messages)


def _is_text(*messages: Message) -> bool:
    return all(isinstance(part, Written) for each in messages for part in each.parts)


def dropped_so_far(request: Request, last: Reply | None, context: int | None) -> int:
    """The oldest messages that the last turn left out stay out, in a context of the same size."""
    dropped = last.dropped if last and last.context == context else 0
    messages = request.messages
    starts = (at for at in range(dropped, len(messages)) if messages[at].role == "user")
    return dropped and next(starts, len(messages) - 1)


async def fit_window(
    backend: Backend, context: int | None, request: Request, last: Reply | None
) -> tuple[int, int]:
    """How many of the oldest messages were left out before, and how many must be now."""
    before = dropped_so_far(request, last, context)
    return before, await _to_drop(backend, context, request, before) if context else before


async def _to_drop(backend: Backend, context: int, request: Request, dropped: int) -> int:
    messages = request.messages
    starts = [at for at in range(dropped + 1, len(messages)) if messages[at].role == "user"]

    async def tokens(start: int, newest: Message = messages[-1]) -> float:
        kept = request.replace(messages=(*messages[start:-1], newest))
        guess = sum(len(each.content) + 20 for each in kept.messages) / CHARS_PER_TOKEN
        if guess > context * 8:  # Too far over to be worth rendering and counting.
            return guess
        counted = await backend.measure(kept)
        return (
            guess + len(request.settings.system) / CHARS_PER_TOKEN if counted is None else counted
        )

    if not starts or await tokens(dropped) <= context * _FULL:
        return dropped
    # The step ignores the newest message where it can, so that warm-up takes the same one.
    low, high = 0, len(starts) - 1
    while low < high:
        middle = (low + high) // 2
        start = starts[middle]
        history = await tokens(start, Message.user(""))
        if history <= context * _AFTER_DROP and await tokens(start) <= context * _FULL:
            high = middle
        else:
            low = middle + 1
    return starts[low]
