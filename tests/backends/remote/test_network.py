"""HTTPS and proxies, for real, on loopback. The server's name leads nowhere else."""

import base64
import hashlib
import os
import socket
import ssl
from contextlib import ExitStack
from datetime import datetime

import pytest
import trustme
from cryptography import x509

from tests.backends.remote.support import CHAT, run
from tests.support.proxies import LocalProxy
from tests.support.scripted_server import chat_stream, error, model_list
from tests.support.servers import free_port
from thinkchat.support.network import proxy_for

HOST = "llm.example.test"
ROUTES = {"/v1/models": model_list("m"), CHAT: chat_stream("o", "k")}
AUTHORITY = trustme.CA()


def tls(*names, **options):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    AUTHORITY.issue_cert(*names or (HOST, "127.0.0.1"), **options).configure_cert(context)
    return context


@pytest.fixture(autouse=True)
def setenv(monkeypatch):
    """Sets variables, in an environment that has none for proxies or certificates."""
    for name in os.environ:
        if name.upper().endswith(("_PROXY", "_CA_BUNDLE", "SSL_CERT_FILE", "SSL_CERT_DIR")):
            monkeypatch.delenv(name)
    look_up = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda _, *a, **k: look_up("127.0.0.1", *a, **k))
    return lambda **values: [monkeypatch.setenv(*each) for each in values.items()]


@pytest.fixture
def pem(tmp_path):
    AUTHORITY.cert_pem.write_to_path(tmp_path / "authority.pem")
    return str(tmp_path / "authority.pem")


@pytest.fixture
def proxied(serve):
    """A server's URL under a name that is not loopback, and a proxy that leads to it."""
    with ExitStack() as stack:

        def proxied(scheme="http", routes=ROUTES, **options):
            server = serve(routes, tls() if scheme == "https" else None)
            proxy = stack.enter_context(LocalProxy(server.port, **options))
            return f"{scheme}://{HOST}:{server.port}", proxy

        yield proxied


