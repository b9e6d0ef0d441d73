"""What kind of answer a message asks for, as far as its English wording shows.

Cued for a short answer, a model gives one to any request, and may be sure of it. So a probe counts
only if its answer is of the kind that was asked for. In doubt, the kind is left unknown.
"""

import re
from string import ascii_uppercase
from typing import Literal

from thinkchat.support.records import Record

AnswerKind = Literal["unknown", "open", "number", "name", "choice"]
_ENDS = 3000  # Characters. What is asked stands at a message's start or at its end.
_LONGEST_NAME = 5  # Words.
# These are compiled at first use, since every command imports this and few need it.
_START = r"(?im)(?:^|(?<=[.?!:;] )|\b(?:please|(?:can|could|would) you|you to|help me) )"
_MAKES = (
    _START + r"(?:(?:re)?write|implement|draft|compose|refactor|debug|fix|translate|summari[sz]e"
    r"|prove|generate|complete(?= (?:the|this)(?: \w+){0,2} (?:function|code|class|program)))"
    r" (?!(?:your|only|just|down|out|it|them|each|the (?:final )?(?:answer|letter|result))\b)"
)
_WANTS_MORE = (
    rf"{_START}(?:describe|discuss)\b|\b(?:(?:and|then|briefly) (?:describe|discuss)|why|explain"
    r"|justify|in detail|step[- ]by[- ]step|your (?:work|steps|reasoning)"
    r"|how (?:do|does|can|to|would)|examples?|if (?:so|not))\b"
)
_ADVICE = (
    r"(?i)\b(?:should|better|best|recommend|suggest|worth|possible|a way|any(?:one|body)|wrong"
    r"|(?:can|could|would|will|do|did) (?:you|i|we)|is there|are there)\b"
)
_FIGURE = r"(?i)\b(?:how (?:many|much|long|far|old|fast)|what|calculate|compute|find)\b"
_LETTERED = r"(?:^|(?<=\s))\(?([A-Za-z])[).:]\s+"
_CHOOSES = r"(?i)\?|\b(?:which|choose|select|pick|options|choices|letter)\b"
_BULLETED = r"(?im)^(?:options|choices|labels|categories):\s*\n((?: *[-*] .+\n?){2,})"
_WORD = r"""["'`*]*\w[\w+#/-]*["'`*]*"""
_ALTERNATIVES = rf"((?:{_WORD}, )*(?:not )?{_WORD},? or (?:an? )?(?:not )?{_WORD})(?=[.?:)\n]|$)"
_LABELS = (
    rf"(?i)\b(?:classify|label|categori[sz]e|sentiment|(?:answer|reply) (?:only )?with|one of)\b"
    rf"[^.?\n]{{0,100}}?(?<![\w-]){_ALTERNATIVES}"
)
_EITHER = rf"(?i)(?<![\w-]){_ALTERNATIVES}"
_TRUTH = r"(?i)\b(?:yes|true)(?: or |/)(?:no|false)\b"
_VERB = r"(?:is|are|was|were|do|does|did|has|have|can|will|would)"
_ASKS_WHETHER = rf"(?i)(?:^|, ){_VERB} "
_WH_WORD = r"(?i)\b(?:how|what|who|whom|whose|which|where)\b"
_ASKS_A_NAME = (
    r"(?:^|, )(?:(?i:who) (?!(?:is|was|are|were) (?!the\b))"
    rf"|(?i:(?:in |on |from )?(?:which|what)) (?!{_VERB}\b|if\b|about\b|\w*[^s]s\b|\w+ed\b"
    r"|percent|fraction|number|amount|score)\w+ "
    r"|(?i:which (?:is|was) |what(?:'s| is| was) the (?:name|capital|author|\w+est)\b))"
)
# It looks ahead, so that no claim is passed over as part of the one before.
_CLAIM = (
    r"(?i)(?:\banswer(?: (?:is|should be|would be|must be)|\**:)|\\boxed\{)(?=\s*([^\n]{0,80}))"
)
_SAME_TRUTH = {"true": "yes", "false": "no", "yes": "true", "no": "false"}


