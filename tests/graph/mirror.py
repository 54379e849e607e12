"""anydnn's functions and traced values, redone in PyTorch's float64, to run the same program.

A view is a NumPy array of indices into a flat tensor, and a write makes a new flat tensor. So views
have NumPy's meanings, and PyTorch gives true gradients through any write.
"""

import inspect
import math
import operator
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import anydnn
from tests.cases import kinks
from tests.reference import sight
from tests.samples import TOLERANCES

torch = pytest.importorskip("torch")
torch.set_num_threads(1)
F = torch.nn.functional

BOOL, INT64, FLOAT32, FLOAT64 = map(np.dtype, (bool, np.int64, np.float32, np.float64))


@dataclass
class Conditions:
    """What decides whether a program's results can be compared at all."""

    is_coarse: bool = False
    """Whether to round every value and gradient by as much as an op's tolerance allows."""
    tolerance: float = 0.0
    """That of the narrowest dtype so far."""
    largest: float = 0.0
    has_kink: bool = False
    """Whether rounding could change a slope."""
    has_jump: bool = False
    """Whether rounding could change a comparison."""


conditions = Conditions()


def begin(is_coarse=False):
    vars(conditions).update(vars(Conditions(is_coarse)))


class _Rounded(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, grain):
        ctx.grain = grain
        fraction, exponent = torch.frexp(x)
        return torch.ldexp(torch.round(fraction / grain) * grain, exponent)

    @staticmethod
    def backward(ctx, dy):
        return _Rounded.apply(dy, ctx.grain), None


def _is_near(distance):
    """An exact tie is none: it comes of equal values, which are equal in any arithmetic."""
    distance = distance.detach().abs()
    margin = 4 * conditions.tolerance * max(conditions.largest, 1)
    return bool(((distance > 0) & (distance < margin)).any())


def _kink(*distances):
    conditions.has_kink |= any(map(_is_near, distances))


@dataclass(eq=False)
class Memory:
    flat: torch.Tensor
    origin: "Value | None" = None
    """For the argument of a function that is differentiated: what it was given."""


class Value:
    def __init__(self, memory, index, dtype):
        self.memory, self.index, self.dtype = memory, np.asarray(index), dtype
        self.shape, self.ndim, self.size = self.index.shape, self.index.ndim, self.index.size

    @classmethod
    def of(cls, tensor, dtype):
        if tensor.is_floating_point():
            conditions.tolerance = max(conditions.tolerance, TOLERANCES[dtype])
            if tensor.numel():
                largest = tensor.detach().abs().nan_to_num(math.inf).max().item()
                conditions.largest = max(conditions.largest, largest)
            tensor = _Rounded.apply(tensor, TOLERANCES[dtype]) if conditions.is_coarse else tensor
        else:
            dtype = BOOL if tensor.dtype == torch.bool else INT64
        index = np.arange(tensor.numel()).reshape(tensor.shape)
        return cls(Memory(tensor.reshape(-1)), index, dtype)

    @classmethod
    def from_numpy(cls, a):
        return cls.of(
            torch.tensor(a.astype(FLOAT64 if a.dtype in TOLERANCES else a.dtype)), a.dtype
        )

    @property
    def tensor(self):
        return self.memory.flat[self._places].reshape(self.shape)

    @property
    def _places(self):
        return torch.tensor(self.index.flatten())

    def write(self, tensor):
        memory, new = self.memory, Value.of(tensor.expand(self.shape), self.dtype).memory.flat
        memory.flat = memory.flat.index_put((self._places,), new)
        if origin := memory.origin:
            Value(origin.memory, origin.index.flatten()[self.index], self.dtype).write(tensor)
        return self

    def __bool__(self):
        return True

    def __getitem__(self, key):
        return Value(self.memory, self.index[key], self.dtype)

    def __setitem__(self, key, value):
        self[key].write(_tensor(value).double())

    def transpose(self, *axes):
        return Value(self.memory, self.index.transpose(*axes), self.dtype)

    T = property(transpose)

    def reshape(self, *shape):
        index = self.index.reshape(*shape)
        if index.size and not np.shares_memory(index, self.index):
            return Value.of(self.tensor.reshape(index.shape), self.dtype)
        return Value(self.memory, index, self.dtype)

    def astype(self, dtype):
        return Value.of(self.tensor.double(), np.dtype(dtype))

    def __neg__(self):
        return dnn.negative(self)

    def __abs__(self):
        return dnn.abs(self)

    __hash__ = object.__hash__


