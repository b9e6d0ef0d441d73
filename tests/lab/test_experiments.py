"""Known figures from a scripted model, through the commands."""

import csv
import json
import re
import signal
import subprocess

import pytest

from tests.backends.remote.support import RAW
from tests.lab.support import case_file
from tests.support.chatting import COMMAND, as_json, flags, scripted_model, thinkchat
from tests.support.scripted_server import HANG, raw_stream, sse

ALONE = "--parallel", "1"
# The baseline's answer and tokens, then the primed one's.
SCRIPT = {
    "same": ("42", 100, "42", 10),
    "worse": ("42", 200, "41", 20),
    "better": ("7", 60, "42", 30),
    "cut": ("42", 500, "42", 40),
    "=unchecked": ("ok", 50, "=1+1 </think>", 10),
}


def counted(text, tokens, finish="stop"):
    return raw_stream(text, finish=finish, usage={"prompt_tokens": 9, "completion_tokens": tokens})


def compare_model(prompt):
    name = next(name for name in SCRIPT if name in prompt)
    if "</think>" in prompt:
        return counted(*SCRIPT[name][2:])
    answer, tokens = SCRIPT[name][:2]
    return counted(f"hm\n</think>\n\n{answer}", tokens, "length" if name == "cut" else "stop")


@pytest.fixture
def cases(tmp_path):
    rows = [f"{name};{'' if 'unchecked' in name else 42}" for name in SCRIPT]
    (tmp_path / "cases.csv").write_text("\n".join(["Prompt;Expect", *rows]))
    return tmp_path / "cases.csv"


def arms(server):
    """The runs that were measured, less the one-token requests that warm the cache."""
    return [body for body in server.bodies(RAW) if body.get("max_tokens") != 1]


def test_compare_adds_up(cases, tmp_path):
    exports = [
        part for kind in ("csv", "md", "json") for part in ("--export", tmp_path / f"out.{kind}")
    ]
    with scripted_model(compare_model) as server:
        results = as_json("compare", "--cases", cases, "--url", server.url, *exports, *ALONE)
    summary = results["summary"]
    assert [summary[key] for key in ("pairs", "judged", "regressions", "leaks")] == [5, 3, 1, 1]
    assert (summary["mean_tokens_saved"], summary["median_tokens_saved"]) == (160, 90)
    low, high = summary["intervals"]["mean_tokens_saved"]
    assert 30 <= low < 160 < high <= 460
    outcomes = ["both pass", "regression", "improvement", "not judged", "not judged"]
    assert [pair["outcome"] for pair in results["pairs"]] == outcomes
    walls = [
        pair["baseline"]["timing"]["wall_s"] - pair["primed"]["timing"]["wall_s"]
        for pair in results["pairs"]
    ]
    assert summary["median_wall_delta_s"] == sorted(walls)[2]

    primed = ["</think>" in str(body["prompt"]) for body in arms(server)]
    assert primed == [False, True, True, False] * 2 + [False, True]
    assert len(server.bodies(RAW)) == 15
    assert not summary["times_shared"]
    last = list(csv.DictReader((tmp_path / "out.csv").open()))[-1]
    assert (last["prompt"], last["primed_answer"]) == ("'=unchecked", "'=1+1 </think>")
    assert "| regression |" in (tmp_path / "out.md").read_text()
    assert json.loads((tmp_path / "out.json").read_text()) == results


def test_repeats_and_a_ranking(cases):
    def model(prompt):
        return counted("x\n</think>\n\n42", 70) if "My plan:" in prompt else compare_model(prompt)

    with scripted_model(model) as server:
        results = as_json(
            "compare",
            "--cases",
            cases,
            "--url",
            server.url,
            "-p",
            "skip",
            "-p",
            "plan",
            "--repeats",
            2,
            "--seed",
            5,
            *ALONE,
        )
    assert len({body["seed"] for body in arms(server)}) == 10
    assert {pair["seed"] for pair in results["pairs"]} == {5, 6}
    assert [(row["preset"], row["passes"]) for row in results["ranking"]] == [
        ("plan", 8),
        ("skip", 6),
        ("baseline", 4),
    ]


