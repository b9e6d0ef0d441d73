"""Bare steers and the built-in presets on the default model: does each end in an answer?

`python -m benchmarks.steering steers` or `presets [NAME…]` appends a line for each reply to
benchmarks/results/, and skips those that are there. Read the replies: only the counts are judged.
"""

import asyncio
import json
import sys
from dataclasses import dataclass
from difflib import SequenceMatcher
from pathlib import Path

from benchmarks.common import scratch_home
from thinkchat.chat.workspace import Workspace
from thinkchat.core.config import Config
from thinkchat.core.figures import as_json
from thinkchat.core.messages import Message
from thinkchat.core.node import Node
from thinkchat.core.prefill import BASELINE, Prefill, Preset
from thinkchat.core.settings import Sampling, Settings, Source
from thinkchat.generate.presets import PresetLibrary
from thinkchat.models.catalogue import default_installed
from thinkchat.store.conversations import Conversation, Store

RESULTS = Path(__file__).parent / "results"
TOKEN_LIMIT = 1500
STEERS = {
    "What is 17 * 23?": "17 * 23 = 17 * 20 + 17 * 3, so",
    "A coat costs $40 after a 20% discount. What was the price before?": "0.8p = 40, so",
    "A train covers 180 km in 2.5 hours. What is its speed?": "Speed is distance over time:",
    "What is the binary number 101101 in decimal?": "32 + 8 + 4 + 1 = ",
    "Is 91 a prime number?": "7 * 13 = 91, so",
    "Which git command shows the last three commits?": "git log takes a count, so",
    "Write a Python function that tests whether a word is a palindrome.": "Compare it with its rev",
    "Why is the sky blue?": "Rayleigh scattering goes with the fourth power of frequency, so",
    "What is the capital of Australia?": "Not Sydney, but ",
    "Translate 'Good morning, my friend' into French.": "'Good morning' is 'bonjour', and",
}
_PLAIN = ["What is 17 * 23?", "Why is the sky blue?", "How do I count the lines in notes.txt?"]
_FOLLOW_UPS = [
    ("What is 17 * 23?", "17 * 23 = 391.", "And 17 * 24?"),
    ("What is the capital of France?", "Paris.", "And of Spain?"),
    ("Name a prime above 10.", "11.", "And one above 20?"),
]
PROMPTS = {
    "skip": _PLAIN,
    "skip-empty": _PLAIN,
    "": _FOLLOW_UPS,  # The baseline, on which `think` must make a difference.
    "think": _FOLLOW_UPS,
    "brief": _PLAIN,
    "plan": [
        "How do I make a cup of tea?",
        "How do I rename a git branch, both locally and on the remote?",
        "Write a two-line email that moves our meeting from Monday to Tuesday.",
    ],
    "variables": [
        "A bat and a ball cost $1.10. The bat costs $1 more than the ball. What is the "
        "ball's price?",
        "Ann is twice as old as Bob. In five years their ages add up to 40. How old is Bob?",
        "Two numbers add up to 30 and differ by 6. What are they?",
    ],
    "assumptions": [
        "Why did Einstein win the Nobel Prize for relativity?",
        "Why is Sydney the capital of Australia?",
        "How do spiders manage with six legs?",
    ],
    "debug": [
        "Why does `def add(x, xs=[]): xs.append(x); return xs` remember old values?",
        "In Python, `print('Age: ' + 30)` fails. Why?",
        "In Python, `xs = xs.sort()` leaves me with None. Why?",
    ],
    "audience": ["Why is the sky blue?", "What is inflation?", "What is a computer virus?"],
    "json": [
        "Give the name, capital and currency of Japan.",
        "List three primes.",
        "Extract the name and the age: Maria is 31.",
    ],
}


@dataclass(frozen=True)
class Trial:
    texts: tuple[str, ...]  # The user's and the model's in turn.
    preset: Preset
    seed: int = 1

    @property
    def key(self) -> dict[str, object]:
        prefill = self.preset.prefill
        started = [prefill.reasoning, prefill.closed, prefill.answer, self.preset.wrap_up]
        return {"messages": list(self.texts), "start": started, "seed": self.seed}


def steer_trials(_: list[str]) -> list[Trial]:
    return [
        Trial((prompt,), Preset(prefill=Prefill(steer)), seed)
        for prompt, steer in STEERS.items()
        for seed in (1, 2, 3)
    ]


def preset_trials(names: list[str]) -> list[Trial]:
    library, fields = PresetLibrary(), {"reader": "a child of eight"}
    return [
        Trial(
            each if isinstance(each, tuple) else (each,),
            library.get(name).filled(fields) if name else BASELINE,
        )
        for name in names or PROMPTS
        for each in PROMPTS[name]
    ]


def longest_copy(reasoning: str, answer: str) -> int:
    """The most words in a row that the answer takes from the reasoning."""
    matcher = SequenceMatcher(None, reasoning.split(), answer.split(), autojunk=False)
    return matcher.find_longest_match().size


async def try_out(workspace: Workspace, trial: Trial, file: Path) -> None:
    sampling, store = Sampling(seed=trial.seed, max_tokens=TOKEN_LIMIT), workspace.store
    conversation, parent = (
        Conversation(settings=workspace.defaults.replace(sampling=sampling)),
        None,
    )
    store.create(conversation)
    for index, text in enumerate(trial.texts[:-1]):
        role = "assistant" if index % 2 else "user"
        parent = store.add(conversation.id, Node.of(Message.plain(role, text), parent=parent)).id
    store.change(conversation.id, leaf=parent)
    workspace.open(store.find(conversation.id))
    session, (reply,) = workspace.current, workspace.send(trial.texts[-1], [trial.preset])
    await session.settle()
    node = reply.node
    row = trial.key | as_json(node, None) | {"copied": longest_copy(node.reasoning, node.content)}
    with file.open("a", encoding="utf-8") as results:
        results.write(json.dumps(row, ensure_ascii=False) + "\n")


def rows_of(file: Path) -> list[dict]:
    return list(map(json.loads, file.read_text("utf-8").splitlines())) if file.exists() else []


async def run_all(model: Path, trials: list[Trial], file: Path) -> None:
    workspace = Workspace(Store(), Config(snapshot_mb=0), Settings(source=Source(str(model))))
    done = [{key: row[key] for key in ("messages", "start", "seed")} for row in rows_of(file)]
    await asyncio.gather(*(try_out(workspace, it, file) for it in trials if it.key not in done))
    await workspace.close()


def main(kind: str, *names: str) -> None:
    if not (model := default_installed()):
        sys.exit("There is no model. Run `thinkchat models pull` first.")
    RESULTS.mkdir(exist_ok=True)
    file, make = RESULTS / f"{kind}.jsonl", {"steers": steer_trials, "presets": preset_trials}[kind]
    with scratch_home():
        asyncio.run(run_all(model, make(list(names)), file))
    rows = rows_of(file)
    closed = [row for row in rows if row["reasoning_end"] == "turn"]
    print(f"{sum(bool(row['answer'].strip()) for row in rows)} of {len(rows)} have an answer.")
    print(f"thinkchat closed the reasoning of {len(closed)}.")
    print("Words in a row that those copied from it:", sorted(row["copied"] for row in closed))


if __name__ == "__main__":
    main(*sys.argv[1:])
