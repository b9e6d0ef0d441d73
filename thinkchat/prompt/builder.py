"""From a request to the exact text that the model is given."""

import json
from collections.abc import Callable, Iterable
from dataclasses import replace
from datetime import date
from functools import cached_property
from typing import Any

from thinkchat.core.messages import Image, Message, Part, Pin, ToolCall, ToolResult, Transcript
from thinkchat.core.prefill import Prefill
from thinkchat.core.request import Request
from thinkchat.core.settings import Sampling
from thinkchat.prompt.calls.convention import Calling, map_strings, tidy_messages, tidy_tool
from thinkchat.prompt.calls.derive import derive_calling
from thinkchat.prompt.calls.format import MARKER
from thinkchat.prompt.calls.reader import CallReader
from thinkchat.prompt.derive import derive_dialect
from thinkchat.prompt.dialect import KNOWN, THINKING_ON, Dialect
from thinkchat.prompt.frame import (
    ExactHistory,
    Frame,
    Head,
    Markers,
    extract,
    markers_in,
    texts_of,
    unused_characters,
)
from thinkchat.prompt.template import Template
from thinkchat.support.errors import Unsupported
from thinkchat.support.records import Record
from thinkchat.support.text import common_prefix

_THOUGHT_START = 24  # Characters by which a thought is found in what the model wrote.


class Prompt(Record, frozen=True):
    """A rendered prompt, with the places that an engine needs. Offsets count characters."""

    text: str
    start: Prefill  # What the parser starts from.
    turn_start: int  # The end of the last assistant header.
    prefill_start: int  # Where the text departs from the baseline's.
    open_start: int  # Where the prefill's last text starts, if no marker follows it.
    user_spans: tuple[int, ...]  # The start and the end of each user message and tool result.
    cuts: tuple[int, ...]  # Inside markers that are only text: no token may span these.
    pins: tuple[Pin, ...]
    template: str
    notices: tuple[str, ...] = ()
    picked: int = 0  # So many last characters are a token of their own, whatever was pinned.

    @property
    def history_end(self) -> int:
        """Where the newest user message starts: all before it is known before the user types."""
        return self.user_spans[-2] if len(self.user_spans) > 1 else 0

    def transcript(self, generated: str, pin: Pin | None = None) -> Transcript:
        """The turn, with what the model added. `pin` holds the ids that it sampled."""
        start = self.turn_start
        known = filter(None, (*self.pins, pin))
        pins = [Pin(old.offset - start, old.ids) for old in known if old.offset >= start]
        cuts = tuple(cut - start for cut in self.cuts if cut >= start)
        return Transcript(self.text[start:] + generated, self.template, cuts, tuple(pins))


