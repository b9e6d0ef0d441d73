"""The chat route: the server renders the prompt, and is asked to continue the last message."""

import asyncio
import json
import re
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from thinkchat.backends.protocol import CannotPrefill
from thinkchat.backends.remote.chat_reader import (
    ChatReader,
    Details,
    as_ollama_takes_them,
    tool_fields,
)
from thinkchat.backends.remote.connection import ServerFault
from thinkchat.backends.remote.kinds import Continuation
from thinkchat.backends.remote.route import (
    HttpCall,
    marker_notices,
    read_chunks,
    schema_field,
    unused_joiner,
)
from thinkchat.backends.remote.server import Server, bias_field, logprob_fields
from thinkchat.backends.remote.stream import Json, at, merged, nested, text_at
from thinkchat.backends.remote.survey import ServerTokenizer
from thinkchat.core.messages import Message
from thinkchat.core.openai import reasoning_of, write_messages
from thinkchat.core.prefill import Prefill
from thinkchat.core.reply import SentPrompt, Usage
from thinkchat.core.request import Request
from thinkchat.core.settings import Sampling, Settings, template_args_table
from thinkchat.prompt.calls.convention import map_strings
from thinkchat.prompt.dialect import ANSWER, ASK, THINK_TAGS, THOUGHT, between, squashed
from thinkchat.prompt.frame import Markers
from thinkchat.support.text import estimate_tokens

if TYPE_CHECKING:
    from thinkchat.prompt.builder import PromptBuilder

# A prefill of fewer different characters may well be how the model itself goes on, as "[" is.
_DISTINCTIVE = 8
_SURELY_OWN = 3  # So few count as the model's own even where the server cannot be tried.
_TOKENS_AROUND_A_MESSAGE = 16
_ABOUT_EFFORT = r"(?i)effort|think value|does not support thinking"
_SWITCHED_OFF = "{} was told not to think, so the text of the skip was not sent."


