"""Faults that users of other cuDNN interfaces have met, each with its right result."""

import numpy as np
import pytest

import anydnn as dnn
from tests import formulas
from tests.cases import filters
from tests.reference import check
from tests.samples import (
    Placed,
    assert_close,
    assert_equal,
    channels_last,
    misaligned,
    on,
    random,
    row_major,
    values,
)

both_orders = pytest.mark.parametrize("form", [row_major, channels_last])


@both_orders
@pytest.mark.parametrize("activation", [None, "relu"])
def test_float32_convolution_is_not_tf32(form, activation, device):
    image = form(np.full((8, 64, 32, 32), 2049, np.float32))
    x, w = on(device, image, np.eye(64, dtype=np.float32).reshape(64, 64, 1, 1))
    y, backward = dnn.vjp(dnn.conv, x, w, activation=activation, wrt="x")
    assert_equal(y, image)
    assert_equal(backward(x)["x"], image)


def test_float32_dense_is_not_tf32(device):
    x = np.full((256, 64), 2049, np.float32)
    assert_equal(dnn.dense(*on(device, x, np.eye(64, dtype=np.float32))), x)


def test_a_flipped_view(anywhere):
    x = np.array([[[1, 2, 3, 4, 5]]], np.float32)[..., ::-1]
    assert_equal(dnn.conv(*on(anywhere, x, [[[1, 10]]])), [[[45, 34, 23, 12]]])


def test_relu_keeps_nan_alone_and_fused(anywhere, dtype):
    x, w, rows, bias = on(anywhere, [[[np.nan, -1, 2]]], [[[1]]], [[1]], [0], dtype=dtype)
    expected = [[[np.nan, 0, 2]]]
    assert_equal(dnn.activation(x, "relu"), expected)
    assert_equal(dnn.conv(x, w, bias, activation="relu"), expected)
    assert_equal(dnn.conv_transpose(x, w, bias, activation="relu"), expected)
    assert_equal(dnn.dense(x.reshape(3, 1), rows, bias, activation="relu"), [[np.nan], [0], [2]])


def test_max_pool_keeps_nan(device, dtype):
    assert_equal(
        dnn.max_pool(on(device, [[[[1, np.nan], [3, 2]]]], dtype=dtype), 2), [[[[np.nan]]]]
    )


@both_orders
def test_padding_never_wins_a_maximum(form, device):
    x = form(np.full((2, 8, 5, 5), -5, np.float32))
    assert_equal(dnn.max_pool(on(device, x), 3, stride=1, padding=1), x)


def test_softmax_does_not_overflow(device, dtype):
    x = on(device, [[1000, 1000], [0, -np.inf]], dtype=dtype)
    assert_equal(dnn.softmax(x), [[0.5, 0.5], [1, 0]])


def test_ceil_mode(device):
    x = on(device, [[[1, 2, 3, 4, 5]]])
    assert_equal(dnn.max_pool(x, 2, stride=2, padding=1, ceil_mode=True), [[[1, 3, 5]]])
    assert_equal(dnn.avg_pool(x, 2, stride=2, ceil_mode=True), [[[1.5, 3.5, 5]]])


def test_an_empty_batch(device):
    x, w, bias = on(device, random((0, 3, 3, 3)), random((3, 3, 3, 3)), random(3))
    y, backward = dnn.vjp(dnn.conv, x, w, bias, activation="relu")
    assert y.shape == (0, 3, 1, 1)
    dw, db = on(device, np.full(w.shape, np.nan, np.float32), [np.nan] * 3)
    assert backward(y, out={"w": dw, "bias": db})["x"].shape == x.shape
    assert_equal(dw, np.zeros(w.shape))
    assert_equal(db, np.zeros(3))


@pytest.mark.parametrize(
    ("name", "shapes", "keywords"),
    [
        ("conv_transpose", {"x": (0, 3, 4), "w": (3, 2, 2), "bias": (2,)}, {"blend": (2, 0.5)}),
        ("dense", {"x": (0, 4), "w": (3, 4), "bias": (3,)}, {}),
        ("dense", {"x": (2, 0), "w": (3, 0), "bias": (3,)}, {"activation": "tanh"}),
        ("dense", {"x": (2, 4), "w": (0, 4)}, {}),
        ("max_pool", {"x": (0, 3, 4)}, {"window": 2}),
        ("avg_pool", {"x": (0, 3, 4)}, {"window": 2}),
        ("pad", {"x": (2, 3, 0)}, {"padding": 2}),
        ("activation", {"x": (3, 0)}, {"kind": "gelu"}),
        ("softmax", {"x": (0, 3)}, {}),
    ],
)
def test_other_empty_arrays(name, shapes, keywords):
    arrays = {key: random(shape) for key, shape in shapes.items()}
    check(getattr(dnn, name), getattr(formulas, name), arrays, **keywords)


