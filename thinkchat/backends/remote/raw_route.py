"""The raw route: the prompt is rendered here, and the server only completes it."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

from thinkchat.backends.events import TextEvent
from thinkchat.backends.reading import Reading
from thinkchat.backends.remote.body import (
    drop_refused_field,
    is_set,
    logprob_fields,
    nested,
    request_body,
    sampling_notices,
)
from thinkchat.backends.remote.chunks import Chunk
from thinkchat.backends.remote.data import Json, merged
from thinkchat.backends.remote.faults import ServerFault
from thinkchat.backends.remote.kinds import Raw
from thinkchat.backends.remote.probe import Server
from thinkchat.backends.remote.route import HttpCall, Unrenderable, marker_notices
from thinkchat.backends.remote.tokenizer import ServerTokenizer
from thinkchat.errors import Overflow, ThinkchatError, Unsupported
from thinkchat.messages import Transcript
from thinkchat.prefill import Prefill
from thinkchat.prompt.builder import Prompt, PromptBuilder
from thinkchat.prompt.dialect import THINK_TAGS
from thinkchat.prompt.markers import markers_in
from thinkchat.reply import SentPrompt, Usage
from thinkchat.request import Request
from thinkchat.settings import Sampling
from thinkchat.text import common_prefix, estimate_tokens

# Some templates write their BOS out instead of using the variable.
_KNOWN_BOS = (
    *("<s>", "<bos>", "<|begin_of_text|>", "<|startoftext|>", "<BOS_TOKEN>", "<seed:bos>"),
    "<｜begin▁of▁sentence｜>",
)
LIMIT_WITHOUT_CONTEXT = 4096
_CONTEXT_MARGIN = 2
_CHUNKS_AFTER_THE_END = 4  # Left to the server, which may be about to stop and send its counts.


class RawRoute:
    name = "raw"

    def __init__(
        self,
        server: Server,
        builder: PromptBuilder,
        tokenizer: ServerTokenizer | None,
        context: int | None,
    ) -> None:
        self._server, self._builder, self._tokenizer = server, builder, tokenizer
        self._how = server.kind.raw or Raw()
        self.context = context
        self._reserved = 0  # What the server counts beyond our own figure for a prompt.
        self._takes_ids = bool(server.kind.tokenizing and server.kind.tokenizing.decode_path)

    async def measure(self, request: Request) -> int | None:
        if not self._tokenizer:
            return None
        try:
            ids = await self._ids_of(await self._build(request))
        except Unrenderable:
            return None
        return None if ids is None else len(ids)

    async def _build(self, request: Request) -> Prompt:
        try:
            return await asyncio.to_thread(self._builder.build, request)
        except (ServerFault, Unsupported):
            raise
        except ThinkchatError as error:
            raise Unrenderable(str(error)) from None

    def loses_reasoning(self, prefill: Prefill) -> bool:
        """Whether the server may leave out what tells the reasoning from the answer."""
        dialect = self._builder.dialect
        if self._how.drops_own_block:
            return dialect.reasons and not (prefill or dialect.opened)
        # Think tags are seldom control tokens, and other markers mostly are.
        exposed = self._how.drops_control_tokens and dialect.close not in ("", THINK_TAGS.close)
        return exposed and not prefill.closed

    async def _ids_of(self, prompt: Prompt) -> list[int] | None:
        return (await self._encode(prompt.text, prompt.cuts, counted=True))[1]

    async def _spell_start(self, prompt: Prompt, ids: list[int] | None, count: int) -> str | None:
        """The text of the prompt's first tokens."""
        ids = ids or await self._ids_of(prompt)
        return await self._tokenizer.decode(ids[:count]) if ids and self._tokenizer else None

    async def prepare(self, request: Request) -> HttpCall:
        if request.tools and self._how.drops_control_tokens:
            raise Unsupported(f"{self._server.kind.label}'s raw route drops the markers of calls.")
        prompt = await self._build(request)
        essentials, ids = await self._encode(prompt.text, prompt.cuts, not self._how.counts_prompt)
        sampling = request.settings.sampling
        notices = [*prompt.notices, *self._caveats(request)]
        if prompt.cuts and isinstance(essentials["prompt"], str):
            notices += marker_notices(self._builder.markers, request)

        if (
            self._how.cuts_prompt
            and ids
            and self.context
            and len(ids) >= self.context - _CONTEXT_MARGIN
        ):
            raise Overflow(
                f"The prompt has {len(ids):,} tokens, and {self._server.kind.label} has a context "
                f"of {self.context:,}. Shorten the prompt, start a new conversation, or enlarge "
                "the server's context."
            )
        room = self._room(prompt.text, ids)
        if self._how.no_limit == "room" and room and ids and (sampling.max_tokens or 0) > room:
            sampling = sampling.replace(max_tokens=room)  # These refuse a limit that cannot fit.
        reader = _RawReader(self._builder, prompt, partial(self._spell_start, prompt, ids), request)
        unclosed = (
            f"The reasoning never closed. If this model's closing marker is a control token, "
            f"{self._server.kind.label} has dropped it, and the answer is in the reasoning."
        )
        return HttpCall(
            self._server.path(self._how.path),
            request_body(self._server, self._defaults(room, request), sampling, essentials),
            SentPrompt(prompt.text, prompt.prefill_start),
            reader,
            await self._usage(prompt, ids),
            tuple(notices),
            unclosed if self._how.drops_control_tokens else "",
            request.settings.logprobs,
        )

    def _caveats(self, request: Request) -> list[str]:
        sampling, label = request.settings.sampling, self._server.kind.label
        notices = sampling_notices(self._server, sampling)
        fixed = self._how.fixed_temperature
        if fixed is not None and not is_set(self._server, sampling, "temperature"):
            notices.append(
                f"{label}'s raw route samples at temperature {fixed:g}, whatever the model "
                "recommends. Set the temperature to change that."
            )
        if self.loses_reasoning(request.prefill):
            notices.append(
                f"{label}'s raw route may drop this model's reasoning markers, and then the "
                "reasoning cannot be told from the answer. A skip is not affected."
            )
        return notices

    async def history_call(self, request: Request) -> tuple[str, Json] | None:
        """The path and body that make the server read the settled part of the prompt."""
        try:
            prompt = await self._build(request)
        except Unrenderable:
            return None
        if not (end := prompt.history_end):
            return None
        cuts = [cut for cut in prompt.cuts if cut < end]
        essentials, _ = await self._encode(prompt.text[:end], cuts, counted=False)
        body = request_body(self._server, {}, Sampling(max_tokens=1), essentials)
        return self._server.path(self._how.path), body

    def adapt(self, call: HttpCall, fault: ServerFault) -> bool:
        if fault.cause == "overflow":
            return self._learn_context(call, fault)
        if drop_refused_field(self._server, call.body, fault):
            return True
        if isinstance(call.body["prompt"], list):  # As llama-server does with a vision model.
            self._takes_ids = False
            return True
        return False

    def _learn_context(self, call: HttpCall, fault: ServerFault) -> bool:
        """SGLang's real limit can be below its card's. True if only our limit was too large."""
        if not fault.context:
            return False
        used = call.usage.prompt or _generous_estimate(call.prompt.text)
        known = self.context, self._reserved
        self.context = min(fault.context, self.context or fault.context)
        self._reserved = max(self._reserved, (fault.prompt_size or 0) - used)
        fits = used + self._reserved + _CONTEXT_MARGIN < self.context
        return fits and self._how.no_limit == "room" and known != (self.context, self._reserved)

    async def _encode(
        self, text: str, cuts: tuple[int, ...] | list[int], counted: bool
    ) -> tuple[Json, list[int] | None]:
        """The fields that carry the prompt, with one BOS at most, and the ids that it makes.

        Those cost a request, so they are fetched only to be `counted` or to be sent.
        """
        template, tokenizer = self._builder.template, self._tokenizer
        own = next((bos for bos in (template.bos, *_KNOWN_BOS) if bos and text.startswith(bos)), "")
        lacks_bos = not own and not template.bos and "bos_token" in template.source
        switch = {} if lacks_bos else dict(self._how.no_bos or {})
        if own and not switch and (not tokenizer or await tokenizer.bos_count() != 0):
            text, cuts = text[len(own) :], [cut - len(own) for cut in cuts]
        cuts = cuts if self._takes_ids else []
        ids = None
        if tokenizer and (counted or cuts):
            ids = await tokenizer.encode(text, cuts, bos=not switch)
        return switch | {"prompt": ids if cuts and ids else text}, ids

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
        # A server that stops at the marker which also closes the reasoning would lose the answer.
        if dialect.stop.strip() and dialect.stop not in dialect.opening + dialect.closing:
            layers.append(nested(how.stop_field, [dialect.stop]))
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


