"""Where rules match in a growing thought, and how preset files hold them."""

import pytest
import regex
from hypothesis import example, given
from hypothesis import strategies as st

from thinkchat.core.messages import Reasoning
from thinkchat.core.prefill import Preset, Rule
from thinkchat.core.reply import Firing
from thinkchat.generate.presets import PresetLibrary, as_toml, read_preset
from thinkchat.generate.rules import LONGEST_MATCH, Scanner, avoiding, preview, sentence_ends
from thinkchat.support.errors import ThinkchatError

PATTERNS = [
    *("ab", r"\bab\b", "ab(, a)?", "ab$", "^ab", "a(?!ba)b", "a(?=b b)", "a.*,|b ", r"(\w+) \1"),
    *("(?i)AB+", "(?<=, )a", r"a\s+b", "(?s)a.*?,", "(?x) a b  # a comment", r"b\Z", "a{2,3}"),
]
EVERYTHING = Preset(
    name="all",
    form=("Aim:", 'A "risk":\n'),
    avoid=("Wait", "on second thoughts"),
    avoid_by=2.5,
    answer_after="It is ",
    budget=9,
    rules=(Rule(r"\bHmm\s", 3, 2, "So \n\\"), Rule(after=50, close=True)),
)


def scanner_for(*rules):
    scanner = Scanner(Preset(rules=rules))
    scanner.restart(Reasoning(), ())
    return scanner


@pytest.mark.parametrize("pattern", PATTERNS)
@given(chunks=st.lists(st.text("ab, \n", min_size=1, max_size=4), max_size=8))
def test_the_first_match_does_not_depend_on_the_chunks(pattern, chunks):
    scanner, hit, settled = scanner_for(Rule(pattern, write="x")), None, 0
    for chunk in chunks:
        scanner.add(chunk, 0)
        if hit := scanner.next_hit():
            break
        settled = scanner.settled
    hit = hit or scanner.next_hit(final=True)
    whole = regex.search(pattern, "".join(chunks), regex.MULTILINE)
    assert (hit and (hit.start, hit.end)) == (whole and whole.span())
    assert not hit or hit.start >= settled


@pytest.mark.parametrize("preset", [Preset(rules=(Rule(write="x"),)), Preset(form=("Aim:",))])
@given(
    words=st.lists(
        st.sampled_from(
            [*["is", "Mr", "Mrs", "car", "vs", "e.g", ".", ".", "!", "12", ")", "Aim:"], *"  \n\t"]
        ),
        max_size=8,
    )
)
@example(words=["It is", ".", " "])
@example(words=["Add", " ", " ", "\n"])
def test_the_end_of_a_sentence_or_a_forms_line_is_found_at_once(preset, words):
    scanner = Scanner(preset)
    scanner.restart(Reasoning(), [Firing("form", 0)] if preset.form else [])
    scanner.add("".join(words) + "Then we go on", 0)
    assert scanner.next_hit() == scanner.next_hit(final=True)


def test_no_more_than_the_longest_match_is_held_back():
    scanner = scanner_for(Rule("(?s)Let.*check", write="x"))
    for _ in range(600):
        scanner.add("Let it be. ", 0)
        assert not scanner.next_hit()
        assert len(scanner.text) - scanner.settled <= LONGEST_MATCH
    scanner.add("check", 0)
    assert scanner.next_hit(final=True).end == len(scanner.text)


def test_a_match_without_an_end_fires_at_the_longest():
    scanner = scanner_for(Rule("(?s)Wait.*", close=True))
    scanner.add("So. Wait" + " and" * LONGEST_MATCH, 0)
    assert scanner.next_hit().start == 4


@pytest.mark.parametrize(
    ("word", "text", "found"),
    [
        ("Wait", "But wait, no", "wait"),
        ("Wait", "The waiter awaits", None),
        ("let me check", "So Let  me\ncheck.", "Let  me\ncheck"),
        ("let's see", "Let’s see", "Let’s see"),
        ("等等", "所以等等我", "等等"),
        ("wait", "所以wait我", "wait"),
        ("C++", "in C++17", "C++"),
    ],
)
def test_an_avoided_word_is_a_whole_word_in_any_case(word, text, found):
    start, end = avoiding([word]).find(text, 0, final=True)
    assert (end and text[start:end]) == found


