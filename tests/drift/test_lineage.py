import random
from unittest import mock

import pytest

from thinkchat.drift import replay
from thinkchat.drift.replay import Lineage
from thinkchat.drift.requestlog import LoggedRequest

AGENT = "You are an agent. Work in the project's folder, with care. Today is 2025-03-14."
TOMORROW = AGENT.replace("14", "15")
TITLES = "Write one short title for what follows."


def chat(turns, system=AGENT):
    """A letter or word for each turn: capitals are the user's."""
    turns = turns.split() if isinstance(turns, str) else turns
    dialogue = [
        {"role": "user" if text[0].isupper() else "assistant", "content": text} for text in turns
    ]
    return [{"role": "system", "content": system}, *dialogue]


def parents(*chats, models=None):
    lineage = Lineage()
    return [
        lineage.add(LoggedRequest(line, messages, [], {}, models[line - 1] if models else ""))
        for line, each in enumerate(chats, start=1)
        for messages in [chat(each) if isinstance(each, str) else each]
    ]


CASES = {
    "one system text": (["A", "X", "A a B", "X x Y", "X x Y y Z", "A a B b C"], [0, 0, 1, 2, 4, 3]),
    "date": (["A", "X", chat("A a B", TOMORROW), chat("X", TOMORROW)], [0, 0, 1, 2]),
    "regenerated": (["A", "A a B", "X", "A a B", "A"], [0, 1, 0, 2, 4]),
    "edited": (["A", "A a B", "A a B b C", "X", "A a E"], [0, 1, 2, 0, 3]),
    "back to a branch": (["A a B", "A a E", "A a B b C", "A a E e F"], [0, 1, 1, 2]),
    "first question edited": (["A a B", "X", "E a B b C"], [0, 0, 1]),
    "window": (["A a B b C", "X x Y", "B b C c D", "C c D d E"], [0, 0, 1, 3]),
    "window that keeps the task": (["A", "A a B", "A a B b C", "A b C c D"], [0, 1, 2, 3]),
    "window that starts as another": (["Go g H", "A a Go b C", "Go b C c D"], [0, 0, 2]),
    "title first": ([chat("A", TITLES), "A", "A a B"], [0, 0, 2]),
    "title second": (["A", chat("A", TITLES), "A a B"], [0, 0, 1]),
    "title with the history": (["A", chat("A a Title", TITLES), "A a B"], [0, 1, 1]),
    "system text replaced": (["A", "X", chat("A a B", "Speak French.")], [0, 0, 1]),
    "same greeting": (["Hi", "Hi a B", "Hi", "Hi a B b C", "Hi x Y"], [0, 1, 2, 2, 3]),
    "same steps": (["A", "X ls Files", "A ls Files", "X ls Files cat Text"], [0, 0, 1, 2]),
    "same last words": (["A a Go", "X x Go"], [0, 0]),
    "same task": (
        [chat("A", AGENT + " One."), chat("A", AGENT + " Two."), chat("A a B", AGENT + " One.")],
        [0, 1, 1],
    ),
    "retrieved text": (
        [chat(["Why tea? Notes: leaves, water"]), "X", chat(["Why tea?", "a", "B"])],
        [0, 0, 1],
    ),
    "similar tasks": ([chat(["Read the file a.py now"]), chat(["Read the file b.py now"])], [0, 0]),
    "prefill": (["A su", "X", "A sure B"], [0, 0, 1]),
}


@pytest.mark.parametrize("name", CASES)
def test_the_request_that_each_continues(name):
    chats, expected = CASES[name]
    assert [line or 0 for line in parents(*chats)] == expected


def test_the_model_decides_between_equals_and_its_preset_does_not():
    assert parents("A", "A", "A a B", models=["small@skip", "large", "small"])[2] == 1


def test_thousands_of_shuffled_requests_with_a_clock_in_the_system_text():
    rng = random.Random(0)
    turns = {number: [f"Task{number}"] for number in range(200)}
    chats, expected, latest = [], [], {}
    for line in range(1, 5001):
        number = rng.randrange(200)
        chats.append(chat(turns[number], f"{AGENT} It is {line} o'clock."))
        expected.append(latest.get(number))
        latest[number] = line
        turns[number] += [rng.choice(["ls", "cat"]), "Done"]  # Agents repeat each other's steps.
    with mock.patch.object(replay, "_rank", wraps=replay._rank) as weighed:
        assert parents(*chats) == expected
    assert 0 < weighed.call_count < 20 * len(chats)  # There are 12 million pairs.
