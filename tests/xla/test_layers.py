import argparse
import copy
import dataclasses
import gc
import logging
import subprocess
import sys
import weakref
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import anydnn as dnn
from anydnn import nn
from anydnn.jax import apply, replace
from tests.samples import assert_close, assert_equal, random
from tests.xla.models import Mixed, assert_alike, small, state_of

pytestmark = [pytest.mark.usefixtures("place"), pytest.mark.brief_on_cpu]


def test_training_calls_follow_eager_ones_and_are_traced_once(device):
    eager, traces = Mixed(momentum=None).to(device), []
    model = eager

    def loss(y):
        return (y * y * y).sum()

    @jax.jit
    def step(model, x, lengths):
        def f(parameters):
            y, new = apply(replace(model, parameters), x, training=True, lengths=lengths)
            return loss(y), new

        traces.append(1)
        return jax.grad(f, has_aux=True)(model.parameters())

    for lengths in np.int32([[5, 2, 4, 5], [1, 5, 3, 5], [5, 5, 5, 2]]):
        x = random((4, 5, 3))
        gradients, model = step(model, x, lengths)
        given = dnn.to_device(x, device), dnn.to_device(lengths, device)
        expected = dnn.grad(lambda m, x, n: loss(m(x, training=True, lengths=n)))(eager, *given)
        assert_alike(gradients, dict(sorted(expected.items())), least_scale=10)
        assert_alike(state_of(model), state_of(eager), least_scale=1)
    assert len(traces) == 1
    assert model.head.weight is model.hidden.weight
    assert model.skip.rng is model.blocks[0].rng


def test_the_gradient_of_a_model_is_a_model_with_zeros_for_all_that_is_not_trained():
    model, x = small(), random((5, 4))
    model.body.freeze()
    gradients = jax.jit(jax.grad(lambda m: m(x).sum(), allow_int=True))(model)
    assert_alike(gradients.parameters(), dnn.grad(lambda m: m(x).sum())(model))
    for array in gradients.body.weight, gradients.norm.running_mean, gradients.norm.running_var:
        assert not array.any()


def test_a_frozen_model_in_training_changes_nothing():
    model, x = small().freeze(), random((5, 4))
    assert_close(np.asarray(jax.jit(lambda m: m(x, training=True))(model)), model(x))


def test_scan_carries_a_model():
    eager, batches = small(), random((3, 5, 4))
    model, ys = jax.lax.scan(lambda m, x: apply(m, x, training=True)[::-1], eager, batches)
    assert_close(np.asarray(ys), np.stack([eager(x, training=True) for x in batches]))
    assert_alike(state_of(model), state_of(eager))


def test_vmap_maps_over_an_ensemble_and_over_keys():
    models, x = [small(seed) for seed in range(3)], random((16, 4))
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *models)
    ys, _ = jax.jit(jax.vmap(lambda model: apply(model, x, training=True)))(stacked)
    assert_close(np.asarray(ys), np.stack([model(x, training=True) for model in models]))

    def masks(key):
        pair = replace(nn.Concat(nn.Dropout(0.5), nn.Dropout(0.5), axis=0), rng=key)
        return apply(pair, jnp.ones((1, 64)), training=True)[0]

    found = jax.jit(jax.vmap(masks))(jax.random.split(jax.random.key(0), 3))
    assert len(np.unique(np.asarray(found).reshape(6, 64), axis=0)) == 6


def test_a_model_outside_jax_takes_tracers_where_nothing_is_compiled():
    model, x = nn.Dense(4, 2, rng=0), random((3, 4))
    assert_close(np.asarray(jax.vmap(model)(x)), model(x))
    assert_close(np.asarray(jax.grad(lambda x: model(x).sum())(x[0])), model.weight.sum(0))


def test_a_snapshot_may_be_closed_over_and_is_not_changed_with_the_model():
    model, x = nn.Dense(64, 64, rng=0), random((3, 64))
    model.weight = dnn.transform(model.weight)  # aligned, so that JAX would not copy it
    snapshot, expected = jax.device_put(model), model(x)
    model.weight[...] = 0
    assert_close(np.asarray(jax.jit(snapshot)(x)), expected)


