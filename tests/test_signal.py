"""`anydnn.signal` against SciPy's direct sums."""

import inspect

import numpy as np
import pytest
import scipy.signal

import anydnn as dnn
from anydnn import signal
from tests.cases import IS_BRIEF
from tests.samples import FORMS, TOLERANCES, on

NAMES, MODES = ("convolve", "correlate"), ("full", "valid", "same")
INEXACT = ["float32", "float32", "float64", "complex64", "complex128", "float16"]
WHOLE = ["bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]


def numbers(random, shape, dtype):
    """Integers take all their range, so that their sums wrap around."""
    dtype = np.dtype(dtype)
    if dtype.kind in "iu":
        return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, True)
    values = random.standard_normal(shape) + 1j * random.standard_normal(shape)
    values = {"b": values.real > 1, "f": values.real, "c": values}[dtype.kind]
    return np.asarray(values).astype(dtype)


def shapes(random, mode):
    """Either may be the larger, and outside "valid" each may be on some axes."""
    rank = random.integers(1, 5)
    first, second = random.integers(1, [0, 70, 12, 7, 5][rank], (2, rank))
    if mode == "valid":
        first, second = np.maximum(first, second), np.minimum(first, second)
    if rank == 4 or random.random() < 0.3:
        second[random.integers(rank)] = 1
    if rank == 4:
        first = np.maximum(first, second)
    swaps = random.random() < 0.4 and (rank < 4 or mode != "same")
    return (second, first) if swaps else (first, second)


def expected(name, a, b, mode):
    dtype = np.result_type(a, b)
    wide = dtype if dtype.kind in "iu" else np.result_type(dtype, float)
    return getattr(scipy.signal, name)(a.astype(wide), b.astype(wide), mode, "direct"), dtype


def compare(actual, wanted, dtype):
    actual = dnn.to_numpy(actual)
    assert (actual.shape, actual.dtype) == (wanted.shape, dtype)
    if dtype.kind in "biu":
        np.testing.assert_array_equal(actual, wanted.astype(dtype))
    else:
        bound = TOLERANCES[actual.real.dtype] * max(abs(wanted).max(), 1)
        np.testing.assert_allclose(actual, wanted, 0, bound)


@pytest.mark.parametrize("name", NAMES)
def test_the_signature_is_scipys(name):
    ours, theirs = (inspect.signature(getattr(m, name)) for m in (signal, scipy.signal))
    assert [(p.name, p.default, p.kind) for p in ours.parameters.values()] == [
        (p.name, p.default, p.kind) for p in theirs.parameters.values()
    ]


