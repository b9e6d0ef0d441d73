"""Finding where a preset's rules, form and avoided words apply in a thought that is still growing.

The result does not depend on how the text was cut into chunks: a match counts only once no further
text could change it, and all that might still become one is reported as unsettled.
"""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

from thinkchat.core.messages import Reasoning
from thinkchat.core.prefill import Preset, Rule
from thinkchat.core.reply import Firing
from thinkchat.support.records import Record, RecordError
from thinkchat.support.text import estimate_tokens, one_line

LONGEST_MATCH = 1000  # Characters, and so the most that is ever held back.
MOST_FIRINGS = 100  # Of a rule with a pattern and no `times`.
_MOST_STALLS = 3  # Its firings in a row, with no word of the model's between them.
_SEARCH_SECONDS = 0.05
_MOST_REPEATS = 1_000_000  # Counted repeats are unrolled, so nested ones would fill the memory.
# Each needs one more character, so an engine that waits has evaluated nothing beyond it.
# In a lookbehind, no repeat may backtrack towards a word: `regex` takes that for a partial match.
_SENTENCE_END = (
    r"^(?=[^\n])|(?<=[。！？])(?=[^\n”」])"
    r"""|(?= )(?<=[.!?]["')*”]*)(?<!^[ \t]*\d+\.|\b(?:e\.g|i\.e|vs|Mrs|Mr|Ms|Dr)\.)"""
)
_LETTER = r"[^\W\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]"  # Of a script that spaces its words.


class Matcher:
    """A regular expression that can say where its outcome depends on text that is yet to come."""

    def __init__(self, pattern: str) -> None:
        import regex

        self._whole = regex.compile(pattern, regex.MULTILINE)
        # This never matches, so it finds the first attempt that ran into the end of the text.
        gap = "\n" if self._whole.flags & regex.VERBOSE else ""
        self._open = regex.compile(rf"(?>{pattern}{gap})[^\s\S]", regex.MULTILINE)

    def find(self, text: str, start: int, final: bool) -> tuple[int, int | None]:
        """The first match from `start` on. With no end, it is only where one may yet begin.

        `final`: no more text will come. Raises TimeoutError.
        """
        found = self._whole.search(text, start, None, False, not final, _SEARCH_SECONDS)
        if not found:
            return len(text), None
        if not (final or found.partial):
            unsettled = self._open.search(text, start, None, False, True, _SEARCH_SECONDS)
            if unsettled and unsettled.start() <= found.start():
                return unsettled.start(), None
        return found.start(), None if found.partial else found.end()


matcher = lru_cache(maxsize=256)(Matcher)


def avoiding(words: Iterable[str]) -> Matcher:
    """Finds any of these, in any case, but not inside a longer word."""
    import regex

    def pattern(word: str) -> str:
        before = f"(?<!{_LETTER})" if regex.match(_LETTER, word[0]) else ""
        after = f"(?!{_LETTER})" if regex.match(_LETTER, word[-1]) else ""
        return before + r"\s+".join(map(re.escape, word.split())).replace("'", "['’]") + after

    return matcher("(?i)" + "|".join(pattern(word.strip()) for word in words))


def check_rules(preset: Preset) -> None:
    """Raises a RecordError, whose keys lead to the value, unless every rule can work."""
    for key, texts in ("form", preset.form), ("avoid", preset.avoid):
        if not all(text.strip() for text in texts):
            raise RecordError("must not hold an empty text", key)
    for number, rule in enumerate(preset.rules):
        if rule.when and (problem := _fault(rule.when)):
            raise RecordError(problem, "rules", str(number), "when")
        if not (rule.when or rule.write or rule.close):
            raise RecordError("needs `when`, `write` or `close`", "rules", str(number))


