"""Neighbouring tasks that run as one kernel."""

from collections import Counter

import numpy as np
import pytest

import anydnn as dnn
from anydnn import nn
from anydnn.graph import op
from anydnn.problems.conv import PRODUCT, Conv
from anydnn.problems.conv_norm import ConvAndNormalize
from anydnn.problems.elementwise import Copies, Copy
from anydnn.problems.norm import Formula, Normalize
from anydnn.problems.problem import Blend, Tensor
from anydnn.problems.reduce import ApplyAndSum
from anydnn.runtime.work import Task
from anydnn.select import choice
from anydnn.select.joins import joined
from anydnn.settings import Options
from tests import formulas
from tests.captures import prepared
from tests.cases import filters
from tests.reference import check
from tests.samples import assert_close, assert_equal, channels_last, on, random
from tools import op_table


def _doubled_and_summed(x, axis):
    return dnn.multiply(x, 2, out=x).sum(axis)


def _joins(step):
    return sum(isinstance(s.problem, ApplyAndSum) for s in prepared(step).replay.schedule.steps)


@pytest.mark.parametrize("outputs", [7, 520])
def test_a_bias_gradient_behind_an_activation(outputs, dtype, gpu):
    arrays = {"x": random((3, 411, 16), dtype), "w": filters((outputs, 16), dtype)}
    arrays["bias"] = random(outputs, dtype)
    check(dnn.dense, formulas.dense, arrays, activation="gelu", on=[(gpu, None)])


@pytest.mark.parametrize("axis", [0, 1, (0, 2), None])
def test_terms_that_are_written_in_place(axis, gpu):
    x = random((37, 19, 72))
    array = dnn.to_device(x, gpu)
    step = dnn.capture(lambda: _doubled_and_summed(array, axis))
    assert_close(dnn.to_numpy(step()), 2 * x.astype(float).sum(axis), dtype=np.float32)
    assert (dnn.to_numpy(array) == 2 * x).all()
    assert _joins(step) == 1


def test_a_sum_that_overflows_on_its_way(gpu):
    x = np.repeat(np.float32([2.0**126, -(2.0**126), 0]), 16)[:, None] * np.ones(4096, np.float32)
    x[-1, :2] = 2.0**120, np.nan

    def summed(array):
        terms = array * 1.5
        return terms.sum(0), terms.max(0)

    step = dnn.capture(summed)
    np.testing.assert_array_equal(
        dnn.to_numpy(step(dnn.to_device(x, gpu))[0]), 1.5 * x.astype(float).sum(0)
    )
    assert _joins(step) == 1


def _kinds(*copies):
    return [type(task.problem) for task, _ in joined(Task(c, Options(), True) for c in copies)]


def test_copies_are_joined_only_where_their_order_cannot_matter():
    x, y = (Tensor.empty((4, n), np.dtype(np.float32)) for n in (3, 9))
    left, middle, overlapping = (y.slice(1, start, start + 3) for start in (0, 3, 2))
    assert _kinds(Copy(x, left), Copy(x, middle)) == [Copies]
    assert _kinds(Copy(x, left), Copy(x, overlapping)) == [Copy, Copy]
    assert _kinds(Copy(x, left), Copy(left, middle)) == [Copy, Copy]
    assert _kinds(Copy(x, left), Copy(x.like(dtype=np.dtype(np.float16)), middle)) == [Copy, Copy]


@pytest.mark.parametrize("form", [np.asarray, channels_last])
@pytest.mark.parametrize("channels", [(8, 40), (3, 1, 70), range(1, 12)], ids=str)
def test_many_parts_of_different_sizes(channels, form, gpu):
    parts = [form(random((3, n, 9, 11), np.float16)) for n in channels]
    assert_equal(dnn.concat([on(gpu, part) for part in parts]), np.concatenate(parts, 1))


def test_a_plain_call_passes_its_key_with_the_launch():
    x = op_table.placeholder((4, 8), np.dtype(np.float32), device=op_table.h100())
    definition = op.of("dropout", dnn.dropout)
    arguments = definition.bind((x, 0.5), {"rng": 1})
    planned = definition.planned(arguments, definition.read(arguments), Blend.NONE, ())
    (step,) = planned.program.schedule.steps
    assert step.problem.key.on_host


@pytest.mark.usefixtures("cudnn_library")
@pytest.mark.parametrize(("limit", "count"), [(None, 1), (0, 0)])
def test_without_room_for_the_partial_sums_the_parts_run_apart(limit, count):
    device = op_table.h100()
    arrays = [op_table.placeholder(s, np.float32, device) for s in [(300, 8), (24, 8), (24,)]]
    with dnn.options(workspace_limit=limit):
        _, backward = op_table.traces((dnn.dense, arrays, {"activation": "tanh"}))
    steps = choice.steps([task for task in backward.tasks if not task.is_main], device).steps
    kinds = Counter(type(step.problem).__name__ for step in steps)
    assert (kinds["ApplyAndSum"], kinds["Apply"], kinds["Reduce"]) == (count, 1 - count, 1 - count)


def test_a_copy_waits_for_the_one_that_writes_another_view_of_its_source(device):
    class Shift(nn.Layer):
        def __init__(self):
            self.whole = on(device, np.zeros((6, 4096), np.float32))
            self.head = self.whole[:3]

        def forward(self, x):
            self.whole[:3] = x
            self.whole[3:] = self.head
            return x + 1

    layer = Shift()
    step = dnn.capture(layer)
    step(on(device, np.ones((3, 4096), np.float32)))
    assert (dnn.to_numpy(layer.whole) == 1).all()
    assert Copies not in [type(task.problem) for task, _ in joined(prepared(step).tasks)]


@pytest.mark.usefixtures("cudnn_library")
@pytest.mark.parametrize(
    ("order", "options", "is_joined"),
    [
        ((0, 2, 1), Options(), True),
        ((0, 1, 2), Options(), False),
        ((0, 2, 1), Options(engine="cudnn"), False),
    ],
)
def test_a_batch_norm_gets_its_statistics_from_a_free_channels_last_layer(
    order, options, is_joined
):
    shapes = (64, 64, 500), (128, 64, 1), (64, 128, 500)
    x, w, z = (Tensor.empty(shape, np.dtype(np.float16), order) for shape in shapes)
    conv = Conv(x, w, None, None, z, PRODUCT)
    norm = Normalize(x=z, y=z.like(), formula=Formula((0, 2), 1e-5))
    tasks = Task(conv, options, True), Task(norm, Options(), True)
    kinds = [type(step.problem) for step in choice.steps(tasks, op_table.h100()).steps]
    assert kinds == ([ConvAndNormalize] if is_joined else [Conv, Normalize])
