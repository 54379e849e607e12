"""A norm of a few rows and the matrix product after it, on then_product.cu."""

from anydnn.engines.engine import Kernel, Target, solves
from anydnn.engines.kernels.conv.few_rows import FewRows
from anydnn.engines.kernels.indexing import Walk
from anydnn.engines.kernels.launches import BLOCK, Launch, assemble, blocks
from anydnn.engines.kernels.norm.operands import Operands
from anydnn.engines.kernels.norm.rows import row_of
from anydnn.engines.kernels.norm.traversal import walked
from anydnn.errors import UnsupportedError
from anydnn.problems.norm_product import NormProduct

_MOST_ELEMENTS, _MOST_SHARED = 32, 24 << 10
"""Of a row in one thread, and the bytes of all the rows."""


@solves(NormProduct, name="few_rows")
def _norm_product(problem: NormProduct, target: Target) -> Kernel:
    norm, product = Operands.of(problem.norm), FewRows.of(problem.product, target.device)
    x, (length, width) = problem.x, row_of(norm)
    rows = Walk.of(walked(x, norm.columns), range(x.ndim - 1))
    if rows.rank > 1 or product.x.storage is not problem.source.storage:
        raise UnsupportedError("needs rows that are evenly spaced, and several columns")
    if not product.is_fastest or product.grid[0] > product.first_wave:
        raise UnsupportedError("would repeat the norm in too many blocks")
    lanes = BLOCK // product.rows
    packs = blocks(length // width, lanes)
    if packs * width > _MOST_ELEMENTS or x.nbytes > _MOST_SHARED:
        raise UnsupportedError("the rows do not fit in a block")
    launch = Launch(
        "norm/then_product.then_product",
        (norm.type, width, packs, lanes, product.type),
        (norm.pointers, product.pointers),
        (norm.constants, rows.encoded(), product.sizes),
        product.grid,
        (lanes, product.rows),
        shared=x.nbytes,
        starts_early=True,
    )
    return assemble(problem, target, launch)
