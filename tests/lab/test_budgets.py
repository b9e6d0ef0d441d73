"""`sweep --budgets`: one thought, forked wherever a rule would have ended it."""

import pytest

from tests.backends.remote.support import request
from tests.generate.test_run import reply_to
from tests.lab.support import THOUGHT, case_file, prompts, roomy, sums, thinker, turn_of
from tests.support.chatting import as_json, embedded, leaning_model, thinkchat
from tests.support.servers import llama_server
from tests.support.templates import THINKING
from thinkchat.backends.pool import Pool
from thinkchat.core.config import Config
from thinkchat.core.prefill import BASELINE, WRAP_UP, Preset
from thinkchat.core.settings import Sampling, Settings, Source
from thinkchat.judge.checks import Case
from thinkchat.lab import writer
from thinkchat.lab.experiment import Experiment, Plan, open_experiment, saved_experiments
from thinkchat.lab.planning import read_budgets
from thinkchat.lab.reuse import StoredRuns
from thinkchat.lab.runner import Runner
from thinkchat.lab.schedule import ExperimentProgress, sharing_thoughts
from thinkchat.lab.writer import RunWriter
from thinkchat.support.errors import ThinkchatError

LISTING = "List ten fruits, each in its own paragraph."


def test_accuracy_rises_with_the_budget(tmp_path):
    with roomy(thinker(lambda number: 50 if number % 2 else 200)) as server:
        arguments = "sweep", "--cases", sums(tmp_path, 9), "--limit", 4, "--url", server.url
        results = as_json(*arguments, "--budgets", "256,0,none,64,1000")
        thoughts = [each for each in prompts(server) if "</think>" not in each]
        text = thinkchat(*arguments, "--budgets", "0,256,none").stdout
    keys = "budget", "runs", "accuracy", "mean_tokens"
    assert [[row[key] for key in keys] for row in results["budgets"]] == [
        [0, 4, 0, 2],
        [64, 4, 0.5, 66],
        [256, 4, 1, 258],
        [1000, 4, 1, THOUGHT + 3],
        [None, 4, 1, THOUGHT + 3],
    ]
    assert len(thoughts) == 4
    assert all(words in text for words in ("thinking budget", "from 256 up", "too few cases"))


@pytest.mark.parametrize(
    ("misses", "finding"),
    [
        (
            1,
            "Budgets from 64 up were not clearly behind no budget. Budget 64 was right in 95% "
            "of its runs against 100% (difference, 95% interval: -17 to +8 points), on ",
        ),
        (10, "The next shorter budget was behind no budget. Budget 64 was right in 50% "),
    ],
)
def test_the_finding_tells_a_loss_from_chance(tmp_path, misses, finding):
    with roomy(thinker(lambda number: 200 if number % 20 < misses else 50)) as server:
        arguments = "--cases", sums(tmp_path, 20), "--url", server.url, "--budgets", "0,64,none"
        assert as_json("sweep", *arguments)["finding"].startswith(finding)


def test_a_resumed_sweep_forks_the_stored_thought(tmp_path):
    with roomy(thinker()) as server:
        arguments = "sweep", "--cases", sums(tmp_path, 1), "--url", server.url
        whole = as_json(*arguments, "--budgets", "64,128,none")
        (path,) = saved_experiments()
        path.write_text("\n".join(path.read_text().split("\n")[:2]) + '\n{"case": 0, "rep')
        server.received.clear()
        resumed = as_json(*arguments, "--budgets", "64,128,none")
        assert [turn_of(each).count("hm ") for each in prompts(server)] == [128, 64]
    assert resumed["budgets"] == whole["budgets"]
    assert open_experiment(path).done == 3


@pytest.mark.parametrize("text", ["", "64,many", "-5", "1.5", "1,024", "９"])
def test_bad_budgets(text):
    with pytest.raises(ThinkchatError, match="budget"):
        read_budgets(text)


def test_budgets_as_people_type_them():
    assert read_budgets(" None, 256 64,64,") == (64, 256, None)


def test_a_case_with_no_check_is_named(tmp_path):
    cases = case_file(tmp_path, [{"prompt": "a", "answer": 1}, {"prompt": "Second"}])
    done = thinkchat("sweep", "--cases", cases, "--budgets", "0,none", status=1)
    assert 'case 2 ("Second"): accuracy needs a check' in done.stderr


async def forked(source, prompt, presets, **sampling):
    settings = Settings(source=source, sampling=Sampling(**sampling))
    plan = Plan("tune", "", "", settings, (Case(prompt),), tuple(presets))
    experiment, pool = Experiment.create(plan), Pool(Config())
    (job,) = sharing_thoughts(0, 0, dict(enumerate([BASELINE, *presets])))
    try:
        async with pool.permit(source, lambda: None) as permit:
            progress = ExperimentProgress(experiment)
            stored = StoredRuns(experiment, permit.capabilities)
            await RunWriter(experiment, permit, progress, lambda _: None, stored).write_all(
                job.trials
            )
    finally:
        await pool.close()
    return [experiment.runs[0, 0, arm] for arm in range(len(presets) + 1)]


