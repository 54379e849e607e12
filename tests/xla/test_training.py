import copy
import pickle
import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import anydnn as dnn
from anydnn import nn
from anydnn.jax import average, export_checks, replace, step
from tests.samples import assert_close, random
from tests.xla.models import (
    Mixed,
    assert_alike,
    eager_step,
    error,
    pure_step,
    small,
    started,
    state_of,
)

pytestmark = pytest.mark.usefixtures("place")


def saved(path, state):
    safetensors = pytest.importorskip("safetensors.numpy")
    nn.save(path, *state[:2], ema=state[2])
    return dict(sorted(safetensors.load_file(path).items()))


@pytest.mark.parametrize(
    "dtype", ["float16", pytest.param("float32", marks=pytest.mark.brief_on_cpu)]
)
def test_a_whole_jitted_step_follows_the_eager_one(dtype, tmp_path):
    eager, state, traces = started(dtype), started(dtype), []
    jitted = jax.jit(lambda *given: (traces.append(1), pure_step(*given))[1], donate_argnums=0)
    for index, x in enumerate(random((15, 8, 4), dtype)):
        for _, optimizer, ema in eager, state:
            optimizer.lr, ema.decay = 0.01 / (1 + index % 4), 1 - 1 / (2 + index)
        state, value = jitted(state, x)
        assert_close(np.asarray(value), eager_step(eager, x), dtype=dtype)
    assert len(traces) == 1
    assert (state[1].steps, state[1].loss_scale) == (eager[1].steps, eager[1].loss_scale)
    assert 1 < state[1].steps < 7 if dtype == "float16" else state[1].steps == 7
    found, expected = saved(tmp_path / "jax", state), saved(tmp_path / "eager", eager)
    assert_alike(found, expected, dtype=dtype)


@pytest.mark.brief_on_cpu
def test_a_checkpoint_resumes_a_scan_to_the_same_bits(tmp_path):
    train, batches = jax.jit(partial(jax.lax.scan, pure_step)), random((2, 9, 8, 4), "float16")
    state, _ = train(started(), batches[0])
    saved(tmp_path / "half", state)
    resumed = started(seed=1)
    nn.load(tmp_path / "half", *resumed[:2], ema=resumed[2])
    unpickled = pickle.loads(pickle.dumps(state))
    ends = [jax.tree.leaves(train(start, batches[1])) for start in (state, resumed, unpickled)]
    for first, *others in zip(*ends, strict=True):
        assert all(np.array_equal(first, other, equal_nan=True) for other in others)


@pytest.mark.brief_on_cpu
def test_tied_and_recurrent_weights_follow_a_traced_rate_and_unfreezing():
    eager = Mixed()
    eager.stem.freeze()
    optimizer = nn.SGD(eager, 0.1, momentum=0.9, clip_norm=1)
    state, x = jax.device_put((eager, optimizer)), random((2, 3, 3))

    @jax.jit
    def train(model, optimizer, lr):
        optimizer.lr = lr
        return step(model, optimizer, jax.grad(lambda m: error(m(x)), allow_int=True)(model))

    for lr in 0.1, 0.2, 0.3:
        if lr == 0.3:
            eager.unfreeze(), state[0].unfreeze()
        state, optimizer.lr = train(*state, lr), lr
        optimizer.step(dnn.grad(lambda m: error(m(x)))(eager))
        assert_alike(state_of(state[0]), state_of(eager), least_scale=1)


@pytest.mark.brief_on_cpu
def test_a_schedule_may_read_the_count_of_steps():
    def train(state, _):
        state[1].lr = 2.0 ** -state[1].steps
        return step(*state, {"bias": jnp.ones(1)}), None

    model = nn.LayerNorm(1)
    (model, optimizer), _ = jax.lax.scan(train, (model, nn.SGD(model, 1)), length=3)
    assert (model.bias.item(), optimizer.lr) == (-1.75, 0.25)


@pytest.mark.brief_on_cpu
def test_an_optimizer_of_a_part_is_saved_with_the_whole(tmp_path):
    model = nn.Sequential(body=nn.LayerNorm(2, affine=False), head=nn.Dense(2, 2))
    optimizer, gradients = nn.Adam(model.head), {"bias": np.float32([1, -1])}
    whole = jax.device_put(model)
    whole.head, new = step(whole.head, optimizer, gradients)
    nn.save(tmp_path / "part", whole, new)
    assert optimizer.steps == 0
    assert nn.load(tmp_path / "part", model, optimizer) == {}
    assert optimizer.steps == 1
    assert_alike(whole.state_dict(), model.state_dict())
    with pytest.raises(dnn.ArgumentError, match="several parts of the model"):
        nn.save(tmp_path / "part", nn.Sequential(whole.head, nn.Dense(2, 2)), new)


