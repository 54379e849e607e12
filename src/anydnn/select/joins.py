"""Neighbouring tasks that a GPU runs faster as one."""

from collections.abc import Iterable
from typing import NamedTuple

from anydnn.arrays import dtypes
from anydnn.problems.conv import Conv, ConvBackwardData
from anydnn.problems.conv_norm import ConvAndNormalize
from anydnn.problems.dropout import Dropout
from anydnn.problems.elementwise import Apply, Copies, Copy, Upload
from anydnn.problems.expression import X
from anydnn.problems.norm import Normalize
from anydnn.problems.norm_product import NormProduct
from anydnn.problems.problem import Tensor
from anydnn.problems.reduce import ApplyAndSum, Reduce
from anydnn.problems.sampling import (
    GridSampleBackward,
    GridSampleBackwardData,
    GridSampleBackwardGrid,
)
from anydnn.problems.update import Average, Update
from anydnn.runtime.footprints import overlap
from anydnn.runtime.work import Task

_LEAST_TERMS = 16
"""Of each sum. With fewer, the partial sums are about as much to read as the terms."""
_WITH_LAUNCH: dict[type, str] = {Dropout: "key", Update: "lr", Average: "decay"}
_MOST_COPIES = 8
_FEW_ROWS = 4


class Joined(NamedTuple):
    task: Task
    parts: list[Task]
    """What it stands for. They run in its place if no engine takes it, or has the workspace."""


def joined(tasks: Iterable[Task]) -> list[Joined]:
    found: list[Joined] = []
    for task in tasks:
        if found and (both := _both(found[-1].task, task)):
            found[-1] = Joined(both, [*found[-1].parts, task])
        else:
            found.append(Joined(task, [task]))
    return found


def _both(first: Task, second: Task) -> Task | None:
    written = *first.problem.written.values(), *second.problem.written.values()
    if any(tensor.storage.is_aliased for tensor in written):  # the other may be reading it
        return None
    if summed := _apply_and_sum(first, second):
        return second._replace(problem=summed, is_main=False)
    for join in _copies, _both_gradients, _conv_and_norm, _norm_product:
        if problem := join(first, second):
            return second._replace(problem=problem)
    return None


def without_uploads(tasks: Iterable[Task]) -> list[Task]:
    """For launches that are made afresh in each call, and so can take a seed or a rate along."""
    found: list[Task] = []
    for task in tasks:
        before, problem = found[-1].problem if found else None, task.problem
        name = _WITH_LAUNCH.get(type(problem))
        if name and isinstance(before, Upload) and _is_same(before.y, problem.tensors[name]):
            found[-1] = task._replace(problem=problem.replacing({name: before.x}))
        else:
            found.append(task)
    return found


def _is_same(a: Tensor, b: Tensor) -> bool:
    return a == b and (a.storage, a.offset) == (b.storage, b.offset)


def _copies(first: Task, second: Task) -> Copies | None:
    """Into different parts of one array, as for a concatenation."""
    before, copy = first.problem, second.problem
    if isinstance(before, Copy) and _moves_bytes(before):
        before = Copies((before.x,), (before.y,))
    if not (isinstance(before, Copies) and isinstance(copy, Copy) and _moves_bytes(copy)):
        return None
    x, y = copy.x, copy.y
    if first[1:] != second[1:] or len(before.ys) == _MOST_COPIES:
        return None
    for other in before.ys:
        is_beside = other.storage is y.storage and other.dtype == y.dtype
        if not is_beside or overlap(other, y):
            return None
    return Copies((*before.xs, x), (*before.ys, y))


def _moves_bytes(copy: Copy) -> bool:
    """Whether it converts nothing, and keeps the memory order."""
    x, y = copy.x, copy.y
    is_plain = x.dtype == y.dtype and x.dtype.kind != "c" and not (y.blend or y.widens or x.widens)
    if not (is_plain and y.size and x.shape == y.shape) or x.on_host or x.storage is y.storage:
        return False
    x_order, y_order = ([axis for axis in t.order if t.shape[axis] > 1] for t in (x, y))
    return x_order == y_order


