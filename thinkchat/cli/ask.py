"""`thinkchat ask`: one turn, for a script."""

import gc
import json
import sys
from typing import TYPE_CHECKING, Any

import click

from thinkchat.cli import console, options
from thinkchat.support.errors import ThinkchatError
from thinkchat.support.files import MB, parse_json, read_text, user_path
from thinkchat.support.text import counted

if TYPE_CHECKING:
    from thinkchat.chat.live import LiveReply
    from thinkchat.core.node import Node

# Imports would set off many collections, which find little. A short turn then needs none.
_COLLECT_AFTER = 200_000


@click.command("ask")
@click.argument("prompt", nargs=-1)
@options.files
@click.option(
    "--schema", type=click.Path(), metavar="FILE", help="Hold the answer to a JSON schema."
)
@click.option("--code", is_flag=True, help="Print only the answer's code.")
@click.option("--no-save", is_flag=True, help="Store nothing.")
@options.resuming
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object, with the figures.")
@options.tools
@options.backend
@options.prefill
@options.chat
def ask_command(
    prompt: tuple[str, ...],
    files: tuple[str, ...],
    schema: str | None,
    code: bool,
    as_json: bool,
    **values: Any,
) -> None:
    """Ask once: the answer goes to standard output, the reasoning to standard error.

    Piped input is added to PROMPT.
    """
    gc.set_threshold(_COLLECT_AFTER)
    import asyncio

    from thinkchat.cli.streaming import run_turn
    from thinkchat.core import figures

    if code and (schema or as_json):
        raise click.UsageError("--code cannot go with --schema or --json.")
    choices, wanted = options.Choices(values), _read_schema(schema) if schema else None
    preset, message = choices.preset(default=True), console.message(prompt, files)
    workspace = choices.workspace(keep_settings=False)
    session = workspace.current
    session.schema, session.fleeting = wanted, True
    console.fetch_default_if_needed(session.settings.source)
    try:
        turn = asyncio.run(run_turn(workspace, message, preset, quiet=as_json, hold_answer=code))
    finally:
        workspace.store.close()
    live = turn.last
    if as_json:
        kept = session.id if session.saved and workspace.store.lasting else None
        click.echo(json.dumps(figures.as_json(live.node, kept) | {"calls": turn.calls}))
    _report(live, quiet=as_json)
    if turn.interrupted.is_set() and live.node.calls:
        raise KeyboardInterrupt
    if turn.problem:
        raise ThinkchatError(turn.problem)
    if (code or schema) and (live.so_far.reply.finish != "stop" or live.node.unanswered):
        raise ThinkchatError(f"The reply holds no whole {'code' if code else 'JSON value'}.")
    if code:
        console.write(_code_of(live.node) + "\n")


def _read_schema(name: str) -> dict[str, Any]:
    """Also in the wrapper that OpenAI's API puts around one."""
    match parse_json(read_text(user_path(name), MB), name):
        case {"json_schema": {"schema": dict(schema)}} | {"name": str(), "schema": dict(schema)}:
            return schema
        case dict(schema) if schema.keys() & {"type", "properties", "$ref", "enum", "const"} or any(
            key.endswith("Of") for key in schema
        ):
            return schema
    raise ThinkchatError(f'{name} is not a JSON schema. One looks like {{"type": "object", …}}.')


def _code_of(reply: "Node") -> str:
    """The longest block, as others tend to show its use. An answer with none is taken as code."""
    from thinkchat.support.fences import code_blocks

    blocks = [block.code for block in code_blocks(reply.content)]
    if len(blocks) > 1:
        console.note(f"The answer has {counted(len(blocks), 'code block')}. This is the longest.")
    elif not blocks:
        console.note("The answer has no code block, so this is all of it.")
    return max(blocks, key=len, default=reply.content.strip("\n"))


def _report(live: "LiveReply", quiet: bool) -> None:
    """Say on standard error how the reply ended. Raises if it failed."""
    from thinkchat.core import figures

    reply, verbose = live.so_far.reply, sys.stderr.isatty() and not quiet
    if reply.probes and not quiet:
        marks = (
            f"{mark.answer} ({mark.confidence}) at token {mark.probe.at}"
            for mark in figures.marks_of(reply)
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
