"""An experiment's plan and results, kept in a JSON Lines file that grows as they come."""

import json
import os
import threading
import time
import zlib
from dataclasses import dataclass, field, replace
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from thinkchat.core.config import folder
from thinkchat.core.node import Node
from thinkchat.core.prefill import BASELINE, Preset
from thinkchat.core.reply import ReasoningEnd, Reply
from thinkchat.core.settings import SEEDS, Settings
from thinkchat.judge.checks import CHECK, Case, Judgement, check_text, read_reply
from thinkchat.lab import migrations
from thinkchat.support import records
from thinkchat.support.errors import ThinkchatError
from thinkchat.support.files import parse_json, user_path, write_text
from thinkchat.support.records import Record

FIRST_SEED = 1
ExperimentKind = Literal["compare", "sweep", "budgets", "lock-in", "tune"]
Origin = Literal["thought", "solution"]
Key = tuple[int, int, int]  # A run's case, repeat and arm, each counted from 0.
_TABLES = "flaws", "runs", "verdicts", "conclusions", "overrulings"  # In the order of a file.
_SAVING = threading.Lock()  # Flaws are added from a thread.


def case_seed(seed: int, prompt: str) -> int:
    """A case's own seed, which is the same wherever the case stands in its file.

    With one seed for all, every answer would start with the same random draw. For seed 1
    llama.cpp's is 0.997, which picks nearly the least likely token.
    """
    return zlib.crc32(json.dumps([seed, prompt]).encode()) % 2**31  # Some servers take no more.


class Fingerprints(Record, frozen=True):
    """Hashes of what the settings only name, to notice a change. None is unknown."""

    weights: str | None = None
    template: str | None = None
    server: str | None = None


class Plan(Record, frozen=True):
    """All that an experiment is to run, and the first line of its file.

    Lock-in corrupts each case's `origin`, and prefills up to `depth` steps past the flaw.
    `check` is the user's command, which judges in place of the cases' own checks.
    With `wrap_up`, a comparison's token limit is on the thought. A `fresh` experiment takes no run
    from another. Only the files of earlier releases lack `seed_per_case`.
    """

    kind: ExperimentKind
    title: str
    model: str
    settings: Settings
    cases: tuple[Case, ...]
    presets: tuple[Preset, ...] = ()
    repeats: int = 1
    version: int = migrations.VERSION
    fingerprints: Fingerprints = Fingerprints()
    budgets: tuple[int | None, ...] = ()
    origin: Origin | None = None
    depth: int = 0
    check: str | None = None
    wrap_up: bool = False
    fresh: bool = False
    seed_per_case: bool = True

    @property
    def has_code(self) -> bool:
        return any(map(self.runs_code, range(len(self.cases))))

    def wanted(self, case: int) -> str:
        """The value that a reply must conclude, if there is one."""
        own = self.cases[case]
        value = own.answer or (own.expect if self.kind == "sweep" else None)
        return value if value and not self.check else ""

    def runs_code(self, case: int) -> bool:
        return bool(self.check or self.cases[case].tests)

    def preset(self, arm: int) -> Preset:
        """Where the arms are presets, the first is the baseline."""
        return self.presets[arm - 1] if arm else BASELINE

    def label(self, arm: int) -> str:
        return self.preset(arm).label

    @property
    def name(self) -> str:
        return f"{self.kind}: {self.title}"

    @property
    def token_limit(self) -> int | None:
        return self.settings.sampling.max_tokens

    def seed(self, repeat: int) -> int:
        first = self.settings.sampling.seed
        return ((FIRST_SEED if first is None else first) + repeat) % SEEDS

    def settings_for(self, case: int, repeat: int) -> Settings:
        system, settings, seed = self.cases[case].system, self.settings, self.seed(repeat)
        if self.seed_per_case:
            seed = case_seed(seed, self.cases[case].prompt)
        return settings.replace(
            system=settings.system if system is None else system,
            sampling=settings.sampling.replace(seed=seed),
        )

    @property
    def design(self) -> "Plan":
        """What was asked for: the same on another day, device or release, or with other checks."""
        source = self.settings.source.replace(threads=None, gpu_layers=None)
        return self.replace(
            title="",
            model="",
            settings=self.settings.replace(day=date.min, source=source),
            cases=tuple(case.unchecked for case in self.cases),
            check=None,
            fresh=False,
            version=0,
            fingerprints=Fingerprints(),
        )


class ForkPoint(Record, frozen=True):
    """Where another arm's rules would have ended this run's thought, and the cost so far.

    With no `cause`, they never would. `held` had been written, but the parser was holding it back.
    """

    arm: int
    cause: ReasoningEnd | None = None
    offset: int = 0
    held: str = ""
    tokens: int = 0
    probes: int = 0
    probed: int = 0
    seconds: float | None = 0.0
    line: str = ""  # That ends the thought there.


