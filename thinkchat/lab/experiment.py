"""An experiment's plan and results, kept in a JSON Lines file that grows as they come."""

import json
import os
import time
from dataclasses import dataclass, field, replace
from datetime import date
from pathlib import Path
from typing import Literal

from msgspec import structs

from thinkchat import records
from thinkchat.config import folder
from thinkchat.errors import ThinkchatError
from thinkchat.files import parse_json, write_text
from thinkchat.lab.cases import Case
from thinkchat.lab.checks import Judgement, judgement
from thinkchat.node import Node
from thinkchat.prefill import BASELINE, Preset
from thinkchat.records import Record
from thinkchat.reply import ReasoningEnd, Reply
from thinkchat.settings import SEEDS, Settings

VERSION, FIRST_SEED = 3, 1
Kind = Literal["compare", "sweep", "budgets", "lock-in", "tune"]
Origin = Literal["thought", "solution"]
Key = tuple[int, int, int]  # A run's case, repeat and arm, each counted from 0.


class Basis(Record, frozen=True):
    """Fingerprints of what the settings only name. None is unknown."""

    weights: str | None = None
    template: str | None = None
    server: str | None = None

    def changes(self, other: "Basis") -> list[str]:
        pairs = zip(structs.asdict(self).items(), structs.astuple(other), strict=True)
        return [name for (name, mine), theirs in pairs if mine and theirs and mine != theirs]


class Plan(Record, frozen=True):
    """Lock-in corrupts each case's `origin`, and prefills up to `depth` steps past the flaw."""

    kind: Kind
    title: str
    model: str
    settings: Settings
    cases: tuple[Case, ...]
    presets: tuple[Preset, ...] = ()
    repeats: int = 1
    version: int = VERSION
    basis: Basis = Basis()
    budgets: tuple[int | None, ...] = ()
    origin: Origin | None = None
    depth: int = 0

    def preset(self, arm: int) -> Preset:
        """Where the arms are presets, the first is the baseline."""
        return self.presets[arm - 1] if arm else BASELINE

    def seed(self, repeat: int) -> int:
        first = self.settings.sampling.seed
        return ((FIRST_SEED if first is None else first) + repeat) % SEEDS

    @property
    def design(self) -> "Plan":
        """What was asked for: the same on another day, device or release."""
        source = self.settings.source.replace(threads=None, gpu_layers=None)
        settings = self.settings.replace(day=date.min, source=source)
        return self.replace(title="", model="", settings=settings, version=0, basis=Basis())


class Cut(Record, frozen=True):
    """Where the rules of another arm would have ended this run's thought, and the cost so far.

    With no `cause`, they never would. `held` had been written, but the parser was holding it back.
    """

    arm: int
    cause: ReasoningEnd | None = None
    offset: int = 0
    held: str = ""
    tokens: int = 0
    probes: int = 0
    probed: int = 0
    seconds: float = 0.0


class Run(Record, frozen=True):
    """`reused` counts the tokens of its reply that were generated for another run."""

    case: int
    repeat: int
    arm: int
    message: Node
    leaked: bool = False
    cuts: tuple[Cut, ...] = ()
    reused: int = 0

    @property
    def key(self) -> Key:
        return self.case, self.repeat, self.arm

    @property
    def reply(self) -> Reply:
        return self.message.reply or Reply(finish="error")

    @property
    def failed(self) -> bool:
        return self.reply.finish == "error"

    @property
    def tokens(self) -> int | None:
        """What the reply costs under its own rules, which may call for probes."""
        usage, exits = self.reply.usage, self.reply.rules.exit_when_sure is not None
        return None if usage.generated is None else usage.generated + usage.probed * exits


class Flaw(Record, frozen=True):
    """The prefills of a case, by the steps past the flaw. There are none if it has no flaw."""

    case: int
    repeat: int
    flawed: tuple[str, ...]
    sound: tuple[str, ...]
    wrong_answer: str = ""


@dataclass
class Experiment:
    path: Path
    plan: Plan
    runs: dict[Key, Run] = field(default_factory=dict)
    flaws: dict[tuple[int, int], Flaw] = field(default_factory=dict)

    def has(self, key: Key) -> bool:
        """A run that failed is tried again on resuming."""
        return key in self.runs and not self.runs[key].failed

    @property
    def done(self) -> int:
        return sum(not run.failed for run in self.runs.values())

    def judgement(self, run: Run) -> Judgement:
        """Blocks while the judge reads an answer for the first time."""
        return judgement(self.plan.cases[run.case], run.message)

    def as_it_stands(self) -> "Experiment":
        """A copy that a thread can read while runs are being added."""
        return replace(self, runs=dict(self.runs), flaws=dict(self.flaws))

    def add(self, result: Run | Flaw) -> None:
        self._remember(result)
        try:
            with self.path.open("a", encoding="utf-8") as file:
                # The newline comes first, so that a line torn by a crash cannot spoil this one.
                file.write("\n" + json.dumps(records.dump(result)))
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise ThinkchatError(f"Cannot write {self.path}: {error.strerror}.") from None

    def _remember(self, result: Run | Flaw) -> None:
        if isinstance(result, Run):
            self.runs[result.key] = result
        else:
            self.flaws[result.case, result.repeat] = result

    @classmethod
    def create(cls, plan: Plan) -> "Experiment":
        stamp = time.strftime("%Y%m%d-%H%M%S") + f".{time.time_ns() // 1000 % 10**6:06}"
        path = folder("data") / "experiments" / f"{stamp}-{plan.kind}.jsonl"
        write_text(path, json.dumps(records.dump(plan)))
        return cls(path, plan)


def saved_experiments() -> list[Path]:
    """Newest first."""
    return sorted((folder("data") / "experiments").glob("*.jsonl"), reverse=True)


def read_plan(path: Path) -> Plan:
    try:
        with path.open(encoding="utf-8", errors="replace") as file:
            return records.load(Plan, parse_json(file.readline(), str(path)))
    except (records.RecordError, OSError) as error:
        raise ThinkchatError(f"{path} is not an experiment that can be read: {error}.") from None


def open_experiment(path: Path) -> Experiment:
    experiment = Experiment(path, read_plan(path))
    for line in path.read_text(encoding="utf-8", errors="replace").split("\n")[1:]:
        result: Run | Flaw
        try:
            data = parse_json(line, str(path))
            is_flaw = isinstance(data, dict) and "flawed" in data
            result = records.load(Flaw, data) if is_flaw else records.load(Run, data)
        except ThinkchatError:
            continue  # Torn by a crash: that run is done again.
        if 0 <= result.case < len(experiment.plan.cases):
            experiment._remember(result)
    return experiment
