"""One plan for every length of a cache."""

import numpy as np
import pytest

import anydnn as dnn
from anydnn import nn
from tests.samples import assert_close, on, random

pytestmark = pytest.mark.usefixtures("no_plans")

LENGTHS = [*range(290, 310), 1021, 300]


def expected(q, k, v, mask=0):
    q, k, v = (np.repeat(a.astype(float), q.shape[1] // a.shape[1], 1) for a in (q, k, v))
    if np.asarray(mask).dtype == bool:
        mask = np.where(mask, 0, -np.inf)
    scores = q @ k.swapaxes(2, 3) / np.sqrt(q.shape[3]) + mask
    weights = np.exp(scores - scores.max(3, keepdims=True))
    return weights / weights.sum(3, keepdims=True) @ v


def operands(length, queries=1, key_heads=2):
    q = random((2, 4, queries, 32), np.float16)
    return q, *(random((2, key_heads, length, 32), np.float16) for _ in range(2))


def attend(device, *arrays, mask=None, **keywords):
    mask = None if mask is None else dnn.to_device(mask, device)
    return dnn.to_numpy(dnn.attention(*on(device, *arrays), mask=mask, **keywords))


def test_slices_of_a_buffer_share_a_plan_and_nothing_past_them_is_read(any_library):
    q, *buffers = operands(1100)
    for length in LENGTHS:
        k, v = (a.copy() for a in buffers)
        k[:, :, length:] = v[:, :, length:] = np.nan
        sliced = [any_library.put(a)[:, :, :length] for a in (k, v)]
        y = dnn.to_numpy(dnn.attention(any_library.put(q), *sliced))
        assert_close(y, expected(q, k[:, :, :length], v[:, :, :length]), dtype=np.float16)
    assert dnn.cache.info().misses == 1


MASKS = {
    "none": lambda n: None,
    "padding": lambda n: np.arange(n) >= np.array([0, n // 3])[:, None, None, None],
    "one axis": lambda n: np.arange(n) % 3 > 0,
    "added": lambda n: random((4, 1, n), np.float32) - np.float32(1e4),
    "no key axis": lambda n: np.ones((2, 1, 1, 1), bool),
}


@pytest.mark.parametrize("name", MASKS)
@pytest.mark.parametrize("key_heads", [2, 4])
def test_joined_caches_and_their_masks_plan_once_for_each_alignment(name, key_heads, device):
    for length in LENGTHS:
        arrays, mask = operands(length, 1, key_heads), MASKS[name](length)
        y = attend(device, *arrays, mask=mask)
        assert_close(y, expected(*arrays, 0 if mask is None else mask), dtype=np.float16)
    assert dnn.cache.info().misses <= (5 if name in ("padding", "added") else 1)


def test_a_layer_shares_the_plan_but_its_gradient_does_not(device):
    class Attend(nn.Layer):
        def forward(self, q, k, v):
            return dnn.attention(q, k, v)

    for length in 300, 301, 302:
        arrays = operands(length)
        y = Attend()(*on(device, *arrays))
        assert_close(dnn.to_numpy(y), expected(*arrays), dtype=np.float16)
    assert dnn.cache.info().misses == 1
    dv = dnn.grad(lambda *arrays: Attend()(*arrays).sum(), argnums=2)(*on(device, *arrays))
    assert_close(dnn.to_numpy(dv).astype(float).sum(2), np.full((2, 2, 32), 2.0), dtype=np.float16)


def test_a_window_follows_the_last_key_from_the_first_token_on(device):
    for length in [*range(1, 12), 70, 5, 300, 9, 600]:
        arrays = operands(length, queries=min(length, 2))
        behind = np.arange(length)[-2:, None] - np.arange(length)
        y = attend(device, *arrays, causal="end", window=7)
        assert_close(y, expected(*arrays, (behind >= 0) & (behind < 7)), dtype=np.float16)
    assert dnn.cache.info().misses == 2


@pytest.mark.parametrize("options", [{}, {"dropout": 0.3, "rng": 5}], ids=["plain", "dropout"])
def test_the_bits_do_not_depend_on_which_length_came_first(options, device):
    arrays = operands(700)
    alone = attend(device, *arrays, **options)
    for first in 3, 290, 2000:
        dnn.cache.clear()
        attend(device, *operands(first), **options)
        np.testing.assert_array_equal(attend(device, *arrays, **options), alone)


def test_bad_calls_are_refused_as_on_a_first_call(device):
    q, k, v = on(device, *operands(400))
    mask = dnn.to_device(np.ones(400, bool), device)

    def call(keys, values, masked, valid):
        cache = k[:, :, :keys], v[:, :, :values]
        return dnn.attention(q, *cache, mask=mask[:masked], lengths=[1, valid])

    call(300, 300, 300, 300), call(310, 310, 310, 310)
    assert dnn.cache.info().misses == 1
    for sizes, message in [
        ((320, 319, 320, 9), "v must have shape"),
        ((320, 320, 300, 9), "mask must broadcast"),
        ((290, 290, 290, 295), "from 0 to the 290 keys"),
    ]:
        with pytest.raises(dnn.ArgumentError, match=message):
            call(*sizes)


def test_out_is_checked_against_the_true_length(device):
    q, cache = random((1, 1, 1, 32), np.float16), random((1, 1, 400, 32), np.float16)
    queries, buffer = on(device, q, cache.copy())

    def call(length, place):
        part = buffer[:, :, :length]
        return dnn.attention(queries, part, part, out=buffer[:, :, place : place + 1])

    call(350, 399)
    y = dnn.to_numpy(call(300, 300))
    assert_close(y, expected(q, *[cache[:, :, :300]] * 2), dtype=np.float16)
    assert dnn.cache.info().misses == 1
    with pytest.raises(dnn.ArgumentError, match="out overlaps k"):
        call(361, 360)


@pytest.mark.parametrize(
    "view",
    [
        lambda a: a[:, :, ::-1],
        lambda a: a[..., 1:33],
        lambda a: a[..., ::2],
        lambda a: dnn.broadcast_to(a[:, :, :1], a.shape),
    ],
    ids=["reversed", "misaligned", "spaced", "repeated"],
)
def test_other_layouts_do_not_borrow_the_plan(view, device):
    q = random((2, 4, 1, 32), np.float16)
    for length, form in (300, lambda a: a), (301, view), (333, view), (290, lambda a: a):
        k = form(dnn.to_device(random((2, 2, length, 64), np.float16), device))[..., :32]
        y = dnn.attention(dnn.to_device(q, device), k, k)
        assert_close(dnn.to_numpy(y), expected(q, *[dnn.to_numpy(k)] * 2), dtype=np.float16)
