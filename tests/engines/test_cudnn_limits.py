"""cuDNN sees only the convolutions that it is trusted with, and the others are right and fast."""

from dataclasses import replace

import numpy as np
import pytest

import anydnn as dnn
from anydnn import cudnn
from anydnn.arrays.dtypes import BFLOAT16, FLOAT16, FLOAT32
from anydnn.cuda import cublas
from anydnn.engines import limits, precedents
from anydnn.engines.cudnn import conv as cudnn_conv
from anydnn.select import choice, unfolding
from tests import formulas
from tests.cases import filters
from tests.reference import check
from tests.samples import assert_close, channels_last, on, random, row_major
from tools import op_table

FAR = {
    "patches": ((4, 256, 64, 64), (128, 256, 16, 16), {"stride": 16}),
    "long stride": ((2, 512, 2000), (1024, 512, 20), {"stride": 10, "padding": 5}),
    "padding past the input": (
        (2, 16, 1, 1, 1),
        (18, 8, 5, 3, 5),
        {"groups": 2, "stride": (5, 1, 1), "padding": (2, 5, (4, 0)), "dilation": (1, 5, 1)},
    ),
    "padding far past the input": (
        (2, 144, 1, 1, 3),
        (512, 72, 5, 5, 3),
        {"groups": 2, "stride": (5, 1, 1), "padding": (18, 2, 0), "dilation": (9, 1, 1)},
    ),
    "padding past the window": ((2, 32, 12, 12), (48, 32, 3, 3), {"padding": 4}),
    "long dilation": ((1, 24, 8, 40), (24, 24, 3, 3), {"dilation": 1 << 15, "padding": 1 << 15}),
    "volume": (
        (2, 24, 70, 6, 6),
        (32, 24, 3, 3, 3),
        {"dilation": (33, 1, 1), "padding": (33, 1, 1)},
    ),
}
every_far = pytest.mark.parametrize(("x", "w", "keywords"), FAR.values(), ids=FAR)
both_orders = pytest.mark.parametrize("form", [row_major, channels_last])


def _choices(function, shapes, dtype, capability=90, **keywords):
    """For each pass on a described GPU: its problem, its target, and the route that it takes."""
    device = replace(op_table.h100(), capability=capability)
    operands = [op_table.placeholder(shape, dtype, device) for shape in shapes]
    for trace in op_table.traces((function, operands, keywords)):
        for problem, _, is_main, _ in trace.tasks:
            if is_main:
                yield problem, trace.target, choice.choose(problem, trace.target)


def test_a_patch_embedding_steps_by_its_whole_stride(device):
    x = np.broadcast_to(np.arange(64, dtype=FLOAT16), (4, 256, 64, 64)).copy()
    y = dnn.conv(*on(device, x, np.full((128, 256, 16, 16), 2**-16, FLOAT16)), stride=16)
    assert_close(y, np.broadcast_to([7.5, 23.5, 39.5, 55.5], y.shape))


def test_patches_as_large_as_their_result_still_become_a_matrix_product(gpu):
    """As in a vision transformer. Neither memory order then needs fewer bytes moved."""
    x, w = random((64, 3, 224, 224)), filters((768, 3, 16, 16), FLOAT32)
    arrays = on(gpu, x, w)
    engine = dnn.plan(dnn.conv, *arrays, stride=16).engine
    assert engine.startswith(("cudnn:", "kernels:split_tf32"))
    y = dnn.to_numpy(dnn.conv(*arrays, stride=16))
    assert_close(y[::21], dnn.conv(x[::21].astype(float), w.astype(float), stride=16))


@every_far
@both_orders
@pytest.mark.parametrize("element", [FLOAT16, FLOAT32], ids=str)
def test_every_pass_is_right_far_from_the_usual(x, w, keywords, form, element, gpu):
    hosts = form(random(x, element)), form(filters(w, element)), random(w[0], element)
    y, backward = dnn.vjp(dnn.conv, *on(gpu, *hosts), **keywords)
    exact, exact_backward = dnn.vjp(dnn.conv, *(a.astype(float) for a in hosts), **keywords)
    assert_close(y, exact)
    dy = form(random(y.shape, element))
    gradients = backward(on(gpu, dy))
    for name, expected in exact_backward(dy.astype(float)).items():
        assert_close(gradients[name], expected, name=name)


