"""Neighbouring tasks that a GPU runs faster as one."""

from collections.abc import Iterable

from anydnn.arrays import dtypes
from anydnn.problems.elementwise import Apply
from anydnn.problems.reduce import ApplyAndSum, Reduce
from anydnn.runtime.work import Task

_LEAST_TERMS = 16
"""Of each sum. With fewer, the partial sums are about as much to read as the terms."""


def joined(tasks: Iterable[Task]) -> list[Task]:
    found: list[Task] = []
    for task in tasks:
        if found and (both := _apply_and_sum(found[-1], task)):
            found[-1] = task._replace(problem=both, is_main=False)
        else:
            found.append(task)
    return found


def _apply_and_sum(first: Task, second: Task) -> ApplyAndSum | None:
    work, total = first.problem, second.problem
    if not (isinstance(work, Apply) and isinstance(total, Reduce)) or len(work.ys) > 1:
        return None
    (terms,) = work.ys
    is_same = (total.x.storage, total.x.offset) == (terms.storage, terms.offset)
    if not is_same or total != Reduce(terms, total.y, factor=total.factor):
        return None
    are_floats = all(t.dtype in dtypes.FLOATS and t.size for t in work.tensors.values())
    if not (are_floats and work.inputs) or terms.blend or work.arithmetic != total.arithmetic:
        return None
    is_forced = any(task.is_main and task.options.engine for task in (first, second))
    if is_forced or terms.size < _LEAST_TERMS * total.y.size:
        return None
    return ApplyAndSum(work.expressions[0], work.inputs, terms, total.y, total.factor)
