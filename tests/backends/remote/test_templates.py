"""Templates that fail here, and the markers and arguments that the user names."""

from dataclasses import replace

import pytest

from tests.backends.remote.support import (
    ANSWER,
    CHAT,
    RAW,
    SKIP,
    STEER,
    TEMPLATE,
    continued,
    llama_routes,
    request,
    run,
)
from tests.backends.remote.test_raw_route import HISTORY, python_server
from tests.support.scripted_server import chat_stream, raw_stream
from tests.support.templates import PLAIN, THINKING
from thinkchat.core.messages import Message
from thinkchat.prompt.derive import derive_dialect

CHATS = {CHAT: chat_stream("c")}
LONG = (*HISTORY, *HISTORY, *HISTORY, *HISTORY, Message.user("Boom"), HISTORY[1])
FAILS_LATER = "{% if messages[-3] and 'Boom' in messages[-3].content %}{{ 1 | nothing }}{% endif %}"
ENDLESS_LATER = FAILS_LATER.replace("{{ 1 | nothing }}", "{{ 'x' * 10**10 }}")
SHOWS_EFFORT = "{{ effort ~ '/' ~ tone }}" + THINKING.read_text()


async def test_a_template_that_fails_at_once(scripted):
    _, backend = scripted(llama_routes("{% broken %}") | CHATS)
    found, turn = await backend.open(), await run(backend)
    assert (found.route, found.builder, turn.answer) == ("chat", None, "c")
    assert "syntax error" in found.notices[0]
    assert found.notices[0].endswith("Using the chat route.")


@pytest.mark.parametrize("failure", [FAILS_LATER, ENDLESS_LATER], ids=["error", "limit"])
async def test_a_template_that_fails_on_a_later_turn(scripted, failure):
    routes = llama_routes(failure + THINKING.read_text()) | CHATS
    server, backend = scripted(routes)
    later = request(SKIP, history=LONG)
    assert await backend.measure(later) is None
    await backend.warm(later, lambda _: None)
    turn = await run(backend, later)
    assert (turn.prompted.route, turn.answer, turn.finished.applied) == ("chat", "c", True)
    assert "The server's chat template" in turn.notices
    assert "The chat route was used instead" in turn.notices
    assert server.bodies(CHAT)[0]["messages"][-1]["reasoning_content"] == SKIP.reasoning
    assert (await run(backend)).prompted.route == "raw"
    assert "chat template" in (await run(scripted(routes, route="raw")[1], later)).error


async def test_a_later_failure_never_drops_the_prefill(scripted, tmp_path):
    (path := tmp_path / "late.jinja").write_text(FAILS_LATER + THINKING.read_text())
    server, backend = scripted(CHATS, model="m", template=str(path))
    message = (await run(backend, request(SKIP, history=LONG))).error
    assert ("late.jinja" in message, "cannot take this prefill" in message) == (True, True)
    assert server.bodies(CHAT) == []
    assert (await run(backend, request(history=LONG))).answer == "c"


async def test_the_sources_arguments_go_over_the_profiles_on_both_routes(serve, connect):
    server = serve(llama_routes(SHOWS_EFFORT) | CHATS)
    profile = {"url": server.url, "template_args": '{"effort": "low", "tone": "dry"}'}
    for route in ("raw", "chat"):
        await run(connect(None, profile, route=route, template_args='{"effort": "high"}'))
    assert server.bodies(RAW)[0]["prompt"].startswith("high/dry<|im_start|>")
    sent = server.bodies(CHAT)[0]["chat_template_kwargs"]
    assert {"effort": "high", "tone": "dry", "enable_thinking": True}.items() <= sent.items()


async def test_a_servers_own_renderer_gets_the_arguments(scripted):
    server, backend = scripted(python_server("vllm"), template_args='{"effort": "high"}')
    assert (await run(backend, request(STEER))).answer == "c"
    renderings = [each for each in server.bodies("/tokenize") if "messages" in each]
    assert {each["chat_template_kwargs"]["effort"] for each in renderings} == {"high"}


@pytest.mark.parametrize("kind", ["generic", "openai", "llama-cpp-python"])
async def test_arguments_that_a_server_cannot_take_are_named(scripted, kind):
    server, backend = scripted(CHATS, model="m", kind=kind, template_args='{"effort": "high"}')
    named = "takes no template arguments: effort" in (await run(backend)).notices
    sent = server.bodies(CHAT)[0].get("chat_template_kwargs")
    assert (named, sent) == ((False, {"effort": "high"}) if kind == "generic" else (True, None))


async def test_named_markers_are_read_on_the_chat_route(serve, connect):
    server = serve({CHAT: chat_stream("<<", "hm>>a", "b<</hm", ">>c")})
    profile = {"url": server.url, "model": "m", "markers": ("<a>", "</a>")}
    assert (await run(connect(None, profile, markers=("<<hm>>", "<</hm>>")))).texts == ("ab", "c")


async def test_named_markers_let_a_plain_template_steer(scripted):
    routes = llama_routes(PLAIN.read_text()) | {RAW: raw_stream(" ab<</hm>>", "c")}
    message = (await run(scripted(routes)[1], request(STEER))).error
    assert ("--markers" in message, "route" in message) == (True, False)
    server, backend = scripted(routes, markers=("<<hm>>", "<</hm>>"))
    assert (await run(backend, request(STEER))).texts == (" ab", "c")
    assert server.bodies(RAW)[0]["prompt"].endswith("<<hm>>Step 1:")


async def test_a_preview_is_judged_with_markers_of_several_words(scripted):
    def worded(text):
        return text.replace("<think>", "### Notes").replace("</think>", "### Reply")

    shown = {"/apply-template": lambda got: {"prompt": worded(continued(got.body))}}
    routes = llama_routes(PLAIN.read_text()) | shown | {CHAT: chat_stream(" a\n### Reply\n\nc")}
    _, backend = scripted(routes, route="chat", markers=("### Notes\n", "\n### Reply\n\n"))
    assert (await run(backend, request(STEER))).texts == (" a", "c")


async def test_a_template_in_the_home_of_an_unknown_user(serve, connect):
    server, path = serve(CHATS), "~no-such-user/a.jinja"
    profile = {"url": server.url, "model": "m"}
    for backend in (
        connect(None, profile, template=path),
        connect(None, profile | {"template": path}),
    ):
        assert "Cannot read" in (await run(backend)).error


async def test_a_dialect_that_failed_its_proof_is_not_chosen(scripted, monkeypatch):
    def unproven(template):
        return replace(derive_dialect(template), unproven="It does not parse back.")

    monkeypatch.setattr("thinkchat.prompt.builder.derive_dialect", unproven)
    routes = CHATS | {RAW: raw_stream("c")}
    server, backend = scripted(routes, model="m", template=TEMPLATE)
    found = await backend.open()
    assert (found.route, found.notices) == (
        "chat",
        ("It does not parse back. Using the chat route.",),
    )
    assert "does not parse back" in (await run(backend, request(ANSWER))).error
    assert server.bodies(RAW) == []
    blind = await scripted(routes, model="m", template=TEMPLATE, kind="sglang")[1].open()
    assert "cannot show where the prefill would land" in blind.no_prefill
    assert (
        await scripted(routes, model="m", template=TEMPLATE, route="raw")[1].open()
    ).route == "raw"
