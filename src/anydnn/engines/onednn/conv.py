"""Convolution's three passes. A candidate's name is the layout in which oneDNN gets the images.

Filters are always reordered into the layout that it asks for.
"""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np

from anydnn.arrays.view import channels_last, row_major
from anydnn.engines.engine import Candidate, Rank, Target, offers
from anydnn.engines.onednn import matmul, threads
from anydnn.engines.onednn.activations import finish
from anydnn.engines.onednn.api import Alg, Arg, Prop
from anydnn.engines.onednn.pipeline import Pipeline, admit, kernel, reshaped
from anydnn.engines.onednn.primitives import Layout, Primitive
from anydnn.errors import UnsupportedError
from anydnn.problems.conv import Conv, ConvBackwardData, ConvBackwardFilter, ConvPass
from anydnn.problems.problem import Tensor

_ORDERS = {"channels_last": channels_last, "channels_first": row_major}
_VECTOR = 8
"""With fewer channels than this, the direct kernels leave lanes empty."""
_WIDE = 64
"""With this many channels last, neighbouring cells compete for the same few sets of the cache."""
_LONG_PLANE = 256
"""The cells with which one image makes a matrix product that is worth its call."""
_PIECE_BYTES = 16 << 20
"""Of the images that one primitive takes, so that their reordered copies stay small."""
_PIECE_TERMS = 1 << 16
_MOST_TERMS = 1 << 18
"""The kernels add one term after another in float32, so a longer sum would drift."""


@offers(Conv, ConvBackwardData, ConvBackwardFilter, rank=Rank.FIRST)
def _conv(problem: ConvPass, target: Target) -> Iterator[Candidate]:
    admit(problem)
    _, w, y = problem.roles
    if problem.geometry.padding_mode != "zeros":
        raise UnsupportedError("pads only with zeros")
    if isinstance(problem, ConvBackwardData) and problem.has_epilogue:
        raise UnsupportedError("fuses nothing into a transposed convolution")
    if _terms(problem) > _MOST_TERMS:
        raise UnsupportedError(f"would let a sum of {_terms(problem):,} terms drift")
    rank = Rank.SECOND if _is_faster_tiled(problem) else Rank.FIRST
    for name in _preferred(problem):
        fill = partial(_fill, problem, name)
        build = partial(kernel, problem, target, fill, y.size * math.prod(w.shape[1:]))
        yield Candidate(name, build, rank)


def _is_faster_tiled(problem: ConvPass) -> bool:
    """On single planes; and where the filters far outweigh the images, as it reorders none."""
    x, w, y = problem.roles
    if matmul.is_product(problem):
        return False
    is_dense = isinstance(problem, Conv) and problem.geometry.groups == 1
    has_few_cells = 4 * y.size // y.shape[1] <= w.shape[0]
    return x.shape[1] * y.shape[1] <= 2 or (is_dense and has_few_cells and w.nbytes >= 1 << 20)


def _terms(problem: ConvPass) -> int:
    """In each sum of the pass; for a filter's gradient, those from one image."""
    _, w, y = problem.roles
    if isinstance(problem, ConvBackwardFilter):
        return math.prod(y.shape[2:])
    channels = w.shape[1] if isinstance(problem, Conv) else w.shape[0] // problem.geometry.groups
    return channels * math.prod(w.shape[2:])


def _preferred(problem: ConvPass) -> list[str]:
    window, is_filter = problem.geometry.window, isinstance(problem, ConvBackwardFilter)
    if is_filter and max(window.size) == 1 and max(window.stride) > 1:
        # From 3.2 to 3.13, a few channels that lie last give wrong gradients or corrupt the heap.
        return ["blocked"]
    if matmul.is_product(problem) and max(problem.roles[0].shape[2:]) == 1:
        return ["matmul"]
    best = _best_layout(problem)
    names = list(dict.fromkeys([best, "blocked", *_ORDERS]))
    by_plane = best == "channels_first" and not is_filter
    if matmul.is_product(problem) and (matmul.has_rows(problem) or by_plane):
        names.insert(0, "matmul")
    return names


