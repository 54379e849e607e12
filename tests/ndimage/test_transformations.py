"""The filters under `grad` and `capture`, inside JAX, and on Dask arrays."""

import numpy as np
import pytest
import scipy.ndimage

import anydnn as dnn
from anydnn import ndimage, nn
from tests import cases, samples
from tests.ndimage.drawn import EXTREMES, Case
from tests.samples import assert_close, assert_equal, on, random


def _drawn(name, seed, dtype="float32"):
    case = Case(name, seed, [dtype], most_cells=300)
    case.keywords.pop("output", None)
    return case


@pytest.mark.parametrize(
    "name", ["convolve", "correlate1d", "gaussian_laplace", "sobel", "uniform_filter"]
)
def test_gradients_satisfy_the_adjoint_identity(name, device):
    """SciPy gives the change in the result, which is linear in the input and in the weights."""
    is_brief = device != "cpu" and cases.IS_BRIEF
    for seed in range(1 if is_brief else 15):
        case = _drawn(name, seed, "float32" if is_brief else "float64")
        given = {"x": case.input} | {n: w for n, w in case.keywords.items() if n == "weights"}
        y, backward = dnn.vjp(
            lambda arrays, case=case: case.ours(**arrays),
            {n: on(device, a) for n, a in given.items()},
        )
        dy, before = random(y.shape, y.dtype), case.scipys(case.input).astype(float)
        for key, gradient in backward(on(device, dy))["arrays"].items():
            change, moved = (
                random(given[key].shape, np.float64),
                _drawn(name, seed, case.input.dtype),
            )
            if key == "weights":
                moved.keywords[key] = given[key] + change
            after = moved.scipys(case.input + (change if key == "x" else np.float64(0)))
            terms = (after - before) * dy
            bound = samples.TOLERANCES[y.dtype] * max(abs(terms).sum(), abs(before * dy).sum(), 1)
            assert abs((samples.values(gradient) * change).sum() - terms.sum()) <= bound, (
                key,
                case,
            )


@pytest.mark.parametrize("name", EXTREMES)
def test_an_extremes_gradient_goes_to_the_cell_that_won(name, compiling):
    for seed in range(15):
        case = _drawn(name, seed)
        y, backward = dnn.vjp(case.ours, on(compiling, case.input))
        dy, winners = random(y.shape), case.scipys(case.input)
        expected = [dy[winners == value].sum() for value in case.input.flat]
        assert_close(
            backward(on(compiling, dy))["x"], np.reshape(expected, y.shape), name=repr(case)
        )


def test_a_tie_goes_to_the_first(device):
    x = on(device, np.ones(4))
    slope = dnn.grad(lambda x: ndimage.maximum_filter(x, 3, mode="constant").sum())(x)
    assert_equal(slope, [2, 1, 1, 0])


def test_second_derivatives_are_those_of_a_quadratic():
    x, w, v = random((6, 7), np.float64), random((3, 2), np.float64), random((6, 7), np.float64)

    def energy(x, w):
        return (ndimage.convolve(x, w, mode="constant", cval=2) ** 2).sum()

    for index, slope in enumerate([dnn.grad(energy), dnn.grad(energy, 1)]):
        found = dnn.grad(lambda *a: (dnn.grad(energy)(*a) * v).sum(), index)(x, w)
        assert_close(found, (slope(x + v, w) - slope(x - v, w)) / 2)


def test_a_capture_gives_the_same_and_sees_weights_change(device):
    x, w, footprint = random((20, 30)), random((3, 4)), [[1, 0], [1, 1]]

    def chain(module, x):
        y = module.gaussian_filter(module.convolve(x, w) * 2, 1.5)
        return module.maximum_filter(y, footprint=footprint, output=y)

    captured = dnn.capture(lambda x: chain(ndimage, x))
    for _ in range(3):
        assert_close(captured(on(device, x)), chain(scipy.ndimage, x))
        w += 1
        footprint[0].reverse()


def test_a_captured_gradient_is_the_eager_one(compiling):
    x, w = on(compiling, random((20, 30)), random((3, 4)))

    def loss(x, w):
        y = ndimage.laplace(ndimage.correlate(x, w), mode=["wrap", "mirror"])
        return (ndimage.minimum_filter(y, 3) * ndimage.sobel(x)).sum()

    slopes = dnn.grad(loss, (0, 1))
    for found, expected in zip(dnn.capture(slopes)(x, w), slopes(x, w), strict=True):
        assert_close(found, samples.values(expected))


def test_complex_images_are_captured():
    x, w = (random((2, *shape)).T.copy().view(np.complex64)[..., 0] for shape in [(9, 8), (3, 3)])
    found = dnn.capture(lambda x: ndimage.uniform_filter(ndimage.correlate(x, w)))(x)
    expected = scipy.ndimage.uniform_filter(scipy.ndimage.correlate(x, w))
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_layers_weights_get_their_gradient():
    class Blur(nn.Layer):
        def __init__(self):
            self.weight = random((3, 3))

        def forward(self, x):
            return ndimage.correlate(x, self.weight, mode="wrap")

    x = random((5, 6))
    slopes = dnn.grad(lambda layer: layer(x).sum())(Blur())
    assert_close(slopes["weight"], np.full((3, 3), x.sum()))


