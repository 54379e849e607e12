import itertools

import numpy as np
import pytest
from hypothesis import given

import anydnn as dnn
from anydnn.arrays.dtypes import BFLOAT16, FLOAT32
from anydnn.arrays.host import LiveData
from tests import formulas
from tests.cases import BLENDS, draws, examples
from tests.reference import Kinked, check, torch
from tests.samples import (
    DTYPES,
    FORMS,
    assert_close,
    assert_equal,
    channels_last,
    on,
    random,
    row_major,
    sliced,
    values,
)

F = torch.nn.functional


def first(tensor, layout, skipped=0):
    """With the channels where PyTorch has them. `skipped` leading axes are missing."""
    is_last = layout == "channels_last" and tensor is not None
    return tensor.movedim(-1, min(1 - skipped, tensor.ndim - 1)) if is_last else tensor


def finished(z, layout, residual=None, activation=None, coef=None):
    z = z.movedim(1, -1) if layout == "channels_last" else z
    z = z if residual is None else z + residual
    y = formulas.activation(z, activation, coef)
    if activation not in ("relu", "clipped_relu", "leaky_relu", "elu") or not z.numel():
        return y
    distance = z.abs()
    if activation == "clipped_relu":
        distance = torch.minimum(distance, (z - (coef or 6)).abs())
    return Kinked(y, distance / z.abs().max().clamp(min=1))


def batch_norm(
    x,
    scale=None,
    bias=None,
    running_mean=None,
    running_var=None,
    training=False,
    eps=1e-5,
    per_activation=False,
    layout=None,
    **epilogue,
):
    x = first(x, layout)
    small = [running_mean, running_var, scale, bias]
    small = [None if p is None else first(p, layout, 1).flatten() for p in small]
    running = [None if p is None else p.detach() for p in small[:2]]
    z = F.batch_norm(x.flatten(1) if per_activation else x, *running, None, None, training, 0, eps)
    z = affine(z, *small[2:]).reshape(x.shape)
    return finished(z, layout, **epilogue)


def affine(z, scale, bias):
    z = z.movedim(1, -1)
    return (z * (1 if scale is None else scale) + (0 if bias is None else bias)).movedim(-1, 1)


def group_norm(x, scale=None, bias=None, groups=None, eps=1e-5, layout=None, **epilogue):
    x = first(x, layout)
    z = torch.group_norm(x.contiguous(), groups or x.shape[1], None, None, eps)
    return finished(affine(z, scale, bias), layout, **epilogue)


def over_axes(function):
    def reference(x, scale=None, bias=None, axis=-1, eps=1e-5):
        axes = sorted(a % x.ndim for a in np.atleast_1d(axis).tolist())
        last = list(range(-len(axes), 0))
        z = function(x.movedim(axes, last), [x.shape[a] for a in axes], scale, eps=eps)
        return (z if bias is None else z + bias).movedim(last, axes)

    return reference


REFERENCES = {
    dnn.batch_norm: batch_norm,
    dnn.layer_norm: over_axes(F.layer_norm),
    dnn.rms_norm: over_axes(F.rms_norm),
    dnn.group_norm: group_norm,
    dnn.instance_norm: group_norm,
}


def parameters(shape, dtype, names=("scale", "bias")):
    return {name: random(shape, dtype) for name in names}


def running(shape, dtype):
    variance = (0.5 + np.abs(random(shape))).astype(dtype)
    return {"running_mean": random(shape, dtype), "running_var": variance}


def some(draw, names):
    return draw.one_of(names, names, [name for name in names if draw.one_of(False, True)])


def check_drawn(draw, op, arrays, has_layout=True, **keywords):
    """In drawn forms, and for some of the gradients."""
    last = has_layout and draw.one_of(False, False, True)
    if last:
        rank = arrays["x"].ndim
        arrays = {n: np.moveaxis(a, int(a.ndim == rank), -1) for n, a in arrays.items()}
        keywords["layout"] = "channels_last"
    shared = draw.one_of(row_major, channels_last, None)
    arrays = {name: (shared or draw.one_of(*FORMS))(a) for name, a in arrays.items()}
    form = None if shared else draw.one_of(*FORMS)
    wrt = some(draw, [name for name in arrays if not name.startswith("running")])
    check(op, REFERENCES[op], arrays, wrt=wrt, form=form, eps=draw.one_of(1e-5, 0.1), **keywords)


