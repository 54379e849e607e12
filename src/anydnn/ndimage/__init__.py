"""The filters of ``scipy.ndimage``, with its signatures, defaults and results, on any array.

They take plain arrays, with no batch or channel axis, and give a result in the input's library and
on its device. They have gradients, and work under `capture`, inside JAX and on Dask arrays.

These arguments mean the same in all of them.

mode
    What lies beyond an edge. Two cells before ``a b c`` are ``b a`` for "reflect" and
    "grid-mirror", ``c b`` for "mirror", ``a a`` for "nearest", ``b c`` for "wrap" and "grid-wrap",
    and `cval` twice for "constant" and "grid-constant".
origin
    Moves the window. At 0, tap ``size // 2`` lies on the cell.
axes
    Those to filter; by default all. An argument with a value for each axis then counts these.
output
    A dtype, or an array that takes the result and may be the input. By default the result has the
    input's dtype. Integers are truncated after each pass, and wrap around.
"""

import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, SupportsIndex

from anydnn import lazy
from anydnn.ndimage import _designs
from anydnn.ndimage._calls import run
from anydnn.ops.arguments import A, Ints

__all__ = [
    "convolve",
    "convolve1d",
    "correlate",
    "correlate1d",
    "gaussian_filter",
    "gaussian_filter1d",
    "gaussian_laplace",
    "laplace",
    "maximum_filter",
    "minimum_filter",
    "prewitt",
    "sobel",
    "uniform_filter",
]

if not TYPE_CHECKING:
    __getattr__ = lazy.absent(
        __name__,
        {
            "uniform_filter1d": "Use uniform_filter with axes=",
            "maximum_filter1d": "Use maximum_filter with axes=",
            "minimum_filter1d": "Use minimum_filter with axes=",
            "zoom": "To resize an image, use anydnn.resize",
            "affine_transform map_coordinates rotate shift": "To warp, use anydnn.grid_sample",
        },
        "It has only the common filters of scipy.ndimage; call SciPy for the rest",
    )

Mode = Literal[
    "reflect", "constant", "nearest", "mirror", "wrap", "grid-mirror", "grid-constant", "grid-wrap"
]
Modes = Mode | Sequence[Mode]
Radii = SupportsIndex | Sequence[SupportsIndex | None] | None


def correlate(
    input: A,
    weights: object,
    output: object = None,
    mode: Mode = "reflect",
    cval: complex = 0.0,
    origin: Ints = 0,
    *,
    axes: Ints | None = None,
) -> A:
    """``y[i] = sum over k of conj(weights[k]) * input[i + k - weights.shape // 2 - origin]``.

    `weights` has an axis for each filtered one, and at most three that are longer than 1. It may
    have any dtype, and be on the host or on the input's device. A weight of 0 spreads no NaN.

    Examples
    --------
    >>> correlate(np.array([[1.0, 2.0, 3.0]]), [[1, 10, 100]])
    array([[211., 321., 332.]])
    """
    arguments = cval, axes, origin, mode, False
    return run("correlate", _designs.weighted, input, output, *arguments, weights=weights)


def convolve(
    input: A,
    weights: object,
    output: object = None,
    mode: Mode = "reflect",
    cval: complex = 0.0,
    origin: Ints = 0,
    *,
    axes: Ints | None = None,
) -> A:
    """``y[i] = sum over k of weights[k] * input[i - k + weights.shape // 2 + origin]``.

    `weights` is as for `correlate`. Where it is large and dense, an FFT does the work.

    Examples
    --------
    >>> convolve(np.array([[1.0, 2.0, 3.0]]), [[1, 10, 100]], mode="constant")
    array([[ 12., 123., 230.]])
    """
    arguments = cval, axes, origin, mode, True
    return run("convolve", _designs.weighted, input, output, *arguments, weights=weights)


def correlate1d(
    input: A,
    weights: object,
    axis: SupportsIndex = -1,
    output: object = None,
    mode: Mode = "reflect",
    cval: complex = 0.0,
    origin: SupportsIndex = 0,
) -> A:
    """`correlate` along one axis.

    Examples
    --------
    >>> correlate1d(np.array([1.0, 2.0, 4.0]), [-1, 1], mode="wrap")
    array([-3.,  1.,  2.])
    """
    arguments = cval, axis, origin, mode, False
    return run("correlate1d", _designs.weighted_line, input, output, *arguments, weights=weights)


def convolve1d(
    input: A,
    weights: object,
    axis: SupportsIndex = -1,
    output: object = None,
    mode: Mode = "reflect",
    cval: complex = 0.0,
    origin: SupportsIndex = 0,
) -> A:
    """`convolve` along one axis.

    Examples
    --------
    >>> convolve1d(np.array([1.0, 2.0, 4.0]), [1, -1], mode="nearest")
    array([1., 2., 0.])
    """
    arguments = cval, axis, origin, mode, True
    return run("convolve1d", _designs.weighted_line, input, output, *arguments, weights=weights)


def gaussian_filter(
    input: A,
    sigma: float | Sequence[float],
    order: Ints = 0,
    output: object = None,
    mode: Modes = "reflect",
    cval: complex = 0.0,
    truncate: float = 4.0,
    *,
    radius: Radii = None,
    axes: Ints | None = None,
) -> A:
    """Convolve with a Gaussian of standard deviation `sigma`, or with its derivative of `order`.

    It reaches `radius` cells to each side, by default ``round(truncate * sigma)``. An axis whose
    `sigma` is 0 is left as it is.

    Examples
    --------
    >>> gaussian_filter(np.array([0.0, 0.0, 1.0, 0.0, 0.0]), 1).round(3)
    array([0.058, 0.242, 0.399, 0.242, 0.058])
    """
    arguments = cval, axes, sigma, order, mode, truncate, radius
    return run("gaussian_filter", _designs.gaussian, input, output, *arguments)