def _fault(pattern: str) -> str | None:
    import regex

    if "\b" in pattern:
        return "holds a backspace, which is what \\b means in double quotes: use single quotes"
    counts = re.findall(r"[^\\]\{\s*(\d{1,12})", pattern)
    if math.prod(max(1, int(count)) for count in counts) > _MOST_REPEATS:
        return "has counted repeats that are too large"
    try:
        if matcher(pattern).find("\0\0", 1, final=True) == (1, 1):
            return "matches everywhere, even where nothing is written"
    except (regex.error, ValueError, KeyError, RecursionError, OverflowError) as error:
        return f"is not a regular expression ({one_line(str(error), 100)})"
    except (TimeoutError, MemoryError):
        return "takes too long to match"
    return None


HitKind = Literal["user", "rule", "form", "avoid"]


class Hit(Record, frozen=True):
    """A place in the thought. `number` is that of the rule, or of the form's next label."""

    kind: HitKind
    number: int
    start: int
    end: int


@dataclass(eq=False)
class _Search:
    kind: HitKind
    number: int
    matcher: Matcher
    position: int  # Nothing before it can match any more.
    due: int = 0  # The reasoning tokens that it waits for.


class Scanner:
    """Watches what the model adds to a thought. `problems` says which rules were given up."""

    def __init__(self, preset: Preset) -> None:
        self.text = ""
        self.settled = 0  # No hit will start before this.
        self.problems: list[str] = []
        self.too_slow: set[Matcher] = set()
        self._preset = preset
        self._fired: Sequence[Firing] = ()
        self._searches: list[_Search] = []
        self._own_from = 0  # Where the model last took over.

    def restart(self, thought: Reasoning, fired: Sequence[Firing]) -> None:
        """The model goes on from this thought, none of which can be part of a match."""
        self.text, self.settled, self._fired = thought.text, len(thought.text), fired
        others = (end for _, end, author in thought.ranges() if author != "model")
        self._own_from = max(others, default=0)
        self._searches = [one for one in self._wanted() if one.matcher not in self.too_slow]

    def _wanted(self) -> Iterator[_Search]:
        preset, start = self._preset, self.settled
        for number, rule in enumerate(preset.rules):
            own = [one for one in self._fired if (one.kind, one.number) == ("rule", number)]
            if len(own) < (rule.times or (MOST_FIRINGS if rule.when else math.inf)):
                due = rule.after + (own[-1].at if own and not rule.when else 0)
                yield _Search("rule", number, matcher(rule.when or _SENTENCE_END), start, due)
            elif not rule.times:
                self.problems.append(f"Rule {number + 1} stopped after {MOST_FIRINGS} firings.")
        if 0 < (labels := self.labels_written) <= len(preset.form):
            label = re.escape(preset.form[labels - 1].strip())
            yield _Search("form", labels, matcher(rf"\n(?<!{label}\s++)"), start)
        if preset.avoid:
            yield _Search("avoid", 0, avoiding(preset.avoid), start)

    @property
    def labels_written(self) -> int:
        """Of the form. Its end counts as one more."""
        return sum(firing.kind == "form" for firing in self._fired)

    def await_sentence_end(self) -> None:
        self._searches.insert(0, _Search("user", 0, matcher(_SENTENCE_END), self.settled))

    def add(self, text: str, tokens: int) -> None:
        """`tokens` is the length of the reasoning before this text."""
        self.text += text
        for search in self._searches:
            if tokens < search.due:
                search.position = len(self.text)

    def next_hit(self, final: bool = False) -> Hit | None:
        """The first hit that nothing can come before. `final`: the thought ends here."""
        first, start, end = None, len(self.text) + 1, None
        for search in self._searches:
            ends = self._advance(search, final)
            if search.position < start:
                first, start, end = search, search.position, ends
        self.settled = min(start, len(self.text))
        return Hit(first.kind, first.number, start, end) if first and end is not None else None

    def pass_over(self, hit: Hit) -> None:
        for search in self._searches:
            if (search.kind, search.number) == (hit.kind, hit.number):
                search.position = max(hit.end, hit.start + 1)

    def stalls(self, offset: int) -> int:
        """How many firings in a row lead up to there, with no word of the model's between."""
        for count, firing in enumerate(reversed(self._fired)):
            if _has_words(self.text[firing.offset + firing.length : offset]):
                return count
            offset = firing.offset
        return len(self._fired)

    def _advance(self, search: _Search, final: bool) -> int | None:
        """Move on to where it matches or still may, and return the end of a match."""
        text = self.text
        while search.position <= len(text):
            try:
                start, end = search.matcher.find(text, search.position, final)
                overlong = end is None and len(text) - start > LONGEST_MATCH
                if overlong:
                    start, end = self._within_reach(search.matcher, start)
            except (TimeoutError, MemoryError):
                self.too_slow.add(search.matcher)
                name = f"Rule {search.number + 1}" if search.kind == "rule" else search.kind
                self.problems.append(f"{name} took too long to match, and was left out.")
                search.position, search.due = 2**62, 0
                break
            search.position = start
            if end is None and not overlong:
                break
            if end is not None and self._may_fire(search, start, end):
                return end
            search.position = start if end is None else max(end, start + 1)
        return None

    def _within_reach(self, matcher: Matcher, start: int) -> tuple[int, int | None]:
        """A match that is still open after so long ends here, if it can, or is given up."""
        found, end = matcher.find(self.text, start, final=True)
        oldest = len(self.text) - LONGEST_MATCH // 2
        return (found, end) if found < oldest else (oldest, None)

    def _may_fire(self, search: _Search, start: int, end: int) -> bool:
        if search.kind != "rule":
            return True
        if start == end:  # Or it would answer to the text before it, which is not the model's.
            return _has_words(self.text[self._own_from : start])
        return bool(self._preset.rules[search.number].times) or self.stalls(start) < _MOST_STALLS