def image(draw, channels, least_rank=0):
    rank = draw.between(least_rank, 3)
    return (draw.between(5, 9), channels, *draw.spatial((3,) * rank if rank else (1,))[:rank])


def wider(draw, dtype):
    return draw.one_of(dtype, np.promote_types(dtype, np.float32))


@examples(30)
@given(draw=draws())
def test_batch_norm_in_any_form(draw):
    dtype = draw.one_of(*DTYPES)
    shape = image(draw, draw.one_of(1, 3, 8, 20))
    training, per_activation = draw.one_of(True, True, False), draw.one_of(False, False, True)
    small = shape[1:] if per_activation else shape[1:2]
    arrays = {"x": random(shape, dtype)}
    arrays |= parameters(small, wider(draw, dtype), some(draw, ["scale", "bias"]))
    arrays |= {} if training else running(small, wider(draw, dtype))
    arrays |= draw.one_of({}, {"residual": random(shape, dtype)})
    keywords = {"training": training, "per_activation": per_activation, **draw.activation()}
    check_drawn(draw, dnn.batch_norm, arrays, **keywords)


@examples(30)
@given(draw=draws())
def test_group_and_instance_norm_in_any_form(draw):
    dtype = draw.one_of(*DTYPES)
    groups, size = draw.one_of(1, 2, 3, 8), draw.one_of(None, 4, 5, 8)
    shape = image(draw, groups * (size or 1), least_rank=not size)
    arrays = {"x": random(shape, dtype)}
    arrays |= parameters(shape[1], wider(draw, dtype), some(draw, ["scale", "bias"]))
    if size:
        check_drawn(draw, dnn.group_norm, arrays, groups=groups, **draw.activation())
    else:
        check_drawn(draw, dnn.instance_norm, arrays, **draw.activation())


@examples(30)
@given(draw=draws())
def test_layer_and_rms_norm_in_any_form(draw):
    dtype = draw.one_of(*DTYPES)
    shape = draw.each(draw.between(1, 4), 4, 5, 8, 12)
    some_axes = tuple(a for a in range(len(shape)) if draw.one_of(False, True))
    axes = draw.one_of((len(shape) - 1,), some_axes or (0,))
    op, names = draw.one_of((dnn.layer_norm, ["scale", "bias"]), (dnn.rms_norm, ["scale"]))
    arrays = {"x": random(shape, dtype)}
    arrays |= parameters([shape[a] for a in axes], wider(draw, dtype), some(draw, names))
    check_drawn(draw, op, arrays, has_layout=False, axis=axes)


@pytest.mark.parametrize("form", [row_major, channels_last])
@pytest.mark.parametrize(
    "shape", [(16, 16, 32, 40), (400, 24, 7, 7), (40, 3, 40, 40), (9000, 40)], ids=str
)
@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT32], ids=str)
def test_batch_norm_of_many_values_with_residual_and_relu(shape, form, dtype):
    arrays = {name: form(random(shape, dtype)) for name in ("x", "residual")}
    arrays |= parameters(shape[1], np.float32)
    check(dnn.batch_norm, batch_norm, arrays, training=True, activation="relu")


@pytest.mark.parametrize("form", [row_major, channels_last])
def test_batch_norm_in_one_two_and_three_launches(form, gpu):
    arrays = {"x": form(random((9, 40, 30, 28), np.float16)), **parameters(40, np.float32)}
    engines = [(gpu, f"kernels:{name}") for name in ("whole", "two_pass", "split")]
    check(dnn.batch_norm, batch_norm, arrays, training=True, on=engines)


@pytest.mark.parametrize("form", [row_major, channels_last])
@pytest.mark.parametrize(
    ("op", "keywords"),
    [(dnn.instance_norm, {"activation": "swish"}), (dnn.layer_norm, {"axis": 1})],
)
def test_many_groups_share_few_parameters(op, keywords, form):
    arrays = {"x": form(random((150, 8, 20, 12))), **parameters(8, np.float32)}
    check(op, REFERENCES[op], arrays, **keywords)


@pytest.mark.parametrize("form", FORMS)
def test_relu_after_a_residual_takes_gradients_in_any_form(form):
    arrays = {name: channels_last(random((4, 16, 6, 5), np.float16)) for name in ("x", "residual")}
    arrays |= running(16, np.float16)
    check(dnn.batch_norm, batch_norm, arrays, wrt=["x", "residual"], form=form, activation="relu")


