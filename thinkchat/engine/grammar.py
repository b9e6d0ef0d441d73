"""Holding an answer to a JSON schema, and a tool call to its format, token by token."""

import re
from functools import cache, lru_cache
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from llguidance.llamacpp import lltokenizer_from_vocab
from numpy.typing import NDArray

from thinkchat.core.prefill import Prefill
from thinkchat.engine.tokenizer import Tokenizer
from thinkchat.prompt.builder import Prompt
from thinkchat.prompt.calls.grammar import CallGrammar, ToolRules, answer_matcher, refusal
from thinkchat.prompt.parser import Parser
from thinkchat.prompt.quoting import Code, is_subject
from thinkchat.support.errors import Unsupported
from thinkchat.support.text import one_line

_LONGEST_OPENER = 512  # Bytes, with the name. A header is no longer.
_LIMITS = LLParserLimits(max_items_in_row=20_000, step_max_items=500_000, verbose_errors=False)
_NOTHING_YET = re.compile(r"\s*(<\|\w+\|>)?\s*")  # Some put a control token before a bare call.
_IN_GRAMMAR = re.compile(r"\Aat \d+\(\d+\): |\n +\d+ \| .*", re.DOTALL)
_BYTES = 256


@cache
def _vocabulary(tokenizer: Tokenizer) -> LLTokenizer:
    return lltokenizer_from_vocab(tokenizer.vocab, eos_token=tokenizer.turn_ends or None)


class Grammar:
    """Holds an answer to a schema. `start` is the part of it that the prompt already has."""

    def __init__(self, tokenizer: Tokenizer, schema: dict[str, Any], start: str) -> None:
        vocabulary = _vocabulary(tokenizer)
        self._matcher = answer_matcher(schema, vocabulary)
        # A prefill that ends in mid-token must not depend on how the tokenizer would cut it.
        self._matcher.consume_tokens(vocabulary.greedy_tokenize(start))
        if self._matcher.is_error():
            raise Unsupported("The prefilled start of the answer does not match the JSON schema.")

    def allowed(self) -> NDArray[np.bool_]:
        mask = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8) > 0
        if self._matcher.is_error():
            reason = one_line(self._matcher.get_error(), 300)
            raise Unsupported(f"The JSON schema could not be enforced to the end: {reason}")
        return mask

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)


