"""`thinkchat serve` as a process, with the real SDK as its client."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
import openai

from tests.backends.remote.support import RAW, decode
from tests.support.chatting import COMMAND
from tests.support.templates import OWN

TOOLS_TEMPLATE = OWN / "tools.jinja"
CLOSED_THINK = "<think>\nNo deliberation needed.\n</think>\n\n"
WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "The forecast for a city.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string"}, "days": {"type": "number"}},
            "required": ["city"],
        },
    },
}
# For `write_hybrid`. No client spells the arguments so.
THOUGHT_AND_CALL = (
    *("The forecast", " will tell.\n", "</think>", "\n\n<tool_call>"),
    '\n{"name": "get_weather", "arguments": ',
    *('{"city": "Oslo",', ' "days": 5.0}}\n</tool_call>'),
)


def user(text="What is the capital of France?"):
    return {"role": "user", "content": text}


def assistant(content=None, **fields):
    return {"role": "assistant", "content": content, **fields}


def system(text):
    return {"role": "system", "content": text}


def prompts(upstream):
    """Those that a scripted llama-server was given."""
    sent = (body["prompt"] for body in upstream.bodies(RAW))
    return [prompt if isinstance(prompt, str) else decode(prompt) for prompt in sent]


def as_an_agent_returns(message, result):
    """A reply with one call, less its reasoning and with its arguments respelled; and a result."""
    (call,) = message.tool_calls
    arguments = json.dumps(
        json.loads(call.function.arguments, parse_float=lambda it: int(float(it)))
    )
    function = {"name": call.function.name, "arguments": arguments}
    return [
        assistant(tool_calls=[{"id": call.id, "type": "function", "function": function}]),
        {"role": "tool", "tool_call_id": call.id, "content": result},
    ]


@dataclass
class Served:
    url: str
    process: subprocess.Popen
    log_file: Path
    sdk: openai.OpenAI
    http: httpx.Client

    @property
    def log(self):
        return self.log_file.read_text()

    def post(self, *messages, headers=None, **fields):
        body = {"messages": list(messages) or [user()], **fields}
        return self.http.post("/chat/completions", json=body, headers=headers)

    def ask(self, *messages, model="any", extra=None, **options):
        return self.sdk.chat.completions.create(
            model=model, messages=list(messages) or [user()], extra_body=extra, **options
        )

    def streamed(self, *messages, model="any", extra=None, **options):
        """As the SDK's own accumulator adds the chunks up."""
        with self.sdk.chat.completions.stream(
            model=model,
            messages=list(messages) or [user()],
            extra_body=extra,
            stream_options={"include_usage": True},
            **options,
        ) as stream:
            stream.until_done()
            return stream.current_completion_snapshot


@contextmanager
def serving(*options, home=None, setup=None, **variables):
    """`setup` is Python that runs in the server's process first, such as to shorten a limit."""
    start = [sys.executable, "-c", f"{setup}\nimport thinkchat.__main__"] if setup else COMMAND
    with tempfile.TemporaryDirectory() as folder, (log := Path(folder, "log")).open("w") as errors:
        process = subprocess.Popen(
            [*start, "serve", "--port", "0", *map(str, options)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
            env=os.environ | {"THINKCHAT_HOME": str(home or folder)} | variables,
        )
        with process:
            try:
                url = process.stdout.readline().strip()
                assert url.endswith("/v1"), log.read_text()
                with (
                    openai.OpenAI(base_url=url, api_key="none", max_retries=0) as sdk,
                    httpx.Client(base_url=url, timeout=120, trust_env=False) as http,
                ):
                    yield Served(url, process, log, sdk, http)
            finally:
                process.terminate()
        assert "Traceback" not in log.read_text(), log.read_text()


def call_patience(seconds):
    """A `setup` that says how long a call is held back before it is streamed."""
    return f"import thinkchat.serve.apis as apis; apis.CALL_PATIENCE_S = {seconds}"


def on_engine(model, *options, ctx=2048, **variables):
    flags = "--model", model, "--template", TOOLS_TEMPLATE, "--threads", 1, "--ctx", ctx
    return serving(*flags, *options, **variables)
