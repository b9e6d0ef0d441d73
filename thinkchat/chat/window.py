"""Which messages of a conversation the model is given, and in what form."""

import asyncio
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from thinkchat.backends.protocol import Backend
from thinkchat.core.messages import BaseMessage, Image, Message, ToolCall, ToolResult
from thinkchat.core.node import Node
from thinkchat.core.reply import Reply
from thinkchat.core.request import Request
from thinkchat.support.text import CHARS_PER_TOKEN

if TYPE_CHECKING:
    from thinkchat.prompt.builder import PromptBuilder

NO_RESULT = "This call was not run."
# Drop turns when the prompt passes the first share of the context, down to the second. One
# large step costs one cache miss; a turn at a time would cost one on every turn.
_FULL, _AFTER_DROP = 0.8, 0.45
_IMAGE_TOKENS = 1000  # Models differ, and no server counts them beforehand.


def for_prompt(nodes: Iterable[Node]) -> tuple[Message, ...]:
    """Stored messages as a template takes them, whatever deleting or importing has left.

    A reply with no answer is left out: a blank turn teaches the model to give another, and many
    templates refuse one.
    """
    return _alternating(_paired(node.message for node in nodes if not node.unanswered))


def _paired(messages: Iterable[Message]) -> Iterator[Message]:
    """After each reply's calls, one message with a result for each. Other results are left out."""
    calls: tuple[ToolCall, ...] = ()
    answers: list[Message] = []
    for message in messages:
        if message.role == "tool":
            answers.append(message)
            continue
        if calls:
            yield _answering(calls, answers)
        yield message
        calls, answers = message.calls, []
    if calls:
        yield _answering(calls, answers)


def _answering(calls: Iterable[ToolCall], answers: list[Message]) -> Message:
    results = [result for answer in answers for result in answer.results]
    parts: list[ToolResult | Image] = []
    for call in calls:
        at = next((at for at, result in enumerate(results) if result.call == call.id), None)
        parts.append(ToolResult(call.id, NO_RESULT) if at is None else results.pop(at))
    return Message("tool", (*parts, *(image for answer in answers for image in answer.images)))


def _alternating(given: Iterable[Message]) -> tuple[Message, ...]:
    """Neighbours of one role are joined, since many templates refuse them."""
    messages: list[Message] = []
    for message in given:
        if messages and messages[-1].role == message.role:
            earlier = messages.pop()
            texts = dict.fromkeys(filter(None, [earlier.content, message.content]))
            images = dict.fromkeys(earlier.images + message.images)
            joined = Message.plain(message.role, "\n\n".join(texts), message.reasoning)
            message = joined.replace(parts=(*images, *joined.parts, *message.calls))
        messages.append(message)
    return tuple(messages)


def _uses_tools(messages: Iterable[BaseMessage]) -> bool:
    return any(message.role == "tool" for message in messages)


def _as_text(message: Message) -> Message:
    if message.role == "tool":
        results = (f"Tool result:\n{result.content}" for result in message.results)
        return Message.user("\n\n".join(results), *message.images)
    if not message.calls:
        return message
    calls = (f"Tool call: {call.name} {call.arguments}" for call in message.calls)
    text = "\n\n".join(filter(None, [message.content, *calls]))
    return Message.plain("assistant", text, message.reasoning)


def shaped(request: Request, dropped: int, builder: "PromptBuilder | None") -> Request:
    """The request without `dropped` old messages, for this template. Blocks on first use.

    Where the cut falls inside a tool loop, the loop's question stays. Calls and results become
    text unless the template is known to take them: a server's might drop them in silence.
    With tools, history is exact, since templates respell calls and each step would miss the cache.
    """
    if request.tools and builder and not builder.takes_tools:
        request = request.replace(tools=None)
    elif request.tools and builder and not request.images:
        request = request.replace(settings=request.settings.replace(history="exact"))
    gone, kept = request.messages[:dropped], request.messages[dropped:]
    if kept[0].role == "tool":  # Its call is gone, and the question takes its place.
        kept = (*[message for message in gone if message.role == "user"][-1:], *kept[1:])
    if _uses_tools(kept) and not (request.tools or (builder and builder.takes_tools)):
        kept = _alternating(map(_as_text, kept))
    return request.replace(messages=kept)


async def windowed(backend: Backend, request: Request, dropped: int) -> Request:
    """The request as this backend is given it."""
    if not (request.tools or _uses_tools(request.messages)):
        return shaped(request, dropped, None)
    return await asyncio.to_thread(shaped, request, dropped, (await backend.open()).builder)


def _cuts(messages: tuple[Message, ...], first: int) -> Iterator[int]:
    """The numbers of messages that can be left out: up to a question, or to a step of a loop."""
    for at in range(first, len(messages)):
        role, followed = messages[at].role, at + 1 < len(messages)
        if role == "user" or (role == "tool" and followed and messages[at + 1].role != "user"):
            yield at


def dropped_so_far(request: Request, last: Reply | None, context: int | None) -> int:
    """The oldest messages that the last turn left out stay out, in a context of the same size."""
    return nearest_cut(request, last.dropped if last and last.context == context else 0)


def nearest_cut(request: Request, dropped: int) -> int:
    """What can be left out now, in place of a number that was fitted to other messages."""
    if not dropped:
        return 0
    return next(_cuts(request.messages, dropped), 0) or max(_cuts(request.messages, 0), default=0)


async def fit_window(
    backend: Backend, context: int | None, request: Request, last: Reply | None
) -> tuple[int, int]:
    """How many of the oldest messages were left out before, and how many must be now."""
    before = dropped_so_far(request, last, context)
    if not context:
        return before, before

    async def tokens(whole: Request, cut: int) -> float:
        kept = await windowed(backend, whole, cut)
        guess = sum(len(message.visible) + 20 for message in kept.messages) / CHARS_PER_TOKEN
        if guess > context * 8:  # Too far over to be worth rendering and counting.
            return guess
        counted = await backend.measure(kept)
        guess += (len(kept.settings.system) + len(str(kept.tools or ""))) / CHARS_PER_TOKEN
        return (guess if counted is None else counted) + _IMAGE_TOKENS * kept.images

    cuts = list(_cuts(request.messages, before + 1))
    if not cuts or await tokens(request, before) <= context * _FULL:
        return before, before
    history = request
    if request.messages[-1].role == "user":  # It is ignored, so that warm-up takes the same step.
        history = request.replace(messages=(*request.messages[:-1], Message.user("")))
    low, high = 0, len(cuts) - 1
    while low < high:
        middle = (low + high) // 2
        roomy = await tokens(history, cuts[middle]) <= context * _AFTER_DROP
        if roomy and await tokens(request, cuts[middle]) <= context * _FULL:
            high = middle
        else:
            low = middle + 1
    return before, cuts[low]
