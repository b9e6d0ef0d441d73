"""`thinkchat doctor`: what is set up, what is wrong and, with --live, what really works."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import click

from thinkchat.cli import console, options
from thinkchat.support import records
from thinkchat.support.errors import ThinkchatError
from thinkchat.support.text import counted, visible

if TYPE_CHECKING:
    from thinkchat.doctor.diagnosis import Diagnosis
    from thinkchat.doctor.live import CheckResult

_TOPIC_WIDTH, _OUTCOME_WIDTH = 10, 15


def _hidden(value: Any, discreet: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: _hidden(inner, discreet) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_hidden(inner, discreet) for inner in value]
    return discreet(value) if isinstance(value, str) else value


async def _check_live(diagnosis: "Diagnosis", say: Callable[[str], None]) -> "list[CheckResult]":
    results: list[CheckResult] = []
    async for found in diagnosis.live_findings():
        if not results:
            say("")
        results.append(found)
        mark = "!" if found.outcome == "fails" else " "
        start = f"{mark} {found.check:{_TOPIC_WIDTH}} {found.outcome:{_OUTCOME_WIDTH}} "
        say(start + found.detail)
        if found.outcome != "works":
            notices = (notice for reply in found.replies for notice in reply.notices)
            for line in filter(None, dict.fromkeys([*notices, found.remedy])):
                say(" " * len(start) + line)
    return results


@click.command("doctor")
@click.option("--live", is_flag=True, help="Also try prefills, the cache and the rest for real.")
@options.json_flag
@options.backend
@options.history
def doctor_command(live: bool, as_json: bool, **values: Any) -> None:
    """Report the folders, the engine's build, the model, its dialect and the server's route.

    --live sends about ten short requests, and stores nothing. The report holds no key and no home
    folder, so it can be pasted into a bug report.
    """
    import asyncio

    from thinkchat.doctor.diagnosis import Diagnosis

    def say(line: str) -> None:
        if not as_json:
            console.write(visible(diagnosis.discreet(line)) + "\n")

    diagnosis = Diagnosis(options.Choices(values))
    setup, results = [], None
    for seen in diagnosis.observations():
        setup.append(seen)
        say(f"{'!' if seen.problem else ' '} {seen.topic:{_TOPIC_WIDTH}} {seen.text}")
    if live:
        if source := diagnosis.runnable_source:
            with suppress(ThinkchatError):  # The first check meets the same failure, and names it.
                console.fetch_default_if_needed(source)
        results = asyncio.run(_check_live(diagnosis, say))
    problems = sum(seen.problem for seen in setup)
    problems += sum(found.outcome == "fails" for found in results or ())
    if as_json:
        report = _hidden(records.dump({"setup": setup, "live": results}), diagnosis.discreet)
        click.echo(json.dumps(report | {"problems": problems}, indent=2))
    if problems:
        where = "" if as_json else ", marked with !"
        raise ThinkchatError(f"{counted(problems, 'problem')}{where}.")
