"""The grammars that hold an answer to its schema, and a tool call to its format and its schema.

A call's keys may come in any order, and each listed key at most once.
"""

import json
import re
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from thinkchat.core.messages import ToolCall
from thinkchat.core.openai import Json
from thinkchat.core.request import Tools
from thinkchat.prompt.calls.format import (
    ID,
    KIND,
    MARKER,
    Braces,
    CallFormat,
    Elements,
    Envelope,
    Keywords,
    Tags,
    tags,
)
from thinkchat.prompt.calls.rules import (
    GAP,
    GrammarRules,
    Member,
    Members,
    Unenforceable,
    compilable,
    exactly,
    has_wide_bounds,
    without,
)
from thinkchat.prompt.dialect import Dialect
from thinkchat.support.errors import Unsupported
from thinkchat.support.records import Record
from thinkchat.support.text import common_prefix, one_line

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_ID = r"[0-9A-Za-z_\-]{1,64}"
_KEYWORD, _KEY = r"[0-9A-Za-z_.$\-]{1,64}", r'[^\s<>"\x2f][^\n<>"]{0,63}'
# Templates escape nothing in Python's strings: a quote that opens no value, or a backslash.
_UNESCAPED = r"""(?s)\A(?!.*[(,]\s*\w+=['"]\w*.\Z).*(['"][\s,)\]]*|\\)\w*.\Z"""
# Unbounded whitespace would let a small model fill its token limit with it.
_WHITESPACE = r"[ \n\t]{1,32}"
_JSON_PUNCTUATION = re.compile(r"\s*([{:,])\s*")


class ToolRules(Record, frozen=True):
    """Two definitions of `rule`, a call to one tool. `format_alone` is empty for a strict tool."""

    name: str
    rule: str
    with_schema: str
    format_alone: str


class CallGrammar(Record, frozen=True):
    """What binds a reply's calls. `calls` defines `start` by `call`, which is any tool's rule.

    It binds from a match of `opener`, or of `named` where that alone leaves doubt, or of `bare` at
    the start of an answer. `header_end` is set where openers count only in a message's header.
    Where the grammar cannot tell a value from markup, it leaves the call to the reader, unless a
    tool is strict: after a match of `quoted`, and if what it would refuse ends one of `unescaped`.
    `forced` is the start of the calls, which the prompt ends with.
    """

    calls: str
    tools: tuple[ToolRules, ...]
    opener: str
    named: str
    bare: str
    quoted: str
    unescaped: str
    header_end: str
    dialect: Dialect
    forced: str = ""


def refusal(name: str, reason: object) -> Unsupported:
    return Unsupported(
        f"The schema of the strict tool {name} cannot be enforced: {reason}. "
        "Simplify it, or leave strict out."
    )


def call_grammar(form: CallFormat, dialect: Dialect, tools: Tools, forced: str) -> CallGrammar:
    """The grammar for these tools. Raises Unsupported for a strict one that it cannot enforce."""
    wanted = [[name, *demands] for name, demands in _demands(tools).items()]
    return _grammar(form, dialect, json.dumps(wanted), tools.parallel).replace(forced=forced)


def breaks_schema(call: ToolCall, tools: Tools) -> bool:
    """Whether it fails the schema of a strict tool, as a call can that the reader has mended."""
    schema, strict = _demands(tools).get(call.name, ({}, False))
    return strict and not _is_whole(call.arguments, _in_any_order(schema, strict, valid=False))


def answer_matcher(schema: Json, vocabulary: "LLTokenizer | None" = None) -> "LLMatcher":
    """Over the tokens of a vocabulary, or else over bytes. Raises Unsupported."""
    from llguidance import LLMatcher

    options: Any = {"whitespace_pattern": _WHITESPACE, "lenient": False}
    try:
        if has_wide_bounds(schema):
            grammar = _in_any_order(schema, strict=True, valid=True)
        else:
            spelled = json.dumps(compilable(schema))
            grammar = LLMatcher.grammar_from_json_schema(spelled, overrides=options)
    except Unenforceable as reason:
        raise Unsupported(f"This JSON schema cannot be enforced: it {reason}.") from None
    matcher = _matcher(grammar, vocabulary)
    if error := matcher.get_error():
        raise Unsupported(f"This JSON schema cannot be enforced: {one_line(error, 300)}")
    return matcher


