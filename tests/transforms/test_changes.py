"""A captured function gives what the function would, whatever has changed since it was prepared."""

import gc
import types
import weakref
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import anydnn as dnn
from anydnn import nn
from anydnn.cuda import streams
from anydnn.cuda.device import parse
from tests import libraries
from tests.captures import prepared
from tests.samples import assert_close, assert_equal, on, random, values

_global = None


@pytest.mark.parametrize("name", ["torch-cpu", "torch-gpu"])
@pytest.mark.parametrize("is_view", [False, True])
def test_a_pytorch_weight_may_be_given_other_data(name, is_view):
    put, get = (library := libraries.load(name)).put, library.get
    w, x = put(np.float32([[1, 2]])), put(np.float32([[1, 1]]))
    step = dnn.capture(lambda x: dnn.dense(x, w[:1] if is_view else w), x)
    for total in 9, 27:
        w.data = w.data * 3
        litter = [put(np.float32([[-1, -1]])) for _ in range(8)]
        assert_equal(get(step(x)), [[total]])
        assert all(get(a).tolist() == [[-1, -1]] for a in litter)


def _recurrent(library):
    weights = dnn.RNNWeights("lstm", 3, 4, device=library.device)
    return lambda x, lengths: dnn.rnn(x, weights, lengths=lengths)[1]


def _layer(library):
    model = nn.Sequential(nn.GRU(3, 4, output="last")).to(library.device)
    return lambda x, lengths: model(x, lengths=lengths)


def _ctc(library):
    return lambda x, lengths: dnn.ctc_loss(dnn.log_softmax(x), [1, 2], lengths, [1, 1])


@pytest.mark.parametrize("is_passed", [False, True], ids=["reached", "passed"])
@pytest.mark.parametrize("build", [_recurrent, _layer, _ctc])
def test_lengths_on_the_host_are_read_at_each_call(any_library, build, is_passed):
    function, lengths = build(any_library), np.array([5, 5])
    both = dnn.value_and_grad(lambda x, lengths: function(x, lengths).sum())
    step = dnn.capture(both if is_passed else lambda x, _: both(x, lengths))
    x, programs = any_library.put(random((5, 2, 3))), set()
    for lengths[:] in [5, 5], [2, 4], [2, 4], [3, 1]:
        found = step(x, lengths.copy() if is_passed else None)
        for array, expected in zip(found, both(x, lengths), strict=True):
            assert_close(any_library.get(array), any_library.get(expected), least_scale=1)
        programs.add(prepared(step))
    assert len(programs) == 1
    lengths[0] = 6
    with pytest.raises(dnn.ArgumentError, match="lengths"):
        step(x, lengths if is_passed else None)


@pytest.mark.parametrize("build", [_recurrent, _layer, _ctc])
def test_a_list_of_lengths_that_it_reaches_may_change(device, build):
    function, lengths = build(types.SimpleNamespace(device=device)), [5, 5]
    step, x = dnn.capture(lambda x: function(x, lengths)), on(device, random((5, 2, 3)))
    for lengths[:] in [5, 5], [2, 4]:
        assert_close(step(x), values(function(x, lengths)))


def test_variables_that_are_given_other_arrays_are_followed(device):
    global _global
    local, _global, x = on(device, [1], [10], [0])
    held = types.SimpleNamespace(rows=[{"w": on(device, [100])}])

    def helper(x):
        return x + _global

    step = dnn.capture(lambda x: helper(x) + local + held.rows[0]["w"])
    assert_equal(step(x), [111])
    local = on(device, [2])
    assert_equal(step(x), [112])
    _global = on(device, [20])
    assert_equal(step(x), [122])
    held.rows[0]["w"] = on(device, [200])
    assert_equal(step(x), [222])
    _global = None


def test_a_variable_is_followed_if_it_holds_a_view_and_is_used_through_another(device):
    w, x = on(device, [1, 2]).reshape(1, 2), on(device, [[1, 1]])
    step = dnn.capture(lambda x: x @ w.T, x)
    w = on(device, [3, 4]).reshape(1, 2)
    assert_equal(step(x), [[7]])