@pytest.mark.parametrize("back", [jax.device_get, lambda model: model.to("cpu")])
def test_a_model_comes_back_from_jax_and_goes_on(back):
    eager, x = small(), random((5, 4))
    model = back(jax.device_put(eager))
    assert_equal(model(x, training=True), eager(x, training=True))
    assert_alike(state_of(model), state_of(eager))


@dataclasses.dataclass
class Settings:
    shift: float
    layers: dict


class Child(nn.Layer):
    def forward(self, x):
        return x * self.parent().gain


class Unusual(nn.Layer):
    """It reaches its arrays in every indirect way, and keeps a total."""

    constants = ("total",)

    def __init__(self):
        self.gain, self.total = np.float32([2, 3]), np.zeros(2, np.float32)
        self.settings = Settings(1.0, {"child": Child()})
        self.settings.layers["child"].parent = weakref.ref(self)
        self.first, self.tags = partial(self.scaled), {"unhashable"}
        self.last = lambda y, power=1: y * dnn.stop_gradient(self.gain) ** power

    def scaled(self, x):
        return jnp.sin(x) * self.gain

    def forward(self, x, training):
        y = self.settings.layers["child"](self.first(x)) + self.settings.shift
        if training:
            self.total += dnn.stop_gradient(y)
        return {"y": self.last(y)}


def test_a_forward_may_use_jax_numpy_and_assign_its_state():
    model, x = Unusual(), np.float32([1, 2])

    def loss(model):
        result, model = apply(model, x, training=True)
        return result["y"].sum(), model

    gradients, new = jax.jit(jax.grad(loss, has_aux=True))(model)
    assert_close(np.asarray(gradients.gain), 2 * np.sin(x) * [4, 9])
    assert_close(np.asarray(new.total), np.sin(x) * [4, 9] + 1)
    assert_close(np.asarray(new(x)["y"]), np.asarray(new.total) * [2, 3])
    assert_close(np.asarray(apply(new.scaled, x)[0]), np.sin(x) * [2, 3])
    assert not model.total.any()


class Recomputed(nn.Layer):
    """Calls its body twice, the second time under ``jax.checkpoint``."""

    def __init__(self, body):
        self.body = body

    def forward(self, x):
        x = self.body(x)
        x, self.body = jax.checkpoint(partial(apply, training=self.training))(self.body, x)
        return x


def test_a_forward_may_transform_a_part_that_changes():
    body = nn.Sequential(nn.Dense(4, 4, bias=False, rng=0), nn.BatchNorm(4), nn.Dropout(0.3, rng=1))
    x = random((8, 4))

    def loss(model):
        y, model = apply(model, x, training=True)
        return (y**3).sum(), model

    gradients, new = jax.jit(jax.grad(loss, has_aux=True, allow_int=True))(Recomputed(body))
    twice = nn.Sequential(body, body)
    expected = dnn.grad(lambda body: (twice(x, training=True) ** 3).sum())(body)
    assert_alike(gradients.body.parameters(), expected)
    assert_alike(state_of(new.body), state_of(body))


class Steep(nn.Layer):
    """Its gradients are not the true ones, so that a test can tell whose they are."""

    def __init__(self):
        self.gain = np.float32([2, 3])

    def vjp(self, x, wrt, **mode):
        y = x * self.gain
        return y, lambda dy: {"x": 10 * dy * y, "gain": (dy * self.gain).sum(axis=0)}


class Config:
    def __init__(self, **settings):
        vars(self).update(settings)


class Configured(nn.Layer):
    def __init__(self, config, read):
        self.config, self.read = config, read

    def forward(self, x):
        return x * self.read(self.config)


