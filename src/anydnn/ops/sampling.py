"""The spatial transformer."""

from typing import Any, Literal

from anydnn.arrays import dtypes
from anydnn.arrays.view import Shape
from anydnn.errors import ArgumentError
from anydnn.graph.op import op
from anydnn.graph.trace import Rule, Trace
from anydnn.ops.arguments import A, LayoutName, Sizes
from anydnn.problems import checks
from anydnn.problems.elementwise import Fill
from anydnn.problems.layout import Layout
from anydnn.problems.problem import Tensor
from anydnn.problems.reduce import Reduce
from anydnn.problems.sampling import (
    PADDINGS,
    TAPS,
    AffineGrid,
    AffineGridBackward,
    GridSample,
    GridSampleBackwardData,
    GridSampleBackwardGrid,
    Sampling,
)


def _images(name: str, shape: Shape, layout: Layout) -> Shape:
    """As (N, C, H, W) or (N, C, D, H, W)."""
    if len(shape) not in (4, 5):
        axes = "(N, {}, C)" if layout.channels_last else "(N, C, {})"
        raise ArgumentError(
            f"{name} must be {axes.format('H, W')} or {axes.format('D, H, W')}; got {shape}"
        )
    return layout.inner(name, shape)


@op()
def _affine_grid(t: Trace, theta: Tensor, *, shape: Any, align_corners: Any, layout: Any) -> Rule:
    checks.floats(theta=theta)
    batch, _, *spatial = _images("shape", checks.sizes("shape", shape), Layout.parse(layout))
    dims = len(spatial)
    checks.shaped("theta", theta, (batch, dims, dims + 1), "a matrix for each image of shape")
    aligned = checks.flag("align_corners", align_corners)
    t.emit(AffineGrid(theta, t.result((batch, *spatial, dims), theta.dtype, None), aligned))

    def rule(t: Trace, dy: Tensor) -> None:
        shares = Tensor.empty(
            (batch, *spatial[:-1], dims, dims + 1), dtypes.accumulator(theta.dtype)
        )
        t.emit(AffineGridBackward(dy, shares, aligned))
        t.assist(Reduce(shares, t.gradient("theta").unsqueeze(1, dims - 1)))

    return rule


@_affine_grid.public
def affine_grid(
    theta: A,
    shape: Sizes,
    *,
    align_corners: bool = False,
    layout: LayoutName = "channels_first",
    out: A | None = None,
) -> A:
    """The grid with which `grid_sample` warps images: ``grid[n, h, w] = theta[n] @ (x, y, 1)``.

    Here x and y are the coordinates of cell (h, w), from -1 to 1 across the warped image. For
    volumes, ``grid[n, d, h, w] = theta[n] @ (x, y, z, 1)``.

    Parameters
    ----------
    theta : array, shape (N, 2, 3) or (N, 3, 4)
        The grid has its dtype. Keep it float32 for 16-bit images: 16 bits place a point coarsely.
    shape : (N, C, H, W) or (N, C, D, H, W)
        That of the warped images. C plays no part.
    align_corners : bool
        As for `grid_sample`; give both the same.
    layout : "channels_first" or "channels_last"
        How to read `shape`.
    out : array, shape (N, H, W, 2) or (N, D, H, W, 3), optional

    Examples
    --------
    >>> dnn.affine_grid(np.array([[[1.0, 0.0, 0.0], [0.0, 1.0, 0.25]]]), (1, 3, 1, 2))
    array([[[[-0.5 ,  0.25],
             [ 0.5 ,  0.25]]]])
    """


@op()
def _grid_sample(
    t: Trace,
    x: Tensor,
    grid: Tensor,
    *,
    mode: Any,
    padding_mode: Any,
    align_corners: Any,
    layout: Any,
) -> Rule:
    checks.floats(x=x, grid=None if grid.dtype == dtypes.accumulator(x.dtype) else grid)
    inner = Layout.parse(layout)
    batch, channels, *spatial = _images("x's shape", x.shape, inner)
    if grid.ndim != x.ndim or (grid.shape[0], grid.shape[-1]) != (batch, len(spatial)):
        axes = "H, W, 2" if len(spatial) == 2 else "D, H, W, 3"
        raise ArgumentError(
            f"grid must have shape ({batch}, {axes}), points for each image of x; got {grid.shape}"
        )
    if 0 in spatial:
        raise ArgumentError(f"x has spatial size {tuple(spatial)}, so there is nothing to sample")
    sampling = Sampling(
        TAPS[checks.choice("mode", mode, TAPS)],
        checks.choice("padding_mode", padding_mode, PADDINGS),
        checks.flag("align_corners", align_corners),
    )
    y = t.result(inner.outer((batch, channels, *grid.shape[1:-1])), x.dtype, x.order)
    t.emit(GridSample(inner(x), grid, inner(y), sampling))

    def rule(t: Trace, dy: Tensor) -> None:
        if t.wants("x"):
            t.emit(GridSampleBackwardData(inner(dy), grid, inner(t.gradient("x")), sampling))
        if t.wants("grid") and mode == "nearest":
            t.assist(Fill(t.gradient("grid"), 0.0))
        elif t.wants("grid"):
            t.emit(GridSampleBackwardGrid(inner(dy), inner(x), grid, t.gradient("grid"), sampling))

    return rule


@_grid_sample.public
def grid_sample(
    x: A,
    grid: A,
    *,
    mode: Literal["linear", "nearest", "cubic"] = "linear",
    padding_mode: Literal["zeros", "replicate", "reflect"] = "zeros",
    align_corners: bool = False,
    layout: LayoutName = "channels_first",
    out: A | None = None,
) -> A:
    """``y[n, :, i, j]`` is image n at the point ``grid[n, i, j]``, and likewise for a volume.

    On a GPU the last bits of the gradient of `x` vary between runs, unless the option
    ``deterministic`` is on.

    Parameters
    ----------
    x : array, shape (N, C, H, W) or (N, C, D, H, W)
    grid : array, shape (N, H_out, W_out, 2) or (N, D_out, H_out, W_out, 3), in either layout
        The coordinates along the width, the height and any depth, each from -1 to 1 across the
        image. It has the dtype of `x`, or float32 if that has 16 bits. A point with a NaN gives
        NaN, and adds nothing to the gradient of `x`.
    mode : "linear", "nearest" or "cubic"
        Along each axis. "linear" and "cubic" are PyTorch's "bilinear" and "bicubic". Under
        "nearest" the grid's gradient is 0, and a point halfway between cells takes the even one.
    padding_mode : "zeros", "replicate" or "reflect"
        What lies outside the image: zeros, its outer cells (PyTorch's "border"), or its mirror
        images in coordinates -1 and 1 (PyTorch's "reflection").
    align_corners : bool
        Whether -1 and 1 are the centres of the outer cells, rather than their outer edges.
    layout, out
        As for `conv`.

    Examples
    --------
    >>> points = np.array([[[[-0.5, 0.0], [0.0, 0.0], [1.0, 0.0]]]])
    >>> dnn.grid_sample(np.array([[[[2.0, 4.0]]]]), points)
    array([[[[2., 3., 2.]]]])
    >>> dnn.grid_sample(np.array([[[[2.0, 4.0]]]]), points, padding_mode="replicate")
    array([[[[2., 3., 4.]]]])
    """
