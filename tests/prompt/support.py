"""What the tests of the prompt layer share."""

from tests.support.templates import EXPECTED, FURTHER, OWN, corpus_template
from thinkchat.core.messages import Message
from thinkchat.core.prefill import Prefill
from thinkchat.core.request import Request
from thinkchat.core.settings import Settings
from thinkchat.prompt.parser import Parser
from thinkchat.prompt.template import Template

# Our own templates, described as expected.json describes the publishers'.
_THINK = {
    "reasoning": True,
    "open_marker": "<think>",
    "close_marker": "</think>",
    "prompt_to_reasoning": "",
    "reasoning_to_answer": "\n</think>\n\n",
    "answer_to_stop": "",
}
FACTS = {
    "thinking.jinja": _THINK | {"reasoning_field": "reasoning_content"},
    "inline.jinja": _THINK | {"reasoning_field": "inline"},
    "channels.jinja": {
        "reasoning": True,
        "open_marker": "<|muse|>",
        "close_marker": "<|mused|>",
        "prompt_to_reasoning": "<|muse|>",
        "reasoning_to_answer": "<|mused|><|open_reply|>",
        "answer_to_stop": "<|shut_reply|>",
        "reasoning_field": "thinking",
    },
    "plain.jinja": {"reasoning": False},
    "moving_system.jinja": {"reasoning": False},
    **EXPECTED,
}
ALL = list(FACTS)
WITH_REASONING = [name for name in FACTS if FACTS[name]["reasoning"]]
WITHOUT_REASONING = [name for name in FACTS if not FACTS[name]["reasoning"]]


def template(name):
    if name in EXPECTED or name in FURTHER:
        return corpus_template(name)
    return Template.from_file(OWN / name, "<BOS>", "<EOS>")


def ask(builder, text="Why?", prefill=None, earlier=(), **settings):
    messages = (*earlier, Message.user(text))
    return builder.build(Request(messages, Settings(**settings), prefill or Prefill()))


def split(dialect, chunks, prefill=None, stop=""):
    """The reasoning, the answer, and how often the block was said to be closed."""
    parser = Parser(dialect, prefill or Prefill(), stop)
    pieces = [piece for chunk in chunks for piece in parser.feed(chunk)] + parser.finish()
    texts = {"reasoning": "", "answer": "", "closed": ""}
    for kind, text in pieces:
        if kind == "rethought":
            texts["reasoning"] += texts["answer"]
            texts["answer"] = ""
        else:
            texts[kind] += text
    return texts["reasoning"], texts["answer"], pieces.count(("closed", ""))
