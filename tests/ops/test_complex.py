"""Complex arrays, against PyTorch in complex128, whose gradients are ours too."""

import numpy as np
import pytest

import anydnn as dnn
from tests import formulas
from tests.cases import IS_BRIEF
from tests.samples import TOLERANCES, channels_last, flipped, on, random, row_major, sliced

torch = pytest.importorskip("torch")

SINGLE, DOUBLE = np.dtype(np.complex64), np.dtype(np.complex128)


def numbers(shape, dtype=SINGLE):
    return np.asarray(random(shape, float) + 1j * random(shape, float)).astype(dtype)


def assert_near(actual, expected):
    actual, expected = dnn.to_numpy(actual), np.asarray(expected)
    assert (actual.shape, actual.dtype.kind) == (expected.shape, expected.dtype.kind)
    bound = TOLERANCES[actual.real.dtype] * abs(expected).max(initial=0)
    np.testing.assert_allclose(actual, expected, 0, bound)


def tensors(arrays):
    return [torch.tensor(a.astype(np.result_type(a, float)), requires_grad=True) for a in arrays]


def plain(tensor):
    return tensor.detach().resolve_conj().resolve_neg().numpy()


def formula(name):
    def reference(x, w, bias=None, **keywords):
        added = {} if bias is None else {"bias": bias}
        return getattr(formulas, name)(x=x, w=w, **added, **keywords)

    return reference


def adjoint(forward, place, shapes, **keywords):
    """The reference for a public adjoint: the gradient of `forward` in one of its two operands."""

    def reference(dy, other):
        operands = [other, other]
        operands[place] = torch.zeros(shapes[place], dtype=dy.dtype, requires_grad=True)
        y = forward(*operands, **keywords)
        return torch.autograd.grad(y, operands[place], dy, create_graph=True)[0]

    return reference


def both(name, *shapes, **keywords):
    ours, theirs = getattr(dnn, name), formula(name)
    return lambda *a: ours(*a, **keywords), lambda *a: theirs(*a, **keywords), shapes


def adjoint_case(name, place, x, w, y, **keywords):
    ours = getattr(dnn, f"{name}_backward_{('data', 'filter')[place]}")
    theirs = adjoint(formula(name), place, (x, w), **keywords)
    return lambda *a: ours(*a, (x, w)[place], **keywords), theirs, (y, (w, x)[place])


def operators(function, *shapes):
    return function, function, shapes


CASES = {
    "image": both("conv", (1, 1, 9, 20), (1, 1, 4, 7), padding="same", flip=True),
    "layer": both("conv", (2, 4, 11), (6, 2, 3), (6,), groups=2, stride=2, padding=2),
    "mirrored": both("conv", (2, 2, 5, 6), (1, 2, 3, 3), padding=2, padding_mode="reflect"),
    "transposed": both("conv_transpose", (2, 3, 5), (3, 2, 4), (2,), stride=2),
    "data": adjoint_case("conv", 0, (2, 2, 9), (3, 2, 3), (2, 3, 7)),
    "filter": adjoint_case("conv", 1, (2, 2, 9), (3, 2, 3), (2, 3, 7)),
    "transposed data": adjoint_case("conv_transpose", 0, (2, 3, 7), (3, 2, 3), (2, 2, 9)),
    "transposed filter": adjoint_case("conv_transpose", 1, (2, 3, 7), (3, 2, 3), (2, 2, 9)),
    "dense": (dnn.dense, torch.nn.functional.linear, ((2, 3, 5), (4, 5), (4,))),
    "matmul": (dnn.matmul, torch.matmul, ((2, 1, 3, 5), (4, 5, 2))),
    "shared matrix": (dnn.matmul, torch.matmul, ((3, 5), (4, 5, 2))),
    "vector": (dnn.matmul, torch.matmul, ((3, 5), (5,))),
    "pad": (
        lambda x: dnn.pad(x, [(2, 1)], mode="circular"),
        lambda x: torch.nn.functional.pad(x, (2, 1), "circular"),
        ((2, 3, 5),),
    ),
    "arithmetic": operators(lambda a, b: (a * b - 2j) / (b + 3) + -a * 0.5, (3, 4), (4,)),
    "magnitude": operators(lambda a, b: abs(a) * b.conj() + 2 / abs(b), (3, 1), (3, 4)),
    "powers": operators(lambda a: a**5 + (a + 4) ** -2, (6,)),
    "views and sums": operators(lambda a: a.T[1:].reshape(-1).sum() * a.mean(0), (3, 4)),
    "parts": (
        lambda a: dnn.exp(dnn.real(a) * 1j) * dnn.where(dnn.imag(a) > 0, a, dnn.imag(a)),
        lambda a: torch.exp(a.real * 1j) * torch.where(a.imag > 0, a, a.imag + 0j),
        ((9,),),
    ),
    "real result": (
        lambda a: abs(dnn.concat([a, abs(a).astype(a.dtype) * a], axis=0)) + dnn.imag(a).sum(),
        lambda a: abs(torch.cat([a, abs(a) * a])) + a.imag.sum(),
        ((5,),),
    ),
}
ON_A_GPU = ("image", "matmul", "arithmetic")


