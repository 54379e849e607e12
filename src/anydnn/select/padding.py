"""A problem on larger stand-ins, whose extra elements are zeros that change no result."""

from collections.abc import Mapping

from anydnn.problems.elementwise import Copy, Fill
from anydnn.problems.problem import Problem, Tensor


def padded(problem: Problem, stand_ins: Mapping[str, Tensor]) -> list[Problem]:
    """With the copies to the stand-ins and from them."""
    before: list[Problem] = []
    after: list[Problem] = []
    for name, inside in stand_ins.items():
        own, borders = problem.tensors[name], []
        for axis, size in enumerate(own.shape):
            borders.append(inside.slice(axis, size, None))
            inside = inside.slice(axis, 0, size)
        if name in problem.written:
            after.append(Copy(inside, own))
        else:
            before += [Copy(own, inside), *(Fill(border) for border in borders if border.size)]
    return [*before, problem.replacing(stand_ins), *after]
