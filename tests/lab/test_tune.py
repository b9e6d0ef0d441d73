"""`tune` on scripted models whose best prefill is known, and on the real engine."""

import json
from collections import Counter

import pytest

from tests.lab.support import THOUGHT, prompts, roomy, sums, thinker, turn_of
from tests.support.chatting import as_json, flags, thinkchat
from tests.support.serving import serving, user
from thinkchat.core.prefill import Prefill, Preset
from thinkchat.generate.presets import PresetLibrary
from thinkchat.generate.rules import check_rules
from thinkchat.lab.experiment import saved_experiments
from thinkchat.lab.kinds.tune import Standing, _losers, _winner, candidates


def tune(tmp_path, server, count, *options):
    cases = sums(tmp_path, count)
    return thinkchat("tune", "--cases", cases, "--url", server.url, "--max-tokens", 400, *options)


def results_of(*arguments):
    return json.loads(tune(*arguments, "--json").stdout)


def test_the_shortest_budget_that_is_enough_wins_and_becomes_a_preset(tmp_path, home):
    with roomy(thinker(lambda _: 100)) as server:
        results = results_of(tmp_path, server, 48)
        thoughts = [each for each in prompts(server) if not turn_of(each).strip("<think>\n")]
        server.received.clear()
        saved = tune(tmp_path, server, 48, "--save", "mine", "--export", tmp_path / "raw.jsonl")
        assert not prompts(server)
        with serving("--url", server.url, home=home) as served:
            reply = served.ask(user("What is 5 plus 1000?"), model="m@mine").choices[0].message
    best, baseline = results["best"], results["baseline"]
    assert (best["name"], best["accuracy"], best["mean_tokens"]) == ("brief", 1, 122)
    assert (baseline["accuracy"], baseline["mean_tokens"]) == (1, THOUGHT + 3)
    assert (best["cases"], results["outcome"], results["done"]) == (24, "better", results["total"])
    assert len(thoughts) == 48 + 6 * 6  # Six candidates steer thoughts of their own, for a round.

    rows = {row["name"]: row for row in results["candidates"]}
    assert (rows["skip"]["dropped"], rows["skip"]["cases"]) == ("less accurate", 6)
    assert (rows["plan"]["dropped"], rows["plan"]["cases"]) == ("saves nothing", 6)
    assert rows["budget 128"]["cases"] == 24
    assert [rows[name]["front"] for name in ("skip", "brief", "budget 256")] == [True, True, False]
    held_out = Counter(run["candidate"] for run in results["runs"] if run["held_out"])
    assert held_out == {"baseline": 24, "brief": 24}

    assert "the front" in saved.stdout
    assert "100% right against 100%" in PresetLibrary().get("mine").description
    assert reply.content == "It is 1005."
    assert reply.reasoning_content.endswith(PresetLibrary().get("brief").wrap_up)
    assert "What is" not in (tmp_path / "raw.jsonl").read_text()


@pytest.mark.parametrize(
    "needs, why", [(THOUGHT, "no candidate was as accurate"), (9999, "no reply was right")]
)
def test_nothing_beats_the_baseline(tmp_path, needs, why):
    with roomy(thinker(lambda _: needs)) as server:
        done = tune(tmp_path, server, 6, "-p", "skip", "--save", "mine", "--json")
    results = json.loads(done.stdout)
    assert results["best"] == results["baseline"]
    assert f"Nothing beats the baseline: {why}" in results["finding"]
    assert "No preset was saved" in done.stderr
    assert "mine" not in PresetLibrary().presets


def test_a_winner_is_not_chosen_on_the_held_out_cases(tmp_path):
    hard = set()
    with roomy(thinker(lambda number: THOUGHT * (number in hard))) as server:
        first = results_of(tmp_path, server, 16, "-p", "skip")
        hard |= {run["case"] - 1 for run in first["runs"] if run["held_out"]}
        second = results_of(tmp_path, server, 16, "-p", "skip", "--fresh")
    assert (first["best"]["name"], first["outcome"]) == ("skip", "unsure")
    assert "too few cases to tell: 8 are held out" in first["finding"]
    assert (second["best"]["name"], second["best"]["accuracy"]) == ("skip", 0)
    assert second["outcome"] == "refuted"


def test_a_search_resumes_to_the_same_result(tmp_path):
    with roomy(thinker()) as server:
        whole = results_of(tmp_path, server, 8, "-p", "skip")
        (path,) = saved_experiments()
        lines = path.read_text().split("\n")
        path.write_text("\n".join(lines[: len(lines) // 2]))
        done = tune(tmp_path, server, 8, "-p", "skip", "--json")
    assert "Resuming" in done.stderr
    assert len(path.read_text().split("\n")) == len(lines)
    keys = "candidates", "best", "baseline"
    assert [json.loads(done.stdout)[key] for key in keys] == [whole[key] for key in keys]


def test_what_is_refused_before_any_run(tmp_path):
    cases = "tune", "--cases", sums(tmp_path, 4)
    assert "too few cases" in thinkchat(*cases, "--limit", 1, status=1).stderr
    assert "a preset skip already" in thinkchat(*cases, "--save", "skip", status=1).stderr


def standings(*rows):
    return [
        Standing(arm, tuple(map(int, right)), tokens) for arm, (right, tokens) in enumerate(rows)
    ]


def test_equals_are_thinned_out_but_keep_their_spread():
    sizes = 100, 105, 110, 200, 210, 400, 410, 800
    dropped = _losers(standings(("1111", 1000), *(("1111", size) for size in sizes)))
    assert [size for arm, size in enumerate(sizes, 1) if arm not in dropped] == [100, 200, 400, 800]


def test_clearly_more_accuracy_is_worth_more_tokens():
    assert _winner(standings(("11000000", 500), ("11000000", 50), ("11111110", 900))) == 2
    assert _winner(standings(("11000000", 500), ("11000000", 50), ("11100000", 900))) == 1


def test_candidates_are_distinct_and_need_no_fields():
    own = [Preset("budget 64", prefill=Prefill("Hm")), Preset("same", budget=128)]
    names = [
        each.label for each in candidates([*PresetLibrary().presets.values(), *own], 1600, True)
    ]
    assert len(set(names)) == len(names)
    assert {"skip", "auto", "sure at 0.8", "same", "budget 1024", "one pass"} <= set(names)
    assert not {"audience", "budget 128", "budget 2048"} & set(names)


def test_rules_forms_and_avoided_words_are_searched_and_short_answers_where_they_fit():
    own = candidates([], None, True, short=True)
    for preset in own:
        check_rules(preset)
    assert all(any(getattr(preset, key) for preset in own) for key in ("rules", "form", "avoid"))
    assert sum(bool(preset.answer_after) for preset in own) == 2
    assert not any(preset.answer_after for preset in candidates([], None, True))
    assert not any(preset.steers for preset in candidates([], None, False, short=True))


def test_on_the_real_engine(smollm2, tmp_path):
    options = "--max-tokens", 10, "-p", "skip", "--parallel", 2
    results = as_json("tune", "--cases", sums(tmp_path, 2), *flags(smollm2), *options)
    assert [row["runs"] for row in results["candidates"]] == [1] * 6
    assert results["baseline"]["runs"] == 1
    # Which of the two depends on whether ten sampled tokens can be read.
    assert "too few cases" in results["finding"] or results["outcome"] == "unread"
