"""Passes that have a task write where its result is wanted, which saves a pass over memory."""

import math
from bisect import bisect_left, bisect_right
from dataclasses import replace

from anydnn.arrays.operands import ALIGNMENT
from anydnn.graph.tasks import Tasks
from anydnn.problems.conv import ConvBackwardData
from anydnn.problems.elementwise import Apply, Copy
from anydnn.problems.expression import Input, X
from anydnn.problems.pool import AvgPoolBackward, MaxPoolBackward
from anydnn.problems.problem import Blend, Problem, Tensor
from anydnn.runtime.footprints import overlap
from anydnn.runtime.work import Task

_SUMS = ((X + Input(1),), (Input(1) + X,))
_MOST_COMPARED = 16
"""Of the other parts. So the pass takes a time linear in the tasks."""


def accumulate(tasks: Tasks, is_gpu: bool) -> None:
    """Where a gradient is added to another, the pass that makes it adds it, if it does so well.

    A matrix product does, and pooling on a GPU, which also takes the other with gaps.
    """
    for index in tasks.indices():
        work = tasks[index].problem
        if not (isinstance(work, Apply) and work.expressions in _SUMS and len(work.inputs) == 2):
            continue
        total, term = sorted(work.inputs, key=lambda x: max(tasks.writers(x), default=-1))
        if not _can_add(tasks, index, term, total):
            continue
        (first,), (y,) = tasks.writers(term), work.ys
        problem = tasks[first].problem
        pools = is_gpu and isinstance(problem, MaxPoolBackward | AvgPoolBackward)
        is_bare = (
            isinstance(problem, ConvBackwardData)
            and problem.is_product
            and not problem.has_epilogue
        )
        if not (pools or is_bare):
            continue
        adding = _moved(problem, term, total)
        if adding is None or problem.tensors["dx"].blend:
            continue
        if total == term and tasks.is_whole(total):
            copy = tasks[index]._replace(problem=Copy(total, y), is_main=False)
            tasks.put(index, None if y.storage is total.storage else copy)
        elif not (pools and _has_aligned_rows(y, total) and _move_users(tasks, index, y, total)):
            continue
        adding = adding.replacing({"dx": replace(adding.tensors["dx"], blend=Blend.ADD)})
        tasks.put(first, tasks[first]._replace(problem=adding, scalars=(1.0, 1.0)))


def _can_add(tasks: Tasks, index: int, term: Tensor, total: Tensor) -> bool:
    """Whether nothing else reads `term`, nor `total` once that is written."""
    (y,) = tasks[index].problem.written.values()
    is_alike = (total.shape, total.dtype, total.widens) == (y.shape, y.dtype, y.widens)
    if not (term == y and is_alike and tasks.is_private(term) and tasks.is_temporary(total)):
        return False
    first, *readers = tasks.users(term)
    is_spent = tasks.users(total)[-1] == index and tasks.are_unused([total], first - 1, index)
    is_free = not (total.overlaps_itself or _names_its_route(tasks[first]))
    return readers == [index] and is_spent and is_free


def write_parts(tasks: Tasks, is_read_in_place: bool) -> None:
    """A temporary that is copied into a part of another, as `concat` does, is made there.

    `is_read_in_place` says that other readers than matrix products take it with gaps at no cost.
    """
    for index in tasks.indices():
        copy = tasks[index].problem
        if not (isinstance(copy, Copy) and _has_aligned_rows(copy.x, copy.y)):
            continue
        x, y = copy.x, copy.y
        if not (tasks.is_private(x) and tasks.is_temporary(y) and _is_free(tasks, index, x, y)):
            continue
        if is_read_in_place or len(tasks.users(x)) == 2:
            _move_users(tasks, index, x, y)


def _move_users(tasks: Tasks, index: int, x: Tensor, y: Tensor) -> bool:
    """Drop the task at `index`, and give the others `y` for `x`, if they can all take its gaps."""
    users = {user: tasks[user] for user in tasks.users(x) if user != index}
    readers = (task.problem for user, task in users.items() if user not in tasks.writers(x))
    if not tasks.is_private(x) or any(problem.products for problem in readers):
        return False
    moved = {user: _moved(task.problem, x, y) for user, task in users.items()}
    if not all(moved.values()) or any(map(_names_its_route, users.values())):
        return False
    tasks.put(index, None)
    for user, problem in moved.items():
        assert problem
        tasks.put(user, users[user]._replace(problem=problem))
    return True


def _names_its_route(task: Task) -> bool:
    """As a forced candidate and some forward passes do. That route may not take other tensors."""
    return task.is_main and task.options.engine != task.options.family


def _has_aligned_rows(x: Tensor, y: Tensor) -> bool:
    """Whether `y` is `x` with gaps, which leave whole packs."""
    if (x.shape, x.dtype, x.widens) != (y.shape, y.dtype, y.widens) or y.blend or x.size < 2:
        return False
    *outer, inner = (axis for axis in x.order if x.shape[axis] > 1)
    steps = [y.byte_strides[axis] for axis in outer]
    is_aligned = math.gcd(y.alignment, x.shape[inner] * x.dtype.itemsize, *steps) == ALIGNMENT
    return is_aligned and y.strides[inner] == 1 and steps == sorted(map(abs, steps), reverse=True)


def _is_free(tasks: Tasks, index: int, x: Tensor, y: Tensor) -> bool:
    """Whether `y` may get its values when `x` does, and keeps them for as long as `x` is read."""
    first, last = tasks.users(x)[0], tasks.users(x)[-1]
    users = tasks.users(y)
    start, stop = bisect_left(users, first), bisect_right(users, last)
    if stop - start > _MOST_COMPARED:
        return False
    for user in users[start:stop]:
        problem = tasks[user].problem
        if user != index:
            met = (problem.tensors if user < index else problem.written).values()
            if any(t.storage is y.storage and overlap(t, y) for t in met):
                return False
    return first < index and x.storage is not y.storage


def _moved(problem: Problem, x: Tensor, y: Tensor) -> Problem | None:
    """With the matching view of `y` for each of all of `x`, if there is one."""
    views = {}
    for name, view in problem.tensors.items():
        if view.storage is x.storage:
            order, is_all = view.order, view.dtype == x.dtype and view.size == x.size
            shape = view.permute(order).shape
            found = y.permute(x.order).reshape(shape) if is_all and view.is_packed() else None
            if found is None:
                return None
            strides = tuple(found.strides[order.index(axis)] for axis in range(view.ndim))
            views[name] = replace(view, strides=strides, storage=y.storage, offset=y.offset)
    return problem.replacing(views)
