"""The gradients of whole functions: what they take, what they give, and what they keep."""

import gc
import tracemalloc
import weakref
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from threading import Barrier
from typing import NamedTuple

import numpy as np
import pytest

import anydnn as dnn
from anydnn import nn
from tests import libraries
from tests.samples import assert_close, assert_equal, on, random, values


class Pair(NamedTuple):
    left: object
    right: object


@dataclass(frozen=True)
class Weighted:
    value: object
    weight: float


def _product(a, b):
    return (a * b).sum()


def test_a_gradient_is_made_up_as_its_argument(device, run):
    def f(tree):
        (a, b), pair, last = tree["list"], tree["pair"], tree["deep"]["last"]
        return (a * b + 3 * pair.left).sum() + last.value.sum() * last.weight

    a, b, c, d = on(device, [1, 2], [3, 4], [5, 6], [7])
    tree = {
        "list": [a, b],
        "pair": Pair(c, on(device, np.arange(2))),
        "deep": OrderedDict(last=Weighted(d, 0.5), name="text", nothing=None, empty=()),
    }
    found = run(dnn.grad(f))(tree)
    assert [*map(type, found.values())] == [list, Pair, OrderedDict]
    assert [values(g).tolist() for g in (*found["list"], found["pair"].left)] == [
        [3, 4],
        [1, 2],
        [3, 3],
    ]
    assert_equal(found["deep"].pop("last").value, [0.5])
    assert found["pair"].right is None
    assert found["deep"] == {"name": None, "nothing": None, "empty": ()}
    assert tree["list"][0] is a


@pytest.mark.parametrize(
    ("argnums", "expected"),
    [(0, [3]), (1, [2]), (-1, [2]), ((1, 0), ([2], [3])), ([0], ([3],)), (np.int64(1), [2])],
)
def test_argnums_picks_the_arguments(device, run, argnums, expected):
    loss, found = run(dnn.value_and_grad(_product, argnums))(*on(device, [2], [3]))
    assert_equal(loss, 6)
    if isinstance(expected, tuple):
        assert tuple(values(g).tolist() for g in found) == expected
        assert type(found) is tuple
    else:
        assert_equal(found, expected)


def test_aux_comes_back_as_real_arrays_and_has_no_say_in_the_gradient(device, run):
    def f(x, *, note):
        return (x * x).sum(), {"twice": [2 * x], "note": note}

    x = on(device, [1, 2])
    (loss, aux), gradient = run(dnn.value_and_grad(f, has_aux=True))(x, note="text")
    assert_equal(loss, 5)
    assert_equal(gradient, [2, 4])
    assert (type(aux["twice"][0]), aux["note"]) == (type(x), "text")
    gradient, aux = run(dnn.grad(f, has_aux=True))(x, note=None)
    assert_equal(gradient, [2, 4])
    assert_equal(aux["twice"][0], [2, 4])


def test_what_is_not_used_gets_zeros_and_what_is_used_twice_the_sum(device, run):
    def f(twice, unused, layer, compared):
        return (twice + dnn.where(compared > 0, twice, 0)).sum()

    x, half = on(device, [1, 1]), on(device, np.ones((2, 3), np.float16))
    found = run(dnn.grad(f, range(4)))(x, half, nn.Dense(2, 1).to(device), on(device, [1, -1]))
    assert_equal(found[0], [2, 1])
    assert_equal(found[1], np.zeros((2, 3)))
    assert found[1].dtype == np.float16
    assert {n: values(g).tolist() for n, g in found[2].items()} == {"weight": [[0, 0]], "bias": [0]}
    assert_equal(found[3], [0, 0])


def test_one_array_in_two_places_gets_a_gradient_for_each(device, run):
    x = on(device, [1, 2])
    first, second = run(dnn.grad(lambda a, b: _product(a, 3 * b * b), (0, 1)))(x, x)
    assert_equal(first, [3, 12])
    assert_equal(second, [6, 24])


def test_an_argument_that_is_also_reached_is_a_constant_there(device, run):
    x = on(device, [1, 2])
    assert_equal(run(dnn.grad(lambda a: _product(a, x)))(x), [1, 2])


