"""Other forms of a problem, for when no engine takes it as it stands."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from anydnn.arrays.operands import ALIGNMENT
from anydnn.arrays.view import Order, channels_last, row_major
from anydnn.engines.engine import Rank
from anydnn.problems.elementwise import Copy, Fill, Upload
from anydnn.problems.problem import Problem, Tensor
from anydnn.problems.reduce import Reduce

_INDEX_LIMIT = 1 << 31


class Form(NamedTuple):
    """Problems that together do the work of another. Engines compete for `main`, of its kind."""

    label: str
    problems: list[Problem]
    main: Problem
    rank: Rank = Rank.FIRST
    """The best rank that a candidate can have in this form."""

    def then(self, inner: "Form") -> "Form":
        """With `inner` in the place of `main`."""
        problems = [p for q in self.problems for p in (inner.problems if q is self.main else [q])]
        return Form(self.label + inner.label, problems, inner.main, max(self.rank, inner.rank))


def forms(problem: Problem) -> Iterator[Form]:
    """The problem as it stands, then its adapted forms, those that add the least work first."""
    yield Form("", [problem], problem)
    if not isinstance(problem, Copy | Upload):  # packing is made of copies
        own, other = sorted((row_major, channels_last), key=lambda o: _misplaced(problem, o))
        packed, reordered = _packed(problem, own), _packed(problem, other)
        if len(packed) > 1:
            yield _form("+packed", problem, packed)
        if _misplaced(problem, other) > _misplaced(problem, own):
            yield _form("+reordered", problem, reordered)._replace(rank=Rank.SECOND)
    pieces = _split(problem)
    label, simpler = ("+split", pieces) if pieces else ("+unfused", problem.unfused())
    if simpler:
        outer = _form(label, problem, simpler)
        yield from map(outer.then, forms(outer.main))


def without_empty(problem: Problem) -> list[Problem] | None:
    """What is left to do if a tensor is empty: nothing, or to write a sum of no terms."""
    if all(tensor.size for tensor in problem.tensors.values()):
        return None
    written = {name: tensor for name, tensor in problem.written.items() if tensor.size}
    kept = problem.among(problem.updated)
    zeros: list[Problem] = [Fill(tensor) for name, tensor in written.items() if name not in kept]
    return (problem.when_empty() or zeros) if written else []


def _form(label: str, problem: Problem, problems: list[Problem]) -> Form:
    main = next((p for p in problems if type(p) is type(problem)), problems[0])
    return Form(label, problems, main)


def _is_plain(tensor: Tensor, order: Order) -> bool:
    return tensor.is_packed(order) and tensor.alignment == ALIGNMENT and not tensor.blend


def _misplaced(problem: Problem, order_of: Callable[[int], Order]) -> int:
    """The bytes that lie in another memory order."""
    tensors = problem.tensors.values()
    return sum(t.nbytes for t in tensors if not t.like().is_packed(order_of(t.ndim)))


def _packed(problem: Problem, order_of: Callable[[int], Order]) -> list[Problem]:
    """With packed, aligned stand-ins in one memory order. Copying an output back blends it."""
    before: list[Problem] = []
    after: list[Problem] = []
    stand_ins = {}
    written, updated = problem.written, problem.among(problem.updated)
    for name, tensor in problem.tensors.items():
        order = order_of(tensor.ndim)
        if not tensor.on_host and not _is_plain(tensor, order):
            stand_in = stand_ins[name] = Tensor.empty(tensor.shape, tensor.dtype, order)
            if name in written:
                after.append(Copy(stand_in, tensor))
            if name not in written or name in updated:
                before.append(Copy(tensor, stand_in))
    return [*before, problem.replacing(stand_ins), *after]


def _split(problem: Problem) -> list[Problem] | None:
    """Cut along the batch, into pieces that 32-bit indices can address."""
    cut = problem.among(problem.batched)
    if not cut or max(t.span for t in cut.values()) < _INDEX_LIMIT:
        return None
    batch = next(iter(cut.values())).shape[0]
    if batch == 1:
        return None
    per_item = max(max(abs(t.strides[0]), t.slice(0, 0, 1).span) for t in cut.values())
    count = -(-batch // max((_INDEX_LIMIT - 1) // per_item, 1))
    size = -(-batch // count)
    starts = range(0, batch, size)
    sums = {name: t for name, t in problem.written.items() if name not in cut}
    parts = {name: _stack(tensor, len(starts)) for name, tensor in sums.items()}
    pieces: list[Problem] = []
    for index, start in enumerate(starts):
        fields = {name: t.slice(0, start, start + size) for name, t in cut.items()}
        fields |= {name: stack.select(0, index) for name, stack in parts.items()}
        pieces.append(problem.replacing(fields))
    return pieces + [Reduce(parts[name], total.unsqueeze(0)) for name, total in sums.items()]


def _stack(tensor: Tensor, count: int) -> Tensor:
    order = (0, *(axis + 1 for axis in tensor.order))
    return Tensor.empty((count, *tensor.shape), tensor.dtype, order)