class PromptBuilder:
    """Builds one model's prompts. `special_tokens` are the model's own, where they are known."""

    def __init__(self, template: Template, special_tokens: Iterable[str] = ()) -> None:
        self.template = template
        self.dialect = self._as_rendered = dialect = derive_dialect(template)
        own = {dialect.close, dialect.stop, template.bos, template.eos, *special_tokens}
        own |= markers_in(template.source + dialect.opening + dialect.closing + dialect.ending)
        self._known_markers = own | {dialect.open, "<think>", "</think>"}
        self.markers = Markers(self._known_markers)
        self._exact = ExactHistory(template, dialect)
        self._last: tuple[object, Prompt] | None = None

    @cached_property
    def calling(self) -> Calling:
        """How the template does tools, derived on first use. Raises Unsupported if it cannot."""
        return derive_calling(self.template)

    @cached_property
    def _markers_with_calls(self) -> Markers:
        return Markers(self._known_markers | self.call_markers())

    def open_the_block(self) -> bool:
        """Have every later prompt end with the opening marker. False if there is none to add."""
        if not self.dialect.reasons or self.dialect.opened or self.dialect.unproven:
            return False
        self.dialect = replace(self.dialect, opened=self.dialect.opening)
        return True

    @cached_property
    def takes_tools(self) -> bool:
        """Blocks on first use."""
        try:
            return bool(self.calling)
        except Unsupported:
            return False

    def call_markers(self) -> set[str]:
        """The markers of its calls, or none if it cannot do tools. Blocks on first use."""
        return self.calling.form.markers if self.takes_tools else set()

    def call_opener(self) -> str:
        """The marker that starts a call and nothing else, if there is one. Blocks on first use."""
        if not self.call_markers():
            return ""
        form, dialect = self.calling.form, self.dialect
        marker = MARKER.match(form.opening.strip())
        others = dialect.opening + dialect.closing + dialect.direct + dialect.ending + dialect.stop
        return marker[0] if marker and not form.header_end and marker[0] not in others else ""

    def call_reader(self, request: Request) -> CallReader | None:
        """For one pass's answer. Blocks if no prompt with tools has been built yet."""
        if not (request.tools and request.tools.offered):
            return None
        tools, forced = request.tools, self._forced_start(request)
        # Calls that were made before are read again, from the prompt.
        previews = tools.streamed and not (request.resumes and request.resumes.calls)
        return CallReader(self.calling.form, tools.offered, forced, not tools.parallel, previews)

    def variables(self, request: Request) -> dict[str, Any]:
        """For the template. Its own switch is left alone until the conversation has reasoning."""
        reasoned = request.prefill.reasoning or any(turn.reasoning for turn in request.messages)
        switches = self.dialect.thinking_on if reasoned else THINKING_ON
        effort = self.template.effort_variables(request.effort)
        return switches | self.template.variables | effort | request.template_args

    def build(self, request: Request) -> Prompt:
        """The request's prompt. Blocks while the sandbox renders: call it off the event loop.

        The last one is kept, since a turn measures its prompt before it sends it.
        """
        settings = request.settings.replace(sampling=Sampling())
        shown = request.replace(settings=settings, reasoning_limit=None, probed=False, schema=None)
        # Equal dictionaries can render differently: by their order, or as 1 and true.
        key = shown, repr((request.tools, request.template_args)), self.dialect, date.today()
        if not (last := self._last) or last[0] != key:
            self._last = last = key, self._build(request.without_images())
        return last[1]

    def _build(self, request: Request) -> Prompt:
        settings, prefill, given = request.settings, request.prefill, request.messages
        dialect = self._dialect_for(request)
        if prefill and dialect.unproven:
            raise Unsupported(dialect.unproven)
        tools = list(map(tidy_tool, request.tools.listed)) if request.tools else []
        has_calls = any(message.role == "tool" or message.calls for message in given)
        calling = self.calling if tools or has_calls else None
        markers = self._markers_with_calls if calling else self.markers
        if has_calls:
            given = tuple(tidy_messages(given))
        texts = [self.template.source, settings.system, prefill.reasoning, prefill.answer]
        texts += [json.dumps([tools, request.template_args], ensure_ascii=False)]
        texts += texts_of([*given, request.resumes] if request.resumes else given)
        sentinels = cut, edge, pinned = unused_characters(texts, 3)

        def mask(text: str) -> str:
            return markers.mask(text, cut)

        system, tools = mask(settings.system), map_strings(tools, mask)
        variables = self.variables(request) | map_strings(request.template_args, mask)
        rendered, day = self._as_rendered, settings.day
        frame = Frame(self.template, rendered, system, day, variables, calling, tools, sentinels)
        messages = [_masked(message, mask, edge) for message in given]
        obstacle = settings.history == "exact" and self._exact.obstacle(frame, messages)
        if settings.history == "exact" and not obstacle:
            head, ids = self._exact.render(frame, messages, cut, pinned)
        else:
            head, ids = frame.head(frame.render(messages)), []
        if not head.closed:
            head = head._replace(tail=dialect.opened)
        inexact = f"Exact history is not possible ({obstacle}): using template history."

        start = prefill or Prefill(closed=head.closed)
        answering = start.closed or not self.dialect.reasons
        forced = self._forced_start(request, cut) if answering else ""
        masked = Prefill(mask(prefill.reasoning), prefill.closed, mask(prefill.answer))
        history, offsets = extract(head.text, sentinels)
        turn, turn_offsets = extract(
            _spell(dialect, masked, head, request.may_call) + forced, [cut]
        )
        all_pins = list(map(Pin, offsets[pinned], ids))
        earlier = request.resumes.transcript if request.resumes else None
        if earlier and earlier.template == self.template.fingerprint:
            resumed = (pin for pin in earlier.pins if pin.offset < len(turn))
            all_pins += [Pin(len(history) + pin.offset, pin.ids) for pin in resumed]
        open_text = "" if request.picked else prefill.open_text
        unused = self.template.unused_notice(request.template_args)
        notices = self.dialect.unproven, inexact if obstacle else None, unused
        return Prompt(
            text=history + turn,
            start=start,
            turn_start=len(history),
            prefill_start=len(history) + common_prefix(turn, head.tail),
            open_start=len(history) + len(turn) - len(forced.replace(cut, "") or open_text),
            user_spans=tuple(offsets[edge]),
            cuts=(*offsets[cut], *(len(history) + offset for offset in turn_offsets[cut])),
            pins=tuple(all_pins),
            template=self.template.fingerprint,
            notices=tuple(filter(None, notices)),
            picked=len(request.picked),
        )

    def _dialect_for(self, request: Request) -> Dialect:
        """A thought goes on in the model's own spelling of its opening, which the cache holds."""
        earlier = request.resumes.transcript if request.resumes else None
        if not (earlier and request.prefill.reasoning):
            return self.dialect
        if self.dialect.reasons:
            opening, found, _ = earlier.text.partition(request.prefill.reasoning[:_THOUGHT_START])
            marker = self.dialect.opening.strip()
            respaced = found and marker in opening and not opening.replace(marker, "").strip()
            return replace(self.dialect, opening=opening) if respaced else self.dialect
        written = earlier.text.lstrip()  # It may have opened a block unknown to the template.
        for known in KNOWN:
            if written.startswith(known.open):
                opening = known.opening if written.startswith(known.opening) else known.open
                return replace(known, opening=opening)
        return self.dialect

    def _forced_start(self, request: Request, cut: str = "") -> str:
        """The markup that ends a closed prompt: the reply's calls so far, or the start of one."""
        if not (request.tools and request.tools.offered):
            return ""
        after_text = bool(request.prefill.answer)
        if request.resumes and request.resumes.calls:
            return self.calling.form.lead(after_text) + self._spell_calls(request.resumes, cut)
        if not request.tools.required:
            return ""
        earlier_calls = sum(len(message.calls) for message in request.messages)
        return self.calling.forced_start(request.tools, after_text, earlier_calls)

    def _spell_calls(self, reply: Message, cut: str) -> str:
        """A reply's calls without their opening and closing, so that another can follow."""
        reply, form = next(tidy_messages([reply])), self.calling.form
        if cut:
            reply = _masked(reply, lambda text: self._markers_with_calls.mask(text, cut), "")
        frame = Frame(self.template, self._as_rendered, "", None, THINKING_ON, self.calling)
        spelled = replace(frame, sentinels=list(cut)).spell_calls(reply.calls)
        return spelled.removeprefix(form.opening).removesuffix(form.closing.rstrip())


