"""Normalisation layers. With `affine`, each has a `weight` of ones, and most a `bias` of zeros."""

from functools import cache, partial
from typing import Any

import numpy as np

import anydnn as dnn
from anydnn.arrays import dtypes, tracers
from anydnn.arrays.host import LiveData
from anydnn.arrays.view import Shape, row_major
from anydnn.cuda.device import CPU, Device
from anydnn.errors import ArgumentError
from anydnn.graph.op import plain
from anydnn.graph.scope import symbolic_graph
from anydnn.nn.layer import Layer
from anydnn.nn.state import Form
from anydnn.ops.arguments import ActivationName, Ints, LayoutName
from anydnn.problems import checks
from anydnn.problems.layout import Layout
from anydnn.runtime.undo import on_failure


class _Norm(Layer):
    weight: Any
    bias: Any

    def _initialize(self, shape: Shape, affine: bool) -> None:
        has_both = checks.flag(f"{type(self).__name__}: affine", affine)
        self.weight = np.ones(shape, np.float32) if has_both else None
        self.bias = np.zeros(shape, np.float32) if has_both else None

    def _normalize(self, op: Any, x: Any, **more: Any) -> Any:
        return op(x, self.weight, self.bias, **{**self._keywords, **more})

    def _form(self, name: str, device: Device, dtype: dtypes.DType, ndim: int) -> Form:
        if dtype not in dtypes.FLOATS:  # a count, which the host advances
            return CPU, dtype, row_major(ndim)
        return device, dtypes.accumulator(dtype), row_major(ndim)


class BatchNorm(_Norm):
    """`anydnn.batch_norm`: the batch's statistics in training, and the running ones otherwise.

    With ``momentum=None`` the running statistics are the plain average over all batches so far.

    Attributes
    ----------
    weight, bias, running_mean, running_var : array, shape (channels,)
    num_batches_tracked : NumPy array of one int64
        It stays on the CPU.
    """

    constants = ("running_mean", "running_var")

    def __init__(
        self,
        channels: int,
        *,
        momentum: float | None = 0.1,
        eps: float = 1e-5,
        affine: bool = True,
        activation: ActivationName | None = None,
        coef: float | None = None,
        layout: LayoutName = "channels_first",
    ) -> None:
        self._keywords = {
            "momentum": momentum,
            "eps": eps,
            "activation": activation,
            "coef": coef,
            "layout": layout,
        }
        shape = (checks.integer("BatchNorm: channels", channels, 1),)
        self._initialize(shape, affine)
        self.running_mean: Any = np.zeros(shape, np.float32)
        self.running_var: Any = np.ones(shape, np.float32)
        self.num_batches_tracked = np.zeros((), np.int64)

    def forward(self, x: Any) -> Any:
        training, momentum = self.training, self._keywords["momentum"]
        batches = vars(self)["num_batches_tracked"]
        count, is_counted = partial(_count, batches), momentum is None
        if training and tracers.is_jax_array(batches):
            self.num_batches_tracked = batches = batches + 1
            momentum, is_counted = 1 / batches if momentum is None else momentum, True
        y = self._normalize(
            dnn.batch_norm,
            x,
            running_mean=self.running_mean,
            running_var=self.running_var,
            training=training,
            momentum=LiveData(count, 1, dtypes.FLOAT64) if momentum is None else momentum,
        )
        if training and not is_counted:
            if graph := symbolic_graph():
                graph.effects.append(count)
            else:
                count()
        return y


class _OverLastAxes(_Norm):
    def __init__(self, shape: Ints, eps: float | None, affine: bool) -> None:
        sizes = plain(shape)
        rank = len(sizes) if isinstance(sizes, tuple) else 1
        self._keywords = {"eps": eps}
        self._shape = checks.integers(f"{type(self).__name__}: shape", sizes, rank, 1)
        self._initialize(self._shape, affine)

    def _axes(self, x: Any) -> Shape:
        shape = self._shape
        if tuple(x.shape)[-len(shape) :] != shape:
            kind = type(self).__name__
            raise ArgumentError(f"{kind}: x must end in {shape}; got {tuple(x.shape)}")
        return tuple(range(-len(shape), 0))


