"""Recognising a reply that a stateless client sends back, however it has respelled it.

Two people behind one client can have the same visible history, and a thought can quote anything
that its request held. So a thought goes only to a request of the same scope that holds all of that
too, or that has the ids of the reply's calls, which nobody else was given.

A reply is recognised by the messages before it, its trimmed answer and its parsed calls.
"""

import hashlib
import json
import os
import re
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import date
from typing import Any, TypeVar

from cachetools import LRUCache

from thinkchat.core.messages import Message, Reasoning, ToolResult, Transcript
from thinkchat.core.reply import Reply, SentPrompt
from thinkchat.core.request import Request
from thinkchat.generate.misses import PreviousPrompt
from thinkchat.generate.reply_builder import ReplyBuilder
from thinkchat.serve.parsing import ParsedRequest
from thinkchat.support.files import MB

REPLY_BYTES, PROMPT_BYTES = 64 * MB, 32 * MB
# Generous, as Python holds them.
_ENTRY_BYTES, _DIGEST_BYTES, _ID_BYTES, _CHARACTER_BYTES = 1000, 150, 40, 4
_LOOKALIKES = 64  # Replies that are kept apart under one visible history.
_RANDOM_ID = re.compile(r"[A-Za-z0-9]{20}")  # Some servers only number their calls.
_Value = TypeVar("_Value")
# Makes a cache from its name, the type of its values, its limit in bytes and a value's size.
MakeCache = Callable[[str, Any, int, Callable[[Any], int]], LRUCache[Any, Any]]


@dataclass(frozen=True)
class _Conversation:
    """A conversation and its first day: a date in the prompt would break the cache at midnight."""

    id: str
    day: date


@dataclass(frozen=True)
class _Written:
    """A reply, at `position` in its conversation. All bytes are digests.

    `previous` names the last reply that its prompt had restored. `sources` is all that its thought
    may draw on and the visible history does not show; its `prefill` is one of them. `thought` is
    kept only where no transcript holds it, as on a chat route.
    """

    name: str
    position: int
    previous: str | None
    conversation: _Conversation
    sources: frozenset[bytes]
    prefill: frozenset[bytes]
    reasoning: bytes
    call_ids: bytes
    transcript: Transcript | None
    thought: Reasoning | None

    def fits(self, message: Message) -> bool:
        """Whether the client has left the reasoning out, or as it was."""
        return not message.reasoning.strip() or _reasoning_digest(message) == self.reasoning


@dataclass(frozen=True)
class _Last:
    """A conversation's latest request, with the name of its reply. The bytes are digests."""

    name: str
    history: bytes
    tools: bytes
    reply: Reply
    prompt: SentPrompt


@dataclass(frozen=True)
class Recalled:
    """The request with its own replies restored, and what the reply to it will be kept under.

    Unless the request is `continuing` from it, `earlier` may be another client's.
    """

    name: str
    request: Request
    repairs: tuple[str, ...]
    earlier: PreviousPrompt | None
    continuing: bool
    history: bytes
    tools: bytes
    previous: str | None
    sources: frozenset[bytes]
    prefill: frozenset[bytes]


def _in_memory(name: str, kind: Any, limit: int, size: Callable[[Any], int]) -> LRUCache[Any, Any]:
    return LRUCache(limit, size)


