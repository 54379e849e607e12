"""Matrix products on the cuBLAS that cuDNN brings: batches, and convolutions such as `dense`.

Without tensor cores, cuDNN's engines are several times slower on those convolutions. With them, its
choice for a dense layer's filter gradient is 2 to hundreds of times slower. And only cuBLAS
applies alpha and beta to a 16-bit product before it rounds it, or writes it in float32.
"""

import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import NamedTuple

from anydnn import cudnn
from anydnn.arrays import dtypes
from anydnn.arrays.operands import ALIGNMENT
from anydnn.arrays.view import merge_axes
from anydnn.cuda.cublas import MOST_ITEMS, Epilogue, Matrix, Product
from anydnn.engines.cudnn import bans, graphs
from anydnn.engines.engine import Call, Candidate, Kernel, Rank, Target, offers
from anydnn.errors import CudaError, UnsupportedError
from anydnn.problems.conv import Conv, ConvBackwardData, ConvBackwardFilter, ConvPass
from anydnn.problems.matmul import Matmul
from anydnn.problems.problem import Blend, Problem, Tensor

_WORKSPACES = {"cublas": 32 << 20, "cublas_bare": 0}
_SHORT_SUM = 256
_FEW_LAUNCHES, _MOST_LAUNCHES = 16, 1 << 16
_LEAST_PRODUCTS = 1 << 22
"""The multiplications for which a launch is worth its cost, where there are more than a few."""


class _Batch(NamedTuple):
    """The matrices of one launch."""

    items: int
    offsets: tuple[int, ...]
    """Of the first in each tensor, in bytes."""


@offers(Conv, ConvBackwardData, ConvBackwardFilter, rank=Rank.FIRST, blends=True, mixes=True)
def _product(problem: ConvPass, target: Target) -> Iterator[Candidate]:
    matrices = _matrices(problem, target)
    if matrices is None:
        return
    epilogue = _epilogue(problem, matrices)
    if epilogue is None:
        raise UnsupportedError(
            "cuBLAS fuses only a bias or a residual, both only on aligned rows, and none in float16"
        )
    dtype, (out,) = problem.roles[0].op_dtype, problem.written.values()
    tf32 = dtype.itemsize > 2 and graphs.has_tensor_cores(dtype, target)
    rank = Rank.USUAL if beats_cudnn(problem, target) else Rank.SECOND
    rank = Rank.FIRST if out.blend or out.widens else rank
    yield from _candidates(problem, matrices, epilogue, [_Batch(1, (0, 0, 0))], tf32, target, rank)


def beats_cudnn(problem: ConvPass, target: Target) -> bool:
    """Whether the problem is better left to cuBLAS, if need be with a pass for its epilogue."""
    matrices, y = _matrices(problem, target), problem.roles[2]
    if matrices is None or not graphs.has_tensor_cores(y.dtype, target):
        return matrices is not None
    if isinstance(problem, Conv) and y.dtype.itemsize == 2 and math.prod(y.shape[2:]) > 1:
        return False  # on images cuDNN's own kernels are level, or faster
    return _epilogue(problem, matrices) is not None and not bans.cublas_strays(target.device)


def _matrices(problem: ConvPass, target: Target) -> tuple[Matrix, Matrix, Matrix] | None:
    """The two factors and their product, if the problem is one that cuBLAS can take."""
    source, other, *_, out = problem.tensors.values()
    lacks_hardware = dtypes.is_bfloat16(source.dtype) and not target.device.multiplies_bfloat16
    if not (problem.is_product and target.device.has_context) or lacks_hardware:
        return None
    a, b, c = map(_matrix, (source, other, out))
    if not (a and b and c):
        return None
    if isinstance(problem, ConvBackwardFilter):
        return a.transposed, b, c
    return a, b.transposed if isinstance(problem, Conv) else b, c


def _epilogue(problem: ConvPass, matrices: tuple[Matrix, Matrix, Matrix]) -> Epilogue | None:
    """For the transposed product, which has a row for each channel.

    Some of cuBLAS's kernels make 0 of NaN in relu. Some round before they add the bias, which in
    float16 can overflow. Those for misaligned rows add a residual and a bias in two slow passes.
    """
    if isinstance(problem, ConvBackwardFilter) or not problem.has_epilogue:
        return Epilogue()
    (out,), bias, c = problem.written.values(), problem.bias, matrices[2]
    if problem.activation or out.blend or out.op_dtype == dtypes.FLOAT16 or out.widens:
        return None
    added = problem.residual if isinstance(problem, Conv) else None
    residual = _matrix(added) if added else None
    has_rows = all(m and m.transposed.is_column_major for m in ([c, residual] if added else [c]))
    if not has_rows or (bias and bias.strides[1] != 1):
        return None
    if residual and bias and not all(_is_aligned(m) for m in (*matrices, residual)):
        return None
    return Epilogue(residual.transposed if residual else None, bias.alignment if bias else 0)


def _is_aligned(matrix: Matrix) -> bool:
    pitch = max(matrix.strides) * dtypes.parse(matrix.dtype).itemsize
    return math.gcd(matrix.alignment, pitch) % ALIGNMENT == 0


