import copy
import math
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given

import anydnn as dnn
from anydnn.engines.numpy.philox import philox
from tests.cases import draws, examples
from tests.reference import check, torch
from tests.samples import FORMS, assert_equal, channels_last, on, random, row_major, values

# The known answers published with Random123: counter, key, result.
KNOWN = [
    ("00000000 00000000 00000000 00000000", "00000000 00000000",
     "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
    ("ffffffff ffffffff ffffffff ffffffff", "ffffffff ffffffff",
     "408f276d 41c83b0e a20bc7c6 6d5451fd"),
    ("243f6a88 85a308d3 13198a2e 03707344", "a4093822 299f31d0",
     "d16cfe09 94fdcceb 5001e420 24126ea1"),
]  # fmt: skip


def mask(shape, p, seed, count=0):
    """By the documented rule."""
    size = math.prod(shape)
    words = philox(np.array([seed, count], np.uint64), np.arange(size // 4 + 1))
    return words.ravel()[:size].reshape(shape) >= p * 2**32


def formula(x, p, rng):
    return x * torch.tensor(mask(x.shape, p, rng)) / (1 - p)


@pytest.mark.parametrize("known", KNOWN)
def test_philox_gives_the_published_answers(known):
    counter, key, result = (np.array([int(w, 16) for w in t.split()], "<u4") for t in known)
    low, high = counter.view("<u8")
    assert_equal(philox(np.array([*key.view("<u8"), high]), np.array([low])), [result])


@examples(8)
@given(draw=draws())
def test_one_seed_gives_one_mask_in_any_form(dtype, draw):
    shape = draw.each(draw.between(0, 4), 1, 3, 4, 7, 8, 16)
    arrays, keywords = draw.placed({"x": random(shape, dtype)}, has_layout=False, has_blend=False)
    check(dnn.dropout, formula, arrays, p=0.25, rng=draw.seed << 32 | 5, **keywords)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("shape", [(2, 24, 56, 56), (3, 16, 45, 47), (3, 5, 45, 47)], ids=str)
def test_large_arrays_get_the_same_mask(shape, form, device):
    x = on(device, form(np.ones(shape, np.float16)))
    assert_equal(dnn.dropout(x, 0.5, rng=3), 2 * mask(shape, 0.5, 3))


@pytest.mark.parametrize(
    "shape", [(59, 29, 53, 47), (87, 999, 7, 7), (37, 221, 30, 18), (11, 2056, 191)], ids=str
)
def test_channels_last_images_of_any_size_get_the_same_mask_in_place(shape, gpu):
    x = random(shape, np.float16)
    array = on(gpu, channels_last(x))
    dnn.dropout(array, 0.5, rng=3, out=array)
    assert_equal(array, 2 * x * mask(shape, 0.5, 3))


@pytest.mark.parametrize("p", [0.001, 0.3, 0.9])
def test_elements_are_dropped_at_the_rate_and_independently(p, device):
    size = 200_000
    x, rng = on(device, np.ones(size, np.float32)), dnn.Generator(1)
    first, second = (values(dnn.dropout(x, p, rng=rng)) == 0 for _ in range(2))
    for dropped, rate in [(first, p), (first & second, p * p), (first & np.roll(first, 1), p * p)]:
        assert abs(dropped.sum() - size * rate) < 5 * math.sqrt(size * rate) + 1


@pytest.mark.parametrize(("p", "expected"), [(0, [1, -2, np.nan]), (1, [0, 0, np.nan])])
def test_the_ends_of_the_range_are_pytorchs(p, expected, device):
    x = on(device, [1, -2, np.nan])
    y, backward = dnn.vjp(dnn.dropout, x, p)
    assert_equal(y, expected)
    assert_equal(backward(x)["x"], expected)


@pytest.mark.parametrize("form", [row_major, channels_last])
def test_in_place(form, device):
    x = on(device, form(np.ones((2, 8, 5, 5), np.float32)))
    assert_equal(dnn.dropout(x, 0.5, rng=1, out=x), 2 * mask(x.shape, 0.5, 1))


def test_an_empty_array(device):
    assert dnn.dropout(on(device, np.ones((0, 3), np.float32)), 0.5).shape == (0, 3)


def test_the_gradient_has_the_mask_of_its_own_call(device):
    x, rng = on(device, np.ones(99, np.float32)), dnn.Generator()
    rng.state = [2**64 - 1, 2**40]
    calls = [dnn.vjp(dnn.dropout, x, 0.5, rng=rng) for _ in range(2)]
    for count, (y, backward) in enumerate(calls, 2**40):
        for result in (y, backward(x)["x"], backward(x)["x"]):
            assert_equal(result, 2 * mask((99,), 0.5, 2**64 - 1, count))


def test_each_replay_draws_a_new_mask(device):
    def step(x):
        y, backward = dnn.vjp(dnn.dropout, x, 0.5, rng=rng)
        return y, backward(x)["x"], dnn.dropout(x, 0.5, rng=9)

    x, rng = on(device, np.ones(99, np.float32)), dnn.Generator(4)
    replay = dnn.capture(step, x)
    for count in range(3):
        y, dx, seeded = replay(x)
        assert_equal(y, 2 * mask((99,), 0.5, 4, count))
        assert_equal(dx, values(y))
        assert_equal(seeded, 2 * mask((99,), 0.5, 9))


def test_only_a_call_that_runs_advances_a_generator(device, cache_folder):
    x, rng = on(device, np.ones(99, np.float32)), dnn.Generator(4)
    with dnn.options(tune=True):
        run = dnn.plan(dnn.dropout, x, 0.5, rng=rng)
    with pytest.raises(dnn.ArgumentError, match="p must be"):
        dnn.dropout(x, 2, rng=rng)
    with pytest.raises(dnn.ArgumentError, match="overlaps"):
        dnn.dropout(x[1:], 0.5, rng=rng, out=x[:-1])
    for count in range(2):
        assert_equal(run(x), 2 * mask((99,), 0.5, 4, count))


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda g: pickle.loads(pickle.dumps(g))]
)
def test_a_copy_of_a_generator_goes_on_by_itself(clone):
    x, rng = np.ones(99), dnn.Generator()
    dnn.dropout(x, 0.5, rng=rng)
    other = clone(rng)
    assert_equal(dnn.dropout(x, 0.5, rng=rng), dnn.dropout(x, 0.5, rng=other))


def test_threads_that_share_a_generator_never_share_a_mask():
    x, rng = np.ones(99), dnn.Generator(0)
    with ThreadPoolExecutor(8) as pool:
        masks = set(pool.map(lambda _: dnn.dropout(x, 0.5, rng=rng).tobytes(), range(200)))
    assert len(masks) == rng.state[1] == 200


def test_forked_workers_draw_different_masks(python):
    printed = python("""
        import os, warnings, numpy as np, anydnn as dnn
        warnings.simplefilter("ignore")
        for _ in range(2):
            if not os.fork():
                print(np.packbits(dnn.dropout(np.ones(128), 0.5) > 0).tobytes().hex(), flush=True)
                os._exit(0)
            os.wait()
    """)
    assert len(set(printed.split())) == 2


@pytest.mark.parametrize("p", [-0.1, 1.5, np.nan, "0.5", None, True])
def test_a_bad_probability_is_refused(p):
    with pytest.raises(dnn.ArgumentError, match="dropout: p must be"):
        dnn.dropout(np.ones(3), p)


@pytest.mark.parametrize("seed", [-1, 2**64, 1.0, True, np.random.default_rng(0)])
def test_a_bad_seed_is_refused(seed):
    with pytest.raises(dnn.ArgumentError, match="dropout: rng must be"):
        dnn.dropout(np.ones(3), 0.5, rng=seed)
    with pytest.raises(dnn.ArgumentError, match="seed must be"):
        dnn.Generator(seed)


@pytest.mark.parametrize("state", [[1], [1, -1], np.ones(2), 5, None])
def test_a_bad_state_changes_nothing(state):
    rng = dnn.Generator(3)
    with pytest.raises(dnn.ArgumentError, match="state must be"):
        rng.state = state
    assert rng.state.tolist() == [3, 0]