def _spell(dialect: Dialect, prefill: Prefill, head: Head, may_call: bool) -> str:
    if not prefill:
        return head.tail
    if head.closed and not (head.tail or prefill.reasoning):
        return prefill.answer
    turn = dialect.spell(prefill)
    # Where a call stands in place of the answer, what opens the answer would rule it out.
    undecided = may_call and prefill.closed and not prefill.answer
    return turn.removesuffix(dialect.direct) if undecided else turn


def _masked(message: Message, mask: Callable[[str], str], edge: str) -> Message:
    if message.role == "user":
        return Message.user(_with_edges(mask(message.content), edge))
    return message.replace(parts=tuple(_masked_part(part, mask, edge) for part in message.parts))


def _masked_part(part: Part, mask: Callable[[str], str], edge: str) -> Part:
    if isinstance(part, ToolResult):
        return part.replace(content=_with_edges(mask(part.content), edge))
    if isinstance(part, ToolCall):
        arguments = json.dumps(map_strings(json.loads(part.arguments), mask), ensure_ascii=False)
        return part.replace(name=mask(part.name), arguments=arguments)
    return part if isinstance(part, Image) else part.replace(text=mask(part.text), spans=())


def _with_edges(text: str, edge: str) -> str:
    """Mark the text inside its outer whitespace, which the template must still be able to trim."""
    body = text.strip()
    start = text.find(body)
    return text[:start] + edge + body + edge + text[start + len(body) :]
