"""The gradient of a resize that reads no input twice, on resize_scatter.cu."""

from anydnn.engines.kernels.gather.stretch import Pass
from anydnn.engines.kernels.images import Cells
from anydnn.engines.kernels.launches import Launch
from anydnn.engines.kernels.pointwise.elementwise import applying
from anydnn.problems.elementwise import Apply
from anydnn.problems.expression import Constant


def by_scatter(p: Pass) -> list[Launch]:
    dy, dx = p.source, p.result
    cells = Cells.over(dy, [dy, dx], dy.size)
    stretches = [p.encoded(axis) for axis in range(2, dx.ndim)]
    launch = Launch(
        "gather/resize_scatter.scatter",
        (dx.dtype, cells.type, p._replace(is_gradient=False).stretch_type),
        (dy, dx),
        (cells.encoded, stretches, dy.strides, dx.strides),
        cells.grid,
        starts_early=True,
    )
    return [applying(Apply.of(Constant(0.0), (), dx)), launch]