@offers(Matmul, rank=Rank.FIRST, blends=True, mixes=True)
def _batched(problem: Matmul, target: Target) -> Iterator[Candidate]:
    """cuBLAS walks the longest batch axis, and each place on the others takes a launch."""
    dtype = problem.a.dtype
    if not target.device.has_context:
        raise UnsupportedError("cuBLAS plans only on a real GPU")
    if dtypes.is_bfloat16(dtype) and not target.device.multiplies_bfloat16:
        raise UnsupportedError("cuBLAS needs compute capability 8.0 or later for bfloat16")
    matrices, batches, is_one_axis = _stacks(problem)
    tf32 = dtype.itemsize > 2 and graphs.has_tensor_cores(dtype, target)
    # With several axes, packed copies go first if that makes them one.
    rank = Rank.FIRST if is_one_axis else Rank.USUAL
    yield from _candidates(problem, matrices, Epilogue(), batches, tf32, target, rank)


def _stacks(problem: Matmul) -> tuple[tuple[Matrix, Matrix, Matrix], list[_Batch], bool]:
    """The operands' first matrices, the launches, and whether the batch axes merge into one."""
    y = problem.y
    tensors = [t.broadcast((*y.shape[:-2], *t.shape[-2:])) for t in problem.tensors.values()]
    order = [axis for axis in y.order if axis < y.ndim - 2]
    axes = merge_axes(y.permute(order).shape, [t.permute(order).strides for t in tensors])
    *outer, (items, steps) = sorted(axes) or [(1, (0, 0, 0))]
    places = math.prod(n for n, _ in outer)
    is_slight = problem.products < places * _LEAST_PRODUCTS
    if places > (_FEW_LAUNCHES if is_slight else _MOST_LAUNCHES):
        raise UnsupportedError("cuBLAS would need too many launches for these batch axes")

    def matrix(index: int) -> Matrix:
        t = tensors[index]
        first = _as_matrix(replace(t, shape=t.shape[-2:], strides=t.strides[-2:]))
        if first is None or steps[index] < 0:
            raise UnsupportedError("cuBLAS needs packed rows or columns, and a batch in order")
        moves = (strides[index] * t.dtype.itemsize for _, strides in axes)
        return first._replace(alignment=math.gcd(t.alignment, *moves), step=steps[index])

    matrices = matrix(0), matrix(1), matrix(2)
    walks = [*(strides for _, strides in outer), steps]
    batches = []
    for place in product(*(range(n) for n, _ in outer), range(0, items, MOST_ITEMS)):
        offsets = (
            t.dtype.itemsize * sum(map(operator.mul, place, strides))
            for t, *strides in zip(tensors, *walks, strict=True)
        )
        batches.append(_Batch(min(items - place[-1], MOST_ITEMS), tuple(offsets)))
    return matrices, batches, not outer


def _matrix(tensor: Tensor) -> Matrix | None:
    """With a column for each channel, if the strides allow that."""
    view = tensor.moveaxis(1, -1).reshape((tensor.size // tensor.shape[1], tensor.shape[1]))
    return None if view is None else _as_matrix(view)


def _as_matrix(view: Tensor) -> Matrix | None:
    if view.span >= 1 << 31:
        return None
    matrix = Matrix(view.shape, view.strides, view.alignment, view.dtype.name)
    return matrix if matrix.is_column_major or matrix.transposed.is_column_major else None


def _candidates(
    problem: Problem,
    matrices: tuple[Matrix, Matrix, Matrix],
    epilogue: Epilogue,
    batches: list[_Batch],
    tf32: bool,
    target: Target,
    rank: Rank,
) -> Iterator[Candidate]:
    """`matrices` are the problem's first two tensors and its last."""
    (a, b, c), first, second = matrices, 0, 1
    if not c.is_column_major or epilogue != Epilogue():
        a, b, c, first, second = b.transposed, a.transposed, c.transposed, 1, 0
    slots = {name: slot for slot, name in enumerate(problem.tensors)}
    (out,), last, bias = problem.written.values(), len(slots) - 1, slots.get("bias")
    old, unblended = slots.get("residual", last), float("residual" in slots)
    scales, adds = bool(out.blend & Blend.SCALE), bool(out.blend & Blend.ADD)

    def build(limit: int) -> Kernel:
        cudnn.library()
        try:
            products = {
                n: Product(a, b, c, epilogue, n, tf32, target.device, limit)
                for n in {batch.items for batch in batches}
            }
        except CudaError as error:
            raise UnsupportedError(str(error)) from error
        size = max(one.workspace_size for one in products.values())
        steps = [(products[n].launch, at[first], at[second], at[2]) for n, at in batches]

        def launch(pointers: Sequence[int], call: Call) -> None:
            left, right, result = pointers[first], pointers[second], pointers[last]
            others = pointers[bias] if bias else 0, pointers[-1] if size else 0, call.stream
            alpha, beta = call.alpha if scales else 1.0, call.beta if adds else unblended
            for step, i, j, k in steps:
                step((left + i, right + j, pointers[old] + k, result + k), *others, alpha, beta)

        return Kernel(launch, size)

    # Given a workspace, cuBLAS may split even a short sum, and its second launch then costs most.
    is_slight = a.shape[1] <= _SHORT_SUM and problem.products < _LEAST_PRODUCTS
    for name, limit in reversed(_WORKSPACES.items()) if is_slight else _WORKSPACES.items():
        yield Candidate(name, partial(build, limit), rank)
