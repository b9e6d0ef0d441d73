"""The raw route: the prompt is rendered here, and the server only completes it."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from thinkchat.backends.events import TextEvent
from thinkchat.backends.reading import Reading
from thinkchat.backends.remote.chunks import Chunk
from thinkchat.backends.remote.connection import ServerFault
from thinkchat.backends.remote.kinds import RawApi
from thinkchat.backends.remote.route import HttpCall, marker_notices, schema_field, unused_joiner
from thinkchat.backends.remote.server import Server, bias_field, logprob_fields
from thinkchat.backends.remote.stream import Json, at, merged, nested
from thinkchat.backends.remote.survey import (
    ServerTemplate,
    ServerTokenizer,
    Special,
    ollama_specials,
    writes_unknown_eos,
)
from thinkchat.core.messages import Message, Transcript
from thinkchat.core.reply import SentPrompt, Usage
from thinkchat.core.request import Request
from thinkchat.core.settings import Sampling
from thinkchat.prompt.builder import Prompt, PromptBuilder
from thinkchat.prompt.dialect import THINK_TAGS
from thinkchat.prompt.frame import Markers, joined_at, markers_in, texts_of
from thinkchat.support.errors import ThinkchatError, Unsupported
from thinkchat.support.text import common_prefix, estimate_tokens

# Some templates write their BOS out instead of using the variable.
_KNOWN_BOS = (
    *("<s>", "<bos>", "<|begin_of_text|>", "<|startoftext|>", "<BOS_TOKEN>", "<seed:bos>"),
    "<｜begin▁of▁sentence｜>",
)
LIMIT_WITHOUT_CONTEXT = 4096
_CONTEXT_MARGIN = 2
_CHUNKS_AFTER_THE_END = 4  # Left to the server, which may be about to stop and send its counts.
_ESCAPED_IN_JSON = re.compile(r'\\.|["\n\t]')
# In the words of an overflow. A prompt's size has any room that the server keeps back.
_CONTEXT_SIZE = r"context length (?:of |is |\()(\d{2,9})\b"
_PROMPT_SIZE = (
    r"\b(\d{1,9}) (?:tokens )?(?:from|in) the (?:input|messages)|request has (\d{1,9}) input"
)
NO_EOS = (
    "The template writes eos_token, which this server does not reveal. Start the template with "
    "{% set eos_token = '…' %}."
)


class Unrenderable(Unsupported):
    """The template fails here on this conversation. The server may still manage."""


class RawRoute:
    """Prepares calls to a completions route. `lacks_eos`: the template needs an unknown one."""

    name = "raw"

    def __init__(
        self,
        server: Server,
        builder: PromptBuilder,
        tokenizer: ServerTokenizer | None,
        context: int | None,
        lacks_eos: bool,
    ) -> None:
        self._server, self._builder, self._tokenizer = server, builder, tokenizer
        self._how = server.kind.raw or RawApi()
        self._known_specials: dict[frozenset[str], dict[str, Special] | None] = {}
        self.context, self._lacks_eos = context, lacks_eos
        self._reserved = 0  # What the server counts beyond our own figure for a prompt.
        self._takes_ids = bool(server.kind.tokenizing and server.kind.tokenizing.decode_path)

    async def measure(self, request: Request) -> int | None:
        if not self._tokenizer:
            return None
        try:
            _, ids = await self._encode(await self._build(request), counted=True)
        except Unrenderable:
            return None
        return None if ids is None else len(ids)

    async def _build(self, request: Request) -> Prompt:
        try:
            return await asyncio.to_thread(self._prompt, request)
        except (ServerFault, Unsupported):
            raise
        except ThinkchatError as error:
            raise Unrenderable(str(error)) from None

    def _prompt(self, request: Request) -> Prompt:
        """The prompt, with its transcripts cut. Blocks while the sandbox renders."""
        builder, messages = self._builder, request.messages
        replied = any(message.role == "assistant" for message in messages)
        if self._lacks_eos and (replied or writes_unknown_eos(builder.template, first_turn=True)):
            raise ThinkchatError(NO_EOS)
        if request.settings.history == "exact":
            messages = tuple(with_cuts(message, builder.markers) for message in messages)
        return builder.build(request.replace(messages=messages))

    async def loses_reasoning(self, request: Request) -> bool:
        """Whether the server leaves out what tells the reasoning from the answer."""
        dialect, prefill = self._builder.dialect, request.prefill
        if self._how.drops_own_block:
            return dialect.reasons and not (prefill or dialect.opened)
        if prefill.closed or not dialect.reasons:
            return False
        return await self._drops(markers_in(dialect.close) or {dialect.close})

    async def _specials(self, markers: set[str]) -> dict[str, Special] | None:
        """At least those of the markers that are tokens. None if the server cannot say."""
        asked = frozenset(markers if self._tokenizer else ())
        if asked not in self._known_specials:
            if self._tokenizer:
                self._known_specials[asked] = await self._tokenizer.specials(sorted(asked))
            elif self._server.kind.survey == "ollama":
                self._known_specials[asked] = await ollama_specials(self._server)
        return self._known_specials.get(asked)

    async def _drops(self, markers: set[str]) -> bool:
        if not self._how.drops_control_tokens:
            return False
        specials = await self._specials(markers)
        if specials is None:  # Think tags are seldom control tokens, and other markers mostly are.
            return bool(markers - {THINK_TAGS.close})
        return any(specials[marker].control for marker in markers & specials.keys())

    async def _check_markers_survive(self, request: Request) -> None:
        builder, lead = self._builder, f"{self._server.kind.label}'s raw route drops"
        if request.tools and request.tools.offered:
            ends = {builder.dialect.stop, builder.calling.form.stop}
            if await self._drops(builder.call_markers() - ends):
                raise Unsupported(f"{lead} the markers of this model's calls.")
        # The names of its channels still tell the messages of a whole reply apart.
        readable = builder.dialect.header_end and not request.prefill
        if not readable and await self.loses_reasoning(request):
            raise Unsupported(
                f"{lead} this model's reasoning markers, so the thought could not be told from "
                "the answer. A skip works, and llama-server keeps the markers."
            )

    async def _spell_start(self, prompt: Prompt, ids: list[int] | None, count: int) -> str | None:
        """The text of the prompt's first tokens."""
        ids = ids or (await self._encode(prompt, counted=True))[1]
        return await self._tokenizer.decode(ids[:count]) if ids and self._tokenizer else None

    async def prepare(self, request: Request) -> HttpCall:
        prompt = await self._build(request)
        await self._check_markers_survive(request)
        schema = schema_field(self._how.schema_field, request, self._server.kind.label)
        if schema and self._builder.dialect.reasons and not prompt.start.closed:
            raise Unsupported("On the raw route, a JSON schema would bind the reasoning too.")
        essentials, ids = await self._encode(prompt, not self._how.counts_prompt)
        sampling = request.settings.sampling
        notices = [*prompt.notices, *self._caveats(request)]
        joiner = ""
        if prompt.cuts and isinstance(essentials["prompt"], str):
            joiner = unused_joiner(prompt.text)
            markers = self._builder.markers
            notices += await asyncio.to_thread(marker_notices, markers, request)
        context = self.context
        if self._how.cuts_prompt and ids and context and len(ids) >= context - _CONTEXT_MARGIN:
            raise self._server.too_long(f"{len(ids):,}", context)
        room = self._room(prompt.text, ids)
        if self._how.no_limit == "room" and room and ids and (sampling.max_tokens or 0) > room:
            sampling = sampling.replace(max_tokens=room)  # These refuse a limit that cannot fit.
        stop_is_token, stops = await self._stopping()
        defaults = merged(self._defaults(room, request), stops)
        spell_start = partial(self._spell_start, prompt, ids)
        return HttpCall(
            self._server.path(self._how.path),
            self._server.body(defaults, sampling, essentials | bias_field(request) | schema),
            SentPrompt(prompt.text, prompt.prefill_start),
            _RawReader(self._builder, prompt, spell_start, request, stop_is_token, joiner),
            await self._usage(prompt, ids),
            tuple(notices),
            request.settings.logprobs,
            joiner,
        )

    def _caveats(self, request: Request) -> list[str]:
        server, sampling = self._server, request.settings.sampling
        notices, label = server.sampling_notices(sampling), server.kind.label
        fixed = self._how.fixed_temperature
        in_profile = at(server.profile.extra_body, server.kind.sampling["temperature"])
        if fixed is not None and sampling.temperature is None and in_profile is None:
            notices.append(
                f"{label}'s raw route samples at temperature {fixed:g}, whatever the model "
                "recommends. Set the temperature to change that."
            )
        template = self._builder.template
        if isinstance(template, ServerTemplate) and not server.kind.chat.takes_arguments:
            arguments = template.variables | request.template_args
            effort = arguments.pop("reasoning_effort", request.effort)
            arguments.pop("enable_thinking", None)
            notices += server.unsent_notices(
                arguments, None if effort in template.efforts else effort
            )
        return notices

    async def history_call(self, request: Request) -> tuple[str, Json] | None:
        """The path and body that make the server read the settled part of the prompt."""
        try:
            prompt = await self._build(request)
        except Unrenderable:
            return None
        if not prompt.history_end:
            return None
        essentials, _ = await self._encode(prompt, counted=False, end=prompt.history_end)
        body = self._server.body({}, Sampling(max_tokens=1), essentials)
        return self._server.path(self._how.path), body

    def adapt(self, call: HttpCall, fault: ServerFault) -> bool:
        if fault.cause == "overflow":
            return self._learn_context(call, fault)
        if self._server.drop_refused_field(call.body, fault):
            return True
        if isinstance(call.body["prompt"], list):  # As llama-server does with a vision model.
            self._takes_ids = False
            return True
        return False

    def _learn_context(self, call: HttpCall, fault: ServerFault) -> bool:
        """SGLang's real limit can be below its card's. True if only our limit was too large."""
        if not (context := _figure(_CONTEXT_SIZE, fault.said)):
            return False
        used = call.usage.prompt or _generous_estimate(call.prompt.text)
        known = self.context, self._reserved
        self.context = min(context, self.context or context)
        self._reserved = max(self._reserved, (_figure(_PROMPT_SIZE, fault.said) or 0) - used)
        fits = used + self._reserved + _CONTEXT_MARGIN < self.context
        return fits and self._how.no_limit == "room" and known != (self.context, self._reserved)

    async def _encode(
        self, prompt: Prompt, counted: bool, end: int | None = None
    ) -> tuple[Json, list[int] | None]:
        """The fields that carry the prompt, with one BOS at most, and the ids that it makes.

        Those cost a request, so they are fetched only to be `counted` or to be sent.
        """
        template, tokenizer = self._builder.template, self._tokenizer
        text = prompt.text[:end]
        cuts = [cut for cut in prompt.cuts if cut < len(text)]
        own = next((bos for bos in (template.bos, *_KNOWN_BOS) if bos and text.startswith(bos)), "")
        lacks_bos = not own and not template.bos and "bos_token" in template.source
        switch = {} if lacks_bos else dict(self._how.no_bos or {})
        if own and not switch and (not tokenizer or await tokenizer.bos_count() != 0):
            text, cuts = text[len(own) :], [cut - len(own) for cut in cuts]
        by_ids = bool(cuts) and self._takes_ids
        if by_ids and tokenizer and (ids := await tokenizer.encode(text, cuts, bos=not switch)):
            return switch | {"prompt": ids}, ids
        text = joined_at(text, cuts, unused_joiner(prompt.text)) if cuts else text
        ids = await tokenizer.encode(text, (), bos=not switch) if tokenizer and counted else None
        return switch | {"prompt": text}, ids

    async def _stopping(self) -> tuple[bool, Json]:
        """Whether the turn ends with a token, and the fields that make the server stop there.

        As a stop string, that marker would also end a reply that only quotes it.
        """
        how, dialect = self._how, self._builder.dialect
        stop, fields = dialect.stop, nested(how.stop_field, []) if how.own_stops else {}
        # A server that stops at the marker which also closes the reasoning would lose the answer.
        if not stop.strip() or stop in dialect.opening + dialect.closing:
            return False, fields
        if stop == self._builder.template.eos:
            return True, fields
        specials = await self._specials({stop})
        if specials is None and stop in markers_in(stop):
            return True, fields
        if not (specials and stop in specials):
            return False, nested(how.stop_field, [stop])
        return True, {how.stop_ids_field: [specials[stop].id]} if how.stop_ids_field else fields

    def _room(self, text: str, ids: list[int] | None) -> int | None:
        if not self.context:
            return None
        used = (len(ids) if ids else _generous_estimate(text)) + self._reserved
        return max(self.context - used - _CONTEXT_MARGIN, 1 if ids else 256)

    def _defaults(self, room: int | None, request: Request) -> Json:
        how, dialect = self._how, self._builder.dialect
        layers = [how.fields, logprob_fields(request, how.logprobs)]
        limit = (room or LIMIT_WITHOUT_CONTEXT) if how.no_limit == "room" else how.no_limit
        if limit is not None:
            layers.append(nested(self._server.kind.sampling["max_tokens"], limit))
        if how.markers_field:
            spelled = dialect.opening + dialect.closing + dialect.direct + dialect.ending
            markers = markers_in(spelled) | {dialect.open, dialect.close, dialect.stop}
            markers |= self._builder.call_markers() if request.tools else set()
            layers.append({how.markers_field: sorted(filter(str.strip, markers))})
        return merged(*layers)

    async def _usage(self, prompt: Prompt, ids: list[int] | None) -> Usage:
        prefill = prompt.text[prompt.prefill_start :]
        total = len(ids) if ids else None
        if not prefill:
            return Usage(prompt=total, prefill=0)
        if self._tokenizer and (count := await self._tokenizer.count(prefill)) is not None:
            return Usage(prompt=total, prefill=count)
        return Usage(prompt=total, prefill=estimate_tokens(prefill), estimated=("prefill",))


