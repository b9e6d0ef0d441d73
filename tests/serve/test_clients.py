"""Who counts as another client, and how a server behind thinkchat is kept from mixing them."""

import os
import socket
import subprocess
import sys

import pytest

from tests.backends.remote.support import RAW
from tests.support.scripted_server import raw_stream
from tests.support.serving import WEATHER, assistant, prompts, system, user
from thinkchat.serve.clients import Peer
from thinkchat.support.text import common_prefix

STRANGERS = {
    "salt": {"cache_salt": "tenant-7"},
    "proxied": {"headers": {"x-forwarded-for": "192.0.2.7"}},
}


@pytest.fixture
def upstream(upstream):
    upstream.routes[RAW] = raw_stream("Hm.", "\n</think>\n\n", "Yes")
    return upstream


def accepted(listener):
    line, address = listener.accept()
    return line, Peer(address[:2], line.getsockname()[:2])


@pytest.mark.parametrize(
    "family, host", [("AF_INET", "127.0.0.1"), ("AF_INET6", "::ffff:127.0.0.1")]
)
def test_a_program_of_the_servers_own_account_is_no_stranger(family, host):
    try:
        client = socket.socket(getattr(socket, family))
    except OSError:
        pytest.skip("This machine has no IPv6.")
    with socket.create_server(("127.0.0.1", 0)) as listener, client:
        client.connect((host, listener.getsockname()[1]))
        line, peer = accepted(listener)
        with line:
            assert peer.name == ""
            assert peer._searched_account() == os.getuid()


@pytest.mark.skipif(os.getuid() != 0 or sys.platform != "linux", reason="It takes root on Linux.")
def test_another_account_on_this_machine_is_a_stranger():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        command = ["bash", "-c", f"read < /dev/tcp/127.0.0.1/{port}"]
        with subprocess.Popen(command, user=54321, cwd="/"):
            line, peer = accepted(listener)
            with line:
                assert peer.name == "account 54321"


def test_another_machine_is_known_by_its_address():
    assert Peer(("192.0.2.7", 40000), ("192.0.2.1", 8765)).name == "192.0.2.7"


@pytest.mark.parametrize("stranger", STRANGERS.values(), ids=STRANGERS)
@pytest.mark.parametrize(
    "lead, fields", [([], {}), ([system("SECRET")], {}), ([], {"tools": [WEATHER]})]
)
def test_a_strangers_prompt_parts_from_the_owners_before_any_of_its_text(
    served, upstream, stranger, lead, fields
):
    for who in {}, stranger, {"cache_salt": "another"}:
        assert served.post(*lead, user("SECRET"), **fields, **who).status_code == 200
    own, first, second = prompts(upstream)[-3:]
    assert "[session" not in own
    for one, other in (own, first), (first, second):
        common = one[: common_prefix(one, other)]
        assert "SECRET" not in common and "forecast" not in common


def test_a_strangers_next_turn_starts_as_its_last_did(served, upstream):
    reply = served.post(user("One"), cache_salt="a").json()["choices"][0]["message"]
    served.post(user("One"), assistant(reply["content"]), user("Two"), cache_salt="a")
    first, second = prompts(upstream)[-2:]
    assert second.startswith(first) and second.count("[session") == 1


def test_the_owners_prompt_is_unchanged_whatever_it_calls_itself(served, upstream):
    served.post()
    served.post(user="me", headers={"x-api-key": "k", "origin": "http://localhost:3000"})
    plain, named = prompts(upstream)[-2:]
    assert plain == named