@pytest.mark.usefixtures("cudnn_library")
@every_far
def test_cudnn_is_shown_a_restatement_and_no_pass_is_left_to_the_last_resort(
    x, w, keywords, monkeypatch
):
    shown, graph = [], cudnn_conv._graph

    def noting(problem):
        built = graph(problem)
        shown.append(problem)
        return built

    monkeypatch.setattr(cudnn_conv, "_graph", noting)
    names = [chosen.name for *_, chosen in _choices(dnn.conv, [x, w], FLOAT16, **keywords)]
    assert len(names) == 3
    assert not [name for name in names if "direct" in name]
    assert shown
    assert not any(limits.CUDNN.breach(p.geometry.window, p.roles[0].shape[2:]) for p in shown)


@both_orders
@pytest.mark.parametrize(("channels", "groups"), [(1, 1), (24, 1), (36, 3)])
def test_patches_that_take_much_memory_are_written_a_piece_at_a_time(
    form, channels, groups, gpu, monkeypatch, no_plans
):
    monkeypatch.setattr(unfolding, "_PIECE_BYTES", 0)
    keywords = {"stride": (9, 1), "padding": (12, 3), "groups": groups, "activation": "tanh"}
    arrays = {
        "x": form(random((3, channels, 20, 39))),
        "w": form(filters((30, channels // groups, 13, 7), FLOAT32)),
        "residual": form(random((3, 30, 4, 39))),
    }
    check(dnn.conv, formulas.conv, arrays, blend=(2, -1), on=[(gpu, "cudnn")], **keywords)


@pytest.mark.usefixtures("cudnn_library")
@pytest.mark.parametrize("x", [(128, 1, 160000), (1, 1, 20_000_000)], ids=str)
def test_the_patches_of_one_channel_take_a_small_part_of_their_whole_size(x):
    for *_, chosen in _choices(dnn.conv, [x, (16, 1, 1025)], FLOAT32, capability=89, stride=10):
        assert "+unfolded" in chosen.name
        assert max(t.nbytes for step in chosen.steps for t in step.problem.tensors.values()) < 3e8


@pytest.mark.usefixtures("cudnn_library")
@pytest.mark.parametrize(
    ("function", "shapes"),
    [(dnn.dense, [(512, 256), (256, 256)]), (dnn.conv, [(8, 64, 28, 28), (64, 64, 3, 3)])],
)
def test_bfloat16_is_widened_where_it_has_no_tensor_cores(function, shapes):
    names = [chosen.name for *_, chosen in _choices(function, shapes, BFLOAT16, capability=75)]
    assert len(names) == 3
    assert all(name.startswith("cudnn") and "+widened" in name for name in names)


@pytest.mark.usefixtures("cudnn_library")
@pytest.mark.parametrize(
    ("capability", "version", "cublas_version", "banned"),
    [
        (90, 91900, 130000, [{47}, {47, 61}, {23}]),
        (86, 92301, 130000, [{5, 47}, {47, 61}, {23}]),
        (86, 92400, 130000, [{47}, {47, 61}, {23}]),
        (120, 92400, 130600, [{47, 58, 63}, {47, 58, 61, 63}, {23, 58, 63}]),
        (120, 92400, 130601, [{47}, {47, 61}, {23}]),
    ],
)
def test_engines_known_to_be_at_fault_are_not_offered(
    capability, version, cublas_version, banned, monkeypatch
):
    passes = list(_choices(dnn.conv, [(2, 32, 8, 8), (32, 32, 3, 3)], FLOAT16, capability))
    engines = {5, 23, 47, 58, 61, 63, 230}
    offers = [cudnn_conv.Candidate(f"eng{index}_k2=1", None) for index in engines]
    monkeypatch.setattr(cudnn_conv.graphs, "candidates", lambda *_: offers)
    monkeypatch.setattr(precedents, "_known", {})  # no real name comes in, and no made-up one stays
    monkeypatch.setattr(cudnn, "version", lambda: version)
    monkeypatch.setattr(cublas, "version", lambda: cublas_version)
    for (problem, target, _), left_out in zip(passes, banned, strict=True):
        offered = {candidate.name for candidate in cudnn_conv._candidates(problem, target)}
        assert offered == {f"eng{index}_k2=1" for index in engines - left_out}


@pytest.mark.usefixtures("cudnn_library")
def test_an_engine_that_fails_to_build_gives_way_and_its_reason_is_kept(monkeypatch):
    problem, target, usual = next(_choices(dnn.conv, [(3, 32, 9, 7), (32, 32, 3, 3)], FLOAT32))
    name, build, failing = usual.name, cudnn.Config.build, {usual.name}
    del usual
    dnn.cache.clear()

    def fragile(config):
        if not failing or f"cudnn:{config.name}" in failing:
            raise dnn.CudnnError("cudnnBackendFinalize", 4001, "compilation failed")
        return build(config)

    monkeypatch.setattr(cudnn.Config, "build", fragile)
    problem = replace(problem, x=problem.x.slice(0, 0, 2), y=problem.y.slice(0, 0, 2))
    following = choice.choose(problem, target).name
    assert following.startswith("cudnn")
    assert following != name
    failing.clear()
    assert choice.choose(problem, target).name.startswith("kernels")
    with pytest.raises(dnn.UnsupportedError, match="compilation failed"):
        choice.choose(problem, target._replace(options=target.options._replace(engine="cudnn")))


def _assert_every_candidate_is_right(gpu, op, hosts, **keywords):
    expected = op(*(a.astype(float) for a in hosts), **keywords)
    with np.errstate(over="ignore", invalid="ignore"):
        expected = np.where(np.isinf(expected.astype(hosts[0].dtype)), expected * np.inf, expected)
    arrays = on(gpu, *hosts)
    for name in dnn.plan(op, *arrays, **keywords).candidates:
        with dnn.options(engine=name):
            assert_close(op(*arrays, **keywords), expected, name=name)


@pytest.mark.parametrize("has_bias", [False, True])
def test_no_candidate_turns_an_overflow_into_a_number(has_bias, gpu):
    x, w = np.full((2, 80, 5, 7), -200, FLOAT16), np.ones((64, 80, 5, 1), FLOAT16)
    hosts = [channels_last(x), channels_last(w), np.ones(64, FLOAT16)][: 2 + has_bias]
    _assert_every_candidate_is_right(gpu, dnn.conv, hosts)


def test_no_fused_relu_loses_a_nan(gpu):
    hosts = random((16, 1), BFLOAT16), random((644, 1), BFLOAT16), random(644, BFLOAT16)
    hosts[0][13] = np.nan
    _assert_every_candidate_is_right(gpu, dnn.dense, hosts, activation="relu")


@pytest.mark.parametrize(("taps", "size"), [(5, 12), (3, 180)])
def test_no_filter_gradient_is_too_coarse_for_float32(taps, size, gpu):
    hosts = random((2, 3, size, size)), random((2, 3, size, size))
    keywords = {"w_shape": (3, 3, taps, taps), "padding": taps // 2}
    _assert_every_candidate_is_right(gpu, dnn.conv_backward_filter, hosts, **keywords)


def test_no_depthwise_filter_gradient_is_too_coarse_for_float16(gpu):
    hosts = random((1, 96, 16, 176), FLOAT16), random((1, 96, 16, 176), FLOAT16)
    keywords = {"w_shape": (96, 1, 5, 5), "padding": 2, "groups": 96}
    _assert_every_candidate_is_right(gpu, dnn.conv_backward_filter, hosts, **keywords)


@pytest.mark.parametrize(
    ("dy", "w", "element", "keywords"),
    [
        (
            (2, 224, 45),
            (224, 224, 3),
            BFLOAT16,
            {"x_shape": (2, 224, 25), "padding": 20, "dilation": 10},
        ),
        (
            (4, 8, 15, 1),
            (8, 64, 7, 3),
            FLOAT32,
            {"x_shape": (4, 64, 14, 1), "padding": [(4, 3), 1]},
        ),
    ],
)
def test_no_input_gradient_is_wrong_with_wide_or_uneven_padding(dy, w, element, keywords, gpu):
    hosts = random(dy, element), filters(w, element)
    _assert_every_candidate_is_right(gpu, dnn.conv_backward_data, hosts, **keywords)