def _has_words(text: str) -> bool:
    return any(map(str.isalnum, text))


def spaced(before: str, line: str) -> str:
    """The line, with a space if it would run on from the text before it."""
    runs_on = before[-1:].strip() and line[:1].strip() and before[-1] not in "。！？"
    return f" {line}" if runs_on else line


def on_a_new_line(before: str, line: str) -> str:
    return f"\n{line}" if before and not before.endswith("\n") else line


def sentence_ends(text: str) -> list[int]:
    """The offsets within a text at which a user's line would join it."""
    import regex

    return [end.start() for end in regex.finditer(f"(?m){_SENTENCE_END}", text) if end.start()]


def written_by(rule: Rule, before: str) -> str:
    return rule.write if rule.when else spaced(before, rule.write)


def preview(preset: Preset, thought: Reasoning) -> list[Firing]:
    """Where the rules and the avoided words would fire in a stored thought.

    Each firing's `offset` and `length` cover the match in that thought. The model would have gone
    on differently after the first, and tokens are estimated. Raises as `check_rules` does, and
    for a pattern that is too slow.
    """
    check_rules(preset)
    scanner, fired = Scanner(preset.replace(form=())), list[Firing]()
    for start, end, author in thought.ranges():
        while author == "model" and start < end:
            scanner.restart(thought.between(0, start), fired)
            if not (hit := _first_hit(scanner, thought.text[start:end])):
                break
            matched, at = thought.text[hit.start : hit.end], estimate_tokens(scanner.text)
            kind: Literal["rule", "avoid"] = "rule" if hit.kind == "rule" else "avoid"
            fired.append(Firing(kind, hit.number, matched, hit.start, len(matched), at))
            if kind == "rule" and preset.rules[hit.number].close:
                return fired
            thought = thought.between(0, hit.start) + _marked(thought, hit)
            start = max(hit.end, hit.start + 1)
    if scanner.too_slow:
        raise RecordError("hold a pattern that takes too long to match", "rules")
    return fired


def _marked(thought: Reasoning, hit: Hit) -> Reasoning:
    """The thought from the hit on, with the hit as thinkchat's text, as a real firing leaves it."""
    end = max(hit.end, hit.start + 1)
    rest = thought.between(end, len(thought.text))
    return Reasoning.by("thinkchat", thought.text[hit.start : end]) + rest


def _first_hit(scanner: Scanner, text: str) -> Hit | None:
    for word in re.finditer(r"\s*\S+|\s+", text):
        scanner.add(word[0], estimate_tokens(scanner.text))
        if hit := scanner.next_hit():
            return hit
    return scanner.next_hit(final=True)
