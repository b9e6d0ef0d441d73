"""Quantising a GGUF with llama.cpp, in a child process so that a native abort stays there."""

import re
import subprocess
import sys
from pathlib import Path

from thinkchat.errors import ThinkchatError
from thinkchat.models.progress import PullProgress, Report
from thinkchat.text import one_line

# Rough bits a weight, on the high side: they size the disk-space check.
BITS = {
    "Q2_K": 3.6, "Q3_K_S": 4.0, "Q3_K_M": 4.4, "Q3_K_L": 4.7, "Q4_0": 5.0, "Q4_1": 5.4,
    "Q4_K_S": 5.1, "Q4_K_M": 5.3, "Q5_0": 5.9, "Q5_1": 6.3, "Q5_K_S": 5.9, "Q5_K_M": 6.0,
    "Q6_K": 6.7, "Q8_0": 8.6,
}  # fmt: skip
WORKER = Path(__file__).with_name("quantise_worker.py")
_TENSOR_LINE = re.compile(r"\[\s*(\d+)/\s*(\d+)\]")


def quantise(source: Path, target: Path, quant: str, report: Report) -> None:
    total, last_line = source.stat().st_size, ""
    report(PullProgress("Quantising", 0, total, needs_engine="now"))
    # -P keeps the worker's neighbours from shadowing the modules that it imports.
    command = [sys.executable, "-P", str(WORKER), str(source), str(target), quant]
    with subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
        start_new_session=True,  # Ctrl-C is for the parent to act on.
    ) as worker:
        assert worker.stdout is not None
        try:
            for line in worker.stdout:
                if tensor := _TENSOR_LINE.match(line):
                    done = total * (int(tensor[1]) - 1) // int(tensor[2])
                    report(PullProgress("Quantising", done, total))
                if line.strip():
                    last_line = line
            status = worker.wait()
        finally:
            worker.kill()
    if status != 0:
        reason = one_line(last_line, 200) or "no message"
        raise ThinkchatError(f"Quantising to {quant} failed (status {status}): {reason}")
    report(PullProgress("Quantising", total, total))
