"""The output of `template fix`, on llama-server's own implementation of Jinja."""

import math
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise

import httpx
import pytest
from click.testing import CliRunner

from tests.support.servers import LLAMA_BUILDS, llama_server
from tests.support.templates import CORPUS, EXPECTED, OWN, THINKING, needs_corpus
from thinkchat.cli.template import template_command as command
from thinkchat.drift.check import SCENARIOS, check_template, play
from thinkchat.prompt.template import Template
from thinkchat.support.errors import ThinkchatError

BOS, EOS = "<|im_start|>", "<|im_end|>"  # Those of the tiny model.
PUBLISHED = [
    "Apriel-1.6-15b-Thinker-fixed",
    "Bielik-11B-v3.0-Instruct",
    "ByteDance-Seed-OSS",
    "Cohere2MoE",
    "CohereForAI-c4ai-command-r7b-12-2024-tool_use",
    "GLM-4.7-Flash",
    "Kimi-K2-Thinking",
    "LFM2.5-Instruct",
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16",
    "Qwen-QwQ-32B",
    "Qwen-Qwen3-0.6B",
    "Qwen3.5-4B",
    "Reka-Edge",
    "StepFun3.5-Flash",
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B",
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B",
    "deepseek-ai-DeepSeek-V3.1",
    "deepseek-ai-DeepSeek-V3.2",
    "google-gemma-4-31B-it",
    "llama-cpp-deepseek-r1",
    "llama-cpp-rwkv-world",
    "openai-gpt-oss-120b",
]
PATCHED = [
    *(pytest.param(OWN / f"{name}.jinja", id=name) for name in ("thinking", "inline")),
    *(pytest.param(CORPUS / f"{name}.jinja", id=name, marks=needs_corpus) for name in PUBLISHED),
]
# Faults of the older build, which the unpatched templates show too.
DOES_NOT_LOAD = ("Reka-Edge", 8646)
REWRITES_TOOL_RESULTS = ("google-gemma-4-31B-it", 8646)
HELLO = [{"role": "user", "content": "Hello"}]


@dataclass(frozen=True)
class Recording(Template):
    """Keeps the request behind each prompt. Its date is today's, as the server's is."""

    requests: dict = field(default_factory=dict, compare=False)

    def render(self, messages, *, generate=True, day=None, variables=None):
        prompt = super().render(messages, generate=generate, variables=variables)
        self.requests[prompt] = list(messages), dict(variables or {})
        return prompt


@cache
def fixed_source(path, *options):
    return CliRunner().invoke(command, ["fix", str(path), *options], catch_exceptions=False).stdout


@cache
def conversations(source, only_stable=True):
    """For each scenario, its steps: the request, the sandbox's prompt, and what is generated."""
    template = Recording(source, bos=BOS, eos=EOS)
    report = check_template(template)
    played = {}
    for outcome in report.outcomes:
        if not (outcome.warning or outcome.not_run or (only_stable and outcome.drifts)):
            script = next(each for each in SCENARIOS if each.name == outcome.name)
            steps = play(template, report.dialect, script, math.inf)
            played[outcome.name] = [(template.requests[step.prompt], step) for step in steps]
    return played


@contextmanager
def renderer(build, model, source, folder):
    (folder / "served.jinja").write_text(source)
    with (
        llama_server(build, model, folder / "served.jinja") as url,
        httpx.Client(trust_env=False, verify=False, headers={"connection": "close"}) as client,
    ):

        def render(messages, variables):
            # Clients send `reasoning_content`, and the server renames it for the template.
            sent = [
                {"reasoning_content" if key == "thinking" else key: each[key] for key in each}
                for each in messages
            ]
            switches = {name: value for name, value in variables.items() if name != "tools"}
            body = {"messages": sent, "chat_template_kwargs": switches}
            body |= {"tools": variables["tools"]} if "tools" in variables else {}
            answer = client.post(f"{url}/apply-template", json=body).json()
            assert "prompt" in answer, answer
            return answer["prompt"]

        yield render


def extends(prompts, steps):
    pairs = zip(pairwise(prompts), steps, strict=False)
    return all(now.startswith(was + step.generated) for (was, now), (_, step) in pairs)


@pytest.mark.parametrize("build", LLAMA_BUILDS)
@pytest.mark.parametrize("path", PATCHED)
def test_a_fixed_template_renders_as_in_the_sandbox_and_keeps_the_prefix(
    path, build, dense, tmp_path
):
    if (path.stem, build) == DOES_NOT_LOAD:
        with (
            pytest.raises(pytest.fail.Exception, match="filter 'int'"),
            llama_server(build, dense, path),
        ):
            pass
        pytest.skip("this build does not load the template even as it is published")
    played = dict(conversations(fixed_source(path)))
    assert {"thinking", "skipped", "system"} <= played.keys()

    with renderer(build, dense, path.read_text(), tmp_path) as render:
        first_prompt = render(HELLO, {})
        chats = (played[name] for name in ("thinking", "skipped"))
        assert not all(extends([render(*each) for each, _ in chat], chat) for chat in chats)
        if (path.stem, build) == REWRITES_TOOL_RESULTS:
            request, _ = played["tools"][1]
            assert "<|turn>user\n<|tool_response>" in render(*request)
            played = {name: steps for name, steps in played.items() if "tools" not in name}

    with renderer(build, dense, fixed_source(path), tmp_path) as render:
        # The server chooses its defaults by probing the template, so a patch could change them.
        assert render(HELLO, {}) == first_prompt
        for name, steps in played.items():
            prompts = [render(*request) for request, _ in steps]
            assert prompts == [step.prompt for _, step in steps], name
            assert extends(prompts, steps), name


@pytest.mark.parametrize("build", LLAMA_BUILDS)
@pytest.mark.parametrize(
    "path",
    [THINKING, pytest.param(CORPUS / "Qwen3.5-4B.jinja", marks=needs_corpus)],
    ids=["own", "published"],
)
def test_the_one_line_patch_renders_as_in_the_sandbox(path, build, dense, tmp_path):
    source = fixed_source(path, "--patch", "one-line")
    with renderer(build, dense, source, tmp_path) as render:
        for name, steps in conversations(source, only_stable=False).items():
            assert [render(*each) for each, _ in steps] == [step.prompt for _, step in steps], name


@needs_corpus
def test_no_other_published_template_is_patched():
    def is_patched(path):
        try:
            return fixed_source(path) != path.read_text()
        except ThinkchatError:
            return False

    others = [CORPUS / name for name in EXPECTED if name.removesuffix(".jinja") not in PUBLISHED]
    assert [path.name for path in others if is_patched(path)] == []