def expectations(case, dtype=SINGLE):
    """Our function, its operands, its result, a gradient for that, and the operands' gradients."""
    ours, theirs, shapes = CASES[case]
    arrays = [numbers(shape, dtype) for shape in shapes]
    y = theirs(*(given := tensors(arrays)))
    dy = numbers(y.shape, dtype)
    dy = dy if y.is_complex() else dy.real.copy()
    gradients = torch.autograd.grad(y, given, tensors([dy]))
    return ours, arrays, plain(y), dy, list(map(plain, gradients))


def compare(case, device, dtype=SINGLE, form=row_major, run=lambda f: f):
    if IS_BRIEF and device != "cpu" and (case not in ON_A_GPU or form is not row_major):
        pytest.skip("compiles many kernels; set ANYDNN_FULL_TESTS")
    ours, arrays, expected, dy, gradients = expectations(case, dtype)

    def passes(arrays, dy):
        y, backward = dnn.vjp(lambda arrays: ours(*arrays), arrays)
        return y, *backward(dy)["arrays"]

    results = run(passes)([on(device, form(a)) for a in arrays], on(device, form(dy)))
    for actual, wanted in zip(results, [expected, *gradients], strict=True):
        assert_near(actual, wanted)


@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients(case, device, run):
    compare(case, device, run=run)


@pytest.mark.parametrize("form", [channels_last, sliced, flipped])
@pytest.mark.parametrize("case", ["layer", "matmul", "magnitude"])
def test_complex128_in_any_memory_order(case, form, device):
    compare(case, device, DOUBLE, form)


def test_through_an_fft(device):
    with dnn.options(fft=True):
        compare("image", device)


def test_blending(device):
    x, w, old = numbers((2, 2, 9)), numbers((3, 2, 3)), numbers((2, 3, 7))
    expected = 0.5 * plain(formula("conv")(*tensors([x, w]))) - 2 * old
    assert_near(dnn.conv(*on(device, x, w), out=on(device, old), alpha=0.5, beta=-2), expected)


def test_no_square_overflows_or_underflows(device):
    a = np.array([3e30 + 4e30j, 3e-30 - 4e-30j, 5j, np.inf + 1j], SINGLE)
    b = np.array([1e30 - 2e30j, 4e-30j, np.inf, 1], SINGLE)
    np.testing.assert_allclose(dnn.to_numpy(dnn.abs(on(device, a))), abs(a), 1e-6)
    quotient = dnn.divide(*on(device, a[:3], b[:3]))
    np.testing.assert_allclose(dnn.to_numpy(quotient), [-1 + 2j, -1 - 0.75j, 0], 1e-6)


@pytest.mark.parametrize("case", ["image", "data", "magnitude", "parts"])
def test_second_derivatives(case):
    ours, theirs, shapes = CASES[case]
    arrays = [numbers(shape, DOUBLE) for shape in shapes]
    slopes = dnn.grad(lambda arrays: (abs(ours(*arrays)) ** 2).sum())
    found = dnn.grad(lambda arrays: sum(abs(g).sum() for g in slopes(arrays)))(arrays)
    given = tensors(arrays)
    first = torch.autograd.grad((abs(theirs(*given)) ** 2).sum(), given, create_graph=True)
    second = torch.autograd.grad(sum(abs(g).sum() for g in first), given)
    for actual, expected in zip(found, second, strict=True):
        assert_near(actual, plain(expected))


def test_every_library_gets_its_own_complex_arrays(any_library):
    x, w = numbers((1, 2, 8)), numbers((3, 2, 3))
    y = dnn.conv(any_library.put(x), any_library.put(w))
    assert isinstance(y, any_library.result_type)
    assert_near(y, plain(formula("conv")(*tensors([x, w]))))


