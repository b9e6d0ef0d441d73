"""Reading every server's stream chunks into one shape, with their probabilities and counts."""

import math
import re
from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import Any

from msgspec import Struct

from thinkchat.backends.events import AnswerDelta, Progress, ReasoningDelta, Rethought, TextEvent
from thinkchat.backends.remote.stream import Json, at, count_at, records, records_at, text_at
from thinkchat.core.logprobs import Candidate, Token
from thinkchat.core.openai import REASONING_KEYS
from thinkchat.core.reply import Usage
from thinkchat.support.text import estimate_tokens, well_formed

_CACHED = "prompt_tokens_details.cached_tokens", "cached_tokens", "prompt_cache_hit_tokens"
_REASONING = "completion_tokens_details.reasoning_tokens", "reasoning_tokens"
_KEEP_ALIVE = re.compile(r"keepalive (\d{1,9})/(\d{1,9})")
_LONGEST_TOKEN = 12  # A longer chunk is taken to hold several.


class Chunk(Struct):
    """One piece of any server's reply. Counts are totals so far; `finish` is the server's word."""

    reasoning: str = ""
    text: str = ""
    calls: list[Json] | None = None  # Pieces of tool calls.
    details: list[Json] | None = None  # Pieces of `reasoning_details`.
    logprobs: Any = None
    finish: str = ""
    progress: Progress | None = None
    prompt: int | None = None
    cached: int | None = None
    generated: int | None = None
    reasoning_count: int | None = None
    tokens_per_s: float | None = None

    @property
    def has_output(self) -> bool:
        return bool(self.text or self.reasoning or self.calls)


def is_error(value: Json) -> bool:
    in_groq = "x_groq" in value and at(value, "x_groq.error")
    return bool(value.get("error") or value.get("object") == "error" or in_groq)


def read_chunk(value: Json) -> Chunk:
    chunk = Chunk()
    choices = value.get("choices")
    choice = choices[0] if choices and isinstance(choices, list) else None
    if isinstance(choice, dict):
        if choice.get("text") or choice.get("finish_reason"):
            chunk.text, chunk.finish = text_at(choice, "text"), text_at(choice, "finish_reason")
        _read_message(chunk, choice.get("delta") or choice.get("message"))
        _read_usage(chunk, choice.get("usage"))
        chunk.logprobs = choice.get("logprobs")
    elif "done" in value:
        _read_ollama(chunk, value)
    elif match := _KEEP_ALIVE.fullmatch(text_at(value, "comment")):
        chunk.progress = Progress(int(match[1]), int(match[2]))
    if "prompt_progress" in value:
        _read_progress(chunk, value["prompt_progress"])  # Its timings are the last request's.
    elif "timings" in value:
        _read_timings(chunk, value["timings"])
    if "usage" in value or "x_groq" in value:
        _read_usage(chunk, value.get("usage") or at(value, "x_groq.usage"))
    return chunk


def _read_message(chunk: Chunk, message: Any) -> None:
    if not isinstance(message, dict):
        return
    if not message.keys().isdisjoint(REASONING_KEYS):
        chunk.reasoning = text_at(message, *REASONING_KEYS)
    if "reasoning_details" in message:
        chunk.details = records_at(message, "reasoning_details")
        chunk.reasoning = chunk.reasoning or _joined(message, "reasoning_details")
    if "tool_calls" in message:
        chunk.calls = records_at(message, "tool_calls")
    content = message.get("content") or message.get("refusal")
    if isinstance(content, str):
        chunk.text = content
    elif content:
        for part in records_at(message, "content"):
            if part.get("type") in ("thinking", "reasoning"):
                chunk.reasoning += text_at(part, "thinking", "text") or _joined(part, "thinking")
            else:
                chunk.text += text_at(part, "text")


def _joined(value: Json, path: str) -> str:
    return "".join(text_at(part, "text", "summary") for part in records_at(value, path))


def _read_usage(chunk: Chunk, usage: Any) -> None:
    if not isinstance(usage, dict):
        return
    prompt, generated = count_at(usage, "prompt_tokens"), count_at(usage, "completion_tokens")
    if not (prompt or generated):  # No prompt is empty: a server that says 0 has not counted.
        return
    chunk.prompt, chunk.generated = prompt or None, generated
    chunk.reasoning_count = count_at(usage, *_REASONING)
    if (cached := count_at(usage, *_CACHED)) is not None:
        chunk.cached = cached
    speed = usage.get("completion_tokens_per_sec") or usage.get("generation_tokens_per_second")
    chunk.tokens_per_s = chunk.tokens_per_s or _speed(chunk, speed)


def _read_progress(chunk: Chunk, progress: Any) -> None:
    total, cached, read = (count_at(progress, key) for key in ("total", "cache", "processed"))
    if total and cached is not None and read is not None:
        chunk.prompt, chunk.cached = total, cached
        chunk.progress = Progress(max(0, read - cached), max(0, total - cached))


def _read_timings(chunk: Chunk, timings: Any) -> None:
    chunk.cached, chunk.generated = count_at(timings, "cache_n"), count_at(timings, "predicted_n")
    if chunk.cached is not None and (evaluated := count_at(timings, "prompt_n")):
        chunk.prompt = chunk.cached + evaluated
    chunk.tokens_per_s = _speed(chunk, at(timings, "predicted_per_second"))


