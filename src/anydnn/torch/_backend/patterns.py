"""PyTorch's functions, read as anydnn's arguments."""

import inspect
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.nn import functional

from anydnn.arrays.torch_private import example
from anydnn.graph.op import Arguments


class Unmatched(Exception):
    """Its message says why a layer stays with PyTorch."""


class Head(NamedTuple):
    """The layer that a chain starts with. Nodes stand for its tensors."""

    op: str
    arguments: Arguments


def _fixed(value: Any) -> Any:
    """A number or a tuple of them. Reading a symbolic one makes the compiler guard on its value."""
    if isinstance(value, list | tuple):
        return _fixed(value[0]) if len(value) == 1 else tuple(map(_fixed, value))
    if not isinstance(value, fx.Node):
        return value
    found = example(value)
    if isinstance(found, int | float):
        return found
    kind = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}.get(type(found))
    if kind is None:
        raise Unmatched("one of its settings is computed in the graph")
    try:
        return kind(found)
    except RuntimeError:
        raise Unmatched("one of its settings depends on the data") from None


def _head(op: str, tensors: Arguments, **numbers: Any) -> Head:
    return Head(op, tensors | {name: _fixed(value) for name, value in numbers.items()})


def _conv(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
) -> Head:
    tensors = {"x": input, "w": weight, "bias": bias}
    return _head("conv", tensors, stride=stride, padding=padding, dilation=dilation, groups=groups)


def _conv_transpose(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: Any = 1,
    dilation: Any = 1,
) -> Head:
    plain = _conv(input, weight, bias, stride, padding, dilation, groups)
    return _head("conv_transpose", plain.arguments, output_padding=output_padding)


