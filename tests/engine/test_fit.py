"""What goes where, for models of real shapes on machines of several sizes."""

from dataclasses import replace

import pytest

from tests.support.sized_models import write_sized
from thinkchat.core.settings import Sampling, Source
from thinkchat.engine.devices import Memory, free_memory
from thinkchat.engine.fit import Fit, Placement
from thinkchat.engine.native import Model, api
from thinkchat.models.header import Header, Layer, Shape, read_header, shape_of

GB = 10**9


def model(layers, weights, experts=0, cached=2048, trained=131072):
    each = Layer(int(weights * GB / layers), int(experts * GB / layers), cached, 0, 0)
    shape = Shape(
        (each,) * layers, int((weights + experts + 0.6) * GB), 3 * GB // 10, 150000, 12288
    )
    return Header("any", "", None, "", "", layers, trained, Sampling(), shape=shape)


DENSE, MIXTURE = model(36, 4.4), model(48, 0.6, 16, cached=1024)


def fit(header, gpu, ram=64, **options):
    return Fit(
        header, Source(**options), Memory(ram * GB, ("GPU",) if gpu else (), gpu and int(gpu * GB))
    )


@pytest.mark.parametrize(
    ("gpu", "context", "layers"),
    [
        (80, 65536, 37),
        (24, 32768, 37),
        (8, 16384, 37),
        (7, 8192, 37),
        (4, 8192, 21),
        (0.5, 8192, 0),
    ],
)
def test_the_context_gives_way_before_the_layers(gpu, context, layers):
    chosen = fit(DENSE, gpu).choose()
    assert (chosen.context, chosen.gpu_layers, chosen.cpu_experts) == (context, layers, 0)


def test_experts_leave_the_gpu_before_layers_and_no_more_than_must():
    fitted = fit(MIXTURE, 8)
    chosen = fitted.choose()
    assert chosen.gpu_layers == 49
    one_more = replace(chosen, cpu_experts=chosen.cpu_experts - 1)
    assert fitted.gpu_bytes(chosen) <= 8 * GB < fitted.gpu_bytes(one_more)
    assert f"experts of {chosen.cpu_experts} of 48 layers" in next(fitted.notices(chosen))
    cramped = fit(MIXTURE, 2).choose()
    assert cramped.cpu_experts == 48
    assert 0 < cramped.gpu_layers < 49


def test_a_quantised_cache_keeps_the_context():
    assert [fit(DENSE, 7, kv_cache=it).choose().context for it in (None, "q8_0")] == [8192, 16384]


def test_what_the_user_sets_stays():
    assert fit(DENSE, 4, ctx=50000, gpu_layers=30).choose() == Placement(50000, 30)
    assert fit(DENSE, 80, gpu_layers=0).choose() == Placement(16384)
    assert fit(DENSE, 80, ctx=1000).choose().context == 1000
    assert fit(DENSE, 8, ctx=65536).choose().gpu_layers < 37
    assert fit(model(36, 4.4, trained=4096), 80).choose().context == 4096


@pytest.mark.parametrize("header", [DENSE, MIXTURE])
@pytest.mark.parametrize("gpu", [80, 8, 2, None])
def test_the_net_asks_ever_less_of_the_gpu(header, gpu):
    fitted = fit(header, gpu)
    attempts = list(fitted.attempts())
    sizes = list(map(fitted.gpu_bytes, attempts))
    assert attempts[0] == fitted.choose()
    assert sizes == sorted(set(sizes), reverse=True)
    assert sizes[-1] == 0


@pytest.mark.parametrize(
    ("header", "gpu", "ram", "verdict"),
    [
        (DENSE, None, 16, "fits in memory"),
        (MIXTURE, None, 16, "needs 2.0 GB more memory"),
        (DENSE, 8, 16, "fits on the GPU"),
        (DENSE, 4, 16, "21/37 layers fit on the GPU"),
        (MIXTURE, 8, 16, "fits on the GPU, less some experts"),
    ],
)
def test_the_verdict(header, gpu, ram, verdict):
    assert fit(header, gpu, ram).verdict() == verdict


