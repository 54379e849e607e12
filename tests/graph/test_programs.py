"""Seeded random programs give PyTorch's values and gradients, however they are run."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest

import anydnn as dnn
from tests import samples
from tests.cases import IS_BRIEF, IS_FULL
from tests.graph import mirror, programs
from tests.graph.mirror import leaves, mapped
from tests.samples import TOLERANCES

torch = mirror.torch
_LARGEST = 1e3
"""A program with larger values is not well enough conditioned to be compared."""


def plain(dnn, f):
    return lambda args, *_: f(*args)


def by_vjp(dnn, f):
    """The backward pass runs twice, the second time into the sums of the first argument."""

    def run(args, dys, sums):
        y, backward = dnn.vjp(f, *args)
        into = {} if sums is None else {"out": {"p0": sums}, "beta": 2}
        return y, backward(dys), backward(dys, alpha=0.5, **into)

    return run


def by_grad(dnn, f):
    """Of the last argument alone."""

    def loss(dys, *args):
        y, terms = f(*args), []
        mapped(lambda dy, y: terms.append((y * dy).sum()), dys, y)
        return sum(terms[1:], terms[0]), y

    return lambda args, dys, _: dnn.value_and_grad(loss, len(args), has_aux=True)(dys, *args)


@dataclass
class Trial:
    """A program, and the arrays for two calls of it."""

    program: programs.Program
    closure: dict
    calls: list
    is_writable: bool

    @classmethod
    def draw(cls, program, seed, is_writable):
        generator = np.random.default_rng(seed)

        def drawn(inputs):
            arrays = {n: given for n, given in inputs.items() if isinstance(given, programs.Input)}
            return {name: given.draw(generator) for name, given in arrays.items()}

        def like(x):
            is_float = x.dtype in TOLERANCES
            return programs.Input(x.shape, x.dtype).draw(generator) if is_float else None

        trial = cls(program, drawn(program.closure), [], is_writable)
        f, arguments = trial.bound(
            mirror.dnn, mapped(mirror.Value.from_numpy, trial.closure), "cpu"
        )
        args = arguments(**mapped(mirror.Value.from_numpy, drawn(program.arguments)))
        y = f(*args)
        for _ in range(2):
            sums = mapped(like, args[0]) if is_writable else None
            trial.calls.append((drawn(program.arguments), mapped(like, y), sums))
        return trial

    def bound(self, dnn, closure, device):
        weights = {
            n: w.make(dnn, device) for n, w in self.program.closure.items() if n not in closure
        }
        return self.program.bound(dnn, closure | weights)

    def run(self, dnn, way, is_captured, put, get, device="cpu"):
        """What each call returns, and what it leaves in the caller's arrays."""
        closure, found = mapped(put, self.closure), []
        f, arguments = self.bound(dnn, closure, device)
        function = dnn.capture(way(dnn, f)) if is_captured else way(dnn, f)
        for call in self.calls:
            given, dys, sums = mapped(put, call)
            result = function(arguments(**given), dys, sums)
            arrays = {"result": result, "arguments": given, "closure": closure, "dy": dys}
            found.append(mapped(get, arrays | {"sums": sums}))
        return found

    def expected(self, way):
        """With a bound for each array. None if rounding could change the outcome by much."""

        def get(x):
            return _Expected(x.tensor.detach().double().numpy(), x.dtype)

        runs = []
        for is_coarse in (False, True):
            mirror.begin(is_coarse)
            runs.append(self.run(mirror.dnn, way, False, mirror.Value.from_numpy, get))
            seen = mirror.conditions
            is_sharp = seen.has_jump or (seen.has_kink and (way is not plain or self.has_gradients))
            if (is_sharp and not is_coarse) or not seen.largest < _LARGEST:
                return None
        mapped(partial(_Expected.allow, tolerance=seen.tolerance), *runs)
        return runs[0]

    @property
    def has_gradients(self):
        return "dnn.grad" in self.program.source or "dnn.vjp" in self.program.source


@dataclass
class _Expected:
    values: np.ndarray
    dtype: np.dtype
    bound: float = 0.0

    def allow(self, coarse, tolerance):
        """The tolerance of one op, and what the program makes of that much error in each op."""
        scale, spread = np.abs(self.values).max(initial=1), np.abs(self.values - coarse.values)
        self.bound = 4 * (tolerance * scale + spread.max(initial=0))

    def compare(self, actual, name):
        assert (name, actual.dtype) == (name, self.dtype)
        values = actual.astype(np.float64)
        np.testing.assert_allclose(values, self.values, 0, self.bound, err_msg=name, strict=True)


def _names(tree, name=""):
    if isinstance(tree, dict):
        return {key: _names(item, f"{name}[{key!r}]") for key, item in tree.items()}
    if isinstance(tree, tuple | list):
        return [_names(item, f"{name}[{index}]") for index, item in enumerate(tree)]
    return name


def _as_torch(a):
    """With the same strides."""
    return torch.from_numpy(samples.Placed(a, "cpu").array)


def _as_jax(a):
    jax = pytest.importorskip("jax")
    with jax.enable_x64(True):
        return jax.device_put(a.copy(), jax.devices("cpu")[0])


def _copied(a):
    return dnn.to_numpy(a).copy()


def check(seed, dtype, library="numpy", device="cpu"):
    """Run the first program of this seed that can be compared, in every way."""
    put = {"torch": _as_torch, "jax": _as_jax}.get(library, partial(samples.on, device))
    for attempt in range(100):
        program = programs.generate(100 * seed + attempt, dtype, library)
        trial = Trial.draw(program, seed, is_writable=library != "jax")
        expected = {by_vjp: trial.expected(by_vjp)}
        if expected[by_vjp]:
            break
    else:
        pytest.fail("no program is well conditioned")
    expected |= {way: trial.expected(way) for way in (plain, by_grad)}
    ways = [(plain, True), (by_vjp, False), (by_vjp, True), (by_grad, seed % 2 == 1)]
    for way, is_captured in ways:
        if expected[way]:
            try:
                actual = trial.run(dnn, way, is_captured, put, _copied, device)
                assert len(leaves(actual)) == len(leaves(expected[way]))
                mapped(_Expected.compare, expected[way], actual, _names(actual, "call"))
            except Exception as error:
                error.add_note(f"{way.__name__}{', captured' * is_captured}, of\n{program}")
                raise


def _seeds(first, count):
    """A GPU compiles dozens of kernels for each program, so it gets fewer."""
    return range(first, first + (10 * count if IS_FULL else count // 4 if IS_BRIEF else count))


@pytest.mark.parametrize("seed", _seeds(0, 72))
def test_a_random_program_gives_pytorchs_values_and_gradients(device, seed):
    check(seed, "float64", device=device)


@pytest.mark.parametrize("seed", _seeds(1000, 32))
def test_it_does_in_float32(device, seed):
    check(seed, "float32", device=device)


@pytest.mark.parametrize("seed", _seeds(2000, 32))
def test_it_does_in_16_bits(device, seed):
    check(seed, ("float16", "bfloat16")[seed // 2 % 2], device=device)


@pytest.mark.cpu
@pytest.mark.parametrize("library", ["torch", "jax"])
@pytest.mark.parametrize("seed", _seeds(3000, 16))
def test_it_does_on_the_arrays_of_other_libraries(library, seed):
    check(seed, "float64", library)
