"""A reply's figures, as JSON for scripts and as labels for people, and how two replies differ."""

import re
from difflib import SequenceMatcher
from typing import Any, Literal

from thinkchat.core.logprobs import Token, unpacked
from thinkchat.core.node import Node
from thinkchat.core.reply import Miss, Probe, Reply, Usage
from thinkchat.support import records
from thinkchat.support.text import one_line, utf8_decoder

UNKNOWN = "–"
_DERIVED = {"evaluated": ("prompt", "cached"), "answer": ("generated", "reasoning")}
Range = tuple[int, int]
_WORD = re.compile(r"\S+")


def as_json(message: Node, conversation: str | None) -> dict[str, Any]:
    reply = message.reply or Reply()
    return {
        "conversation": conversation,
        "reasoning": message.reasoning,
        "answer": message.content,
        "finish": reply.finish,
        "reasoning_end": reply.reasoning_end,
        "prefill": records.dump(reply.prefill) | {"route": reply.route, "applied": reply.applied},
        "probes": probes_json(reply),
        "fired": records.dump(reply.fired),
        "tokens": _tokens_json(unpacked(reply.logprobs).tokens) if reply.logprobs else None,
        "usage": records.dump(reply.usage),
        "timing": records.dump(reply.timing),
        "cache": {"fingerprint": reply.fingerprint, "miss": records.dump(reply.miss)},
        "model": reply.model,
        "preset": reply.preset.name or None,
        "wrapped_up": message.wrapped_up,
        "looping": reply.looping,
        "notices": list(reply.notices),
        "error": reply.error,
    }


def probes_json(reply: Reply) -> list[dict[str, Any]]:
    return [
        {"at": probe.at, "answer": probe.answer, "confidence": probe.confidence}
        for probe in reply.probes
    ]


def _tokens_json(tokens: list[Token]) -> list[dict[str, Any]]:
    """A character that spans several tokens is the text of the last of them."""
    decoder = utf8_decoder()
    return [
        {
            "text": decoder.decode(token.raw),
            "logprob": token.logprob,
            "top": [{"text": other.text, "logprob": other.logprob} for other in token.top],
        }
        for token in tokens
    ]


def about(figure: str, estimated: bool) -> str:
    return f"~{figure}" if estimated else figure


def count(usage: Usage, name: str) -> str:
    """A dash if unknown, and a tilde before an estimate."""
    value = getattr(usage, name)
    if value is None:
        return UNKNOWN
    estimated = any(part in usage.estimated for part in _DERIVED.get(name, (name,)))
    return about(f"{value:,}", estimated and value != 0)


def tokens(figure: str) -> str:
    return f"{figure} token" if figure.lstrip("~") == "1" else f"{figure} tokens"


def percent(fraction: float | None) -> str:
    return UNKNOWN if fraction is None else f"{fraction:.0%}"


def seconds(value: float | None) -> str:
    return UNKNOWN if value is None else f"{value:.2f}s" if value < 1 else f"{value:.1f}s"


def speed(reply: Reply) -> str:
    rate = reply.timing.tokens_per_s
    if rate is None:
        return UNKNOWN
    return about(f"{rate:.{int(rate < 100)}f}", "generated" in reply.usage.estimated)


def draft_gain(reply: Reply) -> str:
    """Empty unless drafts changed the speed."""
    gain = reply.timing.draft_gain
    return f"drafts ×{gain:.1f}" if gain is not None and round(gain, 1) != 1 else ""


def probe_cost(usage: Usage) -> str:
    return f" + {count(usage, 'probed')} in probes" if usage.probed else ""


class Mark(records.Record, frozen=True):
    """A probe as it is shown. It has `changed` if its answer differs from the last one found."""

    probe: Probe
    changed: bool

    @property
    def answer(self) -> str:
        return one_line(self.probe.answer or "no short answer", 40)

    @property
    def confidence(self) -> str:
        return percent(self.probe.confidence)


def marks_of(reply: Reply) -> list[Mark]:
    marks, last = [], None
    for probe in reply.probes:
        marks.append(Mark(probe, probe.answer not in (None, last)))
        last = probe.answer or last
    return marks


def summary(reply: Reply) -> str:
    usage = reply.usage
    parts = [
        tokens(count(usage, "generated")) + probe_cost(usage),
        seconds(reply.timing.wall_s) + (" shared" if reply.timing.shared else ""),
        f"reuse {percent(usage.reuse)}",
    ]
    return " · ".join(parts)


def miss_summary(miss: Miss) -> str:
    lost = UNKNOWN if miss.tokens_lost is None else about(f"{miss.tokens_lost:,}", miss.estimated)
    paid = "read again ahead of this turn" if miss.hidden else "lost"
    return f"Cache miss: {miss.cause} ({tokens(lost)} {paid})."


def ending(message: Node) -> str | None:
    """What to tell the user about a reply that did not end with its answer."""
    reply = message.reply
    if not reply:
        return None
    where = "in the answer" if reply.closed else "inside the reasoning, before any answer"
    if reply.finish == "length" and reply.looping:
        return f"Cut off {where}."
    silent = "The model gave no answer." if message.unanswered else None
    return {
        "stop": silent if reply.closed else f"The model stopped {where}.",
        "length": f"The token limit was reached {where}.",
        "cancelled": "Stopped.",
        "interrupted": "Interrupted: thinkchat ended while this was being written.",
        "error": reply.error,
    }[reply.finish]


def context(reply: Reply, size: int | None = None) -> str:
    """Tokens in use, out of the context's size."""
    used, size = reply.context_used, reply.context or size
    figure = "/".join(UNKNOWN if part is None else f"{part:,}" for part in (used, size))
    return about(figure, bool(used and {"prompt", "generated"} & set(reply.usage.estimated)))


def changed_words(first: str, second: str) -> tuple[list[Range], list[Range]]:
    """The ranges of each text that the other lacks."""
    words = [list(_WORD.finditer(text)) for text in (first, second)]
    texts = [[word[0] for word in side] for side in words]
    # Without autojunk the diff is better, but on long answers it takes too long.
    matcher = SequenceMatcher(None, texts[0], texts[1], autojunk=max(map(len, texts)) > 2000)
    spans: tuple[list[Range], list[Range]] = [], []
    for kind, *ranges in matcher.get_opcodes():
        for side, (start, end) in enumerate((ranges[:2], ranges[2:])):
            if kind != "equal" and start < end:
                spans[side].append((words[side][start].start(), words[side][end - 1].end()))
    return spans


def _delta(first: float | None, second: float | None, digits: Literal[0, 1] = 0) -> str:
    return UNKNOWN if first is None or second is None else f"{second - first:+,.{digits}f}"


def differences(first: Reply, second: Reply) -> dict[str, str]:
    """The second less the first, by label."""
    estimated = {*first.usage.estimated, *second.usage.estimated}
    counts = {}
    for key in "generated", "reasoning", "cached":
        delta = _delta(getattr(first.usage, key), getattr(second.usage, key))
        counts["tokens" if key == "generated" else key] = about(delta, key in estimated)
    time = _delta(first.timing.wall_s, second.timing.wall_s, 1)
    shared = " (shared device)" if first.timing.shared or second.timing.shared else ""
    return counts | {"time": (time if time == UNKNOWN else f"{time}s") + shared}
