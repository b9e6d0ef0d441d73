"""Giving arguments the types that a tool's schema asks for, and changing nothing else."""

import json
import re
from typing import Any

from thinkchat.openai import Json
from thinkchat.prompt.calls.cursor import Malformed
from thinkchat.prompt.calls.values import Bare, Items, Untyped, literal

_KINDS = {
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
    type(None): "null",
}
_MOST_FORMS = 64  # References can run in a circle.


def spell(arguments: Json, parameters: Any) -> str:
    """As JSON. A value that cannot be given its type stays, for the tool to complain about."""
    return _spell(arguments, parameters, parameters)


def keys_of(parameters: Any) -> set[str]:
    listed = (form.get("properties") for form in _forms(parameters, parameters))
    return {key for properties in listed if isinstance(properties, dict) for key in properties}


def _spell(value: Any, schema: Any, root: Any) -> str:
    forms = _forms(schema, root)
    kinds = {kind for form in forms for kind in _kinds(form)}
    if isinstance(value, Bare):
        return _spell_bare(value, kinds)
    if isinstance(value, Items) and len(value) == 1 and "object" in kinds and "array" not in kinds:
        value = {value.name: value[0]}
    if isinstance(value, Untyped) or (isinstance(value, str) and kinds and "string" not in kinds):
        value = _from_text(value, kinds)
    if isinstance(value, dict):
        pairs = (
            f"{json.dumps(key, ensure_ascii=False)}: {_spell(inner, _property(forms, key), root)}"
            for key, inner in value.items()
        )
        return "{" + ", ".join(pairs) + "}"
    if isinstance(value, list):
        items = next((form["items"] for form in forms if "items" in form), None)
        return "[" + ", ".join(_spell(item, items, root) for item in value) + "]"
    return value.json if isinstance(value, Bare) else json.dumps(value, ensure_ascii=False)


def _spell_bare(word: Bare, kinds: set[str]) -> str:
    wants_text = kinds - {"null"} == {"string"} and word.kind != "null"
    if word.kind and not wants_text:
        return word.json
    if word.kind or ("string" in kinds and re.match(r"[-+.]?\d", word)):
        return json.dumps(word, ensure_ascii=False)
    raise Malformed("one of its values is not valid JSON")


def _from_text(text: str, kinds: set[str]) -> Any:
    if kinds == {"string"}:
        return text
    if isinstance(text, Untyped) and not text and "string" not in kinds:
        return [] if "array" in kinds else {} if "object" in kinds else text
    value = literal(text)
    kind = value.kind if isinstance(value, Bare) else _KINDS[type(value)]
    fits = not kinds or kind in kinds or (kind == "number" and "integer" in kinds)
    return value if fits and kind != "string" else text


def _forms(schema: Any, root: Any) -> list[Json]:
    """The schema, and all that it refers to or offers as a choice."""
    forms = [schema] if isinstance(schema, dict) else []
    for form in forms:
        if len(forms) > _MOST_FORMS:
            break
        more = [_referred(form.get("$ref"), root)]
        for key in ("anyOf", "oneOf", "allOf"):
            more += _listed(form.get(key))
        forms += [each for each in more if isinstance(each, dict)]
    return forms


def _referred(reference: Any, root: Any) -> Any:
    if not (isinstance(reference, str) and reference.startswith("#")):
        return None
    for key in reference.split("/")[1:]:
        root = root.get(key) if isinstance(root, dict) else None
    return root


def _kinds(form: Json) -> list[str]:
    if named := [kind for kind in _listed(form.get("type")) if isinstance(kind, str)]:
        return named
    values = [form["const"]] if "const" in form else _listed(form.get("enum"))
    return [_KINDS[type(value)] for value in values]


def _property(forms: list[Json], key: str) -> Any:
    for form in forms:
        if isinstance(properties := form.get("properties"), dict) and key in properties:
            return properties[key]
    return next(
        (form["additionalProperties"] for form in forms if "additionalProperties" in form), None
    )


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
