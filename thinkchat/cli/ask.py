"""`thinkchat ask`: one saved turn."""

import json
import sys
from typing import Any

import click

from thinkchat.cli import console, options


@click.command("ask")
@click.argument("prompt", nargs=-1)
@click.option("--continue", "-c", "resume", is_flag=True, help="Extend the latest conversation.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object, with the figures.")
@options.backend
@options.prefill
@options.chat
def command(prompt: tuple[str, ...], resume: bool, as_json: bool, **values: Any) -> None:
    """Ask once: the answer goes to standard output, the reasoning to standard error.

    Piped input is added to PROMPT.
    """
    import asyncio

    from thinkchat.chat import figures
    from thinkchat.chat.session import Session
    from thinkchat.cli.streaming import run_turn
    from thinkchat.errors import ThinkchatError
    from thinkchat.store.conversations import Store

    choices = options.Choices(values)
    preset, text = choices.preset(), console.full_prompt(prompt)
    session = Session(Store(), choices.config, choices.defaults)
    if resume:
        choices.continue_latest(session)
    console.fetch_default_if_needed(session.settings.source)
    turn = asyncio.run(run_turn(session, text, preset, quiet=as_json))
    session.store.close()
    reply = turn.generation.reply
    if as_json:
        click.echo(json.dumps(figures.as_json(turn.message, session.conversation.id)))
    if reply.error or turn.unsaved:
        raise ThinkchatError(reply.error or turn.unsaved)
    if reply.finish == "cancelled":
        raise KeyboardInterrupt
    if ending := figures.ending(turn.message):
        hint = "" if reply.closed else " --budget N ends the reasoning in time for an answer."
        console.note(ending + hint)
    if sys.stderr.isatty() and not as_json:
        console.note(figures.summary(reply))