def test_several_gpus_get_layers_by_their_weight():
    header, frees = model(36, 2, 59), (24 * GB, 24 * GB)
    fitted = Fit(header, Source(), Memory(64 * GB, ("GPU", "GPU"), sum(frees), frees))
    chosen = fitted.choose()
    sizes, (first, second) = fitted._on_gpu(chosen), chosen.split
    assert first + second == chosen.gpu_layers == 37 and first > second
    assert all(20 * GB < size < 23 * GB for size in (sum(sizes[:first]), sum(sizes[first:])))
    assert all(sum(placement.split) == placement.gpu_layers for placement in fitted.attempts())


@pytest.mark.parametrize(
    ("header", "ram", "verdict"),
    [(MIXTURE, 14, "needs 4"), (DENSE, 4, "needs 2"), (DENSE, 14, "fits on the GPU")],
)
def test_one_memory_is_not_counted_as_two(header, ram, verdict):
    memory = Memory(ram * GB, ("Apple M2",), 11 * GB, unified=True)
    assert Fit(header, Source(), memory).verdict().startswith(verdict)


def test_weights_on_the_cpu_get_large_batches_where_the_gpu_can_spare_the_room():
    assert [fit(MIXTURE, gpu).choose().batch for gpu in (12, 4)] == [2048, 512]


def test_lanes_give_way_before_the_context_and_the_layers():
    windowed = Layer(3 * GB // 10, 0, 8192, 1024, 0)
    layers = (windowed,) * 50 + (Layer(3 * GB // 10, 0, 4096, 0, 0),) * 10
    header = replace(model(60, 18), shape=Shape(layers, 19 * GB, GB, 262144, 21504))
    chosen = fit(header, 23.5).choose()
    assert (chosen.gpu_layers, chosen.context, chosen.lanes) == (61, 16384, 2)


def test_a_gpu_that_could_not_be_started_is_named():
    fitted = Fit(DENSE, Source(), Memory(64 * GB, fault="CUDA driver version is insufficient"))
    assert "driver version is insufficient" in next(fitted.notices(fitted.choose()))


def state_bytes(loaded, tokens):
    loaded.remove(0)
    loaded.decode([(0, at, 1) for at in range(tokens)], outputs=[0])
    return api.llama_state_seq_get_size_ext(loaded.handle, 0, 0)


@pytest.mark.parametrize(("cache", "size"), [(None, 2), ("q8_0", 34 / 32), ("q4_0", 18 / 32)])
@pytest.mark.parametrize("kind", ["dense", "hybrid", "sliding"])
def test_the_header_tells_what_the_engine_really_keeps(request, kind, cache, size):
    layers = read_header(path := request.getfixturevalue(kind)).shape.layers
    loaded = Model(str(path), 256, threads=1, lanes=1, kv_cache=cache)
    expected = sum(each.state + each.cached * 8 * size for each in layers)
    assert expected <= state_bytes(loaded, 8) <= expected + 600  # Each cell and layer has a label.


def test_the_weights_add_up_and_experts_are_told_apart(tmp_path):
    path = write_sized(tmp_path, "experts", 2, 256, 5000)
    shape, loaded = read_header(path).shape, Model(str(path), 256, threads=1, cpu_experts=1)
    assert shape.weights == pytest.approx(api.llama_model_size(loaded._model), rel=0.001)
    assert [each.experts for each in shape.layers] == [3 * 16 * 96 * 256 * 18 // 32] * 2


@pytest.mark.parametrize(
    ("keys", "windows"),
    [
        ({}, [0, 0, 0]),
        ({"general.architecture": "gpt-oss"}, [128, 0, 128]),
        ({"attention.sliding_window_pattern": 3}, [128, 128, 0]),
        ({"attention.sliding_window_pattern": (False, True, True)}, [0, 128, 128]),
    ],
)
def test_which_layers_have_a_window(keys, windows):
    tensors = {f"blk.{at}.attn_k.weight": 1 for at in range(3)}
    layers = shape_of({"attention.sliding_window": 128, **keys}, tensors, 0).layers
    assert [each.window for each in layers] == windows


def test_any_process_can_ask_what_is_free():
    assert free_memory().cpu_free > 10**8
