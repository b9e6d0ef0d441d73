"""SmolLM3-3B's replies to published sets, kept so that they can be read and judged again.

    python -m benchmarks.baselines restore SHARED   # also writes a case file for each set here
    python -m benchmarks.baselines keep bbh EXPERIMENT

SHARED has the published files, in gsm8k/ and sets/. The project holds no copy of those, so the kept
files have no cases, and a line that a reply quotes from its prompt is replaced by its number.
"""

import gzip
import json
import re
import sys
from pathlib import Path

from thinkchat.core.config import folder
from thinkchat.lab.cases import read_cases
from thinkchat.support import records
from thinkchat.support.files import write_text

RESULTS = Path(__file__).parent / "results"
NAMES = "gsm8k", "bbh", "humaneval"
BBH_TASKS = "date_understanding", "logical_deduction_three_objects", "navigate"
_SHORTEST_QUOTE = 16


def rows_of(name: str, shared: Path) -> list[str]:
    """The rows of that set which benchmarks/README.md reports on."""
    if name == "gsm8k":
        rows = (shared / "gsm8k" / "test-400.jsonl").read_text("utf-8").splitlines()
        return rows[220:300] + rows[380:400]
    sets = shared / "sets"
    if name == "humaneval":
        return (sets / "HumanEval-even.jsonl").read_text("utf-8").splitlines()[:40]
    tasks = (json.loads((sets / f"bbh-{task}.json").read_text("utf-8")) for task in BBH_TASKS)
    return [json.dumps(row) for task in tasks for row in task["examples"][120:140]]


def _quotable(case: dict) -> list[str]:
    """The prompt's lines and sentences as JSON spells them, the longest first."""
    pieces = (piece.strip() for piece in re.split(r"\n|(?<=[.?]) ", case["prompt"]))
    spelled = {json.dumps(piece)[1:-1] for piece in pieces if len(piece) >= _SHORTEST_QUOTE}
    return sorted(spelled, key=lambda piece: (-len(piece), piece))


def keep(name: str, experiment: Path) -> None:
    plan, *results = map(json.loads, filter(None, experiment.read_text("utf-8").split("\n")))
    lines = [json.dumps(plan | {"cases": []})]
    for result in results:
        line = json.dumps(result)  # It is ASCII, so the brackets below are ours alone.
        for number, piece in enumerate(_quotable(plan["cases"][result["case"]])):
            line = line.replace(piece, f"⟦{number}⟧")
        lines.append(line)
    text = "\n".join(lines).replace(json.dumps(plan["settings"]["source"]["model"]), "null")
    (RESULTS / f"{name}-replies.jsonl.gz").write_bytes(gzip.compress(text.encode(), mtime=0))


def restore(name: str, shared: Path, cases_file: Path) -> Path:
    """Writes the cases, and the experiment into the data folder."""
    write_text(cases_file, "\n".join(rows_of(name, shared)) + "\n")
    cases = records.dump(read_cases(str(cases_file)))
    kept = gzip.decompress((RESULTS / f"{name}-replies.jsonl.gz").read_bytes()).decode()
    first, *results = kept.split("\n")
    lines = [json.dumps(json.loads(first) | {"cases": cases})]
    for line in results:
        pieces = _quotable(cases[json.loads(line)["case"]])
        lines.append(re.sub(r"⟦(\d+)⟧", lambda mark, pieces=pieces: pieces[int(mark[1])], line))
    path = folder("data") / "experiments" / f"00000000-{name}-compare.jsonl"
    write_text(path, "\n".join(lines))
    return path


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["keep", name, experiment]:
            keep(name, Path(experiment))
        case ["restore", shared]:
            for name in NAMES:
                print(restore(name, Path(shared), Path(f"{name}.jsonl")))
        case _:
            sys.exit(__doc__)