def _best_layout(problem: ConvPass) -> str:
    """As measured with AVX2."""
    x, _, y = problem.roles
    is_last = all(t.is_packed(channels_last(t.ndim)) for t in (x, y))
    if matmul.is_product(problem):
        if not is_last and math.prod(x.shape[2:]) >= _LONG_PLANE:
            return "channels_first"
    elif problem.geometry.groups == 1:
        if isinstance(problem, ConvBackwardData) and x.shape[1] < _VECTOR < y.shape[1]:
            return "channels_first"
        if isinstance(problem, ConvBackwardFilter) and x.shape[1] >= _WIDE:
            return "blocked"
        if isinstance(problem, ConvBackwardFilter) and x.shape[1] == 1:
            return "channels_last"
    return "channels_last" if is_last else "blocked"


def _fill(problem: ConvPass, name: str, steps: Pipeline) -> None:
    """A few images at a time."""
    x, w, y = problem.roles
    batch = count = x.shape[0]
    if name != "matmul":
        count = max(_PIECE_BYTES, 16 * w.nbytes) * batch // (x.nbytes + y.nbytes)
    if isinstance(problem, ConvBackwardFilter):
        count = min(count, _PIECE_TERMS // _terms(problem))
    pieces = -(-batch // max(count, threads.allowed()))
    count, term, images = -(-batch // pieces), w.like(), problem.among(problem.batched)
    for start in range(0, batch, count):
        cut = {field: t.slice(0, start, start + count) for field, t in images.items()}
        is_added = start and isinstance(problem, ConvBackwardFilter)
        piece = problem.replacing(cut | ({"dw": term} if is_added else {}))
        if name == "matmul":
            matmul.add(steps, piece)
        else:
            _add(steps, piece, name)
        if isinstance(piece, Conv):
            finish(steps, piece.y, piece.residual, piece.activation, piece.y)
        elif is_added:
            steps.numpy(np.add, w, term, w)


def _add(steps: Pipeline, problem: ConvPass, name: str) -> None:
    """The convolution, and a forward pass's bias."""

    def layout(image: Tensor) -> Layout:
        if name == "blocked":
            return Layout.tagged(image.shape)
        return Layout.of(image.packed(_ORDERS[name](image.ndim)))

    x, w, y = problem.roles
    window, groups = problem.geometry.window, problem.geometry.groups
    if groups > 1:
        w = reshaped(w, groups, w.shape[0] // groups, *w.shape[1:])
    src, weights, dst = layout(x), Layout.tagged(w.shape), layout(y)
    gaps = tuple(dilation - 1 for dilation in window.dilation)
    geometry = window.stride, gaps, *zip(*window.padding, strict=True)
    direct = Alg.CONVOLUTION_DIRECT
    # For inference it would choose channels-last, into which it reorders slowly.
    forward = partial(Primitive, "convolution_forward", Prop.FORWARD_TRAINING, direct, src, weights)
    reads: dict[Arg, Tensor | None]
    if isinstance(problem, Conv):
        bias = problem.bias and reshaped(problem.bias, y.shape[1])
        primitive = forward(bias and Layout.of(bias), dst, *geometry)
        reads, writes = {Arg.SRC: x, Arg.WEIGHTS: w, Arg.BIAS: bias}, {Arg.DST: y}
    elif isinstance(problem, ConvBackwardFilter):
        operands = src, weights, None, dst, *geometry, forward(None, dst, *geometry)
        primitive = Primitive("convolution_backward_weights", direct, *operands)
        reads, writes = {Arg.SRC: x, Arg.DIFF_DST: y}, {Arg.DIFF_WEIGHTS: w}
    else:
        operands = src, weights, dst, *geometry, forward(None, dst, *geometry)
        primitive = Primitive("convolution_backward_data", direct, *operands)
        reads, writes = {Arg.DIFF_DST: y, Arg.WEIGHTS: w}, {Arg.DIFF_SRC: x}
    if "gemm:" in primitive.name and groups > 1 and w.shape[1] * w.shape[2] < _VECTOR:
        raise UnsupportedError("would take a matrix product for each small group")
    steps.run(primitive.optimized(), reads, writes)
