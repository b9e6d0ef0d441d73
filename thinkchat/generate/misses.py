"""Explaining why a turn read again what an earlier turn had read."""

from thinkchat.backends.protocol import Backend
from thinkchat.core.reply import Miss, Reply, SentPrompt
from thinkchat.prompt.dialect import Dialect
from thinkchat.support.records import Record
from thinkchat.support.text import CHARS_PER_TOKEN

_SLACK = 8  # Engines read the last few tokens again, and go back to a checkpoint before them.


class PreviousPrompt(Record, frozen=True):
    """The reply whose prompt should still be cached. `same_question`: it is being redone."""

    reply: Reply
    prompt: SentPrompt
    same_question: bool = False
    unanswered: bool = False
    other_tools: bool = False
    warmed_since: bool = True  # It may have been. If not, no miss was paid for in advance.
    only_added: bool = True  # No earlier message has changed since, so a miss is the template's.


async def explain_miss(
    backend: Backend,
    dialect: Dialect | None,
    earlier: PreviousPrompt,
    reply: Reply,
    prompt: SentPrompt,
) -> Miss | None:
    from thinkchat.drift.diagnose import diagnose  # Late: a first turn has no miss to explain.

    before, usage = earlier.reply, reply.usage
    expected, held = earlier.prompt.text + earlier.prompt.generated, before.context_used
    started = (before.usage.prefill or 0) + before.usage.carried
    read_before = None if before.usage.prompt is None else before.usage.prompt - started
    if earlier.same_question:
        # The old reply and its prefill are given up on purpose.
        end = earlier.prompt.prefill_start
        if 0 < end - prompt.prefill_start < _SLACK:
            end = prompt.prefill_start
        expected, held = expected[:end], read_before
    lost = None if held is None or usage.cached is None else max(0, held - usage.cached)
    inexact = bool({"prompt", "cached", "generated"} & {*usage.estimated, *before.usage.estimated})

    if before.model != reply.model:
        why = f"The last turn ran on {before.model}, whose cache {reply.model} cannot use."
        return Miss("model changed", why, 0, "", "", "", held, inexact, bool(usage.warmed))
    if earlier.prompt.exact != prompt.exact:
        return None
    if miss := diagnose(expected, prompt.text, dialect):
        miss = _corrected(miss, earlier, reply)
        reached = prompt.cached_end
        hidden = bool(usage.warmed) if reached is None else reached > miss.offset
        hidden = hidden and earlier.warmed_since
        if hidden or lost is None:
            lost = await backend.count_tokens(expected[miss.offset :])
            inexact = lost is None
        if lost is None:
            lost = round((len(expected) - miss.offset) / CHARS_PER_TOKEN)
        return miss.replace(tokens_lost=lost, estimated=inexact, hidden=hidden)
    if usage.cached is not None and read_before and usage.cached < read_before - _SLACK:
        return _dropped(reply, prompt).replace(tokens_lost=lost, estimated=inexact)
    return None


def _corrected(miss: Miss, earlier: PreviousPrompt, reply: Reply) -> Miss:
    """What is known about the two turns beats what their texts suggest."""
    from thinkchat.drift.diagnose import blame_template, with_cause

    then, now = earlier.reply.settings, reply.settings
    if then and now and then.system != now.system:
        return with_cause(miss, "system text changed")
    if earlier.other_tools:
        return with_cause(miss, "tools changed")
    if reply.dropped > earlier.reply.dropped:
        why = "The conversation outgrew the context, so its oldest turns left the prompt."
        return miss.replace(cause="oldest turns dropped", explanation=why)
    if earlier.unanswered and not earlier.same_question:
        why = "The last reply had no answer, so it was left out and its question joined this one."
        return miss.replace(cause="reply left out", explanation=why)
    return blame_template(miss) if earlier.only_added and not earlier.same_question else miss


def _dropped(reply: Reply, prompt: SentPrompt) -> Miss:
    holder, why = "server", "It may have restarted, or given the slot to another request."
    if reply.route == "embedded":
        holder, why = "engine", "It had no snapshot or checkpoint left for that point."
    elif not prompt.exact:
        why = "It dropped them, or its own chat template wrote them differently this time."
    offset = prompt.cached_end or 0
    text = prompt.text[offset : offset + 60]
    return Miss(
        f"same prompt, but the {holder} dropped it",
        f"The earlier turns were sent unchanged, yet the {holder} read them again. {why}",
        offset,
        prompt.text[max(0, offset - 60) : offset],
        text,
        text,
    )