def test_gradients_share_no_memory_with_each_other_or_with_dy(device):
    a, b, dy = on(device, [1, 2], [3, 4], [5, 6])
    found = dnn.vjp(lambda a, b: (a + b).reshape(2), a, b)[1](dy)
    dnn.fill(found["a"], 0)
    dnn.fill(dnn.vjp(lambda a: a, a)[1](dy)["a"], 0)
    assert_equal(found["b"], [5, 6])
    assert_equal(dy, [5, 6])


def test_a_number_has_a_gradient_if_it_is_asked_for(device):
    x = on(device, [1, 2])
    assert_equal(dnn.grad(_product, 1)(x, 3.0), 3)
    assert list(dnn.vjp(_product, x, 3.0)[1]()) == ["a"]
    assert_equal(dnn.vjp(_product, x, 3.0, wrt="b")[1]()["b"], 3)
    for number in 3.0, np.float32(3):
        found = dnn.grad(lambda t: t * t)(number)
        assert (found, found.dtype) == (6, np.result_type(number))


def test_stop_gradient_makes_constants_of_a_tree(device, run):
    def f(x):
        fixed = dnn.stop_gradient({"x": x, "more": [x * x, 2]})
        return (x * fixed["x"] + fixed["more"][0] * fixed["more"][1]).sum()

    x = on(device, [1, 2])
    loss, gradient = run(dnn.value_and_grad(f))(x)
    assert_equal(loss, 15)
    assert_equal(gradient, [1, 2])
    assert dnn.stop_gradient(x) is x


def test_stop_gradient_holds_for_a_parameter(device, run):
    def f(model):
        return _product(model.weight, dnn.stop_gradient(model.weight))

    model = nn.Dense(2, 2, bias=False).to(device)
    assert_equal(run(dnn.grad(f))(model)["weight"], values(model.weight))


def test_an_inner_gradient_does_not_mistake_an_outer_variable_for_its_own(device, run):
    def f(x):
        return x * dnn.grad(lambda y: x + y)(x)

    assert_equal(run(dnn.grad(f))(on(device, 5.0)), 1)


def test_a_gradient_penalty_trains_a_layer(device, run):
    def penalty(model, x):
        return (dnn.grad(lambda x: model(x).sum())(x) ** 2).sum()

    model = nn.Dense(3, 1).to(device)
    found = run(dnn.grad(penalty))(model, on(device, random((4, 3))))
    assert_close(found["weight"], 8 * values(model.weight))
    assert_equal(found["bias"], [0])


def test_layers_may_lie_in_trees_and_share_parameters(device, run):
    def f(models, x):
        return (models["first"](x) + 2 * models["rest"][0](x)).sum()

    first, second = (nn.Dense(2, 1).to(device) for _ in range(2))
    second.weight = first.weight
    found = run(dnn.grad(f))({"first": first, "rest": [second]}, on(device, [[1, 2]]))
    for gradients, bias in (found["first"], 1), (found["rest"][0], 2):
        assert_equal(gradients["weight"], [[3, 6]])
        assert_equal(gradients["bias"], [bias])


def test_a_layer_that_is_not_asked_for_still_passes_gradients_on(device, run):
    head, tail = (nn.Dense(1, 1, bias=False).to(device) for _ in range(2))
    found = run(dnn.grad(lambda head, tail, x: tail(head(x)).sum()))(head, tail, on(device, [[2]]))
    assert_close(found["weight"], 2 * values(tail.weight))


def test_rnn_weights_get_rnn_weights(device, run):
    def f(held, x):
        weights = held[0]
        return dnn.rnn(x, weights)[0].sum() + weights.state_dict()["bias_ih_l0"].sum()

    weights, x = dnn.RNNWeights("gru", 2, 3, device=device), on(device, random((4, 2, 2)))
    (y, _, _), backward = dnn.vjp(dnn.rnn, x, weights)
    expected = backward((dnn.ones_like(y), None, None))["weights"].state_dict()
    (found,) = run(dnn.grad(f))([weights], x)
    assert isinstance(found, dnn.RNNWeights)
    for name, gradient in found.state_dict().items():
        assert_close(gradient, values(expected[name]) + (name == "bias_ih_l0"))


