"""The tools and calls with which a template is tried."""

from thinkchat.openai import Json
from thinkchat.prompt.calls.tidy import spelled_out, tidy_tool

FIRST, SECOND = "qzfirst", "qzsecond"
_VALUES: dict[str, tuple[str, object]] = {
    "text": ("string", 'Say "é",\n  {twice} \\ <b>'),
    "digits": ("string", "12"),
    "count": ("integer", -3),
    "share": ("number", 0.5),
    "flag": ("boolean", True),
    "items": ("array", ["a", "b"]),
    "options": ("object", {"deep": [1, False]}),
}
_PARAMETERS = {"properties": {key: {"type": kind} for key, (kind, _) in _VALUES.items()}}
TOOLS = tuple(
    spelled_out(tidy_tool({"name": name, "description": "A", "parameters": _PARAMETERS}))
    for name in (FIRST, SECOND)
)
TRIALS: list[tuple[str, Json]] = [
    (FIRST, {key: value for key, (_, value) in _VALUES.items()}),
    (SECOND, {}),
]
