from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from textual.events import Key, Paste

from tests.tui.drawing import PAINTER, drawn
from thinkchat.tui.parser import InputParser
from thinkchat.tui.render.painter import Layout

PARTS = [
    "```",
    "```py",
    "~~~",
    "\n",
    "\n",
    "\n\n",
    "  ",
    "- ",
    "1. ",
    "# ",
    "**",
    "word ",
    "| a |",
    "x = 1\n" * 35,
    "漢",
    "\t",
    "> ",
    "```md",
    "$",
    "$$",
    "\n$$\n",
    r"\[",
    r"\]",
    r"\(",
    r"\)",
    r"\boxed{",
    r"\begin{pmatrix}",
    r"1 & 2 \\",
    r"\end{pmatrix}",
    "}",
    "x^2",
    "\n|-|\n",
    "1+" * 800,
]


@given(
    st.lists(st.sampled_from(PARTS), max_size=25).map("".join),
    st.lists(st.floats(0, 1), max_size=8),
    st.sampled_from(["markdown", "thought", "plain", "raw"]),
)
def test_a_streamed_text_ends_up_as_a_fresh_one(text, cuts, mode):
    streamed, fresh = (Layout(PAINTER, mode, 30, ((0, 9, "prefill"),)) for _ in range(2))
    for cut in sorted(cuts):
        streamed.advance(text[: int(cut * len(text))])
    while not streamed.advance(text, seconds=0):
        pass
    fresh.advance(text)
    assert streamed.rows == fresh.rows
    assert all(row.cell_length <= 30 for row in fresh.rows)


@pytest.mark.parametrize(
    "text",
    [
        "List<String> <think>",
        "&#27; &amp;",
        "[a]: b",
        "<div>x</div>",
        "one\ntwo",
        "[/INST] [x]",
    ],
)
def test_markdown_hides_nothing(text):
    assert "\n".join(drawn(text)) == text


def test_no_line_of_a_long_fence_or_paragraph_is_lost():
    lines = [line for number in range(300) for line in (f"line {number}", "")][:-1]
    assert [row.strip() for row in drawn("```\n" + "\n".join(lines) + "\n```")] == lines
    words = [f"w{number}" for number in range(3000)]
    assert " ".join(drawn(" ".join(words))).split() == words


def test_a_long_string_keeps_its_colour_to_its_end():
    layout = Layout(PAINTER, "markdown", 40, ())
    layout.advance('```python\ntext = """\n' + "import this\n" * 50 + '"""\n```')
    assert len({tuple(row) for row in layout.rows[1:-1]}) == 1


def test_a_fence_inside_a_list():
    rows = drawn("1. Run\n   ```sh\n   ls\n   ```\n    and look.\n2. Done")
    assert [row.strip() for row in rows if row] == ["1. Run", "ls", "and look.", "2. Done"]


@given(st.lists(st.integers(4, 40), max_size=5))
def test_a_paste_is_one_event_however_it_arrives(cuts):
    text = "a\r\x1b[31mb\x1b[2\r\x1b"
    data, parser = f"x\x1b[200~{text}\x1b[201~y", InputParser()
    edges = [0, *sorted(cuts), 99]
    chunks = [data[start:end] for start, end in pairwise(edges)]
    events = [event for chunk in filter(None, chunks) for event in parser.feed(chunk)]
    assert [type(event) for event in events] == [Key, Paste, Key]
    assert events[1].text == text