class Run(Record, frozen=True, tag="run"):
    """One saved reply: to a case, with the seed of a repeat, under the prefill of an arm.

    `reused` counts the tokens of it that were generated for another run. If that was in another
    experiment, `source` names its file, and the times are not comparable with this one's.
    """

    case: int
    repeat: int
    arm: int
    message: Node
    leaked: bool = False
    fork_points: tuple[ForkPoint, ...] = ()
    reused: int = 0
    source: str | None = None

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
        usage, exits = self.reply.usage, self.reply.preset.exit_when_sure is not None
        if self.failed or usage.generated is None:
            return None
        return usage.generated + usage.probed if exits else usage.generated

    @property
    def tokens_estimated(self) -> bool:
        return "generated" in self.reply.usage.estimated


class Flaw(Record, frozen=True, tag="flaw"):
    """The prefills of a case, by the steps past the flaw. There are none if it has no flaw."""

    case: int
    repeat: int
    flawed: tuple[str, ...]
    sound: tuple[str, ...]
    wrong_answer: str = ""


class _AboutRun(Record, frozen=True):
    """What was found out about a run. It is kept, so opening an experiment runs nothing."""

    case: int
    repeat: int
    arm: int

    @property
    def key(self) -> Key:
        return self.case, self.repeat, self.arm


class CodeVerdict(_AboutRun, frozen=True, tag="verdict"):
    """What came of running a reply's code, or the check."""

    passed: bool
    reason: str
    isolated: bool


class Conclusion(_AboutRun, frozen=True, tag="conclusion"):
    """What the model says that an unread reply concluded. It is empty if that was nothing."""

    text: str
    tokens: int = 0


class Overruling(_AboutRun, frozen=True, tag="overruling"):
    """The user's own verdict. With None, the judge's holds again."""

    passed: bool | None


Result = Run | Flaw | CodeVerdict | Conclusion | Overruling
_TAGGED: dict[str, type[Result]] = {
    "flaw": Flaw,
    "verdict": CodeVerdict,
    "conclusion": Conclusion,
    "overruling": Overruling,
}


@dataclass
class Experiment:
    """A plan with the results so far. `add` also saves each to the file.

    `needs_rewrite`: the file is of an older version or ends in a torn line, so that nothing can be
    appended to it. Opening an experiment never writes.
    """

    path: Path
    plan: Plan
    runs: dict[Key, Run] = field(default_factory=dict)
    flaws: dict[tuple[int, int], Flaw] = field(default_factory=dict)
    verdicts: dict[Key, CodeVerdict] = field(default_factory=dict)
    conclusions: dict[Key, Conclusion] = field(default_factory=dict)
    overrulings: dict[Key, Overruling] = field(default_factory=dict)
    needs_rewrite: bool = False

    def has(self, key: Key) -> bool:
        """A run that failed is tried again on resuming."""
        return key in self.runs and not self.runs[key].failed

    @property
    def done(self) -> int:
        return sum(not run.failed for run in self.runs.values())

    @cached_property
    def has_conversations(self) -> bool:
        return any(case.history or case.system is not None for case in self.plan.cases)

    def in_order(self) -> list[Run]:
        return [run for _, run in sorted(self.runs.items())]

    def prompt(self, run: Run) -> str:
        return self.plan.cases[run.case].prompt

    def problem(self, run: Run) -> str:
        return self.plan.cases[run.case].problem

    def overrule(self, key: Key, passed: bool | None) -> None:
        """Saves the user's verdict on a run. None gives the run back to the judge."""
        if not self.has(key):
            raise ThinkchatError("That run has no reply to judge.")
        self.add(Overruling(*key, passed))

    def overruled(self, run: Run) -> bool | None:
        return self.overrulings[run.key].passed if run.key in self.overrulings else None

    def judgement(self, run: Run) -> Judgement:
        """The run's verdict. Blocks while the judge reads an answer for the first time."""
        found, passed = self._judges_own(run), self.overruled(run)
        if passed is None:
            return found
        reason = f"overruled; the judge's verdict was {CHECK[found.passed]}"
        return Judgement(passed, reason, found.concluded, by="user")

    def _judges_own(self, run: Run) -> Judgement:
        if run.reply.finish != "stop":
            return Judgement(None, "the reply did not finish")
        read = Judgement(True)
        if not self.plan.check:
            read = check_text(self.plan.cases[run.case], run.message.content, self.stated(run))
        if not self.plan.runs_code(run.case):
            return read
        if not (ran := self.verdicts.get(run.key)):
            return Judgement(None, "the code has yet to be run", unread=True)
        return read if ran.passed else Judgement(False, ran.reason, read.concluded)

    def stated(self, run: Run) -> str:
        return self.conclusions[run.key].text if run.key in self.conclusions else ""

    def is_unasked(self, run: Run) -> bool:
        """Whether it is an unread reply that the model has yet to be asked about. Blocks."""
        wanted, text = self.plan.wanted(run.case), run.message.content
        if (
            run.key in self.conclusions
            or run.reply.finish != "stop"
            or not (wanted and text.strip())
        ):
            return False
        return read_reply(self.plan.cases[run.case], text, wanted).right is None

    def unasked(self) -> list[Run]:
        return list(filter(self.is_unasked, self.in_order()))

    def awaits_verdict(self, run: Run) -> bool:
        """Whether it is a finished reply whose code has yet to be run."""
        is_due = self.plan.runs_code(run.case) and run.reply.finish == "stop"
        return is_due and run.key not in self.verdicts

    @property
    def awaiting_verdict(self) -> list[Run]:
        return list(filter(self.awaits_verdict, self.runs.values()))

    def copy(self) -> "Experiment":
        """For a thread to read while runs are being added."""
        tables: dict[str, Any] = {name: dict(getattr(self, name)) for name in _TABLES}
        return replace(self, **tables)

    def add(self, result: Result) -> None:
        with _SAVING:
            self._remember(result)
            if self.needs_rewrite:
                self._rewrite()
            else:
                self._append(result)

    def _remember(self, result: Result) -> None:
        if isinstance(result, Run):
            self.runs[result.key] = result
            for table in (self.verdicts, self.conclusions, self.overrulings):
                table.pop(result.key, None)  # It was about a reply that has been replaced.
        elif isinstance(result, CodeVerdict):
            self.verdicts[result.key] = result
        elif isinstance(result, Conclusion):
            self.conclusions[result.key] = result
        elif isinstance(result, Overruling):
            self.overrulings[result.key] = result
        else:
            self.flaws[result.case, result.repeat] = result

    def _append(self, result: Result) -> None:
        try:
            with self.path.open("a", encoding="utf-8") as file:
                file.write("\n" + json.dumps(records.dump(result)))
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            self.needs_rewrite = True
            raise ThinkchatError(f"Cannot write {self.path}: {error.strerror}.") from None

    def _rewrite(self) -> None:
        """The old file stays until the new one is whole."""
        results = [result for name in _TABLES for result in getattr(self, name).values()]
        lines = records.dump([self.plan, *results])
        write_text(self.path, "\n".join(map(json.dumps, lines)))
        self.needs_rewrite = False

    @classmethod
    def create(cls, plan: Plan) -> "Experiment":
        stamp = time.strftime("%Y%m%d-%H%M%S") + f".{time.time_ns() // 1000 % 10**6:06}"
        experiment = cls(folder("data") / "experiments" / f"{stamp}-{plan.kind}.jsonl", plan)
        experiment._rewrite()
        return experiment


