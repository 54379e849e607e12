"""Each op in PyTorch, with the op's own arguments: the references for `check`."""

import functools

import numpy as np

from tests.cases import extents, kinks
from tests.reference import Kinked, torch

F = torch.nn.functional

ACTIVATIONS = {
    "identity": lambda z, coef=None: z * 1,
    "relu": lambda z, coef=None: F.relu(z),
    "clipped_relu": lambda z, coef=6.0: F.hardtanh(z, 0.0, coef),
    "leaky_relu": lambda z, coef=0.01: F.leaky_relu(z, coef),
    "elu": lambda z, coef=1.0: F.elu(z, coef),
    "sigmoid": lambda z, coef=None: torch.sigmoid(z),
    "tanh": lambda z, coef=None: torch.tanh(z),
    "swish": lambda z, coef=1.0: z * torch.sigmoid(coef * z),
    "gelu": lambda z, coef=None: F.gelu(z),
    "gelu_tanh": lambda z, coef=None: F.gelu(z, approximate="tanh"),
    "softplus": lambda z, coef=1.0: F.softplus(z, coef, threshold=100),
    # PyTorch's own has a slope of float32's 1/6, in float64 too.
    "hardsigmoid": lambda z, coef=None: F.relu6(z + 3) / 6,
    "hardswish": lambda z, coef=None: F.hardswish(z),
    "mish": lambda z, coef=None: F.mish(z),
    "silu": lambda z, coef=None: F.silu(z),
    "relu6": lambda z, coef=None: F.relu6(z),
}
NUMPY_MODES = {
    "zeros": "constant",
    "reflect": "reflect",
    "symmetric": "symmetric",
    "replicate": "edge",
    "circular": "wrap",
}


def activation(x, kind, coef=None):
    return ACTIVATIONS[kind or "identity"](x, *([] if coef is None else [coef]))


def _epilogue(z, bias, residual, kind, coef):
    z = z if bias is None else z + bias
    z = z if residual is None else z + residual
    y = activation(z, kind, coef)
    if not (kinks(kind, coef) and z.numel()):
        return y
    distance = functools.reduce(torch.minimum, [(z - kink).abs() for kink in kinks(kind, coef)])
    return Kinked(y, distance / z.abs().max().clamp(min=1))


def _in_any_layout(formula):
    @functools.wraps(formula)
    def moved(layout="channels_first", **arguments):
        if layout == "channels_first":
            return formula(**arguments)
        for name in arguments.keys() & {"x", "w", "residual"}:
            arguments[name] = arguments[name].movedim(-1, 1)
        y = formula(**arguments)
        return Kinked(*(t.movedim(1, -1) for t in y)) if isinstance(y, Kinked) else y.movedim(1, -1)

    return moved


def _each(value, x):
    return [value] * (x.ndim - 2) if isinstance(value, int) else list(value)