@pytest.mark.parametrize("form", [row_major, channels_last])
@pytest.mark.parametrize(
    ("op", "shape", "small", "keywords"),
    [
        (dnn.batch_norm, (40, 8, 36, 32), 8, {"activation": "leaky_relu"}),
        (dnn.group_norm, (2, 24, 90, 96), 24, {"groups": 2, "activation": "swish"}),
        (dnn.instance_norm, (2, 8, 200, 200), 8, {}),
        (dnn.layer_norm, (2, 8, 100, 96), (8, 100, 96), {"axis": (1, 2, 3)}),
        (dnn.layer_norm, (2, 40, 50, 64), 40, {"axis": 1}),
    ],
    ids=["inference", "group", "instance", "layer-image", "layer-channels"],
)
def test_large_groups(op, shape, small, keywords, form):
    arrays = {"x": form(random(shape)), **parameters(small, np.float32)}
    wrt = list(arrays)
    arrays |= running(small, np.float32) if op is dnn.batch_norm else {}
    check(op, REFERENCES[op], arrays, wrt=wrt, **keywords)


@pytest.mark.parametrize(
    "shape", [(5000, 24), (300, 768), (700, 1001), (9, 5120), (600, 4267), (40, 20000)], ids=str
)
@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT32], ids=str)
def test_rows_of_any_length(shape, dtype):
    arrays = {"x": random(shape, dtype), **parameters(shape[1], dtype)}
    check(dnn.layer_norm, REFERENCES[dnn.layer_norm], arrays)


CASES = {
    "batch": (dnn.batch_norm, {"training": True}),
    "layer": (dnn.layer_norm, {"axis": 1}),
    "group": (dnn.group_norm, {"groups": 2}),
    "instance": (dnn.instance_norm, {}),
}
each_op = pytest.mark.parametrize(("op", "keywords"), CASES.values(), ids=CASES)


@each_op
def test_no_workspace_is_needed(op, keywords):
    arrays = {"x": channels_last(random((2, 8, 128, 160))), **parameters(8, np.float32)}
    with dnn.options(workspace_limit=0):
        check(op, REFERENCES[op], arrays, **keywords)


@each_op
@pytest.mark.parametrize("form", [row_major, channels_last])
@pytest.mark.parametrize("shape", [(8, 4, 16, 16), (2, 4, 256, 256)], ids=str)
def test_the_variance_does_not_cancel(op, keywords, shape, form, device):
    signs = 1 - 2 * (np.indices(shape).sum(0) % 2)
    y = op(on(device, form(np.float32(10000 + signs))), **keywords)
    np.testing.assert_allclose(values(y), signs, atol=0.002)


@each_op
@pytest.mark.parametrize("form", [row_major, channels_last])
def test_a_constant_gives_zeros(op, keywords, form, device):
    x = form(np.full((3, 6, 7, 11), 9999.1, np.float32))
    assert_equal(op(on(device, x), **keywords), np.zeros(x.shape))


@pytest.mark.parametrize("form", [row_major, channels_last])
def test_the_first_values_may_be_far_from_the_rest(form):
    x = random((64, 2, 128, 128), scale=0.01)
    x[:4] += 100
    x[0, :, 0, 0] = -1000
    check(dnn.batch_norm, batch_norm, {"x": form(x)}, wrt=(), training=True)


@each_op
def test_nan_stays_within_its_group(op, keywords, device):
    x = random((3, 4, 8))
    x[1, 2, 5] = np.nan
    assert_close(op(on(device, x), **keywords), REFERENCES[op](torch.tensor(values(x)), **keywords))


def test_fused_relu_keeps_nan(device):
    x, mean, var = on(device, [[np.nan], [-1], [2]], [0], [1])
    y = dnn.batch_norm(x, running_mean=mean, running_var=var, eps=0, activation="relu")
    assert_close(y, [[np.nan], [0], [2]])


@each_op
def test_in_place(op, keywords, device):
    x = on(device, channels_last(random((4, 8, 6, 6))))
    expected = values(op(x, **keywords))
    assert_equal(op(x, **keywords, out=x), expected)


def test_the_result_may_replace_the_residual(device):
    x, residual = on(device, random((4, 8, 6)), random((4, 8, 6)))
    expected = values(dnn.batch_norm(x, training=True, residual=residual))
    assert_equal(dnn.batch_norm(x, training=True, residual=residual, out=residual), expected)


