import ctypes
import json
import re

import pytest

from anydnn import cudnn
from anydnn.cudnn import _plan, api
from anydnn.errors import ArgumentError, CudnnError, UnsupportedError

X, W, Y = (4, 16, 9, 9), (32, 16, 3, 3), (4, 32, 7, 7)


def channels_last(g, shape, dtype="float16"):
    _, c, h, w = shape
    return g.tensor(shape, dtype, (h * w * c, 1, w * c, c))


def convolution(dtype="float16"):
    g = cudnn.Graph()
    g.output(g.conv(channels_last(g, X, dtype), channels_last(g, W, dtype)), dtype)
    return g


def as_built(plan):
    """What cuDNN itself says that it planned."""
    return json.loads(plan._descriptor.get("json_representation", str)[0])


@pytest.fixture
def plan(profile):
    return convolution().configs(profile=profile)[0].build()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize("direction", ["forward", "data", "filter"])
def test_each_pass_of_a_grouped_strided_convolution_has_a_plan(profile, direction, dtype):
    g = cudnn.Graph("float64" if dtype == "float64" else "float32")
    x, w, y = X, (32, 4, 3, 3), (4, 32, 4, 7)
    geometry = {"stride": (2, 1), "padding": ((0, 1), (1, 1)), "dilation": (1, 2), "flip": True}
    method, shapes, extra = {
        "forward": (g.conv, [x, w, y], []),
        "data": (g.conv_backward_data, [y, w, x], [x]),
        "filter": (g.conv_backward_filter, [y, x, w], [w]),
    }[direction]
    inputs = [channels_last(g, shape, dtype) for shape in shapes[:2]]
    g.output(method(*inputs, *extra, **geometry), dtype)
    configs = g.configs(profile=profile) + g.configs("fallback", profile=profile)
    assert [tensor.shape for tensor in configs[0].build().tensors] == shapes


def test_a_configuration_is_made_again_from_its_name(profile):
    for proposed in convolution().configs(profile=profile)[:4]:
        named = convolution().config(proposed.name, profile=profile)
        assert named.notes == proposed.notes
        assert as_built(named.build())["engine"] == as_built(proposed.build())["engine"]


@pytest.mark.parametrize(
    ("name", "error"),
    [("fastest", ArgumentError), ("eng9999", UnsupportedError), ("eng0_k999=1", UnsupportedError)],
)
def test_a_name_that_is_no_configuration_is_refused(profile, name, error):
    with pytest.raises(error):
        convolution().config(name, profile=profile)


def test_a_fusion_takes_pointers_in_the_order_declared(profile):
    g = cudnn.Graph()
    bias, x, w = (channels_last(g, shape) for shape in ((1, 32, 1, 1), X, W))
    y = g.conv(x, w)
    residual = channels_last(g, Y)
    y = g.pointwise("add", g.pointwise("add", y, residual), bias)
    y = g.output(g.pointwise("relu_fwd", y), "float16")
    assert g.configs(profile=profile)[0].build().tensors == (bias, x, w, residual, y)


@pytest.mark.parametrize(
    ("shape", "strides", "expected"),
    [
        ((2, 3, 5, 5), (75, 25, 5, 1), (100, 25, 5, 1)),
        ((2, 3, 5, 5), (75, 1, 15, 3), (100, 1, 20, 4)),
        ((2, 1, 5, 5), (25, 25, 5, 1), (100, 25, 5, 1)),
        ((2, 1, 5, 5), (25, 1, 5, 1), (100, 1, 20, 4)),
        ((2, 3, 5, 5), (400, 1, 80, 8), (100, 1, 20, 4)),
        ((2, 3, 5, 5), (1, 2, 6, 30), (1, 2, 8, 40)),
    ],
)
def test_a_result_is_virtual_and_packed_in_the_order_of_its_input(shape, strides, expected):
    g = cudnn.Graph()
    y = g.conv(g.tensor(shape, "float16", strides), g.tensor((4, shape[1], 1, 1), "float16"))
    assert (y.shape, y.strides, y.dtype, y.virtual) == ((2, 4, 5, 5), expected, "float32", True)


def test_cudnn_accepts_every_pointwise_mode_that_it_has(profile, library):
    modes = {m.name.removeprefix("CUDNN_POINTWISE_").lower() for m in api.cudnnPointwiseMode_t}
    accepted = set()
    for mode in modes:
        g = cudnn.Graph()
        count = len(cudnn._graph._pointwise_ports(mode)) - 1
        inputs = [g.tensor((2, 8, 4, 4), "float32") for _ in range(count)]
        try:
            g.output(g.pointwise(mode, *inputs, **({"axis": 1} if mode == "gen_index" else {})))
            g.configs("fallback", profile=profile)
        except (CudnnError, UnsupportedError):
            continue
        accepted.add(mode)
    assert modes - accepted <= ({"floor_mod"} if library.version < api.CUDNN_VERSION else set())


def test_cudnn_accepts_matmul_scalars_attributes_and_reduction(profile):
    g = cudnn.Graph()
    c = g.matmul(g.tensor((2, 64, 32), "float16"), g.tensor((1, 32, 16), "float16"))
    c = g.pointwise("mul", g.tensor((1, 1, 1), "float32", by_value=True), c)
    c = g.pointwise("relu_fwd", c, relu_upper_clip=6, dtype="float16")
    total = g.output(g.reduce("add", c, (2, 64, 1)))
    g.configs(profile=profile)
    assert (c.shape, c.strides, c.dtype) == ((2, 64, 16), (1024, 16, 1), "float16")
    assert (total.shape, total.dtype, total.virtual) == ((2, 64, 1), "float32", False)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_cudnn_plans_the_convolution_that_was_described(profile, dtype):
    g = cudnn.Graph(dtype)
    x, w = g.tensor(X, dtype), g.tensor(W, dtype)
    g.output(g.conv(x, w, stride=(2, 1), padding=((0, 0), (3, 3)), dilation=(1, 2), flip=True))
    (node,) = as_built(g.configs(profile=profile)[0].build())["operationGraph"]["nodes"]
    assert (node["alpha"], node["beta"], node["mode"]) == (1, 0, "CUDNN_CONVOLUTION")
    assert (node["stride"], node["pad"], node["dilation"]) == ([2, 1], [0, 3], [1, 2])