def test_an_interrupted_run_resumes(cases):
    stalls = [True]

    def model(prompt):
        return (
            sse(HANG) if "better" in prompt and stalls and stalls.pop() else compare_model(prompt)
        )

    with scripted_model(model) as server:
        arguments = ["compare", "--cases", str(cases), "--url", server.url, *ALONE]
        running = subprocess.Popen(
            [*COMMAND, *arguments], stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL
        )
        assert server.hanging.wait(60)
        running.send_signal(signal.SIGINT)
        assert running.wait(60) == 130
        resumed = thinkchat(*arguments)
        assert "Resuming: 4 of 10" in resumed.stderr
        assert "Regressions: 1" in resumed.stdout
        assert len(arms(server)) == 10
        assert "Resuming" not in thinkchat(*arguments).stderr


def test_sweep_finds_where_recovery_stops(tmp_path):
    sound = {"prompt": "p", "steps": ["good1", "good2", "good3"], "terminal": 28, "expect": 28}
    flawed = sound | {"steps": ["bad1", "bad2", "bad3"], "terminal": 46}
    (tmp_path / "s.jsonl").write_text(f"{json.dumps(sound)}\n{json.dumps(flawed)}")

    def model(prompt):
        depth = prompt.count("bad")
        return counted(
            f" so {46 if depth else 28}\n</think>\n\nIt is {46 if depth > 1 else 28}.", 40 - depth
        )

    with scripted_model(model) as server:
        arguments = "sweep", "--cases", tmp_path / "s.jsonl", "--url", server.url
        results, text = as_json(*arguments), thinkchat(*arguments).stdout
    keys = (
        "steps",
        "runs",
        "consistency",
        "reasoning_consistency",
        "accuracy",
        "recovery",
        "mean_tokens",
    )
    assert [[row[key] for key in keys] for row in results["lengths"]] == [
        [0, 2, 0.5, 0.5, 1, None, 40],
        [1, 2, 0.5, 1, 1, 1, 39.5],
        [2, 2, 1, 1, 0.5, 0, 39],
        [3, 2, 1, 1, 0.5, 0, 38.5],
    ]
    assert results["stops_recovering_at"] == 2
    assert "stops recovering at 2" in text
    assert "100% ┤" in text


def sweep_of(tmp_path, cases, model, *options):
    with scripted_model(model) as server:
        return as_json(
            "sweep", "--cases", case_file(tmp_path, cases), "--url", server.url, *options
        )


GLOVE = {"prompt": "What does the glove cost?", "terminal": 33, "expect": 28}


@pytest.mark.parametrize(
    ("answers", "why"),
    [
        ((28, 28, 28), "it still does at 2 prefilled steps"),
        ((28, 33, 28), "it still does at 2 prefilled steps"),
        ((33, 33, 33), "even with no prefill"),
        ((28, "", ""), "2 runs that could not be read may decide it"),
    ],
)
def test_no_length_is_named_without_evidence(tmp_path, answers, why):
    results = sweep_of(
        tmp_path,
        [GLOVE | {"steps": ["So g = 33.", "So it is 33."]}],
        lambda prompt: [f"\n</think>\n\nIt is {answers[prompt.count('So ')]}."],
    )
    assert results["stops_recovering_at"] is None
    assert re.search("no length|no finding", results["finding"]) and why in results["finding"]


def test_a_value_that_the_answer_rejects_is_no_lock_in(tmp_path):
    results = sweep_of(
        tmp_path,
        [GLOVE | {"steps": ["So g = 33."]}],
        lambda _: [" Wait, no.\n</think>\n\nThe glove costs 28, not 33"],
    )
    assert (results["lengths"][1]["recovery"], results["lengths"][1]["consistency"]) == (1, 0)


