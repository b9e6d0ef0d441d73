r"""Where the formulas in a text are. A dollar is also a price or a shell's variable.

A pair of dollars is no formula if it holds prose, ends on an operator, or runs into a digit or a
name.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

# An opener that is not closed within this many characters was not one.
_LONGEST = 3000
CODE_SPAN = re.compile(r"(?<!`)(`+)(?!`).*?(?<!`)\1(?!`)")
_OPENER = re.compile(r"\$+|\\[(\[]|\\boxed *\{|\\begin\{([A-Za-z]+\*?)\}")
_LANDMARK = re.compile(rf"{CODE_SPAN.pattern}|\$+|\\.")
_BRACE = re.compile(r"\\.|[{}]")
_DOLLAR = re.compile(r"(?<!\\)\$")
_FENCE = re.compile(r"\n *(?:```|~~~)")
_COMMAND = re.compile(r"\\[A-Za-z]+")
_SENTENCE = re.compile(r"[A-Za-z]{2,} +[A-Za-z]{2,} +[A-Za-z]{2}")
_WORDS = re.compile(r"[A-Za-z]{2}[,.:;]? +\w|\w[,.:;]? +[A-Za-z]{2}")
_PRICE_AND_WORD = re.compile(r" ?\d[\d.,]*[:;]? +[A-Za-z]{2}")
_BEFORE_MONEY = re.compile(r"[A-Za-z0-9\\]")
_AFTER_MONEY = re.compile(r"(?!(?:th|st|nd|rd|s)\b)[A-Za-z0-9{$]")
_NOT_MATHS = re.compile(r'["`]|^(?:<<|[,;:)/?*])|(?<![\\^_])[-+*/=<>,;:(\[&]$')
_MATHS_SIGN = re.compile(r"[-\\=^_+*/(<>]|^\s")
_SHELL_WORDS = re.compile(r"[;,&|)].*| +[A-Za-z]{3}[^\\=^_{+*/\n]*|\s*")  # Between two $$.
_CHARACTER_CLASS = re.compile(r"\^?(?:[01]-9|a-[fz]|A-[FZ])+_?")


class Formula(NamedTuple):
    """A formula in a text. Its `latex` is None if the characters are to be shown as they are."""

    start: int
    end: int
    latex: str | None = None
    latex_start: int = 0
    display: bool = False


def formulas(text: str, start: int, end: int) -> Iterator[Formula]:
    """Those that begin in a range, outside code spans. A display may end beyond it."""
    while mark := _LANDMARK.search(text, start, end):
        formula = formula_at(text, mark.start())
        if formula:
            yield formula
        start = formula.end if formula else mark.end()


def reach(text: str, start: int, end: int) -> int:
    """Where the last formula that begins in a range ends, or 0 if none does."""
    return max((formula.end for formula in formulas(text, start, end)), default=0)


def formula_at(text: str, start: int) -> Formula | None:
    """The formula that starts here. An open one stays source, so that it changes only once."""
    opener = _OPENER.match(text, start)
    if not opener:
        return None
    if opener[0] == "$":
        return _between_dollars(text, start)
    if opener[0] == "$$":
        return _display(text, opener, "$$")
    if opener[0] == r"\[":
        return _display(text, opener, r"\]")
    if opener[0] == r"\(":
        return _between_parentheses(text, start)
    if opener[1]:
        return _display(text, opener, rf"\end{{{opener[1]}}}")
    return _box(text, start) if opener[0].endswith("{") else None


def _line_end(text: str, start: int) -> int:
    end = text.find("\n", start, start + _LONGEST)
    return min(len(text), start + _LONGEST) if end < 0 else end


def _outside_braces(latex: str) -> str:
    """Words are to be expected in a command's arguments, but not between commands."""
    parts, depth, position = [], 0, 0
    for brace in _BRACE.finditer(latex):
        if brace[0] == "{":
            parts.append("" if depth else latex[position : brace.end()])
            depth += 1
        elif brace[0] == "}" and depth:
            depth, position = depth - 1, brace.start()
    parts.append("" if depth else latex[position:])
    return _COMMAND.sub(r"\\", "".join(parts))


