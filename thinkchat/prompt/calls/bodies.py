"""Reading the name and the arguments of one call, and mending the slips that have one reading.

Those are a missing or repeated closer whose place shows, a prefix too many or too few, and Python's
spelling of JSON. A number keeps its digits, and the schema gives a value its type where the
spelling leaves that open. Nothing is guessed for a repeated key, an unclear end or a cut-off call.
"""

import html
import json
import re
from collections.abc import Collection, Mapping
from typing import Any

from thinkchat.core.openai import Json
from thinkchat.prompt.calls.format import (
    ID,
    Braces,
    CallFormat,
    Elements,
    Envelope,
    Keywords,
    Tags,
    atoms,
    lead,
    tags,
)
from thinkchat.prompt.calls.values import (
    CUT_OFF,
    DEEPEST,
    GAP,
    KINDS,
    MOST_CLOSERS,
    SPACE,
    TOO_DEEP,
    Bare,
    Cursor,
    Items,
    Literals,
    Malformed,
    Step,
    Untyped,
    literal,
    put,
    read_quoted,
    referred,
    unescaped,
)
from thinkchat.prompt.quoting import Code

_MOST_FORMS = 64  # References can run in a circle.
NAME = re.compile(r"[\w./-]{0,256}")
_KEY = re.compile(r'[^\n<>"]{0,256}')
_KEYWORD = re.compile(r"[\w.$-]{0,256}")
_CLOSING_TAG = re.compile(r"</[^<>\s]*>?\s*\Z")
UNCLEAR_END = "it is unclear where one of its values ends"


def spell(arguments: Json, parameters: Any) -> str:
    """As JSON. A value that cannot be given its type stays, for the tool to complain about."""
    return _spell(arguments, parameters, parameters)


def keys_of(parameters: Any) -> set[str]:
    listed = (form.get("properties") for form in _forms(parameters, parameters))
    return {key for properties in listed if isinstance(properties, dict) for key in properties}


def kinds_of(key: str, parameters: Any) -> set[str]:
    """The JSON types that the schema gives an argument."""
    schema = _property(_forms(parameters, parameters), key)
    return {kind for form in _forms(schema, parameters) for kind in _kinds(form)}


def _spell(value: Any, schema: Any, root: Any) -> str:
    forms = _forms(schema, root)
    kinds = {kind for form in forms for kind in _kinds(form)}
    if isinstance(value, Bare):
        return _spell_bare(value, kinds)
    if isinstance(value, Items):
        as_object = len(value.items) == 1 and "object" in kinds and "array" not in kinds
        value = {value.name: value.items[0]} if as_object else value.items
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
    kind = value.kind if isinstance(value, Bare) else KINDS[type(value)]
    fits = not kinds or kind in kinds or (kind == "number" and "integer" in kinds)
    return value if fits and kind != "string" else text


def _forms(schema: Any, root: Any) -> list[Json]:
    """The schema, and all that it refers to or offers as a choice."""
    forms = [schema] if isinstance(schema, dict) else []
    for form in forms:
        if len(forms) > _MOST_FORMS:
            break
        more = [referred(form.get("$ref"), root)]
        for key in ("anyOf", "oneOf", "allOf"):
            more += _listed(form.get(key))
        forms += [other for other in more if isinstance(other, dict)]
    return forms


def _kinds(form: Json) -> list[str]:
    if named := [kind for kind in _listed(form.get("type")) if isinstance(kind, str)]:
        return named
    values = [form["const"]] if "const" in form else _listed(form.get("enum"))
    return [KINDS[type(value)] for value in values]


def _property(forms: list[Json], key: str) -> Any:
    for form in forms:
        if isinstance(properties := form.get("properties"), dict) and key in properties:
            return properties[key]
    key = "additionalProperties"
    return next((form[key] for form in forms if key in form), None)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _is_flat(call: Json) -> bool:
    """Whether its arguments come last and hold no object, so a missing brace has only one place."""
    last = next(reversed(call.values()), None)
    return isinstance(last, dict) and not any(isinstance(value, dict) for value in last.values())


