"""SmolLM3's kept replies to published sets: they give the published figures, and can be reused."""

import json
from pathlib import Path

import pytest

from benchmarks import baselines
from thinkchat.backends.protocol import Capabilities
from thinkchat.core.prefill import BASELINE
from thinkchat.lab.experiment import Experiment, open_experiment
from thinkchat.lab.kinds import results_of
from thinkchat.lab.report.export import as_json
from thinkchat.lab.reuse import StoredRuns

SHARED = Path(__file__).parents[3] / "shared"
pytestmark = pytest.mark.skipif(not SHARED.exists(), reason="needs ../shared")


@pytest.fixture(params=baselines.NAMES)
def kept(request, tmp_path):
    path = baselines.restore(request.param, SHARED, tmp_path / "cases.jsonl")
    return request.param, open_experiment(path)


def test_the_replies_give_the_published_figures(kept):
    name, experiment = kept
    published = (baselines.RESULTS / f"{name}.jsonl").read_text().partition("\n")[0]
    assert (
        json.loads(as_json(results_of(experiment)))["summary"] == json.loads(published)["summary"]
    )


def test_a_later_experiment_finds_every_baseline(kept):
    plan = kept[1].plan
    later = Experiment.create(plan.replace(kind="tune", wrap_up=False))
    stored = StoredRuns(later, Capabilities(plan.model, "CPU", "embedded"))
    assert all(stored.same_as((case, 0, 0), BASELINE) for case in range(len(plan.cases)))