@pytest.mark.parametrize("strides", [(3, 1, 1, 1), (3, 1, 0, 0), (3, 1, 999, 7)], ids=str)
def test_strides_of_axes_of_size_one_do_not_matter(strides, anywhere):
    numbers = np.arange(6, dtype=np.float32)
    x = on(
        anywhere, np.lib.stride_tricks.as_strided(numbers, (2, 3, 1, 1), np.multiply(strides, 4))
    )
    assert_equal(dnn.conv(x, x), np.reshape([[5, 14], [14, 50]], (2, 2, 1, 1)))


@pytest.mark.parametrize("name", ["x", "w", "bias", "residual", "out"])
def test_a_misaligned_operand_after_an_aligned_call(name, device):
    arrays = {key: random((2, 8, 16, 16), np.float16) for key in ("x", "residual", "out")}
    arrays |= {"w": filters((8, 8, 3, 3), np.float16), "bias": random(8, np.float16)}
    results = []
    for changed in ({}, {name: misaligned(arrays[name])}):
        placed = {key: Placed(a, device) for key, a in (arrays | changed).items()}
        dnn.conv(**{key: p.array for key, p in placed.items()}, padding=1)
        results.append(placed["out"].read())
    assert_close(*results)


def test_uneven_padding(anywhere):
    ones = on(anywhere, np.ones((1, 1, 3, 3), np.float32))
    assert_close(dnn.conv(ones, ones, padding=[(1, 0), (1, 0)]), [[[[4, 6], [6, 9]]]])


def test_output_padding(anywhere):
    x, w = on(anywhere, [[[1, 2, 3]]], [[[1, 10, 100]]])
    y = dnn.conv_transpose(x, w, stride=2, padding=1, output_padding=1)
    assert_equal(y, [[[10, 102, 20, 203, 30, 300]]])


@pytest.mark.parametrize(
    ("op", "others"),
    [
        (dnn.conv, [(4, 4, 3, 3)]),
        (dnn.conv_transpose, [(4, 4, 3, 3)]),
        (dnn.dense, [(3, 6)]),
        (dnn.max_pool, [2]),
        (dnn.avg_pool, [2]),
        (dnn.pad, [1]),
        (dnn.activation, ["gelu"]),
        (dnn.log_softmax, []),
    ],
)
def test_a_gradient_with_all_strides_zero(op, others, device):
    others = [on(device, random(other)) if isinstance(other, tuple) else other for other in others]
    y, backward = dnn.vjp(op, on(device, random((2, 4, 6, 6))), *others)
    dy = np.broadcast_to(np.float32(1.5), y.shape)
    expected = backward(on(device, dy.copy()))
    for name, grad in backward(on(device, dy)).items():
        assert_close(grad, values(expected[name]))


@pytest.mark.parametrize("shape", [(70000, 1, 2), (1, 70000, 2), (1, 1, 70000, 2)], ids=str)
@pytest.mark.parametrize(
    ("name", "keywords"),
    [
        ("conv", {}),
        ("max_pool", {"window": 2}),
        ("avg_pool", {"window": 2}),
        ("pad", {"padding": 1, "mode": "reflect"}),
        ("softmax", {}),
    ],
)
def test_over_65535_along_an_axis(name, keywords, shape):
    # Small whole numbers make the forward sums exact, however long.
    arrays = {"x": random(shape, np.float64).round()}
    if name == "conv":
        arrays["w"] = random((1, shape[1], *[2] * (len(shape) - 2)), np.float64).round()
    check(getattr(dnn, name), getattr(formulas, name), arrays, **keywords)


@both_orders
def test_16_bit_sums_accumulate_in_float32(form, anywhere):
    """Counting in float16 stops at 2048."""
    wide, tall = on(anywhere, *(form(np.ones(s, "f2")) for s in [(8, 512, 3, 3), (1, 8, 64, 72)]))
    assert_equal(dnn.conv(wide, wide), np.full((8, 8, 1, 1), 4608))
    assert_equal(dnn.conv_backward_filter(tall, tall, (8, 8, 1, 1)), np.full((8, 8, 1, 1), 4608))
    assert_equal(dnn.conv_backward_bias(tall), np.full(8, 4608))
    assert_equal(dnn.avg_pool(tall, (64, 72)), np.ones((1, 8, 1, 1)))


@pytest.mark.parametrize("far", [2**15 - 1, 2**30, 2**31 - 1, 2**32 + 1])
@pytest.mark.parametrize("step", ["stride", "dilation"])
def test_steps_and_padding_near_the_end_of_32_bits(step, far, gpu):
    x, w = (channels_last(random(shape, np.float16)) for shape in [(2, 8, 5, 5), (8, 8, 3, 3)])
    found = []
    for device in gpu, "cpu":
        y, backward = dnn.vjp(dnn.conv, *on(device, x, w), padding=far, **{step: far})
        found.append([y, *backward(y).values()])
    for actual, expected in zip(*found, strict=True):
        assert_close(actual, values(expected))


def test_tuning_advances_no_generator(device, cache_folder):
    x, generator = on(device, np.ones((8, 64), np.float32)), dnn.Generator(3)
    with dnn.options(tune=True):
        y = dnn.dropout(x[:, ::2], 0.5, rng=generator)
    assert generator.state.tolist() == [3, 1]
    assert_equal(y, values(dnn.dropout(x[:, ::2], 0.5, rng=3)))


