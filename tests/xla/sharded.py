"""Checks on four CPU devices, which a process must ask for before it uses JAX."""

import re
import tempfile
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding

import anydnn as dnn
from anydnn import nn
from anydnn.jax import _batches
from anydnn.jax._primitive import primitive
from tests.samples import assert_close, random
from tests.xla import models
from tests.xla.drawn import PURE, Drawn, assert_same

jax.config.update("jax_num_cpu_devices", 4)


def mesh_of(kind, shape=(4,)):
    return jax.make_mesh(shape, ("data", "model")[: len(shape)], (kind,) * len(shape))


def put(mesh, array, *spec):
    return jax.device_put(array, NamedSharding(mesh, jax.P(*spec)))


def loss(weights, x, labels):
    y = dnn.conv(x, weights["w"], weights["b"], padding="SAME", activation="gelu")
    y = dnn.max_pool(dnn.group_norm(y, weights["b"], groups=1), 2)
    y = dnn.multiply(y, weights["b"][:, None, None])
    return dnn.cross_entropy(dnn.reduce(y, "mean", axis=(2, 3)), labels)


def problem():
    weights = {"w": random((3, 2, 3, 3)), "b": random(3)}
    arrays = weights, random((8, 2, 5, 5)), np.arange(8, dtype=np.int32) % 3
    return arrays, dnn.value_and_grad(loss, (0, 1))(*arrays)


def assert_trees_close(actual, expected):
    jax.tree.map(lambda a, b: assert_close(np.asarray(a), b), actual, expected)


def a_batch_stays_sharded():
    (weights, x, labels), expected = problem()
    step = jax.value_and_grad(loss, (0, 1))
    for kind in AxisType.Auto, AxisType.Explicit:
        for shape in (4,), (2, 2):
            mesh = mesh_of(kind, shape)
            arrays = put(mesh, weights), put(mesh, x, "data"), put(mesh, labels, "data")
            with jax.set_mesh(mesh):
                compiled = jax.jit(step).lower(*arrays).compile()
                found = compiled(*arrays)
                if (kind, shape) == (AxisType.Explicit, (4,)):
                    assert_trees_close(step(*arrays), expected)
            assert_trees_close(found, expected)
            assert found[1][1].sharding.is_equivalent_to(arrays[1].sharding, 4)
            text = compiled.as_text()
            assert not re.search("all-gather|all-to-all|collective-permute", text), (kind, shape)
            assert text.count('custom_call_target="anydnn') == 12


def other_shardings_give_the_same_results():
    x, w = random((4, 4, 8)), random((4, 4, 3))

    def f(x, w):
        y = dnn.batch_norm(dnn.conv(x, w, padding=1), training=True)
        return dnn.reduce(dnn.pow(dnn.dropout(y, 0.5, rng=1), 3), "sum")

    expected = dnn.value_and_grad(f, (0, 1))(x, w)
    for kind in AxisType.Auto, AxisType.Explicit:
        with jax.set_mesh(mesh := mesh_of(kind)):
            for spec in ("data",), (None, None, "data"):
                arrays = put(mesh, x, *spec), put(mesh, w, "data")
                assert_trees_close(jax.jit(jax.value_and_grad(f, (0, 1)))(*arrays), expected)
            stack = put(mesh, x[:, None], "data")
            assert_trees_close(jax.vmap(dnn.conv, (0, None))(stack, w)[:, 0], dnn.conv(x, w))
            y = jax.vmap(dnn.conv, (None, 0))(x, put(mesh, w[:, None], "data"))
            assert_trees_close(np.asarray(y)[:, :, 0].swapaxes(0, 1), dnn.conv(x, w))


def weights_need_not_be_on_the_mesh():
    """The mesh is still set when the process ends, which must be without an error."""
    (weights, x, labels), expected = problem()
    mesh = mesh_of(AxisType.Explicit)
    step, arrays = jax.value_and_grad(loss, (0, 1)), [put(mesh, a, "data") for a in (x, labels)]
    assert_trees_close(jax.jit(step)(weights, *arrays), expected)
    jax.set_mesh(mesh)
    assert_trees_close(jax.jit(step)(weights, *arrays), expected)


