"""ONNX's operators on tensors of any shape, as calls to anydnn."""

from functools import partial, reduce

import numpy as np
import onnx

import anydnn as dnn
from tests.conformance.cases import exclude_if, operator
from tests.samples import DTYPES


def _activation(kind, ops, x, *, alpha=None, approximate="none"):
    return ops.activation(x, "gelu_tanh" if approximate == "tanh" else kind, coef=alpha)


for _name in ("Elu", "Gelu", "HardSwish", "Mish", "Relu", "Sigmoid", "Softplus", "Swish", "Tanh"):
    operator(_name, "activation")(partial(_activation, _name.lower()))
operator("LeakyRelu", "activation")(partial(_activation, "leaky_relu"))


@operator("HardSigmoid", "activation, multiply, add")
def _hardsigmoid(ops, x, *, alpha=0.2, beta=0.5):
    """Ours is ``clip(x / 6 + 1 / 2, 0, 1)``."""
    return ops.activation(ops.add(ops.multiply(x, 6 * alpha), 6 * beta - 3), "hardsigmoid")


operator("Softmax", "softmax")(lambda ops, x, axis=-1: ops.softmax(x, axis))
operator("LogSoftmax", "log_softmax")(lambda ops, x, axis=-1: ops.log_softmax(x, axis))
operator("Concat", "concat", any_dtype=True)(lambda ops, *xs, axis: ops.concat(list(xs), axis))


def _folded(function, ops, *xs):
    exclude_if(len(xs) == 1, "One operand leaves nothing to call")
    return reduce(getattr(ops, function), xs)


_BINARY = {"Add": "add", "Sum": "add", "Mul": "multiply", "Min": "minimum", "Max": "maximum"}
for _name, _function in _BINARY.items():
    operator(_name, _function)(partial(_folded, _function))


@operator("Clip", "maximum, minimum")
def _clip(ops, x, low=None, high=None):
    x = ops.maximum(x, -np.inf if low is None else low)
    return ops.minimum(x, np.inf if high is None else high)


def _reduce(kind, ops, x, axes=None, *, keepdims=1, noop_with_empty_axes=0):
    axes = () if axes is None else tuple(axes.tolist())
    exclude_if(noop_with_empty_axes and not axes, "`reduce` needs one axis or more")
    axes = axes or tuple(range(x.ndim))
    is_empty = any(x.shape[axis] == 0 for axis in axes)
    exclude_if(is_empty and kind in ("min", "max"), "The extreme of no elements is an error")
    return ops.reduce(x, kind, axis=axes, keepdims=bool(keepdims))


for _name in ("Sum", "Mean", "Min", "Max", "Prod", "L1", "L2"):
    operator(f"Reduce{_name}", "reduce")(partial(_reduce, _name.replace("L", "norm").lower()))


@operator("Gemm", "dense, multiply, add")
def _gemm(ops, a, b, c=None, *, alpha=1, beta=1, transA=0, transB=0):
    x, w = a.swapaxes(-1, -2) if transA else a, b if transB else b.T
    if alpha == beta == 1 and (c is None or c.shape[-1:] == (c.size,) == (len(w),)):
        return ops.dense(x, w, None if c is None else c.ravel())
    y = ops.multiply(ops.dense(x, w), alpha)
    return y if c is None else ops.add(y, ops.multiply(c, beta))


@operator("MatMul", "matmul")
def _matmul(ops, a, b):
    return ops.matmul(a, b)


@operator("Gather", "embedding")
def _gather(ops, data, indices, *, axis=0):
    exclude_if(indices.min() < 0, "No index of `embedding` counts from the end")
    table = np.moveaxis(data, axis, 0)
    rows = ops.embedding(indices, table.reshape(len(table), -1))
    rows = rows.reshape(*indices.shape, *table.shape[1:])
    return np.moveaxis(rows, range(indices.ndim), range(axis, axis + indices.ndim))


