"""Each op as a PyTorch user would write it, under anydnn's names for the arguments.

The same functions are the eager peer and, in float64, the reference.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.sweep.case import Case

Forward = Callable[[], Tensor]

_ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda z: z,
    "relu": functional.relu,
    "clipped_relu": functional.relu6,
    "leaky_relu": functional.leaky_relu,
    "elu": functional.elu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "swish": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "softplus": functional.softplus,
    "hardsigmoid": functional.hardsigmoid,
    "hardswish": functional.hardswish,
    "mish": functional.mish,
}
_REDUCTIONS = {
    "sum": torch.sum,
    "mean": torch.mean,
    "max": torch.amax,
    "norm2": torch.linalg.vector_norm,
}


def forward(
    case: Case, tensors: Mapping[str, Tensor], **changes: Any
) -> tuple[Forward, list[Tensor]]:
    """The forward pass, and the leaves that have gradients. `changes` replace keywords."""
    tensors = {name: t.detach().requires_grad_(name in case.wrt) for name, t in tensors.items()}
    if case.op == "rnn":
        return _recurrent(case, tensors)
    arguments = case.arguments(tensors) | changes
    residual, activation = arguments.pop("residual", None), arguments.pop("activation", None)
    arguments.pop("rng", None)
    function, activate = _FUNCTIONS[case.op], _ACTIVATIONS[activation]

    def run() -> Tensor:
        z = function(**arguments)
        return activate(z if residual is None else z + residual)

    return run, [tensors[name] for name in case.wrt]


def _recurrent(case: Case, tensors: Mapping[str, Tensor]) -> tuple[Forward, list[Tensor]]:
    """A module, since that keeps its weights in the order that cuDNN wants."""
    x, weights = tensors["x"], case.arguments({"weights": tensors["weights"].detach()})["weights"]
    kind = {"lstm": torch.nn.LSTM, "gru": torch.nn.GRU, "tanh": torch.nn.RNN}[weights.cell]
    sizes = weights.input_size, weights.hidden_size, weights.layers
    module = kind(*sizes, bidirectional=weights.bidirectional, device=x.device, dtype=x.dtype)
    module.load_state_dict(weights.state_dict())
    module.train(case.train).requires_grad_(case.train)
    return lambda: module(x)[0], [x, *module.parameters()] if case.train else []


def _of_rank(name: str, x: Tensor) -> Callable[..., Tensor]:
    return getattr(functional, f"{name}{x.ndim - 2}d")


def _pad(x: Tensor, padding: int | tuple[int, ...], mode: str, value: float = 0) -> Tensor:
    cells = (padding,) * (x.ndim - 2) if isinstance(padding, int) else padding
    edges = [n for n in reversed(cells) for _ in range(2)]
    return functional.pad(x, edges, "constant" if mode == "zeros" else mode, value)


def _conv(x: Tensor, w: Tensor, padding: Any, padding_mode: str = "zeros", **more: Any) -> Tensor:
    if padding_mode != "zeros":
        x, padding = _pad(x, padding, padding_mode), 0
    return _of_rank("conv", x)(x, w, padding=padding, **more)


def _pool(name: str, x: Tensor, window: int, stride: int, padding: int) -> Tensor:
    return _of_rank(name, x)(x, window, stride, padding)


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    kept: Tensor | None = None,
) -> Tensor:
    """`kept` says which weights survive dropout, in the place of a random choice."""
    attend = partial(
        functional.scaled_dot_product_attention,
        attn_mask=mask,
        is_causal=causal,
        enable_gqa=k.shape[1] < q.shape[1],
    )
    if kept is None:
        return attend(q, k, v, dropout_p=dropout)
    keys = k.shape[2]
    identity = torch.eye(keys, dtype=v.dtype, device=v.device).expand(*v.shape[:3], keys)
    return attend(q, k, identity) * kept @ v / (1 - dropout)


def _dropout(x: Tensor, p: float, kept: Tensor | None = None) -> Tensor:
    return functional.dropout(x, p) if kept is None else x * kept / (1 - p)


def _batch_norm(x: Tensor, scale: Tensor, bias: Tensor, training: bool, **running: Any) -> Tensor:
    statistics = running.get("running_mean"), running.get("running_var")
    return functional.batch_norm(x, *statistics, scale, bias, training)


def _cross_entropy(logits: Tensor, labels: Tensor, ignore_index: int | None, **more: Any) -> Tensor:
    ignored = -100 if ignore_index is None else ignore_index
    return functional.cross_entropy(logits, labels, ignore_index=ignored, **more)


def _resize(
    x: Tensor, size: tuple[int, ...], mode: str, align_corners: bool, antialias: bool
) -> Tensor:
    if mode in ("nearest", "area"):
        return functional.interpolate(x, size, mode=mode)
    mode = ("", "bi", "tri")[x.ndim - 3] + mode
    return functional.interpolate(x, size, None, mode, align_corners, antialias=antialias)


def _adaptive_avg_pool(x: Tensor, size: int) -> Tensor:
    y: Tensor = getattr(functional, f"adaptive_avg_pool{x.ndim - 2}d")(x, size)
    return y


def _grid_sample(
    x: Tensor, grid: Tensor, align_corners: bool, mode: str = "linear", padding_mode: str = "zeros"
) -> Tensor:
    mode = mode if mode == "nearest" else f"bi{mode}"
    padding = {"zeros": "zeros", "replicate": "border", "reflect": "reflection"}[padding_mode]
    return functional.grid_sample(x, grid, mode, padding, align_corners)


def _transform(x: Tensor, dtype: str | None = None, order: str | None = None) -> Tensor:
    if dtype:
        return x.to(getattr(torch, dtype))
    return (
        x.contiguous()
        if order == "channels_first"
        else x.movedim(1, -1).contiguous().movedim(-1, 1)
    )


_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "conv": _conv,
    "conv_transpose": lambda x, w, **more: _of_rank("conv_transpose", x)(x, w, **more),
    "dense": lambda x, w, bias=None: functional.linear(x, w, bias),
    "matmul": lambda a, b: a @ b,
    "attention": _attention,
    "embedding": lambda indices, w: functional.embedding(indices, w),
    "batch_norm": _batch_norm,
    "group_norm": lambda x, scale, bias, groups: functional.group_norm(x, groups, scale, bias),
    "instance_norm": lambda x, scale, bias: functional.instance_norm(x, weight=scale, bias=bias),
    "layer_norm": lambda x, scale, bias: functional.layer_norm(x, scale.shape, scale, bias),
    "rms_norm": lambda x, scale: functional.rms_norm(x, scale.shape, scale, eps=1e-5),
    "local_response_norm": lambda x, **more: functional.local_response_norm(x, **more),
    "softmax": lambda x, axis: x.softmax(axis),
    "log_softmax": lambda x, axis: x.log_softmax(axis),
    "cross_entropy": _cross_entropy,
    "mse_loss": lambda x, target: functional.mse_loss(x, target),
    "l1_loss": lambda x, target: functional.l1_loss(x, target),
    "binary_cross_entropy": lambda logits, **more: functional.binary_cross_entropy_with_logits(
        logits, **more
    ),
    "ctc_loss": functional.ctc_loss,
    "max_pool": partial(_pool, "max_pool"),
    "adaptive_max_pool": lambda x, size: _of_rank("adaptive_max_pool", x)(x, size),
    "avg_pool": partial(_pool, "avg_pool"),
    "adaptive_avg_pool": _adaptive_avg_pool,
    "resize": _resize,
    "grid_sample": _grid_sample,
    "pad": _pad,
    "activation": lambda x, kind: _ACTIVATIONS[kind](x),
    "add": lambda a, b: a + b,
    "multiply": lambda a, b: a * b,
    "divide": lambda a, b: a / b,
    "maximum": lambda a, b: a.maximum(b),
    "where": lambda condition, a, b: a.where(condition, b),
    "clip": lambda x, **bounds: x.clamp(**bounds),
    "exp": lambda x: x.exp(),
    "log": lambda x: x.log(),
    "sqrt": lambda x: x.sqrt(),
    "sin": lambda x: x.sin(),
    "dropout": _dropout,
    "reduce": lambda x, kind, axis: _REDUCTIONS[kind](x, dim=axis),
    "argmax": lambda x, axis: x.argmax(axis),
    "take": lambda x, indices, axis: x.index_select(axis, indices),
    "concat": lambda arrays, axis: torch.cat(arrays, axis),
    "transform": _transform,
}