def answers_schema(text: str, schema: Json) -> bool:
    """Whether a server's answer matches, with its keys in any order. What is in doubt passes."""
    try:
        grammar = _in_any_order(schema, strict=False, valid=True)
    except (Unenforceable, TypeError, ValueError, AttributeError, RecursionError):
        grammar = ""
    if not grammar or _matcher(grammar).is_error():
        grammar = _in_any_order({}, strict=False, valid=True)
    return _is_whole(text.strip(), grammar)


def _in_any_order(schema: Json, strict: bool, valid: bool) -> str:
    rules = GrammarRules("t", schema, strict, python=False, quote="", valid=valid)
    return f"start: {rules.value(rules.root)}\n{rules}"


def _matcher(grammar: str, vocabulary: "LLTokenizer | None" = None) -> "LLMatcher":
    from llguidance import LLMatcher, LLTokenizer

    return LLMatcher(vocabulary or LLTokenizer("byte"), grammar, log_level=0)


def _is_whole(text: str, grammar: str) -> bool:
    matcher = _matcher(grammar)
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


def _demands(tools: Tools) -> dict[str, tuple[Json, bool]]:
    """For each function that may be called: its arguments' schema, and whether that is strict."""
    offered = {}
    for name, tool in zip(tools.names, tools.offered, strict=True):
        function = tool.get("function", tool)
        schema = function.get("parameters") or {"properties": {}}
        schema = schema if isinstance(schema, dict) else {}
        offered[name] = schema | {"type": "object"}, bool(function.get("strict"))
    return {name: offered[name] for name in tools.choices if name in offered}


@lru_cache(maxsize=16)
def _grammar(form: CallFormat, dialect: Dialect, wanted: str, parallel: bool) -> CallGrammar:
    tools = tuple(
        _tool_rules(form, f"t{number}", *tool) for number, tool in enumerate(json.loads(wanted))
    )
    goes_on = bool(form.closing.strip())  # Or else each call is bound afresh, from its own opener.
    openings = [*form.openings, form.opening.removeprefix(form.text_end)]
    firsts = openings[:1]
    if form.between and not goes_on:
        openings.append(form.between)
        firsts.append(form.between)
    opening = _any(*(text.lstrip() for text in openings))
    calls = f"(/{GAP}(?:{_any(form.text_end)})?{GAP}(?:{opening})?/)? call"
    if goes_on and parallel and form.between is not None:
        calls += f" ({_after_gap(form.between.replace(',', ', '))} call)*"
    if goes_on:
        calls += f" ({_after_gap(form.closing.rstrip())})?"

    named = _named(form, *(tool.name for tool in tools))
    named += "" if form.after_name.strip() else GAP + "[{<]"
    firsts = [_first_tag(form, text) for text in firsts if form.marked]
    quoted = unescaped = ""
    if isinstance(form.body, Keywords):
        unescaped = _UNESCAPED
    elif isinstance(form.body, Tags):
        key_start, end = _markup(form.body.key_start), _markup(form.body.value_end.strip())
        unescaped = rf'(?:{end}{GAP}{key_start}|{key_start}[\s<>"])\Z'
        ending = () if goes_on else tags(form.call_end)[-1:]
        quoted = "|".join([_any(form.openings[0].strip(), *ending), *_namesakes(form.body)])
    return CallGrammar(
        calls=f"start: {calls}",
        tools=tools,
        opener=_any(*firsts),
        named=f"{opening}{named}" if opening else "",
        bare="" if form.opening.strip() else named,
        quoted=quoted,
        unescaped=unescaped,
        header_end=form.header_end,
        dialect=dialect,
    )


def _markup(text: str) -> str:
    """A pattern for the template's markup, with any id, and any whitespace where it has some."""
    stand_ins = {ID: _ID, KIND: "(?:number|integer|boolean|null|array|object)"}
    return "".join(
        GAP if part.isspace() else stand_ins.get(part) or exactly(part)
        for part in re.split(rf"(\s+|{ID}|{KIND})", text)
        if part
    )


def _any(*texts: str) -> str:
    """A pattern for any of these pieces of markup. Empty if they all are."""
    patterns = [_markup(text) for text in dict.fromkeys(texts) if text.strip()]
    return f"(?:{'|'.join(patterns)})" if patterns else ""


def _after_gap(text: str) -> str:
    """A terminal for markup that whitespace may lead to."""
    return f"/{GAP}{_markup(text.lstrip())}/" if text.strip() else ""


def _namesakes(body: Tags) -> list[str]:
    """How a value that is XML opens an element, which it then closes as values are closed."""
    closed = re.fullmatch(r"\s*</([^<>]+)>", body.value_end)
    starts = [f"<{closed[1]}{following}" for following in " >\n"] if closed else []
    return [exactly(start) for start in starts if start not in body.key_start + body.key_end]


