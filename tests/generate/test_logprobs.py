"""Placing tokens in a reply's text, and storing them."""

import math
import random
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.backends.remote.support import request
from tests.support.chatting import as_json, flags, thinkchat
from thinkchat.backends import events
from thinkchat.backends.reading import Reading
from thinkchat.backends.remote.chunks import read_logprobs
from thinkchat.core.logprobs import Candidate, Logprobs, Token, TokenSpan, unpacked
from thinkchat.core.prefill import Prefill
from thinkchat.core.reply import Reply
from thinkchat.generate.reply_builder import ReplyBuilder
from thinkchat.prompt.dialect import THINK_TAGS
from thinkchat.support.text import utf8_decoder

TEXT = st.text("ink<> \n界🙂", min_size=1, max_size=20).filter(lambda it: it == it.strip())


def folded(pieces, start):
    so_far, reading = ReplyBuilder(request(start), Reply()), Reading(THINK_TAGS, start)
    decoder = utf8_decoder()
    for raw in pieces:
        for event in [events.Sampled((Token(raw, -1),)), *reading.feed(decoder.decode(raw))]:
            so_far.add(event)
    for event in reading.finish():
        so_far.add(event)
    return so_far


@given(TEXT, TEXT, st.sets(st.integers(1, 150)))
def test_every_character_has_one_spot_however_the_bytes_are_cut(thought, answer, cuts):
    data = f"{thought}\n</think>\n\n{answer}".encode()
    cuts = cuts | {data.index(b"\n</think>")}  # No token reaches across a marker.
    edges = [0, *sorted(cut for cut in cuts if cut < len(data)), len(data)]
    so_far = folded([data[low:high] for low, high in pairwise(edges)], Prefill("So "))
    logprobs = so_far.logprobs
    assert len(logprobs.tokens) == len(edges) - 1
    for side, text, start in ("reasoning", "So " + thought, 3), ("answer", answer, 0):
        spots = [each for each in logprobs.spans if each.side == side]
        assert "".join(text[each.start : each.end] for each in spots) == text[start:]


def test_a_character_of_several_tokens_is_one_spot_with_their_joint_probability():
    logprobs = folded([b"a", b"\xe7", b"\x95", b"\x8c"], Prefill(closed=True)).logprobs
    assert logprobs.spans == [TokenSpan("answer", 0, 1, 0), TokenSpan("answer", 1, 2, 1, 3)]
    assert logprobs.probability(logprobs.spans[1]) == pytest.approx(math.exp(-3))


def test_a_healed_token_starts_in_the_prefill():
    so_far = ReplyBuilder(request(Prefill(answer="It is Pa")), Reply())
    so_far.add(events.Sampled((Token(b" Paris", -1),)))
    so_far.add(events.AnswerDelta("ris"))
    assert so_far.logprobs.spans == [TokenSpan("answer", 5, 11, 0)]


def test_they_are_stored_in_few_bytes_and_come_back():
    dice, words = random.Random(0), [f" word{number}".encode() for number in range(300)]

    def candidate():
        return Candidate(dice.choice(words), -round(dice.expovariate(0.3), 4))

    tops = [tuple(candidate() for _ in range(5)) for _ in range(1000)]
    tokens = [Token(top[0].raw, top[0].logprob, top) for top in tops]
    spots = [TokenSpan("reasoning", at * 5, at * 5 + 5, at) for at in range(1000)]
    packed = Logprobs(tokens, spots).packed()
    assert len(packed) < 55 * len(tokens)
    assert (unpacked(packed).tokens, unpacked(packed).spans) == (tokens, spots)
    for damaged in (packed[:100], "é", "", "AAAA"):
        assert unpacked(damaged).tokens == []


@pytest.mark.parametrize(
    "value",
    [
        {
            "content": [
                {"token": "a", "logprob": -1, "top_logprobs": [{"token": "b", "logprob": -2}]}
            ]
        },
        [
            {
                "token": "?",
                "bytes": [97],
                "logprob": -1,
                "top_logprobs": [{"token": "b", "logprob": -2}],
            }
        ],
        {"tokens": ["a"], "token_logprobs": [-1], "top_logprobs": [{"c": -3, "b": -2}]},
    ],
)
def test_each_servers_spelling(value):
    assert list(read_logprobs(value, 1)) == [Token(b"a", -1, (Candidate(b"b", -2),))]


@pytest.mark.parametrize(
    "value", [7, "a", [7], {"content": [{"token": "a", "logprob": None}]}, {"tokens": 7}]
)
def test_nonsense_from_a_server_is_no_token(value):
    assert list(read_logprobs(value, 1)) == []


def test_ask_gives_every_generated_token_and_an_export_keeps_them(smollm2, tmp_path):
    options = *flags(smollm2), "--temperature", 0, "--max-tokens", 20
    asked = "Capital of France?", "--answer", "The capital of France is"
    reply = as_json("ask", *asked, *options, "--logprobs", 2)
    tokens = reply["tokens"]
    assert len(tokens) == reply["usage"]["generated"]
    assert asked[2] + "".join(each["text"] for each in tokens) == reply["answer"]
    assert tokens[0]["top"][0] == {"text": " Paris", "logprob": tokens[0]["logprob"]}
    assert (reply["probes"], reply["usage"]["probed"]) == ([], 0)
    assert '"logprobs": "' in thinkchat("export", "--format", "json").stdout.replace('":"', '": "')
    assert as_json("ask", *asked, *options)["tokens"] is None
