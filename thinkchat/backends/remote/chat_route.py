"""The chat route: the server renders the prompt, and is asked to continue the last message."""

from dataclasses import replace
from typing import TYPE_CHECKING

from thinkchat.backends.protocol import CannotPrefill
from thinkchat.backends.remote.body import (
    drop_refused_field,
    logprob_fields,
    request_body,
    sampling_notices,
)
from thinkchat.backends.remote.chat_calls import parse_arguments, tool_fields
from thinkchat.backends.remote.chat_reader import ChatReader
from thinkchat.backends.remote.continuations import Continuation
from thinkchat.backends.remote.data import Json, merged, text_at
from thinkchat.backends.remote.faults import ServerFault
from thinkchat.backends.remote.probe import Server
from thinkchat.backends.remote.route import HttpCall, marker_notices
from thinkchat.messages import Message
from thinkchat.openai import write_messages
from thinkchat.prefill import Prefill
from thinkchat.prompt.dialect import THINK_TAGS, between
from thinkchat.prompt.markers import Markers
from thinkchat.prompt.trials import ANSWER, ASK, THOUGHT
from thinkchat.prompt.words import squashed
from thinkchat.reply import SentPrompt, Usage
from thinkchat.request import Request
from thinkchat.settings import template_args_table
from thinkchat.text import estimate_tokens

if TYPE_CHECKING:
    from thinkchat.prompt.builder import PromptBuilder

UNSENT_ARGUMENTS = "Not sent, as {} takes no template arguments: {}."
_SWITCHED_OFF = "{} was told not to think, so the text of the skip was not sent."


class ChatRoute:
    """`builder`, where a template is known, only tells how the model spells its markers.

    `caveats` are said with every reply.
    """

    name = "chat"

    def __init__(self, server: Server, builder: "PromptBuilder | None", caveats: list[str]) -> None:
        self._caveats = caveats
        self._unproven = bool(builder and builder.dialect.unproven)
        builder = None if self._unproven else builder
        self._server, self._how = server, server.kind.chat
        self._profile = profile = server.connection.endpoint.profile
        self._dialect = (
            builder.dialect if builder else profile.markers and between(*profile.markers)
        )
        if self._dialect and self._dialect.switch and self._how.templated:
            self._dialect = replace(self._dialect, off=False)  # Every request sets the switch.
        named = profile.markers or ("<think>", "</think>")
        self._markers = builder.markers if builder else Markers(each.strip() for each in named)
        self._arguments = template_args_table(profile.template_args)
        self._thinking_off = self._how.thinking_off
        self._previews: dict[Prefill, str | ServerFault] = {}

    async def no_prefill(self) -> str | None:
        """Why no kind of prefill can work here."""
        samples = Prefill(answer=ANSWER), Prefill(THOUGHT), Prefill(THOUGHT, closed=True)
        reasons = [await self._objection(sample) for sample in samples]
        return reasons[0] if all(reasons) else None

    async def prepare(self, request: Request) -> HttpCall:
        prefill, settings = request.prefill, request.settings
        sent, notices = None, []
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
        thinking = not switched_off and not self._always_off()
        notices += sampling_notices(self._server, settings.sampling, thinking)
        if self._arguments and not self._how.takes_arguments:
            notices.append(
                UNSENT_ARGUMENTS.format(self._server.kind.label, ", ".join(self._arguments))
            )
        notices += marker_notices(self._markers, request)
        notices += self._caveats
        if settings.history == "exact":
            notices.append("Exact history needs a raw route: using template history.")
        messages = self._messages(request)
        history = "".join(map(_listed, messages)) + "[assistant]\n"
        prompt = SentPrompt(history + _listed_prefill(prefill), len(history), exact=False)
        size = estimate_tokens(prefill.reasoning + prefill.answer)
        return HttpCall(
            self._server.path((sent and sent.message and self._how.prefill_path) or self._how.path),
            self._body(request, messages, sent),
            prompt,
            ChatReader(prompt, self._dialect, prefill, sent),
            Usage(prefill=size, estimated=("prefill",) if prefill else ()),
            tuple(notices),
            alternatives=settings.logprobs,
        )

    def adapt(self, call: HttpCall, fault: ServerFault) -> bool:
        if fault.cause == "overflow":
            return False
        if any(name in call.body and name in fault.said for name in self._thinking_off or ()):
            self._thinking_off = None  # This model always thinks.
            return True
        return drop_refused_field(self._server, call.body, fault)

    def _always_off(self) -> bool:
        off = self._how.thinking_off
        return bool(off and off.items() <= self._profile.extra_body.items())

    def _continuation(self, prefill: Prefill) -> Continuation | None:
        return self._how.continuer(prefill, self._dialect) if self._how.continuer else None

    def _messages(self, request: Request) -> list[Json]:
        how = self._how
        field = "reasoning_content" if how.templated or how.calls_need_reasoning else None
        messages = write_messages(request.settings.system, request.messages, field)
        for message in messages:
            if not (how.templated or "tool_calls" in message):
                message.pop("reasoning_content", None)
        if self._how.native_calls:
            parse_arguments(messages)
        return [
            {key: value for key, value in each.items() if value or key == "content"}
            for each in messages
        ]

    def _body(self, request: Request, messages: list[Json], sent: Continuation | None) -> Json:
        essentials: Json = {"messages": messages}
        defaults = dict(self._how.fields) | logprob_fields(request, self._how.logprobs)
        if self._how.templated and (not self._dialect or self._dialect.reasons):
            defaults["chat_template_kwargs"] = (self._dialect or THINK_TAGS).thinking_on
        if self._arguments and self._how.takes_arguments:
            essentials["chat_template_kwargs"] = self._arguments
        if sent and sent.message:
            essentials["messages"] = [*messages, {"role": "assistant"} | sent.message]
        tools = tool_fields(request.tools, self._how.native_calls)
        fields = merged(essentials, tools, sent.fields if sent else {})
        return request_body(self._server, defaults, request.settings.sampling, fields)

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
        lead = dialect.opening.partition(dialect.open)[2] * (dialect.open + THOUGHT in tail)
        before *= prefill.closed and THOUGHT + close in tail
        after *= prefill.closed and close + ANSWER in tail and after.isspace()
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
    calls = "".join(f"\n[call] {each['function']}" for each in message.get("tool_calls", ()))
    turn = Prefill(message.get("reasoning_content", ""), True, message["content"] + calls)
    return f"[{message['role']}]\n{_listed_prefill(turn)}\n\n"


def _listed_prefill(prefill: Prefill) -> str:
    if not prefill.reasoning:
        return prefill.answer or ("[no reasoning]\n" if prefill.closed else "")
    answer = f"\n[answer]\n{prefill.answer}" if prefill.closed else ""
    return f"[reasoning]\n{prefill.reasoning}{answer}"