def _between_dollars(text: str, start: int) -> Formula | None:
    if start and _BEFORE_MONEY.match(text, start - 1):
        return None
    end = _line_end(text, start)
    closer = _DOLLAR.search(text, start + 1, end)
    latex = text[start + 1 : closer.start() if closer else end]
    if not closer:
        arriving = end == len(text) and "\\" in latex and "**" not in latex and "`" not in latex
        return Formula(start, end) if arriving and not _is_prose(latex) else None
    if _AFTER_MONEY.match(text, closer.end()) or _is_prose(latex):
        return None
    if not latex.strip() or _NOT_MATHS.search(latex.strip()):
        return None
    if "\\" not in latex and _only_looks_paired(text, start, closer.end()):
        return None
    return Formula(start, closer.end(), latex, start + 1)


def _is_prose(latex: str) -> bool:
    """A command or a power makes it likely that a short word is a product, as in x^2 dx."""
    if _PRICE_AND_WORD.match(latex):
        return True
    words = _SENTENCE if "^" in latex or _COMMAND.search(latex) else _WORDS
    return bool(words.search(_outside_braces(latex)))


def _only_looks_paired(text: str, start: int, end: int) -> bool:
    """As in `$5 + x $`, `5 $ + 6 $` and `$(a)$(b)`."""
    first, last = text[start + 1], text[end - 2]
    if first.isspace() and last.isspace():
        return text[max(0, start - 2) : start].strip().isdigit()
    return first.isspace() or last.isspace() or first == text[end : end + 1] == "("


def _between_parentheses(text: str, start: int) -> Formula | None:
    end = _line_end(text, start)
    closer = text.find(r"\)", start + 2, end)
    if closer < 0:
        return Formula(start, end)
    latex = text[start + 2 : closer]
    # Groups in the patterns of sed and grep are written the same way.
    pattern = text[start - 1 : start] in ("/", "^", "'") and text[start - 2 : start - 1] != ")"
    pattern |= text.startswith((r"\{", r"\+", r"\?", r"\1"), closer + 2)
    if pattern or re.search(r"[.\]][*+]|\w\\\|\w+$", latex) or not latex.strip():
        return Formula(start, closer + 2)
    return Formula(start, closer + 2, latex, start + 2)


def _box(text: str, start: int) -> Formula:
    end, depth = _line_end(text, start), 0
    for brace in _BRACE.finditer(text, start, end):
        depth += (brace[0] == "{") - (brace[0] == "}")
        if brace[0] == "}" and not depth:
            return Formula(start, brace.end(), text[start : brace.end()], start)
    return Formula(start, end)


def _display(text: str, opener: re.Match[str], closer: str) -> Formula | None:
    """What is refused stays refused however the text goes on: blocks are settled on that."""
    start, inside = opener.span()
    if start and _BEFORE_MONEY.match(text, start - 1):
        return None
    found = text.find(closer, inside, start + _LONGEST)
    if found < 0 and len(text) > start + _LONGEST:
        return None
    latex = text[inside : found if found >= 0 else len(text)]
    if _FENCE.search(latex) or _SENTENCE.search(_outside_braces(latex)):
        return None
    if found < 0:
        return Formula(start, len(text))
    end = found + len(closer)
    if opener[1]:
        return Formula(start, end, text[start:end], start, display=True)
    if closer == "$$":
        literal = bool(_SHELL_WORDS.fullmatch(latex))
    else:  # Brackets are also escaped for Markdown's sake, as in \[1\], and in patterns.
        literal = not _MATHS_SIGN.search(latex) or bool(_CHARACTER_CLASS.fullmatch(latex))
    if literal or not latex.strip():
        return Formula(start, end)
    return Formula(start, end, latex, inside, display=True)
