"""Small programs at the edges of tracing and of the passes, each run plain and captured."""

import gc
import sys

import numpy as np
import pytest

import anydnn as dnn
from tests import libraries
from tests.samples import assert_close, assert_equal, on, random


def traced(f):
    """`f` on traced values, with no gradient taken."""
    return lambda *args: dnn.vjp(lambda args: f(*args), args, wrt=())[0]


def test_a_gradient_that_is_a_constant_is_a_traced_value_too(device, run):
    def f(x):
        unused, passed = dnn.grad(lambda _, b: b, (0, 1))(x, x.sum())
        unused += x
        passed *= x[0]
        return (unused * passed).sum()

    assert_equal(run(dnn.grad(f))(on(device, [1, 2])), [4, 1])


def test_fill_replaces_an_array_that_cannot_change(run):
    def f(x):
        y = x * x
        y[1:] = 3
        return (y * x).sum()

    assert_equal(run(dnn.grad(f))(libraries.load("jax-cpu").put(np.float32([1, 2]))), [3, 3])


def test_stop_gradient_of_an_argument_does_not_see_later_writes(device, run):
    def f(x):
        old = dnn.stop_gradient(x)
        x *= 3
        return (old * x).sum()

    x = on(device, [1, 2])
    assert_equal(run(dnn.grad(f))(x), [3, 6])
    assert_equal(x, [3, 6])


def test_a_gradient_uses_the_running_statistics_from_before_they_were_updated(device, run):
    mean, var = on(device, [0], [4])
    statistics = {"running_mean": mean, "running_var": var, "eps": 0}

    def f(x):
        y = dnn.batch_norm(x, **statistics)
        return y.sum() + dnn.batch_norm(x, training=True, momentum=1, **statistics).sum()

    assert_close(run(dnn.grad(f))(on(device, [[1], [7]])), [[0.5], [0.5]])
    assert_close(var, [18])


def test_a_second_derivative_uses_an_argument_from_before_it_was_written(device, run):
    def f(x, scale):
        slope = dnn.grad(lambda x: (x * x * scale).sum())(x)
        scale[...] = 0
        return slope.sum()

    assert_equal(run(dnn.grad(f))(*on(device, [1, 2], [3, 4])), [6, 8])


def test_the_backward_pass_of_an_op_on_a_constant_outlasts_a_write_to_it(device, run):
    def f(x, scale):
        _, backward = dnn.vjp(dnn.multiply, scale, scale)
        scale[...] = 0
        return backward(x)["a"].sum()

    assert_equal(run(dnn.grad(f))(*on(device, [1, 2], [3, 4])), [3, 4])


def test_a_second_derivative_can_be_captured_apart_from_its_forward_pass(device):
    x = on(device, [1, 2])
    _, backward = dnn.vjp(lambda x: dnn.grad(lambda x: (x * x * x).sum())(x), x)
    captured = dnn.capture(lambda dy: backward(dy)["x"])
    assert_equal(captured(on(device, [1, 10])), [6, 120])
    dnn.fill(x, 0)
    with pytest.raises(dnn.ArgumentError, match="has been overwritten"):
        captured(on(device, [1, 10]))


def test_put_at_listed_indices_has_a_second_derivative(device, run):
    def f(x):
        return (dnn.put(x * 1, [0], x[1:] * x[1:]) * x).sum()

    assert_equal(run(dnn.grad(lambda x: dnn.grad(f)(x).sum()))(on(device, [1, 2])), [4, 8])


def test_running_statistics_may_be_among_the_arguments_that_are_differentiated(device, run):
    def f(x, mean, var):
        return dnn.batch_norm(x, running_mean=mean, running_var=var, training=True)[0, 0]

    x, mean, var = on(device, [[1], [3]], [0], [1])
    run(dnn.grad(f, (0, 1, 2)))(x, mean, var)
    assert_close(mean, [0.2])


def test_an_update_of_running_statistics_is_refused_where_it_would_be_lost(device, run):
    def f(x, mean, var):
        mean *= 0.5
        return dnn.batch_norm(x, running_mean=mean, running_var=var, training=True)[0, 0]

    x, mean, var = on(device, [[1], [3]], [2], [1])
    with pytest.raises(dnn.UnsupportedError, match="cannot write running_mean in place"):
        run(dnn.grad(f, (0, 1, 2)))(x, mean, var)
    assert_equal(mean, [2])


