"""The rig on layers of real widths, which reach a GPU's kernels that the tiny models do not."""

import random

import pytest

from tests.engine.rig import Rig
from tests.engine.test_scheduler import play
from tests.support.sized_models import write_sized
from thinkchat.engine.devices import usable_gpus
from thinkchat.engine.native import Model

pytestmark = pytest.mark.skipif(not usable_gpus(), reason="this build of the engine sees no GPU")


@pytest.fixture(scope="module", params=["dense", "hybrid"])
def path(request, tmp_path_factory):
    return write_sized(tmp_path_factory.mktemp("sized"), request.param, 4)


@pytest.mark.parametrize("kv_cache", [None, "q8_0"])
def test_random_sequences_on_sixteen_lanes(path, kv_cache):
    rig = Rig(path, batch=2048, kv_cache=kv_cache)
    assert rig.model.on_gpu
    play(rig, random.Random(1), moves=20, longest=80)
    assert len(rig.logits) > 16


def test_the_gpu_agrees_with_the_cpu(path):
    rig = Rig(path)
    rig.cold = Model(str(path), 512, lanes=1)
    assert rig.run(["one two six ten"], tokens=8).sequence.generated == 8


def test_experts_on_the_cpu_change_nothing(tmp_path):
    rig = Rig(write_sized(tmp_path, "experts", 2, 256, 5000), cpu_experts=1)
    rig.tolerance = 0.3  # A rounding can choose another expert.
    assert rig.run(["one two six ten" * 20], tokens=8).sequence.generated == 8