class LayerNorm(_OverLastAxes):
    """`anydnn.layer_norm` over the last axes, whose sizes are `shape`: an int for one axis."""

    def __init__(self, shape: Ints, *, eps: float = 1e-5, affine: bool = True) -> None:
        super().__init__(shape, eps, affine)

    def forward(self, x: Any) -> Any:
        return self._normalize(dnn.layer_norm, x, axis=self._axes(x))


class RMSNorm(_OverLastAxes):
    """`anydnn.rms_norm` over the last axes, whose sizes are `shape`. It has no bias.

    As in PyTorch's module, `eps` is by default the machine epsilon of float32, or that of float64
    for float64 data. The function's default is 1e-5.

    Examples
    --------
    >>> from anydnn import nn
    >>> nn.RMSNorm(2)(np.float32([1, 7]))
    array([0.2, 1.4], dtype=float32)
    """

    def __init__(self, shape: Ints, *, eps: float | None = None, affine: bool = True) -> None:
        super().__init__(shape, eps, affine)
        self.bias = None

    def forward(self, x: Any) -> Any:
        if (eps := self._keywords["eps"]) is None:
            eps = _machine_epsilon(x.dtype)
        return dnn.rms_norm(x, self.weight, axis=self._axes(x), eps=eps)


class GroupNorm(_Norm):
    """`anydnn.group_norm`."""

    def __init__(
        self,
        channels: int,
        *,
        groups: int,
        eps: float = 1e-5,
        affine: bool = True,
        activation: ActivationName | None = None,
        coef: float | None = None,
        layout: LayoutName = "channels_first",
    ) -> None:
        self._keywords = {
            "groups": checks.integer("GroupNorm: groups", groups, 1),
            "eps": eps,
            "activation": activation,
            "coef": coef,
            "layout": layout,
        }
        if checks.integer("GroupNorm: channels", channels, 1) % groups:
            raise ArgumentError(f"GroupNorm: groups must divide {channels}; got {groups}")
        self._initialize((channels,), affine)

    def forward(self, x: Any) -> Any:
        return self._normalize(dnn.group_norm, x)


class InstanceNorm(_Norm):
    """`anydnn.instance_norm`, on (N, channels, *spatial) with one to three spatial axes.

    As in PyTorch, it has a `weight` and a `bias` only with ``affine=True``. It keeps no running
    statistics, so it does the same in training and outside it.

    Examples
    --------
    >>> from anydnn import nn
    >>> nn.InstanceNorm(2, eps=0)(np.float32([[[1, 3], [20, 10]]]))
    array([[[-1.,  1.],
            [ 1., -1.]]], dtype=float32)
    """

    def __init__(
        self,
        channels: int,
        *,
        eps: float = 1e-5,
        affine: bool = False,
        activation: ActivationName | None = None,
        coef: float | None = None,
        layout: LayoutName = "channels_first",
    ) -> None:
        self._keywords = {"eps": eps, "activation": activation, "coef": coef, "layout": layout}
        self._channels = checks.integer("InstanceNorm: channels", channels, 1)
        self._axis = -1 if Layout.parse(layout).channels_last else 1
        self._initialize((self._channels,), affine)

    def forward(self, x: Any) -> Any:
        # With no weight, the op could not tell that an image lacks its batch axis.
        if len(shape := x.shape) < 3 or shape[self._axis] != self._channels:
            axes = "N, {}, *spatial" if self._axis == 1 else "N, *spatial, {}"
            raise ArgumentError(
                f"InstanceNorm: x must have shape ({axes.format(self._channels)}); "
                f"got {tuple(shape)}"
            )
        return self._normalize(dnn.instance_norm, x)


@cache
def _machine_epsilon(dtype: object) -> float:
    """That of the arithmetic on any library's `dtype`."""
    return float(np.finfo(np.float64 if dtypes.parse(dtype) == dtypes.FLOAT64 else np.float32).eps)


def _count(batches: np.ndarray) -> float:
    """Count a batch, and give its share of the average."""
    batches[()] = count = int(batches) + 1
    on_failure(partial(np.subtract, batches, 1, out=batches))
    return 1 / count
