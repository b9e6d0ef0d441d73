"""What a text concludes, and whether two values are the same."""

import re
import unicodedata
from dataclasses import dataclass

from thinkchat.lab.judge_sandbox import equivalent
from thinkchat.lab.numerals import (
    NUMBER,
    WORD,
    as_number,
    numbers,
    spelled,
    without_labels,
)

_TAIL = 6000  # A conclusion is at the end, or at the very start.
_BOX = re.compile(r"\\(?:boxed|fbox)\s*(?:\{|(?<= )([^\s${]+))")
_MATHS = re.compile(
    r"(?s)\\\[(.{1,600}?)\\\]|\\\((.{1,600}?)\\\)|\$\$(.{1,600}?)\$\$"
    r"|(?<![\\\d])\$(?![\s$])([^$\n]{1,300}?)(?<![\s\\(*=])\$(?![\d.]?\d)"
)
_STYLE = re.compile(
    r"\\(?:text(?:bf|rm|it|normal)?|math(?:bf|rm|it)|mbox|operatorname)\s*\{([^{}]*)\}"
)
_BOLD = re.compile(r"(?<![\d)])\*\*(?=\S)(.{1,200}?)(?<=\S)\*\*")
_LABEL = re.compile(
    r"(?im)(?:^|(?<=[.!] ))[ \t>#*_✅-]*(?:(?:final|correct) )?answer[*_ ]*(?:[:：=]|$)"
    r"|\bfinal answer[*_ ]*[:：]|^[ #*]*(?:conclusion|final result)[* ]*(?::|$)"
    r"|^(?-i:A):|^####(?= *-?\$?[\d,.]+ *$)|<answer>|答案?[* ]*[:：]"
    r"|\banswer (?:is|(?:should|would|must|will) be)\b(?! not\b)|答案[是为為]"
)
_RETRACTION = re.compile(
    r"(?i)\b(?:wait,? no|no,? wait|actually,|correction\b|I made an? (?:mistake|error)"
    r"|(?:that|this)(?: is|'s|’s) (?:wrong|incorrect|not right))"
)
_SENTENCE_END = re.compile(r"\n+|(?<=[.!?])(?<!\.\.)(?<!\b[ap]\.m\.)\s+(?![a-z])|(?<=[。！？])")
_CHECK_OPENS = re.compile(
    r"(?i)\W*(?:(?:to|let(?:'s|’s| me| us)|we can|as a|quick|sanity|double)[ -])*"
    r"(?:(?:check|verif|confirm)(?:ing|y|ying|ication)?\b|note\b|验[证算]|检验)"
)
_REMARK = re.compile(
    r"(?i)\b(?:match(?:es|ing)|checks out|consistent with|confirming|as (?:required|expected)"
    r"|let me know|feel free|hope th|if you (?:have|need|want|meant?)|would have been)|符合"
)
_THEREFORE = re.compile(
    r"(?i)\W*(?:(?:so|thus|therefore|hence|in (?:conclusion|summary|total))\b|所以|因此)"
)
_DENIED = re.compile(r"(?i)(?:\bnot|n[’']t|rather than|instead of|不是|而非)(?: be)?[ *$\\(]*$")
_STATED = re.compile(
    r"(?i)(?:\b(?:is|are|was|were|be|equals?|to|costs?|gives?|gets?|returns?"
    r"|(?:total|average) of)|[:：是为])"
    r"(?: (?:about|approximately|exactly|only|just|indeed|now|still))?[ *`]*$"
)
_SETTING = re.compile(
    r"(?i)\b(?:in|over|after|for|per|at|on|by|with|from|than|all|the|next|first|last|every|each"
    r"|of|those|these|his|her|their) $"
)
_REASON = re.compile(r"(?i)\b(?:because|since|if|when|while|whereas|given|assuming)\b")
_RESULT = re.compile(r"(?:=|≈|\\approx)[ *]*$")
_OPERATOR_BEFORE = re.compile(r"[\d)] ?(?:[-+*/×÷x]|\\times|\\cdot|\\div) ?\(?$|\^[{(]?$")
_OPERATOR_AFTER = re.compile(r"\)? ?(?:(?:[-+*/×÷x]|\\times|\\cdot|\\div) ?[($\\]*\.?\d|=)")
_IRRATIONAL = r"(?:π|\\pi\b|(?:√|\\?sqrt)(?:\d+|\([^()]*\)|\{[^{}]*\}))"
_VALUE = re.compile(
    rf"(?P<formula>-?(?:\d+(?:\.\d+)?\*?)?{_IRRATIONAL}(?:/\d+)?"
    r"|(?<![\w.])(?:[\d.]+ ?(?:×|x|\*|\\times) ?)?\d+\^(?:-?\d+|\{-?\d+\})|\b\d\d?:\d\d\b)"
    r"|⟦(?P<maths>[^⟧]*)⟧"
)
_COMMON_WORDS = frozenset({"many", "much", "what", "does", "will", "have", "that", "there", "with"})


