"""URLs, profiles and keys."""

import pytest

from tests.backends.remote.support import CHAT, request, run
from tests.support.scripted_server import Response, chat_stream, model_list
from thinkchat.backends.remote.endpoint import parse_url
from thinkchat.support.errors import ThinkchatError

KEY, TEAM = "sk-very/secret", "team-secret"
ROUTES = {"/v1/models": model_list("m"), CHAT: chat_stream("ok")}
SECRETS = {"api_key_env": "TEST_KEY", "headers": {"X-Team": TEAM}}


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv("TEST_KEY", KEY + "\n")


@pytest.mark.parametrize("ending", ["", "/", "/v1", "/v1/", "/v1/chat/completions"])
async def test_url_forms(serve, connect, ending):
    assert (await run(connect(serve(ROUTES).url + ending))).answer == "ok"


@pytest.mark.parametrize(
    ("given", "api"), [("/llm", "/llm/v1"), ("/v1beta/openai/", "/v1beta/openai"), ("/gw", "/gw")]
)
async def test_urls_with_a_path(serve, connect, given, api):
    server = serve({path.replace("/v1", api): answer for path, answer in ROUTES.items()})
    assert (await run(connect(f"{server.url}{given}?api-version=2"))).answer == "ok"
    assert server.received[-1].query == {"api-version": "2"}


def test_a_missing_scheme_is_plain_only_for_a_port_or_loopback():
    schemes = [parse_url(text).scheme for text in ("localhost", "box.test:80", "box.test/v1")]
    assert schemes == ["http", "http", "https"]


@pytest.mark.parametrize("url", ["http://me:pass9@localhost", "localhost/v1?api_key=pass9"])
async def test_credentials_in_a_url_are_refused_unquoted(connect, url):
    with pytest.raises(ThinkchatError, match="holds credentials") as caught:
        connect(url)
    assert "pass9" not in str(caught.value)


@pytest.mark.parametrize("url", ["ftp://localhost", "http://", "http://[", "localhost:99999"])
def test_bad_urls(url):
    with pytest.raises(ThinkchatError, match="not valid"):
        parse_url(url)


async def test_a_profile_gives_key_headers_and_fields_and_the_source_overrides(serve, connect):
    server = serve(ROUTES)
    extra = {"top_p": 0.5, "temperature": 1, "stream": False}
    profile = {"url": server.url, "model": "a", "extra_body": extra, **SECRETS}
    await run(connect(server.url + "/v1", profile, model="b"), request(temperature=0))
    sent = server.received[-1]
    assert (sent.headers["authorization"], sent.headers["x-team"]) == (f"Bearer {KEY}", TEAM)
    assert [sent.body[name] for name in ("model", *extra)] == ["b", 0.5, 0, True]


async def test_secrets_do_not_follow_url_to_another_port(serve, connect):
    own, other = serve(ROUTES), serve(ROUTES)
    backend = connect(other.url, {"url": own.url, **SECRETS})
    assert (await run(backend)).answer == "ok"
    assert "secret" not in str(other.received)
    assert "only to its own server" in (await backend.open()).notices[0]


async def test_a_key_in_the_body_does_not_follow_either(serve, connect):
    own, other = serve(ROUTES), serve(ROUTES)
    extra = {"api_key": KEY, "gateway": {"auth": TEAM, "region": "eu"}, "max_tokens": 5}
    backends = [connect(each.url, {"url": own.url, "extra_body": extra}) for each in (own, other)]
    assert [(await run(each)).answer for each in backends] == ["ok", "ok"]
    assert extra.items() <= own.bodies(CHAT)[0].items()
    assert "secret" not in str(other.received)
    assert {"gateway": {"region": "eu"}, "max_tokens": 5}.items() <= other.bodies(CHAT)[0].items()
    assert "only to its own server" in (await backends[1].open()).notices[0]


async def test_a_bare_url_sends_only_our_own_variable(serve, connect, monkeypatch):
    server = serve(ROUTES)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    await run(connect(server.url))
    assert all("authorization" not in each.headers for each in server.received)
    monkeypatch.setenv("THINKCHAT_API_KEY", "mine")
    await run(connect(server.url))
    assert server.received[-1].headers["authorization"] == "Bearer mine"


async def test_redirects_are_not_followed_and_loopback_has_no_proxy(serve, scripted, monkeypatch):
    other = serve(ROUTES)
    for name in ("http_proxy", "HTTP_PROXY", "ALL_PROXY"):
        monkeypatch.setenv(name, other.url)
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    moved = Response(status=307, headers={"location": other.url + CHAT})
    _, backend = scripted(ROUTES | {CHAT: moved}, **SECRETS)
    assert f"a redirect to {other.url}" in (await run(backend)).error
    assert other.received == []


@pytest.mark.parametrize(
    ("profile", "expected"),
    [
        ({"api_key_env": "UNSET_KEY"}, "from UNSET_KEY, which is not set"),
        ({"api_key_env": KEY}, "the variable that api_key_env names"),
        ({"api_key_env": "AB12CD34EF56AB12CD34"}, "the variable that api_key_env names"),
        ({"headers": {"a": f"{KEY}\n"}}, "cannot carry"),
        ({"kind": "other"}, "no server kind other"),
        ({"route": "other"}, "no route other"),
    ],
)
async def test_bad_profiles(scripted, profile, expected):
    server, backend = scripted(ROUTES, **profile)
    message = (await run(backend)).error
    assert expected in message
    assert KEY not in message
    assert server.received == []