def _tensor(x):
    if isinstance(x, list):
        return [item.tensor if isinstance(item, Value) else item for item in x]
    return x.tensor if isinstance(x, Value) else torch.tensor(float(x), dtype=torch.float64)


def _dtype(*operands):
    floats = {x.dtype for x in operands if isinstance(x, Value) and x.dtype in TOLERANCES}
    if len(floats) > 1 and all(dtype.itemsize == 2 for dtype in floats):
        return FLOAT32
    return max(floats, key=lambda dtype: dtype.itemsize, default=FLOAT64)


def _op(function):
    """From a function of tensors, to one of values that takes `out`, `alpha` and `beta`."""

    def op(*args, out=None, alpha=1, beta=0, **keywords):
        def given(x):
            return _tensor(x) if isinstance(x, Value | list) else x

        y = function(*map(given, args), **{name: given(x) for name, x in keywords.items()})
        y = y if alpha == 1 else alpha * y
        if out is None:
            return Value.of(y, _dtype(*(args[0] if isinstance(args[0], list) else args)))
        assert y.shape == out.shape
        return out.write(y + beta * out.tensor if beta else y)

    return op


def _binary(function):
    def numbers(*operands):
        return function(*(x.double() if torch.is_tensor(x) else _tensor(x) for x in operands))

    return _op(numbers)


def _comparison(function):
    def compare(a, b):
        conditions.has_jump |= _is_near(a - b)
        return function(a, b)

    return _binary(compare)


def _kinked(function, *kinks):
    """`kinks` give the distances to where the slope jumps."""

    def watched(*operands):
        _kink(*(kink(*operands) for kink in kinks))
        return function(*operands)

    return watched


def _activated(x, kind, coef=None):
    _kink(*(x - jump for jump in kinks(kind, coef)))
    return {
        None: lambda: x,
        "identity": lambda: x,
        "relu": x.relu,
        "clipped_relu": lambda: F.hardtanh(x, 0, coef or 6),
        "leaky_relu": lambda: F.leaky_relu(x, coef or 0.01),
        "elu": lambda: F.elu(x, coef or 1),
        "sigmoid": x.sigmoid,
        "tanh": x.tanh,
        "swish": lambda: x * (x * (coef or 1)).sigmoid(),
        "gelu": lambda: F.gelu(x),
        "gelu_tanh": lambda: F.gelu(x, approximate="tanh"),
        "softplus": lambda: F.softplus(x, coef or 1, threshold=500),
        "hardsigmoid": lambda: F.relu6(x + 3) / 6,
        "hardswish": lambda: F.hardswish(x),
        "mish": lambda: F.mish(x),
    }[kind]()


def _fused(function):
    """With the keywords `layout`, `residual` and `activation`."""

    def fused(x, *args, layout="channels_first", residual=None, activation=None, **keywords):
        is_last = layout == "channels_last"
        if is_last:
            args = [a.movedim(-1, 1) if a is not None and a.ndim > 2 else a for a in args]
        y = function(x.movedim(-1, 1) if is_last else x, *args, **keywords)
        y = y.movedim(1, -1) if is_last else y
        return _activated(y if residual is None else y + residual, activation)

    return _op(fused)


def _reduce(x, kind, axis=None, keepdims=False):
    x, axes = x.double(), tuple(range(x.ndim)) if axis is None else axis
    if kind in ("max_abs", "norm1"):
        _kink(x)
        x, kind = x.abs(), "max" if kind == "max_abs" else "sum"
    if kind == "prod":
        return x.prod(axes, keepdims)
    if kind == "norm2":
        return torch.linalg.vector_norm(x, 2, axes, keepdims)
    fold = {"sum": x.sum, "mean": x.mean, "max": x.amax, "min": x.amin}[kind]
    if kind in ("max", "min"):
        _kink(x - fold(axes, True))
    return fold(axes, keepdims)


def _argmax(x, axis):
    conditions.has_jump |= _is_near(x - x.amax(axis, True))
    return x.argmax(axis)


def _clip(x, low, high):
    bounds = [b if torch.is_tensor(b) or b is None else _tensor(b) for b in (low, high)]
    _kink(*(x - bound for bound in bounds if bound is not None))
    return x.clamp(*bounds)


def _max_pool(x, window):
    y = F.max_pool2d(x, window)
    spread = y.repeat_interleave(window, 2).repeat_interleave(window, 3)
    gaps = spread - x[:, :, : spread.shape[2], : spread.shape[3]]
    _kink(gaps)
    conditions.has_kink |= bool(((gaps == 0) & (spread != 0)).sum() > (y != 0).sum())
    return y


