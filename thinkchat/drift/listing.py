"""A plain listing of a request's messages, which stands for the prompt without a template."""

import json
from dataclasses import replace
from typing import Any

from thinkchat.openai import Json, reasoning_of, text_of
from thinkchat.prompt.calls.tidy import decoded
from thinkchat.prompt.dialect import THINK_TAGS

_END = "<|end|>"
LISTING = replace(THINK_TAGS, stop=_END)
REPLY_HEADER = "<|assistant|>\n"


def list_tools(tools: list[Any]) -> str:
    return f"<|tools|>\n{_json(tools)}{_END}\n" if tools else ""


def list_message(message: Json) -> str:
    block = list_reasoning(reasoning_of(message))
    return f"<|{message['role']}|>\n{block}{text_of(message)}{list_calls(message)}{_END}\n"


def list_reasoning(reasoning: str | None) -> str:
    return f"{LISTING.opening}{reasoning}{LISTING.closing}" if reasoning else ""


def list_calls(message: Json) -> str:
    functions = (call["function"] for call in message.get("tool_calls") or [])
    return "".join(
        f"<|call|>{each.get('name')} {_json(decoded(each.get('arguments')))}" for each in functions
    )


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
