"""Ollama, llama-cpp-python's server and llama-server's router mode, each for real."""

import httpx
import pytest

from tests.backends.remote.support import (
    ANSWER,
    HEAD,
    SKIP,
    STEER,
    TEMPLATE,
    check_sampling,
    request,
    run,
)
from tests.support.servers import llama_cpp_python_server, llama_server, ollama_server
from thinkchat.core.prefill import Prefill
from thinkchat.prompt.dialect import THINK_TAGS

GO_TEMPLATE = """
{{- range $index, $turn := .Messages }}
{{- $newest := eq (len (slice $.Messages $index)) 1 }}<|im_start|>{{ .Role }}
{{ if and $newest .Thinking }}<think>
{{ .Thinking }}
</think>

{{ end }}{{ .Content }}<|im_end|>
{{ if and $newest (eq .Role "user") }}<|im_start|>assistant
{{ end }}{{ end }}"""


async def check_prefills(backend):
    for prefill in (STEER, SKIP, ANSWER):
        turn = await run(backend, request(prefill, max_tokens=3, temperature=0))
        assert [bool(text) for text in turn.texts] == [not prefill.closed, prefill.closed]
        assert turn.prompted.prompt.text == HEAD + THINK_TAGS.spell(prefill)
        assert (turn.prompted.route, turn.finished.applied) == ("raw", True)
        assert turn.usage.prompt > 14
    return turn


async def overflow(backend):
    return (await run(backend, request(text="word " * 600, max_tokens=1))).error


async def test_a_model_for_which_ollama_has_no_template(smollm2, connect):
    with ollama_server(smollm2, bare="{{ .Prompt }}") as url:
        assert "no chat template" in (await run(connect(url), request(max_tokens=1))).error
        for choice in {"template": TEMPLATE}, {"route": "chat"}:
            assert (await run(connect(url, **choice), request(max_tokens=1))).finished


class TestOllama:
    @pytest.fixture(scope="class")
    @classmethod
    def url(cls, smollm2):
        with ollama_server(smollm2, smol=GO_TEMPLATE) as url:
            yield url

    async def test_opening_loads_no_model(self, url, connect):
        found = await connect(url).open()
        assert (found.place.split()[0], found.model) == ("Ollama", "smol:latest")
        assert found.context == 512
        assert httpx.get(url + "/api/ps", trust_env=False).json()["models"] == []

    @pytest.mark.parametrize("template", [TEMPLATE, None], ids=["given", "its own"])
    async def test_prefills(self, url, connect, template):
        turn = await check_prefills(connect(url, template=template))
        assert (turn.usage.generated, turn.usage.cached) == (3, None)

    async def test_plain_chat(self, url, connect):
        backend = connect(url, route="chat")
        assert (await run(backend, request(max_tokens=3, temperature=0))).answer
        assert "cannot take this prefill" in (await run(backend, request(SKIP))).error

    @pytest.mark.parametrize("route", ["raw", "chat"])
    async def test_sampling_takes_effect(self, url, connect, route):
        await check_sampling(connect(url, route=route))

    @pytest.mark.parametrize("route", ["raw", "chat"])
    async def test_a_long_prompt_is_not_cut_in_silence(self, url, connect, route):
        assert "too small a context" in await overflow(connect(url, route=route))

    async def test_unknown_model(self, url, connect):
        assert "The server has: smol:latest" in (await run(connect(url, model="other"))).error


class TestLlamaCppPython:
    @pytest.fixture(scope="class")
    @classmethod
    def url(cls, smollm2):
        with llama_cpp_python_server(smollm2) as url:
            yield url

    async def test_prefills(self, url, connect):
        turn = await check_prefills(connect(url, template=TEMPLATE))
        assert (turn.usage.estimated, turn.usage.cached) == (("generated",), None)

    async def test_goes_past_the_default_limit(self, url, connect):
        asked = request(
            Prefill(answer="The months are: January,"), "List the months.", temperature=0
        )
        turn = await run(connect(url, template=TEMPLATE), asked, stop_after=17)
        assert (turn.finished.reason, turn.usage.generated) == ("cancelled", 17)

    async def test_without_a_template_it_only_chats(self, url, connect):
        backend = connect(url)
        assert (await run(backend, request(max_tokens=3, temperature=0))).answer
        assert "--template" in (await run(backend, request(SKIP))).error

    async def test_overflow(self, url, connect):
        assert "longer than its context" in await overflow(connect(url, template=TEMPLATE))


async def test_a_router_loads_its_model_only_for_a_request(smollm2, connect):
    with llama_server(9222, None, TEMPLATE, "--models-dir", smollm2.parent) as url:
        backend = connect(url, model=smollm2.stem)
        assert (await backend.open()).context is None
        cards = httpx.get(url + "/models", trust_env=False).json()["data"]
        assert {card["status"]["value"] for card in cards} == {"unloaded"}
        await check_prefills(backend)
        assert (await backend.open()).context == 1024
