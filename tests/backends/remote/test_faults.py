import asyncio
import gc

import httpcore
import pytest
from httpcore._backends.anyio import AnyIOStream

from tests.backends.remote.support import CHAT, RAW, STEER, happens, llama_routes, request, run
from tests.support.scripted_server import (
    DONE,
    HANG,
    RESET,
    Response,
    chat_stream,
    completion,
    delta,
    error,
    in_turn,
    json_response,
    model_list,
    sse,
)
from tests.support.servers import free_port
from thinkchat.backends.events import AnswerDelta, Finished, Notice
from thinkchat.backends.remote import connection

PAGE = b"<!DOCTYPE html>\n<html><title>Bad &amp; gateway</title><body>...</body></html>"


@pytest.fixture
def chat(scripted):
    return lambda answer, **more: scripted({"/v1/models": model_list("m"), CHAT: answer}, **more)


async def test_refused_connection(connect):
    port = free_port()
    turn = await run(connect(f"127.0.0.1:{port}"))
    assert f"Cannot connect to 127.0.0.1:{port} (connection refused)" in turn.error


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (error(401, "Invalid key"), "denied access (HTTP 401: Invalid key)"),
        (error(404, "The model `x` does not exist."), "The server has: m."),
        (error(400, "This model's maximum context length is 8 tokens"), "too small a context"),
        (json_response({"message": "longer than the model's context length"}, 400), "too small"),
        (json_response({"error": {"code": "context_length_exceeded"}}, 400), "too small"),
        (json_response({"error": "Prompt too long"}), "too small a context"),
        (json_response({"detail": [{"msg": "Too big", "loc": ["top_k"]}]}, 422), "Too big (top_k)"),
        (Response([PAGE], 502), 'HTTP 502: an HTML page ("Bad & gateway")'),
        (Response([PAGE]), "an HTML page"),
        (Response([b"\x1b[2Jno"], 500), "␛[2Jno"),
        (Response([b"x" * 100_000, HANG], 500), "xxx…"),
        (error(429, "Slow down", retry_after="3600"), "Try again in 3600 s"),
        (sse(DONE), "without a finish reason"),
    ],
)
async def test_one_clear_message(chat, answer, expected):
    server, backend = chat(in_turn(answer, chat_stream("ok")))
    message = (await run(backend)).error
    assert expected in message
    assert len(message) < 600
    assert len(server.bodies(CHAT)) == 1
    assert (await run(backend)).answer == "ok"


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        ([{"error": {"message": "Out of memory", "code": 503}}, DONE], "Out of memory"),
        ([{"object": "error", "message": "Aborted"}], "Aborted"),
        ([{"x_groq": {"error": "over capacity"}}], "over capacity"),
        ([delta(finish="insufficient_system_resource")], "cut the reply short"),
        ([DONE], "without a finish reason"),
        ([b'data: {"choi'], "without a finish reason"),
        ([b"data: {oops\n\n"], "cannot be read"),
        ([RESET], "broke before the reply ended"),
        ([HANG], "stalled"),
    ],
)
async def test_the_partial_reply_is_kept_and_nothing_is_retried(chat, ending, expected):
    server, backend = chat(sse(delta("<think>ab</th"), *ending), stall_s=0.5)
    turn = await run(backend)
    assert expected in turn.error
    assert (turn.reasoning, len(server.bodies(CHAT))) == ("ab</th", 1)


@pytest.mark.parametrize("ending", [[], [RESET], [HANG]])
async def test_a_finish_reason_is_enough(chat, ending):
    turn = await run(chat(sse(delta("ok", "stop"), *ending), stall_s=0.3)[1])
    assert (turn.answer, turn.finished.reason) == ("ok", "stop")


async def test_a_slow_prompt_is_not_a_stall(chat):
    answer = chat_stream(delta(role="assistant"), b": keep-alive\n\n", 0.8, "ok")
    answer.before = [0.8]
    assert (await run(chat(answer, stall_s=0.5)[1])).texts == ("", "ok")


async def test_bytes_cut_anywhere(chat):
    whole = b"".join(chat_stream("<think>é", "😀</think>", "日本").parts)
    assert (await run(chat(Response([bytes([byte]) for byte in whole]))[1])).texts == (
        "é😀",
        "日本",
    )


@pytest.mark.parametrize("after", ["0", "0.01", "Wed, 21 Oct 2015 07:28:00 GMT"])
async def test_busy_is_retried(chat, after):
    busy = [error(status, "Busy", retry_after=after) for status in (429, 503)]
    turn = await run(chat(in_turn(*busy, chat_stream("ok")))[1])
    assert (turn.answer, len(turn.all(Notice))) == ("ok", 2)


async def test_retries_are_bounded(chat):
    server, backend = chat(error(503, "Busy", retry_after="0"))
    assert "is busy" in (await run(backend)).error
    assert len(server.bodies(CHAT)) == 4


async def test_a_server_that_is_loading_is_still_recognised(scripted):
    routes = llama_routes()
    routes["/v1/models"] = in_turn(error(503, "Loading", retry_after="0"), routes["/v1/models"])
    assert (await scripted(routes)[1].open()).route == "raw"


@pytest.mark.parametrize(
    "routes",
    [
        {"/v1/models": Response(before=[HANG])},
        {"/tokenize": Response(before=[HANG])},
        {RAW: Response(before=[HANG])},
        {RAW: sse(completion("a"), HANG)},
    ],
    ids=["probe", "tokenizer", "headers", "stream"],
)
async def test_stop_closes_the_connection(scripted, routes):
    server, backend = scripted(llama_routes() | routes)
    stop = asyncio.Event()
    running = asyncio.create_task(run(backend, request(STEER), stop=stop))
    await happens(server.hanging)
    stop.set()
    assert (await running).finished.reason == "cancelled"
    await happens(server.left)


async def test_stop_ends_the_wait_for_a_retry(chat):
    server, backend = chat(error(429, "Busy", retry_after="50"))
    stop = asyncio.Event()
    async for event in backend.generate(request(), stop):
        if isinstance(event, Notice):
            asyncio.get_running_loop().call_soon(stop.set)
    assert (event, len(server.bodies(CHAT))) == (Finished("cancelled"), 1)


async def test_nothing_follows_a_stop_however_much_has_arrived(chat):
    counted = request().replace(reasoning_limit=9999)  # Then every chunk gets a count.
    turn = await run(chat(chat_stream(*"abcdef" * 200))[1], counted, stop_after=3)
    assert (turn.answer, turn.finished.reason) == ("abc", "cancelled")


async def test_cancelling_the_task_closes_the_connection(chat):
    server, backend = chat(sse(delta("a"), HANG))
    running = asyncio.create_task(run(backend))
    await happens(server.hanging)
    running.cancel()
    await happens(server.left)


async def test_a_request_that_is_still_closing_at_done_is_not_kept_in_memory(chat, monkeypatch):
    def alive():
        gc.collect()
        return sum(type(each) is httpcore.Request for each in gc.get_objects())

    async def close_late(stream):
        closing.set()
        for _ in range(50):
            await asyncio.sleep(0)
        await close(stream)

    close, closing = AnyIOStream.aclose, asyncio.Event()
    monkeypatch.setattr(AnyIOStream, "aclose", close_late)
    monkeypatch.setattr(connection, "_CLOSE_PATIENCE_S", 60)
    _, backend = chat(chat_stream("a"))
    await backend.open()
    before = alive()
    for _ in range(5):
        closing.clear()
        async for event in backend.generate(request(), asyncio.Event()):
            if isinstance(event, AnswerDelta):
                await closing.wait()
    assert alive() <= before + 1
