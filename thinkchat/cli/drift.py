"""`thinkchat drift`: cache misses in another client's log."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from thinkchat.cli.template import excerpts, say
from thinkchat.cli.template_source import find_template, server_options
from thinkchat.settings import Source

if TYPE_CHECKING:
    from thinkchat.drift.replay import Finding

_FILE = click.Path(path_type=Path, readable=False)


@click.command("drift")
@click.argument("file", type=_FILE)
@click.option(
    "--template",
    type=_FILE,
    metavar="FILE",
    help="The server's chat template, as Jinja text or a GGUF. Without it, only the client's own "
    "changes are found.",
)
@server_options
@click.option(
    "--one-conversation", is_flag=True, help="Compare each request with the one just before it."
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def command(
    file: Path, template: Path | None, one_conversation: bool, as_json: bool, **server: Any
) -> None:
    """Show where each request in a JSON Lines log of chat requests breaks the cache."""
    from thinkchat.drift.replay import replay
    from thinkchat.drift.requestlog import RequestLog
    from thinkchat.records import dump
    from thinkchat.text import CHARS_PER_TOKEN

    found, log = find_template(template, Source(**server), "--template"), RequestLog(file)
    findings = list(
        replay(log, found.template if found else None, one_conversation=one_conversation)
    )
    if log.cut_line:
        say([f"{file}, line {log.cut_line}: the last line is cut off, and was left out."], err=True)
    conversations = max(each.conversation for each in findings)
    misses = [each.miss for each in findings if each.miss]
    tokens = sum(miss.tokens_lost or 0 for miss in misses)
    if as_json:
        summary = {
            "requests": len(findings),
            "conversations": conversations,
            "misses": len(misses),
            "characters_lost": sum(each.lost for each in findings),
            "tokens_lost": tokens,
            "estimated": True,
        }
        rendered = found is not None
        click.echo(
            json.dumps({"rendered": rendered, "requests": dump(findings), "summary": summary})
        )
        return

    lines = [line for each in findings for line in _describe(each)]
    lines += [
        "",
        f"Requests: {len(findings):,}. Conversations: {conversations:,}. Misses: {len(misses):,}.",
    ]
    if misses:
        lines[-1] += (
            f" Tokens lost: about {tokens:,}, estimated at {CHARS_PER_TOKEN} characters each."
        )
    if not found:
        lines.append("Only the messages were compared. Add --template to see the template's drift.")
    say(lines)


def _describe(finding: "Finding") -> list[str]:
    head = (
        f"line {finding.line:<6}#{finding.conversation:<5}{finding.fingerprint}"
        f"{finding.size:>11,} characters  "
    )
    if not (earlier := finding.compared_with):
        return [head + ("first request" if finding.conversation == 1 else "new conversation")]
    if not (miss := finding.miss):
        return [f"{head}extends line {earlier}"]
    where = f" (message {finding.message})" if finding.message else ""
    return [
        f"{head}{miss.cause}{where}, against line {earlier}",
        f"    {miss.explanation}",
        f"    Diverges at character {miss.offset:,}; about {miss.tokens_lost:,} tokens lost.",
        *excerpts(miss),
    ]
