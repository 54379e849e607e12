"""One stage of a filter, or two, on stencil.cu."""

from anydnn.cuda.device import Device
from anydnn.engines.kernels.filter.stencil_tiling import Axes, Tiling
from anydnn.engines.kernels.filter.windows import Axis, Pass
from anydnn.engines.kernels.indexing import Walk, divisor
from anydnn.engines.kernels.launches import Launch
from anydnn.problems.problem import Tensor

_LONGEST_JOINED = 33
"""Of the windows of two stages in one launch. Longer ones have too much halo."""
_WORDS = (4, 8)
"""The sizes of the elements that are copied straight to shared memory."""
_USUAL_REST = 2
"""One compiled kernel serves up to so many axes beside the tile's."""


def single(work: Pass, device: Device) -> Launch | None:
    """None if the window does not fit into shared memory."""
    axes = Axes.of([work.axis(a) for a in work.y.order])
    down, across = (work, None) if axes.y.is_filtered else (None, work)
    tiling = Tiling.best(axes, down, across, device)
    return _launch(tiling, work, work.y, device) if tiling else None


def joined(first: Pass, second: Pass, device: Device) -> Launch | None:
    """None unless each has one short axis, and that of `second` is the innermost."""
    both = first, second
    is_short = all(p.stage.taps <= _LONGEST_JOINED and p.has_few_weights for p in both)
    if not is_short or any(len(p.filtered) != 1 for p in both) or first.filtered == second.filtered:
        return None
    x, y, (along,) = first.x, second.y, second.filtered
    every = [
        both[a == along].axis(a)._replace(x_stride=x.strides[a], y_stride=y.strides[a])
        for a in range(y.ndim)
    ]
    axes = Axes.of([every[a] for a in y.order])
    if axes.x is not every[along]:
        return None
    tiling = Tiling.best(axes, first, second, device)
    return _launch(tiling, first, y, device) if tiling else None


def _launch(tiling: Tiling, lead: Pass, y: Tensor, device: Device) -> Launch:
    x, down, across, axes = lead.x, tiling.down, tiling.across, tiling.axes
    rest = [(a.outputs, (a.x_stride, a.y_stride, a.w_stride)) for a in axes.rest]
    walk = Walk((*[(1, (0, 0, 0))] * (_USUAL_REST - len(rest)), *rest))
    first, second, *lists, shared = tiling.offsets
    (_, height, width), pitch = tiling.loaded, tiling.pitches[0]
    geometry = (
        [axis.encoded() for axis in axes[:3]],
        list(map(divisor, tiling.counts)),
        walk.encoded(),
        list(map(divisor, (*tiling.tile, height, width, tiling.rows, tiling.slides[0]))),
        (tiling.loaded_rows, *tiling.pitches),
        (first, second, first) if down else (first, first, second),
    )
    down_axes = [axes.z, axes.y, Axis() if across else axes.x]
    passes = (
        _encoded(down, down_axes, [height, pitch], lists[:3], lead),
        _encoded(across, [Axis(), axes.x, Axis()], [0, 0], lists[3:], lead),
    )
    types, weights = zip(
        *(p.weights() if p else ("Absent", None) for p in (down, across)), strict=True
    )
    is_async = device.capability >= 80 and x.dtype == lead.arithmetic and x.dtype.itemsize in _WORDS
    is_async &= not any(lead.constant())
    template = (x.dtype, y.dtype, lead.arithmetic, lead.kind, *types, tiling.slide, is_async)
    return Launch(
        "filter/stencil.stencil",
        (*template, walk.rank, lead.index_type(y, lead.w)),
        (x, *weights, y),
        (lead.constant(), geometry, *passes),
        (tiling.blocks,),
        (tiling.threads(device),),
        shared,
    )


def _encoded(
    work: Pass | None, axes: list[Axis], steps: list[int], lists: list[int], lead: Pass
) -> list[object]:
    """A ``Pass`` that slides along the second of `axes`. An absent one is never read."""
    work, (_, sliding, x) = work or lead, axes
    sizes = work.stage.taps, divisor(sliding.taps), divisor(x.taps)
    return [*sizes, work.taps(axes), int(work.skips_zeros), steps, lists, work.finish()]
