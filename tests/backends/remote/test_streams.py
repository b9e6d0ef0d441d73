"""Streams in which nothing announces the reasoning, as servers send them, however they are cut."""

import json
import subprocess
from itertools import chain

import pytest

from tests.backends.remote.support import CHAT, RAW, Turn, request, run
from tests.support.chatting import COMMAND, as_json, thinkchat
from tests.support.scripted_server import (
    HANG,
    Response,
    chat_stream,
    delta,
    in_turn,
    model_list,
    raw_stream,
)
from tests.support.templates import CORPUS, OWN, PLAIN, THINKING
from thinkchat.backends.events import AnswerDelta
from thinkchat.backends.reading import Reading
from thinkchat.backends.remote.chat_reader import ChatReader
from thinkchat.backends.remote.chunks import Chunk
from thinkchat.core.prefill import Prefill
from thinkchat.core.reply import SentPrompt
from thinkchat.prompt.builder import PromptBuilder
from thinkchat.prompt.template import Template

REPORTED = CORPUS.parent / "inputs" / "streams.jsonl"
NOTES, REPLY = "<|kind|>notes<|body|>", "<|kind|>reply<|body|>"
NEXT = "<|over|><|from|>model"
ANALYSIS, ON = "<|channel|>analysis<|message|>", "<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"


def row(name, template, chunks, reasoning, answer):
    route = {"route": "raw", "template": OWN / template} if template else {"route": "chat"}
    chunks = [chunks] if isinstance(chunks, str) else chunks
    return {"name": name, "chunks": chunks, "reasoning": reasoning, "answer": answer} | route


def both(thought):
    return {"reasoning": thought, "content": thought}


MESSAGES, WRAPPED = "calls_addressed.jinja", "channels.jinja"
QUOTING = "Put `<|shut_reply|>` or <|shut_reply|> last."
LONG = "Two and two make four, as counting shows. " * 4 + "So."
ROWS = [
    row("twice, unmarked", None, [{"reasoning": LONG}, f"{LONG}\n\nFour."], LONG, "Four."),
    row(
        "a short thought again", None, [{"reasoning": "Four."}, "Four. Yes."], "Four.", "Four. Yes."
    ),
    row("the thought as the answer", None, [{"reasoning": LONG}, LONG], LONG, LONG),
    row("two thoughts", MESSAGES, f"{NOTES}a{NEXT}{NOTES}b{NEXT}{REPLY}c<|over|>", "a\n\nb", "c"),
    row("remark", MESSAGES, f"{NOTES}a{NEXT}<|kind|>aside<|body|>b{NEXT}{REPLY}c", "a", "c"),
    row("only a remark", MESSAGES, f"{NOTES}a{NEXT}<|kind|>aside<|body|>b<|over|>", "a", "b"),
    row("remark first", MESSAGES, f"<|kind|>aside<|body|>b{NEXT}{REPLY}c", "", "c"),
    row("longer header", MESSAGES, f"{NOTES}a{NEXT}<|kind|>reply json<|body|>1", "a", "1"),
    row("stripped", MESSAGES, "notesAdd.modelreplyFour.", "Add.", "Four."),
    row("stripped answer", MESSAGES, "replyFour.", "", "Four."),
    row("closing only", WRAPPED, "a<|mused|><|open_reply|>b<|shut_reply|>", "a", "b"),
    row("quoted closing", WRAPPED, "It ends at <|mused|>.", "", "It ends at <|mused|>."),
    row("quoted ending", WRAPPED, f"<|muse|>a<|mused|>{QUOTING}<|shut_reply|>", "a", QUOTING),
    row("ending after a quote", WRAPPED, '<|muse|>a<|mused|>"b"<|shut_reply|>', "a", '"b"'),
    row(
        "quoted in thought",
        "thinking.jinja",
        "Is `</think>` it?</think>Y",
        "Is `</think>` it?",
        "Y",
    ),
    row("second block", "thinking.jinja", "a</think><think>b</think>c", "a\n\nb", "c"),
    row("three blocks", None, "<think>\na\n</think>\n\n" * 3 + "c", "a\n\na\n\na", "c"),
    row("second block, cut off", None, "[THINK]a[/THINK]\n[THINK]So b", "a\n\nSo b", ""),
    row("tag as subject", None, "<think>a</think>\n<think> opens it", "a", "<think> opens it"),
    row(
        "subject, after a field", None, [{"reasoning": "a"}, "<think> is it"], "a", "<think> is it"
    ),
    row("tags listed", "thinking.jinja", "a</think><think>, <b>", "a", "<think>, <b>"),
    row("code each side", "thinking.jinja", "Use `a`</think>`a`", "Use `a`", "`a`"),
    row("unknown to template", "plain.jinja", "[THINK]a[/THINK]b", "a", "b"),
    row("only mentioned", "plain.jinja", "Write <think>a</think>.", "", "Write <think>a</think>."),
    row("known tags", None, "◁think▷a◁/think▷b", "a", "b"),
    row("known closing", None, "a\n</seed:think>b", "a", "b"),
    row("no marker", None, "[1] and <b>", "", "[1] and <b>"),
    row("mid-sentence", None, "The tag </think> ends it", "", "The tag </think> ends it"),
    row("introduced", None, "It is:\n</think>\nSo.", "", "It is:\n</think>\nSo."),
    row("channels", None, f"{ANALYSIS}a{ON}{ANALYSIS}b{ON}{FINAL}c<|return|>", "a\n\nb", "c"),
    row("final channel", None, f"{FINAL}c<|end|>", "", "c"),
    row("again in tags", None, [{"reasoning": "a b"}, "<think>\na b\n</think>c"], "a b", "c"),
    row("again, unopened", None, [both("a "), both("b"), "\n</think>\n\nc"], "a b", "c"),
    row("again at the end", None, ["<think>a b</think>c", {"reasoning": "a b\n"}], "a b\n", "c"),
    row("goes on in tags", None, [{"reasoning": "a b."}, "<think>a c.</think>d"], "a b.a c.", "d"),
    row("answer like thought", None, [{"reasoning": "Four."}, "Four."], "Four.", "Four."),
    *(
        each | ({"template": CORPUS.parent / each["template"]} if "template" in each else {})
        for each in map(json.loads, REPORTED.read_text().splitlines() if REPORTED.exists() else ())
    ),
]
each_row = pytest.mark.parametrize("case", ROWS, ids=[each["name"] for each in ROWS])


