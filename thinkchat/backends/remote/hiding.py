"""Hiding keys in what a server says, however it spells them back."""

import base64
import html
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from thinkchat.text import held_back

HIDDEN = "[hidden]"
SECRET_NAME = r"key|token|secret|password|auth|sig"

_SHORTEST = 4  # Anything shorter is a placeholder, and hiding it would garble messages.
_PIECE = 8  # So many characters in a row are hidden, even without the rest.
_BESIDE_A_MASK = 3
_DECODINGS = 3  # A gateway quotes a server that quotes the request.
_MASK = r"[*•]+|…|\.{3,}|x{4,}|X{4,}|\bend(?:ing|s) (?:in|with):? ['\"]?"
_ESCAPE = r"\\+(?:u([0-9a-fA-F]{4})|x([0-9a-fA-F]{2})|([^\w\s\\]))"
_WORDS = r"[A-Z]?[a-z -]+"


def header_secrets(headers: Mapping[str, str]) -> Iterator[str]:
    """Any header may hold one. The scheme before it, such as Bearer, is none."""
    for value in headers.values():
        scheme, _, rest = value.partition(" ")
        yield rest.strip() if rest and scheme.isalpha() else value
        if scheme.lower() == "basic":
            with suppress(ValueError):
                yield base64.b64decode(rest).decode().partition(":")[2]


def body_secrets(fields: Mapping[str, Any]) -> Iterator[str]:
    """Some gateways take a key in the body."""
    for name, value in fields.items():
        if isinstance(value, dict):
            yield from body_secrets(value)
        elif _is_secret(name, value):
            yield value


def without_secrets(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: without_secrets(value) if isinstance(value, dict) else value
        for name, value in fields.items()
        if not _is_secret(name, value)
    }


def _is_secret(name: str, value: Any) -> bool:
    return isinstance(value, str) and bool(re.search(SECRET_NAME, name, re.I))


def hide(text: str, secrets: Iterable[str]) -> str:
    """Escapes are undone only where they concealed a secret."""
    spellings = {each for secret in secrets for each in _spellings(secret)}
    decoded = _decoded(text)
    hidden = _hide_plain(decoded, spellings)
    return hidden if hidden != decoded else _hide_plain(text, spellings)


def _decoded(text: str) -> str:
    for _ in range(_DECODINGS):
        text = re.sub(_ESCAPE, lambda it: it[3] or chr(int(it[1] or it[2], 16)), text)
        text = unquote(html.unescape(text))
    return text


def _spellings(secret: str) -> Iterator[str]:
    if len(secret) >= _SHORTEST:
        yield from (secret, secret.replace("+", " "), _decoded(secret))
    if len(secret) >= _PIECE:
        yield from (secret.upper(), secret.lower(), secret.encode(errors="replace").hex())
        # Within a longer text in Base64, it starts at one of three offsets.
        for skipped in range(3):
            yield base64.b64encode(secret[skipped:].encode(errors="replace")).decode().rstrip("=")


def _hide_plain(text: str, secrets: set[str]) -> str:
    spans = sorted(span for secret in secrets for span in _spans(text, secret))
    parts: list[str] = []
    end = 0
    for low, high in spans:
        if low > end or not parts:
            parts += [text[end:low], HIDDEN]
        end = max(end, high)
    return "".join(parts) + text[end:]


def _spans(text: str, secret: str) -> Iterator[tuple[int, int]]:
    pieces = {secret[at : at + _PIECE] for at in range(len(secret) - _PIECE + 1)}
    # A part of a placeholder, such as sk-no-key-required, is an ordinary word.
    for piece in {secret} | {each for each in pieces if not re.fullmatch(_WORDS, each)}:
        at = -1
        while (at := text.find(piece, at + 1)) >= 0:
            yield at, at + len(piece)
    for mask in re.finditer(_MASK, text) if len(secret) >= _PIECE else ():
        start, end = mask.span()
        lead = held_back(text[max(0, start - len(secret)) : start], [secret])
        tail = held_back(text[end : end + len(secret)][::-1], [secret[::-1]])
        if max(lead, tail) >= _BESIDE_A_MASK:
            yield start - lead, end + tail