@each_op
@pytest.mark.parametrize("blend", BLENDS[::2], ids=str)
def test_gradients_blend(op, keywords, blend, device):
    arrays = {"x": channels_last(random((4, 8, 6))), **parameters(8, np.float32)}
    arrays |= {"residual": channels_last(random((4, 8, 6)))} if op is dnn.batch_norm else {}
    _, backward = dnn.vjp(op, **{name: on(device, a) for name, a in arrays.items()}, **keywords)
    dy, (alpha, beta) = on(device, channels_last(random((4, 8, 6)))), blend
    out = {name: on(device, a) for name, a in arrays.items() if name != "bias"}
    blended = backward(dy, out=out, alpha=alpha, beta=beta)
    for name, gradient in backward(dy).items():
        assert_close(blended[name], alpha * values(gradient) + beta * (name in out) * arrays[name])


@each_op
def test_runs_give_the_same_bits(op, keywords, gpu):
    x, dy = (on(gpu, channels_last(random((8, 8, 64, 64)))) for _ in range(2))
    scale = on(gpu, random(8))

    def run():
        y, backward = dnn.vjp(op, x, scale, **keywords)
        return [dnn.to_numpy(a).tobytes() for a in (y, *backward(dy).values())]

    assert run() == run() == run()


@each_op
@pytest.mark.parametrize("shape", [(0, 4, 3), (2, 4, 0), (2, 0, 3)], ids=str)
def test_empty(op, keywords, shape, device):
    x, scale, bias = on(device, random(shape), random(shape[1]), random(shape[1]))
    y, backward = dnn.vjp(op, x, scale, bias, **keywords)
    gradients = backward(y)
    assert y.shape == gradients["x"].shape == shape
    assert_equal(gradients["scale"], np.zeros(shape[1]))
    assert_equal(gradients["bias"], np.zeros(shape[1]))


def train(x, mean, var, **keywords):
    return dnn.batch_norm(x, running_mean=mean, running_var=var, training=True, **keywords)


def test_an_empty_batch_leaves_the_running_statistics(device):
    x, mean, var = on(device, np.zeros((0, 2, 3), np.float32), [1, 2], [3, 4])
    train(x, mean, var)
    assert_equal(mean, [1, 2])
    assert_equal(var, [3, 4])


def test_momentum_weights_the_new_value_and_the_variance_is_unbiased(device, cache_folder):
    x, mean, var = on(device, [[1], [2], [3], [4]], [7], [9])
    with dnn.options(tune=True):
        train(x, mean, var, momentum=0.5)
    assert_close(mean, [4.75])
    train(x, mean, var, momentum=1)
    assert_close(mean, [2.5])
    assert_close(var, [5 / 3])


@pytest.mark.parametrize("shape", [(6, 8, 5), (6, 8, 8000)], ids=str)
@pytest.mark.parametrize("form", [row_major, sliced])
def test_running_statistics_are_pytorchs(shape, form, dtype, device):
    x, kept = channels_last(random(shape, dtype)), running(8, dtype)
    expected = [torch.tensor(values(a)) for a in kept.values()]
    F.batch_norm(torch.tensor(values(x)), *expected, training=True, momentum=0.3)
    placed = on(device, *map(form, kept.values()))
    train(on(device, x), *placed, momentum=0.3)
    for actual, wanted in zip(placed, expected, strict=True):
        assert_close(actual, wanted)


def test_a_new_momentum_needs_no_new_plan(device):
    x, mean, var = on(device, [[1], [3]], [0], [1])
    run = dnn.plan(dnn.batch_norm, x, running_mean=mean, running_var=var, training=True)
    assert_equal(mean, [0])
    run(x, running_mean=mean, running_var=var)
    assert_close(mean, [0.2])
    plans = dnn.cache.info().size
    train(x, mean, var, momentum=0.5)
    assert_close(mean, [1.1])
    assert dnn.cache.info().size == plans


@pytest.mark.parametrize("source", ["number", "array", "live"])
def test_each_replay_moves_the_running_statistics(source, device):
    x, mean, var, weight = on(device, [[0], [0]], [0], [1], [0.5])
    counter = itertools.count(1)

    def step(x):
        live = LiveData(lambda: 1 / next(counter), 1, np.dtype(np.float64))
        return train(x, mean, var, momentum={"number": 0.5, "array": weight, "live": live}[source])

    captured = dnn.capture(step, x)
    assert_equal(mean, [0])
    for value in (8, 4, 12):
        captured(on(device, [[value - 1], [value + 1]]))
    assert_close(mean, [8])
    assert_close(var, [2 if source == "live" else 1.875])


