"""A kernel as a row of primitives, with the reorders between our layouts and theirs.

Nothing that depends on an array's values outlives a call: weights are reordered each time, since
they may have been changed in place.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial

import numpy as np

from anydnn.arrays import dtypes
from anydnn.arrays.view import Order, Shape, View
from anydnn.engines.engine import Call, Kernel, Target
from anydnn.engines.onednn import threads
from anydnn.engines.onednn.api import Arg
from anydnn.engines.onednn.library import load
from anydnn.engines.onednn.primitives import MOST_BYTES, Layout, Primitive
from anydnn.errors import LibraryError, UnsupportedError
from anydnn.problems.problem import Problem, Storage, Tensor

_LINE = 64
_PRODUCTS_PER_ELEMENT = 16
_WORTH_SHARING = 1 << 22
"""Products that take a core 0.1 ms. On a busy machine, threads wait far longer for each other."""

Operands = Mapping[Arg, Tensor | None]
_Bases = Mapping[Storage, int]
_Places = dict[int, tuple[Storage, int]]


class _DivertedError(Exception):
    """Holds the kernel that takes over."""


class Pipeline:
    """Steps on a problem's tensors and on temporaries, which lie in the workspace."""

    def __init__(self, problem: Problem) -> None:
        self._operands = [tensor.storage for tensor in problem.tensors.values()]
        self._steps: list[Callable[[_Bases], object]] = []
        self._staging = Storage(0)
        """What one primitive needs while it runs, and the next may overwrite."""
        self._temporaries = {self._staging: None}
        self._places: dict[Storage, int] = {}
        self._reorder = cache(_reorder)
        self.size = 0

    def run(
        self,
        primitive: Primitive,
        reads: Operands,
        writes: Operands,
        layout: Callable[[View], Layout] = Layout.of,
    ) -> None:
        """Add a primitive. A tensor that it wants in another layout goes through a reorder."""
        taken = 0

        def take(layout: Layout) -> tuple[Storage, int]:
            nonlocal taken
            start, taken = taken, aligned(taken + layout.size)
            self._staging.nbytes = max(self._staging.nbytes, taken)
            return self._staging, start

        def step(primitive: Primitive, places: _Places) -> partial[None]:
            if (scratch := primitive.layout(Arg.SCRATCHPAD)).size:
                places[Arg.SCRATCHPAD] = take(scratch)
            return partial(_execute, primitive, places)

        places: _Places = {}
        inputs, after = dict([*reads.items(), *primitive.post_operands.items()]), []
        for role, tensor in dict([*inputs.items(), *writes.items()]).items():
            if tensor is None:
                continue
            self._use(tensor)
            view, theirs = View(tensor.shape, tensor.strides, tensor.dtype), primitive.layout(role)
            if theirs.size >= MOST_BYTES:
                raise UnsupportedError("takes tensors of less than 2 GiB")
            places[role] = home = tensor.storage, tensor.offset
            if not layout(view).matches(theirs):
                places[role] = away = take(theirs)
                if role in inputs:
                    reorder = self._reorder(layout, view, theirs, True)
                    self._steps.append(step(reorder, {Arg.SRC: home, Arg.DST: away}))
                if role in writes:
                    reorder = self._reorder(layout, view, theirs, False)
                    after.append(step(reorder, {Arg.SRC: away, Arg.DST: home}))
        self._steps += [step(primitive, places), *after]

    def numpy(self, function: Callable[..., object], *tensors: Tensor) -> None:
        """Add a call of `function` on the tensors as arrays."""
        self._steps.append(self._on_arrays(function, tensors))

    def filled(
        self,
        shape: Shape,
        value: float = 0,
        order: Order | None = None,
        dtype: dtypes.DType = dtypes.FLOAT32,
    ) -> Tensor:
        """A temporary that has `value` from this step on."""
        tensor = Tensor.empty(shape, dtype, order)
        self.numpy(lambda array: array.fill(value), tensor)
        return tensor

    def unless(self, test: Callable[..., object], tensors: Sequence[Tensor], other: Kernel) -> None:
        """Add a test of the tensors' values. If it fails, `other` runs in place of later steps."""
        passes = self._on_arrays(test, tensors)

        def guard(at: _Bases) -> None:
            if not passes(at):
                raise _DivertedError(other)

        self._steps.append(guard)

    @contextmanager
    def otherwise(self, function: Callable[..., bool], *tensors: Tensor) -> Iterator[None]:
        """Add a call of `function`. The steps that are added inside run if it returns False."""
        is_done, start = self._on_arrays(function, tensors), len(self._steps)
        yield
        inner = self._steps[start:]

        def branch(at: _Bases) -> None:
            if not is_done(at):
                for step in inner:
                    step(at)

        self._steps[start:] = [branch]

    def _on_arrays(
        self, function: Callable[..., object], tensors: Sequence[Tensor]
    ) -> Callable[[_Bases], object]:
        for tensor in tensors:
            self._use(tensor)
        return lambda at: function(*(t.at(at[t.storage] + t.offset) for t in tensors))

    def _use(self, tensor: Tensor) -> None:
        if tensor.storage not in self._operands:
            self._temporaries[tensor.storage] = None

    def close(self) -> None:
        end = 0
        for storage in self._temporaries:
            self._places[storage], end = end, aligned(end + storage.nbytes)
        self.size = end and end + _LINE  # NumPy aligns a workspace to only 16 bytes

    @np.errstate(all="ignore")
    def launch(self, pointers: Sequence[int], call: Call) -> None:
        bases = dict(zip(self._operands, pointers, strict=False))
        bases |= {storage: aligned(pointers[-1]) + at for storage, at in self._places.items()}
        try:
            for step in self._steps:
                step(bases)
        except _DivertedError as diverted:
            diverted.args[0].launch(pointers[: len(self._operands)], call)