@operator("Cast", "transform", any_dtype=True)
def _cast(ops, x, *, to, **of_narrow_types):
    dtype = onnx.helper.tensor_dtype_to_np_dtype(to)
    is_ours = dtype in DTYPES and (x.dtype in DTYPES or x.dtype.kind in "iu")
    exclude_if(not is_ours, "`transform` casts to 16, 32 and 64-bit floats, from those or integers")
    return ops.transform(x, dtype=dtype)


@operator("ConstantOfShape", "fill", any_dtype=True)
def _constant(ops, shape, *, value):
    return ops.fill(np.full(shape, 77, value.dtype), value.item())


@operator("Dropout", "dropout")
def _dropout(ops, x, p=0.5, training=False, *, seed=0, ratio=None):
    p = float(p) if training else 0.0
    exclude_if(p, "The expected mask comes from NumPy's generator")
    return [ops.dropout(x, p, rng=seed), "`dropout` stores no mask"]


@operator("SoftmaxCrossEntropyLoss", "cross_entropy")
def _cross_entropy(ops, x, labels, weights=None, *, reduction="mean", ignore_index=None):
    keywords = {"weight": weights, "reduction": reduction, "ignore_index": ignore_index}
    return [ops.cross_entropy(x, labels, **keywords), ops.log_softmax(x, 1)]


@operator("BatchNormalization", "batch_norm")
def _batch_norm(ops, x, scale, bias, mean, var, *, epsilon=1e-5, momentum=0.9, training_mode=0):
    # ONNX's momentum weights the old value. The mean is placed here, to be read after the call.
    mean = ops.place(mean)
    keywords = {"training": bool(training_mode), "momentum": 1 - momentum, "eps": epsilon}
    x, scale, bias, var = ops.place([x, scale, bias, var])
    y = dnn.batch_norm(x, scale, bias, running_mean=mean, running_var=var, **keywords)
    return [dnn.to_numpy(y), dnn.to_numpy(mean), "The running variance is unbiased; ONNX's is not"]


@operator("LayerNormalization", "layer_norm")
def _layer_norm(ops, x, scale, bias=None, *, axis=-1, epsilon=1e-5):
    y = ops.layer_norm(x, scale, bias, axis=tuple(range(x.ndim)[axis:]), eps=epsilon)
    return [y, *["`layer_norm` does not return its statistics"] * 2]


@operator("RMSNormalization", "rms_norm")
def _rms_norm(ops, x, scale, *, axis=-1, epsilon=1e-5):
    return ops.rms_norm(x, scale, axis=tuple(range(x.ndim)[axis:]), eps=epsilon)


@operator("MeanVarianceNormalization", "layer_norm")
def _standardize(ops, x, *, axes=(0, 2, 3), epsilon=1e-9):
    exclude_if(epsilon > 1e-9, "`eps` is added to the variance, not to the deviation")
    return ops.layer_norm(x, axis=axes, eps=epsilon**2)


@operator("GroupNormalization", "group_norm")
def _group_norm(ops, x, scale, bias, *, num_groups, epsilon=1e-5):
    return ops.group_norm(x, scale, bias, groups=num_groups, eps=epsilon)


@operator("InstanceNormalization", "instance_norm")
def _instance_norm(ops, x, scale, bias, *, epsilon=1e-5):
    return ops.instance_norm(x, scale, bias, eps=epsilon)


@operator("GlobalLpPool", "reduce")
def _global_norm(ops, x, *, p=2):
    exclude_if(p not in (1, 2), "`reduce` has the 1-norm and the 2-norm")
    return ops.reduce(x, f"norm{p}", axis=tuple(range(2, x.ndim)), keepdims=True)


@operator("LRN", "local_response_norm")
def _lrn(ops, x, *, size, alpha=1e-4, beta=0.75, bias=1.0):
    exclude_if(size % 2 == 0, "An even window has its extra channel before; ONNX's has it after")
    return ops.local_response_norm(x, size, alpha=alpha, beta=beta, k=bias)
