"""`thinkchat doctor`: what is set up, what is wrong and, with --live, what really works."""

import json
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import click

from thinkchat.cli import console, options
from thinkchat.support import records
from thinkchat.support.errors import ThinkchatError
from thinkchat.support.text import counted, visible

if TYPE_CHECKING:
    from thinkchat.doctor.checkup import CheckResult
    from thinkchat.doctor.diagnosis import Diagnosis, Observation

_TOPIC_WIDTH, _OUTCOME_WIDTH = 10, 15


class _Report:
    """Prints each line as it comes, or keeps them all for one JSON object."""

    def __init__(self, diagnosis: "Diagnosis", as_json: bool) -> None:
        self._discreet, self._as_json = diagnosis.discreet, as_json
        self._setup: list[Observation] = []
        self._live: list[CheckResult] = []

    @property
    def problems(self) -> int:
        failures = [found for found in self._live if found.outcome == "fails"]
        return sum(seen.problem for seen in self._setup) + len(failures)

    def add_observation(self, seen: "Observation") -> None:
        self._setup.append(seen)
        self._print(f"{'!' if seen.problem else ' '} {seen.topic:{_TOPIC_WIDTH}} {seen.text}")

    def add_finding(self, found: "CheckResult") -> None:
        if not self._live:
            self._print("")
        self._live.append(found)
        mark = "!" if found.outcome == "fails" else " "
        start = f"{mark} {found.check:{_TOPIC_WIDTH}} {found.outcome:{_OUTCOME_WIDTH}} "
        self._print(start + found.detail)
        if found.outcome != "works":
            notices = (notice for reply in found.replies for notice in reply.notices)
            for line in filter(None, dict.fromkeys([*notices, found.remedy])):
                self._print(" " * len(start) + line)

    def _print(self, line: str) -> None:
        if not self._as_json:
            console.write(visible(self._discreet(line)) + "\n")

    def as_json(self, live: bool) -> str:
        report = {"setup": self._setup, "live": self._live if live else None}
        return json.dumps(
            self._hidden(records.dump(report)) | {"problems": self.problems}, indent=2
        )

    def _hidden(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._hidden(inner) for key, inner in value.items()}
        if isinstance(value, list | tuple):
            return [self._hidden(inner) for inner in value]
        return self._discreet(value) if isinstance(value, str) else value


async def _check_live(diagnosis: "Diagnosis", report: _Report) -> None:
    async for finding in diagnosis.live_findings():
        report.add_finding(finding)


@click.command("doctor")
@click.option("--live", is_flag=True, help="Also try prefills, the cache and the rest for real.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@options.backend
@options.history
def doctor_command(live: bool, as_json: bool, **values: Any) -> None:
    """Report the folders, the engine's build, the model, its dialect and the server's route.

    --live sends about ten short requests, and stores nothing. The report holds no key and no home
    folder, so it can be pasted into a bug report.
    """
    import asyncio

    from thinkchat.doctor.diagnosis import Diagnosis

    diagnosis = Diagnosis(options.Choices(values))
    report = _Report(diagnosis, as_json)
    for observation in diagnosis.observations():
        report.add_observation(observation)
    if live:
        if source := diagnosis.runnable_source:
            with suppress(ThinkchatError):  # The first check meets the same failure, and names it.
                console.fetch_default_if_needed(source)
        asyncio.run(_check_live(diagnosis, report))
    if as_json:
        click.echo(report.as_json(live))
    if report.problems:
        where = "" if as_json else ", marked with !"
        raise ThinkchatError(f"{counted(report.problems, 'problem')}{where}.")
