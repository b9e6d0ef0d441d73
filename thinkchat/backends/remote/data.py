"""Reading a server's JSON, in which any value may be missing or of the wrong type."""

from collections.abc import Mapping
from typing import Any

Json = dict[str, Any]


def at(value: Any, path: str) -> Any:
    """Follow a dotted path, in which 0 is the first item of a list."""
    if type(value) is dict and "." not in path:  # Most calls, and several for each token.
        return value.get(path)
    for key in path.split("."):
        if isinstance(value, dict):
            value = value.get(key)
        elif key == "0" and isinstance(value, list) and value:
            value = value[0]
        else:
            return None
    return value


def text_at(value: Any, *paths: str) -> str:
    for path in paths:
        if isinstance(found := at(value, path), str) and found:
            return found
    return ""


def count_at(value: Any, *paths: str) -> int | None:
    for path in paths:
        if type(found := at(value, path)) is int and 0 <= found < 2**53:
            return found
    return None


def records_at(value: Any, path: str) -> list[Json]:
    found = at(value, path)
    return [item for item in found if isinstance(item, dict)] if isinstance(found, list) else []


def merged(*layers: Mapping[str, Any]) -> Json:
    """Later layers win, and tables within them are merged too."""
    result: Json = {}
    for layer in layers:
        for key, value in layer.items():
            both = isinstance(value, dict) and isinstance(result.get(key), dict)
            result[key] = merged(result[key], value) if both else value
    return result