@pytest.mark.brief_on_cpu
def test_vmap_trains_with_a_rate_for_each_member():
    model = nn.LayerNorm(2)

    def train(optimizer, lr):
        optimizer.lr = lr
        return step(model, optimizer, {"bias": jnp.float32([1, -2])})[0].bias

    optimizers = jax.tree.map(lambda a: np.stack([a, a]), nn.SGD(model, 1))
    assert jax.vmap(train)(optimizers, np.float32([1, 3])).tolist() == [[-1, 2], [-3, 6]]


_LOAD = """
import pickle, sys, jax, anydnn.jax
data, leaves = pickle.load(sys.stdin.buffer)
print(jax.export.deserialize(data).call(leaves).tolist())
"""


@pytest.mark.brief_on_cpu
def test_an_exported_step_runs_in_another_process():
    model = nn.LayerNorm(2)
    optimizer = nn.SGD(model, 1, groups={"bias": {"lr": 0.5}})
    leaves, tree = jax.tree.flatten((model, optimizer, {"bias": np.float32([2, -4])}))
    f = jax.jit(lambda leaves: step(*tree.unflatten(leaves))[0].bias)
    data = jax.export.export(f, disabled_checks=export_checks())(leaves).serialize()
    given = pickle.dumps((data, leaves))
    assert subprocess.check_output([sys.executable, "-c", _LOAD], input=given) == b"[-1.0, 2.0]\n"


def halved(tree):
    return jax.tree.map(lambda a: a.astype(np.float16) if a.dtype == np.float32 else a, tree)


def setting_the_rate(optimizer):
    return jax.jit(partial(setattr, optimizer, "lr"))(0.5)


def through_the_step(model, optimizer, gradients):
    return jax.grad(lambda g: step(model, optimizer, g)[0].bias.sum())(gradients)


_CONSTANT = "constant of the compiled function.*as an argument"
REFUSED = [
    (lambda m, o, e, g: jax.jit(o.step)(g), r"in place.*anydnn\.jax\.step"),
    (lambda m, o, e, g: jax.jit(lambda: o.step(g))(), r"in place.*anydnn\.jax\.step"),
    (lambda m, o, e, g: jax.jit(e.update)(), r"in place.*anydnn\.jax\.average"),
    (lambda m, o, e, g: jax.jit(lambda o: o.step(g))(o), r"in place.*anydnn\.jax\.step"),
    (lambda m, o, e, g: jax.jit(lambda e: e.update())(e), r"in place.*anydnn\.jax\.average"),
    (lambda m, o, e, g: jax.jit(lambda m: step(m, o, g))(m), _CONSTANT),
    (
        lambda m, o, e, g: jax.jit(partial(step, optimizer=jax.device_put(o)))(m, gradients=g),
        _CONSTANT,
    ),
    (lambda m, o, e, g: jax.jit(lambda m, o: average(m, e, o))(m, o), _CONSTANT),
    (lambda m, o, e, g: jax.jit(lambda o: step(m, o, g))(o), "weight belongs to a layer outside"),
    (lambda m, o, e, g: setting_the_rate(o), "lr must be"),
    (lambda m, o, e, g: setting_the_rate(jax.device_put(o)), "lr is traced"),
    (lambda m, o, e, g: setattr(jax.device_put(o), "lr", -1), "lr must not be negative"),
    (lambda m, o, e, g: average(m, e), "made with an optimizer"),
    (lambda m, o, e, g: average(small(), e, o), "other arrays"),
    (lambda m, o, e, g: step(small(), o, g), "other arrays"),
    (lambda m, o, e, g: step(nn.LayerNorm(3), o, g), r"exp_avg/\w+ .* does not fit"),
    (lambda m, o, e, g: step(m, halved(o), g), "float16 .* does not fit"),
    (lambda m, o, e, g: step(m, nn.SGD(m, 1, loss_scale="dynamic"), g), "value_and_grad"),
    (lambda m, o, e, g: step(m, o, {"gain": g["bias"]}), "no parameter"),
    (lambda m, o, e, g: step(m, o, [g]), "gradients must be a dict"),
    (lambda m, o, e, g: step(m, g, o), "optimizer must be"),
    (lambda m, o, e, g: step(o, o, g), "model must be a layer"),
    (lambda m, o, e, g: through_the_step(m, o, g), "have no gradient"),
    (lambda m, o, e, g: nn.load("absent", m, jax.device_put(o)), "newly made"),
    (lambda m, o, e, g: replace(m, g).load_state_dict(m.state_dict()), r"jax\.replace"),
]


@pytest.mark.parametrize(("f", "message"), REFUSED)
@pytest.mark.brief_on_cpu
def test_an_update_that_would_be_lost_is_refused(f, message):
    model = nn.LayerNorm(2)
    optimizer, before = nn.Adam(model), copy.deepcopy(model.state_dict())
    with pytest.raises((dnn.ArgumentError, dnn.DTypeError, dnn.UnsupportedError), match=message):
        f(model, optimizer, nn.EMA(model, 0.5, optimizer=optimizer), {"bias": np.ones(2, "f")})
    assert_alike(model.state_dict(), before)
    assert (optimizer.steps, optimizer.lr) == (0, 1e-3)