def _first_tag(form: CallFormat, opening: str) -> str:
    """As much of an opening as shows that a call begins."""
    if form.header_end:
        return "".join(opening.strip().partition("=")[:2])
    first = next(filter(MARKER.search, tags(opening)), opening.strip())
    return "".join(opening.lstrip().partition(first)[:2])


def _named(form: CallFormat, *names: str) -> str:
    """A pattern for any of the names, with the markup around it."""
    before, after = form.before_name, form.after_name
    if isinstance(form.body, Envelope):
        before, after = (_JSON_PUNCTUATION.sub(r" \1 ", text) for text in (before, after))
    return _markup(before) + exactly(*names) + _markup(after.rstrip())


def _tool_rules(form: CallFormat, rule: str, name: str, schema: Any, strict: bool) -> ToolRules:
    format_alone = "" if strict else _Call(form, rule, {"type": "object"}, False).rules(name)
    try:
        with_schema = _Call(form, rule, schema, strict).rules(name)
    except (Unenforceable, TypeError, ValueError, AttributeError, RecursionError) as error:
        if strict:
            reason = error if isinstance(error, Unenforceable) else "is not a valid JSON schema"
            raise refusal(name, f"it {reason}") from None
        with_schema = format_alone
    return ToolRules(name, rule, with_schema, format_alone)


