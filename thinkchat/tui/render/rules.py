"""Markdown's rules, made stricter where the standard ones would drop or misread a model's text."""

import re

from markdown_it import MarkdownIt, rules_block
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline, emphasis, strikethrough

from thinkchat.tui.render.maths.finder import CODE_SPAN, formula_at, formulas, reach

# markdown-it drops whatever is nested deeper than its limit, so nesting stops short of it.
_DEEPEST, _PARSER_LIMIT = 60, 100
_INTERRUPTS = ["paragraph", "blockquote"]
_DISPLAY = re.compile(r"\$\$|\\\[|\\begin\{")
_QUOTE = re.compile(r">(?: ?>)?(?: (?! *[-$]?\.?\d)|$)|>[A-Za-z*]{2}")
_NOT_HEADING = re.compile(r"#+\s*$|# of |.*\s#+\s*$")
_DELIMITER_ROW = re.compile(r"[-:| \t]*-[-:| \t]*")
_PIPE = re.compile(r"(?<!\\)\|")
_BREAK = re.compile(rf"{CODE_SPAN.pattern}|<br ?/?>", re.IGNORECASE)
# Stand-ins that keep a row's length. The text that is parsed has no control characters.
_KEPT_PIPE, _NEW_LINE, _FILLER = "\x01", "\x02", "\x03"
_RESTORED = str.maketrans({_KEPT_PIPE: "|", _NEW_LINE: "\n", _FILLER: None})
_RUN = re.compile(r"\*+|_+|~+")
_DUNDER = re.compile(r"__\w+__")
# These scripts put no spaces round a word.
_UNSPACED = "\u0e00-\u0e7f\u2e80-\ud7af\uff00-\uffef"
_BEFORE_OPENING = re.compile(
    rf"""[\s(\["'“‘«¿¡—–*_~{_UNSPACED}]|(?<=[A-Za-z]{{2}}|\w\*|\*\*)[-/:]"""
)
_NOT_AFTER_OPENING = re.compile(r"[\s.,;:!?/)\]}=*^|]|$")
_AFTER_CLOSING = re.compile(
    rf"""[\s)\]"'”’»—–…*_~,;:!?{_UNSPACED}]|\.(?!\w)|[-/](?=[*_]|[A-Za-z]{{2}})|$"""
)
_NOT_BEFORE_CLOSING = re.compile(r"[\s/(\[{^]")
_NUMBER_BEFORE = re.compile(r"[\d)%] *$")
_NUMBER_AFTER = re.compile(r" *[-$(]*\.?\d")
_STARRED_SUM = re.compile(r"\*[^*]*[=+;][^*]*\*")
# Between two single markers, these tell of two names, such as *tmp and log*, or of pointers.
_NO_PHRASE = re.compile(r"^\S+,? (?:and|or) \S+$|[;\n]|\s(?:char|int|void|float|double|[A-Z])$")
_ESCAPED_AMOUNT = re.compile(r"\\\$(?= ?\d)|(?<=\d)\\%")
_LINK = re.compile(
    r"(?<![\w\])!])\[[^\[\]\n]+\]"
    r"\((?:https?://|mailto:|\.{0,2}/|#|[\w/-]+\.[A-Za-z]{2})(?:[^\s()\\]|\([^\s()\\]*\))*\)"
)


def _span(state: StateBlock, line: int) -> tuple[int, int]:
    return state.bMarks[line] + state.tShift[line], state.eMarks[line]


def _line(state: StateBlock, line: int) -> str:
    return state.src[slice(*_span(state, line))]


def _too_deep(state: StateBlock, first: int, end: int, silent: bool) -> bool:
    return state.level >= _DEEPEST and rules_block.paragraph(state, first, end, silent)


def _quote(state: StateBlock, first: int, end: int, silent: bool) -> bool:
    """Not `> 5`, `>= x` or Python's prompt."""
    if not _QUOTE.match(state.src, *_span(state, first)):
        return False
    return rules_block.blockquote(state, first, end, silent)


def _heading(state: StateBlock, first: int, end: int, silent: bool) -> bool:
    line = _line(state, first)
    if not line.startswith("#") or _NOT_HEADING.match(line):
        return False
    return rules_block.heading(state, first, end, silent)


