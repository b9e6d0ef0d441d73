"""Scratch homes, made-up conversations, an instant server and the table of results."""

import contextlib
import os
import random
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import median
from unittest import mock

from tests.support.scripted_server import Response, ScriptedServer, chat_stream, model_list
from thinkchat.core.messages import Message
from thinkchat.core.node import Node
from thinkchat.core.reply import Reply, Usage
from thinkchat.core.settings import Settings, Source
from thinkchat.engine.resident import residents
from thinkchat.store.conversations import Conversation, Store

END = "THEEND"
RUNS = 5
_SYLLABLES = [first + second for first in "bdfgklmnprstvz" for second in "aeiou"]


@contextlib.contextmanager
def scratch_home() -> Iterator[Path]:
    """Its engines end with it."""
    with tempfile.TemporaryDirectory() as home, mock.patch.dict(os.environ, THINKCHAT_HOME=home):
        try:
            yield Path(home)
        finally:
            os.environ["THINKCHAT_HOME"] = home
            for engine in residents():
                engine.stop()


def words(count: int, seed: int = 0) -> list[str]:
    dice = random.Random(seed)
    return ["".join(dice.choices(_SYLLABLES, k=dice.randint(1, 3))) + " " for _ in range(count)]


def markdown_chunks(count: int = 4000) -> list[str]:
    """A word a chunk. Each hundred makes a heading, a paragraph, a list and a fence."""
    marks = {0: "\n\n## ", 4: "\n\n", 20: "**bold** ", 60: "\n\n- ", 68: "\n- ", 76: "\n- "}
    marks |= {84: "\n\n```python\nx = ", 90: "\nreturn ", 98: "\n```\n\n"}
    return [marks.get(at % 100, "") + word for at, word in enumerate(words(count))] + [f"\n\n{END}"]


def maths_chunks(count: int = 4000) -> list[str]:
    """Each twenty make a line with a formula in it, and a display. No two formulas are alike."""
    line = (
        r"So |\( |x_|{N}| = |\frac{|-b + N|}{2a}| \)| gives|" + "\n\n$$\n|"
        r"\sum_{i=1}^{N} |\sqrt{|a_i^2| - N}| \leq |\boxed{|N|}|" + "\n$$\n\n"
    ).split("|")
    return [line[at % 20].replace("N", str(at // 20)) for at in range(count)] + [END]


def instant_server(chunks: Sequence[object]) -> ScriptedServer:
    """The whole reply is encoded beforehand, so that the server costs next to nothing."""
    stream = chat_stream(*chunks)
    whole = Response([b"".join(stream.parts)], headers=stream.headers)
    return ScriptedServer({"/v1/models": model_list("m"), "/v1/chat/completions": whole})


def fill_store(messages: int, url: str | None = None, conversations: int = 1) -> None:
    store = Store()
    reply = Reply("stop", closed=True, usage=Usage(900, 800, 0, 120, 60), settings=Settings())
    with store.database.writing():
        for index in range(conversations):
            conversation, parent = (
                Conversation(title="Old", settings=Settings(source=Source(url=url))),
                None,
            )
            store.create(conversation)
            for number in range(messages):
                text = "".join(words(60 if number % 2 else 15, index * messages + number))
                if number % 2:
                    answer = Message.plain("assistant", f"{text}\n\n- **No. {number}.**", text)
                    message = Node.of(answer, reply, parent)
                else:
                    message = Node.of(Message.user(text), parent=parent)
                parent = store.add(conversation.id, message).id
            store.change(conversation.id, leaf=parent)
    store.close()


def medians(*measures: Callable[[], float], runs: int = RUNS) -> list[float]:
    """The measures take turns, so that a slow moment of the machine hits them alike."""
    samples = [[measure() for measure in measures] for _ in range(runs)]
    sides = list(zip(*samples, strict=True))
    print("   ", *([float(f"{each:.4g}") for each in side] for side in sides))
    return [median(side) for side in sides]


def report(
    what: str, ours: float, beside: float, unit: str, at_most: float = 0, at_least: float = 0
) -> None:
    ratio = ours / beside
    met = ratio <= at_most if at_most else ratio >= at_least
    target = f"at most {at_most}" if at_most else f"at least {at_least}"
    verdict = f" ({target}: {'met' if met else 'MISSED'})" if at_most or at_least else ""
    first, second = (f"{each:,.0f}" if each >= 100 else f"{each:.3g}" for each in (ours, beside))
    print(f"{what}: {first} {unit} beside {second} {unit}, ratio {ratio:.2f}{verdict}", flush=True)
