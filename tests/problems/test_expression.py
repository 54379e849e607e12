"""Expressions: their identity, substitution and gradients."""

import math

import numpy as np
import pytest

from anydnn.engines.kernels.expression import functor
from anydnn.engines.numpy.expression import Evaluator
from anydnn.problems import expression as e
from anydnn.problems.activation import KINDS, Activation
from anydnn.problems.derivatives import gradient
from tests.reference import torch
from tests.samples import assert_close, random

F = torch.nn.functional
x, y, dy = e.inputs(3)


def evaluated(expression, *arrays):
    with np.errstate(all="ignore"):
        return Evaluator([expression], np.dtype(np.float64))(arrays, arrays[0].shape)[0] * 1.0


def test_expressions_that_are_written_alike_are_one_key():
    assert len({x * 2 + y, x * 2.0 + y, y + x * 2, x * 3 + y}) == 3
    assert x + math.nan == x + float("nan")
    assert x * 0.0 != x * -0.0


def test_an_expression_is_no_python_condition():
    with pytest.raises(TypeError, match="use where"):
        max(x, y)


def test_substitution_replaces_all_inputs_at_once():
    assert e.substitute(x / y - x, [y, e.exp(x)]) == y / e.exp(x) - y


def test_comparisons_count_as_numbers():
    found = evaluated((x > 0) + (x >= 1) - (1 - (x < 2)), np.array([0.0, 0.5, 1, 2]))
    assert found.tolist() == [0, 1, 2, 1]


def test_a_new_constant_needs_no_new_kernel():
    (first, ones), (second, others) = functor(x * 4 + 1), functor(x * 2 + 3)
    assert (first, ones, others) == (second, [4, 1], [2, 3])


def test_the_gradient_of_a_chain_sums_over_each_use():
    def formula(f, x, y):
        smooth = f.sin(x * y) / f.sqrt(1 + f.square(x)) - 2**y * f.log(abs(y))
        return f.where((x > 0) | (y < -1), smooth, f.maximum(-f.cos(x), f.exp(y)))

    arrays = [random(200, np.float64) for _ in range(3)]
    a, b, slope = (torch.tensor(array, requires_grad=True) for array in arrays)
    expected = torch.autograd.grad(formula(torch, a, b), [a, b], slope)
    for leaf, wanted in zip((x, y), expected, strict=True):
        assert_close(evaluated(gradient(formula(e, x, y), leaf, dy), *arrays), wanted.numpy())


def test_a_comparison_has_no_gradient():
    assert gradient((x > 0) * y, x, dy) == e.Constant(0)


def test_steps_are_distinct_and_follow_their_operands():
    found = e.steps(x * y + x * y, e.exp(x * y), y)
    assert found == [x, y, x * y, x * y + x * y, e.exp(x * y)]
    assert e.inputs_of(dy + 1, x * dy) == [0, 2]


def test_work_is_linear_in_the_distinct_steps():
    def squared(value):
        for _ in range(60):
            value = value * value
        return value

    power = squared(x)
    slope = gradient(power, x, dy)
    assert {power} == {squared(x)} == {e.substitute(squared(y), [y, x])}
    assert len(e.steps(power)) == 61
    assert len(e.steps(slope)) < 200
    assert max(len(repr(slope)), len(functor(slope)[0])) < 10_000
    assert evaluated(slope, *np.ones((3, 1))).tolist() == [2.0**60]


def test_depth_meets_no_recursion_limit():
    chain, value, slope = x, 0.5, 1.0
    for _ in range(2000):
        chain, value, slope = e.sin(chain), math.sin(value), slope * math.cos(value)
    arrays = np.array([[0.5], [0], [1]])
    assert_close(evaluated(e.substitute(chain, [x + y]), *arrays), [value])
    assert_close(evaluated(gradient(chain, x, dy), *arrays), [slope])
    assert functor(chain)[0].count("Sin") == repr(chain).count("SIN") == 2000


def test_a_branch_not_taken_gets_no_gradient_even_of_infinity():
    shared = x * 3
    slope = gradient(e.where(y, shared, 1) + e.where(y, shared, 2), x, dy)
    assert evaluated(slope, *np.array([[1, 1], [0, 1], [np.inf, 2]])).tolist() == [0, 12]


def _gelu_tanh(x):
    """Written out, as PyTorch's own has a third derivative of NaN far from 0.

    The derivatives of its sigmoid lose their digits near 1, so that is taken from the other side.
    """
    u = 2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)
    return x * torch.where(x > 0, 1 - torch.sigmoid(-u), torch.sigmoid(u))


_TORCH = {
    "identity": lambda x: x,
    "relu": torch.relu,
    "clipped_relu": lambda x: F.hardtanh(x, 0, 1.5),
    "leaky_relu": lambda x: F.leaky_relu(x, 1.5),
    "elu": lambda x: F.elu(x, 1.5),
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "swish": lambda x: F.silu(1.5 * x) / 1.5,
    "gelu": F.gelu,
    "gelu_tanh": _gelu_tanh,
    "softplus": lambda x: F.softplus(x, 1.5, threshold=100),
    "hardsigmoid": lambda x: F.relu6(x + 3) / 6,
    "hardswish": F.hardswish,
    "mish": F.mish,
}


def _activation(kind):
    return Activation(kind, 1.5 if KINDS[kind] else 0.0)


@pytest.mark.parametrize("kind", KINDS)
def test_activations_have_pytorchs_derivatives_of_every_order(kind):
    """The factor makes each order pass through both operands of the slope."""
    points = np.r_[random(200, np.float64, 3), 0, 1.5, -30, 30]
    leaf = torch.tensor(points, requires_grad=True)
    found, wanted = e.activated(_activation(kind), x) * e.cos(x), _TORCH[kind](leaf) * leaf.cos()
    for _ in range(4):
        found = gradient(found, x, e.Constant(1))
        (wanted,) = torch.autograd.grad(wanted.sum(), leaf, create_graph=True)
        assert_close(evaluated(found, points), wanted.detach().numpy())


@pytest.mark.parametrize("kind", KINDS)
def test_activations_are_straight_far_from_zero(kind):
    slope = gradient(e.activated(_activation(kind), x), x, e.Constant(1))
    far = np.array([-np.inf, -1e300, 1e300, np.inf])
    assert not evaluated(gradient(slope, x, e.Constant(1)), far).any()
