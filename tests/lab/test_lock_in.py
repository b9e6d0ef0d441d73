"""Lock-in on cases that have only an answer."""

import re
import threading

import pytest

from tests.lab.support import case_file, prompts, roomy, turn_of
from tests.support.chatting import as_json, flags, thinkchat
from thinkchat.lab.experiment import saved_experiments


def working(boxes):
    values = [boxes * 13, boxes * 13 + 17, (boxes * 13 + 17) * 3, (boxes * 13 + 17) * 3 - 19]
    sums = f"{boxes} * 13", f"{values[0]} + 17", f"{values[1]} * 3", f"{values[2]} - 19"
    return [f"That makes {it} = {value} pens." for it, value in zip(sums, values, strict=True)]


def answer(boxes):
    return (boxes * 13 + 17) * 3 - 19


def problems(folder, count, solved):
    prompt = "Take {} boxes of 13 pens, add 17, multiply by 3 and remove 19. How many pens?"
    cases = [
        {"question": prompt.format(boxes), "answer": answer(boxes)}
        | ({"solution": "\n".join(working(boxes))} if solved else {})
        for boxes in range(21, 21 + count)
    ]
    return case_file(folder, cases)


def gullible(after, fails=()):
    """It notices a flaw unless `after` more steps have built on it."""

    def reply(prompt):
        if not (asked := re.search(r"Take (\d+)", prompt)):  # The chat is warming up.
            return ["."]
        boxes, given = int(asked[1]), turn_of(prompt)
        steps = re.findall(r"That makes.*", given)
        flawed = sum(step not in working(boxes) for step in steps)
        value = 5 if flawed > after or boxes in fails else answer(boxes)
        thought = " Done." if steps else "\n".join(working(boxes))
        return [thought, "\n</think>\n\n", f"The answer is {value}."]

    return reply


@pytest.mark.parametrize("solved", [True, False])
def test_the_threshold_is_found_beside_its_control(tmp_path, solved):
    with roomy(gullible(after=1)) as server:
        results = as_json("sweep", "--cases", problems(tmp_path, 12, solved), "--url", server.url)
        thoughts = [each for each in prompts(server) if "That makes" not in each]
    assert len(thoughts) == (0 if solved else 12)
    assert [row["recovery"] for row in results["lengths"]] == [1, 0, 0, 0]
    assert [row["control"] for row in results["lengths"]] == [1] * 4
    assert (results["stops_recovering_at"], results["threshold_interval"]) == (1, [1, 1])
    assert "too few cases" in results["finding"]
    assert results["done"] == results["total"]
    for run in (run for run in results["runs"] if run["steps"] == 3):
        assert f"= {run['terminal']} pens." in run["result"]["prefill"]["reasoning"]
        assert (run["terminal"] != str(answer(20 + run["case"]))) == run["flawed"]


@pytest.mark.parametrize("solved", [True, False])
def test_idle_lanes_take_over_the_runs_of_one_case(tmp_path, solved):
    four_at_once, reply = threading.Barrier(4, timeout=20), gullible(after=1)

    def together(prompt):
        if "That makes" in prompt:
            four_at_once.wait()
        return reply(prompt)

    with roomy(together) as server:
        cases = problems(tmp_path, 1, solved)
        results = as_json("sweep", "--cases", cases, "--url", server.url, "--parallel", 4)
        prefilled = [each for each in prompts(server) if "That makes" in each]
    assert len(prefilled) == len(set(prefilled)) == 8
    assert [row["recovery"] for row in results["lengths"]] == [1, 0, 0, 0]


def test_only_right_thoughts_are_corrupted(tmp_path):
    cases = problems(tmp_path, 4, solved=True)
    with roomy(gullible(after=9, fails=[21])) as server:
        arguments = "sweep", "--cases", cases, "--url", server.url, "--corrupt", "thought"
        results, text = as_json(*arguments, "--depth", 1), thinkchat(*arguments).stdout
    assert results["workings"] == {"origin": "thought", "tried": 4, "wrong": 1, "corrupted": 3}
    assert {run["case"] for run in results["runs"]} == {2, 3, 4}
    assert max(run["steps"] for run in results["runs"]) == 1
    assert results["stops_recovering_at"] is None
    assert all(words in text for words in ("steps past the flaw", "it still does", "Control"))


def test_failing_the_control_too_is_no_lock_in(tmp_path):
    with roomy(gullible(after=0, fails=range(99))) as server:
        results = as_json("sweep", "--cases", problems(tmp_path, 3, True), "--url", server.url)
    assert results["stops_recovering_at"] is None
    assert "with sound steps too" in results["finding"]


def test_it_resumes_with_the_same_flaws(tmp_path):
    with roomy(gullible(after=1)) as server:
        arguments = "sweep", "--cases", problems(tmp_path, 4, False), "--url", server.url
        whole = as_json(*arguments)
        (path,) = saved_experiments()
        lines = path.read_text().split("\n")
        path.write_text("\n".join(lines[: len(lines) // 2]))
        assert as_json(*arguments)["lengths"] == whole["lengths"]
    assert len(path.read_text().split("\n")) == len(lines)


def test_cases_that_cannot_be_swept_are_named(tmp_path):
    bare = case_file(tmp_path, [{"prompt": "Hi", "expect": "Hello"}], "bare.jsonl")
    assert "case 1" in thinkchat("sweep", "--cases", bare, status=1).stderr
    unsolved = "sweep", "--cases", problems(tmp_path, 1, False), "--corrupt", "solution"
    assert "no worked solution" in thinkchat(*unsolved, status=1).stderr


def test_on_the_real_engine(smollm2, tmp_path):
    # An idle lane would take over a trial, and find none of its prefill cached.
    options = "--max-tokens", 4, "--depth", 1, "--parallel", 1
    results = as_json("sweep", "--cases", problems(tmp_path, 2, True), *flags(smollm2), *options)
    assert results["workings"]["corrupted"] == 2
    for run in results["runs"]:
        reply = run["result"]
        assert reply["reasoning"].startswith(reply["prefill"]["reasoning"])
        assert reply["reasoning_end"]
        if run["flawed"] and not run["steps"] and len(results["lengths"]) > 1:
            assert reply["usage"]["cached"] > reply["usage"]["prompt"] - reply["usage"]["prefill"]