def aligned(size: int) -> int:
    return -(-size // _LINE) * _LINE


def _reorder(
    layout: Callable[[View], Layout], view: View, theirs: Layout, is_inward: bool
) -> Primitive:
    ours = layout(view)
    return Primitive("reorder", *((ours, theirs) if is_inward else (theirs, ours)))


def _execute(primitive: Primitive, places: _Places, at: _Bases) -> None:
    primitive.execute({role: at[storage] + offset for role, (storage, offset) in places.items()})


def admit(problem: Problem) -> None:
    """Decline what no primitive takes, and only then load the library."""
    for tensor in problem.tensors.values():
        if tensor.dtype in dtypes.FLOATS and tensor.dtype != dtypes.FLOAT32 and not tensor.on_host:
            raise UnsupportedError(f"takes float32, not {tensor.dtype}")
    try:
        load()
    except LibraryError as error:
        raise UnsupportedError(str(error).replace("\n", "\n    ")) from None


def reshaped(tensor: Tensor, *shape: int) -> Tensor:
    view = tensor.reshape(shape)
    if view is None:
        raise UnsupportedError("needs packed operands")
    return view


def kernel(
    problem: Problem, target: Target, fill: Callable[[Pipeline], None], products: int = 0
) -> Kernel:
    """Runs the steps that `fill` adds. It is asked again for each count of threads.

    `products` counts the multiplications, where they outnumber the elements.
    """
    admit(problem)

    @cache
    def pipeline(count: int) -> Pipeline:
        with threads.exactly(count):
            fill(steps := Pipeline(problem))
        steps.close()
        return steps

    @cache
    def settled(count: int) -> int:
        """`count`, or fewer threads if their scratch would not fit the workspace."""
        try:
            if pipeline(count).size <= size:
                return count
        except UnsupportedError:
            pass
        return planned if count > planned else 1

    work = products + sum(t.size for t in problem.tensors.values()) * _PRODUCTS_PER_ELEMENT
    # The order of a sum depends on how many threads share it.
    is_serial = target.options.deterministic or work < _WORTH_SHARING
    planned = 1 if is_serial else threads.allowed()
    size = max(pipeline(planned).size, pipeline(1).size)

    def launch(pointers: Sequence[int], call: Call) -> None:
        count = 1 if is_serial else settled(threads.allowed())
        with threads.exactly(count):
            pipeline(count).launch(pointers, call)

    return Kernel(launch, size)
