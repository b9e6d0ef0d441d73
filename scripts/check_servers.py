"""Runs `doctor --live` on the engine and on each real server, and prints the benchmarks' table.

    python -m scripts.check_servers MODEL.gguf [ROW ...]

Needs the servers of .ci/install-servers. The reports go to benchmarks/results/doctor-MODEL.json.
Only the rows that are named are run again; --table runs none.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from tests.support import servers
from thinkchat.doctor.live import CHECKS
from thinkchat.models.header import read_header

RESULTS = Path(__file__).parent.parent / "benchmarks" / "results"
LABELS = {
    "engine": "Embedded engine",
    "llama-9222": "llama-server 9222",
    "llama-9222-chat": "llama-server 9222, `--route chat`",
    "llama-8646": "llama-server 8646",
    "llama-8646-chat": "llama-server 8646, `--route chat`",
    "ollama": "Ollama 0.24, `--template`",
    "llama-cpp-python": "llama-cpp-python 0.3.38, `--template`",
}
# The other lines hold this machine's paths.
_KEPT_TOPICS = ("thinkchat", "engine", "server", "route", "prefill", "dialect")


@contextmanager
def serving(row: str, gguf: Path, template: Path) -> Iterator[list[str]]:
    """Yields the options that reach it."""
    if row == "engine":
        yield ["--model", str(gguf), "--threads", "1", "--ctx", "1024"]
    elif row == "ollama":
        with servers.ollama_server(gguf, model=None) as url:
            yield ["--url", url, "--template", str(template)]
    elif row == "llama-cpp-python":
        with servers.llama_cpp_python_server(gguf) as url:
            yield ["--url", url, "--template", str(template)]
    else:
        with servers.llama_server(row.split("-")[1], gguf) as url:
            yield ["--url", url, "--route", "chat" if row.endswith("-chat") else "auto"]


def report_on(row: str, gguf: Path) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as home:
        template = Path(home) / "template.jinja"
        template.write_text(read_header(gguf).chat_template or "", encoding="utf-8")
        with serving(row, gguf, template) as options:
            done = subprocess.run(
                [sys.executable, "-m", "thinkchat", "doctor", "--live", "--json", *options],
                env=os.environ | {"THINKCHAT_HOME": home},
                capture_output=True,
                text=True,
                check=False,
            )
    if not done.stdout:
        raise click.ClickException(f"{row}: {done.stderr}")
    report: dict[str, Any] = json.loads(done.stdout)
    return report | {"setup": [each for each in report["setup"] if each["topic"] in _KEPT_TOPICS]}


def table(reports: dict[str, Any]) -> str:
    rows = [["Server", "Route", *(f"`{name}`" for name in CHECKS)], ["---"] * (len(CHECKS) + 2)]
    for row in filter(reports.__contains__, LABELS):
        live = {each["check"]: each for each in reports[row]["live"]}
        route = next((each["route"] for each in live["reply"]["replies"]), "unknown")
        rows.append([LABELS[row], route, *(live[name]["outcome"] for name in CHECKS)])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in rows)


@click.command(help=__doc__)
@click.argument("gguf", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.argument("rows", nargs=-1, type=click.Choice(list(LABELS)))
@click.option("--table", "only_table", is_flag=True, help="Print the saved results.")
def main(gguf: Path, rows: tuple[str, ...], only_table: bool) -> None:
    saved = RESULTS / f"doctor-{gguf.stem}.json"
    reports = json.loads(saved.read_text(encoding="utf-8")) if saved.exists() else {}
    for row in () if only_table else rows or LABELS:
        click.echo(f"{LABELS[row]}…", err=True)
        reports[row] = report_on(row, gguf.absolute())
        saved.write_text(json.dumps(reports, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
    click.echo(table(reports))


if __name__ == "__main__":
    main()