@dataclass(frozen=True)
class _Candidate:
    text: str
    start: int
    end: int


@dataclass(frozen=True)
class _Statement:
    """A sentence's value. It is firm when the sentence sets it in bold or opens with "so"."""

    value: str
    sentence: str
    bold: bool
    given: bool
    weight: int

    @property
    def firm(self) -> bool:
        return self.bold or bool(_THEREFORE.match(self.sentence))


def conclusion(text: str, question: str = "", like: str | None = None) -> str | None:
    """The boxed or stated final value.

    `question` tells the numbers that were given from the one that was asked for. `like` is a value
    of the kind to look for, words or maths; which value it is makes no difference.
    """
    if len(text) > 2 * _TAIL:
        text = f"{text[:_TAIL]}\n{text[-_TAIL:]}"
    box, box_end = _last_box(text)
    if box:
        text = text[box_end:]
        if not _RETRACTION.search(text):
            return box
    if like is not None and _is_words(_plain(like)):
        return _phrase(text) or box
    text = without_labels(_MATHS.sub(_inline, unicodedata.normalize("NFC", text)))
    found = _labelled(text, question) or _in_prose(text, question)
    return found or box or (None if like else _phrase(text, labelled_only=True))


def concludes(text: str, value: str, question: str = "") -> bool:
    found = conclusion(text, question, like=value)
    return found is not None and same_value(found, value)


def same_value(first: str, second: str) -> bool:
    """Numbers and words are compared here, and all other maths by math-verify."""
    plain = _plain(first), _plain(second)
    one, other = (as_number(re.sub(r"^[^\W\d][\w ]*= ?", "", each)) for each in plain)
    if one and other:
        return one.agrees(other)
    if _spelling(plain[0]) == _spelling(plain[1]):
        return bool(plain[0])
    if not all(plain) or any(_is_words(each) or " or " in each for each in plain):
        return False
    return bool(equivalent(_latex(first), _latex(second)))


def _unwrapped(value: str) -> str:
    value = value.strip().rstrip(".。").strip("*` ")
    maths = _MATHS.fullmatch(value)
    value = maths[maths.lastindex or 0] if maths else value
    return (boxed(value) or value).strip()


def _plain(value: str) -> str:
    """Without the markup that only styles a value."""
    value = _STYLE.sub(r"\1", _STYLE.sub(r"\1", _unwrapped(value)))
    value = re.sub(r"\^\{?\\circ\}?|\\degree", "°", value)
    value = re.sub(r"\\(?:left|right|displaystyle)\b|\\[,;: ](?!\d{3})|~", " ", value)
    value = re.sub("[\uff01-\uff5e]", lambda wide: unicodedata.normalize("NFKC", wide[0]), value)
    return " ".join(value.split()).strip(" \"'“”‘’").rstrip(".")


def _latex(value: str) -> str:
    value = re.sub(r"(?:√|(?<!\\)sqrt)(?:(\d+)|\(([^()]*)\))", r"\\sqrt{\1\2}", _unwrapped(value))
    value = re.sub(r"π|(?<![\\a-z])pi\b", r"\\pi ", value)
    return value.replace("−", "-").replace("×", r"\times ").replace("**", "^")


