"""Tensors, which stand for arrays while a call is planned, and the problems stated on them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from enum import IntEnum
from typing import Any, ClassVar, Self

from anydnn.arrays.dtypes import FLOAT16, FLOAT32, DType
from anydnn.arrays.operands import ALIGNMENT
from anydnn.arrays.view import Order, Shape, View, packed_strides
from anydnn.lazy import lazy


class Blend(IntEnum):
    """How a result enters its tensor. The values of alpha and beta come with each launch."""

    NONE = 0
    SCALE = 1
    """``alpha * result``; the old value is not read."""
    ADD = 2
    """``result + beta * old``. Since alpha is 1, an engine may take it for `ACCUMULATE`."""
    ACCUMULATE = SCALE | ADD
    """``alpha * result + beta * old``."""


@dataclass(eq=False)
class Storage:
    """Memory whose address is known only at launch: an operand, a result or a temporary."""

    nbytes: int
    alignment: int = ALIGNMENT
    is_aliased: bool = False
    """Whether another storage may have some of its memory, which only a capture allows."""


@dataclass(frozen=True)
class Tensor(View):
    """A view into a storage. Tensors that differ only in where they are compare equal."""

    storage: Storage = field(kw_only=True, compare=False, repr=False)
    blend: Blend = Blend.NONE
    on_host: bool = False
    """Whether it is small data in host memory, whatever the problem's device."""
    widens: DType | None = None
    """For float32 in the place of a 16-bit tensor, as the sum of gradients may be: that dtype."""
    alignment: int = field(init=False)
    """Of the first element, in bytes."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "alignment", math.gcd(self.storage.alignment, self.offset))

    @classmethod
    def empty(cls, shape: Shape, dtype: DType, order: Order | None = None) -> "Tensor":
        """A packed tensor in a storage of its own. Unless a trace names it, it is a temporary."""
        storage = Storage(math.prod(shape) * dtype.itemsize)
        return cls(shape, packed_strides(shape, order), dtype, storage=storage)

    @property
    def op_dtype(self) -> DType:
        """The dtype that the op itself gives this tensor."""
        return self.dtype if self.widens is None else self.widens

    @property
    def needs_range(self) -> bool:
        """Whether a value on its way here could overflow float16, and yet belong here."""
        return self.op_dtype == FLOAT16 and bool(self.widens or self.blend & Blend.SCALE)

    def like(self, shape: Shape | None = None, dtype: DType | None = None) -> "Tensor":
        """A temporary in the same memory order."""
        shape = self.shape if shape is None else shape
        return Tensor.empty(shape, self.op_dtype if dtype is None else dtype, self.order)

    def staging(self, shape: Shape, order: Order | None) -> "Tensor":
        """A temporary for values on their way to this tensor: float32 if it `needs_range`."""
        temporary = Tensor.empty(shape, self.op_dtype, order)
        return temporary.widened() if self.needs_range else temporary

    def widened(self) -> "Tensor":
        """A temporary like this one, in float32 if the op would give it 16 bits."""
        if self.op_dtype.itemsize > 2:
            return self.like()
        return replace(self.like(dtype=FLOAT32), widens=self.op_dtype)


@dataclass(frozen=True)
class Problem:
    """One pass of one op, on valid operands. It is all that an engine knows of a call.

    Subclasses add tensors and parameters as fields. Tensors that have a channel axis are shaped
    (N, C, *spatial) here, whatever the caller's layout.
    """

    outputs: ClassVar[tuple[str, ...]]
    """The fields that are written. Every element of each is."""
    updated: ClassVar[tuple[str, ...]] = ()
    """Those of `outputs` that are read first, as running statistics are."""
    batched: ClassVar[tuple[str, ...]] = ()
    """The fields along whose first axis the work can be cut. Other outputs are sums over it."""
    private: ClassVar[tuple[str, ...]] = ()
    """The fields that each engine fills in its own way: scratch, or notes for its backward pass."""
    growing: ClassVar[Mapping[str, int]] = {}
    """The inputs whose length a kernel may take with each launch, with its axis from the end."""

    @lazy
    def tensors(self) -> dict[str, Tensor]:
        """The tensors that are present, in the order in which a launch gets their addresses.

        Those in a field that holds a tuple are called ``field[0]`` and so on.
        """
        found = {}
        for name in (f.name for f in fields(self)):
            value = getattr(self, name)
            if isinstance(value, Tensor):
                found[name] = value
            elif type(value) is tuple:
                found |= {f"{name}[{i}]": t for i, t in enumerate(value) if isinstance(t, Tensor)}
        return found

    def among(self, names: tuple[str, ...]) -> dict[str, Tensor]:
        """The `tensors` of these fields."""
        return {name: t for name, t in self.tensors.items() if name.partition("[")[0] in names}

    @property
    def written(self) -> dict[str, Tensor]:
        return self.among(self.outputs)

    @property
    def is_complex(self) -> bool:
        """Such a problem is restated in real numbers, so no engine sees it. It never conjugates."""
        return any(tensor.dtype.kind == "c" for tensor in self.tensors.values())

    @property
    def products(self) -> int:
        """The multiplications in a convolution or a matrix product. Other problems give 0."""
        return 0

    def replacing(self, tensors: Mapping[str, Tensor]) -> Self:
        """With other tensors under some of the names of `tensors`."""
        changes: dict[str, Any] = {}
        for name in {name.partition("[")[0] for name in tensors}:
            value = getattr(self, name)
            changes[name] = tensors.get(name) or tuple(
                tensors.get(f"{name}[{index}]", item) for index, item in enumerate(value)
            )
        return replace(self, **changes)

    def moved(self, places: Mapping[Storage, Tensor]) -> Self:
        """With some storages placed in others: each starts where the tensor for it does."""
        changes = {
            name: replace(t, storage=place.storage, offset=place.offset + t.offset)
            for name, t in self.tensors.items()
            if (place := places.get(t.storage))
        }
        return self.replacing(changes) if changes else self

    def detached(self) -> Self:
        """An equal problem in which each tensor starts a storage of its own."""
        return self.replacing(
            {
                name: replace(t, storage=Storage(t.nbytes, t.alignment), offset=0)
                for name, t in self.tensors.items()
            }
        )

    def when_empty(self) -> list["Problem"] | None:
        """The work when some input is empty and some output is not. None stands for zeros."""
        return self.unfused()

    def unfused(self) -> list["Problem"] | None:
        """The same work as a sequence of simpler problems, if there is one."""
        return None