def test_a_sum_is_not_fused_with_what_reads_its_out(device, run):
    def f(x, total):
        dnn.reduce(x * total, "sum", axis=1, keepdims=True, out=total)

    x, total = random((3, 5000)), random((3, 1))
    given = on(device, x, total)
    run(traced(f))(*given)
    assert_close(given[1], (x.astype(float) * total).sum(1, keepdims=True), least_scale=70)


def test_a_value_equals_the_minimum_of_its_copy(device, run, dtype):
    def f(x, other):
        y = x * 0.3
        return y <= dnn.concat([y, other], 0).min()

    is_least = run(traced(f))
    for least in range(1, 20):
        x, other = on(device, [least] + [99] * 63, [99], dtype=dtype)
        assert_equal(is_least(x, other), [1] + [0] * 63)


def test_a_value_is_rounded_before_it_is_tested_for_equality(device, run, dtype):
    count = run(traced(lambda x: (x / 10 == 0.3).sum()))
    assert_equal(count(on(device, [3, 4], dtype=dtype)), 1)


def test_integers_and_masks_can_be_written(device, run):
    def f(x):
        places, mask = dnn.argmax(x, axis=1), x > 2
        first = dnn.take(x, places, axis=1) * mask
        places[1:] = 1
        places[::-1] = places
        dnn.put(places, [1], places[:1])
        mask[0] = mask[1]
        mask[1, ::-1][0] = True
        return (first + dnn.take(x, places, axis=1) * mask).sum(), (places, mask)

    gradient, (places, mask) = run(dnn.grad(f, has_aux=True))(on(device, [[1, 0], [3, 2]]))
    assert_equal(places, [1, 1])
    assert_equal(mask, [[1, 0], [1, 1]])
    assert_equal(gradient, [[0, 1], [1, 2]])


@pytest.mark.parametrize("shape", [(), (0,), (2, 0), (1, 1)], ids=str)
def test_arrays_with_no_axes_or_no_elements_can_be_written(device, run, shape):
    def f(x):
        y = dnn.sin(x) * 2
        y[None][::-1] *= x
        x += y
        return x.sum()

    x = random(shape, np.float64)
    given = on(device, x)
    assert_close(run(dnn.grad(f))(given), 1 + 2 * np.sin(x) + 2 * x * np.cos(x))
    assert_close(given, x + 2 * x * np.sin(x))


def _chain(x):
    y = x[0]
    for _ in range(len(x)):
        y = dnn.sin(y) * 0.5 + y
    return y.sum()


def _reads(x):
    return sum((row * row).sum() for row in x)


def _writes(x):
    y = dnn.zeros_like(x)
    for index, row in enumerate(x):
        y[index] = dnn.sin(row)
    return (y * y).sum()


def _writes_its_argument(x):
    for row in x:
        row *= 0.5
    return (x * x).sum()


def _branches(x):
    ys = [dnn.dense(row[None], x[:4]) for row in x]
    return dnn.concat([dnn.activation(y, "tanh") for y in ys], 0).sum()


def _calls(function, *args):
    """A measure of its time that neither other processes nor earlier tests can disturb."""
    count = 0
    dnn.cache.clear()
    gc.collect()

    def counted(*_):
        nonlocal count
        count += 1

    sys.setprofile(counted)
    try:
        function(*args)
    finally:
        sys.setprofile(None)
    return count


@pytest.mark.cpu
@pytest.mark.parametrize("f", [_chain, _reads, _writes, _writes_its_argument, _branches])
def test_the_work_on_the_host_is_linear_in_the_length_of_a_loop(run, f):
    # The first also imports what it needs.
    _, short, long = (_calls(run(dnn.value_and_grad(f)), random((n, 4))) for n in (5, 32, 128))
    assert long < 4.4 * short