@pytest.mark.parametrize(
    ("config", "read", "change"),
    [
        (Config(k=Config(n=2)), lambda c: c.k.n, lambda m: setattr(m.config.k, "n", 3)),
        (argparse.Namespace(k=[2]), lambda c: c.k[0], lambda m: m.config.k.insert(0, 3)),
        (Config(k=np.float32([2])), lambda c: c.k, lambda m: m.config.k.fill(3)),
        ({1, 2}, len, lambda m: m.config.add(3)),
        (1, lambda c: 3 if c is True else 2, lambda m: setattr(m, "config", True)),
    ],
)
def test_a_change_inside_an_attribute_is_traced_again(config, read, change):
    model, traces = Configured(copy.deepcopy(config), read), []
    model.log = logging.getLogger("configured")

    @jax.jit
    def call(model):
        traces.append(model.log.debug("traced"))
        return model(jnp.ones(1))

    assert call(model) == call(model) == 2
    change(model)
    assert (call(model), len(traces)) == (3, 2)


@pytest.mark.parametrize(
    "reach",
    [
        lambda w: lambda _: w,
        lambda w: lambda _, w=w: w,
        lambda w: (lambda inner: lambda _: inner()["w"])(lambda: {"w": w}),
    ],
)
def test_a_parameter_that_a_function_carries_gets_its_gradient(reach):
    w, x = np.ones(3, np.float32), random(3)
    model = Configured(w, reach(w))
    assert_equal(jax.grad(lambda model: model(x).sum())(model).config, x)


def test_a_generator_that_was_cast_with_the_parameters_is_named():
    model = jax.tree.map(lambda a: a.astype(jnp.bfloat16), jax.device_put(nn.Dropout(0.5)))
    with pytest.raises(dnn.DTypeError, match=r"generator has become bfloat16.*jax\.tree\.map"):
        apply(model, jnp.ones(4), training=True)


def test_a_layer_that_defines_vjp_gives_its_own_gradients():
    model, x = nn.Sequential(nn.Dense(2, 2, rng=0), Steep(), nn.Activation("tanh")), random((3, 2))
    gradients = jax.jit(jax.grad(jax.jit(lambda model: model(x).sum())))(model)
    assert_alike(gradients.parameters(), dnn.grad(lambda model: model(x).sum())(model))


def test_a_captured_forward_runs_as_a_plain_one():
    class Captured(nn.Dense):
        @dnn.capture
        def forward(self, x):
            return dnn.dense(x, self.weight) * 2

    model, x = Captured(2, 2, rng=0), random((3, 2))
    assert_close(np.asarray(jax.jit(lambda model: model(x))(model)), 2 * x @ model.weight.T)


def test_a_model_keeps_its_structure_whatever_its_leaves():
    model, same = Mixed(), jnp.zeros(())
    for leaf in 0, "name", same, jax.P():
        mapped = jax.tree.map(lambda _, leaf=leaf: leaf, model)
        assert jax.tree.structure(mapped) == jax.tree.structure(model)
    assert jax.eval_shape(lambda model: model, model).gain.shape == (8,)
    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(model)]
    assert {".stem.1.running_var", ".stem.2.rng", ".blocks.1.weights", ".gain"} < set(paths)


def test_a_model_that_is_dropped_frees_its_arrays_without_a_collection():
    gc.disable()
    try:
        weight = weakref.ref(jax.device_put(small()).head.weight)
        assert weight() is None
    finally:
        gc.enable()


def test_a_layer_is_a_pytree_though_jax_is_imported_after_it():
    code = "from anydnn.nn import Dense; import jax; print(len(jax.tree.leaves(Dense(2, 2))))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "2\n"


class Remembering(nn.Layer):
    def forward(self, x):
        self.last = x
        return x


class Counting(nn.Layer):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x


def reaching(other):
    """A layer that calls one which it does not hold."""

    class Reaching(nn.Layer):
        def forward(self, x):
            return other(x)

    return Reaching()


class Mapping(nn.Dropout):
    def forward(self, x):
        return jax.vmap(super().forward)(x)


def sharing_a_generator():
    rng = dnn.Generator(0)
    return nn.Sequential(Recomputed(nn.Dropout(0.5, rng=rng)), nn.Dropout(0.5, rng=rng))


def constant(model, x):
    snapshot = jax.device_put(model)
    return jax.jit(lambda x: apply(snapshot, x, training=True))(x)


