"""LaTeX is shown as Unicode with the same value, or else as its source."""

import math
import re
from itertools import groupby

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.tui.drawing import PAINTER, drawn, ink, rows_of, shown, styled, tinted
from thinkchat.tui.render.painter import Layout

both_modes = pytest.mark.parametrize("mode", ["markdown", "thought"])
PYTHAGORAS = r"\begin{aligned} c^2 &= 3^2 + 4^2 \\[2pt] c &= \boxed{5} \end{aligned}"


@pytest.mark.parametrize(
    ("latex", "expected"),
    [
        (r"x = \frac{-b \pm \sqrt{b^2 - 4ac}}{2a}", "x = (−b ± √(b² − 4ac))/(2a)"),
        (r"\hat{y}_i = \sum_{j}", "ŷᵢ = ∑ⱼ"),
        (r"\sum_{n=1}^\infty \frac{1}{n^2}", "∑ₙ₌₁^∞ 1/n²"),
        (r"\lim_{x \to 0} \frac{\sin x}{x}", "lim_(x → 0) (sin x)/x"),
        (r"\int_0^1 x^2 \, dx", "∫₀¹ x² dx"),
        (r"\frac{1}{2}x \div \dfrac34", "(1/2)x ÷ (3/4)"),
        (r"\left(\frac{a}{b}\right)^{n+1}", "(a/b)ⁿ⁺¹"),
        (r"2\frac{1}{2} = 2\frac{5}{4}", "2 1/2 = 2(5/4)"),
        (r"3 - 2\frac{1}{2}", "3 − (2 1/2)"),
        (r"\sqrt{2}x + \sqrt{2x} + 2\sqrt[n]{x}", "(√2)x + √(2x) + 2(ⁿ√x)"),
        (r"2^{3^2} \ne {2^3}^2", "2^(3²) ≠ (2³)²"),
        (r"e^{i\pi} x_b y", "e^(iπ) x_b y"),
        (r"\frac{dy}{dx} \leq \frac{1}{|x|}", "dy/dx ≤ 1/|x|"),
        (r"|x-1|-|-y|", "|x − 1| − |−y|"),
        (r"\binom{n}{k} = \frac{n!}{k!(n-k)!}", "C(n, k) = n!/(k!(n − k)!)"),
        (r"1{,}200 + 1\,200", "1,200 + 1 200"),
        (r"25\% \times \$18 = 50% y", "25% × $18 = 50% y"),
        (r"\frac{\text{total cost}}{2} \text{ a-b}", "(total cost)/2 a-b"),
        (r"90^\circ, x \in \mathbb{R}", "90°, x ∈ ℝ"),
        (r"a \not\equiv 1 \pmod{7}", "a ≢ 1 (mod 7)"),
        (r"0.\overline{3}", "0.3\u0305"),
        (r"\frac{1}{2}|x| + 2|y|\frac{a}{b}", "(1/2)|x| + 2|y|(a/b)"),
        (r"\frac{\sqrt{3}}{2} = \sqrt{3}/2", "(√3)/2 = (√3)/2"),
        (r"x != y", "x != y"),
        (r"a*b*c", "a * b * c"),
        (r"\begin{bmatrix} 1 & 2 \\ 3 & 4 \end{bmatrix}^{-1}", "[1, 2; 3, 4]⁻¹"),
    ],
)
def test_a_formula_is_readable(latex, expected):
    assert shown(rf"\( {latex} \)") == expected


@both_modes
@pytest.mark.parametrize("form", ["${}$", "$ {} $", "$${}$$", r"\({}\)", r"\[ {} \]"])
def test_each_delimiter_is_known_among_prices(form, mode):
    text = f"Pay $5 for {form.format('1+x^2 dx')}, not $6."
    assert shown(text, mode) == "Pay $5 for 1 + x² dx, not $6."


@both_modes
@pytest.mark.parametrize(
    "text",
    [
        r"$\unknown{a}_1 *b*$",
        r"\(\frac{1}\)",
        r"$2^10$ or $x^-1$ or $x^2^3$",
        r"\(a}\)",
        r"$\begin{tikzcd} a \end{tikzcd}$",
        r"\boxed{}",
        "$$\n\\unknown\n- 4\n\n# y\n$$",
        "$" + "{" * 600 + "x" + "}" * 600 + "$",
    ],
    ids=lambda text: text[:20],
)
def test_what_cannot_be_converted_is_its_source(text, mode):
    assert shown(text, mode, 2000) == text


