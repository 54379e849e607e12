"""Convolutions that are one matrix product, `dense` among them, on the cuBLAS that cuDNN brings.

Without tensor cores, cuDNN's engines are several times slower on these. In TF32 its first
choice for a dense layer's filter gradient is hundreds of times slower.
"""

from collections.abc import Iterator, Sequence
from functools import partial

from anydnn import cudnn
from anydnn.cuda.cublas import Matrix, Product
from anydnn.engines.cudnn import graphs
from anydnn.engines.engine import Call, Candidate, Kernel, Rank, Target, offers
from anydnn.problems.conv import Conv, ConvBackwardData, ConvBackwardFilter, ConvPass
from anydnn.problems.problem import Tensor

_WORKSPACES = {"cublas": 32 << 20, "cublas_bare": 0}


@offers(Conv, ConvBackwardData, ConvBackwardFilter, rank=Rank.FIRST)
def _product(problem: ConvPass, target: Target) -> Iterator[Candidate]:
    x, _, y = problem.roles
    if not problem.geometry.is_one_tap or x.shape[2:] != y.shape[2:] or problem.has_epilogue:
        return
    kind = x.dtype.name
    if graphs.has_tensor_cores(x.dtype, target):
        if x.dtype.itemsize == 2 or not isinstance(problem, ConvBackwardFilter):
            return
        kind = "tf32"
    a, b, c = map(_matrix, problem.tensors.values())
    if not (a and b and c and target.device.has_context):
        return
    if isinstance(problem, Conv):
        b = b.transposed
    elif isinstance(problem, ConvBackwardFilter):
        a = a.transposed
    for name, limit in _WORKSPACES.items():
        yield Candidate(name, partial(_build, a, b, c, kind, target, limit), Rank.FIRST)


def _matrix(tensor: Tensor) -> Matrix | None:
    """With a column for each channel, if the strides allow that."""
    view = tensor.moveaxis(1, -1).reshape((tensor.size // tensor.shape[1], tensor.shape[1]))
    if view is None or view.span >= 1 << 31:
        return None
    matrix = Matrix(view.shape, view.strides, view.alignment)
    return matrix if matrix.is_column_major or matrix.transposed.is_column_major else None


def _build(a: Matrix, b: Matrix, c: Matrix, dtype: str, target: Target, limit: int) -> Kernel:
    cudnn.library()
    first, second = 0, 1
    if not c.is_column_major:
        a, b, c, first, second = b.transposed, a.transposed, c.transposed, 1, 0
    product = Product(a, b, c, dtype, target.device, limit)

    def launch(pointers: Sequence[int], call: Call) -> None:
        workspace = pointers[3] if product.workspace_size else 0
        product.launch(pointers[first], pointers[second], pointers[2], workspace, call.stream)

    return Kernel(launch, product.workspace_size)