def tied_by_a_view():
    model = nn.Sequential(nn.Dense(2, 2), nn.Dense(2, 2))
    model[1].weight = model[0].weight.T
    return model


def tied_out_of_sight():
    model = nn.Dense(2, 2)
    model.config = Config(bias=model.bias)
    return model


def closed_over(model, x):
    return jax.jit(partial(model, training=True))(x)


def untraced(model, x):
    return jax.jit(lambda: model(x, training=True))()


def passed(model, x):
    return jax.jit(lambda model: model(x, training=True))(model)


def differentiated(model, x):
    return jax.grad(lambda x: model(x, training=True).sum())(x)


def on_its_own(model, x):
    return jax.device_put(model)(x, training=True)


def assigned(model, x):
    return jax.jit(lambda bias: setattr(model, "bias", bias))(x[0])


_OUTSIDE = dnn.DTypeError, r"weight .*outside JAX.*jax\.device_put\(model\)"
_APPLY = r".* in place.*anydnn\.jax\.apply"
REFUSED = [
    (closed_over, partial(nn.Dense, 2, 2), *_OUTSIDE),
    (untraced, partial(nn.BatchNorm, 2), *_OUTSIDE),
    (passed, lambda: reaching(nn.Dense(2, 2)), *_OUTSIDE),
    (passed, lambda: reaching(nn.Dropout(0.5)), dnn.ArgumentError, "Generator.*cannot draw"),
    (passed, lambda: reaching(jax.device_put(nn.BatchNorm(2))), dnn.ArgumentError, "be set here"),
    (passed, partial(nn.BatchNorm, 2), dnn.ArgumentError, "running_mean" + _APPLY),
    (differentiated, partial(nn.BatchNorm, 2), dnn.ArgumentError, "running_mean" + _APPLY),
    (on_its_own, partial(nn.BatchNorm, 2), dnn.ArgumentError, "running_mean" + _APPLY),
    (closed_over, partial(nn.Dropout, 0.5), dnn.ArgumentError, "rng" + _APPLY),
    (untraced, partial(nn.DropPath, 0.5), dnn.ArgumentError, "rng" + _APPLY),
    (closed_over, Remembering, dnn.ArgumentError, "last" + _APPLY),
    (closed_over, Counting, dnn.ArgumentError, "an attribute" + _APPLY),
    (assigned, partial(nn.Dense, 2, 2), dnn.ArgumentError, r"Dense\.bias.*anydnn\.jax\.replace"),
    (constant, partial(nn.Dropout, 0.5), dnn.ArgumentError, "rng is a constant.*as an argument"),
    (passed, partial(Mapping, 0.5), dnn.ArgumentError, r"began in forward.*anydnn\.jax\.apply"),
    (passed, sharing_a_generator, dnn.ArgumentError, "generator that is shared"),
    (passed, tied_by_a_view, dnn.ArgumentError, r"0\.weight and 1\.weight overlap"),
    (passed, tied_out_of_sight, dnn.ArgumentError, "bias is also held by an object"),
]


@pytest.mark.parametrize(("how", "make", "error", "message"), REFUSED)
def test_a_change_that_would_be_lost_is_refused(how, make, error, message):
    model = make()
    names, before = list(vars(model)), copy.deepcopy(state_of(model))
    with pytest.raises(error, match=message):
        how(model, random((3, 2)))
    assert list(vars(model)) == names
    assert_alike(state_of(model), before)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"tensors": [1]}, "tensors must be a dict"),
        ({"tensors": {"gain": np.ones(2)}}, r"has no array \['gain'\]"),
        ({"tensors": {"bias": np.ones(3)}}, r"bias must have shape \(2,\)"),
        ({"tensors": {"bias": np.int32([1, 2])}}, "bias must hold numbers like float32"),
        ({"tensors": {"bias": 1.0}}, "bias must be an array"),
        ({"rng": 0}, "rng must be one key"),
    ],
)
def test_replace_names_what_does_not_fit(arguments, message):
    with pytest.raises((dnn.ArgumentError, dnn.DTypeError), match=message):
        replace(nn.Dense(2, 2), **arguments)
