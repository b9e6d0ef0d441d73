"""Making a stateless client's prompt extend its last, however it has respelled replies and tools.

Two people behind one client can have the same visible history, and a thought can quote anything
that its request held. So a thought goes only to a request of the same scope that holds all of that
too, or that has the reply's signature or the ids of its calls, which nobody else was given.

A reply is recognised by the messages before it, its trimmed answer and its parsed calls. With the
signature or the ids, the calls' arguments may differ.
"""

import hashlib
import json
import os
import re
import threading
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass
from datetime import date
from typing import Any, TypeVar

from cachetools import LRUCache

from thinkchat.core.messages import Message, Reasoning, Text, Transcript
from thinkchat.core.openai import Json
from thinkchat.core.reply import Reply, SentPrompt
from thinkchat.core.request import Request, Tools
from thinkchat.generate.misses import PreviousPrompt
from thinkchat.generate.reply_builder import ReplyBuilder
from thinkchat.serve.parsing import ParsedRequest, declaration
from thinkchat.support.files import MB

REPLY_BYTES, PROMPT_BYTES = 64 * MB, 32 * MB
# Generous, as Python holds them.
_ENTRY_BYTES, _DIGEST_BYTES, _ID_BYTES, _CHARACTER_BYTES = 1000, 150, 40, 4
_LOOKALIKES = 64  # Replies that are kept apart under one visible history.
_RANDOM_ID = re.compile(r"[A-Za-z0-9]{20}")  # Some servers only number their calls.
_HEAD = -1  # The place of the tools that the prompt lists before its messages.
_PRUNED = 200  # Characters. Arguments that lose so many, and half, were cut to save room.
_Places = dict[bytes, int]  # For each tool's digest, the message that declares it, in order.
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
    """A reply, at `position` in its conversation. Its `name` is its signature. Bytes are digests.

    `history` ends with the reply, whose arguments have `size` characters. `previous` names the last
    reply that its prompt had restored. `sources` is all that its thought may draw on and the
    visible history does not show; its `prefill` is one of them. `thought` is kept only where no
    transcript holds it, as on a chat route.
    """

    name: str
    position: int
    history: bytes
    size: int
    tools: _Places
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
    head: bytes
    tools: dict[bytes, str]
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
    head: bytes
    tools: dict[bytes, str]
    places: _Places
    previous: str | None
    sources: frozenset[bytes]
    prefill: frozenset[bytes]


def _in_memory(name: str, kind: Any, limit: int, size: Callable[[Any], int]) -> LRUCache[Any, Any]:
    return LRUCache(limit, size)


