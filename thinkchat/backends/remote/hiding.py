"""Hiding keys in what a server says."""

import base64
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

HIDDEN = "[hidden]"
SECRET_NAME = r"key|token|secret|password|auth|sig"

_SHORTEST = 4  # Anything shorter is a placeholder, and hiding it would garble messages.
_PIECE = 8  # So many characters in a row are hidden, even without the rest.
_ESCAPE = r"%(?:25)?[0-9a-fA-F]{2}|\\{1,4}u[0-9a-fA-F]{4}|&#?\w{2,6};| (?=\w)"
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
    """The text without any secret, or any long piece of one."""
    long_enough = (secret for secret in secrets if len(secret) >= _SHORTEST)
    patterns = {_pattern(piece) for secret in long_enough for piece in _pieces(secret)}
    # Pieces overlap, so each is only looked ahead for.
    matches = (match for pattern in patterns for match in re.finditer(f"(?=({pattern}))", text))
    parts: list[str] = []
    end = 0
    for low, high in sorted(match.span(1) for match in matches):
        if low > end or not parts:
            parts += [text[end:low], HIDDEN]
        end = max(end, high)
    return "".join(parts) + text[end:]


def _pieces(secret: str) -> set[str]:
    pieces = {secret[at : at + _PIECE] for at in range(len(secret) - _PIECE + 1)}
    # A part of a placeholder, such as sk-no-key-required, is an ordinary word.
    return {secret} | {piece for piece in pieces if not re.fullmatch(_WORDS, piece)}


def _pattern(piece: str) -> str:
    """Its punctuation may be escaped for JSON, a URL or HTML."""
    return "".join(
        character if character.isalnum() else rf"(?:{_ESCAPE}|\\{{0,7}}{re.escape(character)})"
        for character in piece
    )
