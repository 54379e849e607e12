"""The tensors of a graph, and how they lie in memory."""

from collections.abc import Sequence
from dataclasses import dataclass

from anydnn.cudnn import api
from anydnn.cudnn._descriptor import Descriptor, choose
from anydnn.errors import ArgumentError

_DTYPES = {
    "float16": api.cudnnDataType_t.CUDNN_DATA_HALF,
    "bfloat16": api.cudnnDataType_t.CUDNN_DATA_BFLOAT16,
    "float32": api.cudnnDataType_t.CUDNN_DATA_FLOAT,
    "float64": api.cudnnDataType_t.CUDNN_DATA_DOUBLE,
    "int32": api.cudnnDataType_t.CUDNN_DATA_INT32,
    "int64": api.cudnnDataType_t.CUDNN_DATA_INT64,
    "uint8": api.cudnnDataType_t.CUDNN_DATA_UINT8,
    "bool": api.cudnnDataType_t.CUDNN_DATA_BOOLEAN,
}


def data_type(dtype: str) -> api.cudnnDataType_t:
    """The ``cudnnDataType_t`` for the name of a dtype, such as ``"float16"``."""
    return choose("dtype of cuDNN", dtype, _DTYPES)


@dataclass(frozen=True, eq=False)
class Tensor:
    """A value in a `Graph`.

    Attributes
    ----------
    uid : int
        Its number in the graph.
    shape, strides : tuple of int
        Strides count elements.
    dtype : str
        cuDNN packs a real ``"bool"`` tensor eight to a byte, which no array library does.
    alignment : int
        The bytes of which its address must be a multiple.
    virtual : bool
        Whether it lives only between operations, and so takes no pointer.
    by_value : bool
        Whether it is a scalar whose pointer is to host memory.
    """

    uid: int
    shape: tuple[int, ...]
    dtype: str
    strides: tuple[int, ...]
    alignment: int = 16
    virtual: bool = False
    by_value: bool = False

    def __post_init__(self) -> None:
        data_type(self.dtype)
        if len(self.strides) != len(self.shape):
            raise ArgumentError(f"strides {self.strides} do not match shape {self.shape}")
        if not self.shape or min(self.shape) < 1:
            raise ArgumentError(f"a tensor needs an axis and an element, not shape {self.shape}")
        if self.alignment < 1:
            raise ArgumentError(f"alignment must be positive, not {self.alignment}")


def describe(tensor: Tensor) -> Descriptor:
    return Descriptor(
        "tensor",
        unique_id=tensor.uid,
        data_type=data_type(tensor.dtype),
        dimensions=tensor.shape,
        strides=tensor.strides,
        byte_alignment=tensor.alignment,
        is_virtual=tensor.virtual,
        is_by_value=tensor.by_value,
    ).finalize()


def packed(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    """The strides that leave no gaps, with axes nested as in `order`, outermost first."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = step
        step *= shape[axis]
    return tuple(strides)


def memory_order(tensor: Tensor) -> Sequence[int]:
    """A tensor's axes, outermost first."""
    axes = range(len(tensor.shape))
    # Axes of size 1 tie with their neighbours, so the two usual orders are tried before sorting.
    for order in (axes, [0, *axes[2:], 1]):
        if len(axes) == 1 or packed(tensor.shape, order) == tensor.strides:
            return order
    return sorted(axes, key=lambda axis: (-tensor.strides[axis], tensor.shape[axis] == 1))
