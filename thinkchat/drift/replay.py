"""Finding where each request of a log departs from the one that it continues."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from thinkchat.drift.diagnose import blame_template, diagnose, with_cause
from thinkchat.drift.lineage import Lineage
from thinkchat.drift.listing import LISTING, list_message, list_tools
from thinkchat.drift.prompts import listed, rendered
from thinkchat.drift.requestlog import LoggedRequest
from thinkchat.openai import SYSTEM_ROLES, Json, text_of
from thinkchat.prompt.derive import derive_dialect
from thinkchat.prompt.template import Template, fingerprint
from thinkchat.reply import Miss
from thinkchat.text import CHARS_PER_TOKEN

_PREFIX_CAUSES = ("system text changed", "message edited", "prompt changed", "text moved")


@dataclass(frozen=True)
class Finding:
    """Sizes count characters. `message` is the first that differs, from 1, if any does.

    `compared_with` is a line of the log, and None where a conversation starts.
    """

    line: int
    conversation: int
    compared_with: int | None
    messages: int
    fingerprint: str
    size: int
    reused: int
    lost: int = 0
    message: int | None = None
    miss: Miss | None = None


@dataclass(frozen=True)
class _Trace:
    """What a later request needs of this one. Hashes stand for texts, to keep a long log small."""

    conversation: int
    cached: str
    turns: tuple[int, ...]
    reply: int | None
    tools: int
    variables: Json


def replay(
    requests: Iterable[LoggedRequest], template: Template | None, *, one_conversation: bool = False
) -> Iterator[Finding]:
    """With no template a plain listing stands for the prompt: only the client's changes show."""
    dialect = derive_dialect(template) if template else LISTING
    lineage = Lineage()
    traces: dict[int, _Trace] = {}
    conversations = 0
    for request in requests:
        parent = next(reversed(traces), None) if one_conversation else lineage.add(request)
        last = traces[parent] if parent else None
        conversations += last is None
        entries = [list_message(message) for message in request.turns]
        texts = rendered(request, template, dialect) if template else listed(request, entries)
        prompt, cached = texts.prompt, last.cached if last else ""
        trace = traces[request.line] = _Trace(
            last.conversation if last else conversations,
            texts.cached,
            tuple(map(hash, entries)),
            hash(list_message(request.reply)) if request.reply and not request.prefill else None,
            hash(list_tools(request.tools)),
            request.variables,
        )
        finding = Finding(
            request.line,
            trace.conversation,
            parent,
            len(request.messages),
            fingerprint(prompt),
            len(prompt),
            len(cached),
        )
        miss = diagnose(cached, prompt, dialect, system_end=_system_end(request, prompt))
        if last and miss:
            changed, lost = _first_changed(last, trace), len(cached) - miss.offset
            if last.tools != trace.tools and miss.cause in _PREFIX_CAUSES:
                miss = with_cause(miss, "tools changed")
            elif template and changed is None and _only_grew(last, trace):
                miss = blame_template(miss)
            miss = miss.replace(tokens_lost=-(-lost // CHARS_PER_TOKEN), estimated=True)
            finding = replace(finding, reused=miss.offset, lost=lost, message=changed, miss=miss)
        yield finding


def _first_changed(last: _Trace, trace: _Trace) -> int | None:
    old = [*last.turns, *([] if last.reply is None else [last.reply])]
    pairs = enumerate(zip(old, trace.turns, strict=False), start=1)
    return next((number for number, (was, now) in pairs if was != now), None)


def _only_grew(last: _Trace, trace: _Trace) -> bool:
    return len(trace.turns) > len(last.turns) and trace.variables == last.variables


def _system_end(request: LoggedRequest, prompt: str) -> int:
    """Where the first message after the system text starts; 0 if it cannot be found."""
    start = 0
    for message in request.messages:
        text = text_of(message).strip()
        found = prompt.find(text, start)
        if message["role"] in SYSTEM_ROLES:
            start = start if found < 0 else found + len(text)
        else:
            return start if found < 0 else found
    return start
