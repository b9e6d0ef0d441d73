"""A tokenizer.json, restated as one of the tokenizers that llama.cpp has built in."""

import re
from typing import Any

import gguf
from gguf import TokenType

from thinkchat.models.convert.architecture import UnsupportedError

_SPACE = "▁"
_BYTE = re.compile("<0x[0-9A-F]{2}>")
_BAR_MARKER = re.compile(r"<[|｜].+[|｜]>")
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# llama.cpp knows ways to cut text into words by name only. Keys: the cuts made, and whether a
# word that is in the vocabulary skips the merges.
_PRE_TOKENIZERS = {
    (("gpt-2",), False): "gpt-2",
    (("digits", "gpt-2"), False): "smollm",
    ((_WORDS.replace("DIGITS", r"\p{N}{1,3}"),), True): "llama-bpe",
    ((_WORDS.replace("DIGITS", r"\p{N}{1,3}"),), False): "smaug-bpe",
    ((_WORDS.replace("DIGITS", r"\p{N}"),), False): "qwen2",
}


class Vocabulary:
    """A model's tokens, given tokenizer_config.json as `settings` and its `*_token_id` keys."""

    def __init__(
        self, tokenizer: dict[str, Any], settings: dict[str, Any], ids: dict[str, Any], size: int
    ) -> None:
        self.tokenizer, self.settings, self.ids = tokenizer, settings, ids
        self.model: dict[str, Any] = tokenizer["model"]
        if self.model.get("type", "BPE") != "BPE":
            raise UnsupportedError(f"its tokenizer is {self.model['type']}, not BPE")
        self.steps = _steps(tokenizer.get("normalizer")) + _steps(tokenizer.get("pre_tokenizer"))
        self.byte_level = any(step["type"] == "ByteLevel" for step in self.steps)
        self.merges: list[list[str]] = [
            merge.split(" ") if isinstance(merge, str) else merge for merge in self.model["merges"]
        ]
        self.tokens = [f"[PAD{index}]" for index in range(size)]
        self.types = [TokenType.UNUSED] * size
        for text, index in self.model["vocab"].items():
            is_byte = not self.byte_level and _BYTE.fullmatch(text)
            self._place(index, text, TokenType.BYTE if is_byte else TokenType.NORMAL)
        for added in tokenizer.get("added_tokens") or []:
            control = added.get("special") or _BAR_MARKER.fullmatch(added["content"])
            kind = TokenType.CONTROL if control else TokenType.USER_DEFINED
            self._place(added["id"], added["content"], kind)
        self.index = {text: index for index, text in enumerate(self.tokens)}
        if len(self.index) < size:
            raise UnsupportedError("its tokenizer has the same token twice")

    def _place(self, index: int, text: str, kind: TokenType) -> None:
        if 0 <= index < len(self.tokens):
            self.tokens[index], self.types[index] = text, kind
        elif kind is TokenType.NORMAL:  # Markers beyond the embeddings are common, and unused.
            raise UnsupportedError("its tokenizer has more tokens than the model")

    def describe(self, writer: gguf.GGUFWriter) -> None:
        if self.byte_level:
            self._describe_byte_level(writer)
        else:
            self._describe_sentencepiece(writer)
        writer.add_token_list(self.tokens)
        writer.add_token_types([int(kind) for kind in self.types])
        self._describe_special_tokens(writer)

    def _describe_byte_level(self, writer: gguf.GGUFWriter) -> None:
        cuts = tuple(cut for step in self.steps if (cut := _cut(step)))
        name = _PRE_TOKENIZERS.get((cuts, bool(self.model.get("ignore_merges"))))
        if name is None:
            raise UnsupportedError("its tokenizer cuts text into words in an unknown way")
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(name)
        writer.add_token_merges([" ".join(merge) for merge in self.merges])

    def _describe_sentencepiece(self, writer: gguf.GGUFWriter) -> None:
        known = all(
            step.get("prepend", step.get("content", step.get("replacement"))) == _SPACE
            for step in self.steps
        )
        if not (self.steps and known and self.types.count(TokenType.BYTE) == 256):
            raise UnsupportedError("its tokenizer is neither byte-level nor SentencePiece BPE")
        # llama.cpp joins the pair with the best score first; here that is the earliest merge.
        ranks: dict[str, int] = {}
        for rank, merge in enumerate(self.merges):
            ranks.setdefault("".join(merge), rank)
        writer.add_tokenizer_model("llama")
        writer.add_tokenizer_pre("default")
        writer.add_token_scores([-float(ranks.get(text, 1e9)) for text in self.tokens])
        writer.add_add_space_prefix(any(_adds_space(step) for step in self.steps))

    def _describe_special_tokens(self, writer: gguf.GGUFWriter) -> None:
        starts, ends = self._ids_of("bos"), self._ids_of("eos")
        if not ends:
            raise UnsupportedError("its tokenizer names no end-of-text token")
        # llama.cpp stops at any of these three.
        adders = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
        for add, index in zip(adders, ends, strict=False):
            add(index)
        # Left unstated, the start token would be whichever one llama.cpp assumes.
        writer.add_bos_token_id((starts or ends)[0])
        if unknown := self._ids_of("unk"):
            writer.add_unk_token_id(unknown[0])
        writer.add_add_bos_token(bool(starts) and self._adds_start_token())
        writer.add_add_eos_token(False)

    def _ids_of(self, role: str) -> list[int]:
        named = self.settings.get(f"{role}_token")
        text = named.get("content") if isinstance(named, dict) else named
        stated = self.ids.get(f"{role}_token_id")
        ids = [self.index.get(text or ""), *(stated if isinstance(stated, list) else [stated])]
        return [i for i in dict.fromkeys(ids) if type(i) is int and 0 <= i < len(self.tokens)]

    def _adds_start_token(self) -> bool:
        return bool(self.settings.get("add_bos_token")) or any(
            step["type"] == "TemplateProcessing" and "SpecialToken" in step["single"][0]
            for step in _steps(self.tokenizer.get("post_processor"))
        )


def _steps(stage: dict[str, Any] | None) -> list[dict[str, Any]]:
    if not stage:
        return []
    if stage["type"] != "Sequence":
        return [stage]
    inner = stage.get("normalizers") or stage.get("pretokenizers") or stage.get("processors") or []
    return [step for nested in inner for step in _steps(nested)]


def _cut(step: dict[str, Any]) -> str | None:
    """What a step does to text, as `_PRE_TOKENIZERS` spells it; None if it makes no cut."""
    match step:
        case {"type": "NFC"}:  # Typed text is in this form already.
            return None
        case {"type": "ByteLevel"} if not step.get("add_prefix_space"):
            return "gpt-2" if step.get("use_regex", True) else None
        case {"type": "Digits", "individual_digits": True}:
            return "digits"
        case {"type": "Split", "behavior": "Isolated", "pattern": {"Regex": str(pattern)}}:
            return pattern
    return "unknown"


def _adds_space(step: dict[str, Any]) -> bool:
    if step["type"] == "Metaspace":
        return step.get("prepend_scheme") != "never" and step.get("add_prefix_space") is not False
    return bool(step["type"] == "Prepend")