class _Vocabulary:
    """Every byte, and then the model's tokens. Markers are text, whichever tokens spell them."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer) -> None:
        ends = set(tokenizer.turn_ends)
        pieces = (
            b"" if token in ends else tokenizer.piece(token) for token in range(tokenizer.size)
        )
        spelled = [*(bytes([byte]) for byte in range(_BYTES)), *pieces]
        # To llguidance, a token that starts with this byte is special.
        self.tokens = [b"" if b"\xff" in piece else piece for piece in spelled] + [b"\xff<end>"]
        self.eos_token_id = len(spelled)

    def __call__(self, text: bytes) -> list[int]:
        return list(text)


@cache
def _call_vocabulary(tokenizer: Tokenizer) -> LLTokenizer:
    return LLTokenizer(TokenizerWrapper(_Vocabulary(tokenizer)))


def _reason(error: str) -> str:
    """Without the place in the grammar and its lines, which the user has never seen."""
    return one_line(_IN_GRAMMAR.sub("", error), 200)


@lru_cache(maxsize=16)
def _compiled(tokenizer: Tokenizer, calls: str, tools: tuple[ToolRules, ...]) -> LLMatcher:
    """The matcher for these tools. It is never advanced: each call gets a copy."""

    def matcher(rules: dict[str, str]) -> LLMatcher:
        lines = ['%llguidance {"no_forcing": true}', calls, f"call: {' | '.join(rules)}"]
        lark = "\n".join([*lines, *rules.values()])
        return LLMatcher(_call_vocabulary(tokenizer), lark, log_level=0, limits=_LIMITS)

    rules = {tool.rule: tool.with_schema for tool in tools}
    if (whole := matcher(rules)).is_error():
        for tool in tools:
            if error := matcher({tool.rule: tool.with_schema}).get_error():
                if not tool.format_alone:
                    raise refusal(tool.name, _reason(error))
                rules[tool.rule] = tool.format_alone
        whole = matcher(rules)
    if whole.is_error():  # Together they are too large.
        whole = matcher({tool.rule: tool.format_alone or tool.with_schema for tool in tools})
    if whole.is_error():
        raise Unsupported(f"These tools cannot be enforced: {_reason(whole.get_error())}")
    return whole


class CallBinding:
    """Holds one reply's calls to their grammar.

    A token is drawn freely and offered to `takes`, so a model that keeps to the format writes what
    it would have. If it is refused, another is drawn from `allowed`.
    """

    def __init__(self, tokenizer: Tokenizer, grammar: CallGrammar, prompt: Prompt) -> None:
        self._grammar, self._start = grammar, prompt.start
        self._blank = _compiled(tokenizer, grammar.calls, grammar.tools)
        patterns = grammar.opener, grammar.named, grammar.bare, grammar.quoted, grammar.unescaped
        compiled = (re.compile(pattern.encode() or b"(?!)") for pattern in patterns)
        self._opener, self._named, self._bare, self._quoted, self._unescaped = compiled
        self._is_strict = not all(tool.format_alone for tool in grammar.tools)
        self._turn = prompt.text[prompt.turn_start :]
        self._text = bytearray()  # Since the prefill, or since a call began or ended.
        self._matcher: LLMatcher | None = None
        self._refusing: LLMatcher | None = None  # At the start of the last token that was refused.
        self._gave_up = False  # A value quotes markup, and only the reader can tell its end.
        if forced := grammar.forced.encode():
            # Calls that are whole may come first, and bind only if more markup is due.
            starts = [0, *(opener.start() for opener in self._opener.finditer(forced))]
            self._release(b"")
            self._matcher = next(filter(None, (self._after(forced[at:]) for at in starts)), None)

    def takes(self, piece: bytes, ends_turn: bool) -> bool:
        """Whether a token that adds this text may come next. If so, it has."""
        if not (matcher := self._matcher):
            return ends_turn or self._gave_up or self._takes_free(piece)
        taken = 0 if ends_turn else matcher.validate_tokens(list(piece))
        if taken == len(piece) and not ends_turn:
            matcher.consume_tokens(list(piece))
            self._text += piece
            quoted = self._quoted.search(self._text, max(1, len(self._text) - _LONGEST_OPENER))
            if quoted and not (self._is_strict or matcher.is_accepting()):
                self._matcher, self._gave_up = None, True
            return True
        ahead = matcher.deep_copy()
        ahead.consume_tokens(list(piece[:taken]))
        if ahead.is_accepting():
            self._release(b"")
            return ends_turn or self._takes_free(piece[taken:])
        opener = self._opener.match(text := self._text + piece)
        if opener and is_subject(text[opener.end() :].decode(errors="replace")):
            self._release(bytes(text))  # A sentence about the marker.
            return True
        passed = self._text[-_LONGEST_OPENER:] + piece[: taken + 1]
        if not self._is_strict and (
            matcher.is_error() or (taken < len(piece) and self._unescaped.search(passed))
        ):
            self._matcher, self._gave_up = None, True
            return True
        self._refusing = matcher
        return False

    def allowed(self) -> NDArray[np.bool_]:
        """The tokens that may stand in for the one that was refused."""
        assert self._refusing
        mask = np.frombuffer(self._refusing.compute_logit_bias(), np.uint8)[_BYTES:-1] > 0
        if error := self._refusing.get_error():
            raise Unsupported(f"A tool's schema could not be enforced: {_reason(error)}")
        return mask

    def _release(self, text: bytes) -> None:
        self._matcher, self._text, self._turn = None, bytearray(text), ""
        self._start = Prefill(closed=True)

    def _after(self, text: bytes | bytearray) -> LLMatcher | None:
        """A matcher that has passed the text. None if the calls cannot start so."""
        matcher = self._blank.deep_copy()
        return matcher if matcher.consume_tokens(list(text)) else None

    def _takes_free(self, piece: bytes) -> bool:
        before, start = len(self._text), self._call_start(piece)
        known = None if start is None else self._after(self._text[start:])
        if start is None or not known:
            self._text += piece
            return True
        free = self._text, self._start, self._turn
        self._matcher, self._text = known, self._text[start:]
        if self.takes(piece[max(0, start - before) :], False):
            return True
        self._matcher, (self._text, self._start, self._turn) = None, free
        return False

    def _call_start(self, piece: bytes) -> int | None:
        """Where a call begins, if this piece is what shows it."""
        offset = max(0, len(self._text) - _LONGEST_OPENER)
        recent = self._text[offset:] + piece
        for pattern in (self._opener, self._named, self._bare):
            for match in pattern.finditer(recent):
                if match.end() > len(recent) - len(piece):
                    before = self._text[:offset] + recent[: match.start()]
                    if self._is_meant(before.decode(errors="replace"), pattern):
                        return len(before)
        return None

    def _is_meant(self, before: str, pattern: re.Pattern[bytes]) -> bool:
        """Whether markup after this text is a call, and neither a musing nor a quotation."""
        dialect, header_end = self._grammar.dialect, self._grammar.header_end
        if header_end:
            _, closed, header = (self._turn + before).rpartition(dialect.close or header_end)
            starts = header.lstrip().startswith(dialect.restart) or not closed
            return starts and header_end not in header and "\n" not in header.strip()
        parser, code, answer = Parser(dialect, self._start), Code(self._start.open_text), ""
        pieces = parser.feed(before) + parser.feed("\0")  # This makes it give up what it holds.
        if parser.thinking:
            return False
        for kind, text in pieces:
            if kind in ("closed", "rethought"):
                code, answer = code.after_thought(), ""
            else:
                code.add(text := text.removesuffix("\0"))
                answer += text
        if code.quotes():
            return False
        if pattern is self._bare:
            return bool(_NOTHING_YET.fullmatch(self._start.answer + answer))
        # In mid-sentence it is a call only if it turns out whole, which strict cannot wait for.
        return not code.mentions() or (self._is_strict and pattern is self._named)
