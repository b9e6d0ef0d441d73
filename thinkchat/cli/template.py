"""`thinkchat template` and `drift`: finding and fixing what breaks the cache.

The template comes from a file, a GGUF, a pulled model or a server.
"""

import json
import os
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from thinkchat.cli import options
from thinkchat.cli.console import note
from thinkchat.core.config import load_config
from thinkchat.core.settings import HistoryMode, Source
from thinkchat.support.errors import ThinkchatError
from thinkchat.support.records import dump
from thinkchat.support.text import CHARS_PER_TOKEN, visible

if TYPE_CHECKING:
    from thinkchat.core.reply import Miss
    from thinkchat.drift.check import Outcome, Report
    from thinkchat.drift.replay import Finding
    from thinkchat.prompt.template import Template

_FILE = click.Path(path_type=Path, readable=False)
_MISS_KEYS = ("cause", "explanation", "offset", "before", "was", "now")
_TEMPLATE_OPTIONS = {
    "llama-server": "--jinja --chat-template-file fixed.jinja",
    "vLLM": "--chat-template fixed.jinja",
    "SGLang": "--chat-template fixed.jinja",
}
# Stand-ins where nothing says what these tokens are; drift does not depend on them.
_BOS, _EOS = "<s>", "</s>"

_server_options = options.group(
    click.option("--url", help="Take the template from the server at this base URL."),
    click.option("--profile", help="Take the template from a server in the config file."),
    click.option("--model", "-m", help="The server's model, where it has several."),
    options.dialect,
)


@click.group("template")
def template_command() -> None:
    """Find out whether a chat template breaks the cache, and patch it."""


@template_command.command()
@click.argument("file", type=_FILE, required=False)
@_server_options
@options.json_flag
@click.option("--strict", is_flag=True, help="Exit with status 1 if the template drifts.")
def check(file: Path | None, as_json: bool, strict: bool, **server: Any) -> None:
    """Report where the prompts of a template drift. FILE is Jinja, a GGUF or a model's name."""
    from thinkchat.drift.check import chat_misses, check_template

    template, _ = _named_template(file, Source(**server))
    report, misses = check_template(template), chat_misses(template)
    if as_json:
        click.echo(json.dumps(_as_data(template, report, misses)))
    else:
        verdicts = [f"{template.name}: {_verdict(report)}", *_in_our_chat(report, misses)]
        click.echo(visible("\n".join([*verdicts, "", *_details(report)])))
    if strict and not report.stable:
        raise ThinkchatError(f"{template.name} drifts.")


@template_command.command()
@click.argument("file", type=_FILE, required=False)
@_server_options
@click.option(
    "--patch",
    type=click.Choice(["stable", "one-line"]),
    default="stable",
    show_default=True,
    help="one-line is the widely shared Qwen3 patch, which leaves most drift in place.",
)
def fix(file: Path | None, patch: str, **server: Any) -> None:
    """Print a patched template, and a report on standard error. FILE is Jinja text or a GGUF."""
    from thinkchat.drift.fix import fix_one_line, fix_template

    template, kind = _named_template(file, Source(**server))
    result = fix_one_line(template) if patch == "one-line" else fix_template(template)
    source = result.template.source
    # Bytes, so that neither click nor the locale alters what goes into a file.
    click.echo(visible(source) if sys.stdout.isatty() else source.encode(), nl=False)

    lines = [f"{template.name}: {_verdict(result.before)}"]
    if not result.patches:
        lines.append("It needs no patch, and is printed unchanged.")
    else:
        for applied in result.patches:
            lines += ["", f"Patch: {applied.summary}.", f"For the model: {applied.effect}"]
        lines += ["", "No model was run: the effect on its answers is not measured."]
        lines += ["", f"After the patch: {_verdict(result.after)}", "", *_details(result.after)]
        if kind:
            lines += ["", *_how_to_use(kind)]
    note("\n".join(lines))


def _how_to_use(server: str) -> list[str]:
    flags = _TEMPLATE_OPTIONS.get(server)
    lines = ["The server still runs its old template. Save the output as fixed.jinja, and then"]
    if flags:
        lines += [f"start {server} again with these options added:", f"    {flags}"]
    else:
        lines += [f"set it as the model's chat template in {server}."]
    return [*lines, "thinkchat itself can use it with no restart: --template fixed.jinja."]