def _generous_estimate(text: str) -> int:
    """Asking for more than is left is refused."""
    return estimate_tokens(text) * 3 // 2


class _RawReader:
    def __init__(
        self,
        builder: PromptBuilder,
        prompt: Prompt,
        spell_start: Callable[[int], Awaitable[str | None]],
        request: Request,
    ) -> None:
        self._prompt, self._spell_start = prompt, spell_start
        self._prefilled = bool(request.prefill)
        dialect = builder.dialect
        stop = dialect.stop if dialect.stop.strip() else ""
        self._reading = Reading(dialect, prompt.start, stop, builder.call_reader(request))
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
        if self._reading.stopped:
            self._surplus += bool(chunk.text)
        return self._reading.feed(chunk.text)

    def finish(self, complete: bool) -> list[TextEvent]:
        return self._reading.finish()

    def transcript(self) -> Transcript:
        return self._prompt.transcript(self._reading.written)

    async def account(self, cached: int | None) -> SentPrompt:
        text, end = self._prompt.text, 0 if cached == 0 else None
        if cached:
            try:
                spelled = await self._spell_start(cached)
            except ThinkchatError:  # The reply is whole, and this only colours the inspector.
                spelled = None
            if spelled:
                # The server may have put a BOS before the text.
                end = common_prefix(text, spelled[max(0, spelled.find(text[:8])) :])
        return SentPrompt(text, self._prompt.prefill_start, end, generated=self._reading.written)
