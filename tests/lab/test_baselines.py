"""SmolLM3's kept replies to published sets: they give the published figures."""

import json
from pathlib import Path

import pytest

from benchmarks import baselines
from thinkchat.lab.experiment import open_experiment
from thinkchat.lab.kinds import results_of
from thinkchat.lab.report.export import as_json

SETS = Path(__file__).parents[3] / "shared" / "sets"
pytestmark = pytest.mark.skipif(not SETS.exists(), reason="needs ../shared/sets")


@pytest.fixture(params=["bbh", "humaneval"])
def kept(request, tmp_path):
    path = baselines.restore(request.param, SETS, tmp_path / "cases.jsonl")
    return request.param, open_experiment(path)


def test_the_replies_give_the_published_figures(kept):
    name, experiment = kept
    published = (baselines.RESULTS / f"{name}.jsonl").read_text().partition("\n")[0]
    assert (
        json.loads(as_json(results_of(experiment)))["summary"] == json.loads(published)["summary"]
    )
