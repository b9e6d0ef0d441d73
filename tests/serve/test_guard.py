"""Who is let in, and the limits on what they send."""

import json
import socket
import threading

import pytest

from tests.support.chatting import thinkchat
from tests.support.scripted_server import ScriptedServer, chat_stream, model_list
from tests.support.serving import serving, user
from thinkchat.serve.app import BODY_LIMIT

JSON = {"content-type": "application/json"}
BODY = json.dumps({"messages": [user()]})


@pytest.fixture(scope="module")
def upstream():
    routes = {"/v1/models": model_list("m"), "/v1/chat/completions": chat_stream("ok")}
    with ScriptedServer(routes) as server:
        yield server


@pytest.fixture(scope="module")
def served(upstream):
    with serving("--url", upstream.url, "--allow-origin", "https://Chat.example/") as served:
        yield served


@pytest.mark.parametrize(
    "headers, status",
    [
        ({"host": "localhost:1"}, 200),
        ({"host": "[::1]:1"}, 200),
        ({"host": "rebound.example"}, 403),
        ({"host": "127.0.0.1.example"}, 403),
        ({"host": "[:"}, 403),
        ({"origin": "http://localhost:3000"}, 200),
        ({"origin": "https://chat.example"}, 200),
        ({"origin": "https://other.example"}, 403),
        ({"origin": "http://localhost.example"}, 403),
        ({"origin": "null"}, 403),
        ({"content-type": "application/JSON; charset=utf-8"}, 200),
        ({"content-type": "text/plain"}, 415),
        ({"content-type": "application/x-www-form-urlencoded"}, 415),
    ],
)
def test_host_origin_and_content_type(served, headers, status):
    response = served.post(headers=headers)
    assert response.status_code == status
    allowed = headers.get("origin") if status == 200 else None
    assert response.headers.get("access-control-allow-origin") == allowed
    assert ("error" in response.json()) == (status != 200)


@pytest.mark.parametrize(
    "content, status, words",
    [
        (b"\xef\xbb\xbf" + BODY.encode(), 200, "ok"),
        (BODY.replace("France", r"\ud800"), 200, "ok"),
        ("", 400, "not valid JSON"),
        (BODY[:-1], 400, "not valid JSON"),
        (b'{"messages": "\xe9"}', 400, "not UTF-8"),
        ("[]", 400, "a JSON object"),
        (BODY[:-1] + ', "temperature": NaN}', 400, "temperature"),
        ("[" * 101 + "]" * 101 + " ", 400, "100 levels"),
        ("[" * 100_000, 400, "100 levels"),
        (" " * (BODY_LIMIT + 1), 413, "8 MB"),
        ([b" " * BODY_LIMIT, b" "], 413, "8 MB"),
    ],
    ids=range(11),
)
def test_bodies(served, content, status, words):
    response = served.http.post("/chat/completions", content=content, headers=JSON)
    assert (response.status_code, words in response.text) == (status, True), response.text


def test_other_routes_and_methods_name_the_right_ones(served):
    for response, status in [
        (served.http.post("/embeddings", json={}), 404),
        (served.http.get("/chat/completions"), 405),
    ]:
        assert response.status_code == status
        assert "/v1/chat/completions" in response.json()["error"]["message"]


def test_with_a_key_only_health_and_preflights_are_open(upstream):
    with serving("--url", upstream.url, THINKCHAT_SERVE_KEY="k3y") as served:
        assert served.post().status_code == served.http.get("/models").status_code == 401
        assert served.post(headers={"authorization": "Bearer é".encode()}).status_code == 401
        assert served.post(headers={"authorization": "bearer k3y"}).status_code == 200
        assert served.post(headers={"x-api-key": "k3y", "host": "box.example"}).status_code == 200
        assert served.http.get("/health").status_code == 200
        preflight = {"origin": "http://localhost:1", "access-control-request-method": "POST"}
        assert served.http.options("/chat/completions", headers=preflight).status_code == 200


@pytest.mark.parametrize("host", ["0.0.0.0", "::", ""])
def test_any_other_address_needs_a_key(host, monkeypatch):
    monkeypatch.delenv("THINKCHAT_SERVE_KEY", raising=False)
    assert "THINKCHAT_SERVE_KEY" in thinkchat("serve", "--host", host, status=1).stderr


def test_what_stops_the_start_is_named(upstream, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        busy = thinkchat("serve", "--port", taken.getsockname()[1], status=1)
    assert "already in use" in busy.stderr
    for options, words in [
        (("--record", tmp_path), "Cannot write"),
        (("--model", tmp_path / "none.gguf"), "none.gguf"),
    ]:
        done = thinkchat("serve", "--port", 0, *options, status=1)
        assert words in done.stderr and not done.stdout


def test_a_connection_that_never_finishes_its_headers_is_closed_and_a_slow_reply_is_not(upstream):
    setup = "import thinkchat.serve.app as app; app.HEADERS_LIMIT_S = 0.5"
    health = b"GET /health HTTP/1.1\r\nHost: localhost\r\n"
    go = threading.Event()
    routes = upstream.routes | {"/v1/chat/completions": chat_stream("o", go, "k")}
    with ScriptedServer(routes) as slow, serving("--url", slow.url, setup=setup) as served:
        chunks = served.ask(stream=True)
        for start in b"", health, health + b"\r\n":
            with socket.create_connection(("127.0.0.1", served.http.base_url.port), 60) as line:
                line.sendall(start)
                if start.endswith(b"\r\n\r\n"):  # The same for a connection's second request.
                    assert b"200 OK" in line.recv(1000)
                    line.sendall(health)
                while line.recv(1000):  # This times out unless the server closes.
                    pass
        go.set()
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "ok"