def _display(state: StateBlock, first: int, end: int, silent: bool) -> bool:
    """The lines of a formula make one paragraph, even if they are blank or start with a sign."""
    if not _DISPLAY.search(state.src, *_span(state, first)):
        return False
    last, held = first, reach(state.src, *_span(state, first))
    while held > state.eMarks[last] and last + 1 < end:
        last += 1
        held = max(held, reach(state.src, held, state.eMarks[last]))
    if last == first and not (held and _DISPLAY.match(state.src, *_span(state, first))):
        return False
    if not silent:
        state.line = last + 1
        state.push("paragraph_open", "p", 1).map = [first, state.line]
        token = state.push("inline", "", 0)
        token.content = state.getLines(first, state.line, state.sCount[first], False).strip()
        token.map, token.children = [first, state.line], []
        state.push("paragraph_close", "p", -1)
    return True


def _code(state: StateBlock, first: int, end: int, silent: bool) -> bool:
    """An indented formula is still a formula."""
    if _DISPLAY.match(state.src, *_span(state, first)) and _display(state, first, end, silent):
        return True
    return rules_block.code(state, first, end, silent)


def _separators(row: str) -> list[int]:
    """The offsets of the pipes between cells."""
    last = len(row.rstrip()) - 1
    return [pipe.start() for pipe in _PIPE.finditer(row) if 0 < pipe.start() < last]


def _keep_pipes(row: str, start: int, end: int) -> str:
    return row[:start] + _PIPE.sub(_KEPT_PIPE, row[start:end]) + row[end:]


def _guarded(row: str, columns: int) -> str:
    """A row in which only the pipes that separate its cells can be seen."""
    for code in CODE_SPAN.finditer(row):
        row = _keep_pipes(row, *code.span())
    if len(_separators(row)) >= columns:
        for formula in formulas(row, 0, len(row)):
            if formula.latex:
                row = _keep_pipes(row, formula.start, formula.end)
    for surplus in _separators(row)[columns - 1 :]:
        row = _keep_pipes(row, surplus, surplus + 1)
    return _BREAK.sub(
        lambda found: found[0] if found[1] else _NEW_LINE.ljust(len(found[0]), _FILLER), row
    )


def _table(state: StateBlock, first: int, end: int, silent: bool) -> bool:
    """The standard rule ends a cell at any pipe, and drops the cells that it has no column for."""
    if first + 1 >= end or not _DELIMITER_ROW.fullmatch(delimiters := _line(state, first + 1)):
        return False
    source, known, columns = state.src, len(state.tokens), len(_separators(delimiters)) + 1
    parts: list[str] = []
    position = 0
    for line in range(first, end):
        if state.isEmpty(line):
            break
        start, stop = _span(state, line)
        parts += source[position:start], _guarded(source[start:stop], columns)
        position = stop
    state.src = "".join(parts) + source[position:]
    found = rules_block.table(state, first, end, silent)
    state.src = source
    for token in state.tokens[known:]:
        token.content = token.content.translate(_RESTORED)
    return found


def block_rules(parser: MarkdownIt) -> None:
    """A plugin for markdown-it."""
    parser.options["maxNesting"] = _PARSER_LIMIT
    ruler = parser.block.ruler
    ruler.before("table", "too_deep", _too_deep)
    ruler.at("table", _table, {"alt": ["paragraph"]})
    ruler.at("code", _code)
    ruler.at("blockquote", _quote, {"alt": [*_INTERRUPTS, "list"]})
    ruler.at("heading", _heading, {"alt": _INTERRUPTS})
    ruler.before("paragraph", "display", _display, {"alt": ["paragraph"]})


def _literal(state: StateInline, silent: bool, end: int) -> bool:
    if not silent:
        state.pending += state.src[state.pos : end]
    state.pos = end
    return True


def _maths(state: StateInline, silent: bool) -> bool:
    if state.src[state.pos] not in "$\\":
        return False
    formula = formula_at(state.src, state.pos)
    if not formula or formula.end > state.posMax:
        # The second dollar of a pair opens nothing.
        return state.src.startswith("$$", state.pos) and _literal(state, silent, state.pos + 2)
    if not silent:
        state.push("maths", "", 0).meta = {"formula": formula, "within": state.src}
    state.pos = formula.end
    return True