class TranscriptCache:
    """The replies that were given, up to a limit in bytes. Any thread may call it."""

    def __init__(self, reply_bytes: int = REPLY_BYTES, make: MakeCache = _in_memory) -> None:
        self._replies: LRUCache[str, _Written]
        self._names: LRUCache[bytes, tuple[str, ...]]
        self._prompts: LRUCache[str, _Last]
        self._replies = make("replies", _Written, reply_bytes * 7 // 8, _reply_size)
        self._names = make("names", tuple[str, ...], reply_bytes // 8, _names_size)
        self._prompts = make("prompts", _Last, PROMPT_BYTES, _prompt_size)
        self._lock = threading.Lock()

    def recall(self, asked: ParsedRequest, scope: str) -> Recalled:
        request, own, repairs = asked.request, asked.own, list(asked.hints.repairs)
        prefill = frozenset([_prefill_digest(own.reasoning)] if own else [])
        sources = {_digest([request.settings.system, request.template_args]), *prefill}
        sources.update(map(_digest, request.tools.offered if request.tools else ()))
        sources |= {_digest(choice) for choice in asked.choices.items() if choice[1] is not None}
        history, conversation, latest = self._follow(
            request.messages, sources, asked.hints.signatures, scope, repairs
        )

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

        request = request.replace(messages=tuple(messages))
        last, before = self._get(self._prompts, conversation.id), latest.tools if latest else {}
        compacts = asked.hints.compacts and not request.tools
        if compacts and last and before and before.keys() <= last.tools.keys():
            kept = tuple(json.loads(last.tools[digest]) for digest in before)
            request = request.replace(tools=Tools(kept, forbidden=True, streamed=True))
            repairs.append("the tools stayed in the prompt for a compaction")
        tools = {_digest(tool): tool for tool in (request.tools.listed if request.tools else ())}
        places = dict.fromkeys(tools, _HEAD)
        # If a tool has gone or changed, the head must change, and may as well list all.
        if asked.rendered_here and before and before.keys() <= tools.keys():
            places = before | {new: len(messages) - 1 for new in tools if new not in before}
            request = _placed(request, tools, places, repairs)
        head = _digest([digest.hex() for digest, place in places.items() if place == _HEAD])

        earlier, previous = None, latest.name if latest else None
        continuing = bool(last and last.name == previous)
        if last:
            earlier = PreviousPrompt(
                last.reply,
                last.prompt,
                same_question=last.history == history,
                other_tools=last.head != head,
                warmed_since=False,
                only_added=continuing,
            )
        request = request.replace(
            conversation=conversation.id,
            scope=scope,
            settings=request.settings.replace(day=conversation.day),
        )
        return Recalled(
            name=os.urandom(16).hex(),
            request=request,
            repairs=tuple(dict.fromkeys(repairs)),
            earlier=earlier,
            continuing=continuing,
            history=history,
            head=head,
            tools={digest: json.dumps(tool) for digest, tool in tools.items()},
            places={} if compacts else places,  # If it goes on without them, they are withdrawn.
            previous=previous,
            sources=frozenset(sources),
            prefill=prefill,
        )

    def keep(self, recalled: Recalled, so_far: ReplyBuilder) -> None:
        request, message, reply = recalled.request, so_far.message, so_far.reply
        transcribed = reply.transcript and reply.route != "chat"
        written = _Written(
            name=recalled.name,
            position=len(request.messages),
            history=_extended(recalled.history, message),
            size=_size(message),
            tools=recalled.places,
            previous=recalled.previous,
            conversation=_Conversation(request.conversation or "", request.settings.day),
            sources=recalled.sources,
            prefill=recalled.prefill,
            reasoning=_reasoning_digest(message),
            call_ids=_ids_digest(message),
            transcript=reply.transcript,
            thought=message.thought if message.reasoning and not transcribed else None,
        )
        key = _outline(recalled.history, message)
        with self._lock:
            _put(self._replies, written.name, written)
            _put(self._names, key, (written.name, *self._names.get(key, ()))[:_LOOKALIKES])
            if so_far.prompt:
                reply = reply.replace(transcript=None, logprobs=None)
                last = _Last(
                    written.name,
                    recalled.history,
                    recalled.head,
                    recalled.tools,
                    reply,
                    so_far.prompt,
                )
                _put(self._prompts, written.conversation.id, last)

    def _follow(
        self,
        messages: Sequence[Message],
        sources: set[bytes],
        signatures: Set[str],
        scope: str,
        repairs: list[str],
    ) -> tuple[bytes, _Conversation, _Written | None]:
        """The digest of the history, its conversation, and the last reply that is this client's."""
        conversation = _Conversation(os.urandom(8).hex(), date.today())
        history, latest = scope.encode(), None
        held = {*sources, _prefill_digest("")}  # A skip hides nothing.
        for message in messages:
            before, history = history, _extended(history, message)
            if message.role != "assistant":
                continue
            held.add(_reasoning_digest(message))
            names = self._get(self._names, _outline(before, message)) or ()
            known = list(filter(None, (self._get(self._replies, name) for name in names)))
            if (own := _proven(known, message, signatures)) and own.history != history:
                history = own.history
                repairs.append("a reply was recognised although its arguments were rewritten")
            if known := [written for written in known if written.history == history]:
                own = own or _recognised(known, message, held)
                conversation, latest = (own or known[0]).conversation, own or latest
                held.update(own.sources if own else ())
        return history, conversation, latest

    def _get(self, cache: LRUCache[Any, _Value], key: object) -> _Value | None:
        with self._lock:
            return cache.get(key)


def _proven(known: list[_Written], message: Message, signatures: Set[str]) -> _Written | None:
    """The reply whose signature or random ids the client has, unless it has pruned that."""
    ids, size = _ids_digest(message), _size(message)
    proven = [written for written in known if written.name in signatures]
    random_ids = (_RANDOM_ID.search(call.id.replace(call.name, "")) for call in message.calls)
    if not proven and any(random_ids):
        proven = [written for written in known if written.call_ids == ids]
    if len(proven) != 1 or proven[0].size - size > max(size, _PRUNED):
        return None
    return proven[0]


def _recognised(known: list[_Written], message: Message, held: set[bytes]) -> _Written | None:
    """Which of the replies that look like `message`, newest first, is this client's."""
    ids = _ids_digest(message)
    same_ids = [written for written in known if written.call_ids == ids]
    known = [written for written in same_ids or known if written.fits(message)]

    def may_have(written: _Written) -> bool:
        returned = written.prefill if message.reasoning.strip() else ()  # The thought starts so.
        return written.sources.difference(returned) <= held

    best = max(filter(may_have, known), key=lambda written: len(written.sources), default=None)
    # One that was asked for with more, such as a prefill, may just as well be this client's.
    return None if best and any(other.sources > best.sources for other in known) else best


def _placed(
    request: Request, tools: dict[bytes, Json], places: _Places, repairs: list[str]
) -> Request:
    """With the head's tools in their old order, and each later one declared where it arrived."""
    assert request.tools
    messages, late = list(request.messages), list[str]()
    for place in sorted(set(places.values()) - {_HEAD}):
        arrived = [tools[digest] for digest in places if places[digest] == place]
        late += [tool["function"]["name"] for tool in arrived]
        messages[place] = _with_note(messages[place], "\n\n" + declaration(arrived))
        repairs.append("new tools were declared where they arrived")
    if not late and list(places) != list(tools):
        repairs.append("the tools kept their order")
    named = zip(request.tools.names, request.tools.offered, strict=True)
    deferred = [tool for name, tool in named if name in request.tools.declared]
    placed = request.tools.replace(
        offered=(*map(tools.__getitem__, places), *deferred),
        declared=(*request.tools.declared, *late),
    )
    return request.replace(messages=tuple(messages), tools=placed)


def _with_note(message: Message, note: str) -> Message:
    if not (results := message.results):
        return message.replace(parts=(*message.parts, Text.by("thinkchat", note)))
    last = results[-1].replace(content=results[-1].content + note)
    return message.replace(parts=(*results[:-1], last, *message.images))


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


def _size(message: Message) -> int:
    """Of its arguments, however they are spaced and escaped."""
    values = [_parsed(call.arguments) for call in message.calls]
    return len(json.dumps(values, ensure_ascii=False))


def _outline(history: bytes, reply: Message) -> bytes:
    """What a client must leave of a reply for it to be recognised."""
    return _digest([history.hex(), reply.content.strip(), [call.name for call in reply.calls]])


def _extended(history: bytes, message: Message) -> bytes:
    """Clients drop the reasoning, trim the text and change the ids, so none of that counts."""
    calls = [(call.name, _parsed(call.arguments)) for call in message.calls]
    results = [result.content for result in message.results]
    images = [image.data for image in message.images]
    return _digest([history.hex(), message.role, message.content.strip(), calls, results, *images])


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
    digests = _DIGEST_BYTES * (len(written.sources) + len(written.tools))
    return _ENTRY_BYTES + digests + _CHARACTER_BYTES * characters + _ID_BYTES * numbers


def _names_size(names: tuple[str, ...]) -> int:
    return _DIGEST_BYTES * (1 + len(names))


def _prompt_size(last: _Last) -> int:
    prompt = last.prompt
    # The system text is held twice: the reply's settings have it too.
    characters = 2 * len(prompt.text) + len(prompt.generated) + sum(map(len, last.tools.values()))
    return 4 * _ENTRY_BYTES + _CHARACTER_BYTES * characters
