"""Batch normalisation, whose passes hand the batch's statistics through the caller.

Every mode and layout is computed on the data reshaped to (before, statistics, after).
"""

import math
from functools import wraps
from typing import Any

from anydnn.arrays import dtypes
from anydnn.compat.cupy_cudnn._arguments import LAYOUTS, NCHW, Array, array, contiguous, meaning
from anydnn.cudnn.api import cudnnBatchNormMode_t as Mode
from anydnn.errors import ArgumentError
from anydnn.graph.op import op
from anydnn.graph.trace import Trace
from anydnn.ops.norm import batch_norm
from anydnn.ops.transform import transform
from anydnn.problems import checks
from anydnn.problems.norm import Formula, Normalize, NormalizeBackward
from anydnn.problems.problem import Tensor

_IS_SPATIAL = {mode: mode is not Mode.CUDNN_BATCHNORM_PER_ACTIVATION for mode in Mode}
_AXES = (0, 2)


def batch_normalization_forward_training(
    x: Array,
    gamma: Array,
    beta: Array,
    running_mean: Array,
    running_var: Array,
    mean: Array | None,
    inv_std: Array | None,
    eps: float,
    decay: float,
    is_for_conv2d: bool,
    cudnn_mode: int,
    debug: bool,
    d_layout: int = NCHW,
) -> Any:
    """Normalise `x` by its own statistics, and update the running ones in place.

    Parameters
    ----------
    mean, inv_std : arrays, or both None
        Receive the batch's mean and ``1 / sqrt(variance + eps)``.
    decay : float
        The weight of the old running statistics.
    is_for_conv2d : bool
        If false, there is a statistic for each index of the last axis.
    debug : bool
        Ignored: there is no overflow to look for.

    Returns
    -------
    ``(y, mean, inv_std)`` if `mean` is None, and otherwise ``y``.
    """
    if (mean is None) != (inv_std is None):
        raise ArgumentError("mean and inv_std go together; got None for only one of them")
    checks.fraction("decay", decay)
    if checks.number("eps", eps) < 0:
        raise ArgumentError(f"eps must not be negative; got {eps!r}")
    data = _folded(x, is_for_conv2d, cudnn_mode, d_layout)
    if not (count := data.shape[0] * data.shape[2]):
        raise ArgumentError(f"training needs a value for each statistic; got x of shape {x.shape}")
    _check_outputs(data, running_mean=running_mean, running_var=running_var)
    if mean is not None:
        _check_outputs(data, mean=mean, inv_std=inv_std)
    scale, bias = _parameters(data, gamma=gamma, beta=beta)

    y, center, inverse, variance = batch_normalization(data, scale, bias, eps)
    unbiasing = count / max(count - 1, 1)
    _blend(center, running_mean, 1 - decay, decay)
    _blend(variance, running_var, (1 - decay) * unbiasing, decay)
    if mean is None:
        return y.reshape(x.shape), center.reshape(gamma.shape), inverse.reshape(gamma.shape)
    _blend(center, mean)
    _blend(inverse, inv_std)
    return y.reshape(x.shape)