@both_modes
@pytest.mark.parametrize(
    ("text", "boxed"),
    [
        (r"It is \boxed{391}.", "391"),
        (r"$18 less is \boxed{\$1{,}200}", "$1,200"),
        (r"\boxed{$18}", "$18"),
        (r"$x = \boxed{\frac{1}{2}}$", "1/2"),
        (f"$${PYTHAGORAS}$$", "5"),
    ],
)
def test_a_box_is_highlighted(text, boxed, mode):
    assert styled(rows_of(text, mode), lambda style: style.reverse) == boxed


@both_modes
@pytest.mark.parametrize(("opener", "closer"), [("$$", "$$"), (r"\[", r"\]")])
@pytest.mark.parametrize(
    ("lead", "indent"),
    [("", ""), ("So: ", ""), ("So\n", ""), ("1. So\n\n    ", "    "), ("- ", "  ")],
)
def test_a_display_keeps_every_sign(lead, indent, opener, closer, mode):
    lines = [opener, "x", "- 4", "", "+ y", "=", "", "z", "> 0", closer]
    rows = drawn(lead + f"\n{indent}".join(lines) + "\n\nEnd", mode)
    assert ink("".join(rows)) == ink(lead) + "x−4+y=z>0End"
    assert rows[-3].endswith("x − 4 + y = z > 0")


def test_a_display_in_a_quote():
    assert drawn("> $$\n> x^2\n> - 4\n> $$") == ["▌   x² − 4"]


@both_modes
@pytest.mark.parametrize(
    ("text", "rows"),
    [
        (PYTHAGORAS, ["  c² = 3² + 4²", "   c = 5"]),
        (r"$$\begin{pmatrix} 1 & 2 \\ 30 & 4 \end{pmatrix}$$", ["  ⎛  1  2 ⎞", "  ⎝ 30  4 ⎠"]),
        (
            r"\[ \left[\begin{array}{c|c} 1 & 2 \\ \hline 3 & 4 \end{array}\right] \]",
            ["  ⎡1 │ 2⎤", "  ⎢─────⎥", "  ⎣3 │ 4⎦"],
        ),
        (
            r"$$f = \begin{cases} 1 & x > 0 \\ 0 & x = 0 \\ -1 & \text{else} \end{cases}$$",
            ["      ⎧ 1   x > 0", "  f = ⎨ 0   x = 0", "      ⎩ −1  else"],
        ),
    ],
)
def test_a_grid_takes_several_rows(text, rows, mode):
    assert drawn(text, mode) == rows


@both_modes
def test_a_matrix_that_does_not_fit_is_written_in_line(mode):
    text = r"$$\begin{bmatrix} 1000 & 2000 \\ 3000 & 4000 \end{bmatrix}$$"
    assert ink(shown(text, mode, 12)) == "[1000,2000;3000,4000]"


def test_a_thought_converts_nothing_but_its_maths():
    text = "# **So** `$a$` - $b^2$\n```tex\n$c^2$\n$$\n```\n$d^2$"
    assert shown(text, "thought") == text.replace("$b^2$", "b²").replace("$d^2$", "d²")


@both_modes
@pytest.mark.parametrize(
    ("before", "inside", "after", "expected"),
    [
        ("", r"Let $\alpha^2$ be", " it", "Letα²be"),
        (r"Let $\alpha^2$ be ", "one", " $x$", "one"),
        ("", r"So $\alpha + ", r"\beta$ is", "Soα+"),
        (r"So $\frac{a}{", "12", "}$ is", "12"),
        ("1. So\n   $$\n   x\n   + ", "y", "\n   = 2\n   $$", "y"),
        (r"$$\begin{pmatrix} 1 & ", "2", r" \\ 3 & 4 \end{pmatrix}$$", "2"),
    ],
)
def test_a_tint_follows_its_source_into_a_formula(before, inside, after, expected, mode):
    tint = len(before), len(before + inside), "prefill"
    assert ink(tinted(before + inside + after, mode, tint)) == expected