@pytest.mark.parametrize("kinds", [INEXACT, WHOLE, INEXACT + WHOLE], ids=["float", "int", "mixed"])
@pytest.mark.parametrize("mode", MODES)
def test_random_calls_give_scipys_results(mode, kinds, device):
    for seed in range(2 if IS_BRIEF else 40):
        random = np.random.default_rng([seed, MODES.index(mode), len(kinds)])
        name, method = random.choice(NAMES), random.choice(["auto", "direct", "fft"])
        a, b = (numbers(random, tuple(s), random.choice(kinds)) for s in shapes(random, mode))
        if np.result_type(a, b) == np.float16:
            a, b = (x // 16 if x.dtype.kind in "iu" else x for x in (a, b))
        placed = on(device, *(FORMS[random.integers(len(FORMS))](x) for x in (a, b)))
        try:
            compare(getattr(signal, name)(*placed, mode, method), *expected(name, a, b, mode))
        except AssertionError as error:
            error.add_note(f"{seed=}: {name} {method} {a.shape} {a.dtype} {b.shape} {b.dtype}")
            raise


@pytest.mark.parametrize("taps", [1 << 15, 40_000])
def test_long_sums_of_large_integers_are_exact(taps, device):
    a, b = np.full(taps + 50, -1, np.int32), np.full(taps, -2, np.int32)
    a[::7], b[::5] = 2**31 - 1, 65535
    compare(
        signal.correlate(*on(device, a, b), "valid", "fft"), *expected("correlate", a, b, "valid")
    )


@pytest.mark.parametrize(("low", "high"), [(0, 65535), (-32768, 32767), (-1, 32768), (0, 65536)])
def test_wide_integers_with_values_around_16_bits(low, high):
    a, b = np.array([low, high, 3, high]), np.array([high, low, high], np.int32)
    compare(signal.convolve(a, b), *expected("convolve", a, b, "full"))


def test_lists_and_numbers():
    compare(signal.convolve([[1, 2]], [[0.5], [2]]), np.array([[0.5, 1], [2, 4]]), np.dtype(float))
    compare(signal.correlate(2.0, 3j), np.array(-6j), np.dtype(complex))


def test_the_method_is_obeyed(device):
    """Only a direct sum keeps the digits of results that are far smaller than the others."""
    x = np.exp(-np.arange(60_000) / 1000).astype(np.float32)
    w = np.ones(9000, np.float32)
    wanted = np.convolve(x.astype(float), w, "valid")
    errors = {
        method: abs(dnn.to_numpy(signal.convolve(*on(device, x, w), "valid", method)) / wanted - 1)
        for method in ("direct", "fft")
    }
    assert errors["direct"].max() < 1e-4 < errors["fft"].max()


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("mode", MODES)
def test_gradients_are_adjoints(name, mode, run):
    for seed in range(6):
        random = np.random.default_rng([seed, MODES.index(mode)])
        kinds = [random.choice(["float64", "complex128", "complex128"]) for _ in range(2)]
        sizes = shapes(random, mode)
        (a, b), (da, db) = (
            [*map(numbers, [random] * 2, map(tuple, sizes), kinds)] for _ in range(2)
        )
        y, dtype = expected(name, a, b, mode)
        dy = numbers(random, y.shape, dtype)
        gradients = run(lambda a, b, dy: dnn.vjp(getattr(signal, name), a, b, mode)[1](dy))(
            a, b, dy
        )
        for key, change, pair in ("in1", da, (da, b)), ("in2", db, (a, db)):
            wanted = np.vdot(dy, expected(name, *pair, mode)[0]).real
            assert np.vdot(gradients[key], change).real == pytest.approx(wanted, abs=1e-10)


def test_inside_jax(device):
    jax = pytest.importorskip("jax")
    random = np.random.default_rng(0)
    a, b = numbers(random, (3, 4, 5), "complex64"), numbers(random, (7, 9), "float32")

    def slopes(correlate):
        def loss(a, b):
            return (jax.vmap(lambda x: correlate(x, b))(a) ** 2).imag.sum()

        return jax.jit(jax.grad(loss, (0, 1)))(a, b)

    with jax.default_device(jax.devices(device.partition(":")[0])[0]):
        theirs = slopes(lambda a, b: jax.scipy.signal.correlate(a, b + 0j, precision="highest"))
        for actual, wanted in zip(slopes(signal.correlate), theirs, strict=True):
            compare(actual, np.asarray(wanted), wanted.dtype)


@pytest.mark.parametrize("mode", MODES)
def test_on_dask_arrays(mode):
    da = pytest.importorskip("dask.array")
    for seed in range(12):
        random = np.random.default_rng([seed, MODES.index(mode)])
        name, kinds = random.choice(NAMES), ["float32", "complex64", "int16"]
        arrays = [numbers(random, tuple(s), random.choice(kinds)) for s in shapes(random, mode)]
        chunked = [da.from_array(x, [n // 3 + 1 for n in x.shape]) for x in arrays]
        chunked[seed % 2] = arrays[seed % 2] if seed % 3 else chunked[seed % 2]
        y = getattr(signal, name)(*chunked, mode)
        wanted, dtype = expected(name, *arrays, mode)
        assert (y.shape, y.dtype) == (wanted.shape, dtype)
        compare(y.compute(scheduler="synchronous"), wanted, dtype)


@pytest.mark.parametrize(
    ("a", "b", "keywords", "message"),
    [
        ((3,), (2,), {"mode": "wrap"}, "mode must be one of"),
        ((3,), (2,), {"method": "overlap"}, "method must be one of"),
        ((3, 3), (2,), {}, "same number of axes"),
        ((0,), (2,), {}, "none empty"),
        ((3, 2), (2, 3), {"mode": "valid"}, "at least as large on every axis"),
        ((3,) * 4, (2,) * 4, {}, "at most 3 axes"),
    ],
)
def test_bad_arguments_are_named(a, b, keywords, message):
    with pytest.raises(dnn.Error, match=f"^convolve: .*{message}"):
        signal.convolve(np.ones(a), np.ones(b), **keywords)