def test_what_ends_a_sentence():
    text = 'It is 3.5, e.g. here. Is it 42?" Yes.\n\n1. One\n好。对'
    starts = [0, *sentence_ends(text)]
    sentences = [text[start:end] for start, end in zip(starts, [*starts[1:], None], strict=True)]
    assert sentences == [
        "It is 3.5, e.g. here.",
        ' Is it 42?"',
        " Yes.\n\n",
        "1. One\n",
        "好。",
        "对",
    ]


def test_a_preview_finds_only_the_models_words_and_stops_at_a_close():
    thought = Reasoning.by("user", "Wait. ") + Reasoning.by("model", "Wait, but Wait. Done. But")
    preset = Preset(rules=(Rule("Wait", times=1), Rule("Done", close=True)), avoid=("but",))
    found = [(one.kind, one.number, one.offset, one.replaced) for one in preview(preset, thought)]
    assert found == [("rule", 0, 6, "Wait"), ("avoid", 0, 12, "but"), ("rule", 1, 22, "Done")]


def test_a_preview_of_a_rule_for_each_sentence():
    thought = Reasoning.by("model", "One. Two.\nThree. Four")
    firings = preview(Preset(rules=(Rule(write="Go."),)), thought)
    assert [firing.offset for firing in firings] == sentence_ends(thought.text) == [4, 10, 16]


def test_a_preview_refuses_a_slow_pattern():
    with pytest.raises(ThinkchatError, match="too long"):
        preview(Preset(rules=(Rule("(a|aa)+b$"),)), Reasoning.by("model", "a" * 80 + "bc"))


def test_rules_are_saved_and_read_again_and_keep_their_comments():
    library = PresetLibrary()
    path = library.save(EVERYTHING)
    assert read_preset(path) == EVERYTHING
    path.write_text(path.read_text().replace("times = 2", "times = 2  # Enough."))
    changed = EVERYTHING.replace(description="New", settle=2)
    assert read_preset(library.save(changed, "all")) == changed
    assert "# Enough." in path.read_text()
    changed = changed.replace(rules=(Rule("x"),), form=())
    assert read_preset(library.save(changed, "all")) == changed
    assert "rules" not in as_toml(Preset(), path.read_text())
    with pytest.raises(ThinkchatError, match="not a regular expression"):
        library.save(changed.replace(rules=(Rule("("),)), "all")


@pytest.mark.parametrize(
    ("last", "line", "problem"),
    [
        ('[[rules]]\nwhen = "(Wait"', 6, "when is not a regular expression"),
        ('[[rules]]\nwhen = "\\bWait"', 6, "use single quotes"),
        ("[[rules]]\nwhen = 'x*'", 6, "matches everywhere"),
        ("[[rules]]\nwhen = '((a{999}){999}){999}'", 6, "too large"),
        ("[[rules]]\nwhen = 'b'\ntimes = 0", 7, "times must be from 1 to 1000"),
        ("[[rules]]\nwhen = 'b'\nwrit = 'c'", 7, "did you mean write"),
        ("[[rules]]\nwhen = 'b'\nanswer_after = 'c'", 7, r"must stand above the first \[\[rules"),
        ("[[rules]]\nafter = 5", 5, "needs `when`, `write` or `close`"),
    ],
)
def test_a_bad_rule_is_reported_with_its_line(tmp_path, last, line, problem):
    path = tmp_path / "bad.toml"
    path.write_text(f"[[rules]]\nwhen = 'a'\ntimes = 1\n\n{last}\n")
    with pytest.raises(ThinkchatError, match=f"line {line}: .*{problem}"):
        read_preset(path)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("rules = [\n{when = 'a'},\n{when = '['}]", "line 4: .*when is not a regular"),
        ("rules = ['Wait']", "line 2: rules"),
        ("[rules]\nwhen = 'a'", r"line 2: rules must be a list: start each with \[\[rules]]"),
        ("avoid = 'Wait'", "line 2: avoid must be a list"),
        ("avoid = [' ']", "line 2: avoid must not hold an empty text"),
        ("form = ['a', 1]", "line 2: form must be text"),
    ],
)
def test_other_spellings_get_their_line_too(tmp_path, text, problem):
    (path := tmp_path / "bad.toml").write_text(f"# Mine\n{text}\n")
    with pytest.raises(ThinkchatError, match=problem):
        read_preset(path)


def test_fields_are_filled_in_what_rules_write():
    preset = Preset(form=("{{a}}:",), answer_after="{{b}}", rules=(Rule("x{{2}}", write="{{c}}"),))
    filled = preset.filled({"a": "1", "b": "2", "c": "3"})
    assert (filled.form, filled.answer_after, filled.rules[0].write) == (("1:",), "2", "3")