class ChatRoute:
    """Prepares calls to a chat route, and learns how the server takes a prefill.

    `builder` only tells how the model spells its markers. `caveats` are said with every reply.
    """

    name = "chat"

    def __init__(
        self,
        server: Server,
        builder: "PromptBuilder | None",
        caveats: list[str],
        tokenizer: ServerTokenizer | None,
        context: int | None,
    ) -> None:
        self._caveats, self._tokenizer, self._context = caveats, tokenizer, context
        self._unproven = bool(builder and builder.dialect.unproven)
        builder = None if self._unproven else builder
        self._server, self._how = server, server.kind.chat
        self._profile = profile = server.profile
        by_user = profile.markers and between(*profile.markers)
        self._dialect = builder.dialect if builder else by_user
        if self._dialect and self._dialect.switch and self._how.templated:
            self._dialect = replace(self._dialect, off=False)  # Every request sets the switch.
        named = profile.markers or ("<think>", "</think>")
        self._markers = builder.markers if builder else Markers(name.strip() for name in named)
        self._arguments = template_args_table(profile.template_args)
        self._thinking_off = self._how.thinking_off
        self._previews: dict[Prefill, str | ServerFault] = {}
        self._echoes: dict[Prefill, str | None] = {}
        self._reasoning_field, self._refused_efforts = self._how.reasoning_field, set[str]()

    async def no_prefill(self) -> str | None:
        """Why no kind of prefill can work here."""
        samples = Prefill(answer=ANSWER), Prefill(THOUGHT), Prefill(THOUGHT, closed=True)
        reasons = [await self._objection(sample) for sample in samples]
        return reasons[0] if all(reasons) else None

    async def prepare(self, request: Request) -> HttpCall:
        request, messages, joiner, notices = await asyncio.to_thread(self._written, request)
        prefill, settings, sent = request.prefill, request.settings, None
        switched_off = bool(self._thinking_off) and _is_skip(request)
        if self._thinking_off and switched_off:
            sent = self._continuation(Prefill(answer=prefill.answer)) if prefill.answer else None
            sent = sent or Continuation(None)
            sent = sent.replace(fields=merged(sent.fields, self._thinking_off))
            notices += [_SWITCHED_OFF.format(self._server.kind.label)] if prefill.reasoning else []
        elif prefill:
            if objection := await self._objection(_sample(prefill)):
                raise CannotPrefill(objection)
            sent = self._continuation(await self._spaced(prefill))
        off = self._how.thinking_off
        thinking = not (switched_off or (off and off.items() <= self._profile.extra_body.items()))
        notices += self._server.sampling_notices(settings.sampling, thinking)
        request = request if thinking else request.replace(effort=None)
        arguments = {} if self._how.takes_arguments else self._arguments | request.template_args
        effort = None if self._effort_field(request) else request.effort
        notices += self._server.unsent_notices(arguments, effort) + self._caveats
        if settings.history == "exact":
            notices.append("Exact history needs a raw route: using template history.")
        history = await asyncio.to_thread("".join, map(_listed, messages)) + "[assistant]\n"
        prompt = SentPrompt(history + _listed_prefill(prefill), len(history), exact=False)
        size = estimate_tokens(prefill.reasoning + prefill.answer)
        request = await self._fitted(request, prompt)
        travels = Prefill(answer=prefill.answer) if switched_off else prefill
        echoed = await self._echoed(travels, sent)
        tools, model = request.tools, self._server.model
        return HttpCall(
            self._path(sent),
            self._body(request, messages, sent),
            prompt,
            ChatReader(prompt, self._dialect, prefill, sent, echoed, tools, model),
            Usage(prefill=size, estimated=("prefill",) if prefill else ()),
            tuple(notices),
            settings.logprobs,
            joiner,
        )

    def adapt(self, call: HttpCall, fault: ServerFault) -> bool:
        if fault.cause == "overflow":
            return False
        if any(name in call.body and name in fault.said for name in self._thinking_off or ()):
            self._thinking_off = None  # This model always thinks.
            return True
        effort = self._how.effort_field and at(call.body, self._how.effort_field)
        untried = isinstance(effort, str) and effort not in self._refused_efforts
        if untried and re.search(_ABOUT_EFFORT, fault.said):
            self._refused_efforts.add(str(effort))
            return True
        field = None if self._how.needs_reasoning else self._reasoning_field
        was_sent = any(field in message for message in call.body["messages"])
        if was_sent and re.search(rf"\b{field}\b", fault.said):  # A strict server names it.
            self._reasoning_field = None
            return True
        return self._server.drop_refused_field(call.body, fault)

    def _path(self, sent: Continuation | None) -> str:
        own = sent and sent.message and self._how.prefill_path
        return self._server.path(own or self._how.path)

    def _written(self, request: Request) -> tuple[Request, list[Json], str, list[str]]:
        """The request and its messages with a joiner in each marker, that joiner, and a notice."""
        messages, prefill, tools = self._messages(request), request.prefill, request.tools
        if self._server.kind.quotes_markers:
            return request, messages, "", []
        offered = tools.offered if tools else ()
        sent = [messages, offered, prefill.reasoning, prefill.answer]
        text = json.dumps(sent, ensure_ascii=False)
        if not self._markers.find(text):
            return request, messages, "", []
        joiner = unused_joiner(text)
        mask = partial(self._markers.mask, sentinel=joiner)
        masked = request.replace(
            prefill=Prefill(mask(prefill.reasoning), prefill.closed, mask(prefill.answer)),
            tools=tools and tools.replace(offered=tuple(map_strings(offered, mask))),
        )
        notices = marker_notices(self._markers, request)
        return masked, map_strings(messages, mask), joiner, notices

    def _effort_field(self, request: Request) -> str | None:
        taken = request.effort and request.effort not in self._refused_efforts
        known = not self._how.efforts or request.effort in self._how.efforts
        return self._how.effort_field if taken and known else None

    async def _fitted(self, request: Request, prompt: SentPrompt) -> Request:
        """With a limit that fits, for a server that would make room by cutting the prompt."""
        raw, tokenizer = self._server.kind.raw, self._tokenizer
        if not (raw and raw.cuts_prompt and tokenizer and self._context):
            return request
        tools = json.dumps(request.tools.offered) if request.tools else ""
        size = await tokenizer.count(prompt.text + tools) or estimate_tokens(prompt.text + tools)
        size += _TOKENS_AROUND_A_MESSAGE * (len(request.messages) + 2)
        if (room := self._context - size) <= 0:
            raise self._server.too_long(f"about {size:,}", self._context)
        sampling = request.settings.sampling
        sampling = sampling.replace(max_tokens=min(room, sampling.max_tokens or room))
        return request.replace(settings=request.settings.replace(sampling=sampling))

    async def _echoed(self, prefill: Prefill, sent: Continuation | None) -> Prefill:
        """What of the prefill the reply may begin with.

        A distinctive prefill shows its own echo. For any other, the server is tried.
        """
        if not sent or sent.echoes is not None:
            return prefill if sent and sent.echoes else Prefill()
        sample, texts = _sample(prefill), (prefill.reasoning, prefill.answer)
        doubtful = any(0 < len(set(squashed(text))) < _DISTINCTIVE for text in texts)
        if doubtful and sample not in self._echoes:
            self._echoes[sample] = await self._first_token(sample)
        if (written := self._echoes.get(sample)) is None:
            thought, answer = (len(set(squashed(text))) > _SURELY_OWN for text in texts)
        else:
            thought, answer = THOUGHT in written, ANSWER in written
        return Prefill(texts[0] if thought else "", prefill.closed, texts[1] if answer else "")

    async def _first_token(self, sample: Prefill) -> str | None:
        """All that comes back for this prefill and a limit of one token. None if that fails."""
        request = Request((Message.user(ASK),), Settings(sampling=Sampling(max_tokens=1)))
        sent = self._continuation(sample)
        if self._thinking_off and sent and not sample.reasoning:
            sent = sent.replace(fields=merged(sent.fields, self._thinking_off))
        body = self._body(request, self._messages(request), sent)
        try:
            stream = read_chunks(self._server, self._path(sent), body, asyncio.Event())
            async with aclosing(stream):
                chunks = [chunk async for chunk in stream]
        except ServerFault as fault:
            if fault.cause not in ("refused", "busy"):
                raise
            return None
        written = "".join(chunk.reasoning + chunk.text for chunk in chunks)
        as_asked = any(chunk.finish == "length" for chunk in chunks) or not written
        return written if as_asked or THOUGHT in written or ANSWER in written else None

    def _continuation(self, prefill: Prefill) -> Continuation | None:
        return self._how.continuer(prefill, self._dialect) if self._how.continuer else None

    def _messages(self, request: Request) -> list[Json]:
        """A model thinks across the steps of a tool loop, so there it gets its thoughts back."""
        how, model = self._how, self._server.model
        in_loop = bool(request.tools) or any(message.calls for message in request.messages)
        field = self._reasoning_field if in_loop or how.templated or how.native_calls else None
        written = write_messages(request.settings.system, request.messages, field)
        replies = (message for message in request.messages if message.role == "assistant")
        for message in (message for message in written if message["role"] == "assistant"):
            details = Details(model).of(next(replies)) if in_loop else None
            if field and (details or not (message[field] or how.needs_reasoning)):
                del message[field]
            if details:
                message["reasoning_details"] = details
        return as_ollama_takes_them(written) if how.native_calls else written

    def _body(self, request: Request, messages: list[Json], sent: Continuation | None) -> Json:
        essentials: Json = {"messages": messages}
        defaults = dict(self._how.fields) | logprob_fields(request, self._how.logprobs)
        if self._how.templated and (not self._dialect or self._dialect.reasons):
            defaults["chat_template_kwargs"] = (self._dialect or THINK_TAGS).thinking_on
        if self._how.takes_arguments and (arguments := self._arguments | request.template_args):
            essentials["chat_template_kwargs"] = arguments
        if path := self._effort_field(request):
            essentials = merged(essentials, nested(path, request.effort))
        if sent and sent.message:
            essentials["messages"] = [*messages, {"role": "assistant"} | sent.message]
        essentials |= schema_field(self._how.schema_field, request, self._server.kind.label)
        tools = tool_fields(request.tools, self._how)
        fields = merged(essentials, tools, bias_field(request), sent.fields if sent else {})
        return self._server.body(defaults, request.settings.sampling, fields)

    async def _objection(self, sample: Prefill) -> str | None:
        if not self._how.continuer:
            return "its chat route has no known way to continue a reply"
        if self._unproven and not self._how.preview_path:
            return "its chat route cannot show where the prefill would land"
        if sample.reasoning and self._dialect and not self._dialect.reasons:
            return "the model's chat template has no reasoning block"
        if not self._continuation(sample):
            return "its chat route cannot leave the reasoning open"
        if not self._how.preview_path:
            return None
        tail = await self._preview(self._how.preview_path, sample)
        if isinstance(tail, ServerFault):
            return f'its chat route answers "{tail.said}"'
        return None if self._is_right(tail, sample) else "its chat route garbles the prefill"

    async def _preview(self, path: str, sample: Prefill) -> str | ServerFault:
        """What the server's prompt has after the question, or the server's refusal."""
        if sample not in self._previews:
            request = Request((Message.user(ASK),))
            body = self._body(request, self._messages(request), self._continuation(sample))
            try:
                shown = await self._server.connection.fetch(self._server.path(path), body)
                self._previews[sample] = text_at(shown, "prompt").partition(ASK)[2]
            except ServerFault as fault:
                if fault.cause != "refused":
                    raise
                self._previews[sample] = fault
        return self._previews[sample]

    async def _spaced(self, prefill: Prefill) -> Prefill:
        """With the line breaks that the server leaves out around the markers.

        Without them, a model may start a new turn where its answer is due.
        """
        dialect, path = self._dialect, self._how.preview_path
        if not (path and dialect and dialect.open and dialect.reasons):
            return prefill
        tail = await self._preview(path, Prefill(THOUGHT, True, ANSWER))
        if isinstance(tail, ServerFault):
            return prefill
        before, close, after = dialect.closing.partition(dialect.close)
        lead = dialect.opening.partition(dialect.open)[2] if dialect.open + THOUGHT in tail else ""
        before = before if prefill.closed and THOUGHT + close in tail else ""
        after = after if prefill.closed and close + ANSWER in tail and after.isspace() else ""
        return Prefill(lead + prefill.reasoning + before, prefill.closed, after + prefill.answer)

    def _is_right(self, tail: str, sample: Prefill) -> bool:
        """Whether the prompt ends in the prefill, with no second block before it."""
        dialect = self._dialect or THINK_TAGS
        tail, expected, opening = map(squashed, (tail, dialect.spell(sample), dialect.open))
        if opening in tail:
            return tail.endswith(expected) and (not opening or tail.count(opening) == 1)
        return bool(sample.answer) and not sample.reasoning and tail.endswith(sample.answer)


