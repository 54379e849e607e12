"""What a capture fuses and drops, counted in the problems of its program."""

import numpy as np
import pytest

import anydnn as dnn
from anydnn import nn
from tests import libraries
from tests.captures import kinds, problems
from tests.nn.models import assert_near
from tests.samples import assert_close, on, random, values


def _chain(x, y):
    """Ten ops."""
    z = dnn.activation(x * y + 1, "tanh")
    return dnn.sqrt(dnn.exp(-z) / 2 + dnn.abs(x)) - y


def test_a_chain_of_ten_pointwise_ops_is_one_kernel_each_way(device):
    def both(x, y, dy):
        z, backward = dnn.vjp(_chain, x, y, wrt="x")
        return z, backward(dy)["x"]

    arrays = on(device, *random((3, 8, 16)))
    forward, step = dnn.capture(_chain), dnn.capture(both)
    assert_close(forward(*arrays[:2]), values(_chain(*arrays[:2])))
    for found, expected in zip(step(*arrays), both(*arrays), strict=True):
        assert_close(found, values(expected))
    assert kinds(forward) == {"Apply": 1}
    assert kinds(step) in ({"Apply": 1}, {"Apply": 2})


class Block(nn.Layer):
    """As in a ResNet, with no fused keyword."""

    def __init__(self):
        self.conv1, self.bn1 = nn.Conv(8, 8, (3, 3), padding=1, bias=False), nn.BatchNorm(8)
        self.conv2, self.bn2 = nn.Conv(8, 8, (3, 3), padding=1, bias=False), nn.BatchNorm(8)

    def forward(self, x):
        y = dnn.activation(self.bn1(self.conv1(x)), "relu")
        return dnn.activation(self.bn2(self.conv2(y)) + x, "relu")


_IMAGE = (2, 8, 12, 12)


def _passes_over_images(captured):
    """The types of the problems that write an array as large as the input, but for copies."""
    found = [
        p for p in problems(captured) if any(t.size == np.prod(_IMAGE) for t in p.written.values())
    ]
    return [name for problem in found if (name := type(problem).__name__) != "Copy"]


def _other_state(model):
    return {n: np.abs(random(a.shape)) / 4 + 0.1 for n, a in model.state_dict().items() if a.ndim}


def _block(device):
    model = Block().to(device)
    model.load_state_dict(_other_state(model))
    return model, on(device, random(_IMAGE))


def test_in_inference_a_block_is_two_convolutions(device):
    model, x = _block(device)
    step = dnn.capture(model)
    assert_near(step(x), model(x), 1e-5)
    assert _passes_over_images(step) == ["Conv", "Conv"]


def test_in_training_a_block_has_no_add_or_activation_of_its_own(device):
    def both(x, dy):
        y, backward = dnn.vjp(model, x, training=True)
        return {"y": y} | backward(dy)

    (model, x), dy = _block(device), on(device, random(_IMAGE))
    step = dnn.capture(both)
    found = step(x, dy)
    for name, expected in both(x, dy).items():
        assert_near(found[name], expected, 1e-4, name)
    passes = _passes_over_images(step)
    assert passes[:5] == ["Conv", "Normalize", "Conv", "Normalize", "NormalizeBackward"]


def test_bias_residual_and_activation_go_into_dense(device):
    def f(x, w, bias):
        return dnn.activation(dnn.dense(x, w) + bias + x, "relu")

    arrays, step = on(device, random((4, 8)), random((8, 8)), random(8)), dnn.capture(f)
    assert_close(step(*arrays), values(f(*arrays)))
    assert kinds(step) == {"Conv": 1}


def test_a_value_that_is_also_returned_is_not_fused_away(device):
    def f(x, w):
        y = dnn.dense(x, w)
        return y, dnn.activation(y, "relu")

    arrays = on(device, random((4, 8)), random((8, 8)))
    for found, expected in zip(dnn.capture(f)(*arrays), f(*arrays), strict=True):
        assert_close(found, values(expected))


def test_dead_values_and_gradients_are_not_computed(device):
    def f(x, w):
        dnn.softmax(dnn.conv(x * 2, w))
        _, backward = dnn.vjp(dnn.conv, x, w, padding=1)
        return backward(x)["w"]

    x, w = on(device, random(_IMAGE), random((8, 8, 3, 3)))
    step = dnn.capture(f)
    assert_close(step(x, w), values(f(x, w)))
    assert [kind for kind in kinds(step).elements() if kind != "Copy"] == ["ConvBackwardFilter"]


def _by_an_op(model, x):
    dnn.multiply(model.bn1.running_var, 3.0, out=model.bn1.running_var)


def _through_a_view(model, x):
    model.conv2.weight[2:] *= 2


def _by_loading(model, x):
    model.load_state_dict(_other_state(model))


def _by_an_optimizer(model, x):
    nn.Adam(model, 0.05).step(dnn.grad(lambda model: model(x).sum())(model))


def _by_training(model, x):
    model(x, training=True)


def _by_another_capture(model, x):
    dnn.capture(model)(x, training=True)


@pytest.mark.parametrize(
    "write",
    [_by_an_op, _through_a_view, _by_loading, _by_an_optimizer, _by_training, _by_another_capture],
)
def test_a_folded_norm_follows_writes_to_its_weights(device, write):
    model, x = _block(device)
    step = dnn.capture(model)
    for _ in range(3):
        before = values(step(x))
        write(model, x)
        assert_near(step(x), model(x), 1e-5)
        assert not np.allclose(values(step(x)), before, rtol=1e-3)


