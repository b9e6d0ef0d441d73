"""A whole `ask` process on a 4,000-chunk reply, beside the same with Simon Willison's `llm`."""

import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

from benchmarks.common import END, instant_server, markdown_chunks, medians, report, scratch_home
from tests.support.chatting import COMMAND

LLM = Path.home() / ".cache" / "thinkchat-tests" / "llm-0.36"


def run(*command: object, **environment: str) -> float:
    began = time.perf_counter()
    output = subprocess.check_output(
        list(map(str, command)), stdin=subprocess.DEVNULL, env=os.environ | environment
    )
    assert END.encode() in output
    return time.perf_counter() - began


def main() -> None:
    if not (LLM / "bin" / "llm").exists():
        subprocess.run([sys.executable, "-m", "venv", LLM], check=True)
        subprocess.run([LLM / "bin" / "pip", "install", "--quiet", "llm==0.36"], check=True)
    with scratch_home() as home, instant_server(markdown_chunks()) as server:
        model = f"- model_id: m\n  model_name: m\n  api_base: {server.url}/v1\n"
        (home / "extra-openai-models.yaml").write_text(model)
        theirs = partial(run, LLM / "bin" / "llm", "-m", "m", "Go", LLM_USER_PATH=str(home))
        times = medians(theirs, partial(run, *COMMAND, "ask", "Go", "--url", server.url), runs=21)
    report("llm, beside thinkchat ask", *times, "s", at_least=4)
