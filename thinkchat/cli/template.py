"""`thinkchat template` and `drift`: finding and fixing what breaks the cache."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from thinkchat.cli.template_source import FoundTemplate, find_template, server_options
from thinkchat.core.settings import HistoryMode, Source
from thinkchat.support.errors import ThinkchatError
from thinkchat.support.text import visible

if TYPE_CHECKING:
    from thinkchat.backends.remote.kinds import Kind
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


@click.group("template")
def template_command() -> None:
    """Find out whether a chat template breaks the cache, and patch it."""


@template_command.command()
@click.argument("file", type=_FILE, required=False)
@server_options
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@click.option("--strict", is_flag=True, help="Exit with status 1 if the template drifts.")
def check(file: Path | None, as_json: bool, strict: bool, **server: Any) -> None:
    """Report where the prompts of a template drift. FILE is Jinja, a GGUF or a model's name."""
    from thinkchat.drift.check import chat_misses, check_template

    template = _named_template(file, Source(**server)).template
    report, misses = check_template(template), chat_misses(template)
    if as_json:
        click.echo(json.dumps(_as_data(template, report, misses)))
    else:
        verdicts = [f"{template.name}: {_verdict(report)}", *_in_our_chat(report, misses)]
        say([*verdicts, "", *_details(report)])
    if strict and not report.stable:
        raise ThinkchatError(f"{template.name} drifts.")


@template_command.command()
@click.argument("file", type=_FILE, required=False)
@server_options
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

    found = _named_template(file, Source(**server))
    template = found.template
    result = fix_one_line(template) if patch == "one-line" else fix_template(template)
    source = result.template.source
    # Bytes, so that neither click nor the locale alters what goes into a file.
    click.echo(visible(source) if sys.stdout.isatty() else source.encode(), nl=False)

    lines = [f"{template.name}: {_verdict(result.before)}"]
    if not result.patches:
        lines.append("It needs no patch, and is printed unchanged.")
    else:
        for each in result.patches:
            lines += ["", f"Patch: {each.summary}.", f"For the model: {each.effect}"]
        lines += ["", "No model was run: the effect on its answers is not measured."]
        lines += ["", f"After the patch: {_verdict(result.after)}", "", *_details(result.after)]
        if found.server:
            lines += ["", *_how_to_use(found.server)]
    say(lines, err=True)


def _named_template(file: Path | None, source: Source) -> FoundTemplate:
    if not (found := find_template(file, source, "FILE")):
        raise click.UsageError("Name a template: FILE, --url or --profile.")
    return found


def _how_to_use(server: "Kind") -> list[str]:
    options = _TEMPLATE_OPTIONS.get(server.label)
    lines = ["The server still runs its old template. Save the output as fixed.jinja, and then"]
    if options:
        lines += [f"start {server.label} again with these options added:", f"    {options}"]
    else:
        lines += [f"set it as the model's chat template in {server.label}."]
    return [*lines, "thinkchat itself can use it with no restart: --template fixed.jinja."]


def say(lines: list[str], err: bool = False) -> None:
    click.echo(visible("\n".join(lines)), err=err)


def excerpts(miss: "Miss") -> list[str]:
    """Quoted, so that whitespace shows."""
    parts = (("after", miss.before), ("was", miss.was), ("now", miss.now))
    return [f"    {label:<6}{json.dumps(text, ensure_ascii=False)}" for label, text in parts]


def _verdict(report: "Report") -> str:
    if report.stable:
        return "stable. Each prompt extends the last when reasoning is passed back."
    return f"not stable. It drifts in: {', '.join(each.name for each in report.drifting)}."


def _in_our_chat(report: "Report", misses: "dict[HistoryMode, Miss | None]") -> list[str]:
    dialect = report.dialect
    lines = [dialect.unproven] if dialect.unproven else []
    if not (miss := misses["template"]):
        return [*lines, "thinkchat's own chat keeps the cache at a follow-up."]
    line = f"thinkchat's own chat reports a miss at a follow-up ({miss.cause})"
    if dialect.reasons and not dialect.field:
        line += ": this template has no field for reasoning, so the chat leaves old reasoning out"
    return [*lines, f"{line}." + " --history exact avoids that." * (not misses["exact"])]


def _status(outcome: "Outcome") -> str:
    if outcome.not_run:
        return "not run"
    return "extends" if outcome.extends else "warning" if outcome.warning else "drifts"


def _details(report: "Report") -> list[str]:
    lines = [
        f"{'':<24}{'characters lost at a':>24}",
        f"{'scenario':<15}{'result':<9}{'tool step':>12}{'follow-up':>12}  conversation",
    ]
    for each in report.outcomes:
        step, question = (f"{each.most_lost(role):,}" for role in ("tool", "user"))
        step = step if each.name.startswith("tools") and not each.not_run else "-"
        question = "-" if each.not_run else question
        note = f" ({each.not_run})" if each.not_run else ""
        lines.append(
            f"{each.name:<15}{_status(each):<9}{step:>12}{question:>12}  {each.description}{note}"
        )
    if report.dialect.reasons and not report.dialect.field:
        lines += ["", "This template has no field for reasoning: it was passed back in `content`."]

    by_cause: dict[str, tuple[Miss, list[str]]] = {}
    for each in report.outcomes:
        for cause, miss in {drift.miss.cause: drift.miss for drift in each.drifts[::-1]}.items():
            by_cause.setdefault(cause, (miss, []))[1].append(each.name)
    for cause, (miss, names) in by_cause.items():
        lines += ["", f"{cause} ({', '.join(names)})", f"    {miss.explanation}", *excerpts(miss)]
    return lines


def _as_data(
    template: "Template", report: "Report", misses: "dict[HistoryMode, Miss | None]"
) -> dict[str, Any]:
    scenarios = [
        {
            "name": each.name,
            "description": each.description,
            "status": _status(each),
            "extends": each.extends,
            "counts": not each.warning,
            "not_run": each.not_run,
            "drifts": [
                {"request": drift.request, "after": drift.after, "characters_lost": drift.lost}
                | {key: getattr(drift.miss, key) for key in _MISS_KEYS}
                for drift in each.drifts
            ],
        }
        for each in report.outcomes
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
@server_options
@click.option(
    "--one-conversation", is_flag=True, help="Compare each request with the one just before it."
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def drift_command(
    file: Path, template: Path | None, one_conversation: bool, as_json: bool, **server: Any
) -> None:
    """Show where each request in a JSON Lines log of chat requests breaks the cache."""
    from thinkchat.drift.replay import replay
    from thinkchat.drift.requestlog import RequestLog
    from thinkchat.support.records import dump
    from thinkchat.support.text import CHARS_PER_TOKEN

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
