"""Bringing a stored message to today's form, for the store, exports and experiments alike.

Old forms are known only here. Each function takes plain data and leaves it unchanged. To rename or
drop a field of `Node` or `Reply`, add one, and call it from the next version of all three.
"""

from typing import Any

Json = dict[str, Any]
MALFORMED = LookupError, TypeError, AttributeError, ValueError  # What data of another form raises.


def message_to_3(old: Json) -> Json:
    """From formats 1 and 2: the parts hold their text, and a reply holds its preset."""
    message, reply = dict(old), dict(old.get("reply") or {})
    texts = {"reasoning": message.pop("reasoning", ""), "text": message.pop("content")}
    if (outline := message.get("parts")) is None:
        outline = _inferred_outline(message["role"], reply, texts["reasoning"], texts["text"])
    message["parts"] = []
    for part in outline:
        if (kind := part["type"]) in texts:
            size = sum(span["length"] for span in part.get("spans", ()))
            part, texts[kind] = part | {"text": texts[kind][:size]}, texts[kind][size:]
        message["parts"].append(part)
    if any(texts.values()):
        raise ValueError("the parts of a message do not add up to its text")
    if reply:
        reply.pop("wrap_up", None)
        reply["preset"] = reply.pop("rules", {}) | {"name": reply.get("preset") or ""}
        message["reply"] = reply
    return message


def _inferred_outline(role: str, reply: Json, thought: str, answer: str) -> list[Json]:
    """With no spans, the prefill is the user's and the wrap-up line is thinkchat's."""
    author, prefill = "model" if role == "assistant" else "user", reply.get("prefill", {})
    typed, begun = len(prefill.get("reasoning", "")), len(prefill.get("answer", ""))
    start, end = (max(typed, offset) for offset in reply.get("wrap_up") or (0, 0))
    if end <= start:
        start = end = typed
    pieces = {
        "reasoning": [
            ("user", thought[:typed]),
            (author, thought[typed:start]),
            ("thinkchat", thought[start:end]),
            (author, thought[end:]),
        ],
        "text": [("user", answer[:begun]), (author, answer[begun:])],
    }
    return [
        {"type": kind, "spans": spans}
        for kind, written in pieces.items()
        if (spans := [{"author": who, "length": len(text)} for who, text in written if text])
    ]
