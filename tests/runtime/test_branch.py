"""Filter gradients on a second branch of a CUDA graph."""

import numpy as np

import anydnn as dnn
from anydnn import nn
from anydnn.engines.engine import Call, Kernel
from anydnn.problems.conv import PRODUCT, ConvBackwardFilter
from anydnn.problems.elementwise import Copy, Fill
from anydnn.problems.problem import Tensor
from anydnn.runtime import branch
from anydnn.runtime.schedule import Schedule, Step
from tests.samples import assert_equal, on, random, values


def _tensors(count):
    return [Tensor.empty((4, 4, 1), np.dtype(np.float32)) for _ in range(count)]


def _gradient(dy, x, dw):
    return ConvBackwardFilter(dy, x, dw, PRODUCT)


def test_it_is_joined_before_its_result_is_used_or_an_operand_changes():
    dy, x, dw, other, alias = _tensors(5)
    x.storage.is_aliased = alias.storage.is_aliased = True
    start = [_gradient(dy, x, dw), Copy(dy, other)]
    for last in Copy(dw, other), Fill(dw), Fill(dy), Fill(alias):
        assert branch.joins([*start, last, Fill(other)], 0, 4) == {0: 2}
    assert branch.joins([*start, Copy(alias, other), Fill(other)], 0, 3) == {0: 3}
    assert branch.joins([start[0], Fill(dy)], 0, 2) == {}


def test_its_operands_and_workspace_are_not_reused_before_the_join():
    dy, x, dw, later = _tensors(4)
    seen = []
    kernel = Kernel(lambda pointers, call: seen.append(set(pointers)), workspace_size=64)
    steps = [Step(_gradient(dy, x, dw), kernel), Step(Fill(later), kernel)]
    for ends in {}, {0: 2}:
        Schedule(steps, [], ends).launch([0], Call(0, 1.0, 0.0))
    assert seen[0] & seen[1]
    assert not seen[2] & seen[3]


def test_a_captured_gradient_has_the_bits_of_one_without_a_branch(gpu, monkeypatch):
    layers = [(nn.Conv(32, 32, (3, 3), padding=1), nn.BatchNorm(32)) for _ in range(4)]
    model = nn.Sequential(*(layer for pair in layers for layer in pair)).to(gpu, dtype="bfloat16")
    x = dnn.transform(on(gpu, random((8, 32, 64, 64))), dtype="bfloat16")

    def gradients():
        step = dnn.capture(dnn.grad(lambda model, x: (model(x, training=True) * x).mean()))
        with dnn.options(deterministic=True):
            return [step(model, x) for _ in range(3)][-1]

    found, joins = [], branch.joins
    monkeypatch.setattr(branch, "joins", lambda *given: found.append(joins(*given)) or found[-1])
    branched = gradients()
    assert len(found[-1]) >= 3
    monkeypatch.setattr(branch, "joins", lambda *_: {})
    for name, expected in gradients().items():
        assert_equal(branched[name], values(expected))
