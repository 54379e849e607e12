"""A problem of complex tensors as problems of real ones, which is all that the engines know.

A complex number is two real ones in memory, so its parts are views. In a convolution or a matrix
product they are two channels, and each weight ``a + bi`` becomes the matrix ``[[a, -b], [b, a]]``.
"""

from dataclasses import replace
from itertools import count, product, zip_longest

from anydnn.arrays import dtypes
from anydnn.errors import UnsupportedError
from anydnn.problems.complex import Pair, parts
from anydnn.problems.conv import Conv, ConvBackwardData, ConvBackwardFilter
from anydnn.problems.elementwise import Apply, Copy, Fill, Upload
from anydnn.problems.expression import Input, X, inputs
from anydnn.problems.matmul import Matmul
from anydnn.problems.pad import Pad, PadBackward
from anydnn.problems.problem import Problem, Tensor
from anydnn.problems.reduce import Reduce


def in_real_terms(problem: Problem) -> list[Problem]:
    match problem:
        case Copy(x, y):
            return _copy(x, y)
        case Upload(x, y):
            return [Upload(_pairs(x), _pairs(y))]
        case Fill(y, Tensor() as value) if value.dtype.kind == "c":
            return [Fill(*pair) for pair in zip(_parts(y), _parts(value), strict=True)]
        case Fill(y, value):
            is_zero = not isinstance(value, Tensor) and not value
            return [Fill(_pairs(y))] if is_zero else list(map(Fill, _parts(y), (value, 0.0)))
        case Apply():
            return [_apply(problem)]
        case Reduce():
            return _sums(problem)
        case Pad(x, y, padding, mode, value):
            sides = zip_longest(_parts(x), _parts(y), _parts(value) if value else ())
            return [Pad(source, target, padding, mode, part) for source, target, part in sides]
        case PadBackward(dy, dx, padding, mode):
            pairs = zip(_parts(dy), _parts(dx), strict=True)
            return [PadBackward(*pair, padding, mode) for pair in pairs]
        case Conv() | ConvBackwardData() | ConvBackwardFilter() | Matmul():
            return _product(problem)
    raise UnsupportedError(f"{type(problem).__name__} is not defined for complex numbers")


def _pairs(tensor: Tensor) -> Tensor:
    """With one more axis, for the real and the imaginary part."""
    strides = (*(2 * stride for stride in tensor.strides), 1)
    half = dtypes.real_of(tensor.dtype)
    return replace(tensor, shape=(*tensor.shape, 2), strides=strides, dtype=half)


def _parts(tensor: Tensor) -> list[Tensor]:
    """A real tensor has only one."""
    if tensor.dtype.kind != "c":
        return [tensor]
    return [_pairs(tensor).select(tensor.ndim, part) for part in (0, 1)]


def _copy(x: Tensor, y: Tensor) -> list[Problem]:
    if x.dtype.kind == y.dtype.kind:
        return [Copy(_pairs(x), _pairs(y))]
    real, *imaginary = _parts(y)
    return [Copy(_parts(x)[0], real), *map(Fill, imaginary)]


def _symbols(tensors: tuple[Tensor, ...]) -> tuple[list[Pair], tuple[Tensor, ...]]:
    """The inputs of an expression, in terms of their parts; and those parts."""
    split, numbers = [_parts(tensor) for tensor in tensors], count()
    pairs = [Pair(*(Input(next(numbers)) for _ in some)) for some in split]
    return pairs, tuple(part for some in split for part in some)


def _apply(work: Apply) -> Apply:
    pairs, operands = _symbols(work.inputs)
    results = [
        result
        for expression, y in zip(work.expressions, work.ys, strict=True)
        for result in zip(parts(expression, pairs).both, _parts(y), strict=False)
    ]
    expressions, ys = zip(*results, strict=True)
    return Apply(expressions, operands, ys).only(range(len(ys)))


def _sums(work: Reduce) -> list[Problem]:
    if work.expression == X and not work.others and work.x.dtype == work.y.dtype:
        return [replace(work, x=_pairs(work.x), y=_pairs(work.y))]
    pairs, operands = _symbols(work.inputs)
    results = zip(parts(work.expression, pairs).both, _parts(work.y), strict=False)
    return [
        Reduce(operands[0], y, work.fold, term, operands[1:], work.factor) for term, y in results
    ]


def _product(problem: Conv | ConvBackwardData | ConvBackwardFilter | Matmul) -> list[Problem]:
    before: list[Problem] = []
    after: list[Problem] = []
    found = {}
    for name, tensor in problem.tensors.items():
        axis = tensor.ndim - 1 if isinstance(problem, Matmul) else 1
        if name in ("w", "b"):
            found[name], blocks = _matrix(tensor, axis, isinstance(problem, ConvBackwardData))
            a, b = inputs(2)
            # The others sum over the first axis of the matrix, so they get its transpose.
            entries = (a, -b, b, a) if isinstance(problem, Conv) else (a, b, -b, a)
            before.append(Apply(entries, tuple(_parts(tensor)), blocks))
        elif name == "dw":
            found[name], blocks = _matrix(tensor, axis)
            a, b, c, d = inputs(4)
            after.append(Apply((a - d, b + c), blocks, tuple(_parts(tensor))))
        else:
            if tensor.shape[axis] > 1 and tensor.strides[axis] != 1:
                order = (*(a for a in tensor.order if a != axis), axis)
                given, tensor = tensor, Tensor.empty(tensor.shape, tensor.dtype, order)
                if name in problem.written:
                    after += _copy(tensor, given)
                else:
                    before += _copy(given, tensor)
            found[name] = _interleaved(tensor, axis)
    return [*before, problem.replacing(found), *after]


def _interleaved(tensor: Tensor, axis: int) -> Tensor:
    """With the two parts in turn along `axis`, on which its elements are neighbours."""
    shape = tuple(2 * n if a == axis else n for a, n in enumerate(tensor.shape))
    strides = tuple(1 if a == axis else 2 * s for a, s in enumerate(tensor.strides))
    return replace(tensor, shape=shape, strides=strides, dtype=dtypes.real_of(tensor.dtype))


def _matrix(
    weights: Tensor, axis: int, is_adjoint: bool = False
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """A temporary twice as long on `axis` and on the one before it, and its four kinds of entry."""
    shape = tuple(2 * n if a in (axis - 1, axis) else n for a, n in enumerate(weights.shape))
    # The entries of a single filter lie in the order in which they meet a row of the image.
    is_reversed = is_adjoint and weights.shape[:2] == (1, 1)
    inner = 0 if is_reversed else axis
    order = (*(a for a in range(weights.ndim) if a != inner), inner)
    matrix = Tensor.empty(shape, dtypes.real_of(weights.dtype), order)
    matrix = matrix.flip(range(2, weights.ndim)) if is_reversed else matrix
    corners = product((0, 1), repeat=2)
    blocks = (matrix.slice(axis - 1, i, None, 2).slice(axis, j, None, 2) for i, j in corners)
    return matrix, tuple(blocks)
