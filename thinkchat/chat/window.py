"""Keeping a conversation that has outgrown the context inside it."""

from dataclasses import replace

from thinkchat.backends.protocol import Backend
from thinkchat.turn import Message, Request

# Drop turns when the prompt passes the first share of the context, down to the second. One
# large step costs one cache miss; a turn at a time would cost one on every turn.
_FULL, _AFTER_DROP = 0.8, 0.45
CHARS_PER_TOKEN = 3.5


def without_oldest(request: Request, dropped: int) -> Request:
    return replace(request, messages=request.messages[dropped:])


async def messages_to_drop(backend: Backend, context: int, request: Request, dropped: int) -> int:
    """How many of the oldest messages to leave out, given that the last turn left `dropped`."""
    messages = request.messages
    starts = [at for at in range(dropped + 1, len(messages)) if messages[at].role == "user"]

    async def tokens(start: int, newest: Message = messages[-1]) -> float:
        kept = replace(request, messages=(*messages[start:-1], newest))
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
        history = await tokens(start, Message("user", ""))
        if history <= context * _AFTER_DROP and await tokens(start) <= context * _FULL:
            high = middle
        else:
            low = middle + 1
    return starts[low]
