"""Convolution's three passes. A candidate's name is the layout in which oneDNN gets the images.

Filters are always reordered into the layout that it asks for.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial

import numpy as np

from anydnn.arrays.view import channels_last, row_major
from anydnn.engines.engine import Candidate, Rank, Target, offers
from anydnn.engines.limits import ONEDNN, ONEDNN_FILTER
from anydnn.engines.onednn import conv_pieces, matmul
from anydnn.engines.onednn.activations import finish
from anydnn.engines.onednn.api import ISA_AVX512_CORE, Alg, Arg, Prop
from anydnn.engines.onednn.library import load
from anydnn.engines.onednn.pipeline import Operands, Pipeline, admit, kernel, reshaped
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
_MOST_TERMS = 1 << 18
"""The kernels add one term after another in float32, so a longer sum would drift."""
_MOST_PADDED = 8
"""How many times the size of both images a padded copy may have."""
_MOST_TO_COMPILE = 1 << 22
"""Of stride * taps ** 2. A strided data gradient takes a nanosecond or two for each to compile."""


@offers(Conv, ConvBackwardData, ConvBackwardFilter, rank=Rank.FIRST)
def _conv(problem: ConvPass, target: Target) -> Iterator[Candidate]:
    admit(problem)
    x, _, y = problem.roles
    if problem.geometry.padding_mode != "zeros":
        raise UnsupportedError("pads only with zeros")
    if isinstance(problem, ConvBackwardData) and problem.has_epilogue:
        raise UnsupportedError("fuses nothing into a transposed convolution")
    if _terms(problem) > _MOST_TERMS:
        raise UnsupportedError(f"would let a sum of {_terms(problem):,} terms drift")
    if _needs_padded_copy(problem):
        wide = problem.geometry.padded_like(x)
        ONEDNN.check(problem.geometry.window.unpadded(), wide.shape[2:])
        if wide.size > _MOST_PADDED * (x.size + y.size):
            raise UnsupportedError("would need a padded copy that is mostly zeros")
    rank = Rank.SECOND if _is_faster_tiled(problem) else Rank.FIRST
    for name in _preferred(problem):
        fill = partial(_fill, problem, name)
        build = partial(kernel, problem, target, fill, problem.products)
        yield Candidate(name, build, rank)


def _needs_padded_copy(problem: ConvPass) -> bool:
    """Whether it is outside the limits as it stands."""
    limits = ONEDNN_FILTER if isinstance(problem, ConvBackwardFilter) else ONEDNN
    breach = limits.breach(problem.geometry.window, problem.roles[0].shape[2:])
    return bool(breach) and not problem.is_product


def _has_one_order(problem: ConvPass) -> bool:
    """Whether the images lie alike with their channels first and last."""
    x, _, y = problem.roles
    return all(t.shape[1] == 1 or max(t.shape[2:]) == 1 for t in (x, y))


def _is_faster_tiled(problem: ConvPass) -> bool:
    """On single planes; and where the filters far outweigh the images, as it reorders none."""
    x, w, y = problem.roles
    if problem.is_product:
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
    if problem.is_product and max(problem.roles[0].shape[2:]) == 1:
        return ["matmul"]
    cost = max(s * k**2 * (s > 1) for s, k in zip(window.stride, window.size, strict=True))
    if isinstance(problem, ConvBackwardData) and cost > _MOST_TO_COMPILE:
        if _has_one_order(problem):
            raise UnsupportedError("would take too long to compile")
        return ["channels_first"]  # a matrix product, with nothing to compile
    best = _best_layout(problem)
    names = list(dict.fromkeys([best, "blocked", *_ORDERS]))
    by_plane = best == "channels_first" and not is_filter
    if problem.is_product and (matmul.has_rows(problem) or by_plane):
        names.insert(0, "matmul")
    return names


def _best_layout(problem: ConvPass) -> str:
    """As measured with AVX2, and for a filter's gradient with AVX-512 too."""
    x, _, y = problem.roles
    is_last = all(t.is_packed(channels_last(t.ndim)) for t in (x, y))
    if problem.is_product:
        if not is_last and math.prod(x.shape[2:]) >= _LONG_PLANE:
            return "channels_first"
    elif problem.geometry.groups == 1:
        if isinstance(problem, ConvBackwardData) and x.shape[1] < _VECTOR < y.shape[1]:
            return "channels_first"
        if isinstance(problem, ConvBackwardFilter) and x.shape[1] >= _WIDE:
            has_avx512 = load().get_effective_cpu_isa() & ISA_AVX512_CORE == ISA_AVX512_CORE
            return "channels_last" if has_avx512 and is_last else "blocked"
        if isinstance(problem, ConvBackwardFilter) and x.shape[1] == 1:
            return "channels_last"
    return "channels_last" if is_last else "blocked"


