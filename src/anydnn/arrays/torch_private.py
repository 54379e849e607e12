"""Every private interface of PyTorch that anydnn leans on."""

import importlib
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from functools import reduce
from operator import attrgetter
from types import FrameType
from typing import Any

import torch
from torch import Tensor, fx
from torch.autograd import forward_ad
from torch.utils.checkpoint import CheckpointFunction

from anydnn.errors import LibraryError

TESTED = ("2.11", "2.13")


def _missing(what: str) -> LibraryError:
    return LibraryError(
        f"anydnn needs {what}, which PyTorch {torch.__version__} lacks; it has been tested "
        f"with PyTorch {' and '.join(TESTED)}"
    )


def _part(owner: Any, path: str) -> Any:
    try:
        return reduce(getattr, path.split("."), owner)
    except AttributeError:
        raise _missing(f"{getattr(owner, '__name__', type(owner).__name__)}.{path}") from None


def _imported(module: str, path: str) -> Any:
    try:
        return _part(importlib.import_module(module), path)
    except ImportError:
        raise _missing(module) from None


def _function(path: str) -> Any:
    """One of ``torch._C``. If it is missing, only the features that call it fail."""
    try:
        return _part(torch._C, path)
    except LibraryError:
        return lambda *_: _part(torch._C, path)


# Tensors

raw_stream: Callable[[int], int] = _function("_cuda_getCurrentRawStream")
"""What Triton and ``torch.compile`` call: a tenth of the cost of ``torch.cuda.current_stream``."""
current_gpu: Callable[[], int] = _function("_cuda_getDevice")
empty_on_current_gpu: Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor] = _function(
    "_dynamo.guards._empty_strided_cuda"
)
"""What Inductor's code calls: ``torch.empty_strided`` without the dispatcher, at half the cost."""
increment_versions: Callable[[Sequence[Tensor]], None] = _function("_increment_version")
_is_jit_tracing, _dispatch_mode = _function("_is_tracing"), _function("_get_dispatch_mode")
_PROXY = _part(torch._C, "_TorchDispatchModeKey.PROXY")
_part(forward_ad, "_current_level")
_part(Tensor, "_base")
_part(Tensor, "_version")
base: Callable[[Tensor], Tensor | None] = attrgetter("_base")
version: Callable[[Tensor], int] = attrgetter("_version")


def is_traced() -> bool:
    """Whether ``torch.jit.trace`` or ``make_fx`` is recording."""
    return bool(_is_jit_tracing() or _dispatch_mode(_PROXY))


def guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A quick test for tensors like these: in type, flags, dtype, device, shape and strides."""
    guards = _part(torch, "_C._dynamo.guards.TensorGuards")
    return guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check  # type: ignore[no-any-return]


def has_tangents() -> bool:
    """Whether any tensor may be a dual number of forward mode."""
    return bool(forward_ad._current_level >= 0)


# Autograd

is_any_autocast_enabled: Callable[[], bool] = _function("_is_any_autocast_enabled")
is_under_functorch: Callable[[], bool] = _function("_are_functorch_transforms_active")
is_forward_mode_enabled: Callable[[], bool] = _function("_is_fwd_grad_enabled")
backward_pass: Callable[[], int] = _function("_current_graph_task_id")
saved_tensors_hooks: Callable[[bool], object] = _function(
    "_autograd._top_saved_tensors_default_hooks"
)


def bare_apply(function: type) -> Callable[..., Any]:
    """``function.apply`` without its check for ``torch.func``, which takes several microseconds."""
    return _part(super(torch.autograd.Function, function), "apply")  # type: ignore[no-any-return]


_REENTRANT = CheckpointFunction.forward.__code__


def checkpointed(frame: FrameType) -> tuple[Any, str] | None:
    """If this frame runs a checkpoint: the object and attribute with what it will run again."""
    code = frame.f_code
    if code.co_filename != _REENTRANT.co_filename:
        return None
    try:
        if code is _REENTRANT:
            found = frame.f_locals["ctx"], "run_function"
        # Which of that file's functions runs the other kind depends on PyTorch's version.
        elif steps := frame.f_locals.get("gen"):
            found = steps.gi_frame.f_locals["new_frame"], "recompute_fn"
        else:
            return None
    except KeyError as error:
        raise _missing(f"the variable {error} in torch.utils.checkpoint") from None
    _part(*found)
    return found


# Settings


def allows_tf32(kind: str) -> bool:
    """For cuDNN's "conv" or "rnn". A module of the same name can hide ``backends.cudnn.rnn``."""
    precision = _part(torch._C, "_get_fp32_precision_getter")
    # With cuDNN switched off, PyTorch computes both by matrix products.
    return bool(precision("cuda", kind if torch.backends.cudnn.enabled else "matmul") == "tf32")


# Dynamo's graphs


def hint(size: Any) -> Any:
    """The value that a symbolic size has in the call being compiled, without a guard on it."""
    if not isinstance(size, torch.SymInt):
        return size
    value = _part(size, "node.hint")
    return int(size if value is None else value)


def has_hints(tensor: Tensor) -> bool:
    """False if a size depends on the values in some tensor."""
    sizes = [n for n in (*tensor.shape, *tensor.stride()) if isinstance(n, torch.SymInt)]
    return all(_part(n, "node.hint") is not None for n in sizes)


def example(node: fx.Node) -> Any:
    """The node's value without data, as eager PyTorch would lay it out; None if it has none."""
    return node.meta.get("example_value")


def set_example(node: fx.Node, value: Any) -> None:
    node.meta["example_value"] = value


def is_plain(value: object) -> bool:
    """Whether an example is a dense tensor, and no subclass or wrapper of ``torch.func``."""
    fake = _imported("torch._subclasses.fake_tensor", "FakeTensor")
    return type(value) is fake and value.layout == torch.strided  # type: ignore[attr-defined]


def without_data(like: Tensor) -> AbstractContextManager[Any]:
    """Inside it, new tensors are examples, as `like` is."""
    return _part(like, "fake_mode")  # type: ignore[no-any-return]


def storage(tensor: Tensor) -> Hashable:
    """The same for an example and its views."""
    return _part(tensor.untyped_storage(), "_cdata") if is_plain(tensor) else id(tensor)


def is_operator(target: object) -> bool:
    """Whether a node's target is out of ``torch.ops``, and so may be anybody's."""
    kinds = [_imported("torch._ops", name) for name in ("OperatorBase", "OpOverloadPacket")]
    return isinstance(target, tuple(kinds))


# Backends


def register_backend(name: str, backend: Callable[..., Any]) -> None:
    _imported("torch._dynamo", "register_backend")(backend, name=name)


def inductor_options(mode: str | None) -> dict[str, Any]:
    return dict(_imported("torch._inductor", "list_mode_options")(mode)) if mode else {}


def is_on(name: str, options: dict[str, Any]) -> bool:
    """One of Inductor's settings, for a graph with these options."""
    return bool(options.get(name, _imported("torch._inductor.config", name)))


def inductor(graph: fx.GraphModule, inputs: Sequence[Any], options: dict[str, Any]) -> Any:
    return _imported("torch._inductor", "compile")(graph, inputs, options)


def drop_cuda_graphs() -> None:
    """What ``torch.compiler.reset`` does for Inductor."""
    if torch.cuda.is_initialized():
        _imported("torch._inductor.cudagraph_trees", "reset_cudagraph_trees")()
