"""The convolutions that nothing else runs, on conv.cu."""

from anydnn.engines.engine import Kernel, Rank, Target, solves
from anydnn.engines.kernels.images import Cells, Slide
from anydnn.engines.kernels.indexing import divisor, index_type
from anydnn.engines.kernels.launches import Launch, assemble
from anydnn.errors import UnsupportedError
from anydnn.problems.conv import Conv, ConvBackwardData, ConvBackwardFilter, ConvPass

_MOST_BLOCKS = 1 << 20


@solves(Conv, ConvBackwardData, ConvBackwardFilter, name="direct", rank=Rank.LAST, blends=True)
def _direct(problem: ConvPass, target: Target) -> Kernel:
    geometry, tensors = problem.geometry, list(problem.tensors.values())
    if problem.has_epilogue or geometry.padding_mode != "zeros":
        raise UnsupportedError("fuses nothing")
    x, w, y = problem.roles
    out = tensors[-1]
    slide = Slide.of(geometry.window, x, y, unroll=False)
    if isinstance(problem, ConvBackwardFilter):
        index = index_type(*tensors, reach=slide.reach)
        cells = Cells.of(w.shape, False, 1, index)
        outputs = Cells.of((y.shape[0], 1, *y.shape[2:]), False, 1, index)
        name, grids, grid = "conv_backward_filter", [cells, outputs], (min(w.size, _MOST_BLOCKS),)
    else:
        cells = Cells.over(out, tensors, slide.reach, packs=False)
        name = "conv" if isinstance(problem, Conv) else "conv_backward_data"
        grids, grid = [cells], cells.grid
    group = (divisor(w.shape[1]), divisor(w.shape[0] // geometry.groups))
    launch = Launch(
        f"conv.{name}",
        (out.dtype, out.blend, cells.type, slide.type),
        tensors,
        (*(g.encoded for g in grids), slide.encoded, group, *(t.strides for t in tensors)),
        grid,
    )
    return assemble(problem, target, launch)
