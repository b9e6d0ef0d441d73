"""`thinkchat ask`: one saved turn."""

import json
import sys
from typing import Any

import click

from thinkchat.cli import console, options
from thinkchat.support.errors import ThinkchatError


@click.command("ask")
@click.argument("prompt", nargs=-1)
@options.resuming
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object, with the figures.")
@options.backend
@options.prefill
@options.chat
def ask_command(prompt: tuple[str, ...], as_json: bool, **values: Any) -> None:
    """Ask once: the answer goes to standard output, the reasoning to standard error.

    Piped input is added to PROMPT.
    """
    import asyncio

    from thinkchat.cli.streaming import run_turn
    from thinkchat.core import figures
    from thinkchat.core.figures import marks_of

    choices = options.Choices(values)
    preset, text = choices.preset(default=True), console.full_prompt(prompt)
    workspace = choices.workspace(keep_settings=False)
    console.fetch_default_if_needed(workspace.current.settings.source)
    try:
        live = asyncio.run(run_turn(workspace, text, preset, quiet=as_json))
    finally:
        workspace.store.close()
    reply = live.so_far.reply
    if as_json:
        session = workspace.current
        click.echo(json.dumps(figures.as_json(live.node, session.id if session.saved else None)))
    verbose = sys.stderr.isatty() and not as_json
    if reply.probes and not as_json:
        marks = (
            f"{mark.answer} ({mark.confidence}) at token {mark.probe.at}"
            for mark in marks_of(reply)
        )
        cost = figures.count(reply.usage, "probed")
        console.note(f"Probes on the way: {', '.join(marks)}. The probes cost {cost} tokens.")
        if reply.reasoning_end == "sure":
            console.note("The thought was wrapped up on the last probe.")
    if reply.miss and verbose:
        console.note(figures.miss_summary(reply.miss))
    if reply.error or live.unsaved:
        raise ThinkchatError(reply.error or live.unsaved)
    if reply.finish == "cancelled":
        raise KeyboardInterrupt
    if ending := figures.ending(live.node):
        if reply.finish == "length" and not reply.closed:
            ending += " --budget N ends the reasoning in time for an answer."
        console.note(ending)
    if verbose:
        console.note(figures.summary(reply))
