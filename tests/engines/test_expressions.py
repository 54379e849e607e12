"""`Apply` and `Reduce` on the long, shared expressions that fusion makes, on each device."""

import math
from dataclasses import replace

import numpy as np
import pytest

import anydnn as dnn
from anydnn.arrays.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from anydnn.cuda.device import parse
from anydnn.engines.engine import Call, Target
from anydnn.engines.numpy import expression as numpy_expression
from anydnn.engines.numpy import tiles
from anydnn.graph.trace import Trace
from anydnn.problems import expression as e
from anydnn.problems.activation import Activation
from anydnn.problems.elementwise import Apply
from anydnn.problems.problem import Blend, Storage, Tensor
from anydnn.problems.reduce import Fold, Reduce
from anydnn.runtime.schedule import Schedule
from anydnn.select.choice import choose
from anydnn.settings import Options
from tests import samples
from tests.samples import Placed, assert_close, assert_equal, random
from tools import op_table

BOOL = np.dtype(bool)
TANH, GELU = Activation("tanh"), Activation("gelu")
a, b, c = e.inputs(3)


class Memory:
    """Tensors with data on a device, and problems run on them."""

    def __init__(self, device):
        self._device, self._placed = device, {}

    def put(self, array, blend=Blend.NONE, on_host=False):
        storage = Storage(array.nbytes, math.gcd(array.ctypes.data, 16))
        self._placed[storage] = Placed(array, "cpu" if on_host else self._device)
        strides = tuple(step // array.itemsize for step in array.strides)
        return Tensor(
            array.shape, strides, array.dtype, blend=blend, on_host=on_host, storage=storage
        )

    def new(self, shape, dtype=FLOAT32, form=samples.row_major):
        return self.put(form(np.full(shape, np.nan).astype(dtype)))

    def number(self, value, rank):
        return self.put(np.full((1,) * rank, value, FLOAT64), on_host=True)

    def read(self, tensor):
        return self._placed[tensor.storage].read()

    def run(self, problem, alpha=1.0, beta=0.0):
        """Returns the route's name."""
        device = parse(self._device)
        with device.active():
            choice = choose(problem, Target(device, Options()))
            schedule = Schedule(choice.steps, list(self._placed))
            scratch = dnn.to_device(np.empty(schedule.scratch_size + 1, np.uint8), self._device)
            arrays = [*(placed.array for placed in self._placed.values()), scratch]
            pointers = [x.ctypes.data if type(x) is np.ndarray else x._pointer for x in arrays]
            schedule.launch(pointers, Call(0, alpha, beta))
            dnn.to_numpy(scratch)  # waits for the launch
        return choice.name


@pytest.fixture
def memory(device, monkeypatch):
    monkeypatch.setattr(tiles, "TILE", 100)
    monkeypatch.setattr(numpy_expression, "_MANY", 50)
    return Memory(device)


def tangle(values, tanh, sin, where):
    """Four results of some 200 steps, most of which are used twice or more."""
    values = list(values)
    for i in range(45):
        x, y, z = values[-1], values[i], values[-5]
        mixed = x * (0.5 + i / 100) + y
        values.append([tanh(mixed), sin(mixed) * z, where(values[i % 12] > 0, mixed, z)][i % 3])
    return values[-4:]


TANGLE = tuple(tangle(e.inputs(12), lambda x: e.activated(TANH, x), e.sin, e.where))


@pytest.mark.parametrize("form", samples.FORMS)
def test_a_long_expression_gives_each_of_its_outputs(memory, form):
    shape = (3, 5, 4, 8)
    shapes = [shape] * 9 + [(1, 5, 1, 1), (3, 1, 1, 8), (1, 1, 1, 1)]
    arrays = [form(random(each)) for each in shapes]
    ys = tuple(memory.new(shape, form=form) for _ in TANGLE)
    memory.run(Apply(TANGLE, tuple(map(memory.put, arrays)), ys))
    expected = tangle([x.astype(FLOAT64) for x in arrays], np.tanh, np.sin, np.where)
    for y, wanted in zip(ys, expected, strict=True):
        assert_close(memory.read(y), wanted)


@pytest.mark.parametrize("form", [samples.row_major, samples.fortran])
def test_outputs_have_their_own_dtypes_strides_and_blends(memory, form):
    shape = (20, 16)
    x, mask, old = random(shape, FLOAT16), random((1, 16)) > 0, random(shape)
    shared = e.where(b, a * c, e.exp(a))
    inputs = memory.put(x), memory.put(mask), memory.number(0.3, 2)
    ys = (
        memory.new(shape, BFLOAT16, form),
        memory.put(np.zeros(shape, bool)),
        memory.put(old, Blend.ACCUMULATE),
        memory.put(np.full(shape, np.nan, FLOAT16), Blend.SCALE),
        memory.new(shape),
    )
    memory.run(Apply((shared, shared > 0, shared + b, shared, shared), inputs, ys), 2.0, -0.5)
    value = np.where(mask, x.astype(FLOAT64) * 0.3, np.exp(x.astype(FLOAT64)))
    assert_equal(memory.read(ys[1]), value > 0)
    expected = {0: value, 2: 2 * (value + mask) - 0.5 * old, 3: 2 * value, 4: value}
    for index, wanted in expected.items():
        assert_close(memory.read(ys[index]), wanted)


def test_a_narrow_output_does_not_round_what_follows_from_it(memory):
    x = random(300, FLOAT64)
    narrow, wide = memory.new(300), memory.new(300, FLOAT64)
    memory.run(Apply((a * 3, a * 3 + 1), (memory.put(x),), (narrow, wide)))
    assert_close(memory.read(narrow), x * 3)
    assert_close(memory.read(wide), x * 3 + 1)


def test_constants_need_no_input(memory):
    ys = memory.new((7, 40)), memory.new((7, 40), FLOAT16)
    memory.run(Apply((e.Constant(2.5), e.activated(GELU, e.sqrt(400))), (), ys))
    assert_equal(memory.read(ys[0]), np.full((7, 40), 2.5))
    assert_equal(memory.read(ys[1]), np.full((7, 40), 20))


def test_outputs_that_are_inputs_see_the_old_values(memory):
    x, y, z = (random(333) for _ in range(3))
    tensors = tuple(map(memory.put, (x, y, z)))
    memory.run(Apply((a + b, e.where(a > 99, 0, a), b), tensors, tensors))
    for tensor, wanted in zip(tensors, (x + y, x, y), strict=True):
        assert_equal(memory.read(tensor), wanted)


def test_a_value_that_a_choice_passes_on_is_not_overwritten(memory):
    x, y = random(300), memory.new(300)
    twice = a * 2
    memory.run(Apply.of(e.where(a > 99, 0, twice) + -twice, (memory.put(x),), y))
    assert_equal(memory.read(y), np.zeros(300))


@pytest.mark.parametrize("overwritten", range(3))
def test_an_activation_may_overwrite_any_of_its_terms(memory, overwritten):
    arrays = [random((6, 50)) for _ in range(3)]
    terms = tuple(map(memory.put, arrays))
    memory.run(Apply.activation(TANH, terms, terms[overwritten]))
    assert_close(memory.read(terms[overwritten]), np.tanh(sum(arrays)))


@pytest.mark.parametrize("overwritten", range(2))
def test_a_slope_may_overwrite_either_operand(memory, overwritten):
    dy = random(4)
    tensors = memory.put(dy), memory.put(np.array([np.inf, -np.inf, 0, 50], FLOAT32))
    memory.run(Apply.slope(GELU, *tensors, tensors[overwritten]))
    assert_close(memory.read(tensors[overwritten]), dy * [1, 0, 0.5, 1])


@pytest.mark.parametrize("kept", [(1, 1, 1), (1, 6, 1), (1, 1, 512), (40, 6, 1)])
@pytest.mark.parametrize("lead", ["float", "bool", "broadcast"])
def test_a_reduction_takes_inputs_of_mixed_kinds(memory, lead, kept):
    shape = (40, 6, 512)
    x = {
        "float": random(shape, BFLOAT16),
        "bool": random(shape) > 0,
        "broadcast": np.broadcast_to(random((1, 1, 1)), shape),
    }[lead]
    full, mask, y = random(shape, FLOAT16), random((1, 6, 1)) > 0, memory.new(kept)
    shared = e.activated(TANH, a * b)
    term = e.where(c, shared * shared, shared + e.Input(3))
    others = memory.put(full), memory.put(mask), memory.number(1.5, 3)
    memory.run(Reduce(memory.put(x), y, Fold.SUM, term, others, 0.25))
    value = np.tanh(x.astype(FLOAT64) * full)
    axes = tuple(axis for axis, n in enumerate(kept) if n == 1)
    expected = np.where(mask, value * value, value + 1.5).sum(axes, keepdims=True) / 4
    assert_close(memory.read(y), expected)


def test_a_reduction_takes_a_long_expression(memory):
    arrays, y = [random((30, 64)) for _ in range(12)], memory.new((30, 1))
    x, *others = map(memory.put, arrays)
    memory.run(Reduce(x, y, Fold.MAX, TANGLE[-1], tuple(others)))
    terms = tangle([x.astype(FLOAT64) for x in arrays], np.tanh, np.sin, np.where)[-1]
    assert_close(memory.read(y), terms.max(1, keepdims=True))


def test_a_reduction_is_as_wide_as_its_widest_tensor(memory):
    x, other, y = random(500, FLOAT16), random(500, FLOAT64), memory.new(1, FLOAT64)
    memory.run(Reduce(memory.put(x), y, Fold.SUM, a * b, (memory.put(other),)))
    assert_close(memory.read(y), [x.astype(FLOAT64) @ other], least_scale=500**0.5)


@pytest.mark.parametrize(
    ("fold", "dtype", "size", "expected"),
    [
        (Fold.SUM, FLOAT32, 1e19, 2e38),
        (Fold.NORM2, FLOAT64, 1e100, 2e199),
        (Fold.NORM2, FLOAT64, 1e-100, 2e-201),
    ],
)
def test_terms_of_any_expression_may_leave_the_range_on_the_way(
    memory, fold, dtype, size, expected
):
    x, y = memory.put(np.full(100, size, dtype)), memory.new(1, dtype)
    memory.run(Reduce(x, y, fold, a * a * 2, factor=0.01))
    assert_close(memory.read(y), [expected])


@pytest.mark.cpu
@pytest.mark.parametrize("capability", [75, 90])
def test_the_largest_expressions_compile(capability, nvrtc):
    assert len(e.steps(*TANGLE)) >= 200
    shape = (64, 32, 1024)
    inputs = [Tensor.empty(shape, dtype) for dtype in (FLOAT16, BFLOAT16, FLOAT32, BOOL) * 3]
    inputs[-1] = replace(Tensor.empty((1, 1, 1), FLOAT64), on_host=True)
    ys = tuple(replace(x.like(), blend=Blend(i % 3)) for i, x in enumerate(inputs[:4]))
    total = Tensor.empty((1, 32, 1), FLOAT32)
    problems = {
        Apply(TANGLE, tuple(inputs), ys): "kernels:map",
        Apply((e.Constant(1), e.exp(2)), (), ys[:2]): "kernels:map",
        Reduce(inputs[3], total, Fold.SUM, TANGLE[-1], tuple(inputs[1:])): "kernels:two_pass",
    }
    target = Target(replace(op_table.h100(), capability=capability), Options())
    assert [choose(problem, target).name for problem in problems] == list(problems.values())


def test_gradients_of_the_results_shape_come_from_one_problem(device, monkeypatch, no_plans):
    stated = []
    emit = Trace.emit
    monkeypatch.setattr(Trace, "emit", lambda t, p: (stated.append(p), emit(t, p)))
    x, y, dy = (random((5, 7)) for _ in range(3))
    _, backward = dnn.vjp(dnn.multiply, *samples.on(device, x, y))
    dx_found, dy_found = backward(samples.on(device, dy)).values()
    assert_close(dx_found, dy * y)
    assert_close(dy_found, dy * x)
    assert {len(problem.ys) for problem in stated[1:]} == {2}  # the rule may be traced again