def _is_words(plain: str) -> bool:
    """A name, a phrase or the letter of a choice, as against maths."""
    letters = re.fullmatch(r"\(?[A-Z]\)?|[^\W\dπ]{2}(?:[^\W\d]|[ '’.-])*", plain)
    return bool(letters) and not as_number(plain) and plain != "pi"


def _spelling(plain: str) -> str:
    if not _is_words(plain):
        return plain.replace(" ", "")
    return re.sub(r"^(?:the|an?) |\W", "", unicodedata.normalize("NFC", plain).casefold())


def boxed(text: str) -> str | None:
    return _last_box(text)[0]


def _last_box(text: str) -> tuple[str | None, int]:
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


def _inline(maths: re.Match[str]) -> str:
    """Maths as part of its sentence. A result that is no plain number stays whole, in ⟦ ⟧."""
    source = " ".join(maths[maths.lastindex or 0].replace("&", "").split())
    *working, result = re.split(r"=|≈|\\approx", source)
    plain = _plain(result)
    result = plain if as_number(plain) or not plain else f"⟦{result.strip().rstrip('.')}⟧"
    return f"⟦⟧ = {result}" if working else result


def _sentences(text: str) -> list[str]:
    return [each.strip() for each in _SENTENCE_END.split(text) if re.search(r"[^\W_]", each)]


def _labelled(text: str, question: str) -> str | None:
    """The value after the last "Answer:" or "the answer is", unless it is then taken back."""
    for label in reversed(list(_LABEL.finditer(text))):
        after = text[label.end() :]
        stated = _sentences(after)[:2]
        if stated and not stated[0].rstrip("* ").endswith(":"):
            del stated[1:]
        sentence = ": " + " ".join(stated)
        if not _REMARK.match(sentence, 2) and (found := _statement(sentence, question, True)):
            retraction = _RETRACTION.search(after)
            return (retraction and _in_prose(after[retraction.end() :], question)) or found.value
    return None


def _in_prose(text: str, question: str) -> str | None:
    statements = _statements(text, question)
    # A sentence that only repeats a number from the question is no new result.
    statements = [each for each in statements if each.firm or each.weight > -2] or statements
    if not statements:
        return None
    first, last = statements[0], statements[-1]
    opens = first.bold or first.sentence.rstrip(".") == first.value
    if opens and first.sentence in text[:300] and not any(each.firm for each in statements[1:]):
        return first.value  # The answer came first, and the rest explains it.
    firm = next((each for each in reversed(statements[-3:]) if each.firm), last)
    if firm.bold and "=" not in last.sentence:
        return firm.value
    asked = _terms(_sentences(question)[-1]) if _sentences(question) else set()
    closer = len(asked & _terms(firm.sentence)) > len(asked & _terms(last.sentence))
    return (firm if closer and "=" not in last.sentence else last).value


def _terms(sentence: str) -> set[str]:
    words = set(re.findall(r"[^\W\d]{3,}", sentence.lower())) - _COMMON_WORDS - {"the", "how"}
    return {word.removesuffix("s")[:5] for word in words}


def _statements(text: str, question: str) -> list[_Statement]:
    """The sentences that state a value, less questions, checks and closing remarks."""
    found: list[_Statement] = []
    checking = False
    for sentence in _sentences(text):
        if found and _CHECK_OPENS.match(sentence):
            checking = True
        elif _RETRACTION.search(sentence):
            checking = False
        if sentence.endswith(("?", "？")) or (len(sentence) > 20 and sentence in question):
            continue
        statement = _statement(sentence, question)
        if not statement or (found and _REMARK.search(sentence) and not statement.bold):
            continue
        if not checking or (statement.firm and not statement.given and "=" not in sentence):
            found.append(statement)
    return found


def _candidates(sentence: str) -> list[_Candidate]:
    found = [_Candidate(m["formula"] or m["maths"], *m.span()) for m in _VALUE.finditer(sentence)]
    rest = _VALUE.sub(lambda match: "_" * len(match[0]), sentence)
    found += [_Candidate(match[0], *match.span()) for match in NUMBER.finditer(rest)]
    # A lone letter names the unknown.
    kept = (each for each in found if not re.fullmatch(r"[A-Za-z]?(?:_\w)?", each.text))
    return sorted(kept, key=lambda each: each.start)