def _backslash(state: StateInline, silent: bool) -> bool:
    """It is more often part of a path, a pattern or LaTeX than an escape, so it stays."""
    if state.src[state.pos] != "\\":
        return False
    if _ESCAPED_AMOUNT.match(state.src, state.pos):
        if not silent:
            state.push("text_special", "", 0).content = state.src[state.pos + 1]
        state.pos += 2
        return True
    paired = state.src[state.pos + 1 : state.pos + 2] not in ("", "\n")
    return _literal(state, silent, min(state.pos + 1 + paired, state.posMax))


def _line_break(state: StateInline, silent: bool) -> bool:
    """Lines stay lines and keep their indent, which is the structure of unfenced code."""
    if state.src[state.pos] != "\n":
        return False
    if not silent:
        state.push("hardbreak", "br", 0)
    state.pos += 1
    return True


def _bracket(state: StateInline, silent: bool) -> bool:
    """Only an address makes a link: handlers[0](event) is a call."""
    if state.src[state.pos] != "[" or _LINK.match(state.src, state.pos):
        return False
    return _literal(state, silent, state.pos + 1)


def _may_open(source: str, start: int, end: int) -> bool:
    if start and not _BEFORE_OPENING.match(source, start - 1):
        return False
    run = source[start:end]
    if _NOT_AFTER_OPENING.match(source, end) or run[:2] not in source[end:]:
        return False
    if start and source[start - 1] == source[end] and source[end] in "\"'":
        return False
    if run == "_" and source[start - 1 : start] == "*":
        return source[max(0, start - 2) : start] == "**"
    return run != "*" or not (source[end] == "_" or (start and _STARRED_SUM.match(source, start)))


def _may_close(source: str, start: int, end: int) -> bool:
    if not start or _NOT_BEFORE_CLOSING.match(source, start - 1):
        return False
    if source[start:end] == "*" and _NUMBER_AFTER.match(source, end):
        return False
    return bool(_AFTER_CLOSING.match(source, end)) and source[start:end][:2] in source[:start]


def _ends_a_phrase(state: StateInline, marker: str) -> bool:
    """Whether a single marker pairs with a single one, round something that reads as words."""
    source, start = state.src, state.pos
    openers = (run.length for run in state.delimiters if run.open and run.marker == ord(marker))
    if all(length == 2 for length in openers):
        return False
    return not _NO_PHRASE.search(source[source.rfind(marker, 0, start) + 1 : start])


def _emphasis(state: StateInline, silent: bool) -> bool:
    """Stricter than CommonMark: markers stand at the edges of words, and never between numbers."""
    source, start = state.src, state.pos
    run = _RUN.match(source, start, state.posMax)
    if silent or not run:
        return False
    if name := _DUNDER.match(source, start, state.posMax):
        return _literal(state, silent, name.end())
    end, struck = run.end(), run[0][0] == "~"
    between_numbers = _NUMBER_BEFORE.search(source[max(0, start - 3) : start])
    opens = _may_open(source, start, end) and not (
        between_numbers and _NUMBER_AFTER.match(source, end)
    )
    closes = _may_close(source, start, end) and (end - start > 1 or _ends_a_phrase(state, run[0]))
    if not (opens or closes) or len(run[0]) not in ((2,) if struck else (1, 2, 3)):
        return _literal(state, silent, end)
    known = len(state.delimiters)
    (strikethrough if struck else emphasis).tokenize(state, silent)
    for delimiter in state.delimiters[known:]:
        delimiter.open, delimiter.close = opens, closes
    return True


def inline_rules(parser: MarkdownIt) -> None:
    """A plugin for markdown-it."""
    ruler = parser.inline.ruler
    ruler.at("newline", _line_break)
    ruler.at("escape", _backslash)
    ruler.before("escape", "maths", _maths)
    ruler.before("strikethrough", "strict_emphasis", _emphasis)
    ruler.before("link", "bracket", _bracket)
