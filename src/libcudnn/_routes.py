"""Find a way to run a pass of a convolution.

cuDNN 9 has no algorithm for some layouts that the old libraries took, such as R2's NHWC tensors,
whose filters are always NCHW. Those run on packed NCHW copies.
"""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import Literal, NamedTuple

import anydnn
from anydnn import cudnn
from anydnn.cudnn import api
from libcudnn._errors import cudnnStatusNotSupported
from libcudnn._handles import Handle

Name = Literal["forward", "backward_data", "backward_filter"]

_ROUTES_KEPT = 1024
_SLOTS, _SLOT = 18, 4 * api.CUDNN_DIM_MAX  # The outputs of four getters, and the bytes for each.
_OPERANDS = {"forward": "xwy", "backward_data": "ywx", "backward_filter": "yxw"}


class Route(NamedTuple):
    name: Name
    algorithm: int
    workspace_size: int
    on_copies: bool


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


def chosen(given: cudnn.Convolution, name: Name, handle: Handle, algorithm: int | None) -> Route:
    """The route of a call, remembered because finding it takes longer than most passes."""
    key = name, algorithm, _state(given)
    if (route := handle.routes.get(key)) is None:
        if len(handle.routes) >= _ROUTES_KEPT:
            handle.routes.clear()
        route = handle.routes[key] = (
            _plainest(given, name, handle)
            if algorithm is None
            else forced(given, name, handle, algorithm)
        )
    return route


def _state(conv: cudnn.Convolution) -> bytes:
    """What the descriptors hold now. The groups follow from the shapes, the math from the dtype."""
    most, state = api.CUDNN_DIM_MAX, ctypes.create_string_buffer(_SLOTS * _SLOT)
    at = range(ctypes.addressof(state), ctypes.addressof(state) + len(state), _SLOT)
    api.cudnnGetTensorNdDescriptor(conv.x.address, most, *at[:4])
    api.cudnnGetTensorNdDescriptor(conv.y.address, most, *at[4:8])
    api.cudnnGetFilterNdDescriptor(conv.w.address, most, *at[8:12])
    api.cudnnGetConvolutionNdDescriptor(conv.settings.address, most - 2, *at[12:])
    return state.raw


def _plainest(given: cudnn.Convolution, name: Name, handle: Handle) -> Route:
    """For R2's backward calls: no FFT or Winograd, which round more and can need gigabytes."""
    plain = (0, 1, 3) if name == "backward_filter" else (0, 1)
    for route in ranked(given, name, handle):
        if route.algorithm in plain:
            return route
    raise cudnnStatusNotSupported(f"cuDNN has no algorithm for the {name} pass of {given}")


def forced(given: cudnn.Convolution, name: Name, handle: Handle, algorithm: int) -> Route:
    refusals = []
    for conv in layouts(given):
        try:
            size = getattr(conv, name).workspace_size(handle.address, algorithm)
            return Route(name, algorithm, size, conv is not given)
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
    conv = list(layouts(given))[-1] if route.on_copies else given
    with ExitStack() as lent:
        size, used, copies = route.workspace_size, list(pointers), []
        if size and not workspace:
            workspace = lent.enter_context(handle.scratch(size))
        for index, operand in enumerate(_OPERANDS[route.name] if route.on_copies else ""):
            theirs, ours = (_as_tensor(getattr(each, operand)) for each in (given, conv))
            used[index] = lent.enter_context(handle.scratch(ours.nbytes))
            copies.append(((theirs, pointers[index]), (ours, used[index])))
        for source, target in copies[:2]:
            cudnn.call("cudnnTransformTensor", handle.address, 1, *source, 0, *target)
        getattr(conv, route.name).run(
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
