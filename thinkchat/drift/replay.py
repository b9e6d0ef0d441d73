"""Finding where each request of a log departs from the one that it continues.

A conversation is known by its dialogue: the messages after the system text, less their reasoning
and whitespace. The system text cannot tell, since sub-agents share it and a date changes it.
A request continues the earlier one with which it shares most of its dialogue. Another first
question, or the same one under an unrelated system text, starts a new conversation.
"""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import accumulate, islice, takewhile

from thinkchat.core.openai import SYSTEM_ROLES, Json, text_of
from thinkchat.core.reply import Miss
from thinkchat.drift.diagnose import blame_template, diagnose, with_cause
from thinkchat.drift.requestlog import (
    LISTING,
    LoggedRequest,
    list_calls,
    list_message,
    list_tools,
    listed,
    rendered,
)
from thinkchat.prompt.derive import derive_dialect
from thinkchat.prompt.dialect import squashed
from thinkchat.prompt.template import Template, fingerprint
from thinkchat.support.text import CHARS_PER_TOKEN, common_prefix

# Only so many requests are weighed from each index, which keeps the work linear in the log's size.
_RECENT = 16
_ALIKE_SYSTEM = 0.5
_ALIKE_QUESTION = 0.8
_PREFIX_CAUSES = ("system text changed", "message edited", "prompt changed", "text moved")


@dataclass(eq=False)
class _Request:
    """A request in outline: hashes of its model, tools and system text, and of each message."""

    line: int
    setup: int
    system: str
    dialogue: list[int]
    opening: str | None  # The text of a dialogue that has no reply yet.
    continued: bool = False


_recent = partial(deque[_Request], maxlen=_RECENT)


class Lineage:
    """Tells which earlier request each one continues."""

    def __init__(self) -> None:
        # A "start" is a hash of the first so many messages of a dialogue.
        self._latest_with_start: dict[int, _Request] = {}
        self._latest_with_setup: dict[tuple[int, int], _Request] = {}
        self._by_dialogue: defaultdict[int, deque[_Request]] = defaultdict(_recent)
        self._by_last_message: defaultdict[int, deque[_Request]] = defaultdict(_recent)
        self._openings = _recent()

    def add(self, logged: LoggedRequest) -> int | None:
        """The line of the request that it continues, or None if it starts a conversation."""
        request = _outline(logged)
        starts = list(accumulate(request.dialogue, lambda start, gist: hash((start, gist))))
        if parent := self._parent(request, starts, logged):
            parent.continued = True
        self._latest_with_start |= dict.fromkeys(starts, request)
        self._latest_with_setup[starts[0], request.setup] = request
        self._by_dialogue[starts[-1]].append(request)
        self._by_last_message[request.dialogue[-1]].append(request)
        if request.opening is not None:
            self._openings.append(request)
        return parent.line if parent else None

    def _parent(
        self, request: _Request, starts: list[int], logged: LoggedRequest
    ) -> _Request | None:
        same_start = set(self._with_same_start(request, starts))
        if request.opening is not None:
            # A request for a title repeats the first question, under a system text of its own.
            same_start = {old for old in same_start if _alike(old.system, request.system)}
        best = max(same_start, key=lambda old: _rank(old, request), default=None)
        if request.opening is not None or (best and _waits_for(best, request)):
            return best
        # The start is gone or edited, so the end of an earlier request has to show the way.
        candidates = same_start | set(self._ending_within(request))
        best = max(candidates, key=lambda old: _rank(old, request), default=None)
        return best or self._reworded_opening(request, logged)

    def _with_same_start(self, request: _Request, starts: list[int]) -> Iterator[_Request]:
        known = list(takewhile(self._latest_with_start.__contains__, starts))
        if not known:
            return
        yield self._latest_with_start[known[-1]]
        if same_setup := self._latest_with_setup.get((starts[0], request.setup)):
            yield same_setup
        # Two lengths, since the longest may be a side request that carries the history.
        for contained in islice(filter(None, map(self._by_dialogue.get, reversed(known))), 2):
            yield from contained

    def _ending_within(self, request: _Request) -> Iterator[_Request]:
        ending = filter(None, map(self._by_last_message.get, reversed(request.dialogue)))
        for requests in islice(ending, 2):
            # One shared message, such as "Go on.", proves nothing.
            yield from (old for old in requests if _shared_end(old, request) > 1)

    def _reworded_opening(self, request: _Request, logged: LoggedRequest) -> _Request | None:
        """Clients add retrieved text or the time to the newest question, and take it out later."""
        asked = _words(_text(list(takewhile(_is_no_reply, _split(logged)[1]))))
        for earlier in reversed(self._openings):
            if not earlier.continued and _alike(earlier.system, request.system):
                was = _words(earlier.opening or "")
                if len(was & asked) >= _ALIKE_QUESTION * max(1, min(len(was), len(asked))):
                    return earlier
        return None


