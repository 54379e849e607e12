"""Layer and RMS norm of contiguous rows, on rows.cu."""

import math
from typing import NamedTuple

from anydnn.arrays.operands import ALIGNMENT
from anydnn.engines.engine import Kernel, Target
from anydnn.engines.kernels.indexing import Walk, index_type, pack_width
from anydnn.engines.kernels.launches import WARP, blocks
from anydnn.engines.kernels.norm.operands import GRADIENTS, RUNNING, Operands, assembled
from anydnn.engines.kernels.norm.traversal import walked
from anydnn.engines.kernels.teams import power_of_two
from anydnn.errors import UnsupportedError


class _Load(NamedTuple):
    elements: int
    """The most that a thread holds of each row, in single precision."""
    threads: int
    """In a block, unless one row takes more."""
    most_threads: int
    spread: int
    """The threads for each multiprocessor that few rows are spread over."""
    resident: int = 0
    """The threads that fit a multiprocessor together."""


_FORWARD = _Load(32, 128, 512, 1024)
_BACKWARD = _Load(16, 128, 512, 512, 512)
_TIGHT = 12
"""So many elements of a row always fit the registers of a thread."""
_FEW_ROUNDS = 8
"""Up to these, the blocks' partial sums are much of the work, and so blocks are few and large."""


def row_of(p: Operands) -> tuple[int, int]:
    """The length of a row, and the width of its packs."""
    problem, x, axes = p.problem, p.problem.x, p.problem.formula.axes
    if problem.formula.activation or problem.is_fixed or p.has("residual", "dresidual", *RUNNING):
        raise UnsupportedError("is for plain layer and RMS norm")
    parameters = list(p.only("scale", "bias").tensors.values())
    along = Walk.of([*p.moved, *parameters], (axis for axis in x.order if axis in axes))
    shape = tuple(n if axis in axes else 1 for axis, n in enumerate(x.shape))
    if (
        along.rank > 1
        or set(along.inner_strides) != {1}
        or any(t.shape != shape for t in parameters)
    ):
        raise UnsupportedError("needs contiguous rows, with the parameters along them")
    # Parameters may be wider than the data, and then take two instructions for a pack.
    limits = [
        max(t.alignment // t.dtype.itemsize, 1) for t in parameters if t.alignment < ALIGNMENT
    ]
    return along.size, math.gcd(pack_width(p.moved, along.size, [1]), *limits)


def by_rows(p: Operands, target: Target) -> Kernel:
    problem, x = p.problem, p.problem.x
    length, width = row_of(p)
    kernel, load = ("backward", _BACKWARD) if p.has("dy") else ("forward", _FORWARD)
    elements = load.elements // blocks(x.dtype.itemsize, 2 if p.has("dy") else 4)
    packs = min(elements // width, load.elements // 2)
    lanes = power_of_two(max(blocks(length // width, packs), min(length // width, 8)))
    if lanes > load.most_threads:
        lanes, packs = load.most_threads, blocks(length // width, load.most_threads)
    if packs * width > max(elements, _TIGHT * (x.dtype.itemsize <= 4)):
        raise UnsupportedError("the rows do not fit in registers")
    rows = Walk.of(walked(x, p.columns), (a for a in x.order if a not in problem.formula.axes))
    # Few rows take as long as one thread does, so more lanes share each.
    room = load.spread * target.device.multiprocessors // rows.size
    wanted = min(power_of_two(length // width), power_of_two(room + 1) // 2, load.most_threads)
    if wanted > lanes:
        lanes, packs = wanted, power_of_two(blocks(length // width, wanted))
    if lanes > WARP:  # only within a warp need they be a power of two
        lanes = WARP * blocks(length // width, WARP * packs)
    block = lanes, max(load.threads // lanes, 1)
    share = blocks(rows.size, target.device.multiprocessors)
    if p.has(*GRADIENTS) and share * lanes <= _FEW_ROUNDS * load.resident:
        block = lanes, min(max(power_of_two(share), block[1]), load.most_threads // lanes)
    count = blocks(rows.size, block[1])
    if load.resident:
        count = min(count, load.resident // math.prod(block) * target.device.multiprocessors)
    finish = []
    if p.has(*GRADIENTS):
        partials = p.scratch((*problem.parameter_shape, count), 2, (x.ndim, *x.order))
        finish = [p.only(*GRADIENTS).finishing("finish_sums", partials, problem.parameter_shape)]
        p = p.having(partials=partials.select(x.ndim, 0))
    template = width, packs, load.most_threads, rows.rank, index_type(*p.moved)
    launch = p.launch(f"norm/rows.{kernel}", template, (rows.encoded(), length), (count,), block)
    return assembled(problem, target, [launch, *finish])