def saved_experiments() -> list[Path]:
    """Newest first."""
    return sorted((folder("data") / "experiments").glob("*.jsonl"), reverse=True)


def find_experiment(name: str) -> Path:
    """By its number among the saved ones, its file's name, or a path."""
    saved = saved_experiments()
    for number, path in enumerate(saved, 1):
        if name in (str(number), path.name, path.stem):
            return path
    if name.isdigit():
        raise ThinkchatError(f"There is no experiment {name}: {len(saved)} are saved.")
    return user_path(name)


def read_plan(path: Path) -> Plan:
    """The plan alone, with the version of its file."""
    try:
        with path.open("rb") as file:
            data = _parsed(file.readline())
        current = migrations.migrated(data, migrations.version_of(data))
        return records.load(Plan, {"seed_per_case": False} | current)
    except OSError as error:
        raise ThinkchatError(f"Cannot read {path}: {error.strerror}.") from None
    except ThinkchatError as error:
        raise ThinkchatError(f"The experiment {path} cannot be read: {error}.") from None


class _NotJson(ThinkchatError):
    """A line that is no JSON at all."""


def _parsed(line: bytes) -> Any:
    try:
        return parse_json(line.decode(), "")
    except (ThinkchatError, UnicodeDecodeError):
        raise _NotJson("it is not valid JSON") from None


def _result(line: bytes, plan: Plan) -> Result:
    data = migrations.migrated(_parsed(line), plan.version)
    tag = data.pop("type", None) if isinstance(data, dict) else None
    result = records.load(_TAGGED.get(str(tag), Run), data)
    if not (0 <= result.case < len(plan.cases) and 0 <= result.repeat < plan.repeats):
        raise ThinkchatError("the plan has no such case or repeat")
    return result


def open_experiment(path: Path) -> Experiment:
    """Raises if a run cannot be read. Only one that a kill cut short is left out, and run again."""
    plan = read_plan(path)
    current = plan.replace(version=migrations.VERSION)
    experiment = Experiment(path, current, needs_rewrite=plan != current)
    lines = path.read_bytes().rstrip().split(b"\n")
    for number, line in enumerate(lines[1:], 2):
        try:
            if line.strip():
                experiment._remember(_result(line, plan))
        except ThinkchatError as error:
            at_a_kill = number == len(lines) or migrations.is_old_tear(line, plan.version)
            if not (isinstance(error, _NotJson) and at_a_kill):
                raise ThinkchatError(
                    f"{path}, line {number}: this run cannot be read: {error}. Mend the line, or "
                    "delete it to have the run done again."
                ) from None
            experiment.needs_rewrite = True
    return experiment