def _excerpts(miss: "Miss") -> list[str]:
    """The text around a miss, quoted so that whitespace shows."""
    parts = (("after", miss.before), ("was", miss.was), ("now", miss.now))
    return [f"    {label:<6}{json.dumps(text, ensure_ascii=False)}" for label, text in parts]


def _verdict(report: "Report") -> str:
    if report.stable:
        return "stable. Each prompt extends the last when reasoning is passed back."
    return f"not stable. It drifts in: {', '.join(outcome.name for outcome in report.drifting)}."


def _in_our_chat(report: "Report", misses: "dict[HistoryMode, Miss | None]") -> list[str]:
    dialect = report.dialect
    lines = [dialect.unproven] if dialect.unproven else []
    if not (miss := misses["template"]):
        return [*lines, "thinkchat's own chat keeps the cache at a follow-up."]
    line = f"thinkchat's own chat reports a miss at a follow-up ({miss.cause})"
    if dialect.reasons and not dialect.field:
        line += ": this template has no field for reasoning, so the chat leaves old reasoning out"
    return [*lines, f"{line}." if misses["exact"] else f"{line}. --history exact avoids that."]


def _status(outcome: "Outcome") -> str:
    if outcome.not_run:
        return "not run"
    return "extends" if outcome.extends else "warning" if outcome.warning else "drifts"


def _details(report: "Report") -> list[str]:
    lines = [
        f"{'':<24}{'characters lost at a':>24}",
        f"{'scenario':<15}{'result':<9}{'tool step':>12}{'follow-up':>12}  conversation",
    ]
    for outcome in report.outcomes:
        step, question = (f"{outcome.most_lost(role):,}" for role in ("tool", "user"))
        step = step if outcome.name.startswith("tools") and not outcome.not_run else "-"
        question = "-" if outcome.not_run else question
        about = (
            f"{outcome.description} ({outcome.not_run})" if outcome.not_run else outcome.description
        )
        lines.append(f"{outcome.name:<15}{_status(outcome):<9}{step:>12}{question:>12}  {about}")
    if report.dialect.reasons and not report.dialect.field:
        lines += ["", "This template has no field for reasoning: it was passed back in `content`."]

    by_cause: dict[str, tuple[Miss, list[str]]] = {}
    for outcome in report.outcomes:
        for cause, miss in {drift.miss.cause: drift.miss for drift in outcome.drifts[::-1]}.items():
            by_cause.setdefault(cause, (miss, []))[1].append(outcome.name)
    for cause, (miss, names) in by_cause.items():
        lines += ["", f"{cause} ({', '.join(names)})", f"    {miss.explanation}", *_excerpts(miss)]
    return lines


def _as_data(
    template: "Template", report: "Report", misses: "dict[HistoryMode, Miss | None]"
) -> dict[str, Any]:
    scenarios = [
        {
            "name": outcome.name,
            "description": outcome.description,
            "status": _status(outcome),
            "extends": outcome.extends,
            "counts": not outcome.warning,
            "not_run": outcome.not_run,
            "drifts": [
                {"request": drift.request, "after": drift.after, "characters_lost": drift.lost}
                | {key: getattr(drift.miss, key) for key in _MISS_KEYS}
                for drift in outcome.drifts
            ],
        }
        for outcome in report.outcomes
    ]
    return {
        "stable": report.stable,
        "fingerprint": template.fingerprint,
        "reasoning": report.dialect.reasons,
        "unproven": report.dialect.unproven,
        "chat": {mode: miss and miss.cause for mode, miss in misses.items()},
        "scenarios": scenarios,
    }


