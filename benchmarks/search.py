"""Search in 100,000 messages."""

import time
from functools import partial

from benchmarks.common import fill_store, medians, report, scratch_home, words
from thinkchat.store.conversations import Store
from thinkchat.store.search import search

LIMIT_MS = 5
_LONG = [word for word in words(60, seed=1) if len(word) > 6]
QUERIES = {
    "a common word": "bala",
    "a rare word": _LONG[0],
    "two rare words": _LONG[0] + _LONG[1],
    "a word that is not there": "quixotic",
}


def milliseconds(store: Store, query: str) -> float:
    began = time.perf_counter()
    search(store, query)
    return (time.perf_counter() - began) * 1000


def main() -> None:
    with scratch_home():
        fill_store(100, conversations=1000)
        store = Store()
        for name, query in QUERIES.items():
            (took,) = medians(partial(milliseconds, store, query), runs=21)
            report(f"Search for {name}, beside its limit", took, LIMIT_MS, "ms", at_most=1)