@pytest.mark.parametrize("has_sound_form", [True, False])
def test_only_lengths_that_hold_the_flaw_count_towards_recovery(tmp_path, has_sound_form):
    start = ["The bat costs g + 18.", "So 2g = 56."]
    sound = GLOVE | {"steps": [*start, "So g = 28."], "terminal": 28}
    cases = [GLOVE | {"steps": [*start, "So g = 33."]}, *[sound] * has_sound_form]
    results = sweep_of(
        tmp_path, cases, lambda prompt: [f"\n</think>\n\nIt is {33 if '33' in prompt else 28}."]
    )
    assert [row["recovery"] for row in results["lengths"]] == [None, None, None, 0]
    assert results["stops_recovering_at"] == 3


def test_the_prefill_is_not_judged_as_the_models_reasoning(tmp_path):
    results = sweep_of(
        tmp_path, [GLOVE | {"steps": ["So g = 33."]}], lambda _: ["\n</think>\n\nIt is 28."]
    )
    assert results["runs"][1]["result"]["reasoning"] == "So g = 33."
    assert results["lengths"][1]["reasoning_consistency"] is None


def test_repeats_of_the_same_replies_leave_the_intervals_as_wide(cases):
    with scripted_model(compare_model) as server:
        arguments = "compare", "--cases", cases, "--url", server.url, "--limit", 3
        once, often = (as_json(*arguments, "--repeats", n)["summary"] for n in (1, 20))
    assert (once["pairs"], often["pairs"]) == (3, 60)
    for name in "mean_tokens_saved", "median_tokens_saved":
        assert often["intervals"][name] == once["intervals"][name] == [30, 180]


@pytest.mark.parametrize("command", ["compare", "sweep", "tune"])
@pytest.mark.parametrize("name", ["cases.csv", "link.csv"])
def test_an_export_over_the_cases_is_refused(cases, command, name):
    (cases.parent / "link.csv").symlink_to(cases)
    before = cases.read_text()
    done = thinkchat(command, "--cases", cases, "--export", name, cwd=cases.parent, status=2)
    assert "would overwrite the cases" in done.stderr
    assert cases.read_text() == before


def test_raw_results_hold_figures_and_no_text(cases, tmp_path):
    with scripted_model(compare_model) as server:
        thinkchat(
            "compare", "--cases", cases, "--url", server.url, "--export", tmp_path / "r.jsonl"
        )
    text = (tmp_path / "r.jsonl").read_text()
    summary, *pairs = map(json.loads, text.splitlines())
    assert summary["summary"]["mean_tokens_saved"] == 160
    assert [(it["case"], it["primed"]["generated"]) for it in pairs[:2]] == [(1, 10), (2, 20)]
    assert not any(words in text for words in ("worse", "unchecked", "hm", "=1+1"))


@pytest.mark.parametrize("command", ["compare", "sweep --budgets none", "tune -p skip"])
def test_a_pattern_that_takes_too_long_names_its_case(tmp_path, command):
    cases = [{"prompt": "Say a lot", "pattern": r"^(\w+\s?)+$"}, {"prompt": "Hi", "expect": "more"}]
    with scripted_model(lambda _: ["</think>", "word and more words " * 9 + "!"]) as server:
        done = thinkchat(
            *command.split(), "--cases", case_file(tmp_path, cases), "--url", server.url
        )
    said = " ".join(done.stdout.split())
    assert re.search('Case 1: [^.]*neither right nor wrong, since the pattern of "Say a lot"', said)
    assert "Case 2" not in said


def test_one_prompt_on_the_real_engine_is_equally_warm(hybrid):
    (pair,) = as_json("compare", "Hello there", *flags(hybrid), "--max-tokens", 4)["pairs"]
    assert 0 <= pair["primed"]["usage"]["cached"] - pair["baseline"]["usage"]["cached"] <= 1
    assert pair["baseline"]["usage"]["cached"] == pair["baseline"]["usage"]["prompt"] - 1
    assert pair["outcome"] == "not judged"
