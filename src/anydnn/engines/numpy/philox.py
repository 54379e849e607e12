"""Philox4x32-10 (Salmon et al., 2011), and the dropout masks that it gives."""

import numpy as np

from anydnn.arrays.view import Shape, packed_strides
from anydnn.engines.numpy.tiles import Box, sizes
from anydnn.problems.dropout import Rate

_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_LOW = (1 << 32) - 1


def philox(key: np.ndarray, counters: np.ndarray) -> np.ndarray:
    """Four uint32, on a new last axis, for each of `counters`.

    These are the low halves of Philox's counter. `key` is its key, then the high half.
    """
    seed, count = map(int, key)
    counters = counters.astype(np.uint64, copy=False)
    a, b = counters & _LOW, counters >> 32
    c, d, spare = np.full_like(a, count & _LOW), np.full_like(a, count >> 32), np.empty_like(a)
    for step in range(10):
        a *= _MULTIPLIERS[0]
        c *= _MULTIPLIERS[1]
        for half, (word, product) in enumerate(((b, c), (d, a))):
            word ^= np.right_shift(product, 32, out=spare)
            word ^= ((seed >> 32 * half) + step * _KEY_STEPS[half]) & _LOW
            word &= _LOW
        a, b, c, d = b, c, d, a  # the products lose their high halves in the next round
    return np.stack((a, b, c, d), axis=-1, dtype=np.uint32, casting="unsafe")


def kept(key: np.ndarray, rate: Rate, shape: Shape, box: Box) -> np.ndarray:
    """The part `box` of the boolean mask for a tensor of `shape`."""
    tile, strides = sizes(box), packed_strides(shape)
    # From `axis` on, the box is one run of positions.
    axis = max((a for a, n in enumerate(shape) if tile[a] < n), default=0)
    length = tile[axis] * strides[axis]
    starts = np.array([box[axis].start * strides[axis]])
    for cut, stride in zip(box[:axis], strides, strict=False):
        starts = np.add.outer(starts, np.arange(cut.start, cut.stop) * stride).ravel()
    shifts = starts % 4
    counters = np.add.outer(starts // 4, np.arange((int(shifts.max()) + length + 3) // 4))
    runs = philox(key, counters).reshape(len(starts), -1) >= rate.threshold
    mask = runs[:, :length]
    for shift in set(shifts.tolist()) - {0}:
        mask[shifts == shift] = runs[shifts == shift, shift : shift + length]
    return mask.reshape(tile)
