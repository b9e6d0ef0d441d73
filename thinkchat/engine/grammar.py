"""Holding an answer to a JSON schema, token by token."""

import json
from functools import cache
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from llguidance.llamacpp import lltokenizer_from_vocab
from numpy.typing import NDArray

from thinkchat.engine.tokenizer import Tokenizer
from thinkchat.errors import Unsupported
from thinkchat.prompt.calls.rules import Unenforceable, compilable
from thinkchat.text import one_line

# Unbounded whitespace would let a small model fill its token limit with it.
_WHITESPACE = r"[ \n\t]{1,32}"


@cache
def _vocabulary(tokenizer: Tokenizer) -> LLTokenizer:
    return lltokenizer_from_vocab(tokenizer.vocab, eos_token=tokenizer.turn_ends or None)


class Grammar:
    """`start` is the part of the answer that the prompt already holds."""

    def __init__(self, tokenizer: Tokenizer, schema: dict[str, Any], start: str) -> None:
        try:
            schema = compilable(schema)
        except Unenforceable as reason:
            raise Unsupported(f"This JSON schema cannot be enforced: it {reason}.") from None
        vocabulary = _vocabulary(tokenizer)
        grammar = LLMatcher.grammar_from_json_schema(
            json.dumps(schema),
            overrides={"whitespace_pattern": _WHITESPACE, "lenient": False},
        )
        self._matcher = LLMatcher(vocabulary, grammar, log_level=0)
        self._check("This JSON schema cannot be enforced")
        # A prefill that ends in mid-token must not depend on how the tokenizer would cut it.
        self._matcher.consume_tokens(vocabulary.greedy_tokenize(start))
        if self._matcher.is_error():
            raise Unsupported("The prefilled start of the answer does not match the JSON schema.")

    def allowed(self) -> NDArray[np.bool_]:
        mask = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8) > 0
        self._check("The JSON schema could not be enforced to the end")
        return mask

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)

    def _check(self, problem: str) -> None:
        if self._matcher.is_error():
            raise Unsupported(f"{problem}: {one_line(self._matcher.get_error(), 300)}")
