"""Drawing live replies at a steady pace: never once a token, which would slow them."""

import asyncio
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from thinkchat.tui.parser import right_of_way_s

if TYPE_CHECKING:
    from thinkchat.chat.live import LiveReply

_WITH_NEWS_S, _WITHOUT_NEWS_S = 0.05, 0.5  # The second is for the time that is shown.
_WHEN_BUSY_S, _BUSY_SHARE = 0.2, 0.6  # Fewer frames leave time for keys, and for the engine.
_SHARE_BESIDE_ENGINE = 0.02  # All of its threads wait for the one whose core is drawing.


def _needs_every_core(reply: "LiveReply") -> bool:
    return bool(reply.so_far.capabilities and reply.so_far.capabilities.takes_all_cores)


async def draw_while_live(replies: Sequence["LiveReply"], draw: Callable[[], None]) -> None:
    pause, seen, drawn_at = _WITH_NEWS_S, -1, 0.0
    while not all(reply.so_far.done for reply in replies):
        worked = time.thread_time()
        revision = sum(reply.revision for reply in replies)
        if revision != seen or time.monotonic() - drawn_at > _WITHOUT_NEWS_S:
            seen, drawn_at = revision, time.monotonic()
            draw()
        await asyncio.sleep(pause)
        await asyncio.sleep(right_of_way_s())
        spent = time.thread_time() - worked
        if any(map(_needs_every_core, replies)):
            pause = min(max(_WHEN_BUSY_S, spent / _SHARE_BESIDE_ENGINE), _WITHOUT_NEWS_S)
        else:
            pause = _WHEN_BUSY_S if spent > pause * _BUSY_SHARE else _WITH_NEWS_S
