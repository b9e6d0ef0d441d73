"""How each server's chat route is told to continue a message."""

from collections.abc import Callable

from msgspec import field

from thinkchat.backends.remote.data import Json
from thinkchat.prefill import Prefill
from thinkchat.prompt.dialect import THINK_TAGS, Dialect
from thinkchat.records import Record

_CONTINUE = {"continue_final_message": True, "add_generation_prompt": False}


class Continuation(Record, frozen=True):
    """The last message and the body fields that carry a prefill.

    `certain`: the server documents the effect. `as_text`: the tags travel in the text, so the
    server's reasoning parser does not know where the model stands, and its labels can be wrong.
    `echoes`: whether the reply begins with the prefill again; None where that has to be learnt.
    """

    message: Json | None
    fields: Json = field(default_factory=dict)
    certain: bool = True
    as_text: bool = False
    echoes: bool | None = False


# Given the model's dialect where it is known. None: this server cannot take this prefill.
Continuer = Callable[[Prefill, Dialect | None], Continuation | None]


def llama(prefill: Prefill, dialect: Dialect | None) -> Continuation:
    # With both fields empty, the server drops the message and the assistant header with it.
    reasoning = prefill.reasoning or ("" if prefill.answer else "\n")
    message = {"content": prefill.answer} | ({"reasoning_content": reasoning} if reasoning else {})
    closes = prefill.closed and not prefill.answer
    fields = _CONTINUE | {"continue_final_message": "content"} if closes else {}
    return Continuation(message, fields, echoes=None)


def vllm(prefill: Prefill, dialect: Dialect | None) -> Continuation | None:
    if not prefill.closed:
        return None  # The message passes through the template, which closes or doubles the block.
    return Continuation({"content": _as_content(prefill, dialect)}, _CONTINUE, as_text=True)


def omlx(prefill: Prefill, dialect: Dialect | None) -> Continuation | None:
    # It continues as vLLM does, but some builds take the flag and start a new turn all the same.
    if not ((sent := vllm(prefill, dialect)) and sent.message):
        return None
    return Continuation(sent.message | {"partial": True}, certain=False, as_text=True)


def sglang(prefill: Prefill, dialect: Dialect | None) -> Continuation:
    fields = {"continue_final_message": True, "separate_reasoning": False}
    message = {"content": _after_generation_prompt(prefill, dialect)}
    return Continuation(message, fields, certain=dialect is not None, as_text=True)


def tabby(prefill: Prefill, dialect: Dialect | None) -> Continuation:
    fields = {"response_prefix": _after_generation_prompt(prefill, dialect)}
    return Continuation(None, fields, certain=dialect is not None, as_text=True)


def _after_generation_prompt(prefill: Prefill, dialect: Dialect | None) -> str:
    dialect = dialect or THINK_TAGS
    return dialect.spell(prefill).removeprefix(dialect.opened)


def _flagged(flag: str, prefill: Prefill, echoes: bool | None) -> Continuation:
    # These APIs have no field that closes the reasoning; an answer that has begun implies it.
    message: Json = {"content": prefill.answer or ("\n" if prefill.closed else ""), flag: True}
    if prefill.reasoning:
        message["reasoning_content"] = prefill.reasoning
    return Continuation(message, certain=_only_answer(prefill), echoes=echoes)


def deepseek(prefill: Prefill, dialect: Dialect | None) -> Continuation:
    return _flagged("prefix", prefill, echoes=None)


def kimi(prefill: Prefill, dialect: Dialect | None) -> Continuation:
    return _flagged("partial", prefill, echoes=None if prefill.reasoning else False)


def mistral(prefill: Prefill, dialect: Dialect | None) -> Continuation:
    thinking = [{"type": "text", "text": prefill.reasoning}]
    parts: list[Json] = [{"type": "thinking", "thinking": thinking, "closed": prefill.closed}]
    parts += [{"type": "text", "text": prefill.answer}] if prefill.answer else []
    message = {"content": prefill.answer if _only_answer(prefill) else parts, "prefix": True}
    return Continuation(message, certain=_only_answer(prefill), echoes=True)


def openrouter(prefill: Prefill, dialect: Dialect | None) -> Continuation:
    # What becomes of the message is up to the provider that it is passed to.
    return Continuation({"content": _as_content(prefill, dialect)}, certain=False, echoes=None)


def groq(prefill: Prefill, dialect: Dialect | None) -> Continuation:
    message = {"content": _as_content(prefill, dialect)}
    certain = _only_answer(prefill)
    return Continuation(message, certain=certain, echoes=False if certain else None)


def dashscope(prefill: Prefill, dialect: Dialect | None) -> Continuation | None:
    if not prefill.closed:
        return None  # It continues a message only while thinking is off.
    message = {"content": _as_content(prefill, dialect), "partial": True}
    return Continuation(message, {"enable_thinking": False}, certain=_only_answer(prefill))


def _as_content(prefill: Prefill, dialect: Dialect | None) -> str:
    return prefill.answer if _only_answer(prefill) else (dialect or THINK_TAGS).spell(prefill)


def _only_answer(prefill: Prefill) -> bool:
    return bool(prefill.answer and not prefill.reasoning)