def test_an_array_of_ours_has_casts_assignment_and_dlpack(gpu):
    values = numbers((3, 4))
    x = dnn.to_device(values, gpu)
    x[0], x[1, 1:] = 2 - 1j, dnn.to_device(np.arange(3), gpu)
    values[0], values[1, 1:] = 2 - 1j, np.arange(3)
    x *= 1j
    assert np.array_equal(torch.from_dlpack(x.astype(DOUBLE)).cpu().numpy(), 1j * values)
    assert complex(x[2, 3]) == 1j * values[2, 3]
    assert np.array_equal(dnn.to_numpy(x == 1 + 2j), values == 2 - 1j)


def test_a_lazy_conjugate_is_refused_even_by_a_warm_call():
    x = torch.tensor(numbers(4))
    plan = dnn.plan(dnn.negative, x)
    for call in dnn.negative, plan:
        call(x), call(x)
        with pytest.raises(dnn.ArgumentError, match="resolve_conj"):
            call(x.conj())


@pytest.mark.parametrize("compiles", [False, True])
def test_autograd_passes_through_lazy_conjugates(compiles):
    import anydnn.torch as twins

    def loss(conv, x, w):
        return (conv(x, w.conj()).conj() * conv(x, w) * (1 + 2j)).imag.sum()

    arrays = tensors([numbers((1, 2, 8)), numbers((3, 2, 3))])
    ours = torch.compile(loss, backend="aot_eager", fullgraph=True) if compiles else loss
    expected = torch.autograd.grad(loss(formula("conv"), *arrays), arrays)
    for _ in range(2):
        found = torch.autograd.grad(ours(twins.conv, *arrays), arrays)
        for actual, wanted in zip(found, expected, strict=True):
            assert_near(plain(actual), plain(wanted))


def test_inside_jax_derivatives_follow_its_convention(device):
    jax = pytest.importorskip("jax")
    jnp = jax.numpy

    def ours(x, w):
        y = dnn.conv_backward_data(dnn.multiply(dnn.conv(x, w), 1 + 2j), w, x.shape)
        return dnn.multiply(dnn.abs(y), dnn.conj(x))

    def theirs(x, w):
        def conv(x, w):
            return jax.lax.conv(x, w, (1,), "VALID", precision="highest")

        (y,) = jax.vjp(lambda x: conv(x, w.conj()), x)[1](conv(x, w) * (1 + 2j))
        return abs(y) * x.conj()

    def derivatives(f, x, w):
        def slope(x):
            return jax.grad(lambda w: (f(x, w) * x * 1j).real.sum() + f(x, w).imag.sum())(w)

        (transposed,) = jax.vjp(lambda dy: jax.vjp(f, x, w)[1](dy)[1], x)[1](w)
        second = jax.grad(lambda x: abs(slope(x)).sum())(x)
        return f(x, w), slope(x), jax.jvp(f, (x, w), (1j * x**2, w + 1))[1], transposed, second

    with jax.default_device(jax.devices(device.partition(":")[0])[0]):
        x, w = jnp.asarray(numbers((1, 2, 8))), jnp.asarray(numbers((3, 2, 3)))
        found, expected = (jax.jit(derivatives, static_argnums=0)(f, x, w) for f in (ours, theirs))
    for actual, wanted in zip(found, expected, strict=True):
        assert_near(actual, wanted)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: dnn.softmax(x), "softmax: x has dtype complex64, but this op takes only real"),
        (lambda x: dnn.reduce(x, "max"), "reduce: .* only real"),
        (lambda x: dnn.maximum(x.real, 1j), "maximum: b .* only real"),
        (lambda x: dnn.conv(x, x, activation="relu"), "conv: activation is for real numbers"),
        (lambda x: dnn.conv(x, x.real.astype(float)), "conv: .* convert them to complex128"),
        (lambda x: dnn.transform(x, dtype="float32"), "would lose its imaginary part"),
        (lambda x: dnn.fill(x.real, 1j), "fill: value must be a real number"),
        (dnn.grad(lambda x: x.sum()), "A loss is real"),
        (dnn.grad(lambda x: x.astype(int).sum()), "must hold real numbers"),
        (lambda x: dnn.softmax(np.ones(3, np.int16)), "convert it to float32 or float64$"),
        (lambda x: dnn.softmax(np.ones(3, np.int32)), "convert it to float64$"),
        (lambda x: dnn.softmax(np.ones(3, np.int64)), r"exactly up to 2\*\*53$"),
    ],
)
def test_errors_name_the_op_and_advise_no_cast_that_loses_data(call, message):
    with pytest.raises(dnn.DTypeError, match=message):
        call(numbers((1, 1, 4)))
