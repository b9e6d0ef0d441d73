"""Whether a model means a marker, or only talks about it."""

import re

_QUOTES = ("`", '"', "'")
_SENTENCE_ENDS = (".", "!", "?")
_QUOTE_MARKS = {'"': '"', "'": "'", "“": "”"}
_PIECE = re.compile(r"`+|\n|[^`\n]+")
_FENCE = re.compile(r"((?:[ \t>]|(?:[-*+]|\d+[.)])[ \t])*)(`{3,}(?=[^`]*$)|~{3,})(.*)")
_NEW_BLOCK = re.compile(r"\s*(?:[-*+]|\d+[.)]|#+)\s[^`]*$")
_LONGEST_FENCE = 200  # Only so much of a line is kept.


def _in_code(before: str) -> bool:
    return before.count("`") % 2 == 1


def _in_sentence(before: str) -> bool:
    line = before.rpartition("\n")[2]
    return line.endswith(" ") and bool(line.strip()) and not line.rstrip().endswith(_SENTENCE_ENDS)


def followers(before: str, in_prose: bool) -> str:
    """The characters that, coming next, would show a marker that is due to be quoted after all.

    A miss here lets a reply run on, so only inline code counts, unless `in_prose` is given.
    """
    if not in_prose:
        opened = before.endswith("`") and not before.endswith("```") and _in_code(before)
        return "`" if opened else ""
    characters = before[-1] if before.endswith(_QUOTES) else ""
    characters += "` \n" if _in_code(before) else ""
    return characters + " .,;:)" if _in_sentence(before) else characters


def is_subject(following: str) -> bool:
    """Whether what follows a marker goes on as a sentence, as in "<think> is the tag"."""
    return following.startswith((",", ".", ")")) or (
        following[:1] == " " and following[1:2].islower()
    )


def introduces(before: str, opening: str) -> bool:
    """Whether the text leads up to a mention of a closing marker, where none is due."""
    announced = before.rstrip().endswith(":") or bool(opening and opening in before)
    return announced or before.endswith((*_QUOTES, "(")) or _in_code(before) or _in_sentence(before)


class Code:
    """Follows Markdown as it is written, to tell whether what comes next stands in code.

    A code span is known only once it closes. After `watch`, `closed` says how that turned out.
    """

    def __init__(self, start: str = "") -> None:
        self.closed: bool | None = None
        self._fence: re.Match[str] | None = None
        self._spans: list[int] = []  # The lengths of the paragraph's unmatched backtick runs.
        self._watched: set[int] = set()
        self._run = self._last_run = self._quoting_span = 0
        self._line = self._tail = self._quote_mark = ""
        self._in_paragraph = self._in_quote = self._has_text = False
        self.add(start)

    @property
    def in_span(self) -> bool:
        """Whether a backtick of this paragraph is still unmatched."""
        return bool(self._spans)

    def add(self, text: str) -> None:
        if self._quote_mark and text:
            self.closed, self._quote_mark = text.startswith(self._quote_mark) or None, ""
        for piece in _PIECE.findall(text):
            if piece[0] != "`":
                self._end_run()
                self._last_run = 0
            else:
                if _NEW_BLOCK.match(self._line):
                    self._spans = []
                escaped = self._tail.endswith("\\") and not (self._spans or self._watched)
                self._run += len(piece) - escaped
            if piece == "\n":
                self._end_line()
            else:
                self._line = (self._line + piece)[:_LONGEST_FENCE]
                self._tail = (self._tail + piece)[-2:]

    def skip(self) -> None:
        """Pass something that is not Markdown."""
        if self._fence and not self._next_fence():
            self._end_line()
        quote_mark, self._quote_mark = self._quote_mark, ""
        self.add(".")
        self._quote_mark = quote_mark

    def after_thought(self) -> "Code":
        """For the answer. If a fence is open, the thought may only have quoted its own end."""
        code = Code()
        code._spans = [len(fence[2])] if (fence := self._next_fence()) else []
        return code

    def quotes(self) -> bool:
        """Whether markup that starts here is surely quoted. So is then the rest of that markup.

        It is in a code block or a block quote, or directly after an opening backtick.
        """
        self._end_run()
        if self._fence or self._next_fence():
            return bool(self._next_fence())
        indented = self._line.expandtabs(4).startswith("    ") and not self._line.strip()
        starts_code = indented and self._has_text and not self._in_paragraph
        if starts_code or self._line.lstrip().startswith("> "):
            self._in_quote = True
        elif self._last_run and self._spans[-1:] == [self._last_run]:
            self._quoting_span = self._quoting_span or self._last_run
        return self._in_quote or bool(self._quoting_span)

    def mentions(self) -> bool:
        """Whether a sentence or a span is under way, which may only be talking about markup."""
        in_sentence = _in_sentence(self._tail) and not self._tail.startswith(":")
        return in_sentence or self._tail.endswith(tuple("\"'(*")) or self.in_span

    def watch(self) -> bool:
        """Whether a span or a quotation may be open.

        A stray backtick can make the start of a span look like an end.
        """
        self._watched = set() if self._fence else {*self._spans, self._last_run} - {0}
        self.closed, self._quote_mark = None, _QUOTE_MARKS.get(self._tail[-1:], "")
        return bool(self._watched or self._quote_mark)

    def _end_run(self) -> None:
        run, self._run = self._run, 0
        if not run or self._fence:
            return
        self._last_run = run
        if run == self._quoting_span:
            self._quoting_span = 0
        if run in self._watched:
            self._watched, self.closed = set(), True
        if run in self._spans:
            del self._spans[self._spans.index(run) :]
        else:
            self._spans.append(run)

    def _next_fence(self) -> re.Match[str] | None:
        """The fence that is open if the line ends here."""
        fence, line = self._fence, _FENCE.match(self._line)
        if not fence or (">" in fence[1] and ">" not in self._line):
            return line
        if not (line and line[2].startswith(fence[2])) or line[3].strip():
            return fence
        nested = len(line[1]) > len(fence[1]) + 3 or line[1].count(">") > fence[1].count(">")
        return fence if nested or line[1].strip("> \t") else None

    def _end_line(self) -> None:
        was_fenced, self._fence = self._fence, self._next_fence()
        has_text = bool(self._line.strip())
        if was_fenced or self._fence or not has_text:
            if self._watched:
                self._watched, self.closed = set(), False
            self._spans, self._quoting_span = [], 0
            self._in_paragraph = self._in_quote = False
        elif not self._line.expandtabs(4).startswith("    "):
            self._in_paragraph = True
        self._line, self._tail, self._has_text = "", "", self._has_text or has_text