def test_masks_combine(device, run):
    def f(x):
        mask = ~(x < 0) & (x < 3) | (x == 9)
        mask[:2] ^= True
        return (x * mask).sum()

    assert_equal(run(dnn.grad(f))(on(device, [-1, 1, 2, 5, 9])), [1, 0, 1, 0, 1])


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("argnums", [(0,), (1,), (0, 1)], ids=str)
def test_mse_loss_has_a_second_derivative(device, run, reduction, argnums):
    def by_hand(x, target, reduction):
        squares = (x - target) ** 2
        return squares if reduction == "none" else getattr(squares, reduction)()

    def second(loss):
        first = dnn.grad(lambda x, y: (loss(x, y, reduction=reduction) ** 2).sum(), argnums)

        def weighted(x, y):
            """The two gradients are opposite, so with one weight for both they would cancel."""
            return sum((n * g * x).sum() for n, g in enumerate(first(x, y), 1))

        return dnn.grad(weighted, (0, 1))

    arrays = on(device, *random((2, 3, 4), np.float64))
    found, expected = run(second(dnn.mse_loss))(*arrays), second(by_hand)(*arrays)
    for ours, theirs in zip(found, expected, strict=True):
        assert_close(ours, dnn.to_numpy(theirs))


@pytest.mark.parametrize("source", [int, dnn.Generator])
def test_the_second_derivative_of_dropout_has_the_mask_of_its_forward_pass(device, run, source):
    rng, twin, x = source(3), source(3), on(device, np.ones(64))
    slope = dnn.grad(lambda x: (dnn.dropout(x, 0.5, rng=rng) ** 2).sum())
    curvature = run(dnn.grad(lambda x: slope(x).sum()))
    for _ in range(3):
        assert_equal(curvature(x), 2 * dnn.to_numpy(dnn.dropout(x, 0.5, rng=twin)) ** 2)


def test_a_position_advances_through_a_cache(device, run):
    def step(cache, position, x):
        dnn.put(cache, position, x + dnn.take(cache, position - 1))
        position += 1
        return +cache.sum(()).transpose(None).sum() * np.ndim(x)

    cache, position = on(device, np.zeros(4), np.array([1]))
    stepped = run(traced(step))
    assert [float(stepped(cache, position, on(device, np.ones(1)))) for _ in range(3)] == [1, 3, 6]
    assert_equal(position, [4])


def test_a_cast_to_integers_is_a_constant(device, run):
    def f(table, x):
        cell = x.astype(int)
        return (dnn.take(table, cell + 1) * (x - cell)).sum()

    table, x = run(dnn.grad(f, (0, 1)))(*on(device, [1, 2, 4], [0.25, 1.5]))
    assert_equal(table, [0, 0.25, 0.5])
    assert_equal(x, [2, 4])


def test_an_index_out_of_range_names_its_axis(run):
    with pytest.raises(IndexError, match=r"index 5 is out of range for axis 1 of shape \(2, 3\)"):
        run(traced(lambda x: x[:, 5]))(np.ones((2, 3)))


def test_a_method_of_another_library_names_what_to_use(run):
    with pytest.raises(AttributeError, match=r"no 'detach' .*Use anydnn.stop_gradient"):
        run(traced(lambda x: x.detach()))(np.ones(2))


def test_a_scalar_parameter_keeps_its_gradient_after_an_update_by_numpy():
    params, slope = {"k": np.array(4.0)}, dnn.grad(lambda params: params["k"] ** 2)
    for _ in range(2):
        params = {"k": params["k"] - 0.25 * slope(params)["k"]}
    assert params["k"] == 1


def test_views_see_a_product_in_place_and_a_row_can_be_assigned_to_a_vector(device, run):
    def f(x):
        y = +x
        row = y[0]
        y @= y
        y[1] = x[:1]
        return (row * y[1]).sum()

    x = on(device, [[1, 2], [3, 4]])
    loss, dx = run(dnn.value_and_grad(f))(x)
    assert_equal(loss, 27)
    assert_equal(dx, [[13, 23], [2, 4]])


def test_a_mask_is_counted_in_integers(device, run):
    def f(x, count):
        count += (x > 1).sum()
        return x.sum() / (x > 1).sum(), (x > 1).max()

    x, count = on(device, np.array([1, 2, 3], np.float32), np.array([5]))
    mean, is_any = run(traced(f))(x, count)
    assert (float(mean), mean.dtype, bool(is_any), is_any.dtype) == (3, np.float32, True, bool)
    assert_equal(count, [7])