def _batch_norm(
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: Any = False,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> Head:
    tensors = {"x": input, "scale": weight, "bias": bias}
    tensors |= {"running_mean": running_mean, "running_var": running_var}
    momentum = momentum if _fixed(training) else 0.0
    return _head("batch_norm", tensors, training=training, momentum=momentum, eps=eps)


def _group_norm(
    input: Any, num_groups: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5
) -> Head:
    tensors = {"x": input, "scale": weight, "bias": bias}
    return _head("group_norm", tensors, groups=num_groups, eps=eps)


def _instance_norm(
    input: Any,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: Any = True,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> Head:
    if running_mean is not None or running_var is not None or not _fixed(use_input_stats):
        raise Unmatched("it has running statistics")
    return _head("instance_norm", {"x": input, "scale": weight, "bias": bias}, eps=eps)


def _layer_norm(
    input: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5
) -> Head:
    if not isinstance(normalized_shape, list | tuple):
        raise Unmatched("its shape is computed in the graph")
    axes = tuple(range(-len(normalized_shape), 0))
    return _head("layer_norm", {"x": input, "scale": weight, "bias": bias}, axis=axes, eps=eps)


def _max_pool(
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: Any = False,
    return_indices: Any = False,
) -> Head:
    if return_indices:
        raise Unmatched("it returns indices")
    window = {"window": kernel_size, "stride": stride or None, "padding": padding}
    return _head("max_pool", {"x": input}, **window, dilation=dilation, ceil_mode=ceil_mode)


def _avg_pool(
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: Any = False,
    count_include_pad: Any = True,
    divisor_override: Any = None,
) -> Head:
    if divisor_override is not None:
        raise Unmatched("it has a divisor of its own")
    window = {"window": kernel_size, "stride": stride or None, "padding": padding}
    counted = count_include_pad
    return _head("avg_pool", {"x": input}, **window, ceil_mode=ceil_mode, count_padding=counted)


_SPATIAL: dict[str, Callable[..., Head]] = {
    "conv": _conv,
    "conv_transpose": _conv_transpose,
    "max_pool": _max_pool,
    "avg_pool": _avg_pool,
}
HEADS: dict[object, tuple[Callable[..., Head], int | None]] = {
    functional.batch_norm: (_batch_norm, None),
    functional.group_norm: (_group_norm, None),
    functional.instance_norm: (_instance_norm, None),
    functional.layer_norm: (_layer_norm, None),
}
"""How to read each function's arguments, and the rank of a batch of its inputs."""
HEADS |= {
    getattr(functional, f"{name}{axes}d"): (read, axes + 2)
    for name, read in _SPATIAL.items()
    for axes in (1, 2, 3)
}


def _read(reader: Callable[..., Any], node: fx.Node) -> Any:
    try:
        inspect.signature(reader).bind(*node.args, **node.kwargs)
    except TypeError:
        raise Unmatched("it has arguments that anydnn lacks") from None
    return reader(*node.args, **node.kwargs)


def head(node: fx.Node) -> Head:
    """For a node whose target is in `HEADS`."""
    reader, rank = HEADS[node.target]
    found: Head = _read(reader, node)
    if rank and example(found.arguments["x"]).ndim != rank:
        raise Unmatched("its input has no batch axis")
    return found


def _plainly(kind: str, coef: float | None = None) -> Callable[..., Any]:
    return lambda input, inplace=False: (kind, coef)


def _hardtanh(input: Any, min_val: Any = -1.0, max_val: Any = 1.0, inplace: Any = False) -> Any:
    return ("clipped_relu", _fixed(max_val)) if _fixed(min_val) == 0 < _fixed(max_val) else None


def _gelu(input: Any, approximate: str = "none") -> Any:
    return {"none": ("gelu", None), "tanh": ("gelu_tanh", None)}.get(approximate)


def _leaky_relu(input: Any, negative_slope: Any = 0.01, inplace: Any = False) -> Any:
    return "leaky_relu", _fixed(negative_slope)


_ACTIVATIONS: dict[object, Callable[..., Any]] = {
    functional.relu: _plainly("relu"),
    functional.relu6: _plainly("clipped_relu", 6.0),
    functional.hardtanh: _hardtanh,
    functional.hardtanh_: _hardtanh,
    functional.leaky_relu: _leaky_relu,
    functional.leaky_relu_: _leaky_relu,
    functional.elu: lambda input, alpha=1.0, inplace=False: ("elu", _fixed(alpha)),
    functional.silu: _plainly("swish"),
    functional.hardsigmoid: _plainly("hardsigmoid"),
    functional.hardswish: _plainly("hardswish"),
    functional.mish: _plainly("mish"),
    functional.gelu: _gelu,
    functional.sigmoid: _plainly("sigmoid"),
    functional.tanh: _plainly("tanh"),
}
_ACTIVATIONS |= {
    target: _plainly(kind)
    for kind in ("relu", "sigmoid", "tanh")
    for name in (kind, f"{kind}_")
    for target in (name, getattr(torch, name))
}
_SUMS = (operator.add, torch.add, "add")
_SUMS_IN_PLACE = (operator.iadd, "add_")


def is_step(node: fx.Node) -> bool:
    """Whether it is of a kind that may follow a head."""
    is_call = node.op in ("call_function", "call_method")
    return is_call and node.target in (*_ACTIVATIONS, *_SUMS, *_SUMS_IN_PLACE)


def activation(node: fx.Node) -> Arguments | None:
    try:
        found = node.target in _ACTIVATIONS and _read(_ACTIVATIONS[node.target], node)
    except Unmatched:
        return None
    return {"activation": found[0], "coef": found[1]} if found else None


def addend(node: fx.Node, value: fx.Node) -> fx.Node | None:
    """What `node` adds to `value`, if it writes to nothing else."""
    if len(node.args) != 2 or node.kwargs:
        return None
    left, right = node.args
    if node.target in _SUMS and right is value:
        left, right = right, left
    is_sum = node.target in (*_SUMS, *_SUMS_IN_PLACE) and left is value
    return right if is_sum and isinstance(right, fx.Node) and right is not value else None