def a_model_trains_on_a_sharded_batch():
    batches = random((4, 8, 4))
    eager = models.started("float32")
    values = [models.eager_step(eager, x) for x in batches]
    for kind in AxisType.Auto, AxisType.Explicit:
        state, train = models.started("float32"), jax.jit(models.pure_step)
        with jax.set_mesh(mesh := mesh_of(kind)):
            for x, expected in zip(batches, values, strict=True):
                state, value = train(state, put(mesh, x, "data"))
                assert_close(np.asarray(value), expected)
        with tempfile.TemporaryDirectory() as folder:
            model, optimizer, ema = models.started("float32", seed=1)
            nn.save(f"{folder}/state", *state[:2], ema=state[2])
            nn.load(f"{folder}/state", model, optimizer, ema=ema)
        models.assert_alike(models.state_of(model), models.state_of(eager[0]))
        models.assert_alike(ema.state_dict(), eager[2].state_dict())


def shard_map_sums_the_gradients_of_weights():
    (weights, x, labels), expected = problem()
    for kind, checked in (AxisType.Auto, True), (AxisType.Explicit, True), (AxisType.Auto, False):
        mesh = mesh_of(kind)

        @partial(
            jax.shard_map,
            mesh=mesh,
            in_specs=(jax.P(), jax.P("data"), jax.P("data")),
            out_specs=jax.P(),
            check_vma=checked,
        )
        def mean(*arrays):
            return jax.lax.pmean(loss(*arrays), "data")

        arrays = put(mesh, weights), put(mesh, x, "data"), put(mesh, labels, "data")
        with jax.set_mesh(mesh):
            assert_trees_close(jax.jit(jax.value_and_grad(mean, (0, 1)))(*arrays), expected)


def means_of_losses_are_those_of_the_whole_batch():
    """Each piece of the batch has other classes, and so another share of the weight."""
    logits, soft, rows = random((8, 4)), abs(random((8, 4))), abs(random((8, 1)))
    hard, weight = np.arange(8, dtype=np.int32) // 2, [1, 2, 4, 8]
    mesh = mesh_of(AxisType.Auto)
    for f, *arrays in (
        (partial(dnn.cross_entropy, weight=weight, label_smoothing=0.1), hard),
        (partial(dnn.cross_entropy, weight=weight, reduction="sum"), hard),
        (partial(dnn.cross_entropy, ignore_index=0, label_smoothing=0.1), hard),
        (partial(dnn.cross_entropy, weight=weight), soft),
        (lambda x, y, w: dnn.binary_cross_entropy(x, y, weight=w, pos_weight=weight), soft, rows),
    ):
        step, arrays = jax.value_and_grad(f), (logits, *arrays)
        expected = dnn.value_and_grad(f)(*arrays)
        assert_trees_close(jax.jit(step)(*(put(mesh, a, "data") for a in arrays)), expected)
        halves = [a.reshape(2, 4, *a.shape[1:]) for a in arrays]
        each = [dnn.value_and_grad(f)(*half) for half in zip(*halves, strict=True)]
        assert_trees_close(jax.vmap(step)(*halves), tuple(map(np.stack, zip(*each, strict=True))))


def is_divided(call):
    with jax.enable_x64(True):
        jaxpr = jax.make_jaxpr(call)(call.arrays)
    (described,) = [e.params["work"].call for e in jaxpr.eqns if e.primitive is primitive]
    batch = _batches.of(described)
    return batch and batch.size(described) % 2 == 0


def every_op_is_right_in_pieces(count=1):
    """The arrays are replicated, so each device runs every piece."""
    mesh, divided = mesh_of(AxisType.Auto), 0
    for name in PURE:
        calls = filter(is_divided, (Drawn(name, seed) for seed in range(8 * count)))
        for _, call in zip(range(count), calls, strict=False):
            dys, expected = call.outside("cpu")
            with jax.enable_x64(any(a.dtype == jnp.float64 for a in expected)):
                assert_same(jax.jit(call.with_gradients)(put(mesh, call.arrays), dys), expected)
            divided += 1
    assert divided > 40