def gaussian_filter1d(
    input: A,
    sigma: float,
    axis: SupportsIndex = -1,
    order: SupportsIndex = 0,
    output: object = None,
    mode: Mode = "reflect",
    cval: complex = 0.0,
    truncate: float = 4.0,
    *,
    radius: SupportsIndex | None = None,
) -> A:
    """`gaussian_filter` along one axis. `sigma` must be positive.

    Examples
    --------
    >>> gaussian_filter1d(np.arange(9.0), 1, order=1).round(2)
    array([0.36, 0.85, 0.99, 1.  , 1.  , 1.  , 0.99, 0.85, 0.36])
    """
    arguments = cval, axis, sigma, order, mode, truncate, radius
    return run("gaussian_filter1d", _designs.gaussian_line, input, output, *arguments)


def gaussian_laplace(
    input: A,
    sigma: float | Sequence[float],
    output: object = None,
    mode: Modes = "reflect",
    cval: complex = 0.0,
    *,
    axes: Ints | None = None,
    truncate: float = 4.0,
    radius: Radii = None,
) -> A:
    """The sum, over the axes, of `gaussian_filter` with ``order=2`` along that axis.

    As in SciPy, each of several modes holds for all axes of one term, and each of several radii
    for one of the input's own axes.

    Examples
    --------
    >>> gaussian_laplace(np.array([0.0, 0.0, 1.0, 0.0, 0.0]), 1).round(2)
    array([ 0.2,  0. , -0.4,  0. ,  0.2])
    """
    arguments = cval, axes, sigma, mode, truncate, radius
    return run("gaussian_laplace", _designs.gaussian_laplace, input, output, *arguments)


def laplace(
    input: A,
    output: object = None,
    mode: Modes = "reflect",
    cval: complex = 0.0,
    *,
    axes: Ints | None = None,
) -> A:
    """The sum, over the axes, of the second difference ``[1, -2, 1]`` along that axis.

    Examples
    --------
    >>> laplace(np.array([0.0, 1.0, 4.0, 9.0]))
    array([ 1.,  2.,  2., -5.])
    """
    return run("laplace", _designs.laplace, input, output, cval, axes, mode)


def sobel(
    input: A,
    axis: SupportsIndex = -1,
    output: object = None,
    mode: Modes = "reflect",
    cval: complex = 0.0,
) -> A:
    """The difference ``[-1, 0, 1]`` along `axis`, smoothed by ``[1, 2, 1]`` along all others.

    Examples
    --------
    >>> sobel(np.array([[0.0, 1.0, 4.0], [0.0, 1.0, 4.0]]))
    array([[ 4., 16., 12.],
           [ 4., 16., 12.]])
    """
    return run("sobel", _designs.edges, input, output, cval, axis, mode, 2)


def prewitt(
    input: A,
    axis: SupportsIndex = -1,
    output: object = None,
    mode: Modes = "reflect",
    cval: complex = 0.0,
) -> A:
    """The difference ``[-1, 0, 1]`` along `axis`, smoothed by ``[1, 1, 1]`` along all others.

    Examples
    --------
    >>> prewitt(np.array([[0.0, 1.0, 4.0], [0.0, 1.0, 4.0]]))
    array([[ 3., 12.,  9.],
           [ 3., 12.,  9.]])
    """
    return run("prewitt", _designs.edges, input, output, cval, axis, mode, 1)


def uniform_filter(
    input: A,
    size: Ints = 3,
    output: object = None,
    mode: Modes = "reflect",
    cval: complex = 0.0,
    origin: Ints = 0,
    *,
    axes: Ints | None = None,
) -> A:
    """The mean of the box around each cell. A NaN or a huge value reaches only its own boxes.

    Examples
    --------
    >>> uniform_filter(np.array([np.nan, 0.0, 3.0, 6.0, 9.0]))
    array([nan, nan,  3.,  6.,  8.])
    """
    arguments = cval, "mean", axes, size, origin, mode
    return run("uniform_filter", _designs.box, input, output, *arguments)


def maximum_filter(
    input: A,
    size: Ints | None = None,
    footprint: object = None,
    output: object = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: Ints = 0,
    *,
    axes: Ints | None = None,
) -> A:
    """The largest value around each cell: in a box of `size`, or under a `footprint`.

    NaN always wins. The gradient goes to the first of equal values.

    Examples
    --------
    >>> maximum_filter(np.array([1, 5, 2, 0, 3]), 3)
    array([5, 5, 5, 3, 3])
    """
    arguments = cval, "max", axes, _size(size, footprint), origin, mode
    return run("maximum_filter", _designs.extreme, input, output, *arguments, footprint=footprint)


def minimum_filter(
    input: A,
    size: Ints | None = None,
    footprint: object = None,
    output: object = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: Ints = 0,
    *,
    axes: Ints | None = None,
) -> A:
    """As `maximum_filter`, for the smallest value.

    Examples
    --------
    >>> minimum_filter(np.array([1, 5, 2, 0, 3]), footprint=[True, False, True])
    array([1, 1, 0, 2, 0])
    """
    arguments = cval, "min", axes, _size(size, footprint), origin, mode
    return run("minimum_filter", _designs.extreme, input, output, *arguments, footprint=footprint)


def _size(size: Ints | None, footprint: object) -> Ints | None:
    if size is not None and footprint is not None:
        warnings.warn("ignoring size because footprint is set", stacklevel=3)
    return size