def with_cuts(reply: Message, markers: Markers) -> Message:
    """The reply, whose transcript is cut inside each marker that its parts hold as text.

    A transcript does not say which markers were tokens: a server gives no ids, and takes no pins.
    """
    transcript, said = reply.transcript, "\n".join(texts_of([reply]))
    if not (transcript and (found := set(markers.find(said)))):
        return reply
    written = transcript.text
    spans = [(0, len(written), {name for name in found if written.count(name) <= said.count(name)})]
    # The others also stand there as real markers, so the text is followed through the transcript.
    position = 0
    for piece in _ESCAPED_IN_JSON.split(said):
        # Bare punctuation may be JSON's own, which not every format of calls has.
        if re.search(r"[\w`]", piece) and (start := written.find(piece, position)) >= 0:
            position = start + len(piece)
            spans.append((start, position, set(markers.find(piece))))
    cuts = set(transcript.cuts)
    for start, end, names in spans:
        for name in names:
            inside = markers.mask(name, "\0").index("\0")
            matches = re.compile(re.escape(name)).finditer(written, start, end)
            cuts |= {match.start() + inside for match in matches}
    return reply.replace(transcript=transcript.replace(cuts=tuple(sorted(cuts))))


def _figure(pattern: str, text: str) -> int | None:
    match = re.search(pattern, text)
    return int(match[match.lastindex or 0]) if match else None