@pytest.mark.parametrize("shape", [(70000, 1, 2), (2, 70000, 2)], ids=str)
def test_over_65535_along_an_axis(shape):
    x = random(shape) + np.float32([3, -3])
    check(dnn.batch_norm, batch_norm, {"x": x}, training=True)


@pytest.mark.cpu
@pytest.mark.parametrize("step", [1, 2])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_long_row_of_equal_values_does_not_drift(dtype, step):
    x = np.repeat(1 + abs(random((100, 1), dtype)), 8000 * step, axis=1)[:, ::step]
    with dnn.options(engine="numpy"):
        assert_close(dnn.rms_norm(x, eps=0), np.ones(x.shape))


@pytest.mark.parametrize(
    ("op", "keywords", "message"),
    [
        (dnn.batch_norm, {}, "needs running_mean and running_var, or training=True"),
        (dnn.batch_norm, {"running_var": np.ones(4)}, "go together"),
        (dnn.batch_norm, {"training": "yes"}, "training must be True or False"),
        (dnn.batch_norm, {"momentum": None}, "momentum must be a finite number"),
        (dnn.batch_norm, {"momentum": 1.5}, r"momentum must lie in \[0, 1\]"),
        (dnn.batch_norm, {"scale": np.ones(3)}, r"scale must have shape \(4,\)"),
        (dnn.batch_norm, {"bias": np.ones(4), "per_activation": True}, r"shape \(4, 3\)"),
        (dnn.batch_norm, {"residual": np.ones((1, 4, 3))}, "residual must have shape"),
        (dnn.batch_norm, {"x": np.ones(4)}, "0 to 3 spatial axes"),
        (dnn.batch_norm, {"x": np.ones((2, 4), int)}, "x has dtype int64"),
        (dnn.layer_norm, {"scale": np.ones(3, np.float32)}, "convert scale to float64"),
        (dnn.layer_norm, {"axis": 3}, "axis must lie in"),
        (dnn.rms_norm, {"scale": np.ones(4), "axis": (1, 2)}, r"shape \(4, 3\)"),
        (dnn.rms_norm, {"eps": -1}, "eps must not be negative"),
        (dnn.group_norm, {"groups": 3}, "groups must divide the 4 channels"),
        (dnn.group_norm, {"groups": 0}, "groups must be at least 1"),
        (dnn.instance_norm, {"layout": "NHWC"}, "layout must be one of"),
    ],
)
def test_bad_input(op, keywords, message):
    with pytest.raises(dnn.Error, match=f"{op.__name__}: .*{message}"):
        op(**{"x": np.ones((2, 4, 3))} | keywords)


def test_refused_training_writes_nothing(device):
    x, mean, var = on(device, [[1, 2]], [3, 4], [5, 6])
    with pytest.raises(dnn.ArgumentError, match="more than one value for each statistic"):
        train(x, mean, var)
    with pytest.raises(dnn.ArgumentError, match="running_mean overlaps running_var"):
        train(on(device, [[1, 2], [3, 4]]), mean, mean)
    assert_equal(mean, [3, 4])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU, and PyTorch for it")
@pytest.mark.parametrize(
    ("op", "keywords"), [CASES["batch"], CASES["layer"]], ids=["batch", "layer"]
)
def test_over_two_to_the_31_elements(op, keywords):
    tile = torch.randn((1024, 64), dtype=torch.float16, device="cuda")
    x = tile.repeat((1 << 15) + 1, 1)
    y, backward = dnn.vjp(op, x, **keywords)
    small, small_backward = dnn.vjp(op, tile, **keywords)
    assert_close(y[-1024:], values(small))
    dy = tile.flip(1).contiguous()
    y.view(-1, *dy.shape).copy_(dy)
    assert_close(backward(y)["x"][-1024:], values(small_backward(dy)["x"]))


def test_one_infinity_leaves_the_rest_of_an_rms_norm_zero(device):
    y = dnn.to_numpy(dnn.rms_norm(dnn.to_device(np.array([[np.inf, 1], [2, 3]]), device), axis=0))
    np.testing.assert_array_equal(y[:, 0], [np.nan, 0])