def _fill(problem: ConvPass, name: str, steps: Pipeline) -> None:
    """A piece at a time. The pieces of a filter's gradient are added up."""
    pieces, dw = conv_pieces.batches(problem, name), problem.roles[1]
    describe, term, is_first = cache(partial(_describe, name=name)), dw.like(), True

    def add(piece: ConvPass) -> None:
        nonlocal is_first
        for part in conv_pieces.parts(piece, name):
            is_added, is_first = isinstance(part, ConvBackwardFilter) and not is_first, False
            placed = part.replacing({"dw": term}) if is_added else part
            if name == "matmul":
                matmul.add(steps, placed)
            else:
                steps.run(
                    describe(placed),
                    *_operands(placed),
                    Layout.of if part is piece else Layout.of_part,
                )
            if is_added:
                steps.numpy(np.add, dw, term, dw)

    wide = None
    if _needs_padded_copy(problem):
        like = problem.geometry.padded_like(pieces[0].roles[0])
        wide = steps.filled(like.shape, 0, like.order)
    for piece in pieces:
        if wide:
            _add_padded(steps, piece, add, wide)
        else:
            add(piece)
        if isinstance(piece, Conv):
            finish(steps, piece.y, piece.residual, piece.activation, piece.y)


def _add_padded(
    steps: Pipeline, problem: ConvPass, add: Callable[[ConvPass], None], wide: Tensor
) -> None:
    """By way of `wide`, which has room for the padded images and holds zeros."""
    x, geometry = problem.roles[0], problem.geometry
    inner = wide = wide.slice(0, 0, x.shape[0])
    for axis, before in enumerate(geometry.window.before, 2):
        inner = inner.slice(axis, before, before + x.shape[axis])
    if isinstance(problem, ConvBackwardData):
        add(replace(problem, dx=wide, geometry=geometry.unpadded()))
        steps.numpy(np.copyto, x, inner)
    else:
        steps.numpy(np.copyto, inner, x)
        add(replace(problem, x=wide, geometry=geometry.unpadded()))


def _filters(problem: ConvPass) -> Tensor:
    """With an axis for the groups, if there are several."""
    w, groups = problem.roles[1], problem.geometry.groups
    return reshaped(w, groups, w.shape[0] // groups, *w.shape[1:]) if groups > 1 else w


def _bias(problem: Conv) -> Tensor | None:
    return problem.bias and reshaped(problem.bias, problem.y.shape[1])


def _operands(problem: ConvPass) -> tuple[Operands, Operands]:
    """What the primitive reads, and what it writes."""
    (x, _, y), w = problem.roles, _filters(problem)
    if isinstance(problem, Conv):
        return {Arg.SRC: x, Arg.WEIGHTS: w, Arg.BIAS: _bias(problem)}, {Arg.DST: y}
    if isinstance(problem, ConvBackwardFilter):
        return {Arg.SRC: x, Arg.DIFF_DST: y}, {Arg.DIFF_WEIGHTS: w}
    return {Arg.DIFF_DST: y, Arg.WEIGHTS: w}, {Arg.DIFF_SRC: x}


def _describe(problem: ConvPass, name: str) -> Primitive:
    """The convolution, and a forward pass's bias."""

    def layout(image: Tensor) -> Layout:
        if name == "blocked":
            return Layout.tagged(image.shape)
        # Its cache would not tell the two apart, and give the kernel of whichever came first.
        order = channels_last if _has_one_order(problem) else _ORDERS[name]
        return Layout.packed(image, order(image.ndim))

    (x, _, y), w = problem.roles, _filters(problem)
    window, groups = problem.geometry.window, problem.geometry.groups
    src, weights, dst = layout(x), Layout.tagged(w.shape), layout(y)
    gaps = tuple(dilation - 1 for dilation in window.dilation)
    geometry = window.stride, gaps, *zip(*window.padding, strict=True)
    direct = Alg.CONVOLUTION_DIRECT
    # For inference it would choose channels-last, into which it reorders slowly.
    forward = partial(Primitive, "convolution_forward", Prop.FORWARD_TRAINING, direct, src, weights)
    if isinstance(problem, Conv):
        bias = _bias(problem)
        primitive = forward(bias and Layout.of(bias), dst, *geometry)
    elif isinstance(problem, ConvBackwardFilter):
        operands = src, weights, None, dst, *geometry, forward(None, dst, *geometry)
        primitive = Primitive("convolution_backward_weights", direct, *operands)
    else:
        operands = src, weights, dst, *geometry, forward(None, dst, *geometry)
        primitive = Primitive("convolution_backward_data", direct, *operands)
    if groups > 1 and w.shape[1] * w.shape[2] < _VECTOR:
        if "gemm:" in primitive.name:
            raise UnsupportedError("would take a matrix product for each small group")
        if isinstance(problem, ConvBackwardFilter) and primitive.name == "jit:avx2":
            raise UnsupportedError("is up to 200 times slower than NumPy on such small groups")
    return primitive.optimized()