def _batch_norm(x, scale, bias, running_mean=None, running_var=None, training=False, **keywords):
    """The statistics stay values, as they are written."""
    statistics = [s and s.tensor.detach() for s in (running_mean, running_var)]
    y = _fused(
        lambda x, *both: _by_channel(F.batch_norm(x, *statistics, None, None, training), *both)
    )
    y = y(x, scale, bias, **keywords)
    if training and running_mean:
        running_mean.write(statistics[0])
        running_var.write(statistics[1])
    return y


def _take(x, indices, axis):
    return x[(slice(None),) * axis + (indices,)]


def _put(out, indices, values, axis):
    y = out.tensor
    slices = values.tensor.expand(_take(y, indices, axis).shape)
    for index, part in zip(indices, slices.unbind(axis), strict=True):
        y = y.select_scatter(part, axis, index % y.shape[axis])
    return out.write(y)


def _dropout(x, p, rng):
    return x * torch.tensor(anydnn.dropout(np.ones(x.shape), p, rng=rng))


def _attention(q, k, v, **hiding):
    scores, seen = q @ k.mT / math.sqrt(q.shape[-1]), sight(q, k, **hiding)
    hidden = ~seen & seen.any(-1, keepdim=True)
    return (scores.masked_fill(hidden, -math.inf).softmax(-1) * seen) @ v


def _rnn(x, weights):
    cell, size, flat = weights
    rows = size * {"tanh": 1, "gru": 3, "lstm": 4}[cell]
    w, r, *biases = flat.tensor.split([rows * x.shape[2], rows * size, rows, rows])
    state = torch.zeros(1, x.shape[1], size, dtype=torch.float64)
    run = {"tanh": torch.rnn_tanh, "gru": torch.gru, "lstm": torch.lstm}[cell]
    parameters = [w.reshape(rows, -1), r.reshape(rows, -1), *biases]
    states = (state, state) if cell == "lstm" else state
    results = run(x.tensor, states, parameters, True, 1, 0.0, True, False, False)
    return (*(Value.of(y, x.dtype) for y in results), None)[:3]


def _rnn_weights(cell, _, size, **__):
    return SimpleNamespace(with_flat=lambda flat: (cell, size, flat))


def mapped(function, tree, *others):
    """`tree` with ``function(leaf, ...)`` for each leaf but None."""
    if isinstance(tree, dict):
        return {key: mapped(function, tree[key], *(o[key] for o in others)) for key in tree}
    if isinstance(tree, tuple | list):
        return type(tree)(mapped(function, *items) for items in zip(tree, *others, strict=True))
    return None if tree is None else function(tree, *others)


def leaves(tree):
    found = []
    mapped(found.append, tree)
    return found


def _recorded(f, args, places, keywords):
    """The result, and the function from its gradient to those of the arguments at `places`."""
    starts = {}

    def variable(x):
        if x.dtype not in TOLERANCES:
            return x
        made = Value.of(x.tensor + torch.zeros((), requires_grad=True), x.dtype)
        made.memory.origin, starts[made] = x, made.memory.flat
        return made

    args = [mapped(variable, arg) if place in places else arg for place, arg in enumerate(args)]
    result = f(*args, **keywords)
    ends = mapped(lambda y: y.tensor, result)

    def backward(dys):
        pairs = []
        mapped(lambda dy, y: y.requires_grad and pairs.append((y, _tensor(dy))), dys, ends)
        pairs += [(flat, torch.zeros_like(flat)) for flat in starts.values()]
        ys, seeds = zip(*pairs, strict=True)
        found = torch.autograd.grad(ys, [*starts.values()], seeds, create_graph=True)
        gradients = dict(zip(starts, found, strict=True))

        def gradient(x):
            return Value.of(gradients[x].reshape(x.shape), x.dtype) if x in starts else None

        return [mapped(gradient, args[place]) for place in places]

    return result, backward


def _vjp(f, *args, **keywords):
    names = _NAMES.get(f) or list(inspect.signature(f).parameters)
    places = [i for i, arg in enumerate(args) if any(x.dtype in TOLERANCES for x in leaves(arg))]
    result, pull = _recorded(f, args, places, keywords)

    def backward(dy, out=None, alpha=1, beta=0):
        gradients = {}
        for place, gradient in zip(places, pull(dy), strict=True):
            if target := (out or {}).get(names[place]):
                mapped(
                    lambda y, g: dnn.transform(g, out=y, alpha=alpha, beta=beta), target, gradient
                )
            gradients[names[place]] = target or mapped(
                partial(dnn.transform, alpha=alpha), gradient
            )
        return gradients

    return result, backward