@both_modes
@pytest.mark.parametrize(
    "formula",
    [
        r"$\boxed{a_1} *b* \$5$",
        r"$ x_1 + \text{the total cost} $",
        r"\( \boxed{\frac{1}{2}} + a_1 \)",
        "$$x^2$$",
        "$$\nx\n- 4\n\n+ \\boxed{y}\n=\n\n**2\n$$",
        f"\\[\n{PYTHAGORAS}\n\\]",
        r"\boxed{\frac{1}{2}}",
    ],
)
def test_an_arriving_formula_is_its_source_and_changes_once(formula, mode):
    text = f"So {formula} is it.\n\nYes."
    layout, converted = Layout(PAINTER, mode, 80, ()), []
    for end in range(len(text) + 1):
        layout.advance(text[:end])
        converted.append(ink("".join(row.text for row in layout.rows)) != ink(text[:end]))
    assert [state for state, _ in groupby(converted)] == [False, True]
    assert converted.index(True) == len(f"So {formula}")
    assert layout.rows == rows_of(text, mode, 80)


def _grouped(term):
    return rf"\left({term[0]}\right)", term[1]


def _larger(terms):
    """Each term is its LaTeX and its value, which stays positive."""
    factors = st.one_of(
        st.builds(lambda a, b: (rf"\frac{{{a[0]}}}{{{b[0]}}}", a[1] / b[1]), terms, terms),
        st.builds(lambda a: (rf"\sqrt{{{a[0]}}}", math.sqrt(a[1])), terms),
        terms.map(_grouped),
        LETTERS,
    )
    powers = st.one_of(
        st.builds(lambda a: (f"{a[0]}^2", a[1] ** 2), factors),
        st.builds(lambda a: (f"{{{a[0]}}}^{{-1}}", 1 / a[1]), terms),
        st.builds(lambda a: (f"y^{{{a[0]}}}", 1.01 ** a[1]), terms.filter(lambda a: a[1] < 999)),
        st.builds(lambda a: (rf"\boxed{{{a[0]}}}", a[1]), terms),
        factors,
    )
    return st.one_of(
        powers,
        st.builds(lambda a, b: (f"{a[0]} + {b[0]}", a[1] + b[1]), terms, terms),
        st.builds(lambda a, b: (f"{a[0]} {b[0]}", a[1] * b[1]), powers, powers),
        st.builds(lambda a, b: (rf"{a[0]} \div {b[0]}", a[1] / b[1]), powers, powers),
    )


LETTERS = st.sampled_from([("x", 1.7), ("y", 1.01)])
FORMULAS = st.recursive(LETTERS | st.sampled_from([("3", 3), ("12", 12)]), _larger, max_leaves=8)


def _value(text):
    """As a reader takes it: powers first, and a bare root covers one number or letter."""
    lowered = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻⁽⁾ˣʸ", "0123456789+-()xy")
    text = re.sub("[⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻⁽⁾ˣʸ]+", lambda run: f"^({run[0].translate(lowered)})", text)
    text = re.sub(r"√(\d+|[xy])(?![\^(xy√ ]*[\^(xy√\d])", r"√(\1)", text)
    text = re.sub(r"(?<=[xy)]) *(?=[\dxy(√])|(?<=\d) *(?=[xy(√])|(?<=\d) +(?=\d)", "*", text)
    python = text.translate(str.maketrans({"^": "**", "÷": "/", "−": "-", "√": "sqrt"}))
    return eval(python, {"sqrt": math.sqrt, "x": 1.7, "y": 1.01})


@settings(max_examples=200)
@given(FORMULAS)
def test_a_conversion_keeps_the_value(formula):
    latex, value = formula
    assert _value(shown(rf"\({latex}\)", "thought", 2000)) == pytest.approx(value)


LATEX = [
    *(r"\frac", r"\sqrt", r"\boxed", r"\text", r"\hat", r"\not", r"\left", r"\mathbb", r"\hline"),
    *(r"\begin{array}", r"\end{array}", r"\begin{cases}", r"\end{cases}", r"\\", r"\pi", "\\"),
    *"{}{}[]^_&%$|.! \n7x",
]


@settings(max_examples=200)
@given(st.lists(st.sampled_from(LATEX), max_size=10).map("".join))
def test_broken_latex_loses_no_digit(latex):
    rows = rows_of(rf"\[ {latex} \]", "thought", 40, ((0, 99, "prefill"),))
    assert len(re.findall("[7⁷₇𝟟]", "".join(row.text for row in rows))) == latex.count("7")
