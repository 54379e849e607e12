"""Fusions of a user's choice, through `Graph.build`."""

import numpy as np
import pytest

from anydnn import cudnn
from anydnn.errors import ArgumentError, UnsupportedError
from tests.cudnn.memory import Buffer, reference


def execute(graph, *buffers):
    """Twice, because a reduction that added to its output would be right only once."""
    plan = graph.build()
    scratch = Buffer.scratch(plan.workspace_size)
    for _ in range(2):
        plan.execute([buffer.address for buffer in buffers], scratch.address, 0)
    buffers[-1].read()


@pytest.mark.parametrize("mode", ["add", "amax"])
def test_a_convolution_fuses_with_pointwise_ops_and_a_reduction(handle, mode):
    shapes = (4, 32, 10, 10), (16, 32, 3, 3), (1, 16, 1, 1)
    graph = cudnn.Graph()
    x, w, bias = (graph.tensor(shape, "float16", channels_last=True) for shape in shapes)
    y = graph.pointwise("gelu_fwd", graph.pointwise("add", graph.conv(x, w), bias))
    graph.output(y, "float16")
    reduced = graph.output(graph.reduce(mode, y, (1, 16, 1, 1) if mode == "add" else (1,) * 4))
    inputs = [Buffer.random(shape, "float16", nhwc=True) for shape in shapes]
    outputs = Buffer.nans(y.shape, "float16", nhwc=True), Buffer.nans(reduced.shape)
    execute(graph, *inputs, *outputs)
    y = reference(lambda t, x, w, b: t.nn.functional.gelu(t.conv2d(x, w) + b), *inputs)
    outputs[0].check(y)
    total = y.sum((0, 2, 3), keepdims=True) if mode == "add" else np.abs(y).max(keepdims=True)
    outputs[1].check(total, tolerance=1e-3)


def test_a_matmul_fuses_with_pointwise_ops_and_a_reduction(handle):
    shapes = (2, 64, 32), (2, 32, 48), (2, 64, 48)
    graph = cudnn.Graph()
    a, b, target = (graph.tensor(shape, "float16") for shape in shapes)
    error = graph.pointwise("abs", graph.pointwise("sub", graph.matmul(a, b), target))
    graph.output(graph.reduce("add", error, (2, 64, 1)))
    a, b, target = (Buffer.random(shape, "float16") for shape in shapes)
    out = Buffer.nans((2, 64, 1))
    execute(graph, a, b, target, out)
    out.check(np.abs(a.initial @ b.initial - target.initial).sum(2, keepdims=True))


def convolution():
    graph = cudnn.Graph()
    x = graph.tensor((4, 32, 10, 10), "float32", channels_last=True)
    graph.output(graph.conv(x, graph.tensor((16, 32, 3, 3), "float32", channels_last=True)))
    return graph


def test_avoiding_tensor_cores_keeps_float32(handle):
    plan = convolution().build(avoid=["tensor_core"])
    x, w = (Buffer.random(tensor.shape, nhwc=True) for tensor in plan.tensors[:2])
    y, scratch = Buffer.nans((4, 16, 8, 8), nhwc=True), Buffer.scratch(plan.workspace_size)
    plan.execute([x.address, w.address, y.address], scratch.address, 0)
    y.check(reference(lambda t, x, w: t.conv2d(x, w), x, w))


def test_build_needs_no_gpu_with_a_profile(profile):
    plan = convolution().build(profile=profile)
    assert [tensor.strides for tensor in plan.tensors] == [
        (3200, 1, 320, 32),
        (288, 1, 96, 32),
        (1024, 1, 128, 16),
    ]


@pytest.mark.parametrize("padding", [1, (1, 1), [(1, 1), 1], np.int64(1)], ids=repr)
def test_a_single_number_stands_for_every_axis_or_side(padding):
    graph = cudnn.Graph()
    x, w = graph.tensor((1, 8, 9, 11), "float16"), graph.tensor((4, 8, 3, 3), "float16")
    assert graph.conv(x, w, stride=2, padding=padding, dilation=2).shape == (1, 4, 4, 5)


def test_build_says_why_it_found_no_engine(profile):
    with pytest.raises(ArgumentError, match=r"'tf32' is no note.*tensor_core"):
        convolution().build(avoid="tf32", profile=profile)
    graph = cudnn.Graph()
    x = graph.tensor((4, 32, 10, 10), "float16", channels_last=True)
    y = graph.conv(x, graph.tensor((32, 32, 1, 1), "float16", channels_last=True))
    graph.output(graph.conv(y, graph.tensor((32, 32, 1, 1), "float16", channels_last=True)))
    with pytest.raises(UnsupportedError, match="no engine of cuDNN runs this graph"):
        graph.build(profile=profile)
