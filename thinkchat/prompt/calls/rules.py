"""From a JSON schema to rules in llguidance's Lark, for values as models spell them.

llguidance's own compiler knows only JSON, with keys in the schema's order. So it gets the bounded
numbers and strings, and the structure is built here. Its lexer is greedy and never goes back:
optional whitespace is part of the terminal next to it, and free text of the one that ends it.
"""

import json
import math
from collections.abc import Callable, Iterable
from functools import partial
from itertools import product
from typing import Any, NamedTuple

from thinkchat.core.openai import Json
from thinkchat.prompt.calls.values import KINDS, referred

GAP = r"[ \t\r\n]{0,64}"  # Unbounded, a small model would fill its token limit with it.
_MOST_PROPERTIES = 5000  # As in OpenAI's API. Compiling them takes quadratic time.
_DEEPEST, _MOST_STEPS = 32, 100_000  # References can run in a circle, or double at each step.
_BITS = 64  # A rule's parameter has one for each key that was given.
# llguidance reads bounds as floats, and then needs them to fit in 64 bits, or a length in 32.
_WIDEST, _LONGEST = 2**63 - 1024, 2**31 - 1

_INTEGER = r"-?(0|[1-9][0-9]{0,39})"
_NUMBERS = {"integer": _INTEGER, "number": rf"{_INTEGER}(\.[0-9]{{1,40}})?([eE][+-]?[0-9]{{1,3}})?"}
_LARGEST, _EXPONENTS = 10**40 - 1, range(-324, 309)  # Of the digits above, and of a float.
_ESCAPED = "'\\"
_RANGE = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
_BOUNDS = _RANGE | {"multipleOf"}
_TEXT_LIMITS = {"minLength", "maxLength", "pattern", "format"}
_KEPT = _BOUNDS | _TEXT_LIMITS | {
    "type", "enum", "properties", "required", "additionalProperties", "items", "minItems",
    "maxItems",
}  # fmt: skip
_BEYOND = {
    "oneOf", "not", "if", "uniqueItems", "contains", "prefixItems", "patternProperties",
    "propertyNames", "minProperties", "maxProperties", "dependentRequired", "dependentSchemas",
    "dependencies", "unevaluatedItems", "unevaluatedProperties", "$dynamicRef",
}  # fmt: skip


class Unenforceable(Exception):
    """Its text goes on from "it"."""


def compilable(schema: Any) -> Any:
    """The schema, with lengths that llguidance can hold. Raises if it is too large."""
    if (count := _count_properties(schema)) > _MOST_PROPERTIES:
        raise Unenforceable(f"has {count:,} properties, and the limit is {_MOST_PROPERTIES:,}")
    return _narrowed(schema)


def _count_properties(schema: Any) -> int:
    if isinstance(schema, list):
        return sum(map(_count_properties, schema))
    if not isinstance(schema, dict):
        return 0
    own = schema.get("properties")
    return (len(own) if isinstance(own, dict) else 0) + _count_properties(list(schema.values()))


def _narrowed(schema: Any) -> Any:
    if isinstance(schema, list):
        return list(map(_narrowed, schema))
    if not isinstance(schema, dict):
        return schema
    narrow = {}
    for key, value in schema.items():
        if not isinstance(value, int | float):
            value = value if key in ("const", "enum") else _narrowed(value)
        elif key in ("maxLength", "maxItems"):
            value = min(value, _LONGEST)
        narrow[key] = value
    return narrow


def has_wide_bounds(schema: Any) -> bool:
    """Whether any part of it bounds a number further out than llguidance can."""
    if isinstance(schema, list):
        return any(map(has_wide_bounds, schema))
    return isinstance(schema, dict) and any(
        abs(value) > _WIDEST
        if key in _RANGE and isinstance(value, int | float)
        else key not in ("const", "enum") and has_wide_bounds(value)
        for key, value in schema.items()
    )


def _at_most(most: int) -> str:
    """A pattern for the whole numbers from 1 to `most`, which has two digits or more."""
    digits = str(most)
    ways = [f"[1-9][0-9]{{0,{len(digits) - 2}}}", digits]
    for place, digit in enumerate(map(int, digits)):
        if digit > (lowest := 0 if place else 1):
            ways.append(f"{digits[:place]}[{lowest}-{digit - 1}][0-9]{{{len(digits) - place - 1}}}")
    return f"(?:{'|'.join(ways)})"