def _pairs(padding, x, covered=(), stride=()):
    if padding == "same":
        axes = zip(x.shape[2:], covered, stride, strict=True)
        totals = [max((-(-n // s) - 1) * s + extent - n, 0) for n, extent, s in axes]
        return [(total // 2, total - total // 2) for total in totals]
    if padding == "full":
        return [(extent - 1, extent - 1) for extent in covered]
    items = _each(0 if padding == "valid" else padding, x)
    return [(item, item) if isinstance(item, int) else item for item in items]


def _padded(x, pairs, mode="zeros", value=0.0):
    if mode == "zeros":
        return F.pad(x, [n for pair in reversed(pairs) for n in pair], value=value)
    for axis, pair in enumerate(pairs, 2):
        sources = np.pad(np.arange(x.shape[axis]), pair, NUMPY_MODES[mode])
        x = x.index_select(axis, torch.tensor(sources))
    return x


def _per_channel(bias, z):
    return None if bias is None else bias.reshape([len(bias)] + [1] * (z.ndim - 2))


@_in_any_layout
def pad(x, padding, mode="zeros", value=0.0):
    return _padded(x, _pairs(padding, x), mode, value)


@_in_any_layout
def adaptive_max_pool(x, size):
    sizes = size if isinstance(size, tuple) else (size,) * (x.ndim - 2)
    sizes = [m or n for n, m in zip(x.shape[2:], sizes, strict=True)]
    return getattr(F, f"adaptive_max_pool{x.ndim - 2}d")(x, sizes)


@_in_any_layout
def conv(
    x, w, bias=None, residual=None, *, stride=1, padding=0, padding_mode="zeros", dilation=1,
    groups=1, flip=False, activation=None, coef=None,
):  # fmt: skip
    stride, dilation = _each(stride, x), _each(dilation, x)
    x = _padded(x, _pairs(padding, x, extents(w.shape[2:], dilation), stride), padding_mode)
    w = w.flip(list(range(2, w.ndim))) if flip else w
    z = getattr(F, f"conv{x.ndim - 2}d")(x, w, None, stride, 0, dilation, groups)
    return _epilogue(z, _per_channel(bias, z), residual, activation, coef)


@_in_any_layout
def conv_transpose(
    x, w, bias=None, *, stride=1, padding=0, output_padding=0, dilation=1, groups=1, flip=False,
    activation=None, coef=None,
):  # fmt: skip
    stride, dilation = _each(stride, x), _each(dilation, x)
    w = w.flip(list(range(2, w.ndim))) if flip else w
    z = getattr(F, f"conv_transpose{x.ndim - 2}d")(x, w, None, stride, 0, 0, groups, dilation)
    if padding == "same":
        spare = [m - n * s for m, n, s in zip(z.shape[2:], x.shape[2:], stride, strict=True)]
        cuts = [(max(n, 0) // 2, n - max(n, 0) // 2) for n in spare]
    else:
        cuts = _pairs(padding, x)
    z = _padded(z, [(0, extra) for extra in _each(output_padding, x)])
    z = _padded(z, [(-before, -after) for before, after in cuts])
    return _epilogue(z, _per_channel(bias, z), None, activation, coef)


def adjoint(formula, name):
    """The reference for the op that takes `dy` to the gradient of the linear input `name`."""

    def reference(dy, **arguments):
        shape = arguments.pop(f"{name}_shape")
        point = torch.zeros(shape, dtype=torch.float64, requires_grad=True)
        return torch.autograd.grad(formula(**arguments, **{name: point}), point, dy)[0]

    return reference


def dense(x, w, bias=None, *, residual=None, activation=None, coef=None):
    return _epilogue(F.linear(x, w), bias, residual, activation, coef)


def _pooled(pool, x, value, window, stride, padding, dilation):
    """PyTorch pads only evenly and by half a window at most, so it is given a padded input."""
    window, dilation = _each(window, x), _each(dilation, x)
    stride = window if stride is None else _each(stride, x)
    pairs = _pairs(padding, x, extents(window, dilation), stride)
    y = pool(_padded(x, pairs, value=value), window, stride)
    axes = zip(x.shape[2:], pairs, stride, strict=True)
    return y[(..., *(slice(-(-(n + before) // s)) for n, (before, _), s in axes))]


@_in_any_layout
def max_pool(x, window, stride=None, padding=0, dilation=1, ceil_mode=False):
    pool = getattr(F, f"max_pool{x.ndim - 2}d")
    pool = functools.partial(pool, dilation=dilation, ceil_mode=ceil_mode)
    return _pooled(pool, x, -np.inf, window, stride, padding, dilation)


@_in_any_layout
def avg_pool(x, window, stride=None, padding=0, ceil_mode=False, count_padding=True):
    pool = functools.partial(getattr(F, f"avg_pool{x.ndim - 2}d"), ceil_mode=ceil_mode)
    y, share = (_pooled(pool, t, 0.0, window, stride, padding, 1) for t in (x, torch.ones_like(x)))
    return y if count_padding else y / share


def log_softmax(x, axis=-1):
    return x - x.logsumexp(axis, keepdim=True)


def softmax(x, axis=-1):
    return log_softmax(x, axis).exp()
