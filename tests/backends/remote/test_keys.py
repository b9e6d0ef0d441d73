"""A key that a server says back is shown and stored nowhere."""

import base64
import html
import json
from urllib.parse import quote, quote_plus

import pytest

from tests.backends.remote.support import CHAT, RAW, llama_routes, run
from tests.support.chatting import thinkchat
from tests.support.scripted_server import Response, chat_stream, delta, error, model_list, sse
from tests.support.serving import serving, user
from thinkchat.backends.remote.endpoint import hide

KEY = "sk-Zq7/Wx9+Kp2&Lm4/Vb8="
PARTS = "Zq7", "Wx9", "Kp2", "Lm4", "Vb8"
SPELLINGS = {
    "as it is": KEY,
    "JSON": KEY.replace("/", "\\/"),
    "JSON twice": KEY.replace("/", "\\\\\\/"),
    "JSON codes": KEY.replace("/", "\\u002f").replace("&", "\\u0026").replace("+", "\\u002B"),
    "URL": quote(KEY, safe=""),
    "URL in lower case": quote(KEY, safe="").replace("%2F", "%2f"),
    "URL twice": quote_plus(quote(KEY, safe="")),
    "read as a URL": KEY.replace("+", " "),
    "HTML": html.escape(KEY).replace("/", "&#x2F;").replace("+", "&#43;"),
    "cut short": KEY[:14],
    "wrapped": KEY[:11] + "\n" + KEY[11:],
}


def leaks(text):
    return [part for part in PARTS if part in text]


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv("TEST_KEY", KEY)


@pytest.mark.parametrize("spelled", SPELLINGS.values(), ids=SPELLINGS)
def test_spellings(spelled):
    assert leaks(spelled)
    shown = hide(f"Wrong key: {spelled} (401)", [KEY])
    assert not leaks(shown)
    assert shown.startswith("Wrong key: ") and shown.endswith(" (401)")


@pytest.mark.parametrize("secret", ["a1%41b2%42", "a1&lt;b2", "a1\\/b2", "hunter"])
def test_a_secret_that_looks_escaped_itself(secret):
    for spelled in (secret, quote(secret), html.escape(secret), json.dumps(secret)[1:-1]):
        assert hide(f"Not {spelled}!", [secret]) == "Not [hidden]!"


@pytest.mark.parametrize("secret", [KEY, "sk-no-key-required", "x", ""])
def test_other_words_stay_as_they_are(secret):
    said = r"A field is required... 100%25 of C:\/x &amp; **more**"
    assert hide(said, [secret]) == said


ESCAPED = SPELLINGS["JSON"]


@pytest.mark.parametrize(
    "answer",
    [
        error(401, f"Bad key {KEY}"),
        error(400, "x" * 390 + KEY),
        error(400, json.dumps({"upstream": ESCAPED})),
        Response([f'{{"headers": "{ESCAPED}"}}'.encode()], 500),
        Response([f'{{"error": "{ESCAPED}'.encode()], 500),
        Response([f"<title>{SPELLINGS['HTML']}</title>".encode()], 502),
        Response(status=302, headers={"location": f"/login/{SPELLINGS['URL']}"}),
        sse(delta("a"), {"error": {"message": f"Bearer {KEY}"}}),
        sse(delta("a"), f"event: error\ndata: {ESCAPED}\n\n".encode()),
        sse(f'data: {{"key": "{ESCAPED}\n\n'.encode()),
    ],
)
@pytest.mark.parametrize(
    "profile",
    [
        {"api_key_env": "TEST_KEY"},
        {"headers": {"X-Api-Key": KEY}},
        {"headers": {"Authorization": "Basic " + base64.b64encode(f"me:{KEY}".encode()).decode()}},
        {"extra_body": {"upstream": {"api_key": KEY}}},
    ],
    ids=["variable", "header", "basic", "body"],
)
async def test_errors(scripted, answer, profile):
    message = (await run(scripted({CHAT: answer}, model="m", kind="generic", **profile)[1])).error
    assert not leaks(message)
    assert "[hidden]" in message or message.count("x") > 300


async def test_a_list_of_models(scripted):
    backend = scripted({"/v1/models": model_list("a", ESCAPED)}, api_key_env="TEST_KEY")[1]
    assert "The server has: a, [hidden]." in (await run(backend)).error


def echoing_server(serve):
    """Refuses the raw route, which makes a notice, and then fails in mid-stream."""
    refusal = Response([f'{{"seen": "{ESCAPED}"}}'.encode()], 400)

    def chat(got):
        fails = got.body["messages"][-1]["content"] == "Fail"
        return sse(delta("a"), {"error": SPELLINGS["URL"]}) if fails else chat_stream("a")

    return serve(llama_routes() | {RAW: refusal, CHAT: chat})


def test_ask_the_store_and_exports(serve, home, monkeypatch):
    monkeypatch.setenv("THINKCHAT_API_KEY", KEY)
    url = echoing_server(serve).url
    first = thinkchat("ask", "Hi", "--url", url)
    second = thinkchat("ask", "Fail", "--continue", "--json", status=1)
    export = thinkchat("export", "--format", "json").stdout
    stored = "".join(it.read_text("latin-1") for it in home.rglob("*") if it.is_file())
    for text in (first.stderr, second.stdout + second.stderr, export, stored):
        assert "[hidden]" in text
        assert not leaks(text)


def test_serve(serve):
    with serving("--url", echoing_server(serve).url, THINKCHAT_API_KEY=KEY) as served:
        served.post(user("Hi"))
        answers = [served.post(user("Fail"), stream=each).text for each in (False, True)]
        for text in (*answers, served.log):
            assert "[hidden]" in text
            assert not leaks(text)