@wraps(batch_normalization_forward_training, assigned=())  # for its signature
def batch_normalization_forward_training_ex(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
    """As `batch_normalization_forward_training`, after a reserve space, which is always None."""
    results = batch_normalization_forward_training(*args, **kwargs)
    return (None, *results) if isinstance(results, tuple) else (None, results)


def batch_normalization_forward_inference(
    x: Array,
    gamma: Array,
    beta: Array,
    mean: Array,
    var: Array,
    eps: float,
    is_for_conv2d: bool,
    cudnn_mode: int,
    d_layout: int = NCHW,
) -> Array:
    """``(x - mean) / sqrt(var + eps) * gamma + beta``."""
    data = _folded(x, is_for_conv2d, cudnn_mode, d_layout)
    gamma, beta, mean, var = _parameters(data, gamma=gamma, beta=beta, mean=mean, var=var)
    y = batch_norm(data, gamma, beta, running_mean=mean, running_var=var, eps=eps)
    return y.reshape(x.shape)


def batch_normalization_backward(
    x: Array,
    gamma: Array,
    gy: Array,
    mean: Array,
    inv_std: Array,
    eps: float,
    is_for_conv2d: bool,
    cudnn_mode: int,
    debug: bool,
    d_layout: int = NCHW,
    *,
    reserve_space: object = None,
) -> tuple[Array, Array, Array]:
    """The gradients of `x`, `gamma` and ``beta``, from the statistics that training gave."""
    data = _folded(x, is_for_conv2d, cudnn_mode, d_layout)
    checks.floats(x=x, gy=array("gy", gy))
    checks.shaped("gy", gy, x.shape, "that of x")
    scale, mean, inv_std = _parameters(data, gamma=gamma, mean=mean, inv_std=inv_std)
    gx, *others = batch_normalization_gradients(
        data, gy.reshape(data.shape), scale, mean, inv_std, eps
    )
    ggamma, gbeta = (g.reshape(gamma.shape).astype(gamma.dtype, copy=False) for g in others)
    return gx.reshape(x.shape), ggamma, gbeta


def _folded(x: Array, is_for_conv2d: bool, mode: object, layout: object) -> Array:
    x = contiguous("x", x)
    checks.floats(x=x)
    is_spatial = meaning("cudnn_mode", mode, _IS_SPATIAL)
    is_last = meaning("d_layout", layout, LAYOUTS) == "channels_last"
    if is_for_conv2d and x.ndim < 2:
        raise ArgumentError(f"is_for_conv2d needs a batch and channels; got shape {x.shape}")
    if not is_for_conv2d or (is_spatial and is_last):
        start, stop = x.ndim - 1, x.ndim
    else:
        start, stop = 1, 2 if is_spatial else x.ndim
    return x.reshape(tuple(map(math.prod, (x.shape[:start], x.shape[start:stop], x.shape[stop:]))))


def _check_sizes(data: Array, **arrays: Array) -> None:
    for name, given in arrays.items():
        checks.floats(**{name: array(name, given)})
        if given.size != data.shape[1]:
            raise ArgumentError(
                f"{name} must have {data.shape[1]} values, one for each statistic of x in this "
                f"mode and layout; got shape {given.shape}"
            )


def _check_outputs(data: Array, **arrays: Array) -> None:
    """They are written one by one, so none may fail once the first has changed."""
    _check_sizes(data, **arrays)
    for name, given in arrays.items():
        if not getattr(given.flags, "writeable", True):  # CuPy has no such flag
            raise ArgumentError(f"{name} is read-only; pass an array that can be written")


def _parameters(data: Array, **arrays: Array) -> list[Array]:
    """Each as a vector, in the dtype of the arithmetic."""
    _check_sizes(data, **arrays)
    dtype = dtypes.accumulator(data.dtype)
    return [given.astype(dtype, copy=False).reshape(-1) for given in arrays.values()]


def _blend(values: Array, out: Array, alpha: float = 1, beta: float = 0) -> None:
    transform(values.reshape(out.shape), out=out, alpha=alpha, beta=beta)


def _lifted(**vectors: Tensor) -> dict[str, Any]:
    return {name: vector.unsqueeze(1).unsqueeze(0) for name, vector in vectors.items()}


@op()
def _forward(t: Trace, x: Tensor, gamma: Tensor, beta: Tensor, *, eps: Any) -> None:
    y = t.result(x.shape, x.dtype, None)
    made = {name: t.result(gamma.shape, gamma.dtype, None, name) for name in ("mean", "inverse")}
    variance = t.result(gamma.shape, dtypes.FLOAT64, None, "variance")  # float32 may overflow
    vectors = _lifted(scale=gamma, bias=beta, variance=variance, **made)
    t.emit(Normalize(x=x, y=y, formula=Formula(_AXES, float(eps)), **vectors))


@_forward.public
def batch_normalization(x: Any, gamma: Any, beta: Any, eps: float) -> Any:
    """The result, the mean, ``1 / sqrt(variance + eps)`` and the biased variance."""


@op()
def _backward(
    t: Trace, x: Tensor, gy: Tensor, gamma: Tensor, mean: Tensor, inv_std: Tensor, *, eps: Any
) -> None:
    gx = t.result(x.shape, x.dtype, None)
    made = {name: t.result(gamma.shape, gamma.dtype, None, name) for name in ("dscale", "dbias")}
    vectors = _lifted(scale=gamma, mean=mean, inverse=inv_std, **made)
    formula = Formula(_AXES, checks.number("eps", eps))
    t.emit(NormalizeBackward(x=x, dy=gy, dx=gx, dresidual=None, formula=formula, **vectors))


@_backward.public
def batch_normalization_gradients(
    x: Any, gy: Any, gamma: Any, mean: Any, inv_std: Any, eps: float
) -> Any:
    """Those of `x`, `gamma` and beta."""