def _read_ollama(chunk: Chunk, value: Json) -> None:
    _read_message(chunk, value.get("message") or {"thinking": value.get("thinking")})
    chunk.text += text_at(value, "response")
    chunk.logprobs = value.get("logprobs")
    if value["done"] is True:
        chunk.finish = text_at(value, "done_reason") or "stop"
        chunk.prompt = count_at(value, "prompt_eval_count") or None
        chunk.cached = count_at(value, "prompt_eval_cached_count")
        chunk.generated = count_at(value, "eval_count")
        if chunk.generated and (nanoseconds := count_at(value, "eval_duration")):
            chunk.tokens_per_s = _speed(chunk, chunk.generated * 1e9 / nanoseconds)


def _speed(chunk: Chunk, value: Any) -> float | None:
    """One token has no speed: it comes with the prompt."""
    valid = isinstance(value, int | float) and 0 < value < 1e9
    return float(value) if valid and (chunk.generated or 0) > 1 else None


def read_logprobs(value: Any, alternatives: int) -> Iterator[Token]:
    for entry in _entries(value):
        if chosen := _candidate(entry):
            top = filter(None, map(_candidate, records_at(entry, "top_logprobs")))
            best = sorted(top, key=lambda candidate: -candidate.logprob)[:alternatives]
            yield Token(chosen.raw, chosen.logprob, tuple(best))


def read_tokens(chunk: Chunk, alternatives: int) -> tuple[Token, ...]:
    """Ollama gives U+FFFD for each byte of a part of a character. The chunk's text has them."""
    tokens = tuple(read_logprobs(chunk.logprobs, alternatives))
    sizes = [len(token.raw.replace("\ufffd".encode(), b"?")) for token in tokens]
    data = well_formed(chunk.reasoning + chunk.text).encode()
    if sum(sizes) != len(data) or not any("\ufffd" in token.text for token in tokens):
        return tokens
    edges = zip(tokens, pairwise(accumulate(sizes, initial=0)), strict=True)
    return tuple(token.replace(raw=data[low:high]) for token, (low, high) in edges)


def _entries(value: Any) -> list[Json]:
    """Ollama's list, the chat route's lists, or the columns of the older completions route."""
    if not isinstance(value, dict):
        return records(value)
    columns = [value.get(key) for key in ("tokens", "token_logprobs")]
    if not all(isinstance(column, list) for column in columns):
        return records_at(value, "reasoning_content") + records_at(value, "content")
    tops = records_at(value, "top_logprobs")
    rows = [{"token": token, "logprob": logprob} for token, logprob in zip(*columns, strict=False)]
    for row, top in zip(rows, tops, strict=False):
        row["top_logprobs"] = [{"token": text, "logprob": value} for text, value in top.items()]
    return rows


def _candidate(entry: Json) -> Candidate | None:
    logprob, numbers = entry.get("logprob"), entry.get("bytes")
    if not isinstance(logprob, int | float) or not -math.inf < logprob <= 1:
        return None
    try:
        raw = bytes(iter(numbers))  # type: ignore[arg-type]
    except (TypeError, ValueError):
        raw = well_formed(text_at(entry, "token")).encode()
    return Candidate(raw, min(0.0, max(logprob, -9999.0)))


class Tally:
    """Adds a reply's counts up, with estimates for what the server leaves out.

    `known` is what was counted before the request was sent.
    """

    def __init__(self, known: Usage) -> None:
        self.tokens_per_s: float | None = None
        self.cached: int | None = None
        self._known = known
        self._prompt = known.prompt
        self._reported: int | None = None
        self._reported_reasoning: int | None = None
        self._unreported = 0  # Estimated, since the last report.
        self._seen = 0  # Estimated, in all.
        # Where the reasoning stands: by the estimate, and by the server if it said so just then.
        self._thought_seen = 0
        self._thought_reported: int | None = None
        self._answered = False

    def add(self, chunk: Chunk) -> None:
        text = chunk.reasoning + chunk.text
        for piece in chunk.calls or ():
            text += text_at(piece, "function.name") + text_at(piece, "function.arguments")
        if text:
            size = 1 if len(text) <= _LONGEST_TOKEN else estimate_tokens(text)
            self._seen += size
            self._unreported += size
        if chunk.generated is not None:
            self._reported, self._unreported = chunk.generated, 0
        self._reported_reasoning = chunk.reasoning_count or self._reported_reasoning
        self._prompt = chunk.prompt or self._prompt
        self.cached = self.cached if chunk.cached is None else chunk.cached
        self.tokens_per_s = chunk.tokens_per_s or self.tokens_per_s

    def note(self, events: list[TextEvent], was_thinking: bool, thinking: bool) -> None:
        """What the last text turned out to be. As on the engine, a closing marker is reasoning."""
        kinds = set(map(type, events))
        in_marker = was_thinking and self._thought_seen and AnswerDelta not in kinds
        if in_marker or ReasoningDelta in kinds or Rethought in kinds:
            self._thought_seen, self._answered = self._seen, False
            self._thought_reported = None if self._unreported else self._reported
        self._answered = self._answered or not thinking

    def usage(self) -> Usage:
        generated = (self._reported or 0) + self._unreported
        estimated = ("generated",) if self._unreported else ()
        if self._reported_reasoning:
            reasoning, exact = self._reported_reasoning, True
        elif not self._thought_seen:
            reasoning, exact = 0, True
        elif not self._answered:
            reasoning, exact = generated, not self._unreported
        elif self._thought_reported is not None:
            reasoning, exact = self._thought_reported, True
        else:
            reasoning, exact = round(generated * self._thought_seen / self._seen), False
        return Usage(
            prompt=self._prompt,
            cached=self.cached,
            prefill=self._known.prefill,
            generated=generated,
            reasoning=min(reasoning, generated),
            warmed=self._known.warmed,
            estimated=self._known.estimated + estimated + (() if exact else ("reasoning",)),
        )