class Question(Record, frozen=True):
    """A `choice` has `options`, each a label and its text. A yes or no is one too.

    `terse`: the value and its reason would be a whole answer.
    """

    kind: AnswerKind = "unknown"
    options: tuple[tuple[str, str], ...] = ()
    terse: bool = False

    def value_of(self, answer: str) -> str | None:
        """A probe's answer in one spelling, or None if it is not of the kind asked for."""
        if self.kind != "choice" and (self.kind != "name" or re.search(r"\d", answer)):
            return answer
        plain = " ".join(re.sub(r"\\[A-Za-z]+|[\\{}$*`\"]", " ", answer).split()).rstrip(".")
        if self.kind == "name":
            return plain if 0 < len(plain.split()) <= _LONGEST_NAME else None
        letter = re.match(r"(?i)\(?(\w)(?:[).:]|$)", plain)
        folded = plain.casefold()
        for spelling in letter and letter[1].casefold(), folded, _SAME_TRUTH.get(folded):
            for label, text in self.options:
                if spelling in (label.casefold(), text.casefold()):
                    return label
        return None

    def is_named(self, value: str, thought: str) -> bool:
        """Whether the thought has called this value the answer, and nothing else since."""
        claims = re.findall(_CLAIM, thought)
        if not claims:
            return False
        said = re.sub(r"\\[A-Za-z]+|(?<=\d)(?:,|\{,\})(?=\d{3})|\.0+\b", "", claims[-1])
        spellings = value, *(text for label, text in self.options if label == value)
        wanted = "|".join(re.escape(re.sub(r"\\[A-Za-z]+|[{}$,]", "", one)) for one in spellings)
        # A lower-case "a" is the article, and no option.
        case = "" if len(value) == 1 else "(?i)"
        return bool(
            re.match(rf"{case}\W*(?:option \W*)?(?:{wanted})(?!\w|[./]\d| ?[-+*/=] ?\d)", said)
        )


def read_question(message: str) -> Question:
    text = message if len(message) <= 2 * _ENDS else f"{message[:_ENDS]}\n{message[-_ENDS:]}"
    has_code = "```" in text
    text = re.sub(r"(?s)```.*?```", "\n", text)
    if re.search(_MAKES, text):
        return Question("open")
    terse = not re.search(_WANTS_MORE, text)
    asked = [said.strip() for said in re.split(r"(?<=[.!?])\s+|\n", text) if said.endswith("?")]
    if options := _listed(text, len(asked)):
        return Question("choice", options, terse)
    if len(asked) == 1 and terse and not (has_code or re.search(_ADVICE, asked[0])):
        question, either = asked[0], re.search(_EITHER, asked[0])
        wants_a_figure = re.search(r"(?i)\bhow\b", question)
        if re.search(_ASKS_A_NAME, question) and not wants_a_figure:
            return Question("name", terse=True)
        if re.search(_ASKS_WHETHER, question) and not re.search(_WH_WORD, question):
            if " or " not in question:
                return Question("choice", _labels("yes or no"), True)
            if either:
                return Question("choice", _labels(either[1]), True)
    return Question(terse=terse and bool(re.search(_FIGURE, text)))


def _listed(text: str, questions: int) -> tuple[tuple[str, str], ...]:
    """The options that the message itself gives."""
    if lettered := _lettered(text):
        return lettered
    if bullets := re.search(_BULLETED, text):
        labels = (line.strip()[2:].strip() for line in bullets[1].splitlines())
        return tuple((label, label) for label in labels)
    if truth := re.search(_TRUTH, text):
        return _labels(truth[0].replace("/", " or ")) if questions <= 1 else ()
    named = re.search(_LABELS, text)
    several = re.search(r"(?i)\b(?:each|every|these|all)\b", named[0]) if named else None
    return _labels(named[1]) if named and not several else ()


def _labels(listed: str) -> tuple[tuple[str, str], ...]:
    labels = (label.strip("\"'`*") for label in re.split(r",? or (?:an? )?|, ", listed))
    return tuple((label, label) for label in labels)


def _lettered(text: str) -> tuple[tuple[str, str], ...]:
    """One run of A, B and so on. Parts that ask something themselves are no options."""
    marks: list[re.Match[str]] = []
    runs = 0
    for mark in re.finditer(_LETTERED, text):
        if mark[1].upper() == "A":
            marks = [mark]
        elif marks and len(marks) < 26 and mark[1].upper() == ascii_uppercase[len(marks)]:
            marks.append(mark)
            runs += len(marks) == 2
    if runs != 1 or len(marks) < 2 or not re.search(_CHOOSES, text):
        return ()
    ends = [*(mark.start() for mark in marks[1:]), len(text)]
    bodies = [text[mark.end() : end] for mark, end in zip(marks, ends, strict=True)]
    texts = [re.split(r"\n|[.?]\s", body)[0].strip(" ,;.?").removesuffix(" or") for body in bodies]
    asks = any("?" in body for body in bodies[:-1]) or all(
        re.match(_FIGURE, each) for each in texts
    )
    return () if asks else tuple(zip(ascii_uppercase, texts, strict=False))
