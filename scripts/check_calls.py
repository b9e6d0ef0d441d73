"""Run the fixtures of the package canitoolcall through `thinkchat serve`, whole and streamed.

    python -m venv /tmp/fixtures && /tmp/fixtures/bin/pip install --no-deps canitoolcall==0.1.1
    python -m scripts.check_calls /tmp/fixtures FOLDER...

The folders hold publishers' chat templates, named as in llama.cpp's models/templates.
"""

import argparse
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tests.backends.remote.support import RAW, decode, llama_routes
from tests.support.scripted_server import Received, Response, ScriptedServer, in_turn, raw_stream
from tests.support.serving import Served, serving
from thinkchat.prompt.derive import derive_dialect
from thinkchat.prompt.dialect import Dialect
from thinkchat.prompt.template import Template

Fixture = dict[str, Any]
# By a part of the model's name, the first that fits. A model whose own template is not in the
# collection gets a relative's, which spells calls in the same way.
TEMPLATES = {
    "DeepSeek-V3-0324": "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B",
    "DeepSeek-V3.1": "deepseek-ai-DeepSeek-V3.1",
    "DeepSeek-V3.2": "deepseek-ai-DeepSeek-V3.2",
    "DeepSeek-V4-": "deepseek-ai-DeepSeek-V3.2",
    "DeepSeek-V4.1": "deepseek-ai-DeepSeek-V3.2",
    "gemma-4": "google-gemma-4-31B-it",
    "GLM": "GLM-4.7-Flash",
    "gpt-oss": "openai-gpt-oss-120b",
    "Kimi-K2-Instruct": "Kimi-K2-Instruct",
    "Kimi-K2.6": "Kimi-K2-Thinking",
    "Kimi-K3": "Kimi-K3",
    "Llama-3.3": "meta-llama-Llama-3.3-70B-Instruct",
    "Devstral": "unsloth-mistral-Devstral-Small-2507",
    "Magistral": "mistralai-Ministral-3-14B-Reasoning-2512",
    "Ministral": "mistralai-Ministral-3-14B-Reasoning-2512",
    "Mistral-7B": "mistralai-Mistral-Nemo-Instruct-2407",
    "Mistral-Small": "Mistral-Small-3.2-24B-Instruct-2506",
    "Qwen3-Coder": "Qwen3-Coder",
    "Qwen3.5": "Qwen3.5-4B",
    "Qwen3.8": "Qwen3.8-27B",
    "Qwen3-": "Qwen-Qwen3-0.6B",
}
RENAMED = {  # Where only the names of the tags differ from the relative's.
    "DeepSeek-V4-": {"function_calls": "tool_calls"},
    "DeepSeek-V4.1": {
        "'function_calls": "' calls",
        "'invoke": "' invoke",
        "'parameter": "' parameter",
    },
}


def fixtures(environment: Path) -> Iterator[Fixture]:
    for family in sorted(environment.glob("lib/*/site-packages/canitoolcall/_data/fixtures/*/")):
        models = json.loads((family / "family.json").read_text())["reference_models"]
        prompts = {model["repo"]: model.get("default_generation_prompt") for model in models}
        for path in sorted(family.glob("*.jsonl")):
            for fixture in map(json.loads, path.read_text().splitlines()):
                prompt = fixture.get("generation_prompt") or prompts.get(fixture["models"][0])
                yield fixture | {"generation_prompt": prompt or ""}


def source_for(model: str, folders: list[Path]) -> str | None:
    part = next((part for part in TEMPLATES if part in model), "")
    for folder in folders if part else ():
        for path in folder.rglob(f"{TEMPLATES[part]}.jinja"):
            source = path.read_text()
            for old, new in RENAMED.get(part, {}).items():
                source = source.replace(old, new)
            return source
    return None


def outcome(
    served: Served, upstream: ScriptedServer, dialect: Dialect, fixture: Fixture, streamed: bool
) -> tuple[str, str, list[Any]]:
    """The reasoning, the content and the calls, less whitespace around the texts."""
    text, prompt = fixture["raw_output"], fixture["generation_prompt"].rstrip()
    options = {"tools": fixture["tools"]} if fixture["tools"] else {}
    if dialect.reasons and prompt.endswith(dialect.open):
        text = dialect.opening.removeprefix(dialect.opened) + text
    elif dialect.reasons and (dialect.opened or prompt.endswith(dialect.close)):
        options["reasoning_effort"] = "none"
    finish = "length" if "truncated" in fixture["tags"] else "stop"

    def written(start: int) -> Response:
        chunks = re.findall(r"(?s).{1,3}" if streamed else r"(?s).+", text[start:])
        return raw_stream(*chunks, finish=finish)

    def again(received: Received) -> Response:
        """A second try at a broken call makes the same mistake."""
        sent = received.body["prompt"]
        turn = "".join((sent if isinstance(sent, str) else decode(sent)).split())
        starts = range(len(text), -1, -1)
        return written(next(at for at in starts if turn.endswith("".join(text[:at].split()))))

    upstream.routes[RAW] = in_turn(written(0), again)
    message = (served.streamed if streamed else served.ask)(extra=options).choices[0].message
    made = [call.function for call in message.tool_calls or ()]
    calls = [{"name": call.name, "arguments": json.loads(call.arguments)} for call in made]
    reasoning = getattr(message, "reasoning_content", None) or ""
    return reasoning.strip(), (message.content or "").strip(), calls


def passes(fixture: Fixture, reasoning: str, content: str, calls: list[Any]) -> bool:
    if error := fixture.get("expected_error"):
        as_text = content == fixture["raw_output"].strip()
        return not calls and ("no_tool_calls" in error["accept"] or as_text)
    expected = fixture["expected"]
    texts = [(expected[key] or "").strip() for key in ("reasoning_content", "content")]
    return texts == [reasoning, content] and exactly(expected["tool_calls"]) == exactly(calls)


def exactly(calls: list[Any]) -> str:
    """In JSON 1 is 1.0, and is not true."""
    return json.dumps(json.loads(json.dumps(calls), parse_int=float), sort_keys=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("environment", type=Path, help="where canitoolcall is installed")
    parser.add_argument("folders", type=Path, nargs="+", help="of chat templates")
    given = parser.parse_args()
    groups = defaultdict(list)
    for fixture in fixtures(given.environment):
        groups[source_for(fixture["models"][0], given.folders)].append(fixture)
    skipped, failed = groups.pop(None, []), 0
    for source, group in groups.items():
        assert source
        routes, dialect = llama_routes(source), derive_dialect(Template(source))
        routes["/props"] |= {"eos_token": "</s>", "default_generation_settings": {"n_ctx": 200_000}}
        with ScriptedServer(routes) as upstream, serving("--url", upstream.url) as served:
            for fixture in group:
                found = [outcome(served, upstream, dialect, fixture, way) for way in (False, True)]
                if wrong := [result for result in found if not passes(fixture, *result)]:
                    failed += 1
                    print(f"{fixture['id']}: {str(wrong[0])[:300]}", flush=True)
    ran = sum(map(len, groups.values()))
    print(f"{ran - failed} of {ran} pass. {len(skipped)} have no template.")


if __name__ == "__main__":
    main()