def _is_skip(request: Request) -> bool:
    """Whether the closed reasoning is only there to keep the model from thinking."""
    prefill, earlier = request.prefill, request.resumes
    if earlier:
        return prefill.closed and not earlier.thought.text_by("model")
    return prefill.closed and not (prefill.reasoning and prefill.answer)


def _sample(prefill: Prefill) -> Prefill:
    """A prefill of the same shape."""
    return Prefill(prefill.reasoning and THOUGHT, prefill.closed, prefill.answer and ANSWER)


def _listed(message: Json) -> str:
    calls = "".join(f"\n[call] {call['function']}" for call in message.get("tool_calls", ()))
    turn = Prefill(reasoning_of(message) or "", True, _listed_content(message["content"]) + calls)
    return f"[{message['role']}]\n{_listed_prefill(turn)}\n\n"


def _listed_content(content: str | list[Json]) -> str:
    if isinstance(content, str):
        return content
    return "".join(part.get("text", "[image]\n") for part in content)


def _listed_prefill(prefill: Prefill) -> str:
    if not prefill.reasoning:
        return prefill.answer or ("[no reasoning]\n" if prefill.closed else "")
    answer = f"\n[answer]\n{prefill.answer}" if prefill.closed else ""
    return f"[reasoning]\n{prefill.reasoning}{answer}"