class _Call:
    """Writes the rule of a call to one tool: from before its name to the end of `call_end`."""

    def __init__(self, form: CallFormat, rule: str, schema: Any, strict: bool) -> None:
        self._form, self._rule, body = form, rule, form.body
        python = not isinstance(body, Envelope | Braces)
        quote = body.quote if isinstance(body, Braces) else ""
        self._rules = GrammarRules(rule, schema, strict, python or bool(quote), quote)

    def rules(self, name: str) -> str:
        form, rules, body = self._form, self._rules, self._form.body
        head = f"/{_named(form, name)}/"
        end = _after_gap(form.call_end.rstrip())
        if form.header_end:
            head = f"/{exactly(name)}/ {self._header()}"
        if isinstance(body, Envelope):
            own_id = _markup(f' , "id" : "{ID}"') if body.name_key else ""
            arguments = [f"{self._object()} /(?:{own_id})?{GAP}{exactly('}')}/ {end}"]
        elif isinstance(body, Braces):
            arguments = [f"{self._object()} {end}"]
        else:
            objects = map(rules.members, rules.forms(rules.root))
            if isinstance(body, Keywords):
                arguments = [f"{self._keywords(listed)} {end}" for listed in objects]
            elif isinstance(body, Elements):
                arguments = [f"{self._elements(body, listed)} {end}" for listed in objects]
            else:
                arguments = [self._tags(body, listed) for listed in objects]
        rules.define(self._rule, [f"{head} {spelled}" for spelled in arguments])
        return str(rules)

    def _header(self) -> str:
        """What may follow the name: a channel and a content type, each with or without a marker."""
        form = self._form
        parts = r"(?:(?: ?<\|[a-z_]{1,20}\|>| )[a-z]{0,20}){0,4}"
        others = exactly(form.header_end, form.stop, *MARKER.findall(form.text_end))
        own = _markup(form.after_name.removesuffix(form.header_end))
        end = exactly(form.header_end)
        return self._rules.terminal(f"((/{parts}/ & {without(others)}) | /{own}/) /{end}/")

    def _object(self) -> str:
        return rf"(/[ \t\r\n]{{1,64}}/)? {self._rules.value(self._rules.root)}"

    def _key(self, member: Member, listed: Members) -> str:
        if member.key is not None:
            return f"/{exactly(member.key)}/"
        other = _KEYWORD if isinstance(self._form.body, Keywords) else _KEY
        return self._rules.terminal(f"/{other}/ & ~/{exactly(*listed.keys)}/")

    def _keywords(self, listed: Members) -> str:
        spelled = [
            f'{self._key(member, listed)} "=" {self._rules.value(member.schema)}'
            for member in listed.members
        ]
        return self._rules.listed(listed, spelled, f"/,{GAP}/")

    def _elements(self, body: Elements, listed: Members) -> str:
        if self._rules.strict and len(listed.keys) < len(listed.members):
            raise Unenforceable("allows unlisted keys, on a model that writes keys as XML tags")
        spelled = [
            self._element(body, self._key(member, listed), member.schema)
            for member in listed.members
        ]
        return self._rules.listed(listed, spelled, "")

    def _element(self, body: Elements, key: str, schema: Any) -> str:
        """Its content is a rule that ends with the start of its closing tag."""
        name, is_new = self._rules.name(["content", schema])
        if is_new:
            forms = self._rules.forms(schema)
            self._rules.define(name, [self._content(body, form) for form in forms])
        return f'{_after_gap(body.prefix + "<")} {key} ">" {name} {key} ">"'

    def _content(self, body: Elements, form: Json) -> str:
        rules, closing = self._rules, body.prefix + "</"
        tag = body.prefix + "<" if body.prefix else closing
        if form["type"] == "string":
            text = " & ".join(filter(None, [without(exactly(tag)), rules.text(form)]))
            return rules.terminal(f"({text}) /{exactly(closing)}/")
        if form["type"] == "object":
            content = self._elements(body, rules.members(form))
        elif form["type"] == "array":
            item = self._element(body, f"/{exactly(body.item)}/", form.get("items"))
            content = rules.repeated(form, item, "")
        else:
            content = rules.literal(form)
        return f"{content} {_after_gap(closing)}"

    def _tags(self, body: Tags, listed: Members) -> str:
        """Three rules: before a key's start or the call's end, before a key, and in free text."""
        rules, call_end = self._rules, self._form.call_end.strip()
        closer = next(iter(tags(call_end)), "")
        rest = _after_gap(call_end.removeprefix(closer))
        if not listed.members:
            return _after_gap(call_end)
        name, is_new = rules.name(["tags", listed])
        if not is_new:
            return f"{name}::0x0"
        may_end, may_go_on = listed.may_end, listed.may_go_on
        rules.define(
            f"{name}::_",
            [
                f'"" {_after_gap(closer)} {rest} %if {may_end}',
                f"{_after_gap(body.key_start)} {name}_key::_ %if {may_go_on}",
            ],
        )
        keys = [
            member.leading_to(f"{self._key(member, listed)} {value}", name + state)
            for member in listed.members
            for value, state in self._tag_values(body, member.schema)
        ]
        rules.define(f"{name}_key::_", keys)
        # Free text may quote its closer, which counts only before more markup. Where the schema
        # rules that markup out, so is its very start: a model that got further would be stuck.
        # One key too many is left to the reader, unless the tool is strict.
        end = _markup(body.value_end.strip()) + GAP
        padding = body.value_end[: len(body.value_end) - len(body.value_end.lstrip())]
        to_key = f"(?:{end}|{exactly(padding)})" if padding else end
        to_key, to_close = to_key + _markup(body.key_start), end + _markup(closer)
        no_key, no_close = (
            end + exactly(markup[: common_prefix(body.key_start, closer) + 1])
            for markup in (body.key_start, closer)
        )

        def text(ending: str, *banned: str) -> str:
            return rules.terminal(f"{without(to_key, to_close, *banned)} /{ending}/")

        either = f"and({may_end}, {may_go_on})"
        rules.define(
            f"{name}_text::_",
            [
                f"{text(to_key)} {name}_key::_ %if {either}",
                f"{text(to_close)} {rest} %if {either}",
                f"{text(to_key, no_close)} {name}_key::_ %if not({may_end})",
                f"{text(to_close, no_key if rules.strict else to_key)} {rest} %if not({may_go_on})",
            ],
        )
        return f"{name}::0x0"

    def _tag_values(self, body: Tags, schema: Any) -> list[tuple[str, str]]:
        """Each way from a key's end to its value's, and the suffix of the rule that follows."""
        rules, forms = self._rules, self._rules.forms(schema)
        key_end, typed_key_end = (
            f"/{_markup(text.rstrip())}{exactly(text[len(text.rstrip()) :])}/"
            for text in (body.key_end, body.typed_key_end)
        )
        end = exactly(body.value_end.strip())
        texts = [rules.text(form) for form in forms if form["type"] == "string"]
        values = [(key_end, "_text")] if None in texts else []
        for limits in texts:
            if limits:
                text = rules.terminal(f"({limits} & {without(end)}) /{exactly(body.value_end)}/")
                values.append((f"{key_end} {text}", ""))
            if body.verbatim:
                before, after = map(exactly, body.verbatim)
                inside = " & ".join(filter(None, [limits, without(after)]))
                text = rules.terminal(f"/{before}/ ({inside}) /{after}{end}/")
                values.append((f"{key_end} {text}", ""))
        if None not in texts or key_end != typed_key_end:
            closed = _after_gap(body.value_end)
            literals = (rules.literal(form) for form in forms if form["type"] != "string")
            values += [(f"{typed_key_end} {literal} {closed}", "") for literal in literals]
        return values