def test_they_work_under_jaxs_transformations():
    jax = pytest.importorskip("jax")
    x, w = random((3, 10, 12)), random((3, 4))

    def chain(x, w, module=ndimage):
        y = module.gaussian_filter(module.convolve(x, w, mode="mirror"), 1)
        return module.maximum_filter(module.correlate1d(y, [1, -1], 0), 2)

    def loss(x, w):
        return (chain(x, w) ** 2).sum()

    found = jax.jit(jax.vmap(chain, (0, None)))(x, w)
    assert_close(found, [chain(item, w, scipy.ndimage) for item in x])
    slopes = jax.jit(jax.vmap(jax.grad(loss, (0, 1)), (0, None)))(x, w)
    for mapped, expected in zip(slopes, dnn.grad(loss, (0, 1))(x[1], w), strict=True):
        assert_close(mapped[1], expected)
    _, change = jax.jvp(lambda x: ndimage.sobel(x, mode="constant", cval=5), (x[0],), (x[1],))
    assert_close(change, scipy.ndimage.sobel(x[1], mode="constant"))


@pytest.mark.parametrize(
    "name", ["correlate", "gaussian_laplace", "maximum_filter", "sobel", "uniform_filter"]
)
def test_dask_arrays_give_what_whole_ones_do(name):
    da = pytest.importorskip("dask.array")
    for seed in range(8):
        case = Case(name, seed, ["float64", "uint8"], most_cells=100)
        chunks = [case.between(max(n // 3, 1), n) for n in case.input.shape]
        lazy = case.ours(da.from_array(case.input, chunks))
        expected = case.scipys(case.input)
        assert (lazy.shape, lazy.dtype) == (expected.shape, expected.dtype)
        case.compare(lazy.compute(scheduler="sync"), expected)


def test_empty_chunks_add_no_cells_to_a_sum_of_terms():
    da = pytest.importorskip("dask.array")
    x, modes = random((1, 9)), ["wrap", "mirror"]
    lazy = ndimage.laplace(da.from_array(x, ((0, 1, 0), (4, 5))), mode=modes)
    assert lazy.shape == x.shape
    assert_close(lazy.compute(scheduler="sync"), scipy.ndimage.laplace(x, mode=modes))


def test_the_mask_of_a_last_chunk_is_not_dropped():
    da = pytest.importorskip("dask.array")
    x = da.ones(8, chunks=4).map_blocks(
        lambda chunk, block_id: np.ma.array(chunk, mask=True) if block_id[0] else chunk,
        meta=np.ones(0),
    )
    with pytest.raises(dnn.DTypeError, match="masked array"):
        ndimage.laplace(x).compute(scheduler="sync")


@pytest.mark.parametrize("name", ["convolve", "correlate"])
@pytest.mark.parametrize("real", ["", "x", "w"])
def test_complex_gradients_are_conjugated_as_pytorchs(name, real, compiling):
    x, w, dy, dx, dw = (
        random((*shape, 2), np.float64).view(complex)[..., 0]
        for shape in [(6, 7), (3, 2), (6, 7), (6, 7), (3, 2)]
    )
    x, dx = (x.real, dx.real) if real == "x" else (x, dx)
    w, dw = (w.real, dw.real) if real == "w" else (w, dw)
    ours, scipys = (getattr(module, name) for module in (ndimage, scipy.ndimage))
    found = dnn.vjp(lambda x, w: ours(x, w), *on(compiling, x, w))[1](on(compiling, dy))
    slopes = {name: dnn.to_numpy(slope) for name, slope in found.items()}
    with_known = dnn.vjp(lambda x: ours(x, w.tolist()), on(compiling, x))[1](on(compiling, dy))
    np.testing.assert_allclose(dnn.to_numpy(with_known["x"]), slopes["x"])
    assert np.vdot(slopes["x"], dx).real == pytest.approx(np.vdot(dy, scipys(dx, w)).real)
    assert np.vdot(slopes["w"], dw).real == pytest.approx(np.vdot(dy, scipys(x, dw)).real)


@pytest.mark.parametrize("transform", [dnn.grad, dnn.capture])
@pytest.mark.parametrize("spread", [lambda sigma: sigma, lambda sigma: (1, sigma)])
def test_a_traced_sigma_is_refused_with_advice(transform, spread):
    blur = transform(lambda sigma: ndimage.gaussian_filter(np.ones((4, 5)), spread(sigma)).sum())
    with pytest.raises(dnn.ArgumentError, match=r"gaussian_filter: .* compute weights from it"):
        blur(np.array(1.0))