@pytest.mark.parametrize("kind", ["module", "class", "base class", "slots"])
def test_an_attribute_that_is_given_another_array_is_followed(device, kind):
    holder = {
        "module": types.ModuleType("weights"),
        "slots": type("Weights", (), {"__slots__": ("w",)})(),
    }.get(kind, type("Weights", (), {}))
    seen = type("Derived", (holder,), {})() if kind == "base class" else holder
    step, x = dnn.capture(lambda x: x * seen.w), on(device, [1])
    for factor in 2, 5:
        holder.w = on(device, [factor])
        assert_equal(step(x), [factor])


@pytest.mark.parametrize("kind", [property, staticmethod, classmethod])
def test_a_variable_is_followed_through_any_kind_of_method(device, kind):
    owner = type("Owner", (), {"get": kind(lambda *_: w)})()
    step = dnn.capture(lambda x: x * (owner.get if kind is property else owner.get()))
    for factor in 2, 5:
        w = on(device, [factor])
        assert_equal(step(on(device, [1])), [factor])


@pytest.mark.parametrize("kind", [list, deque])
def test_a_list_of_arrays_may_grow_and_shrink(device, kind):
    terms, x = kind([on(device, [1])]), on(device, [0])
    step = dnn.capture(lambda x: sum(terms, x), x)
    terms.append(on(device, [2]))
    assert_equal(step(x), [3])
    terms.pop()
    assert_equal(step(x), [1])


def test_a_variable_that_is_given_another_model_is_followed(device):
    model, x = nn.Dense(2, 2).to(device), on(device, random((1, 2)))
    step = dnn.capture(lambda x: model(x), x)
    model = nn.Dense(2, 3).to(device)
    assert_close(step(x), values(model(x)))


def test_a_numpy_number_in_a_layer_is_followed(device):
    class Scaled(nn.Layer):
        def forward(self, x):
            return x * float(self.factor)

    model, x = Scaled(), on(device, [1])
    step = dnn.capture(model)
    for model.factor in np.float32([2, 5]):
        assert_equal(step(x), [model.factor])


def test_a_global_array_in_a_layers_own_vjp_is_followed(device):
    class Shifted(nn.Layer):
        def vjp(self, x, wrt, **mode):
            return dnn.add(x, _global), lambda dy: {"x": dy}

    global _global
    step, x = dnn.capture(Shifted()), on(device, [1])
    for shift in 2, 5:
        _global = on(device, [shift])
        assert_equal(step(x), [1 + shift])
    _global = None


def test_it_is_prepared_again_under_other_options(device):
    x, step = on(device, [[1, 2]]), dnn.capture(dnn.softmax)
    step(x)
    before = prepared(step)
    with dnn.options(deterministic=True):
        step(x)
        assert prepared(step) is not before
    step(x)
    assert prepared(step) is before


def test_numbers_that_are_equal_but_not_the_same_are_told_apart(device):
    step, x = dnn.capture(lambda x, number: 1 / (x * number)), on(device, [1])
    assert [values(step(x, zero)).item() for zero in (0.0, -0.0)] == [np.inf, -np.inf]
    step(x, np.nan)
    before = prepared(step)
    step(x, float("nan"))
    assert prepared(step) is before


def test_an_array_that_another_library_makes_inside_is_made_at_each_call():
    source = np.random.default_rng(0)
    step = dnn.capture(lambda x: x + source.random(2))
    with pytest.warns(UserWarning, match="run call by call") as caught:
        first = step(np.zeros(2))
    assert caught[0].filename == __file__
    assert f"(at test_changes.py:{step.__wrapped__.__code__.co_firstlineno})" in str(caught[0])
    assert not np.array_equal(first, step(np.zeros(2)))


@pytest.mark.parametrize("is_aged", [False, True])
def test_an_array_that_is_made_inside_is_noticed_though_a_cycle_holds_it(is_aged):
    def noisy(x):
        noise = rng.random(3)

        def repeat(count):
            return repeat(count - 1) + noise if count else x

        if is_aged:
            gc.collect()
        return repeat(2)

    rng, step, x = np.random.default_rng(0), dnn.capture(noisy), np.zeros(3)
    with pytest.warns(UserWarning, match="call by call"):
        assert not np.array_equal(step(x), step(x))


