"""Every server's stream chunks, read into one shape."""

import re
from typing import Any

from msgspec import Struct

from thinkchat.backends.events import Progress
from thinkchat.backends.remote.data import Json, at, count_at, records_at, text_at
from thinkchat.openai import REASONING_KEYS

_CACHED = "prompt_tokens_details.cached_tokens", "cached_tokens", "prompt_cache_hit_tokens"
_REASONING = "completion_tokens_details.reasoning_tokens", "reasoning_tokens"
_KEEP_ALIVE = re.compile(r"keepalive (\d{1,9})/(\d{1,9})")


class Chunk(Struct):
    """Counts are totals so far. `finish` is the server's own word."""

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


def is_error(value: Json) -> bool:
    if value.get("error") or value.get("object") == "error":
        return True
    return "x_groq" in value and bool(at(value, "x_groq.error"))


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
    # No prompt is empty: a server that says 0 has not counted.
    if not count_at(usage, "prompt_tokens") and not count_at(usage, "completion_tokens"):
        return
    chunk.prompt = count_at(usage, "prompt_tokens") or None
    chunk.generated = count_at(usage, "completion_tokens")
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