class TranscriptCache:
    """The replies that were given, up to a limit in bytes. Any thread may call it."""

    def __init__(
        self,
        reply_bytes: int = REPLY_BYTES,
        prompt_bytes: int = PROMPT_BYTES,
        make: MakeCache = _in_memory,
    ) -> None:
        self._replies: LRUCache[str, _Written]
        self._names: LRUCache[bytes, tuple[str, ...]]
        self._prompts: LRUCache[str, _Last]
        self._replies = make("replies", _Written, reply_bytes * 7 // 8, _reply_size)
        self._names = make("names", tuple[str, ...], reply_bytes // 8, _names_size)
        self._prompts = make("prompts", _Last, prompt_bytes, _prompt_size)
        self._lock = threading.Lock()

    def recall(self, asked: ParsedRequest, scope: str) -> Recalled:
        request, own = asked.request, asked.own
        tools = _digest(request.tools and request.tools.offered)
        prefill = frozenset([_prefill_digest(own.reasoning)] if own else [])
        sources = {_digest([request.settings.system, tools.hex(), request.template_args]), *prefill}
        sources |= {_digest(choice) for choice in asked.choices.items() if choice[1] is not None}
        history, conversation, latest = self._follow(request.messages, sources, scope)

        messages = list(request.messages)
        foreign = {
            position: _reasoning_digest(message)
            for position, message in enumerate(messages)
            if message.reasoning.strip()
        }
        # The latest reply says which came before it, so the prompt starts as that one's did.
        written = latest
        while written:
            if written.fits(message := messages[written.position]):
                messages[written.position] = _restored(message, written)
                foreign.pop(written.position, None)
            written = self._get(self._replies, written.previous)
        sources.update(foreign.values(), latest.sources if latest else ())

        earlier, previous = None, latest.name if latest else None
        last = self._get(self._prompts, conversation.id)
        continuing = bool(last and last.name == previous)
        if last:
            earlier = PreviousPrompt(
                last.reply,
                last.prompt,
                same_question=last.history == history,
                other_tools=last.tools != tools,
                warmed_since=False,
                only_added=continuing,
            )
        request = request.replace(
            messages=tuple(messages),
            conversation=conversation.id,
            scope=scope,
            settings=request.settings.replace(day=conversation.day),
        )
        return Recalled(
            os.urandom(16).hex(),
            request,
            tuple(asked.hints.repairs),
            earlier,
            continuing,
            history,
            tools,
            previous,
            frozenset(sources),
            prefill,
        )

    def keep(self, recalled: Recalled, so_far: ReplyBuilder) -> None:
        request, message, reply = recalled.request, so_far.message, so_far.reply
        transcribed = reply.transcript and reply.route != "chat"
        written = _Written(
            name=recalled.name,
            position=len(request.messages),
            previous=recalled.previous,
            conversation=_Conversation(request.conversation or "", request.settings.day),
            sources=recalled.sources,
            prefill=recalled.prefill,
            reasoning=_reasoning_digest(message),
            call_ids=_ids_digest(message),
            transcript=reply.transcript,
            thought=message.thought if message.reasoning and not transcribed else None,
        )
        key = _extended(recalled.history, message)
        with self._lock:
            _put(self._replies, written.name, written)
            _put(self._names, key, (written.name, *self._names.get(key, ()))[:_LOOKALIKES])
            if so_far.prompt:
                reply = reply.replace(transcript=None, logprobs=None)
                last = _Last(written.name, recalled.history, recalled.tools, reply, so_far.prompt)
                _put(self._prompts, written.conversation.id, last)

    def _follow(
        self, messages: Sequence[Message], sources: set[bytes], scope: str
    ) -> tuple[bytes, _Conversation, _Written | None]:
        """The digest of the history, its conversation, and the last reply that is this client's."""
        conversation = _Conversation(os.urandom(8).hex(), date.today())
        history, latest = scope.encode(), None
        held = {*sources, _prefill_digest("")}  # A skip hides nothing.
        for message in messages:
            history = _extended(history, message)
            if message.role != "assistant":
                continue
            held.add(_reasoning_digest(message))
            names = self._get(self._names, history) or ()
            if known := list(filter(None, (self._get(self._replies, name) for name in names))):
                own = _recognised(known, message, held)
                conversation, latest = (own or known[0]).conversation, own or latest
                held.update(own.sources if own else ())
        return history, conversation, latest

    def _get(self, cache: LRUCache[Any, _Value], key: object) -> _Value | None:
        with self._lock:
            return cache.get(key)


def _recognised(known: list[_Written], message: Message, held: set[bytes]) -> _Written | None:
    """Which of the replies that look like `message`, newest first, is this client's."""
    ids = _ids_digest(message)
    same_ids = [written for written in known if written.call_ids == ids]
    random_ids = (_RANDOM_ID.search(call.id.replace(call.name, "")) for call in message.calls)
    if len(same_ids) == 1 and any(random_ids):
        return same_ids[0]
    known = [written for written in same_ids or known if written.fits(message)]

    def may_have(written: _Written) -> bool:
        returned = written.prefill if message.reasoning.strip() else ()  # The thought starts so.
        return written.sources.difference(returned) <= held

    best = max(filter(may_have, known), key=lambda written: len(written.sources), default=None)
    # One that was asked for with more, such as a prefill, may just as well be this client's.
    return None if best and any(other.sources > best.sources for other in known) else best


def _restored(message: Message, written: _Written) -> Message:
    dropped = [written.thought] if written.thought and not message.reasoning else []
    return Message(message.role, (*dropped, *message.parts), written.transcript)


def _put(cache: LRUCache[Any, Any], key: object, value: object) -> None:
    if cache.getsizeof(value) <= cache.maxsize:
        cache[key] = value


def _digest(value: object) -> bytes:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).digest()


def _reasoning_digest(message: Message) -> bytes:
    return _digest(message.reasoning.strip())


def _prefill_digest(reasoning: str) -> bytes:
    return _digest(["prefill", reasoning])


def _ids_digest(message: Message) -> bytes:
    return _digest([call.id for call in message.calls])


def _extended(history: bytes, message: Message) -> bytes:
    """Clients drop the reasoning, trim the text and change the ids, so none of that counts."""
    calls = [(call.name, _parsed(call.arguments)) for call in message.calls]
    results = [part.content for part in message.parts if isinstance(part, ToolResult)]
    return _digest([history.hex(), message.role, message.content.strip(), calls, results])


def _parsed(arguments: str) -> object:
    """JavaScript writes 5.0 as 5, and has no larger whole numbers than a float holds."""
    try:
        return json.loads(arguments or "{}", parse_int=float)
    except (ValueError, RecursionError):
        return arguments


def _reply_size(written: _Written) -> int:
    transcript = written.transcript or Transcript("", "")
    characters = len(transcript.text) + len(written.thought.text if written.thought else "")
    numbers = len(transcript.cuts) + sum(len(pin.ids) for pin in transcript.pins)
    digests = _DIGEST_BYTES * len(written.sources)
    return _ENTRY_BYTES + digests + _CHARACTER_BYTES * characters + _ID_BYTES * numbers


def _names_size(names: tuple[str, ...]) -> int:
    return _DIGEST_BYTES * (1 + len(names))


def _prompt_size(last: _Last) -> int:
    prompt = last.prompt
    # The system text is held twice: the reply's settings have it too.
    return 4 * _ENTRY_BYTES + _CHARACTER_BYTES * (2 * len(prompt.text) + len(prompt.generated))