def test_any_backend_operation_can_be_added(profile):
    g = cudnn.Graph()
    x, w = g.tensor(X, "float32"), g.tensor(W, "float32")
    y = g.virtual(Y)
    settings = cudnn.Descriptor(
        "convolution",
        comp_type=cudnn.data_type("float32"),
        conv_mode=api.cudnnConvolutionMode_t.CUDNN_CROSS_CORRELATION,
        spatial_dims=2,
        **dict.fromkeys(("pre_paddings", "post_paddings"), (0, 0)),
        **dict.fromkeys(("dilations", "filter_strides"), (1, 1)),
    ).finalize()
    one, zero = ctypes.c_float(1), ctypes.c_float(0)
    g.operation("convolution_forward", x=x, w=w, y=y, conv_desc=settings, alpha=one, beta=zero)
    g.output(y)
    same = cudnn.Graph()
    same.output(same.conv(same.tensor(X, "float32"), same.tensor(W, "float32")))
    ours, theirs = (as_built(graph.configs(profile=profile)[0].build()) for graph in (g, same))
    assert ours == theirs


@pytest.mark.parametrize("mode", ["a", "b", "fallback"])
def test_names_are_distinct_and_repeat(profile, mode):
    names, again = ([c.name for c in convolution().configs(mode, profile=profile)] for _ in "12")
    assert names == again
    assert len(set(names)) == len(names) > 1
    assert all(re.fullmatch(r"eng\d+(_k\d+=-?\d+)*", name) for name in names)


def test_notes_tell_tensor_core_engines_from_the_rest(profile):
    g = convolution("float32")
    configs = g.configs(profile=profile) + g.configs("fallback", profile=profile)
    assert {"tensor_core" in config.notes for config in configs} == {True, False}


def test_a_graph_that_no_engine_runs_has_no_configs(profile):
    assert convolution("int64").configs(profile=profile) == []


@pytest.mark.parametrize(
    ("status", "raised"),
    [(2000, CudnnError), (3000, UnsupportedError), (3007, UnsupportedError), (4001, CudnnError)],
)
def test_only_not_supported_statuses_decline(status, raised):
    with pytest.raises(raised, match="the reason"), _plan.declining():
        raise CudnnError("cudnnBackendFinalize", status, "the reason")


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda g, x: g.tensor(X, "half"), "choose from bfloat16"),
        (lambda g, x: g.tensor(X, "float32", (1, 1)), "do not match shape"),
        (lambda g, x: g.tensor((0, 3), "float32"), "an element"),
        (lambda g, x: g.conv(x, g.tensor(W, "float32"), stride=(1,)), "do not describe"),
        (lambda g, x: g.conv(x, g.tensor((32, 5, 3, 3), "float32")), "no groups"),
        (lambda g, x: g.conv_backward_filter(x, x, W), r"gives \(4, 32, 7, 7\)"),
        (lambda g, x: g.matmul(x, g.tensor(W, "float32")), "cannot multiply"),
        (lambda g, x: g.pointwise("relu", x), "relu_fwd"),
        (lambda g, x: g.pointwise("exp", x, x), "takes 1 inputs, not 2"),
        (lambda g, x: g.pointwise("relu_fwd", x, clip=6), "relu_upper_clip"),
        (lambda g, x: g.pointwise("add", x, g.tensor((16,), "float32")), "one rank"),
        (lambda g, x: g.pointwise("exp", cudnn.Graph().tensor(X, "float32")), "another graph"),
        (lambda g, x: g.reduce("add", x, (4, 2, 1, 1)), "equal or 1"),
        (lambda g, x: g.output(x), "already an input"),
        (lambda g, x: g.configs(), "writes nothing"),
    ],
)
def test_a_mistake_is_named(mistake, message):
    g = cudnn.Graph()
    with pytest.raises(ArgumentError, match=message):
        mistake(g, g.tensor(X, "float32"))


@pytest.mark.parametrize(
    ("pointers", "message"),
    [((256, 512), "takes 3 pointers"), ((256, 0, 512), "0x0 is null"), ((256, 512, 8), "aligned")],
)
def test_bad_pointers_are_refused_before_any_launch(plan, pointers, message):
    with pytest.raises(ArgumentError, match=message):
        plan.execute(pointers, 1024, 0)


def test_a_missing_workspace_is_refused_before_any_launch(profile):
    plans = (config.build() for config in convolution().configs("fallback", profile=profile))
    plan = next(plan for plan in plans if plan.workspace_size)
    with pytest.raises(ArgumentError, match=f"workspace of {plan.workspace_size} bytes"):
        plan.execute((256, 512, 768), 0, 0)


def test_variant_packs_are_bounded_and_the_oldest_are_destroyed(plan):
    destroyed, destroy = [], plan._destroy
    plan._destroy = lambda pack: (destroyed.append(pack), destroy(pack))
    packs = [plan._pack((256 * step, 2**40, 512, 4096)) for step in range(1, 500)]
    assert len(plan._packs) == _plan._PACKS_KEPT
    assert destroyed + list(plan._packs.values()) == packs