@both_orders
def test_a_float32_convolution_with_relu_and_a_float64_dense_layer(form, device):
    arrays = {"x": form(random((2, 8, 9, 9))), "w": form(filters((8, 8, 3, 3), np.float32))}
    check(dnn.conv, formulas.conv, arrays, activation="relu", on=[(device, None)])
    arrays = {"x": random((5, 8), np.float64), "w": random((3, 8), np.float64)}
    check(dnn.dense, formulas.dense, arrays, activation="relu", on=[(device, None)])


def test_a_mask_of_one_row_for_each_batch_is_as_the_expanded_one(device):
    q, mask = random((2, 2, 32, 16), np.float16), random((2, 1, 1, 32)) > -0.5
    found = []
    for given in mask, np.broadcast_to(mask, (2, 2, 32, 32)).copy():
        y, backward = dnn.vjp(dnn.attention, *on(device, q, q, q), mask=on(device, given))
        found.append([y, *backward(on(device, q)).values()])
    for short, expanded in zip(*found, strict=True):
        assert_close(short, values(expanded))


@pytest.mark.cpu
def test_an_lstm_of_65536_steps_on_the_cpu():
    """It forgets, so its last steps are those of a short run."""
    weights, x = dnn.RNNWeights("lstm", 2, 4, rng=0), random((65_536, 1, 2))
    assert_close(dnn.rnn(x, weights)[0][-9:], dnn.rnn(x[-200:], weights)[0][-9:])


def test_an_lstm_with_dropout_repeats_its_bits_in_20_runs_and_2_processes(device, python):
    code = f"""
        import hashlib, pickle, numpy as np, anydnn as dnn
        dnn.configure(deterministic=True)
        weights = dnn.RNNWeights("lstm", 16, 16, layers=2, device={device!r}, rng=0)
        x = dnn.to_device(np.random.default_rng(0).standard_normal((6, 4, 16), "f4"), {device!r})
        generator = dnn.Generator(1)
        dnn.rnn(x, weights, dropout=0.3, rng=generator)
        saved = pickle.dumps(generator)
        for _ in range(20):
            (y, _, _), backward = dnn.vjp(dnn.rnn, x, weights, dropout=0.3, rng=generator)
            both = y, backward((y, None, None))["weights"].flat
            print(hashlib.sha256(b"".join(dnn.to_numpy(a).tobytes() for a in both)).hexdigest())
            generator = pickle.loads(saved)
    """
    digests = python(code).split() + python(code).split()
    assert digests == digests[:1] * 40


def test_no_change_to_a_call_finds_the_plan_of_the_one_before():
    x, w = random((2, 4, 6, 6)), random((4, 4, 3, 3))
    changes = [
        ({}, {}),
        ({"x": channels_last(x)}, {}),
        ({"x": x.swapaxes(2, 3)}, {}),
        ({"w": misaligned(w)}, {}),
        ({"x": x.astype("f8"), "w": w.astype("f8")}, {}),
        ({"w": w[:, :2]}, {"groups": 2}),
        ({"bias": random(4)}, {}),
        ({"residual": random((2, 4, 4, 4))}, {}),
        ({}, {"flip": True}),
        ({}, {"stride": 2}),
        ({}, {"dilation": 2}),
        ({}, {"padding": [(1, 0), (0, 0)]}),
        ({}, {"padding": [(0, 1), (0, 0)]}),
        ({}, {"padding": [(0, 1), (0, 0)], "padding_mode": "circular"}),
        ({}, {"activation": "leaky_relu", "coef": -1}),
        ({}, {"activation": "leaky_relu", "coef": -2}),  # which Python hashes as it does -1
        ({}, {"blend": (2, 0)}),
        ({}, {"blend": (3, 1)}),
        ({}, {"blend": (-1, 2)}),
    ]
    for arrays, keywords in changes:
        check(dnn.conv, formulas.conv, {"x": x, "w": w} | arrays, **keywords)


@pytest.mark.parametrize(
    ("x", "w", "padding", "element"),
    [
        ((3, 72, 811), (72, 72, 2), [(0, 2)], np.float32),
        ((4, 40, 1038), (32, 40, 4), [(0, 1)], np.float64),
    ],
)
def test_the_gradient_of_a_filter_with_padding_on_one_side(device, x, w, padding, element):
    """cuDNN's first choice for each of these was wrong in nearly every element."""
    x = random(x, element)
    dy = random((len(x), w[0], x.shape[2] + sum(*padding) - w[2] + 1), element)
    padded = np.pad(values(x), [(0, 0), (0, 0), *padding])
    windows = np.lib.stride_tricks.sliding_window_view(padded, w[2], 2)
    dw = dnn.conv_backward_filter(*on(device, dy, x), w, padding=padding)
    assert_close(dw, np.einsum("nkt,nctr->kcr", values(dy), windows, optimize=True))