def test_vjp_keys_gradients_by_the_names_of_parameters(device):
    def f(a, /, model, *rest, scale, count, **more):
        return model(a) * scale + rest[1] * count + more["extra"]

    a, one, two, scale, extra, dy = on(device, [[2]], [1], [1], [3], [1], [[1]])
    model = nn.Dense(1, 1, bias=False).to(device)
    _, backward = dnn.vjp(f, a, model, one, two, scale=scale, count=4, extra=extra)
    found, w = backward(dy), values(model.weight)
    assert list(found) == list(backward.inputs) == ["a", "model", "rest", "scale", "extra"]
    assert_close(found["a"], 3 * w)
    assert_close(found["scale"], 2 * w[0])
    assert_equal(found["model"]["weight"], [[6]])
    assert [values(g).item() for g in (*found["rest"], found["extra"])] == [0, 4, 1]


def test_vjp_takes_partials_methods_and_captured_functions(device):
    class Scaler:
        def apply(self, a, b):
            return _product(a, b)

    a, b = on(device, [2], [3])
    for f in (
        partial(_product, b=b),
        partial(Scaler().apply, b=b),
        partial(dnn.capture(_product), b=b),
    ):
        assert_equal(dnn.vjp(f, a)[1]()["a"], [3])
    assert list(dnn.vjp(dnn.capture(Scaler().apply), a, b, wrt=["b"])[1]()) == ["b"]


def test_a_function_without_a_signature_has_its_gradients_under_args():
    assert dnn.vjp(max, np.array(1.0), np.array(2.0))[1]() == {"args": (0, 1)}


def test_dy_is_made_up_as_the_result_is(device, run):
    def both(x, dy):
        _, backward = dnn.vjp(lambda x: {"sum": x.sum(), "rows": (2 * x, x * x, "text")}, x)
        return [
            backward(given)["x"]
            for given in (
                {"sum": 3},
                {"rows": (dy, None, None)},
                {"sum": 1, "rows": [dy, dy, None]},
            )
        ]

    found = run(both)(*on(device, [1, 2], [1, 10]))
    assert [values(g).tolist() for g in found] == [[3, 3], [2, 20], [5, 61]]


def test_gradients_of_a_function_are_blended_into_out(device, run):
    def add(a, b):
        _, backward = dnn.vjp(lambda pair: _product(*pair), [a, b])
        return backward(out={"pair": [total, None]}, alpha=2, beta=1)["pair"][1]

    total = on(device, [100])
    assert_equal(run(add)(*on(device, [2], [3])), [4])
    assert_equal(total, [106])


def test_results_return_to_the_library_of_the_first_array(any_library, run):
    def f(x, model):
        return _product(model.weight, model.weight) + x.sum(), model.weight * 2

    x = any_library.put(np.float32([1, 2]))
    model = nn.Dense(2, 1).to(any_library.device)
    (loss, aux), (dx, found) = run(dnn.value_and_grad(f, (0, 1), has_aux=True))(x, model)
    for array in loss, aux, dx, *found.values():
        assert isinstance(array, any_library.result_type)
    assert_equal(any_library.get(dx), [1, 1])
    assert_close(any_library.get(found["weight"]), 2 * values(model.weight))
    assert_equal(any_library.get(found["bias"]), [0])


def test_arguments_may_be_of_different_libraries():
    tensor = libraries.load("torch-cpu").put(np.float32([3]))
    found = dnn.grad(lambda a, b: _product(b, a), (0, 1))(np.float32([2]), tensor)
    assert [(type(g), g.item()) for g in found] == [(np.ndarray, 3), (np.ndarray, 2)]