def _rank(earlier: _Request, request: _Request) -> tuple[int, ...]:
    start = common_prefix(earlier.dialogue, request.dialogue)
    contained = start == len(earlier.dialogue)
    alike = _alike(earlier.system, request.system)
    shared = min(start + _shared_end(earlier, request), len(earlier.dialogue))
    return (
        alike or contained,
        shared,
        start,
        alike,
        earlier.setup == request.setup,
        # Of two conversations that open with the same words, one has yet to go on.
        contained and not earlier.continued,
        earlier.line,
    )


def _waits_for(earlier: _Request, request: _Request) -> bool:
    return not earlier.continued and earlier.dialogue == request.dialogue[: len(earlier.dialogue)]


def _shared_end(earlier: _Request, request: _Request) -> int:
    """How many of the earlier request's last messages stand together in this one."""
    was, now = earlier.dialogue[::-1], request.dialogue[::-1]
    shared, position = 0, -1
    for _ in range(min(now.count(was[0]), _RECENT)):
        position = now.index(was[0], position + 1)
        shared = max(shared, common_prefix(was, now[position:]))
    return shared


def _alike(was: str, now: str) -> bool:
    """Whether one system text can be a version of the other, or was only added or removed."""
    if was == now or not (was and now):
        return True
    old, new = _words(was), _words(now)
    return len(old & new) >= _ALIKE_SYSTEM * max(len(old), len(new))


@lru_cache(maxsize=4 * _RECENT)
def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


def _outline(logged: LoggedRequest) -> _Request:
    system, dialogue = _split(logged)
    model = logged.model.partition("@")[0]  # After the sign stands a preset.
    return _Request(
        logged.line,
        hash((model, list_tools(logged.tools), _text(system))),
        _text(system),
        [_gist(message) for message in dialogue],
        _text(dialogue) if all(map(_is_no_reply, dialogue)) else None,
    )


def _split(logged: LoggedRequest) -> tuple[list[Json], list[Json]]:
    """The system messages and the dialogue, which always has at least one message."""
    turns = logged.turns
    system = list(takewhile(lambda message: message["role"] in SYSTEM_ROLES, turns[:-1]))
    return system, turns[len(system) :]


def _is_no_reply(message: Json) -> bool:
    return bool(message["role"] != "assistant")


def _text(messages: list[Json]) -> str:
    return "\n".join(map(text_of, messages))


def _gist(message: Json) -> int:
    text = text_of(message)
    if message["role"] == "assistant":
        text = text.rpartition("</think>")[2]
    return hash((message["role"], squashed(text), list_calls(message)))


@dataclass(frozen=True)
class Finding:
    """How one request fared. Sizes are characters; `message` is the first that differs, from 1.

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
        prompt, whole = (
            rendered(request, template, dialect) if template else listed(request, entries)
        )
        cached = last.cached if last else ""
        trace = traces[request.line] = _Trace(
            last.conversation if last else conversations,
            whole,
            tuple(map(hash, entries)),
            hash(list_message(request.reply)) if request.reply and not request.prefill else None,
            hash(list_tools(request.tools)),
            request.variables,
        )
        sizes = len(request.messages), fingerprint(prompt), len(prompt), len(cached)
        finding = Finding(request.line, trace.conversation, parent, *sizes)
        miss = diagnose(cached, prompt, dialect, system_end=_system_end(request, prompt))
        if last and miss:
            changed, lost = _first_changed(last, trace), len(cached) - miss.offset
            grew = len(trace.turns) > len(last.turns) and trace.variables == last.variables
            if last.tools != trace.tools and miss.cause in _PREFIX_CAUSES:
                miss = with_cause(miss, "tools changed")
            elif template and changed is None and grew:
                miss = blame_template(miss)
            miss = miss.replace(tokens_lost=-(-lost // CHARS_PER_TOKEN), estimated=True)
            finding = replace(finding, reused=miss.offset, lost=lost, message=changed, miss=miss)
        yield finding


def _first_changed(last: _Trace, trace: _Trace) -> int | None:
    old = [*last.turns, *([] if last.reply is None else [last.reply])]
    pairs = enumerate(zip(old, trace.turns, strict=False), start=1)
    return next((number for number, (was, now) in pairs if was != now), None)


def _system_end(request: LoggedRequest, prompt: str) -> int:
    """Where the first message after the system text starts; 0 if it cannot be found."""
    start = 0
    for message in request.messages:
        text = text_of(message).strip()
        found = prompt.find(text, start)
        if message["role"] not in SYSTEM_ROLES:
            return max(start, found)
        start = start if found < 0 else found + len(text)
    return start