def deltas(chunks):
    given = ({"content": each} if isinstance(each, str) else each for each in chunks)
    return [(each.get("reasoning", ""), each.get("content", "")) for each in given]


def cuts(pairs):
    """As sent, a character at a time, and with all else joined on either side of each point."""
    singles = [(thought[at : at + 1], text[at : at + 1]) for thought, text in pairs
               for at in range(max(len(thought), len(text)))]  # fmt: skip

    def joined(part):
        return tuple("".join(pair[side] for pair in part) for side in (0, 1))

    halves = ([joined(singles[:at]), joined(singles[at:])] for at in range(len(singles) + 1))
    return chain([pairs, singles], halves)


@each_row
def test_every_cut(case):
    if case["route"] == "raw":
        builder = PromptBuilder(Template.from_file(case["template"]))
        dialect, start = builder.dialect, builder.build(request()).start
    for pairs in cuts(deltas(case["chunks"])):
        if case["route"] == "raw":
            reading = Reading(dialect, start, dialect.stop)
            events = [it for _, text in pairs for it in reading.feed(text)] + reading.finish()
        else:
            reader = ChatReader(SentPrompt("", 0), None, Prefill(), None)
            chunks = (Chunk(text=text, reasoning=thought) for thought, text in pairs)
            events = [it for chunk in chunks for it in reader.feed(chunk)] + reader.finish(True)
        turn = Turn()
        for event in events:
            turn.add(event)
        assert turn.texts == (case["reasoning"], case["answer"]), pairs


