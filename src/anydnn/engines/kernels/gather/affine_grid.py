"""The grid of an affine map, on affine_grid.cu."""

import math

from anydnn.arrays.view import row_major
from anydnn.engines.engine import Kernel, Target, solves
from anydnn.engines.kernels.indexing import divisor, pack_width
from anydnn.engines.kernels.launches import WARP, WARPS, Launch, assemble, blocks
from anydnn.errors import UnsupportedError
from anydnn.problems.sampling import AffineGrid, AffineGridBackward, span


@solves(AffineGrid, AffineGridBackward, name="rows")
def _affine_grid(p: AffineGrid | AffineGridBackward, target: Target) -> Kernel:
    if isinstance(p, AffineGrid):
        name, grid, more = "forward", p.grid, [p.theta.strides]
    else:
        name, grid, more = "backward", p.dgrid, []
        if not p.shares.is_packed(row_major(p.shares.ndim)):
            raise UnsupportedError("needs the shares in row-major order")
    rows, dims = math.prod(grid.shape[:-2]), grid.shape[-1]
    axes = zip(grid.shape[-2:0:-1], grid.strides[-2:0:-1], strict=True)
    sides = [(divisor(n), stride, 1 / max(span(n, p.align_corners), 1)) for n, stride in axes]
    launch = Launch(
        f"gather/affine_grid.{name}",
        (grid.dtype, dims, pack_width([grid], dims, grid.strides[-1:])),
        list(p.tensors.values()),
        [(rows, sides, grid.strides[0], grid.strides[-1]), *more],
        (blocks(rows, WARPS),),
        (WARP, WARPS),
    )
    return assemble(p, target, launch)