def _statement(sentence: str, question: str, labelled: bool = False) -> _Statement | None:
    candidates = _candidates(sentence) or [
        _Candidate(str(spelled(word[0])), *word.span())
        for word in WORD.finditer(sentence)
        if labelled or word[0].lower() != "one"
        if labelled or _STATED.search(sentence[: word.start()]) or _THEREFORE.match(sentence)
    ]
    givens = {number.face for _, number in numbers(question)}
    bold = [match.span(1) for match in _BOLD.finditer(sentence) if not _is_heading(match)]
    ranked = []
    for each in candidates:
        before, after = sentence[max(0, each.start - 40) : each.start], sentence[each.end :]
        operand = _OPERATOR_BEFORE.search(before) or _OPERATOR_AFTER.match(after)
        if _DENIED.search(before) or operand or re.match(r"-[a-z]{2}| is (?:wrong|not)\b", after):
            continue
        number, earlier = as_number(each.text), sentence[: each.start]
        is_bold = any(start <= each.start < end for start, end in bold)
        is_result, given = bool(_RESULT.search(before)), bool(number and number.face in givens)
        clause = re.split(r"[,;]|\b(?:so|then)\b", earlier)[-1]
        weight = (
            8 * is_bold
            + 6 * (labelled and not re.search(r"\w", earlier) and "=" not in after)
            + 2 * (is_result or bool(_STATED.search(before)))
            - 3 * (given and not is_result)
            - 2 * bool(_SETTING.search(before) and not _STATED.search(before))
            - 3 * bool(_REASON.search(clause))
            - 4 * (sum(map(earlier.count, "([{")) > sum(map(earlier.count, ")]}")))
            - 3 * (":" in each.text)  # A time of day mostly sets the scene.
            - 4 * ("=" in after.partition("(")[0])
        )
        ranked.append((weight, each.start, each, is_bold, given))
    if not ranked:
        return None
    weight, _, best, is_bold, given = max(ranked)
    value = _with_alternative(best, candidates, sentence)
    return _Statement(value, sentence, is_bold, given, weight)


def _is_heading(bold: re.Match[str]) -> bool:
    return bold[1].endswith(":") or bold.string.startswith(":", bold.end())


def _with_alternative(best: _Candidate, candidates: list[_Candidate], sentence: str) -> str:
    """ "28 or 33" concludes neither."""
    for other in candidates:
        first, second = sorted((best, other), key=lambda each: each.start)
        hedged = sentence[first.end : second.start].strip("* ") == "or"
        if hedged and not same_value(first.text, second.text):
            return f"{first.text} or {second.text}"
    return best.text


def _phrase(text: str, labelled_only: bool = False) -> str | None:
    """A conclusion in words: after a label, in bold, or what the last plain statement ends on."""
    label = next(reversed(list(_LABEL.finditer(text))), None)
    if labelled_only and not label:
        return None
    sentences = _sentences(text[label.end() :])[:1] if label else _sentences(text)
    sentences = [each for each in sentences if not (each.endswith("?") or _REMARK.search(each))]
    firm = [each for each in sentences if _THEREFORE.match(each)]
    for sentence in [*firm[-1:], *sentences[:1], *sentences[-1:]]:
        bold = [
            match[1]
            for match in _BOLD.finditer(sentence)
            if not (_is_heading(match) or _DENIED.search(sentence[: match.start()]))
        ]
        clause = re.split(r"[,;，]| because | since ", _THEREFORE.sub("", sentence).strip(" ,"))[0]
        *subject, stated = re.split(r"\b(?:is|are|was|were)\b|是", clause)
        phrase = (bold[0] if bold else stated).strip(" *_:.!。")
        if choice := re.match(r"(?:[Oo]ption )?\(?([A-Z])(?:[).:]|$)", phrase):
            return choice[1]
        if phrase and (bold or subject or label or len(phrase.split()) <= 3):
            return _plain(phrase.removesuffix("</answer>"))
    return None