def _generous_estimate(text: str) -> int:
    """Asking for more than is left is refused."""
    return estimate_tokens(text) * 3 // 2


class _RawReader:
    """The raw route's Reader. `spell_start` gives the text of the prompt's first tokens."""

    def __init__(
        self,
        builder: PromptBuilder,
        prompt: Prompt,
        spell_start: Callable[[int], Awaitable[str | None]],
        request: Request,
        stop_is_token: bool,
        joiner: str,
    ) -> None:
        self._prompt, self._spell_start, self._joiner = prompt, spell_start, joiner
        self._prefilled = bool(request.prefill)
        dialect = builder.dialect
        stop = dialect.stop if dialect.stop.strip() else ""
        self._stop_token = stop if stop_is_token else None
        stop = "" if stop_is_token else stop
        self._reading = Reading(dialect, prompt.start, stop, builder.call_reader(request))
        self._ended = False
        self._surplus = 0

    @property
    def thinking(self) -> bool:
        return self._reading.thinking

    @property
    def overrun(self) -> bool:
        return self._surplus > _CHUNKS_AFTER_THE_END

    @property
    def applied(self) -> bool | None:
        return not self._reading.rethought if self._prefilled else None

    def feed(self, chunk: Chunk) -> list[TextEvent]:
        if self._ended or self._reading.stopped:
            self._surplus += bool(chunk.text)
            return []
        # A token comes as one chunk, and text that spells it as several.
        self._ended = chunk.text == self._stop_token
        return [] if self._ended else self._reading.feed(chunk.text)

    def finish(self, complete: bool, at_limit: bool = False) -> list[TextEvent]:
        return self._reading.finish(self._ended or (complete and not at_limit))

    def transcript(self) -> Transcript:
        return self._prompt.transcript(self._reading.written.replace(self._joiner, ""))

    async def account(self, cached: int | None) -> SentPrompt:
        text, end = self._prompt.text, 0 if cached == 0 else None
        if cached:
            with suppress(ThinkchatError):  # The reply is whole: this only colours the inspector.
                if spelled := await self._spell_start(cached):
                    # The server may have put a BOS before the text.
                    end = common_prefix(text, spelled[max(0, spelled.find(text[:8])) :])
        return SentPrompt(text, self._prompt.prefill_start, end, generated=self._reading.written)