@pytest.mark.parametrize("name", ["torch-cpu", "torch-gpu", "cupy-gpu"])
@pytest.mark.parametrize("is_lent_first", [False, True])
def test_a_folded_norm_follows_writes_by_another_library(name, is_lent_first):
    model, x = _block(libraries.load(name).device)
    borrow = pytest.importorskip(name.partition("-")[0]).from_dlpack
    step, scale = dnn.capture(model), borrow(model.bn2.weight) if is_lent_first else None
    before = values(step(x))
    scale = borrow(model.bn2.weight) if scale is None else scale
    for _ in range(3):
        scale *= 2
        assert_near(step(x), model(x), 1e-5)
    assert not np.allclose(values(step(x)), before, rtol=1e-3)


def _same_when_captured(function, *arrays):
    step = dnn.capture(function)
    assert_close(step(*arrays), values(function(*arrays)))
    return step


def test_a_gradient_is_added_to_another_by_the_product_that_makes_it(device):
    def loss(x, w, v):
        x = dnn.softmax(x, axis=-1)
        return (dnn.dense(x, w) * dnn.dense(x, v)).sum()

    step = _same_when_captured(dnn.grad(loss), *on(device, random((9, 16)), *random((2, 8, 16))))
    adjoints = [p for p in problems(step) if type(p).__name__ == "ConvBackwardData"]
    assert [bool(p.dx.blend) for p in adjoints] == [False, True]


@pytest.mark.parametrize("pool", [dnn.max_pool, dnn.avg_pool])
@pytest.mark.parametrize("use", ["whole", "part", "sum"])
def test_pooling_adds_its_gradient_to_that_of_a_skip_connection(use, pool, device):
    def loss(x):
        skip = dnn.softmax(x, axis=1)
        low = dnn.log_softmax(pool(skip, 2), axis=1)
        joined = {
            "whole": skip,
            "part": dnn.concat([skip, dnn.stop_gradient(x)], 1),
            "sum": skip.sum((2, 3)),
        }[use]
        return (dnn.log_softmax(joined, axis=1) ** 2).sum() + (low * low).sum()

    x = on(device, random((2, 6, 10, 8)).transpose(0, 3, 1, 2))
    step = _same_when_captured(dnn.grad(loss), x)
    (adjoint,) = (p for p in problems(step) if type(p).__name__.endswith("PoolBackward"))
    assert bool(adjoint.dx.blend) == (device != "cpu" and use != "sum")


def test_a_gradient_that_its_product_reads_is_not_added_to_in_place(device):
    def loss(x, w):
        x = dnn.softmax(x, axis=-1)
        return dnn.log_softmax(x + dnn.dense(x, w), axis=-1).max()

    _same_when_captured(dnn.grad(loss), *on(device, random((9, 16)), random((16, 16))))


def test_the_parts_of_a_concat_are_made_in_place(device):
    def joined(x, w):
        return dnn.softmax(dnn.concat([dnn.softmax(x), dnn.dense(x, w)], axis=-1), axis=-1)

    step = _same_when_captured(joined, *on(device, random((9, 16)), random((8, 16))))
    assert [p for p in problems(step) if type(p).__name__ == "Copy" and not p.y.is_packed()] == []
    assert "Copies" not in kinds(step)


def test_a_part_of_a_concat_outlives_a_write_to_the_whole(device):
    def joined(x):
        part = dnn.softmax(x)
        whole = dnn.concat([part, x], axis=-1)
        dnn.log_softmax(dnn.concat([x, x], axis=-1), out=whole)
        return dnn.softmax(whole).max() + dnn.log_softmax(part)

    _same_when_captured(joined, on(device, random((9, 16))))


@pytest.mark.parametrize("use", ["part", "term"])
def test_a_forced_candidate_keeps_the_tensors_that_it_was_named_for(use, device):
    x, w = on(device, random((2, 4, 4, 16)), random((16, 1, 1, 16)))
    for name in dnn.plan(dnn.conv_transpose, x, w, layout="channels_last").candidates[:2]:

        def joined(x, w, name=name):
            other = dnn.softmax(x, axis=-1)
            with dnn.options(engine=name):
                y = dnn.conv_transpose(x, w, layout="channels_last")
            return dnn.softmax(dnn.concat([y, other], axis=-1) if use == "part" else y + other)

        step = _same_when_captured(joined, x, w)
        (result,) = (y for p in problems(step) if p.products for y in p.written.values())
        assert result.is_packed()
        assert not result.blend


def test_the_gradients_of_slices_of_a_projection_are_written_in_place(gpu):
    def loss(image, filters, w):
        tokens = dnn.conv(image, filters).reshape(2, 16, -1).transpose(0, 2, 1)
        q, k, v = dnn.dense(tokens, w).reshape(2, 9, 3, 2, 8).transpose(2, 0, 3, 1, 4)
        return dnn.attention(q, k, v).sum()

    shapes = (2, 16, 5, 5), (16, 16, 3, 3), (48, 16)
    arrays = on(gpu, *(random(shape, np.float16) / 4 for shape in shapes))
    step = _same_when_captured(dnn.grad(loss, 2), *arrays)
    (backward,) = (p for p in problems(step) if type(p).__name__ == "AttentionBackward")
    assert backward.dq.storage is backward.dk.storage is backward.dv.storage
