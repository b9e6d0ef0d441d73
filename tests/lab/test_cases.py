import csv
import io
import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from thinkchat.errors import ThinkchatError
from thinkchat.lab.cases import Case, read_cases
from thinkchat.lab.checks import ends_on, last_mention, same_value

cells = st.text(st.sampled_from('ab é,;"\n\t|=\u2028'), max_size=12).map(lambda text: f"x{text}x")


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.tuples(cells, cells), min_size=1, max_size=4),
    st.sampled_from([",", ";", "\t", "jsonl"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from([str.lower, str.upper, str.title]),
)
def test_files_as_people_save_them(tmp_path, rows, form, encoding, newline, case):
    header, text = [case("prompt"), case("expect")], io.StringIO()
    if form == "jsonl":
        text.write(
            "\n\n".join(
                json.dumps(dict(zip(header, row, strict=True)), ensure_ascii=False) for row in rows
            )
        )
    else:
        csv.writer(text, delimiter=form, lineterminator="\n").writerows(
            [["My cases"], [], header, ["", ""], *rows, []]
        )
    path = tmp_path / ("cases.jsonl" if form == "jsonl" else "cases.csv")
    path.write_bytes(text.getvalue().replace("\n", newline).encode(encoding))
    assert read_cases(str(path)) == [Case(*row) for row in rows]


@pytest.mark.parametrize(
    ("name", "text", "cases"),
    [
        ("a.txt", "One, two\n\nprompt\n", [Case("One, two"), Case("prompt")]),
        ("a.csv", "prompt\nOne, two\n", [Case("One, two")]),
        ("a.csv", "```csv\nprompt\nOne\n```\n", [Case("One")]),
        ("a.json", '[{"prompt": "p", "expect": 0}]', [Case("p", "0")]),
        (
            "a.csv",
            'prompt,steps\np,a | b\nq,"[""c""]"',
            [Case("p", steps=("a", "b")), Case("q", steps=("c",))],
        ),
    ],
)
def test_other_forms(tmp_path, name, text, cases):
    (tmp_path / name).write_text(text)
    assert read_cases(str(tmp_path / name)) == cases


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": \n', "line 2: not valid JSON"),
        ("a.jsonl", '{"prompt": "a", "pattern": "("}', "line 1: the pattern"),
        ("a.csv", 'prompt,expect\n"a\nb",1\n,2', "line 4: the prompt is missing"),
        ("a.csv", "prompt,expect\na, b,1", "line 2: more cells than columns"),
        ("a.csv", 'prompt,expect\n"open,1\nb,2', "line 2"),
        ("a.csv", "question,expect\na,1", "no header row"),
        ("a.txt", "\n", "no cases"),
    ],
)
def test_a_bad_row_is_named(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises(ThinkchatError, match=cause):
        read_cases(str(tmp_path / name))


def test_the_shipped_sets():
    assert [bool(case.expect or case.pattern) for case in read_cases("coding")] == [True] * 10
    problems = read_cases("word-problems", for_sweep=True)
    assert [same_value(case.terminal, case.expect) for case in problems] == [True, False] * 6
    assert all(ends_on(case.steps[-1], case.terminal, case.expect) for case in problems)


@pytest.mark.parametrize(
    ("text", "value", "found"),
    [
        ("It is $42.", "42", True),
        ("**42.0**", "42", True),
        ("1,260 minutes", "1260", True),
        ("x = 50-42", "42", True),
        ("142, 4.2, 42.5, 3.42, 42,000 or -42", "42", False),
        ("It is −5", "-5", True),
        ("PARIS!", "Paris", True),
        ("Parisian", "Paris", False),
        ("Use C++.", "c++", True),
    ],
)
def test_a_value_counts_only_as_a_whole(text, value, found):
    assert (last_mention(text, value) >= 0) == found


def test_the_conclusion_is_the_box_or_else_the_later_value():
    assert ends_on("Not 46 but 28", "28", "46")
    assert ends_on("It is 28. Check: 28 + 46 = 74", "28", "46")
    assert not ends_on("28, or rather 46", "28", "46")
    assert ends_on(r"\boxed{\text{28}}, and the bat is 46", "28", "46")