def _both_gradients(first: Task, second: Task) -> GridSampleBackward | None:
    """Of a sampling. The pass adds with atomics, and tuning has to see the other ways too."""
    data, grid, options = first.problem, second.problem, second.options
    if not (isinstance(data, GridSampleBackwardData) and isinstance(grid, GridSampleBackwardGrid)):
        return None
    is_free = not (options.deterministic or options.tune) and options.engine == options.family
    is_same = _is_same(data.dy, grid.dy) and _is_same(data.grid, grid.grid)
    if not (is_free and is_same and first[1:] == second[1:]):
        return None
    x, dx, dgrid = grid.x, data.dx, grid.dgrid
    both = GridSampleBackward(grid.dy, x, grid.grid, dx, dgrid, grid.sampling)
    tensors = both.tensors.values()
    is_apart = all(sum(t.storage is out.storage for t in tensors) == 1 for out in (dx, dgrid))
    is_plain = all(t.size and not (t.widens or t.blend) for t in tensors)
    is_alike = x.shape == dx.shape and x.is_packed(dx.order) and dx.is_packed(dx.order)
    is_alike &= data.sampling == grid.sampling
    return both if is_apart and is_plain and is_alike else None


def _conv_and_norm(first: Task, second: Task) -> ConvAndNormalize | None:
    """A convolution can take a batch norm's statistics from its tiles, which saves a pass.

    One that is tuned, or has its engine named, stays as it is.
    """
    conv, norm = first.problem, second.problem
    if not (isinstance(conv, Conv) and type(norm) is Normalize and _is_same(conv.y, norm.x)):
        return None
    if first.options.tune or first.options.engine or second.options.engine != second.options.family:
        return None
    is_plain = not any(t.blend or t.widens or not t.size for t in conv.tensors.values())
    is_by_channel = norm.formula.centered and norm.formula.axes == (0, *range(2, norm.x.ndim))
    if not (is_plain and is_by_channel) or conv.residual or conv.activation:
        return None
    return ConvAndNormalize.of(conv, norm)


def _norm_product(first: Task, second: Task) -> NormProduct | None:
    """On so few rows that the norm takes less than its launch, as when a model decodes."""
    norm, product, options = first.problem, second.problem, second.options
    if not (isinstance(norm, Normalize) and isinstance(product, Conv | ConvBackwardData)):
        return None
    source, *others, out = product.tensors.values()
    if not (product.is_product and source.size and out.size) or source.shape[0] > _FEW_ROWS:
        return None
    if options.tune or options.engine != options.family or first[1:] != second[1:]:
        return None
    rows = norm.y.reshape(source.shape) if norm.y.size == source.size else None
    is_plain = norm.tensors.keys() <= {"x", "scale", "bias", "y"} and not norm.y.blend
    is_by_rows = norm.formula.axes == (norm.x.ndim - 1,) and norm.x.shape[-1] == source.shape[1]
    read = source.reshape(source.shape)  # for the same strides on axes of size 1
    if not (is_plain and is_by_rows and rows and read and _is_same(rows, read)):
        return None
    # Every block reads all of the norm's inputs, while others may be writing.
    inputs = {t.storage for name, t in norm.tensors.items() if name != "y"}
    is_apart = not inputs & {source.storage, out.storage}
    is_apart &= all(t.storage is not source.storage for t in (*others, out))
    return NormProduct.of(norm, product) if is_apart else None


def _apply_and_sum(first: Task, second: Task) -> ApplyAndSum | None:
    """A pointwise pass and the sum of its result, such as a gradient and that of its bias.

    The sum then need not read the result again.
    """
    work, total = first.problem, second.problem
    if isinstance(work, Copy) and _moves_bytes(work):
        work = Apply.of(X, (work.x,), work.y)
    if not (isinstance(work, Apply) and isinstance(total, Reduce)) or len(work.ys) > 1:
        return None
    (terms,) = work.ys
    if not _is_same(total.x, terms) or total != Reduce(terms, total.y, factor=total.factor):
        return None
    are_floats = all(t.dtype in dtypes.FLOATS and t.size for t in work.tensors.values())
    if not (are_floats and work.inputs) or terms.blend or work.arithmetic != total.arithmetic:
        return None
    is_forced = any(task.is_main and task.options.engine for task in (first, second))
    if is_forced or terms.size < _LEAST_TERMS * total.y.size:
        return None
    return ApplyAndSum(work.expressions[0], work.inputs, terms, total.y, total.factor)
