"""Handing an experiment's jobs to its lanes, so that none stands idle while a long job goes on."""

import asyncio
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from thinkchat.lab.agenda import Job, Trial


class Backlog:
    """With `sharing`, a lane that finds no job takes a trial from the one that has most left."""

    def __init__(self, jobs: Iterable[Job], sharing: bool) -> None:
        self._jobs, self._sharing = iter(jobs), sharing
        self._rests: list[deque[Trial]] = []
        self._held = 0
        self._news = asyncio.Event()

    async def next_job(self) -> Job | None:
        if job := next(self._jobs, None):
            return job
        while self._sharing and self._held:
            if rest := max(self._rests, key=len, default=None):
                return Job([rest.pop()])
            self._news.clear()
            await self._news.wait()
        return None

    @contextmanager
    def holding(self) -> Iterator[None]:
        """While a lane holds a job, more trials may yet come to be shared."""
        self._held += 1
        try:
            yield
        finally:
            self._held -= 1
            self._news.set()

    def in_turn(self, trials: Iterable[Trial]) -> Iterator[Trial]:
        """Those of the trials that no other lane has taken by the time that their turn comes."""
        rest = deque(trials)
        self._rests = [*filter(None, self._rests), rest]
        self._news.set()
        while rest:
            yield rest.popleft()