def test_a_view_that_is_taken_inside_is_ordered_with_the_stream_of_its_array(gpu):
    with parse("cuda").active():
        stream = streams.private()
    w = dnn.to_device(np.float32([[1, 2]]), "cuda", stream=stream)
    step = dnn.capture(lambda: w.T * 2)
    assert step().stream == stream
    assert_equal(step(), [[2], [4]])


def test_the_programs_that_were_used_last_are_kept(device):
    @dnn.capture
    def step(x, number):
        traced.append(number)
        return x + number

    traced, x = [], on(device, [0])
    step(x, 1)
    oldest = weakref.ref(prepared(step))
    for number in range(2, 34):
        assert_equal(step(x, number), [number])
        step(x, 2)
    gc.collect()
    assert oldest() is None
    assert "32 kinds" in repr(step)
    assert_equal(step(x, 1), [1])
    assert traced == [*range(1, 34), 1]


def test_a_method_is_captured_for_each_object(device):
    class Trainer:
        def __init__(self, start):
            self.total = on(device, [start])

        @dnn.capture
        def add(self, x):
            """Its docstring."""
            self.total += x
            return dnn.multiply(self.total, 2)

    one, other, x = Trainer(0), Trainer(10), on(device, [1])
    assert [values(t.add(x)).item() for t in (one, other, one, other)] == [2, 22, 4, 24]
    one.total = on(device, [100])
    assert_equal(one.add(x), [202])
    assert_equal(one.total, [101])
    assert (one.add.__name__, one.add.__doc__) == ("add", "Its docstring.")


def test_a_captured_function_inside_another_is_part_of_it(device):
    inner = dnn.capture(lambda x: x * 2)
    assert_equal(dnn.capture(lambda x: inner(inner(x) + 1))(on(device, [1])), [6])
    assert "0 kinds" in repr(inner)


def test_threads_share_one_captured_function(device):
    step = dnn.capture(lambda x: dnn.softmax(x * 0) * x.sum())
    inputs = [on(device, np.full(1 + n % 2, n, np.float32)) for n in range(40)]
    with ThreadPoolExecutor(4) as pool:
        assert [values(y)[0] for y in pool.map(step, inputs)] == list(range(40))


@pytest.mark.parametrize("name", ["lr", "state"])
def test_state_cannot_be_set_inside(name):
    optimizer, rng = nn.SGD(nn.Dense(2, 2), 0.5), dnn.Generator(3)

    def f(x):
        setattr(*((optimizer, "lr", 0.25) if name == "lr" else (rng, "state", [1, 1])))
        return x

    with pytest.raises(dnn.ArgumentError, match=f"{name} cannot be set inside.*test_changes.py"):
        dnn.capture(f, random(2))
    assert (optimizer.lr, rng.state.tolist()) == (0.5, [3, 0])


def test_a_seeded_generator_that_is_made_inside_starts_afresh_in_each_call(device):
    def f(x):
        rng = dnn.Generator(5)
        return dnn.dropout(dnn.dropout(x, 0.5, rng=rng), 0.5, rng=rng)

    x, step = on(device, random(64)), dnn.capture(f)
    for _ in range(3):
        assert_equal(step(x), values(f(x)))


def test_a_tensor_that_is_changed_in_its_layout_or_flags_is_seen():
    torch = pytest.importorskip("torch")
    w, x = torch.tensor([[0.0, 1], [2, 3]]), torch.ones(1, 2)
    step = dnn.capture(lambda x: dnn.dense(x, w), x)
    assert step(x).tolist() == [[1, 5]]
    w.t_()
    assert step(x).tolist() == [[2, 4]]
    w.requires_grad_()
    with pytest.raises(dnn.ArgumentError, match="requires a gradient"):
        step(x)


def test_objects_that_are_merely_in_reach_are_left_alone():
    asked, w = [], np.ones(2)

    class Proxy:
        def __getattr__(self, name):
            asked.append(name)
            return lambda *_: None

    held = {"log": Proxy(), "w": w}
    held["all"] = held
    assert_equal(dnn.capture(lambda x: x * held["w"])(w + 1), [2, 2])
    assert not asked