class Bodies:
    """Reads calls in one format. `schemas` are the tools' parameters; `stops` end the turn."""

    def __init__(
        self, cursor: Cursor, form: CallFormat, schemas: Mapping[str, Any], stops: Collection[str]
    ) -> None:
        self._cursor, self._form, self._schemas, self._stops = cursor, form, schemas, stops
        self.in_arguments = False  # The call that is being read has a well-formed head.
        self.name = ""  # Of the function that is being called, where it precedes the arguments.
        self._keys: set[str] = set()  # Those of the function that is being called.
        self._closers = tags(form.call_end)

    def read(self) -> Step[tuple[str, Json]]:
        """Up to the end of what closes the call."""
        body, self.in_arguments = self._form.body, False
        if isinstance(body, Envelope):
            name, arguments = yield from self._read_envelope(body)
        else:
            self.name = name = self._known((yield from self.read_name()))
            if not name:
                raise self._cursor.fault("it names no function")
            after_name = self._form.after_name.strip()
            if after_name.endswith('">') and (yield from self._cursor.skip(after_name[:-1] + "/>")):
                return name, {}  # An XML element that closes itself.
            yield from self._cursor.expect((yield from self._after_name()))
            self._keys = keys_of(self._schemas.get(name))
            self.in_arguments = not isinstance(body, Tags)
            if isinstance(body, Braces):
                arguments = yield from self.read_object(body.quote)
            elif isinstance(body, Keywords):
                arguments = yield from self._read_keywords()
            elif isinstance(body, Elements):
                arguments = yield from self._read_elements(body)
            else:
                arguments = yield from self._read_tags(body)
        yield from self.read_end()
        return name, arguments

    def read_end(self) -> Step[None]:
        if not (yield from self._skip_end()):
            raise self._cursor.fault("it is not closed")

    def read_name(self) -> Step[str]:
        """A function's name. Empty if what stands before a name is not next."""
        if not (yield from self._cursor.skip(self._form.before_name)):
            return ""
        yield from self._cursor.word(GAP)
        return (yield from self._cursor.word(NAME))

    def read_object(self, quote: str = "") -> Step[Json]:
        literals = Literals(self._cursor, quote)
        yield from literals.close("{")
        members = yield from literals.read_members()
        yield from literals.close("}")
        return members

    def _turn_ends(self, stops_count: bool) -> Step[bool]:
        """Whether the model has ended its turn here. A value may only be quoting a stop."""
        cursor = self._cursor
        if stops_count and (yield from cursor.peek(cursor.skip_any(self._stops))):
            return True
        return not (yield from cursor.peek(cursor.next_visible())) and cursor.complete

    def _known(self, name: str) -> str:
        """Without a namespace that the model has added."""
        short = name.removeprefix("functions.")
        return short if name not in self._schemas and short in self._schemas else name

    def _after_name(self) -> Step[str]:
        """Models leave an id out, and what introduces it."""
        markup = self._form.after_name
        before, found, rest = markup.partition(ID)
        if not found or (yield from self._cursor.sees(markup)):
            return markup
        return " ".join(atoms(before)[:-1]) + rest

    def _skip_end(self) -> Step[bool]:
        """Closers may be missing or repeated, if the call clearly ends."""
        cursor, form = self._cursor, self._form
        strays = ["}"] if isinstance(form.body, Envelope | Braces) else []
        for _ in range(MOST_CLOSERS):
            if not (closer := (yield from cursor.skip_any([*self._closers, *strays]))):
                break
            if (closer,) == self._closers[-1:]:
                return True
        if not (self._closers or form.closing.strip()):  # Its own brace is all that closes it.
            return (yield from cursor.peek(cursor.next_visible())) not in (",", '"', "]", ":")
        return (yield from self._more_markup(stops_count=not form.value_end))

    def _more_markup(self, stops_count: bool) -> Step[bool]:
        """Whether another call, the end of the calls, or the end of the turn is next."""
        cursor, form = self._cursor, self._form
        between = form.between or ""
        if not self._closers and not (yield from cursor.peek(cursor.next_visible())):
            return True
        if not self._closers and between.strip() in ("", ","):
            between += atoms(form.before_name)[0] if form.before_name else ""
        markups = [between, *tags(form.closing), *form.openings]
        return bool((yield from cursor.peek(cursor.skip_any(markups)))) or (
            yield from self._turn_ends(stops_count)
        )

    def _read_envelope(self, envelope: Envelope) -> Step[tuple[str, Json]]:
        literals = Literals(self._cursor)
        yield from literals.close("{")
        call = yield from literals.read_members()
        if not (
            _is_flat(call) and self._closers and (yield from self._cursor.sees(self._closers[0]))
        ):
            yield from literals.close("}")
        if envelope.name_key is None:
            name, arguments = next(iter(call.items())) if len(call) == 1 else (None, None)
            call = {}
        else:
            name = call.pop(envelope.name_key, None)
            keys = call.keys() & {envelope.arguments_key, "arguments", "parameters"}
            arguments = call.pop(keys.pop()) if len(keys) == 1 else None
        if not (name and type(name) is str):
            raise Malformed("it names no function")
        name = self._known(name)
        beside = call.keys() - {"id", "type", *re.findall(r"\w+", self._form.before_name)}
        missing = arguments is None and (beside or not self._form.marked)
        if missing or call.keys() & keys_of(self._schemas.get(name)) & beside:
            raise Malformed("its arguments are not where they belong")
        if type(arguments) is str:  # Quoted once more, as OpenAI's API has them.
            arguments = literal(arguments or "{}")
        if not isinstance(arguments, dict) and arguments not in (None, "null"):
            raise Malformed("its arguments are not an object")
        return name, arguments if isinstance(arguments, dict) else {}

    def _read_keywords(self) -> Step[Json]:
        cursor, arguments, mended = self._cursor, self._cursor.open_object(), False
        while not (yield from cursor.sees(")")):
            if not (key := (yield from self._read_keyword())):
                raise cursor.fault("one of its arguments has no name")
            yield from cursor.run(SPACE)
            if (quote := (yield from cursor.next_character())) not in ("'", '"'):
                put(arguments, key, (yield from Literals(cursor, python=True).read()))
            else:
                cursor.at += 1
                parts = [(yield from read_quoted(cursor, quote))]
                while not (yield from cursor.peek(self._ends_keyword())):  # It was not escaped.
                    parts.append((yield from read_quoted(cursor, quote)))
                text, mended = quote.join(parts), mended or len(parts) > 1
                if len(parts) > 1 and self._keys & set(re.findall(r"\b(\w+) ?=", text)):
                    raise Malformed(UNCLEAR_END)
                put(arguments, key, text if "\n" in text else unescaped(text, python=True))
            if not (yield from cursor.skip(",")):
                break
        cursor.objects.pop()
        if mended and arguments.keys() - self._keys:
            raise Malformed(UNCLEAR_END)
        return arguments

    def _read_keyword(self) -> Step[str]:
        yield from self._cursor.word(GAP)
        key = yield from self._cursor.word(_KEYWORD)
        return key if (yield from self._cursor.skip("=")) else ""

    def _ends_keyword(self) -> Step[bool]:
        cursor = self._cursor
        if (yield from cursor.skip(",")) and not (yield from cursor.sees(")")):
            return bool((yield from self._read_keyword()))
        if not (yield from cursor.skip(")")):
            return False
        if (yield from cursor.skip(",")) and (yield from self.read_name()):
            return (yield from cursor.sees("("))
        if (yield from cursor.skip(self._form.closing)):
            return True
        yield from cursor.skip_any(tags(self._form.closing))
        return (yield from self._turn_ends(True)) or not (yield from cursor.next_character())

    def _read_elements(self, body: Elements, parent: str = "", depth: int = 0) -> Step[Any]:
        cursor, children = self._cursor, list[tuple[str, Any]]()
        if depth > DEEPEST:
            raise Malformed(TOO_DEEP)
        so_far = cursor.open_object()
        while key := (yield from cursor.peek(self._read_element_start(body))):
            yield from self._read_element_start(body)
            cursor.start_value(key)
            end = f"{body.prefix}</{key}>"
            if (yield from cursor.peek(self._read_element_start(body))):
                value = yield from self._read_elements(body, key, depth + 1)
                yield from cursor.expect(end)
            else:
                value = Untyped((yield from cursor.until(end)))
                if body.prefix and re.search(rf"{re.escape(body.prefix)}<", value):
                    raise Malformed(UNCLEAR_END)
            children.append((key, value))
            so_far[key] = value
        cursor.objects.pop()
        if parent and all(key == body.item for key, _ in children):
            return Items(body.item, [value for _, value in children])
        members = Json()
        for key, value in children:
            put(members, key, value)
        return members

    def _read_element_start(self, body: Elements) -> Step[str]:
        cursor = self._cursor
        if not (yield from cursor.skip(body.prefix + "<")):
            return ""
        key = yield from cursor.word(_KEY)
        return key if not key.startswith("/") and (yield from cursor.skip(">")) else ""

    def _read_tags(self, body: Tags) -> Step[Json]:
        arguments = self._cursor.open_object()
        while (yield from self._cursor.sees(body.key_start)):
            key, is_string = yield from self._read_key(body)
            if not key:
                raise self._cursor.fault("one of its arguments has no name")
            self.in_arguments = True
            self._cursor.start_value(key)
            text = yield from self._read_verbatim(body)
            if text is None:
                text = yield from self._read_value(body)
                text = text if is_string else Untyped(text)
            put(arguments, key, text, once=True)
        self._cursor.objects.pop()
        return arguments

    def _read_key(self, body: Tags) -> Step[tuple[str, bool]]:
        """The key, which is empty if none is next, and whether its value is a string for sure."""
        cursor = self._cursor
        if not (yield from cursor.skip(body.key_start)):
            return "", False
        key = (yield from cursor.word(_KEY)).strip()
        if key not in self._keys and html.unescape(key) in self._keys:
            key = html.unescape(key)
        end = yield from cursor.skip_any([body.key_end, body.typed_key_end])
        return key if end else "", end != body.typed_key_end

    def _read_verbatim(self, body: Tags) -> Step[str | None]:
        cursor = self._cursor
        if not (body.verbatim and (yield from cursor.skip(body.verbatim[0]))):
            return None
        end = body.verbatim[1]
        parts = [(yield from cursor.until(end))]
        while not (yield from cursor.skip(body.value_end)):
            parts.append((yield from cursor.until(end)))
        if any(body.value_end.strip() + body.key_start in part for part in parts):
            raise Malformed(UNCLEAR_END)
        return end.join(parts)

    def _read_value(self, body: Tags) -> Step[str]:
        """A value can quote markup, and its closer can be missing. What follows tells which."""
        cursor, end = self._cursor, body.value_end.strip()
        markups = [end, body.key_start, *self._closers, *self._form.openings]
        leads, parts = {lead(markup) for markup in markups}, []
        before = body.key_end[len(body.key_end.rstrip()) :]
        padding = body.value_end.partition(end)[0]
        while True:
            parts.append((yield from cursor.up_to(leads)))
            if (yield from cursor.peek(self._closes_value(body))):
                yield from cursor.skip(end)
                spelled = "".join(parts)
                text = spelled.removeprefix(before).removesuffix(padding)
                doubled = text.rstrip().endswith(padding + end) and body.key_start not in text
                inline = spelled.startswith(before) and not spelled.endswith(padding)
                quoted = yield from cursor.peek(self._may_be_quoted(body, text, inline))
                if doubled or quoted or text.strip() == end:
                    raise Malformed(UNCLEAR_END)
                # Only the template's own padding goes: a file keeps its indent and last newline.
                return text
            if (yield from cursor.peek(self._starts_call(body))):
                if not self._closers:
                    raise Malformed(CUT_OFF)
                parts.append((yield from cursor.until(self._closers[-1])) + self._closers[-1])
                continue
            key, _ = yield from cursor.peek(self._read_key(body))
            if (key and parts[-1].endswith(padding)) or (yield from cursor.peek(self._ends_call())):
                text = "".join(parts)
                cut = text.lstrip().startswith(("[", "{")) and type(literal(text)) is str
                if cut or end in text or _CLOSING_TAG.search(text) or key not in {"", *self._keys}:
                    raise Malformed(UNCLEAR_END)
                gap = self._form.call_end.removesuffix(self._form.call_end.lstrip())
                return text.removeprefix(before).removesuffix(padding or gap)
            parts.append((yield from cursor.take()))

    def _may_be_quoted(self, body: Tags, text: str, inline: bool) -> Step[bool]:
        """Whether the argument that seems to follow a value's `text` may be a part of that.

        `inline`: the value starts on a line of its own, as in the template, but ends within one.
        """
        runs_on = not (yield from self._cursor.next_character()).isspace()
        key, _ = yield from self._read_key(body)
        if not key or not self._keys or key in self._keys:
            in_quotes = any(text.rpartition("\n")[2].count(mark) % 2 for mark in "'\"`")
            return bool(key) and inline and runs_on and in_quotes
        code = Code(text)
        return inline or body.key_start in text or code.quotes() or code.in_span

    def _closes_value(self, body: Tags) -> Step[bool]:
        cursor = self._cursor
        if not (yield from cursor.skip(body.value_end)):
            return False
        if (yield from cursor.sees(body.key_start)):
            return bool((yield from self._read_key(body))[0])
        return not self._closers or (yield from self._skip_end())

    def _ends_call(self) -> Step[bool]:
        """Whether the call's own closers are next, and nothing but markup after them."""
        closed = self._closers and (yield from self._cursor.skip(self._form.call_end))
        return bool(closed) and (yield from self._more_markup(stops_count=True))

    def _starts_call(self, body: Tags) -> Step[bool]:
        cursor, form = self._cursor, self._form
        if not ((yield from cursor.skip_any(form.openings)) and (yield from self.read_name())):
            return False
        named = yield from cursor.skip(form.after_name)
        return named and bool((yield from cursor.skip_any([body.key_start, form.call_end])))
