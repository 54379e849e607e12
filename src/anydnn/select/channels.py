"""A 16-bit matrix product with odd sizes, as one whose channels are padded with zeros.

The fast kernels move 16 bytes at a time. The others take four times as long over the arithmetic,
and three times as long over the memory.
"""

from anydnn.arrays.operands import ALIGNMENT
from anydnn.arrays.view import Shape, channels_last
from anydnn.problems.conv import ConvPass
from anydnn.problems.problem import Problem, Tensor
from anydnn.select import padding

_PACK = ALIGNMENT // 2
_PRODUCTS_PER_BYTE, _SLOW_PRODUCTS_PER_BYTE = 90, 20
_IN_PAIRS, _SINGLY, _COPY_SINGLY = 2.5, 3.6, 1.5
"""How many times as long memory takes for the slow kernels, with even sizes and with odd ones, and
for a copy of odd rows."""
_LAUNCHES = 24 << 20
"""Times here are the bytes that the GPU could move meanwhile, as measured on Hopper."""


def padding_pays(problem: ConvPass) -> bool:
    x, _, y = problem.roles
    if not (problem.is_product and y.op_dtype.itemsize == 2 and x.strides[1] == y.strides[1] == 1):
        return False
    tensors, stand_ins = problem.tensors, _stand_ins(problem)
    if not stand_ins:
        return False
    moved = sum(t.nbytes for t in tensors.values())
    slowness = _SINGLY if x.shape[1] % 2 or y.shape[1] % 2 else _IN_PAIRS
    odd = max(problem.products // _SLOW_PRODUCTS_PER_BYTE, slowness * moved)
    wide = problem.replacing(stand_ins)
    even = max(wide.products // _PRODUCTS_PER_BYTE, sum(t.nbytes for t in wide.tensors.values()))
    copies = sum(
        (t.nbytes + tensors[name].nbytes) * (_COPY_SINGLY if tensors[name].shape[1] % 2 else 1)
        for name, t in stand_ins.items()
    )
    return even + copies + _LAUNCHES < odd


def padded(problem: ConvPass) -> list[Problem]:
    return padding.padded(problem, _stand_ins(problem))


def _stand_ins(problem: ConvPass) -> dict[str, Tensor]:
    found = {}
    for name, tensor in problem.tensors.items():
        axes = (0, 1) if name in ("w", "dw") else (1,)
        shape: Shape = tuple(n + -n % _PACK * (a in axes) for a, n in enumerate(tensor.shape))
        if shape != tensor.shape:
            found[name] = tensor.staging(shape, channels_last(tensor.ndim))
    return found
