"""The coding agents that `launch` runs, and what points each of them at `serve` for one run.

Each setting goes by a way that outranks the user's own configuration, which may name a hosted
model for any job. A key is never an argument, since other accounts can read those.
"""

import json
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from thinkchat.core.openai import Json
from thinkchat.support.errors import ThinkchatError, Unsupported
from thinkchat.support.files import MB, parse_json, read_text

if TYPE_CHECKING:
    from thinkchat.prompt.template import Template

_KEY = "THINKCHAT_LAUNCH_KEY"
_PATIENCE_S = 4 * 3600  # A CPU can take that long to read a full context.
_LONGEST_REPLY = 32_000


@dataclass(frozen=True)
class LaunchTarget:
    """The `serve` that an agent is to use, and a private `folder` that lasts for the run."""

    url: str
    key: str
    model: str
    context: int
    folder: Path

    @property
    def output(self) -> int:
        """The tokens that an agent is to keep free for a reply."""
        return min(self.context // 4, _LONGEST_REPLY)

    def file(self, name: str, content: object) -> str:
        path = self.folder / name
        path.write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")
        return str(path)


Setup = tuple[list[str], dict[str, str]]  # The first arguments, and the variables.


def _claude(to: LaunchTarget) -> Setup:
    clouds = "BEDROCK", "VERTEX", "FOUNDRY", "ANTHROPIC_AWS", "GATEWAY", "MANTLE"
    variables = {
        "ANTHROPIC_BASE_URL": to.url.removesuffix("/v1"),
        "ANTHROPIC_AUTH_TOKEN": to.key,
        **dict.fromkeys(["ANTHROPIC_API_KEY", "ANTHROPIC_CUSTOM_HEADERS"], ""),
        # Not ANTHROPIC_DEFAULT_OPUS_MODEL: with that, it rewrites the user's choice of model.
        **dict.fromkeys(["ANTHROPIC_MODEL", "CLAUDE_CODE_SUBAGENT_MODEL"], to.model),
        **{f"CLAUDE_CODE_USE_{cloud}": "" for cloud in clouds},
        "CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST": "1",  # In case the user gives --settings too.
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(to.context),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(to.output // 2),  # It keeps 13,000 more free.
        "CLAUDE_CODE_ATTRIBUTION_HEADER": "0",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "API_TIMEOUT_MS": str(_PATIENCE_S * 1000),
        **_no_proxy(),
    }
    settings = {"env": variables, "permissions": {"deny": ["WebSearch"]}}  # A hosted tool.
    return ["--settings", to.file("settings.json", settings)], variables


def _codex(to: LaunchTarget) -> Setup:
    provider = {"name": "thinkchat", "base_url": to.url, "wire_api": "responses", "env_key": _KEY}
    settings = {
        "model": to.model,
        "model_provider": "thinkchat",
        **{f"model_providers.thinkchat.{name}": value for name, value in provider.items()},
        "model_context_window": to.context,
        "model_auto_compact_token_limit": to.context - to.output,
        "web_search": "disabled",
        "check_for_update_on_startup": False,
        **dict.fromkeys(["analytics.enabled", "feedback.enabled"], False),
        **{f"features.{name}": False for name in ("apps", "plugins", "daemon_auto_start")},
    }
    return [f"--config={name}={json.dumps(value)}" for name, value in settings.items()], {}


def _opencode(to: LaunchTarget) -> Setup:
    model = {"reasoning": True, "limit": {"context": to.context, "output": to.output}}
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": to.url, "apiKey": f"{{env:{_KEY}}}", "timeout": False},
        "models": {to.model: model},
    }
    settings = {
        "provider": {"thinkchat": provider},
        "enabled_providers": ["thinkchat"],
        **dict.fromkeys(["model", "small_model"], f"thinkchat/{to.model}"),
        "share": "disabled",
        "autoupdate": False,
    }
    name = "OPENCODE_CONFIG_CONTENT"
    settings = _merged(parse_json(os.environ.get(name) or "{}", name), settings)
    return [], {name: json.dumps(settings), "OPENCODE_DISABLE_MODELS_FETCH": "1"}


def _pi(to: LaunchTarget) -> Setup:
    model: Json = {"id": to.model, "name": to.model, "reasoning": True, "input": ["text"]}
    model |= {"contextWindow": to.context, "maxTokens": to.output}
    model["cost"] = dict.fromkeys(["input", "output", "cacheRead", "cacheWrite"], 0)
    provider = {"baseUrl": to.url, "api": "openai-completions", "apiKey": f"${_KEY}"}
    call = f'pi.registerProvider("thinkchat", {json.dumps(provider | {"models": [model]})})'
    extension = to.file("thinkchat.js", f"export default (pi) => {{ {call}; }};\n")
    name = f"thinkchat/{to.model}"
    return ["--extension", extension, "--model", name, "--models", name], {"PI_OFFLINE": "1"}


def _qwen(to: LaunchTarget) -> Setup:
    limits = {"contextWindowSize": to.context, "timeout": 0, "streamIdleTimeoutMs": 0}
    model = {"id": to.model, "baseUrl": to.url, "envKey": _KEY, "generationConfig": limits}
    side_jobs = "enableManagedAutoMemory", "enableManagedAutoDream", "enableAutoSkill"
    settings = {
        "modelProviders": {"openai": [model]},
        "model": {"name": to.model, "baseUrl": to.url},
        **{f"{job}Model": "" for job in ("fast", "advisor", "vision", "compaction")},
        "modelFallbacks": "",
        "memory": dict.fromkeys(side_jobs, False),  # Each would read 12,000 tokens cold.
        "ui": {"enableFollowupSuggestions": False},
        "privacy": {"usageStatisticsEnabled": False},
        "general": {"enableAutoUpdate": False},
    }
    # Only the system's settings outrank the user's, and an administrator's must stay in force.
    name = "QWEN_CODE_SYSTEM_SETTINGS_PATH"
    usual = (
        "/Library/Application Support/QwenCode" if sys.platform == "darwin" else "/etc/qwen-code"
    )
    if (system := Path(os.environ.get(name) or f"{usual}/settings.json")).exists():
        settings = _merged(parse_json(read_text(system, MB), str(system)), settings)
    return ["--auth-type", "openai"], {
        name: to.file("settings.json", settings),
        "OPENAI_BASE_URL": to.url,
        "OPENAI_API_KEY": to.key,
        "OPENAI_MODEL": to.model,
        "QWEN_CODE_MAX_OUTPUT_TOKENS": str(to.output),
        "QWEN_STREAM_MAX_LIFETIME_MS": "0",
    }


def _aider(to: LaunchTarget) -> Setup:
    name = f"openai/{to.model}"
    # Its .env files override the variables, but not what each request is given.
    request = {"api_base": to.url, "api_key": to.key, "timeout": _PATIENCE_S}
    settings = {"name": name, "edit_format": "diff", "use_repo_map": True, "extra_params": request}
    settings["use_temperature"] = False  # At its 0, reasoning models repeat themselves.
    limits = {"max_input_tokens": to.context - to.output, "max_output_tokens": to.output}
    return [
        *(f"--{role}={name}" for role in ("model", "weak-model", "editor-model")),
        f"--model-settings-file={to.file('settings.yml', [settings])}",
        f"--model-metadata-file={to.file('metadata.json', {name: limits})}",
        *("--no-analytics", "--no-check-update", "--no-show-model-warnings"),
    ], {"LITELLM_LOCAL_MODEL_COST_MAP": "True"}


def _merged(base: Any, over: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(over, dict)):
        return over
    return base | {key: _merged(base.get(key), value) for key, value in over.items()}


def _no_proxy() -> dict[str, str]:
    """Or a proxy from the user's variables would be sent all that is meant for `serve`."""
    exempt = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    if exempt != "*":
        exempt = ",".join(filter(None, [exempt, "127.0.0.1"]))
    return dict.fromkeys(["no_proxy", "NO_PROXY"], exempt)


@dataclass(frozen=True)
class Agent:
    """`least` is the context for its first prompt, what it keeps free, and a little work.

    An argument in `shorter` cuts its prompt, so that the context given there is enough.
    """

    title: str
    install: str
    setup: Callable[[LaunchTarget], Setup]
    least: int
    usual: int = 65536
    shorter: Mapping[str, int] = field(default_factory=dict)
    calls_tools: bool = True

    def least_with(self, arguments: Sequence[str]) -> int:
        return min([self.least, *(self.shorter.get(given, self.least) for given in arguments)])

    def check(self, arguments: Sequence[str], context: int, limit: str, remedy: str) -> None:
        """Raises if the context is too small. `limit` says whose that is."""
        if context < (least := self.least_with(arguments)):
            ways = [f" With `-- {way}`, it needs {size:,}." for way, size in self.shorter.items()]
            raise ThinkchatError(
                f"{self.title} needs a context of {least:,} tokens for its prompt and its replies, "
                f"but {limit} {context:,}. {remedy}{''.join(ways) if least == self.least else ''}"
            )

    def check_tools(self, template: "Template") -> None:
        """Raises if the agent needs tools, and the template cannot offer them."""
        from thinkchat.prompt.calls.derive import derive_calling

        try:
            if self.calls_tools:
                derive_calling(template)
        except Unsupported:
            raise ThinkchatError(
                f"{self.title} needs tools, which this model's chat template cannot offer. "
                "Use another model, give --template FILE, or launch aider, which needs none."
            ) from None

    def command(self, to: LaunchTarget) -> Setup:
        """Its first arguments, and its whole environment."""
        arguments, variables = self.setup(to)
        return arguments, os.environ | _no_proxy() | {_KEY: to.key} | variables


_NPM = "npm install -g "
AGENTS = {
    "claude": Agent(
        "Claude Code", _NPM + "@anthropic-ai/claude-code", _claude, 40960, shorter={"--bare": 24576}
    ),
    "codex": Agent("Codex", _NPM + "@openai/codex", _codex, 20480),
    "opencode": Agent("OpenCode", _NPM + "opencode-ai", _opencode, 16384),
    "pi": Agent("Pi", _NPM + "@earendil-works/pi-coding-agent", _pi, 8192, 32768),
    "qwen": Agent("Qwen Code", _NPM + "@qwen-code/qwen-code", _qwen, 40960),
    "aider": Agent("aider", "pipx install aider-chat", _aider, 8192, 32768, calls_tools=False),
}