def _outer_numbers(sign: str, near: int, far: int, kind: str) -> list[str]:
    """Terminals for the numbers of one sign, from `near` to `far`, that llguidance lacks."""
    least, most, ways = max(near, _WIDEST + 1), min(far, _LARGEST), []
    if least <= most:
        zeros = r"(\.0{1,40})?" if kind == "number" else ""
        ways.append(f"(/{sign}{_at_most(most)}{zeros}/ & ~/{sign}{_at_most(least - 1)}{zeros}/)")
    if kind == "number" and far > _WIDEST:
        lowest = len(str(near)) if near > 0 else _EXPONENTS.start
        exponents = [
            rf"\+?0?{power}" if power >= 0 else f"-0?{-power}"
            for power in range(lowest, min(len(str(far)) - 1, _EXPONENTS.stop))
        ]
        if exponents:
            ways.append(rf"/{sign}[1-9](\.[0-9]{{1,40}})?[eE](?:{'|'.join(exponents)})/")
    return ways


def exactly(*texts: str) -> str:
    """A pattern for any of the texts, which Python and llguidance read alike."""
    escaped = (
        "".join(char if char.isalnum() or char > "\x7f" else rf"\x{ord(char):02x}" for char in text)
        for text in texts
    )
    return f"(?:{'|'.join(escaped)})"


def without(*patterns: str) -> str:
    """A terminal for any text in which none of the patterns occurs."""
    return f"(/(?s:.*)/ & ~/(?s:.*)(?:{'|'.join(patterns)})(?s:.*)/)"


def _punctuation(mark: str) -> str:
    return f"/{'' if mark in '{[' else GAP}{exactly(mark)}{'' if mark in '}]' else GAP}/"


class Member(NamedTuple):
    """A key of an object, with the schema of its value. `key` is None for all unlisted keys."""

    key: str | None
    schema: Any
    bit: int | None = None

    def leading_to(self, spelled: str, state: str) -> str:
        """An alternative that is open while the key has not been given, and notes that it has."""
        if self.bit is None:
            return f"{spelled} {state}::_"
        return f"{spelled} {state}::set_bit({self.bit}) %if bit_clear({self.bit})"


class Members(NamedTuple):
    """An object's keys, in any order. The conditions are on the bits of those given so far."""

    members: list[Member]
    required: int
    may_end: str
    may_go_on: str

    @property
    def keys(self) -> list[str]:
        return [member.key for member in self.members if member.key is not None]


