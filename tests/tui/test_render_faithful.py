"""No character that carries meaning is lost or changed on its way to the screen."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.tui.drawing import PAINTER, drawn, ink, rows_of, shown, styled, tinted
from thinkchat.support.fences import code_blocks
from thinkchat.tui.render.painter import Layout

SOLUTIONS = Path(__file__).parents[3] / "shared" / "gsm8k" / "solutions-400.jsonl"


@pytest.mark.parametrize("mode", ["markdown", "thought", "plain"])
@pytest.mark.parametrize(
    "text",
    [
        "17*23 = 391, and 17*20 = 340",
        "2**3**2",
        "2 *3* 4 and 2 **3** 4",
        "(a+b)*(c+d)*(e+f)",
        "x *y + z* w",
        "f(*args, **kwargs)",
        "__init__.py and __main__",
        "_private and snake_case_name",
        r"C:\Users\_me and \\server\*.txt",
        "*.py or *.md, src/**/test/**",
        "*_test.py or test_*",
        "'*' and '*'",
        "/* one */ /* two */",
        "~5 to ~6",
        "handlers[0](event) and [1, 2](3)",
        "one<br>two",
        "12\n=\n3",
        "12\n-",
        "> 5",
        ">= x",
        ">>> print(1)",
        "# of apples = 5",
        "def f():\n    return 1",
        "$18 more than $74",
        "$5-$10, $5/$6, $5+$3=$8",
        "$ 5 and $ 6",
        "5 $ + 6 $, or 5$ + 6$",
        "US$5 and NZ$",
        "$HOME and $PATH",
        "$HOME/$USER:$PATH ${a}${b} $(a)$(b)",
        'echo "$a" "$b" $$ and then kill $$',
        r"sed 's/\(a\)/\1/' and \(.*\)",
        r"see \[1\] and a\[i+1\]",
        "Both char *p and char* p declare a pointer.",
        "the _id and type_ fields, or *tmp and log* files",
        "*nix has A* too",
        "*args and **kwargs, char *p, *q; int* a, int* b, and 2**3",
        "pass **kwargs to a* or 2**3",
        "delete *old\nand keep new* ones",
        "kill $$ then echo $$",
        "kill $$; echo $$",
        r"grep '\(ab\)*' file, or \(ab\)\{2\}",
        r"a regex like \[0-9\] or \[^a-zA-Z\]",
    ],
)
def test_it_is_shown_as_written(text, mode):
    assert shown(text, mode) == text


@pytest.mark.parametrize(
    ("text", "attribute", "inside"),
    [
        ("so **17*23** is", "bold", "17*23"),
        ("x = **391**.", "bold", "391"),
        ("**Step 1:** go", "bold", "Step 1:"),
        ("(**$18**)", "bold", "$18"),
        ("**$x^2$**", "bold", "x²"),
        ("**`ls`**, then", "bold", "ls"),
        ("__two words__", "bold", "two words"),
        ("这是**重点**。", "bold", "重点"),
        ("**注意：**这是", "bold", "注意："),
        ("**yes**/**no**", "bold", "yesno"),
        ("it is *very* good", "italic", "very"),
        ("it is _very_ good", "italic", "very"),
        ("read *The Old Man and the Sea*.", "italic", "The Old Man and the Sea"),
        ("*Note: it is **not** so.*", "italic", "Note: it is not so."),
        ("***both***", "italic", "both"),
        ("**a *b***", "italic", "b"),
        ("~~wrong~~ right", "strike", "wrong"),
        ("## 2*3", "bold", "2*3"),
    ],
)
def test_real_emphasis_renders(text, attribute, inside):
    assert styled(rows_of(text), lambda style: getattr(style, attribute)) == inside
    assert not re.search(r"\*\*|__|~~", shown(text))


@pytest.mark.parametrize(
    "text", ["1969. Moon\n1989. Wall\n2007. Phone", "3) c\n2) b\n007) a", "- 4\n+ y\n* 2"]
)
def test_a_list_keeps_its_markers(text):
    assert [row.strip() for row in drawn(text)] == text.split("\n")


@pytest.mark.parametrize(("depth", "width"), [(10, 80), (10, 12), (70, 80)])
def test_a_deep_list_is_all_shown(depth, width):
    text = "".join(f"{'  ' * level}- level{level}\n" for level in range(depth)) + "- next"
    assert ink(shown(text, width=width)) == ink(text)


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("`ls | wc -l`", "ls | wc -l"),
        (r"`ls \| wc -l`", "ls | wc -l"),
        ("$|x| + 1$", "|x| + 1"),
        ("`<br>`", "<br>"),
    ],
)
def test_a_cell_is_shown_whole(cell, expected):
    row = drawn(f"| a | b |\n|---|---|\n| {cell} | last |")[-1]
    assert re.split(r"\s{2,}", row) == [expected, "last"]


def test_a_cell_can_break_its_line():
    rows = drawn("| a | b |\n|---|---|\n| one<br>two<BR />three | x |")
    assert [row.split() for row in rows[2:]] == [["one", "x"], ["two"], ["three"]]


@pytest.mark.parametrize("width", [4, 12, 18, 24, 80])
def test_a_table_keeps_surplus_cells_at_any_width(width):
    text = "| 漢字 | bb | cc |\n|-|-|-|\n| 123456789 | wwww xxxx | yy | zz |"
    assert sorted(re.findall(r"\w", shown(text, width=width))) == sorted(re.findall(r"\w", text))


def test_a_fence_inside_a_markdown_fence_does_not_end_it():
    readme = "# Tool\n\n```bash\nmake\n```\n" + "More.\n" * 30 + "```bash\nmake test\n```\nEnd."
    text = f"```markdown\n{readme}\n```\nThat is **all**."
    assert [block.code for block in code_blocks(text)] == [readme]
    assert [row.strip() for row in drawn(text)] == [*readme.split("\n"), "", "That is all."]


def test_what_shares_a_line_with_a_fence_is_shown():
    text = "1. ```sh\n   ls\n   ```\n2. **Then**\n```python main.py\npass\n```"
    assert [block.code for block in code_blocks(text)] == ["ls", "pass"]
    assert shown(text).split() == ["1.", "ls", "2.", "Then", "python", "main.py", "pass"]


def test_a_link_shows_its_address_as_written():
    assert shown("[the **page**](https://a.example/é_(1))") == "the page (https://a.example/é_(1))"


def test_an_escaped_price_is_a_price():
    assert shown(r"\$18, or 25\% of \$72") == "$18, or 25% of $72"


TERMS = st.sampled_from(["2", "17", "0.5", "$18", "25%", "x", "a_1", "(3+4)", "f(x)", "v[0]", "-1"])
SIGNS = st.sampled_from(
    ["*", "**", " * ", " ** ", "+", " - ", "/", "^", " = ", "<", " > ", "|", "~"]
)
SUMS = st.builds(
    lambda first, rest: first + "".join(sign + term for sign, term in rest),
    TERMS,
    st.lists(st.tuples(SIGNS, TERMS), min_size=1, max_size=4),
)
NAMES = st.sampled_from(
    ["__init__.py", "_x", "*.py", "**/*.md", "*args", r"C:\_a\*", "$PATH", "<T>", "&lt;", "and"]
)
WORDS = st.one_of(SUMS, NAMES).map(lambda word: (word, word))
EMPHASES = st.builds(
    lambda marker, inside: (f"and {marker}so {inside} is{marker} then", f"and so {inside} is then"),
    st.sampled_from(["**", "~~", "`"]),
    SUMS,
)
LINES = st.tuples(
    st.sampled_from(["", "", "\n", "- ", "+ ", "* ", "1989. ", "  - ", "2) "]),
    st.lists(st.one_of(WORDS, WORDS, EMPHASES), min_size=1, max_size=4),
)


@settings(max_examples=200)
@given(st.lists(LINES, min_size=1, max_size=4), st.integers(4, 80))
def test_sums_and_names_survive_among_real_markup(lines, width):
    source, expected = (
        "\n".join(start + " ".join(word[side] for word in words) for start, words in lines)
        for side in (0, 1)
    )
    assert ink(shown(source, width=width)) == ink(expected)


@settings(max_examples=200)
@given(
    st.lists(
        st.sampled_from([*"*_`#>|[]()<!&~\\+=:. \t\n\n17x漢", "- ", "1. ", "    ", "\n|-|-|\n"]),
        max_size=40,
    ).map("".join),
    st.integers(4, 40),
)
def test_no_soup_of_markup_loses_a_digit_a_letter_or_a_plus(text, width):
    text = re.sub(r"```|~~~|\\[(\[]", "", text)  # A fence's language and maths are not verbatim.
    meaning = re.compile(r"[17x漢+=]")
    assert sorted(meaning.findall(shown(text, width=width))) == sorted(meaning.findall(text))


@given(st.text("$\\()[]{}^_*x2 \n", max_size=30))
def test_plain_text_is_its_source(text):
    assert ink(shown(text, "plain")) == ink(text)


@pytest.mark.skipif(not SOLUTIONS.is_file(), reason="GSM8K (../shared/gsm8k) is not here")
@pytest.mark.parametrize("mode", ["markdown", "thought"])
def test_no_gsm8k_solution_loses_a_character(mode):
    problems = [json.loads(line) for line in SOLUTIONS.read_text().splitlines()]
    solutions = [
        value["solution"] if isinstance(value, dict) else value
        for problem in problems
        for key, value in problem.items()
        if key != "question"
    ]
    assert len(solutions) == 2000
    assert [text for text in solutions if ink(shown(text, mode)) != ink(text)] == []


@pytest.mark.parametrize(
    ("text", "part"),
    [
        ("so **so** so *is* it", "is"),
        ("1. one\n2. two 2\n   - three", "two"),
        ("| a | b |\n|---|---|\n| a<br>c | `d | e` |", "d | e"),
        ("> quoted\n> words here", "words"),
        ("[text](http://a.example) after", "after"),
        (r"$\frac{a}{b}$ and \$5 later", "later"),
        ("```py\nx = 12\n```", "12"),
    ],
)
def test_a_tint_lies_on_its_own_characters(text, part):
    start = text.index(part)
    assert tinted(text, "markdown", (start, start + len(part), "prefill")) == part


@pytest.mark.parametrize("mode", ["markdown", "thought", "plain"])
def test_every_word_can_have_its_own_tint(mode):
    text = "".join(f"w{number}" + "  \n"[number % 3] for number in range(300))
    words = list(re.finditer(r"\w+", text))[::-2]
    tints = [(0, len(text), "error"), *((*word.span(), "prefill") for word in words)]
    assert tinted(text, mode, *tints) == "".join(word[0] for word in reversed(words))


@pytest.mark.parametrize("mode", ["markdown", "thought"])
@pytest.mark.parametrize("opener", ["", "$$\n", "\\[\n", "\\begin{aligned}\n", "```md\n```sh\n"])
def test_a_chunk_redraws_only_the_end_of_a_long_text(mode, opener):
    text = opener + "x + $y^2$\n\n" * 600
    layout = Layout(PAINTER, mode, 40, ())
    layout.advance(text)
    before = list(layout.rows)
    layout.advance(text + "z")
    assert sum(old is not new for old, new in zip(before, layout.rows, strict=False)) <= 30


def test_parsers_are_loaded_only_when_needed():
    script = """
import sys
from tests.tui.drawing import shown
def loaded(): return [name for name in ("markdown_it", "pylatexenc") if name in sys.modules]
shown("a", "plain"), shown("b", "thought"), print(loaded())
shown("**$18** or $74"), print(loaded())
shown("$x$"), print(loaded())
"""
    root = Path(__file__).parents[2]
    assert subprocess.check_output([sys.executable, "-c", script], cwd=root, text=True) == (
        "[]\n['markdown_it']\n['markdown_it', 'pylatexenc']\n"
    )
