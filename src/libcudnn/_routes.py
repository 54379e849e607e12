"""Find a way to run a pass of a convolution.

cuDNN 9 has no algorithm for some layouts that the old libraries took, such as R2's NHWC tensors,
whose filters are always NCHW. Those run on packed NCHW copies.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import Literal, NamedTuple

import anydnn
from anydnn import cudnn
from libcudnn._errors import cudnnStatusNotSupported
from libcudnn._handles import Handle

Name = Literal["forward", "backward_data", "backward_filter"]

_CHOICES_KEPT = 1024
_OPERANDS = {"forward": "xwy", "backward_data": "ywx", "backward_filter": "yxw"}


class Route(NamedTuple):
    name: Name
    algorithm: int
    workspace_size: int
    packed: cudnn.Convolution | None
    """The problem that runs in place of the caller's."""


def layouts(given: cudnn.Convolution) -> Iterator[cudnn.Convolution]:
    """The caller's convolution, then the same on packed operands if that is another."""
    yield given
    if given.x.dtype.startswith("float"):
        x, y = (cudnn.TensorDescriptor(t.shape, t.dtype) for t in (given.x, given.y))
        if (x.strides, "nchw", y.strides) != (given.x.strides, given.w.format, given.y.strides):
            w = cudnn.FilterDescriptor(given.w.shape, given.w.dtype)
            yield cudnn.Convolution(x, w, given.settings, y)


def ranked(given: cudnn.Convolution, name: Name, handle: Handle) -> Iterator[Route]:
    """The most promising first."""
    for conv in layouts(given):
        for algorithm in getattr(conv, name).algorithms(handle.address):
            with suppress(anydnn.CudnnError):  # The query for the workspace has the last word.
                yield forced(given, name, handle, algorithm.number)


def plainest(given: cudnn.Convolution, name: Name, handle: Handle) -> Route:
    """For R2's backward calls: no FFT or Winograd, which round more and can need gigabytes."""
    # Ranking takes longer than most passes. What the key leaves out can only make it slower.
    key = name, given.x.shape, given.x.dtype, given.w.shape, given.y.strides
    if (chosen := handle.choices.get(key)) is not None:
        with suppress(anydnn.CudnnError):
            return forced(given, name, handle, chosen)
    plain = (0, 1, 3) if name == "backward_filter" else (0, 1)
    for route in ranked(given, name, handle):
        if route.algorithm in plain:
            if len(handle.choices) == _CHOICES_KEPT:
                handle.choices.clear()
            handle.choices[key] = route.algorithm
            return route
    raise cudnnStatusNotSupported(f"cuDNN has no algorithm for the {name} pass of {given}")


def forced(given: cudnn.Convolution, name: Name, handle: Handle, algorithm: int) -> Route:
    refusals = []
    for conv in layouts(given):
        try:
            size = getattr(conv, name).workspace_size(handle.address, algorithm)
            return Route(name, algorithm, size, None if conv is given else conv)
        except anydnn.CudnnError as error:
            if error.status // 1000 != 3:
                raise
            refusals.append(error)
    raise refusals[0]


def run(
    route: Route,
    given: cudnn.Convolution,
    handle: Handle,
    pointers: Sequence[int],
    workspace: int | None,
    alpha: float,
    beta: float,
) -> None:
    """With no `workspace`, the handle lends one."""
    with ExitStack() as lent:
        size, used, copies = route.workspace_size, list(pointers), []
        if size and not workspace:
            workspace = lent.enter_context(handle.scratch(size))
        for index, operand in enumerate(_OPERANDS[route.name] if route.packed else ""):
            theirs, ours = (_as_tensor(getattr(conv, operand)) for conv in (given, route.packed))
            used[index] = lent.enter_context(handle.scratch(ours.nbytes()))
            copies.append(((theirs, pointers[index]), (ours, used[index])))
        for source, target in copies[:2]:
            cudnn.call("cudnnTransformTensor", handle.address, 1, *source, 0, *target)
        getattr(route.packed or given, route.name).run(
            handle.address,
            *used,
            algorithm=route.algorithm,
            workspace=workspace,
            workspace_size=size,
            alpha=alpha,
            beta=0 if copies else beta,
        )
        for target, source in copies[2:]:
            cudnn.call("cudnnTransformTensor", handle.address, 1, *source, beta, *target)


def _as_tensor(operand: cudnn.TensorDescriptor | cudnn.FilterDescriptor) -> cudnn.TensorDescriptor:
    if isinstance(operand, cudnn.TensorDescriptor):
        return operand
    return cudnn.TensorDescriptor(operand.shape, operand.dtype, format=operand.format)