@pytest.mark.parametrize("name", ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"])
async def test_https_on_loopback_trusts_the_named_authority(serve, connect, setenv, pem, name):
    url = serve(ROUTES, tls()).url
    assert "name its PEM file in SSL_CERT_FILE" in (await run(connect(url))).error
    setenv(**{name: pem})
    assert (await run(connect(url))).texts == ("", "ok")


async def test_a_folder_of_authorities(serve, connect, setenv, tmp_path):
    AUTHORITY.cert_pem.write_to_path(tmp_path / f"{subject_hash(AUTHORITY)}.0")
    url = serve(ROUTES, tls()).url
    setenv(SSL_CERT_DIR=f"{tmp_path / 'missing'}")
    assert "not among those in SSL_CERT_DIR" in (await run(connect(url))).error
    setenv(SSL_CERT_DIR=f"{tmp_path / 'missing'}:{tmp_path}")
    assert (await run(connect(url))).texts == ("", "ok")


def subject_hash(authority):
    """The name that OpenSSL looks for in a folder."""
    subject = x509.load_pem_x509_certificate(authority.cert_pem.bytes()).subject
    parts = [x509.Name([x509.NameAttribute(it.oid, it.value.lower())]) for it in subject]
    digest = hashlib.sha1(b"".join(part.public_bytes()[2:] for part in parts)).digest()
    return digest[3::-1].hex()


@pytest.mark.parametrize(
    ("names", "options", "expected"),
    [
        (["other.example.test"], {}, "mismatch"),
        ([], {"not_after": datetime(2020, 1, 1)}, "certificate has expired"),
    ],
)
async def test_a_bad_certificate_gets_no_key(serve, connect, setenv, pem, names, options, expected):
    server = serve(ROUTES, tls(*names, **options))
    setenv(SSL_CERT_FILE=pem, THINKCHAT_API_KEY="sk-123456")
    assert expected in (await run(connect(server.url))).error
    assert server.received == []


@pytest.mark.parametrize(("content", "why"), [(None, "No such file"), ("text", "no PEM")])
async def test_an_unusable_certificate_file(serve, connect, setenv, tmp_path, content, why):
    path = tmp_path / "bundle.pem"
    if content:
        path.write_text(content)
    setenv(SSL_CERT_FILE=str(path))
    message = (await run(connect(serve(ROUTES, tls()).url))).error
    assert f"SSL_CERT_FILE names {path}" in message
    assert why in message
    assert (await run(connect(serve(ROUTES).url))).answer == "ok"


async def test_https_to_a_plain_server(serve, connect):
    url = serve(ROUTES).url.replace("http", "https")
    assert "start the URL with http://" in (await run(connect(url))).error


@pytest.mark.parametrize(
    ("scheme", "name", "prefix"),
    [
        ("http", "http_proxy", "http://"),
        ("http", "HTTP_PROXY", ""),
        ("http", "ALL_PROXY", "socks5://"),
        ("http", "HTTP_PROXY", "https://"),
        ("https", "HTTPS_PROXY", "http://"),
        ("https", "https_proxy", "https://"),
        ("https", "ALL_PROXY", "socks5h://"),
        ("https", "all_proxy", "socks://"),
    ],
)
async def test_a_reply_through_a_proxy(proxied, connect, setenv, pem, scheme, name, prefix):
    url, proxy = proxied(scheme, login="me:p@ss/word", tls=tls() if "https" in prefix else None)
    setenv(**{name: f"{prefix}me:p%40ss%2Fword@{proxy.address}"})
    setenv(SSL_CERT_FILE=pem, NO_PROXY="fd00::/8, [::1],,other.test", THINKCHAT_API_KEY="sk-123456")
    assert (await run(connect(url))).texts == ("", "ok")
    assert set(proxy.asked) == {url.partition("://")[2]}
    if scheme == "https":
        assert b"sk-123456" not in proxy.seen


@pytest.mark.parametrize("exempt", ["example.test", "fd00::/8,[::1],.EXAMPLE.test", "*"])
async def test_no_proxy_connects_directly(proxied, connect, setenv, exempt):
    url, proxy = proxied()
    setenv(HTTP_PROXY=proxy.address, NO_PROXY=exempt)
    assert ((await run(connect(url))).answer, proxy.asked) == ("ok", [])


@pytest.mark.parametrize(
    ("entry", "host", "direct"),
    [
        ("fd00::/8", "[fd12::1]", True),
        ("fd00::/8", "[fe80::1]", False),
        ("[fd00::1]", "[fd00:0::1]:8000", True),
        ("[fd00::1]:81", "[fd00::1]:81", True),
        ("10.0.0.0/8", "10.1.2.3", True),
        ("10.0.0.0/8", "box.test", False),
        ("0.0.1", "10.0.0.1.test", False),
        ("box.test:81", "box.test", False),
        ("box.test:80", "box.test", True),
        ("*.box.test", "a.box.test", True),
        ("box.test", "sandbox.test", False),
        ("http://box.test", "box.test", True),
        ("<local> [ :", "box.test", False),
    ],
)
def test_entries_of_no_proxy(setenv, entry, host, direct):
    setenv(ALL_PROXY="proxy.test:3128", no_proxy=entry)
    assert (proxy_for(f"http://{host}/v1") is None) == direct


def test_the_schemes_own_variable_comes_first(setenv):
    setenv(ALL_PROXY="a.test:1", HTTPS_PROXY="b.test:1", https_proxy="c.test:1")
    found = [proxy_for(f"{scheme}://{HOST}") for scheme in ("http", "https")]
    assert [(each.setting, each.url) for each in found] == [
        ("ALL_PROXY", "http://a.test:1"),
        ("https_proxy", "http://c.test:1"),
    ]


@pytest.mark.parametrize("scheme", ["http", "https"])
@pytest.mark.parametrize(
    "value",
    [
        "http://me:wrong-pw-1@{proxy}",
        "socks5://me:wrong-pw-1@{proxy}",
        "http://me:wrong-pw-1@127.0.0.1:{closed}",
        "socks4://me:wrong-pw-1@{proxy}",
        "http://me:12/wrong-pw-1@{proxy}",
        "http://me:wrong-pw-1@127.0.0.1:port",
    ],
)
async def test_a_failure_names_the_variable_and_not_the_password(
    proxied, connect, setenv, scheme, value
):
    url, proxy = proxied(scheme, login="me:right")
    setenv(ALL_PROXY=value.format(proxy=proxy.address, closed=free_port()))
    message = (await run(connect(url))).error
    assert "ALL_PROXY" in message
    assert "wrong" not in message
    assert base64.b64encode(b"me:wrong-pw-1").decode()[4:12] not in message


async def test_a_socks_proxy_that_is_none(proxied, connect, setenv):
    url, proxy = proxied(socks=False)
    setenv(ALL_PROXY=f"socks5://{proxy.address}")
    assert "Check ALL_PROXY" in (await run(connect(url))).error


async def test_an_answer_that_may_be_the_proxys_says_so(proxied, connect, setenv):
    url, proxy = proxied(routes={"/v1/models": error(502, "No route to host")})
    setenv(HTTP_PROXY=proxy.address)
    assert f"proxy at {proxy.address}, set in HTTP_PROXY" in (await run(connect(url))).error
