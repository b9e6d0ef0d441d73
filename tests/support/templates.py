"""Chat templates for tests: our own, and the publishers' where that folder is present."""

import json
from pathlib import Path

import pytest

from thinkchat.prompt.template import Template

OWN = Path(__file__).parent / "data"
# ChatML with a reasoning field; opens the block itself and drops old reasoning, as Qwen3.5 does.
THINKING = OWN / "thinking.jinja"
CALLING = OWN / "tools.jinja"
PLAIN = OWN / "plain.jinja"

CORPUS = Path(__file__).parents[3] / "shared" / "templates"
needs_corpus = pytest.mark.skipif(
    not CORPUS.is_dir(), reason="the publishers' templates (../shared/templates) are not here"
)
EXPECTED = json.loads((CORPUS / "expected.json").read_text()) if CORPUS.is_dir() else {}
REASONING = [name for name, facts in EXPECTED.items() if facts["reasoning"]]
# Those that expected.json does not describe.
FURTHER = {path.name: path for path in sorted(CORPUS.parent.glob("inputs/*/*.jinja"))}


def corpus_template(name):
    return Template.from_file(FURTHER.get(name, CORPUS / name), "<BOS>", "<EOS>")
