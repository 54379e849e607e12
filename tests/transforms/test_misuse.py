"""What a traced function cannot do is refused at the user's line, and no state changes."""

import inspect
import pickle
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

import anydnn as dnn
from anydnn import nn
from tests import libraries
from tests.nn.models import assert_same_bits, snapshot
from tests.samples import assert_equal, on, random


@contextmanager
def _refused(culprit, advice):
    """The error names the last line of the function `culprit`."""
    lines, first = inspect.getsourcelines(culprit)
    with pytest.raises(dnn.Error, match=advice) as caught:
        yield
    assert re.search(rf"\btest_misuse\.py:{first + len(lines) - 1}\b", str(caught.value))


def _assert_refused_without_a_trace(device, transform, culprit, advice):
    """`culprit` comes after a draw, an update of statistics and a write."""
    rng, count = dnn.Generator(7), on(device, [0])
    model = nn.Sequential(nn.Dropout(0.5, rng=rng), nn.BatchNorm(4)).to(device)
    x, before = on(device, random((3, 4))), snapshot(model.state_dict())

    def f(x):
        dnn.add(count, 1.0, out=count)
        return culprit(model(x, training=True)).sum()

    with _refused(culprit, advice):
        transform(f)(x)
    assert_same_bits(model.state_dict(), before)
    assert_equal(count, [0])
    assert rng.state.tolist() == [7, 0]
    assert type(model(x)) is type(x)


_TRANSFORMS = {
    "grad": dnn.grad,
    "vjp": lambda f: lambda x: dnn.vjp(f, x),
    "capture": dnn.capture,
    "capture-grad": lambda f: dnn.capture(dnn.grad(f)),
}
each_transform = pytest.mark.parametrize("transform", _TRANSFORMS.values(), ids=_TRANSFORMS)

_FOREIGN = [
    (lambda x: np.exp(x), r"Use anydnn\.exp"),
    (lambda x: np.tanh(x), r"Use anydnn\.activation\(x, 'tanh'\)"),
    (lambda x: np.sum(x), r"Use the value's own sum\(\)"),
    (lambda x: np.concatenate([x, x]), r"Use anydnn\.concat"),
    (lambda x: np.linalg.norm(x), "a layer that defines vjp"),
    (lambda x: np.asarray(x), "Use anydnn's functions"),
    (lambda x: np.eye(2)[x.astype(int)], r"anydnn\.take, to index by it"),
    (lambda x: np.from_dlpack(x), "Use anydnn's functions"),
    (lambda x: dnn.to_numpy(x), "stop_gradient|move it before or after"),
]


@each_transform
@pytest.mark.parametrize(("culprit", "advice"), _FOREIGN)
def test_a_numpy_function(device, transform, culprit, advice):
    _assert_refused_without_a_trace(device, transform, culprit, advice)


@each_transform
def test_a_pytorch_function(device, transform):
    torch = pytest.importorskip("torch")

    def culprit(x):
        return torch.nn.functional.gelu(x)

    _assert_refused_without_a_trace(device, transform, culprit, r"activation\(x, 'gelu'\)")


@each_transform
def test_a_jax_function(transform):
    jnp = pytest.importorskip("jax.numpy")

    def culprit(x):
        return jnp.exp(x)

    _assert_refused_without_a_trace("cpu", transform, culprit, "Use anydnn")


@pytest.mark.parametrize("transform", [dnn.grad, dnn.capture])
def test_a_cupy_function(gpu, transform):
    libraries.load("cupy-gpu")
    import cupy

    def culprit(x):
        return cupy.exp(x)

    _assert_refused_without_a_trace(gpu, transform, culprit, "Use anydnn")


def test_a_method_that_a_traced_value_lacks():
    with pytest.raises(AttributeError, match=r"no 'ptp' \(at test_misuse\.py:\d+\)\. It has shape"):
        dnn.grad(lambda x: x.ptp())(random(3))


_BRANCHES = [
    lambda x: x if x.sum() > 0 else -x,
    lambda x: x * float(x[0, 0]),
    lambda x: x[: int(x.max())],
    lambda x: max(x[0, 0], x[0, 1]),
    lambda x: dnn.dropout(x, dnn.stop_gradient(x[0, 0])),
]


@pytest.mark.parametrize("transform", [*_TRANSFORMS.values()][2:], ids=[*_TRANSFORMS][2:])
@pytest.mark.parametrize("culprit", _BRANCHES)
def test_a_branch_inside_capture(device, transform, culprit):
    _assert_refused_without_a_trace(device, transform, culprit, r"Choose with anydnn\.where")


