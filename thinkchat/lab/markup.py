"""The LaTeX and Markdown round a value."""

import re
import unicodedata

_BOX = re.compile(r"\\(?:boxed|fbox)\s*(?:\{|(?<= )([^\s${]+))")
MATHS = re.compile(
    r"(?s)\\\[(.{1,600}?)\\\]|\\\((.{1,600}?)\\\)|\$\$(.{1,600}?)\$\$"
    r"|(?<![\\\d])\$(?![\s$])([^$\n]{1,300}?)(?<![\s\\(*=])\$(?![\d.]?\d)"
)
_STYLE = re.compile(
    r"\\(?:text(?:bf|rm|it|normal)?|math(?:bf|rm|it)|mbox|operatorname)\s*\{([^{}]*)\}"
)


def boxed(text: str) -> str | None:
    return last_box(text)[0]


def last_box(text: str) -> tuple[str | None, int]:
    """Its content and end. Boxes side by side are one list of values."""
    values: list[str] = []
    end = 0
    for match in _BOX.finditer(text):
        close = match.end() if match[1] else _closing_brace(text, match.end())
        content = match[1] or text[match.end() : close].strip()
        if close < 0 or not content or match.start() < end:
            continue
        if not re.fullmatch(r"(?:[ $,]|\\[()]|\band\b|\bor\b)*", text[end : match.start()]):
            values = []
        values.append(content)
        end = close + 1
    return ", ".join(dict.fromkeys(values)) or None, end


def _closing_brace(text: str, start: int) -> int:
    depth = 1
    for brace in re.finditer(r"\\.|[{}]", text[start : start + 1000]):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return start + brace.start()
    return -1


def narrowed(text: str) -> str:
    """Full-width letters and digits as plain ones, and 2½ as 2 1/2."""

    def plain(match: re.Match[str]) -> str:
        return unicodedata.normalize("NFKC", match[0]).replace("⁄", "/")

    text = re.sub(r"(?<=\d)(?=[¼-¾⅐-⅞])", " ", unicodedata.normalize("NFC", text))
    return re.sub("[０-９Ａ-Ｚａ-ｚ％－．¼-¾⅐-⅞]", plain, text)


def unstyled(value: str) -> str:
    """Without the markup that only styles a value."""
    value = _STYLE.sub(r"\1", _STYLE.sub(r"\1", _unwrapped(value)))
    value = re.sub(r"\^\{?\\circ\}?|\\degree", "°", value)
    value = re.sub(r"\\(?:left|right|displaystyle)\b|\\[,;: ](?!\d{3})|~", " ", value)
    return " ".join(narrowed(value).split()).strip(" \"'“”‘’").rstrip(".")


def as_latex(value: str) -> str:
    """As math-verify reads it: plain-text maths in LaTeX, and no unit at the end."""
    value = re.sub(r"(?:√|(?<!\\)sqrt)(?:(\d+)|\(([^()]*)\))", r"\\sqrt{\1\2}", _unwrapped(value))
    value = re.sub(r"(?<=[^=\s])\s*\\(?:text|mbox|mathrm) ?\{[^{}\d]{2,}\}(?:\^\d)?$", "", value)
    value = re.sub(r"π|(?<![\\a-z])pi\b", r"\\pi ", value)
    return value.replace("−", "-").replace("×", r"\times ").replace("**", "^")


def _unwrapped(value: str) -> str:
    value = value.strip().rstrip(".。").strip("*` ")
    maths = MATHS.fullmatch(value)
    value = maths[maths.lastindex or 0] if maths else value
    return (boxed(value) or value).strip()