def test_outside_capture_values_can_be_looked_at(device, capsys):
    def f(x):
        print(f"{x.sum():.1f}", x)
        assert x[0].item() == float(x[0])
        return x.sum() * (float(x[0]) if x.sum() > 0 else -1)

    assert_equal(dnn.grad(f)(on(device, [3, 2])), [3, 3])
    assert_equal(dnn.grad(f)(on(device, [1, -2])), [-1, -1])
    assert capsys.readouterr().out.startswith("5.0 Traced([3. 2.])")


def test_threads_differentiate_one_model_at_once_while_another_calls_it(device):
    model, meeting = nn.Dense(1, 1).to(device), Barrier(3, timeout=60)

    def f(model, x):
        meeting.wait()
        y = model(x)
        meeting.wait()
        return y.sum()

    inputs = on(device, [[1]], [[2]], [[3]])
    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(dnn.grad(f), model, x) for x in inputs[:2]]
        assert type(f(model, inputs[2])) in (np.float32, dnn.Array)
        assert [values(future.result()["weight"]).item() for future in futures] == [1, 2]


def test_a_backward_pass_keeps_only_what_it_reads_and_grad_keeps_nothing():
    def f(x, shift):
        return dnn.exp(x * 2 + shift - 1)

    def arrays_held():
        return round(tracemalloc.get_traced_memory()[0] / (4 << 16))

    gradient = dnn.grad(lambda x: f(x, x).sum())
    gradient(random(1 << 16))
    gc.disable()
    tracemalloc.start()
    try:
        backward = dnn.vjp(lambda pair: f(*pair), [x := random(1 << 16), x], wrt=[])[1]
        del x
        assert arrays_held() == 0
        x = random(1 << 16)
        backward = dnn.vjp(f, x, random(1 << 16), wrt="x")[1]
        assert arrays_held() == 2  # x, and one for the exponential
        del backward
        gradient(x)
        assert arrays_held() == 1
    finally:
        tracemalloc.stop()
        gc.enable()


def test_a_model_is_freed_with_its_last_reference(device):
    model, x = nn.Sequential(nn.Dense(2, 2), nn.BatchNorm(2)).to(device), on(device, random((3, 2)))
    references = [weakref.ref(item) for item in (model, model[0].weight, x)]
    gc.disable()
    try:
        dnn.grad(lambda model, x: model(x, training=True).sum())(model, x)
        dnn.vjp(model, x)[1](x)
        del model, x
        assert [reference() for reference in references] == [None] * 3
    finally:
        gc.enable()


_X = np.ones(2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: dnn.grad(_X), "f must be a function"),
        (lambda: dnn.grad(_product, "a"), "argnums must be an integer"),
        (lambda: dnn.grad(_product, 2)(_X, _X), "argnums is 2, but _product got 2"),
        (lambda: dnn.grad(_product, (0, -2))(_X, _X), "names an argument twice"),
        (lambda: dnn.grad(_product)(np.arange(2), _X), "argument 0 of _product must hold"),
        (lambda: dnn.grad(lambda x: x)(_X), r"shape \(2,\)\. Reduce it"),
        (lambda: dnn.grad(lambda x: float(x.sum()))(_X), "must return a float.*got the number 2.0"),
        (lambda: dnn.grad(lambda x: (x.sum(), x))(_X), "pass has_aux=True"),
        (lambda: dnn.grad(_product, has_aux=True)(_X, _X), "must return a pair"),
        (lambda: dnn.stop_gradient(nn.Identity()), "not a layer"),
        (lambda: dnn.vjp(_X), "f must be a function"),
        (lambda: dnn.vjp(_product, _X, _X, wrt="c"), r"wrt must be out of \['a', 'b'\]"),
        (lambda: dnn.vjp(lambda x: (x, x), _X)[1](), "dy is needed"),
        (lambda: dnn.vjp(lambda x: (x, x), _X)[1]([_X]), "dy must be a tuple of 2"),
        (lambda: dnn.vjp(lambda x: {"y": x}, _X)[1]({"z": _X}), r"keyed by \['y'\]"),
        (lambda: dnn.vjp(lambda x: (x, x), _X)[1]((_X, _X[:1])), r"dy\[1\] must have shape"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(dnn.Error, match=message):
        call()