class GrammarRules:
    """The rules of one tool, whose names start with `prefix`.

    Unless it is `strict`, a keyword that cannot be enforced is passed over. Values are JSON; with
    `python` they may be Python's too, and with a `quote` strings stand between two of those. With
    `valid`, a string may not hold a raw newline or tab, as a call's reader would allow.
    """

    def __init__(
        self, prefix: str, root: Any, strict: bool, python: bool, quote: str, valid: bool = False
    ) -> None:
        self._controls = r"\x00-\x1f" if valid else r"\x00-\x08\x0b\x0c\x0e-\x1f"
        self.root, self.strict = compilable(root), strict
        self._prefix, self._python, self._quote = prefix, python, quote
        self._names: dict[str, str] = {}
        self._lines: list[str] = []
        self._steps = 0

    def __str__(self) -> str:
        return "\n".join(self._lines)

    def name(self, meaning: Any) -> tuple[str, bool]:
        """A rule's name, and whether it is yet to be defined."""
        key = json.dumps(meaning)
        is_new = key not in self._names
        return self._names.setdefault(key, f"{self._prefix}_{len(self._names)}"), is_new

    def define(self, name: str, alternatives: Iterable[str]) -> None:
        if not (body := "\n | ".join(alternatives)):
            raise Unenforceable("has a part that no value matches")
        self._lines.append(f"{name}: {body}")

    def terminal(self, body: str) -> str:
        name, is_new = self.name(["terminal", body])
        if is_new:
            self.define(name.upper(), [body])
        return name.upper()

    def forms(self, schema: Any, depth: int = 0) -> list[Json]:
        """The schema's alternatives, each with one type and no reference or choice of its own."""
        if schema is False:
            return []
        if depth > _DEEPEST:
            raise Unenforceable("refers to itself in a circle")
        schema = schema if isinstance(schema, dict) else {}
        groups = [self._own_forms(schema)]
        self._spend(1 + len(schema.get("enum", ())))
        parts = list(schema.get("allOf", []))
        if "$ref" in schema:
            if (target := referred(schema["$ref"], self.root)) is None:
                raise Unenforceable(f"refers to {schema['$ref']}, which it does not hold")
            parts.append(target)
        groups += [self.forms(part, depth + 1) for part in parts]
        for choices in filter(None, map(schema.get, ("anyOf", "oneOf"))):
            groups.append([form for choice in choices for form in self.forms(choice, depth + 1)])
        forms = groups.pop()
        for group in groups:
            self._spend(len(group) * len(forms))
            forms = [form for pair in product(group, forms) if (form := _both(*pair))]
        return [*forms, {"type": "null"}] if schema.get("nullable") is True else forms

    def _spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > _MOST_STEPS:
            raise Unenforceable("has too many alternatives")

    def _own_forms(self, schema: Json) -> list[Json]:
        form = {key: value for key, value in schema.items() if key in _KEPT}
        beyond = [
            key
            for key, value in schema.items()
            if key in _BEYOND and value and (key, value) != ("propertyNames", {"type": "string"})
        ]
        if beyond and self.strict:
            raise Unenforceable(f"uses {beyond[0]}")
        if "patternProperties" in beyond:
            form.pop("additionalProperties", None)
        if "prefixItems" in beyond:
            form.pop("items", None)
        if not self.strict:
            form.pop("format", None)
        if "const" in schema:
            form["enum"] = [schema["const"]]
        kinds = form.get("type") or [kind for kind in KINDS.values() if kind != "integer"]
        kinds = [kinds] if isinstance(kinds, str) else kinds
        if unknown := set(kinds) - set(KINDS.values()):
            raise Unenforceable(f"has the unknown type {unknown.pop()}")
        return [typed for kind in kinds if (typed := _both(form | {"type": kind}, {"type": kind}))]

    def members(self, form: Json) -> Members:
        if "enum" in form:
            raise Unenforceable("lists whole objects in enum or const")
        properties, required = form.get("properties", {}), dict.fromkeys(form.get("required", []))
        others = form.get("additionalProperties", not (self.strict and "properties" in form))
        schemas = {key: properties.get(key, others) for key in (*required, *properties)}
        if len(required) > _BITS or (self.strict and len(schemas) > _BITS):
            raise Unenforceable(f"has an object with more than {_BITS} properties")
        members = [
            Member(key, schema, bit if bit < _BITS else None)
            for bit, (key, schema) in enumerate(schemas.items())
            if schema is not False or key in required
        ]
        if others is not False:
            members.append(Member(None, others))
        bounded = members and all(member.bit == bit for bit, member in enumerate(members))
        may_end = f"is_ones([0:{len(required)}])" if required else "true"
        may_go_on = f"not(is_ones([0:{len(members)}]))" if bounded else "true"
        return Members(members, len(required), may_end, may_go_on)

    def listed(self, listed: Members, spelled: list[str], separator: str) -> str:
        """The members as `spelled`, with a separator between them."""
        if not listed.keys:  # A repetition costs the parser less than a recursion.
            return f"({spelled[0]} ({separator} {spelled[0]})*)?" if spelled else ""
        name, is_new = self.name(
            [listed.may_end, listed.may_go_on, listed.keys, spelled, separator]
        )
        if is_new:
            pairs = zip(listed.members, spelled, strict=True)
            self.define(f"{name}::_", [one.leading_to(text, f"{name}_on") for one, text in pairs])
            self.define(
                f"{name}_on::_",
                [f'"" %if {listed.may_end}', f"{separator} {name}::_ %if {listed.may_go_on}"],
            )
        return f"{name}::0x0" if listed.required else f"({name}::0x0)?"

    def repeated(self, form: Json, item: str, separator: str) -> str:
        if "enum" in form:
            raise Unenforceable("lists whole arrays in enum or const")
        fewest, most = int(form.get("minItems", 0)), form.get("maxItems")
        if most == 0:
            return ""
        count = f"{{{max(0, fewest - 1)},{'' if most is None else int(most) - 1}}}"
        items = item if most == 1 else f"{item} ({separator} {item}){count}"
        return items if fewest else f"({items})?"

    def text(self, form: Json) -> str | None:
        """A terminal for the strings of this form, unescaped. None if any will do."""
        from llguidance import regex_to_lark

        limits = [f"/{exactly(*form['enum'])}/"] if "enum" in form else []
        if "format" in form:
            raise Unenforceable("uses format, on a model that does not write strings as JSON")
        if form.get("minLength") or "maxLength" in form:
            limits.append(f"/(?s:.{{{form.get('minLength', 0)},{form.get('maxLength', '')}}})/")
        if pattern := form.get("pattern"):
            before = "" if pattern.startswith("^") else "(?s:.*)"
            anchored = pattern.endswith("$") and not pattern.endswith(r"\$")
            inner = regex_to_lark(pattern[: len(pattern) - anchored].removeprefix("^"), "dw")
            limits.append(f"/{before}(?:{inner}){'' if anchored else '(?s:.*)'}/")
        return f"({' & '.join(limits)})" if limits else None

    def value(self, schema: Any) -> str:
        name, is_new = self.name(["value", schema])
        if is_new:
            try:
                alternatives = [self.literal(form) for form in self.forms(schema)]
            except Unenforceable:
                if not self.strict or self._quote:
                    raise
                alternatives = [self._delegated(schema)]
            self.define(name, alternatives)
        return name

    def literal(self, form: Json) -> str:
        kind = form["type"]
        if kind == "object":
            listed = self.members(form)
            colon = _punctuation(":")
            spelled = [
                f"{self._key(member.key, listed.keys)} {colon} {self.value(member.schema)}"
                for member in listed.members
            ]
            members = self.listed(listed, spelled, _punctuation(","))
            return f"{_punctuation('{')} {members} {_punctuation('}')}"
        if kind == "array":
            items = self.repeated(form, self.value(form.get("items")), _punctuation(","))
            return f"{_punctuation('[')} {items} {_punctuation(']')}"
        if kind == "string":
            return self._string(form)
        if kind in _NUMBERS and form.keys() & _BOUNDS:
            kept = {"type", "enum"} | _BOUNDS
            bounded = {key: form[key] for key in form if key in kept}
            return self._wide(bounded) if has_wide_bounds(bounded) else self._delegated(bounded)
        if kind in _NUMBERS and "enum" not in form:
            return f"/{_NUMBERS[kind]}/"
        values = form.get("enum", [None] if kind == "null" else [True, False])
        return f"/{self._spelled(values)}/"

    def _wide(self, form: Json) -> str:
        """A number with wide bounds. llguidance gets the part of its range that it can hold."""
        if "multipleOf" in form and self.strict:
            raise Unenforceable("uses multipleOf with a bound beyond 64 bits")
        far = 10**_EXPONENTS.stop
        whole = {key: max(-far, min(far, form[key])) for key in form.keys() & _RANGE}
        low = max(
            math.ceil(whole.get("minimum", -far)),
            math.floor(whole.get("exclusiveMinimum", -far)) + 1,
        )
        high = min(
            math.floor(whole.get("maximum", far)), math.ceil(whole.get("exclusiveMaximum", far)) - 1
        )
        if "enum" in form:
            return f"/{self._spelled([n for n in form['enum'] if low - 1 < n < high + 1])}/"
        kind = form["type"]
        outer = _outer_numbers("", low, high, kind) + _outer_numbers("-", -high, -low, kind)
        ways = list(map(self.terminal, outer))
        if low <= _WIDEST and high >= -_WIDEST:
            inner = {key: form[key] for key in form if abs(whole.get(key, 0)) <= _WIDEST}
            ways.append(self._delegated({"minimum": -_WIDEST, "maximum": _WIDEST} | inner))
        if not ways:
            raise Unenforceable("has a part that no value matches")
        return f"({' | '.join(ways)})"

    def _string(self, form: Json) -> str:
        if self._quote:
            quote, limits = exactly(self._quote), self.text(form)
            inside = f"({without(quote)} & {limits})" if limits else without(quote)
            return self.terminal(f"/{quote}/ {inside} /{quote}/")
        if form.keys() & _TEXT_LIMITS:
            if not self._python or "format" in form or not (limits := self.text(form)):
                return self._delegated(form)
            single_quoted = self.terminal(f"/'/ ({limits} & {without(exactly(*_ESCAPED))}) /'/")
            return f"({self._delegated(form)} | {single_quoted})"
        if "enum" in form:
            return f"/{self._spelled(form['enum'])}/"
        # Models write raw newlines and tabs. To forbid those would end the string there.
        escape = r"\\[\x22\\\x2fbfnrt]|\\u[0-9a-fA-F]{4}"
        if self._python:
            escape += r"|\\'|\\x[0-9a-fA-F]{2}"
        strings = (
            rf"{quote}(?:[^{quote}\\{self._controls}]|{escape})*{quote}"
            for quote in ("\"'" if self._python else '"')
        )
        return f"/{'|'.join(strings)}/"

    def _spelled(self, values: list[Any]) -> str:
        """A pattern for each of the values, in each way of spelling it."""
        ways: list[Callable[[Any], str]] = [partial(json.dumps, ensure_ascii=False), json.dumps]
        ways += [repr] if self._python else []
        return exactly(*(spell(value) for value in values for spell in ways))

    def _key(self, key: str | None, listed: list[str]) -> str:
        def spellings(*keys: str) -> str:
            if self._quote:
                return exactly(*keys, *(self._quote + key + self._quote for key in keys))
            return self._spelled(list(keys))

        if key is not None:
            return f"/{spellings(key)}/"
        other = self._string({})
        if self._quote:
            other = rf"({other} | /[^\s:,<>{{}}\[\]\x22\x27][^\n:,<>{{}}\[\]\x22\x27]{{0,63}}/)"
        return self.terminal(f"{other} & ~/{spellings(*listed)}/")

    def _delegated(self, schema: Json) -> str:
        """To llguidance. With no whitespace of its own, it shares the lexer of these rules."""
        if has_wide_bounds(schema) or (
            '"$ref"' in json.dumps(schema) and has_wide_bounds(self.root)
        ):
            raise Unenforceable("has a bound beyond 64 bits beside keywords that are not supported")
        separators = {"item_separator": f",{GAP}", "key_separator": f":{GAP}"}
        options = {"x-guidance": separators | {"whitespace_flexible": False, "lenient": False}}
        if schema is not self.root and '"$ref"' in json.dumps(schema):
            if '"$ref": "#"' in json.dumps(self.root):
                raise Unenforceable("refers to its own root beside keywords that are not supported")
            tables = self.root.keys() & {"$defs", "definitions"}
            schema = schema | {key: self.root[key] for key in tables}
        name, is_new = self.name(["delegated", schema])
        if is_new:
            self.define(name, [f"%json {json.dumps(schema | options)}"])
        return name


def _both(first: Json, second: Json) -> Json | None:
    """The form of the values that have both forms. None if there are none."""
    kinds = {first["type"], second["type"]}
    if len(kinds) > 1 and kinds != set(_NUMBERS):
        return None
    both = first | second | {"type": min(kinds)}
    shared = [key for key in first if key in second and first[key] != second[key] and key != "type"]
    for key in shared:
        if key == "required":
            both[key] = [*first[key], *second[key]]
        elif key == "enum":
            both[key] = [value for value in first[key] if value in second[key]]
        elif key == "properties" and "additionalProperties" not in both:
            common = first[key].keys() & second[key].keys()
            joined = {name: {"allOf": [first[key][name], second[key][name]]} for name in common}
            both[key] = first[key] | second[key] | joined
        else:
            raise Unenforceable(f"sets {key} twice for one value")
    if "enum" in both:
        fitting = {both["type"], "integer" if both["type"] == "number" else ""}
        both["enum"] = [value for value in both["enum"] if KINDS[type(value)] in fitting]
    return both if both.get("enum", True) else None