_USES = [
    lambda kept, x: kept + 1,
    lambda kept, x: dnn.softmax(kept),
    lambda kept, x: dnn.add(x, x, out=kept),
    lambda kept, x: kept[0],
    lambda kept, x: float(kept.sum()),
    lambda kept, x: np.asarray(kept),
    lambda kept, x: dnn.to_numpy(kept),
    lambda kept, x: nn.Flatten(axis=0)(kept),
    lambda kept, x: dnn.grad(lambda x: (x * kept).sum())(x),
    lambda kept, x: dnn.grad(lambda x: x.sum())(kept),
    lambda kept, x: dnn.capture(dnn.softmax)(kept),
    lambda kept, x: dnn.capture(lambda x: x * kept)(x),
]


@pytest.mark.parametrize("transform", [dnn.grad, dnn.capture])
@pytest.mark.parametrize("use", _USES)
def test_a_value_that_has_escaped(device, transform, use):
    def leaky(x):
        log.append(x * 2)
        return x.sum()

    log, x = [], on(device, [1, 2])
    transform(leaky)(x)
    assert repr(log[0]) == "Traced(shape=(2,), dtype=float32)"
    with _refused(use, "a traced value of leaky is used outside that call.*Return it instead"):
        use(log[0], x)
    assert_equal(x, [1, 2])


def test_a_value_that_is_handed_to_another_thread(device):
    def work(x):
        return x * 2

    with ThreadPoolExecutor(1) as pool, _refused(work, "Return it instead"):
        dnn.grad(lambda x: pool.submit(work, x).result().sum())(on(device, [1, 2]))


@each_transform
def test_a_value_that_is_stored_in_a_layer(device, transform):
    def culprit(x):
        layer.last = x

    layer = nn.Identity()
    _assert_refused_without_a_trace(device, transform, culprit, r"Identity\.last.*Return it")
    assert not vars(layer)


def test_a_layer_that_is_moved_or_loaded_inside(device, run):
    def moving(model):
        model.to(dtype="float64")

    def loading(model):
        model.load_state_dict(before)

    model = nn.Dense(2, 2).to(device)
    before = snapshot(model.state_dict())
    for culprit, advice in (moving, "move the layer before"), (loading, "Load outside"):
        with _refused(culprit, advice):
            run(dnn.grad(culprit))(model)
    assert_same_bits(model.state_dict(), before)


def test_a_value_that_is_pickled():
    with pytest.raises(dnn.DTypeError, match="cannot be pickled"):
        dnn.grad(pickle.dumps)(random(3))


def test_a_backward_pass_that_has_escaped_its_capture(device):
    def use(dy):
        return log[0](dy)

    log, x = [], on(device, [1, 2])
    dnn.capture(lambda x: log.append(dnn.vjp(dnn.exp, x)[1]), x)
    with _refused(use, "Call it there"):
        use(x)


class _Own(nn.Layer):
    def vjp(self, x, wrt, **mode):
        return x * x, lambda dy: {"x": 2 * x * dy}


_WITHOUT_SECOND = [
    (lambda x: dnn.softmax(x), "softmax .* has no second derivative.*stop_gradient"),
    (lambda x: dnn.layer_norm(x), "layer_norm .* has no second derivative"),
    (lambda x: nn.MaxPool(2)(x[None]), "max_pool .* has no second derivative"),
    (lambda x: _Own()(x), "_Own .* no second derivative; define forward instead"),
]


@pytest.mark.parametrize(("culprit", "advice"), _WITHOUT_SECOND)
def test_a_second_derivative_that_does_not_exist(device, run, culprit, advice):
    rng, norm = dnn.Generator(7), nn.BatchNorm(4).to(device)
    x, before = on(device, random((3, 4))), snapshot(norm.state_dict())

    def f(x):
        norm(dnn.dropout(dnn.stop_gradient(x), 0.5, rng=rng), training=True)
        return (dnn.grad(lambda x: (culprit(x) ** 2).sum())(x) ** 2).sum()

    with _refused(culprit, advice):
        run(dnn.grad(f))(x)
    assert_same_bits(norm.state_dict(), before)
    assert rng.state.tolist() == [7, 0]


@pytest.mark.parametrize("transform", [dnn.grad, _TRANSFORMS["capture-grad"]])
def test_a_gradient_through_an_array_from_outside(device, transform):
    def culprit(x):
        return dnn.add(x, 1.0, out=outside)

    outside = on(device, np.zeros((3, 4), np.float32))
    _assert_refused_without_a_trace(device, transform, culprit, "start from anydnn.zeros_like")
    assert_equal(outside, np.zeros((3, 4)))