def _value_and_grad(f, argnums=0, has_aux=False):
    def both(*args):
        is_one = isinstance(argnums, int)
        result, backward = _recorded(f, args, [argnums] if is_one else argnums, {})
        gradients = backward((1, None) if has_aux else 1)
        return result, gradients[0] if is_one else tuple(gradients)

    return both


def _affine(y, scale, bias=None):
    return y * (1 if scale is None else scale) + (0 if bias is None else bias)


def _by_channel(y, scale, bias):
    return _affine(y.movedim(1, -1), scale, bias).movedim(-1, 1)


dnn = SimpleNamespace(
    abs=_op(_kinked(torch.abs, lambda x: x)),
    activation=_op(_activated),
    add=_binary(operator.add),
    argmax=_op(_argmax),
    attention=_op(_attention),
    avg_pool=_fused(F.avg_pool2d),
    batch_norm=_batch_norm,
    broadcast_to=_op(lambda x, shape: x.expand(shape)),
    capture=lambda f: f,
    clip=_op(_clip),
    concat=_op(torch.cat),
    conv=_fused(F.conv2d),
    conv_transpose=_fused(F.conv_transpose2d),
    cos=_op(torch.cos),
    cross_entropy=_op(F.cross_entropy),
    dense=_fused(F.linear),
    divide=_binary(operator.truediv),
    dropout=_op(_dropout),
    embedding=_op(F.embedding),
    exp=_op(torch.exp),
    fill=lambda out, value: out.write(_tensor(value)),
    grad=lambda f, argnums=0: lambda *args: _value_and_grad(f, argnums)(*args)[1],
    group_norm=_fused(
        lambda x, scale, bias, groups: _by_channel(F.group_norm(x, groups), scale, bias)
    ),
    instance_norm=_fused(
        lambda x, scale, bias: _by_channel(F.group_norm(x, x.shape[1]), scale, bias)
    ),
    layer_norm=_op(lambda x, *affine: _affine(F.layer_norm(x, x.shape[-1:]), *affine)),
    log=_op(torch.log),
    log_softmax=_op(torch.log_softmax),
    matmul=_op(torch.matmul),
    max_pool=_fused(_max_pool),
    maximum=_binary(_kinked(torch.maximum, operator.sub)),
    minimum=_binary(_kinked(torch.minimum, operator.sub)),
    mse_loss=_op(F.mse_loss),
    multiply=_binary(operator.mul),
    negative=_op(torch.neg),
    ones_like=_op(torch.ones_like),
    pad=_op(lambda x, padding: F.pad(x, (padding,) * 4)),
    pow=_binary(operator.pow),
    put=_put,
    reduce=_op(_reduce),
    resize=_op(F.interpolate),
    rms_norm=_op(lambda x, scale: _affine(F.rms_norm(x, x.shape[-1:], eps=1e-5), scale)),
    rnn=_rnn,
    RNNWeights=_rnn_weights,
    sin=_op(torch.sin),
    softmax=_op(torch.softmax),
    sqrt=_op(torch.sqrt),
    stop_gradient=lambda x: Value.of(x.tensor.detach(), x.dtype),
    subtract=_binary(operator.sub),
    take=_op(_take),
    transform=_op(lambda x, order=None: x),
    value_and_grad=_value_and_grad,
    vjp=_vjp,
    where=_op(lambda mask, *pair: torch.where(mask, *(x + _tensor(0) for x in pair))),
    zeros_like=_op(torch.zeros_like),
)
_NAMES = {dnn.dense: "xw", dnn.conv: "xw", dnn.multiply: "ab", dnn.activation: "x"}


def _add_operators():
    arithmetic = {"add": dnn.add, "sub": dnn.subtract, "mul": dnn.multiply, "pow": dnn.pow}
    for name, op in (arithmetic | {"truediv": dnn.divide, "matmul": dnn.matmul}).items():
        setattr(Value, f"__{name}__", op)
        setattr(Value, f"__r{name}__", lambda a, b, op=op: op(b, a))
        setattr(Value, f"__i{name}__", lambda a, b, op=op: op(a, b, out=a))
    for name in ("lt", "le", "gt", "ge", "eq", "ne"):
        setattr(Value, f"__{name}__", _comparison(getattr(operator, name)))
    for kind in ("sum", "mean", "max", "min"):
        setattr(Value, kind, lambda x, axis=None, k=kind, **more: dnn.reduce(x, k, axis, **more))


_add_operators()
