"""The host's side of small_window.cu."""

import math

from anydnn.engines.kernels.images import Cells
from anydnn.engines.kernels.indexing import index_type, width_along
from anydnn.engines.kernels.launches import Launch, blocks, instance
from anydnn.problems.pool import AvgPool, AvgPoolBackward, MaxPool, MaxPoolBackward, Pool, ends
from anydnn.problems.problem import Tensor
from anydnn.problems.window import Window

_MOST_CELLS = 64
_LONGEST_RUN = 8
_NAMES = {
    MaxPool: "max_pool",
    MaxPoolBackward: "max_pool_backward",
    AvgPool: "avg_pool",
    AvgPoolBackward: "avg_pool_backward",
}


def suits(window: Window) -> bool:
    """Whether unrolling it makes a kernel of a sensible size."""
    return max(math.prod(window.size), math.prod(window.stride), *window.extent) <= _MOST_CELLS


def launch(p: Pool) -> Launch:
    window, (x, y) = p.window, ends(p)
    out, tensors = next(iter(p.written.values())), list(p.tensors.values())
    units = 5 - x.ndim
    pooled = [tensor for tensor in tensors if tensor is not x]
    channels_last = x.shape[1] > 1 and [a for a in out.order if x.shape[a] > 1][-1] == 1
    channels = width_along(tensors, 1) if channels_last else 1
    run = _run(p, channels_last)
    widths = (1, 1) if channels_last else (width_along([x], -1), width_along(pooled, -1))
    places = map(math.gcd, widths, (run * window.stride[-1], run))

    counts = y.shape[2:] if out is y else tuple(map(blocks, x.shape[2:], window.stride))
    index = index_type(*tensors, reach=math.prod(x.shape[2:]))
    shape = (*x.shape[:2], *counts[:-1], blocks(counts[-1], run))
    cells = Cells.of(shape, channels_last, channels, index)
    axes = [(1, 1, 1, 0)] * units
    axes += zip(window.size, window.stride, window.dilation, window.before, strict=True)
    tiling = instance("Tiles", *(instance("Axis", *axis) for axis in axes), run, cells.type)

    is_mean = isinstance(p, AvgPool | AvgPoolBackward)
    counts_padding = isinstance(p, AvgPool | AvgPoolBackward) and p.count_padding
    counted = window if counts_padding else window.unpadded()
    starts = [0] * units + [-before for before in counted.before]
    stops = [1] * units + [
        n + pair[1] for n, pair in zip(x.shape[2:], counted.padding, strict=True)
    ]
    is_even = counted == window and window.outputs(x.shape[2:]) == y.shape[2:]

    operands: list[Tensor | None] = [*tensors]
    options = [is_even] if is_mean else []
    if isinstance(p, MaxPool):
        operands, options = [x, y, p.taps, p.indices], [bool(p.taps), bool(p.indices)]
    images = [(tensor or y).unsqueeze(2, units) for tensor in operands]
    return Launch(
        f"pool/small_window.{_NAMES[type(p)]}",
        (
            x.dtype,
            *options,
            out.blend,
            tiling,
            *(instance("Image", x.ndim - 2, channels, n) for n in places),
        ),
        operands,
        ((cells.encoded, starts, stops), *((t.shape[2:], t.strides) for t in images)),
        cells.grid,
    )


def _run(p: Pool, channels_last: bool) -> int:
    """The outputs that a thread takes along a row."""
    stride, records = p.window.stride[-1], isinstance(p, MaxPool) and p.taps is not None
    if isinstance(p, MaxPool) and p.indices:
        return 2  # one pack of them
    if channels_last:
        return 2 if stride == 1 or records else 1
    # Their inputs are one pack: a gradient is several times slower if a warp's stores have gaps.
    run = 1 << max(width_along(ends(p)[:1], -1) // stride, 1).bit_length() - 1
    if isinstance(p, MaxPool | AvgPool):
        return min(max(run * (1 + records), 2), _LONGEST_RUN)
    return run