@pytest.mark.parametrize("model", ["smollm2", "hybrid"])
async def test_a_fork_is_the_reply_that_a_real_budget_gives(model, request):
    source, budgets = embedded(request.getfixturevalue(model)), (0, 5, 14)
    presets = [Preset(budget=budget) for budget in budgets]
    baseline, *forks = await forked(source, LISTING, presets, temperature=0, max_tokens=16)
    assert baseline.reply.usage.reasoning == 16
    assert baseline.message.reasoning.endswith(WRAP_UP)
    assert baseline.reply.usage.generated > 16
    for budget, fork in zip(budgets, forks, strict=True):
        real = await reply_to(source, asked(max_tokens=32), preset=Preset(budget=budget))
        assert (fork.message.message.parts, fork.reused) == (real.message.parts, budget)
        by_chance = {"cached": 0, "drafted": 0, "accepted": 0}
        assert fork.reply.usage.replace(**by_chance) == real.reply.usage.replace(**by_chance)


def asked(**sampling):
    return request(text=LISTING, temperature=0, seed=1, **sampling)


async def test_a_cut_keeps_the_newline_that_the_parser_was_holding():
    def reply(prompt):
        return (
            ["Yes."]
            if "</think>" in prompt
            else ["One", ".\n\n", 0.3, "Two", "\n</think>\n\n", "A"]
        )

    with roomy(reply) as server:
        _, fork = await forked(Source(url=server.url), "Hi", [Preset(budget=2)])
    assert fork.message.reasoning == f"One.\n\n{WRAP_UP}"


async def test_early_exits_share_the_thought_and_pay_for_their_own_probes():
    exits = [
        Preset(exit_when_sure=0.8),
        Preset(exit_when_sure=0.8, agree=2),
        Preset(exit_when_sure=1),
    ]
    with roomy(leaning_model(["7", "9", "9", "9"])) as server:
        server.routes["/tokenize"] = lambda got: {"tokens": [1] * len(got.body["content"].split())}
        baseline, bold, careful, never = await forked(Source(url=server.url), "Hi", exits)
        assert sum("step" not in body["prompt"] for body in server.bodies("/v1/completions")) == 1
    assert [probe.answer for probe in bold.reply.probes] == ["7"]
    assert [probe.answer for probe in careful.reply.probes] == ["7", "9", "9"]
    assert [run.reply.reasoning_end for run in (bold, careful, never)] == ["sure", "sure", "model"]
    assert 250 <= bold.reply.usage.reasoning < 750 <= careful.reply.usage.reasoning
    assert 0 < bold.reply.usage.probed < careful.reply.usage.probed < never.reply.usage.probed
    assert never.tokens == baseline.tokens + never.reply.usage.probed
    assert baseline.tokens == baseline.reply.usage.generated


async def test_on_the_real_engine_a_fork_reads_only_the_wrap_up_line(smollm2, monkeypatch):
    read, joined = [], writer.joined

    def spy(trunk, cut, rest):
        read.append(rest.reply.usage.evaluated)
        return joined(trunk, cut, rest)

    monkeypatch.setattr(writer, "joined", spy)
    cases = tuple(Case(f"{n}. {LISTING}", "10") for n in range(2))
    sampling = Sampling(temperature=0, max_tokens=24)
    settings = Settings(source=embedded(smollm2), sampling=sampling)
    plan = Plan("budgets", "", "", settings, cases, budgets=(10, 20, None))
    experiment, pool = Experiment.create(plan), Pool(Config(lanes=1))
    try:
        await Runner(pool, experiment, lambda _: None, parallel=1).run()
        ending = await pool.backend(settings.source).count_tokens(f"\n\n{WRAP_UP}\n</think>\n\n")
    finally:
        await pool.close()
    assert experiment.done == 6
    assert len(read) >= 2
    assert max(read) <= ending + 2


def test_on_a_real_server(smollm2, tmp_path):
    cases = case_file(tmp_path, [{"prompt": f"{LISTING} {n}", "answer": 10} for n in range(4)])
    options = "--budgets", "0,6,none", "--max-tokens", 12, "--temperature", 0
    with llama_server("9222", smollm2, THINKING, "--parallel", 4) as url:
        results = as_json("sweep", "--cases", cases, "--url", url, *options)
    _, cut, whole = ([it["result"] for it in results["runs"][arm::3]] for arm in range(3))
    for short, long in zip(cut, whole, strict=True):
        assert short["usage"]["reasoning"] == 6
        assert long["reasoning"].startswith(short["reasoning"].removesuffix(WRAP_UP).rstrip())
        assert long["answer"]
        assert long["timing"]["shared"]


def test_twins_that_differ_only_in_their_steps_run_once():
    with roomy(thinker()) as server:
        results = as_json("sweep", "--cases", "word-problems", "--url", server.url, "--budgets", 0)
    assert len(results["runs"]) == len({run["prompt"] for run in results["runs"]}) == 6


def test_a_limit_that_decides_the_result_is_pointed_out(tmp_path, smollm2):
    options = "--model", smollm2, "--markers", "<think>", "</think>", "--temperature", 0
    cases = case_file(tmp_path, [{"prompt": LISTING, "expect": "apple"}])
    done = thinkchat("sweep", "--cases", cases, *options, "--budgets", "0,64", "--max-tokens", 2)
    text = " ".join(done.stdout.split())
    assert "raise the limit" in text and "above the limit of 2 tokens" in text


def test_a_misspelt_set_is_answered_with_the_built_in_ones():
    done = thinkchat("sweep", "--cases", "wordproblems", "--model", "none.gguf", status=1)
    assert "sets are coding, extraction, functions, labels, word-problems." in done.stderr


def test_a_log_has_its_first_line_before_the_model_is_even_opened():
    done = thinkchat("compare", "--cases", "labels", "--model", "none.gguf", status=1)
    assert done.stderr.startswith("Starting compare: labels (20 cases).\n")