@click.command("drift")
@click.argument("file", type=_FILE)
@click.option(
    "--template",
    type=_FILE,
    metavar="FILE",
    help="The server's chat template, as Jinja text or a GGUF. Without it, only the client's own "
    "changes are found.",
)
@_server_options
@click.option(
    "--one-conversation", is_flag=True, help="Compare each request with the one just before it."
)
@options.json_flag
def drift_command(
    file: Path, template: Path | None, one_conversation: bool, as_json: bool, **server: Any
) -> None:
    """Show where each request in a JSON Lines log of chat requests breaks the cache."""
    from thinkchat.drift.replay import replay
    from thinkchat.drift.requestlog import RequestLog

    source, found = Source(**server), None
    if template or source.remote or source.model:
        found, _ = _named_template(template, source, "--template")
    log = RequestLog(file)
    findings = list(replay(log, found, one_conversation=one_conversation))
    if log.cut_line:
        note(f"{file}, line {log.cut_line}: the last line is cut off, and was left out.")
    conversations = max(finding.conversation for finding in findings)
    misses = [finding.miss for finding in findings if finding.miss]
    tokens = sum(miss.tokens_lost or 0 for miss in misses)
    if as_json:
        summary = {
            "requests": len(findings),
            "conversations": conversations,
            "misses": len(misses),
            "characters_lost": sum(finding.lost for finding in findings),
            "tokens_lost": tokens,
            "estimated": True,
        }
        report = {"rendered": found is not None, "requests": dump(findings), "summary": summary}
        click.echo(json.dumps(report))
        return

    lines = [line for finding in findings for line in _describe(finding)]
    counts = f"Requests: {len(findings):,}. Conversations: {conversations:,}."
    lines += ["", f"{counts} Misses: {len(misses):,}."]
    if misses:
        lines[-1] += (
            f" Tokens lost: about {tokens:,}, estimated at {CHARS_PER_TOKEN} characters each."
        )
    if not found:
        lines.append("Only the messages were compared. Add --template to see the template's drift.")
    click.echo(visible("\n".join(lines)))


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
        *_excerpts(miss),
    ]


def _named_template(
    file: Path | None, source: Source, file_label: str = "FILE"
) -> "tuple[Template, str | None]":
    """The template, and the kind of server that gave it. The config's server is no default."""
    if file and source.remote:
        option = "--url" if source.url else "--profile"
        raise click.UsageError(f"{file_label} and {option} each name a template. Give only one.")
    if source.model and not source.remote:
        raise click.UsageError(
            f"--model goes with --url or --profile. Give a local model as {file_label}."
        )
    if source.remote:
        import asyncio

        return asyncio.run(_from_server(source))
    if not file:
        raise click.UsageError("Name a template: FILE, --url or --profile.")
    return _from_file(file).configured(source), None


async def _from_server(source: Source) -> "tuple[Template, str]":
    from thinkchat.backends.remote.connection import Connection
    from thinkchat.backends.remote.endpoint import resolve
    from thinkchat.backends.remote.server import models_sentence, recognise
    from thinkchat.backends.remote.survey import ServerTemplate, survey

    connection = Connection(resolve(source, load_config()))
    try:
        server, cards = await recognise(connection)
        # Only a router has to load a model to show its template. Ollama would load one in vain.
        found = await survey(server, may_load=bool(server.query))
    finally:
        await connection.close()
    place = f"{server.kind.label} at {connection.endpoint.host}"
    if not found.template or isinstance(found.template, ServerTemplate):
        if cards and not {server.model, f"{server.model}:latest"} & cards.keys():
            raise ThinkchatError(
                f"{place} has no model {server.model}. {models_sentence(connection, cards)}"
            )
        raise ThinkchatError(
            f"{place} does not give a Jinja chat template for {server.model}. "
            "Name the model's GGUF or its chat_template.jinja instead."
        )
    named = connection.endpoint.template_source
    template = replace(found.template.configured(named), name=f"The template of {place}")
    if not (template.bos or template.eos):
        template = replace(template, bos=_BOS, eos=_EOS)
    return template, server.kind.label


def _from_file(path: Path) -> "Template":
    from thinkchat.models import catalogue
    from thinkchat.prompt.template import Template

    if not os.path.lexists(path):
        with suppress(ThinkchatError):  # Reading it as a file names the cause.
            path = catalogue.resolve(str(path))
    if not _is_gguf(path):
        return Template.from_file(path, _BOS, _EOS)
    from thinkchat.models.header import read_header

    header = read_header(path)
    if not header.chat_template:
        raise ThinkchatError(f"{path} has no chat template.")
    name = f"The template of {path.name}"
    return Template(
        header.chat_template, name, header.bos_token, header.eos_token, pad=header.pad_token
    )


def _is_gguf(path: Path) -> bool:
    if path.suffix.lower() == ".gguf":
        return True
    with suppress(OSError):  # Reading it as text names the cause.
        if path.is_file():  # Peeking would eat the start of a pipe.
            with path.open("rb") as file:
                return file.read(4) == b"GGUF"
    return False