async def test_pieces_that_arrive_together_are_read_as_one_and_counted_apart(scripted):
    stream = chat_stream("<think>", "a", "</think>", *["b "] * 50)
    at_once = Response([b"".join(stream.parts)], headers=stream.headers)
    _, backend = scripted({CHAT: at_once, "/v1/models": model_list("m")})
    turn = await run(backend)
    assert turn.texts == ("a", "b " * 50)
    assert (turn.usage.generated, turn.usage.reasoning) == (53, 3)
    assert len(turn.all(AnswerDelta)) < 5


@each_row
async def test_on_its_route(case, scripted):
    chunks = case["chunks"]
    if case["route"] == "raw":
        routes, profile = {RAW: raw_stream(*chunks)}, {"template": str(case["template"])}
    else:
        parts = [each if isinstance(each, str) else delta(**each) for each in chunks]
        routes, profile = {CHAT: chat_stream(*parts)}, {}
    _, backend = scripted(routes | {"/v1/models": model_list("m")}, route=case["route"], **profile)
    assert (await run(backend)).texts == (case["reasoning"], case["answer"])


def test_the_transcript_keeps_every_message_but_not_the_last_stop():
    dialect = PromptBuilder(Template.from_file(OWN / MESSAGES)).dialect
    reading, text = (
        Reading(dialect, Prefill(), dialect.stop),
        f"{NOTES}a{NEXT}{NOTES}b{NEXT}{REPLY}c",
    )
    reading.feed(f"{text}<|over|>more")
    assert (reading.stopped, reading.written) == (True, text)


def asking(server, template, route):
    return "ask", "Hi", "--url", server.url, "--template", template, "--route", route


@pytest.mark.parametrize(
    ("template", "route", "chunks"),
    [
        (THINKING, "chat", ["Add", 0.2, " them.\n</think>\n\n", "Four."]),
        (OWN / WRAPPED, "raw", ["Add", 0.2, " them.<|mused|>", "Four."]),
        (PLAIN, "raw", ["<think>", "Add", 0.2, " them.</think>", "Four."]),
    ],
)
def test_ask_keeps_the_reasoning_off_standard_output(serve, template, route, chunks):
    streams = {CHAT: chat_stream(*chunks), RAW: raw_stream(*chunks)}
    done = thinkchat(*asking(serve(streams | {"/v1/models": model_list("m")}), template, route))
    assert done.stdout == "Four.\n"
    assert "Add them." in done.stderr


def test_ask_holds_back_where_the_chat_route_has_set_the_switch(serve):
    stream = chat_stream("Add them.", 0.2, "</mull>", "Four.")
    server = serve({CHAT: stream, "/v1/models": model_list("m", owned_by="vllm")})
    assert thinkchat(*asking(server, OWN / "switched.jinja", "chat")).stdout == "Four.\n"
    assert "high" in server.bodies(CHAT)[0]["chat_template_kwargs"].values()


def test_ask_gives_an_answer_that_it_held_back_in_vain(serve):
    server = serve({CHAT: chat_stream("Fo", 0.1, "ur."), "/v1/models": model_list("m")})
    assert thinkchat(*asking(server, THINKING, "chat")).stdout == "Four.\n"


def test_ask_streams_an_answer_that_follows_reasoning(serve):
    server = serve({RAW: raw_stream("Hm.</think>Four.", HANG), "/v1/models": model_list("m")})
    command = [*COMMAND, *map(str, asking(server, THINKING, "raw"))]
    pipes = dict.fromkeys(("stdin", "stderr"), subprocess.DEVNULL)
    with subprocess.Popen(command, stdout=subprocess.PIPE, **pipes) as process:
        first = process.stdout.read(5)
        still_running = process.poll() is None
        process.kill()
    assert (first, still_running) == (b"Four.", True)


def test_a_block_that_the_template_does_not_know_can_be_closed_for_the_model(serve):
    replies = in_turn(raw_stream("[THINK]", "Add them."), raw_stream("Four."))
    server = serve({RAW: replies, "/v1/models": model_list("m")})
    reply = as_json(*asking(server, PLAIN, "raw"))
    assert (reply["answer"], reply["reasoning_end"]) == ("Four.", "turn")
    second = server.bodies(RAW)[-1]["prompt"].rpartition("assistant\n")[2]
    assert second == f"[THINK]{reply['reasoning']}\n[/THINK]"
