"""Keys, lengths, weights and statistics inside JAX; and what is refused there."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import anydnn as dnn
import anydnn.jax
from tests.samples import assert_close, assert_equal, random

pytestmark = pytest.mark.usefixtures("place")


def weights_in_jax(*sizes, **keywords):
    return jax.device_put(dnn.RNNWeights(*sizes, rng=0, **keywords))


RANDOM = {
    "dropout": lambda x, rng: dnn.dropout(x, 0.5, rng=rng),
    "attention": lambda x, rng: dnn.attention(x[None], x[None], x[None], dropout=0.5, rng=rng),
    "rnn": lambda x, rng: dnn.rnn(x, weights_in_jax("gru", 8, 8, layers=3), dropout=0.5, rng=rng)[
        0
    ],
}


@pytest.mark.parametrize("name", RANDOM)
def test_a_key_draws_what_its_seed_draws_outside_jax(name):
    f, x = RANDOM[name], jax.device_put(random((4, 3, 8)))
    jitted = jax.jit(lambda x, raw: (f(x, raw), f(x, jax.random.wrap_key_data(raw))))
    for high, low in (0, 7), (0, 8), (2**32 - 1, 2**32 - 2):
        raw = jax.device_put(np.uint32([high, low]))
        for y in *jitted(x, raw), f(x, jax.random.wrap_key_data(raw)):
            assert_close(np.asarray(y), np.asarray(f(x, high << 32 | low)))


@pytest.mark.parametrize(
    "kind", ["threefry2x32", pytest.param("rbg", marks=pytest.mark.brief_on_cpu)]
)
def test_each_key_has_its_own_mask_and_the_gradient_has_the_same(kind):
    def both(key):
        y, backward = jax.vjp(partial(dnn.dropout, p=0.5, rng=key), jnp.ones(64))
        return y, *backward(jnp.ones(64))

    def for_three_keys(seed):
        return jax.lax.map(both, jax.random.split(jax.random.key(seed, impl=kind), 3))

    with jax.numpy_dtype_promotion("strict"):
        y, dx = jax.jit(for_three_keys)(0)
    assert_equal(np.asarray(y), np.asarray(dx))
    assert len(np.unique(np.asarray(y), axis=0)) == 3


@pytest.mark.brief_on_cpu
def test_vmap_maps_over_keys():
    keys, f = jax.random.split(jax.random.key(0), 3), partial(RANDOM["dropout"], jnp.ones(64))
    assert_equal(np.asarray(jax.vmap(f)(keys)), np.stack([f(key) for key in keys]))


@pytest.mark.parametrize("rng", [None, dnn.Generator(0)])
@pytest.mark.parametrize("is_traced", [True, False])
@pytest.mark.brief_on_cpu
def test_a_generator_is_refused_whether_or_not_x_is_traced(rng, is_traced):
    fixed = jnp.ones(8)
    with pytest.raises(dnn.ArgumentError, match=r"dropout: a Generator.*key of jax\.random"):
        jax.jit(lambda x: dnn.dropout(x if is_traced else fixed, 0.5, rng=rng))(fixed)


@pytest.mark.brief_on_cpu
def test_dropout_that_drops_nothing_needs_no_key():
    assert_equal(np.asarray(jax.jit(partial(dnn.dropout, p=0))(jnp.ones(3))), [1, 1, 1])


def test_traced_lengths_are_read_in_each_call():
    x, weights = random((5, 3, 4)), dnn.RNNWeights("lstm", 4, 6, bidirectional=True, rng=0)
    f = jax.jit(lambda x, weights, lengths: dnn.rnn(x, weights, lengths=lengths))
    for lengths in [5, 2, 0], np.array([1, 5, 4]), np.array([3, 3, 5]):
        for y, expected in zip(
            f(x, weights, lengths), dnn.rnn(x, weights, lengths=lengths), strict=True
        ):
            assert_close(np.asarray(y), expected)


def test_attention_takes_traced_lengths_under_vmap_and_grad():
    def loss(q, k, lengths):
        return dnn.attention(q, k, k, causal="end", lengths=lengths, window=4).sum()

    q, k, lengths = random((2, 2, 3, 8)), random((2, 1, 9, 8)), np.int16([[9, 2], [0, 6]])
    found = jax.jit(jax.vmap(jax.grad(loss, 1), (None, None, 0)))(q, k, lengths)
    for gradient, own in zip(found, lengths, strict=True):
        assert_close(np.asarray(gradient), dnn.grad(loss, 1)(q, k, own))


@pytest.mark.brief_on_cpu
def test_lengths_that_are_known_are_checked_while_tracing():
    with pytest.raises(dnn.ArgumentError, match="rnn: lengths"):
        jax.eval_shape(
            partial(dnn.rnn, lengths=[9]), jnp.ones((2, 1, 4)), weights_in_jax("gru", 4, 4)
        )


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_rnn_weights_are_a_pytree_and_so_is_their_gradient(dtype, device):
    x, weights = random((6, 8, 32), dtype), weights_in_jax("lstm", 32, 32, layers=2, dtype=dtype)
    f = jax.jit(jax.grad(lambda weights: dnn.rnn(x, weights)[1].sum()))
    on_device = weights.with_flat(dnn.to_device(np.asarray(weights.flat), device))
    (_, h, _), backward = dnn.vjp(dnn.rnn, dnn.to_device(x, device), on_device)
    expected = dnn.to_numpy(backward((None, dnn.ones_like(h), None))["weights"].flat)
    for _ in range(3):
        assert f(weights).layers == 2
        assert_close(np.asarray(f(weights).flat), expected)


@pytest.mark.brief_on_cpu
def test_rnn_weights_are_made_from_tracers():
    x, weights = random((3, 2, 4)), dnn.RNNWeights("gru", 4, 4, rng=0)
    ways = (
        (weights.with_flat, weights.flat),
        (partial(dnn.RNNWeights.from_state_dict, "gru"), weights.state_dict()),
    )
    for make, given in ways:
        y = jax.jit(lambda given, make=make: dnn.rnn(x, make(given))[0])(given)
        assert_close(np.asarray(y), dnn.rnn(x, weights)[0])


def test_batch_norm_returns_its_statistics_and_changes_no_argument():
    def loss(scale, x, mean, var, momentum):
        y, *statistics = anydnn.jax.batch_norm(
            x, scale, running_mean=mean, running_var=var, training=True, momentum=momentum
        )
        return (y**3).sum(), statistics

    x, scale = random((6, 3, 5)), random(3)
    mean, var = jax.device_put([np.zeros(3, np.float32), np.ones(3, np.float32)])
    slope, (new_mean, new_var) = jax.jit(jax.grad(loss, has_aux=True))(scale, x, mean, var, 0.25)
    assert_close(np.asarray(new_mean), x.mean((0, 2)) / 4)
    assert_close(np.asarray(new_var), 0.75 + x.var((0, 2), ddof=1) / 4)
    z = (x - x.mean((0, 2), keepdims=True)) / np.sqrt(x.var((0, 2), keepdims=True) + 1e-5)
    assert_close(np.asarray(slope), 3 * scale**2 * (z**3).sum((0, 2)))
    assert (mean.tolist(), var.tolist()) == ([0] * 3, [1] * 3)


def test_batch_norm_takes_statistics_that_are_slices():
    def updated(x, both):
        return anydnn.jax.batch_norm(x, running_mean=both[0], running_var=both[1], training=True)

    x, both = random((4, 256)), abs(random((2, 256)))
    _, mean, var = jax.jit(updated)(x, both)
    assert_close(np.asarray(mean), 0.9 * both[0] + 0.1 * x.mean(0))
    assert_close(np.asarray(var), 0.9 * both[1] + 0.1 * x.var(0, ddof=1))


@pytest.mark.brief_on_cpu
def test_a_python_number_that_jit_traced_takes_the_dtype_of_the_array():
    x = np.ones(2, jnp.bfloat16)
    for y in jax.jit(dnn.multiply)(x, 3), jax.jit(partial(dnn.multiply, x))(3):
        assert (y.dtype, y.tolist()) == (jnp.bfloat16, [3, 3])


def test_argmax_gives_the_integers_that_jax_has():
    x = random((5, 7))
    y = jax.jit(partial(dnn.argmax, axis=1))(x)
    assert (y.dtype, y.tolist()) == (np.int32, x.argmax(1).tolist())


def test_alpha_scales_the_result_and_the_gradient_outside_jit():
    x, dy = jax.device_put([np.float32([2, -1]), np.float32([1, 1])])
    y, backward = jax.vjp(lambda x: dnn.activation(x, "relu", alpha=3), x)
    assert (y.tolist(), backward(dy)[0].tolist()) == ([6, 0], [3, 0])


def test_threads_share_a_compiled_function(place):
    f, w = jax.jit(dnn.conv), random((4, 4, 3))
    images = [random((2, 4, 50)) for _ in range(16)]
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda x: np.asarray(f(jax.device_put(x, place), w)), images)
    for x, y in zip(images, results, strict=True):
        assert_close(y, dnn.conv(x, w))


def in_training(x):
    return dnn.batch_norm(x, running_mean=x[0], running_var=x[1], training=True)


def statistics_differentiated(x):
    return jax.grad(lambda a: dnn.batch_norm(x, running_mean=a, running_var=a).sum())(x[0])


def transposed(f, x):
    return jax.linear_transpose(f, x)(x)


def second(x):
    return jax.grad(lambda x: jax.grad(lambda x: dnn.softmax(x)[0, 0])(x).sum())(x)


_NO_DATA = dnn.DTypeError, "JAX tracer.*use jax.grad and jax.jit"
REFUSED = [
    (lambda x: dnn.exp(x, out=x), dnn.ArgumentError, "exp: cannot write to out.*use the result"),
    (lambda x: dnn.exp(x, out=np.ones((2, 2), "f")), dnn.ArgumentError, "cannot write to out"),
    (lambda x: dnn.fill(x, 1), dnn.ArgumentError, r"fill: .*x\.at"),
    (lambda x: dnn.put(x, [0], x[0]), dnn.ArgumentError, r"put: .*x\.at"),
    (in_training, dnn.ArgumentError, "running_var in place.*anydnn.jax.batch_norm"),
    (lambda x: dnn.layer_norm(x, eps=x[0, 0]), dnn.ArgumentError, "layer_norm: eps is traced"),
    (lambda x: dnn.softmax(jnp.ones(2), alpha=x[0, 0]), dnn.ArgumentError, "alpha is traced"),
    (lambda x: dnn.dropout(x, 0.5, rng=x[0, 0].astype(int)), dnn.ArgumentError, "must be one key"),
    (lambda x: dnn.transform(x, dtype="float64"), dnn.DTypeError, "jax_enable_x64"),
    (lambda x: dnn.take(x, [1 << 32], axis=0), dnn.ArgumentError, "indices does not fit int32"),
    (lambda x: dnn.dense(x, x[0]), dnn.ArgumentError, "dense: x must have shape"),
    (lambda x: dnn.dense(x, "w"), dnn.DTypeError, "dense: w must be an array; got str"),
    (lambda x: dnn.dense(x, None), dnn.DTypeError, "dense: w must be an array; got None"),
    (statistics_differentiated, dnn.UnsupportedError, "no gradient for running_mean"),
    (lambda x: jax.jvp(dnn.softmax, [x], [x]), dnn.UnsupportedError, "softmax: .*forward-mode"),
    (second, dnn.UnsupportedError, "softmax: .*second derivative"),
    (partial(transposed, dnn.exp), dnn.UnsupportedError, "exp: is not linear in x"),
    (partial(transposed, lambda x: dnn.matmul(x, x)), dnn.UnsupportedError, "linear in a and b"),
    (lambda x: dnn.grad(lambda a: a.sum())(x), *_NO_DATA),
    (lambda x: dnn.grad(lambda a: dnn.add(a, x).sum())(np.ones(2, "f")), *_NO_DATA),
    (lambda x: dnn.vjp(dnn.exp, x), *_NO_DATA),
    (lambda x: dnn.plan(dnn.exp, x), *_NO_DATA),
    (lambda x: dnn.capture(dnn.exp)(x), *_NO_DATA),
    (dnn.to_numpy, *_NO_DATA),
]


@pytest.mark.parametrize(("f", "error", "message"), REFUSED)
@pytest.mark.brief_on_cpu
def test_what_cannot_work_is_refused(f, error, message):
    with pytest.raises(error, match=message):
        jax.jit(f)(jnp.ones((2, 2)))


@pytest.mark.brief_on_cpu
def test_an_array_that_can_change_is_refused():
    torch = pytest.importorskip("torch")
    with pytest.raises(dnn.DTypeError, match="add: b is a Tensor, whose later changes"):
        jax.jit(lambda x: dnn.add(x, torch.ones(2)))(jnp.ones(2))
