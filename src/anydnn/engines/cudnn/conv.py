"""Convolution's three passes, with the forward epilogue in the same graph."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from anydnn import cudnn
from anydnn.arrays import dtypes
from anydnn.arrays.operands import ALIGNMENT
from anydnn.arrays.view import Order, channels_last, packed_strides, row_major
from anydnn.engines import limits, precedents
from anydnn.engines.cudnn import bans, faults, graphs, matmul
from anydnn.engines.engine import Candidate, Rank, Target, offers
from anydnn.errors import UnsupportedError
from anydnn.problems.conv import Conv, ConvBackwardData, ConvBackwardFilter, ConvPass
from anydnn.problems.problem import Tensor

_PACK = 8
"""The fewest input channels on which tensor cores are worth using."""


@offers(Conv, ConvBackwardData, ConvBackwardFilter, tries_forms=True)
def _convolution(problem: ConvPass, target: Target) -> Iterator[Candidate]:
    if not _is_slow(problem, target):
        yield from _candidates(problem, target)


@offers(Conv, ConvBackwardData, ConvBackwardFilter, rank=Rank.SECOND, tries_forms=True)
def _slow_convolution(problem: ConvPass, target: Target) -> Iterator[Candidate]:
    if _is_slow(problem, target):
        for candidate in _candidates(problem, target):
            yield replace(candidate, rank=max(candidate.rank, Rank.SECOND))


def _candidates(problem: ConvPass, target: Target) -> Iterator[Candidate]:
    if dtypes.is_bfloat16(problem.roles[0].dtype) and not target.device.multiplies_bfloat16:
        raise UnsupportedError("has no tensor cores for bfloat16 on this GPU")
    banned = {f"eng{index}" for index in bans.indices(problem, target.device)}
    asked = _graph(problem), problem.roles[0].dtype, target, bans.notes(problem)

    def is_allowed(name: str) -> bool:
        return name.partition("_")[0] not in banned

    # A forced name may have come from a precedent, in a process that had one.
    forced = (target.options.engine or "").partition("cudnn:")[2].partition("+")[0]
    name = forced or precedents.find(problem, target)
    known = graphs.named(name, *asked) if name and is_allowed(name) else None
    if known:
        yield known
    # Where only its plain cores can fuse an epilogue, tensor cores and a second pass are faster.
    x, w, _ = problem.roles
    is_fused = problem.has_epilogue and problem.geometry.groups == 1 and w.shape[1] >= _PACK
    wanted = ["tensor_core"] if is_fused and graphs.has_tensor_cores(x.dtype, target) else []
    for candidate in graphs.candidates(*asked, frozenset(wanted)):
        if is_allowed(candidate.name):
            if candidate.rank is Rank.USUAL:
                precedents.offer(problem, target, candidate.name)
            if not known or candidate.name != known.name:
                yield candidate


def _is_slow(problem: ConvPass, target: Target) -> bool:
    return _fusion_costs(problem, target) or matmul.beats_cudnn(problem, target)


def _fusion_costs(problem: ConvPass, target: Target) -> bool:
    """Whether a bare convolution and a pass for the epilogue are the faster way.

    cuDNN's fused tensor-core engines want packs of channels. Any other result they first copy into
    that form, as if it held a residual, which takes longer than the pass that fusing saves. A
    bare matrix product needs no copy of any operand. And its depthwise engines do not fuse at all,
    which leaves one that is ten times slower.
    """
    if not isinstance(problem, Conv) or not problem.has_epilogue:
        return False
    if problem.w.shape[1] == 1 < problem.geometry.groups:
        return True
    x, _, y = problem.roles
    images = [x, y] if problem.is_product else [] if problem.residual else [y]
    return graphs.has_tensor_cores(y.dtype, target) and not all(map(_has_packs, images))


def _has_packs(image: Tensor) -> bool:
    return image.strides[1] == 1 and image.shape[1] * image.dtype.itemsize % ALIGNMENT == 0


def _graph(problem: ConvPass) -> "cudnn.Graph":
    faults.refuse_known(problem)
    _refuse_geometry(problem)
    fuses = isinstance(problem, Conv) and problem.activation.kind in ("identity", "relu")
    if problem.has_epilogue and not fuses:  # only the banned run-time engines fuse anything else
        raise UnsupportedError("fuses only a forward pass's bias, residual and relu")
    order_of = _memory_order(problem)
    x, w, _ = problem.roles
    dtype = x.dtype.name
    graph = cudnn.Graph(dtypes.accumulator(x.dtype).name)
    extra = int(x.ndim == 3)  # few engines take one spatial axis, so it becomes the second of two

    def shape(tensor: Tensor) -> tuple[int, ...]:
        return tensor.unsqueeze(2, extra).shape

    def strides(tensor: Tensor) -> tuple[int, ...]:
        return packed_strides(shape(tensor), order_of(x.ndim + extra))

    *inputs, (_, out) = problem.tensors.items()
    given = {name: graph.tensor(shape(t), dtype, strides(t)) for name, t in inputs}
    window = problem.geometry.window
    geometry: dict[str, Any] = {
        "stride": (1,) * extra + window.stride,
        "dilation": (1,) * extra + window.dilation,
        "padding": ((0, 0),) * extra + window.padding,
    }
    if isinstance(problem, Conv):
        result = graph.conv(given["x"], given["w"], **geometry)
    elif isinstance(problem, ConvBackwardData):
        result = graph.conv_backward_data(given["dy"], given["w"], shape(x), **geometry)
    else:
        result = graph.conv_backward_filter(given["dy"], given["x"], shape(w), **geometry)
    for name in ("residual", "bias"):  # the order that the precompiled engines match
        if name in given:
            result = graph.pointwise("add", result, given[name])
    if isinstance(problem, Conv) and problem.activation:
        result = graph.pointwise("relu_fwd", result)
    graph.output(result, dtype, strides(out))
    return graph


def _refuse_geometry(problem: ConvPass) -> None:
    x, _, y = problem.roles
    window = problem.geometry.window
    if problem.geometry.padding_mode != "zeros":
        raise UnsupportedError("pads only with zeros")
    limits.CUDNN.check(window, x.shape[2:])
    if window.outputs(x.shape[2:]) != y.shape[2:]:
        raise UnsupportedError("has no output padding as large as the stride")
    if max(x.span, y.span) >= 1 << 31 and x.shape[0] > 1:
        raise UnsupportedError("has few engines for 2**31 elements or more")


def _memory_order(problem: ConvPass) -> Callable[[int], Order]:
    tensors = problem.tensors.values()
    for order_of in (channels_last, row_major):
        if all(t.is_packed(order_of(t.ndim)) and t.alignment == ALIGNMENT for t in tensors):
            return order_of
    raise UnsupportedError("needs packed and aligned operands, all channels-first or channels-last")
