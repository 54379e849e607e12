"""Describe a computation as a graph of cuDNN's backend operations."""

import ctypes
import dataclasses
import re
from collections.abc import Collection, Sequence
from numbers import Integral
from typing import Any, Literal

from anydnn.cudnn import api
from anydnn.cudnn._descriptor import Descriptor, choose, members
from anydnn.cudnn._plan import Config, Finalized, Plan, declining
from anydnn.cudnn._tensor import Tensor, data_type, describe, memory_order, packed
from anydnn.errors import ArgumentError, CudnnError, UnsupportedError

_POINTWISE = members(api.cudnnPointwiseMode_t, "CUDNN_POINTWISE_")
_BINARY = re.compile(r"add|add_square|sub|mul|div|pow|min|max|atan2|.*mod|cmp_.*|logical_(and|or)")
_REDUCTIONS = members(api.cudnnReduceTensorOp_t, "CUDNN_REDUCE_TENSOR_")
_NOTES = {
    **members(api.cudnnBackendNumericalNote_t, "CUDNN_NUMERICAL_NOTE_"),
    **members(api.cudnnBackendBehaviorNote_t, "CUDNN_BEHAVIOR_NOTE_"),
}

_Steps = int | Sequence[int]
_Padding = int | Sequence[int | tuple[int, int]]


class Graph:
    """Operations that cuDNN runs as one.

    Shapes are ``(N, C, *spatial)``, and strides count elements. A result is virtual until
    `output` makes it real. It has the compute dtype, unless its operation is given a `dtype`,
    and the memory order of the operation's first input.

    Parameters
    ----------
    compute : str
        The dtype in which operations calculate.
    """

    def __init__(self, compute: str = "float32") -> None:
        self.compute = compute
        self._compute = data_type(compute)
        self._tensors: list[Tensor] = []  # As handed out; a tensor's uid is its index plus one.
        self._real: dict[int, Tensor] = {}  # By uid, in the order declared.
        self._operations: list[tuple[str, dict[str, object]]] = []

    def tensor(
        self,
        shape: Sequence[int],
        dtype: str,
        strides: Sequence[int] | None = None,
        alignment: int = 16,
        *,
        channels_last: bool = False,
        by_value: bool = False,
    ) -> Tensor:
        """Declare an input, row-major by default. It takes the next pointer in `Plan.execute`.

        `channels_last` stands for the strides that put axis 1 innermost, as most fusions need.
        With `by_value` it is a scalar, of size 1 on every axis, read from host memory.
        """
        if channels_last:
            if strides is not None or len(shape) < 2:
                raise ArgumentError("channels_last needs a channel axis, and replaces strides")
            strides = packed(shape, [0, *range(2, len(shape)), 1])
        tensor = self._add(shape, dtype, strides, alignment=alignment, by_value=by_value)
        self._real[tensor.uid] = tensor
        return tensor

    def virtual(
        self, shape: Sequence[int], dtype: str | None = None, strides: Sequence[int] | None = None
    ) -> Tensor:
        """Declare the result of an `operation`, row-major by default."""
        return self._add(shape, dtype or self.compute, strides, virtual=True)

    def output(
        self,
        tensor: Tensor,
        dtype: str | None = None,
        strides: Sequence[int] | None = None,
        alignment: int = 16,
    ) -> Tensor:
        """Have a result written to memory. It takes the next pointer in `Plan.execute`."""
        self._require_own(tensor)
        if tensor.uid in self._real:
            raise ArgumentError(f"{tensor} is already an input or an output")
        real = self._real[tensor.uid] = dataclasses.replace(
            tensor,
            dtype=dtype or tensor.dtype,
            strides=tensor.strides if strides is None else tuple(strides),
            alignment=alignment,
            virtual=False,
        )
        return real

    def operation(self, kind: str, /, **attributes: object) -> None:
        """Add any backend operation.

        Parameters
        ----------
        kind : str
            The middle of ``CUDNN_BACKEND_OPERATION_*_DESCRIPTOR`` in lower case: ``"sdpa_fwd"``.
        **attributes
            As for `Descriptor.set`, with a `Tensor` wherever cuDNN takes a tensor descriptor.
            Declare results with `virtual`. Names and values are checked by `configs`.
        """
        for value in attributes.values():
            for item in value if isinstance(value, list | tuple) else [value]:
                if isinstance(item, Tensor):
                    self._require_own(item)
        self._operations.append((f"operation_{kind}", attributes))

    def conv(
        self,
        x: Tensor,
        w: Tensor,
        *,
        stride: _Steps | None = None,
        padding: _Padding | None = None,
        dilation: _Steps | None = None,
        flip: bool = False,
        dtype: str | None = None,
    ) -> Tensor:
        """Correlate `x` with the filters `w`, of shape ``(K, C / groups, *kernel)``.

        `stride`, `padding` and `dilation` are one number, or one per spatial axis. An axis's
        padding may be a ``(before, after)`` pair. `flip` makes it a true convolution.
        """
        shape, common = self._convolution(x.shape, w.shape, stride, padding, dilation, flip)
        y = self._result(shape, dtype, x)
        self.operation("convolution_forward", x=x, w=w, y=y, **common)
        return y

    def conv_backward_data(
        self,
        dy: Tensor,
        w: Tensor,
        x_shape: Sequence[int],
        *,
        stride: _Steps | None = None,
        padding: _Padding | None = None,
        dilation: _Steps | None = None,
        flip: bool = False,
        dtype: str | None = None,
    ) -> Tensor:
        """The gradient of `conv` with respect to its input."""
        shape, common = self._convolution(x_shape, w.shape, stride, padding, dilation, flip)
        _require_gradient_shape(dy, shape)
        dx = self._result(x_shape, dtype, dy)
        self.operation("convolution_backward_data", dy=dy, w=w, dx=dx, **common)
        return dx

    def conv_backward_filter(
        self,
        dy: Tensor,
        x: Tensor,
        w_shape: Sequence[int],
        *,
        stride: _Steps | None = None,
        padding: _Padding | None = None,
        dilation: _Steps | None = None,
        flip: bool = False,
        dtype: str | None = None,
    ) -> Tensor:
        """The gradient of `conv` with respect to its filters."""
        shape, common = self._convolution(x.shape, w_shape, stride, padding, dilation, flip)
        _require_gradient_shape(dy, shape)
        dw = self._result(w_shape, dtype, dy)
        self.operation("convolution_backward_filter", dy=dy, x=x, dw=dw, **common)
        return dw

    def matmul(self, a: Tensor, b: Tensor, *, dtype: str | None = None) -> Tensor:
        """Multiply ``(*batch, M, K)`` by ``(*batch, K, N)``. Batch axes broadcast."""
        if not 2 <= len(a.shape) == len(b.shape) or a.shape[-1] != b.shape[-2]:
            raise ArgumentError(f"cannot multiply matrices of shapes {a.shape} and {b.shape}")
        batch = _broadcast(a.shape[:-2], b.shape[:-2])
        c = self._result((*batch, a.shape[-2], b.shape[-1]), dtype, a)
        settings = _settings("matmul", comp_type=self._compute)
        self.operation("matmul", adesc=a, bdesc=b, cdesc=c, desc=settings)
        return c

    def pointwise(
        self, mode: str, /, *inputs: Tensor, dtype: str | None = None, **attributes: float
    ) -> Tensor:
        """Apply a function to each element of one to three tensors of one rank, which broadcast.

        Parameters
        ----------
        mode : str
            The end of ``CUDNN_POINTWISE_*`` in lower case: ``"add"``, ``"relu_fwd"``.
        *inputs : Tensor
            ``(dy, x)`` for a mode that ends in ``_bwd``, and ``(if_true, if_false, condition)``
            for ``"binary_select"``. The first that has the result's shape gives the memory order.
        **attributes : float
            The end of ``CUDNN_ATTR_POINTWISE_*`` in lower case: ``relu_upper_clip=6``.
        """
        code = choose("pointwise mode", mode, _POINTWISE)
        *ports, result = _pointwise_ports(mode)
        if len(inputs) != len(ports):  # cuDNN accepts inputs that it has no use for.
            raise ArgumentError(f"pointwise {mode} takes {len(ports)} inputs, not {len(inputs)}")
        values = {"nan_propagation": api.cudnnNanPropagation_t.CUDNN_PROPAGATE_NAN} | {
            name: value if name in ("axis", "nan_propagation") else float(value)
            for name, value in attributes.items()
        }
        shape = _broadcast(*(tensor.shape for tensor in inputs))
        y = self._result(shape, dtype, next((t for t in inputs if t.shape == shape), inputs[0]))
        self.operation(
            "pointwise",
            pw_descriptor=_settings("pointwise", mode=code, math_prec=self._compute, **values),
            alpha1=self._scale(1),
            alpha2=self._scale(1),
            **dict(zip(ports, inputs, strict=True)),
            **{result: y},
        )
        return y

    def reduce(
        self, mode: str, x: Tensor, shape: Sequence[int], *, dtype: str | None = None
    ) -> Tensor:
        """Reduce `x` over the axes on which `shape` is 1.

        `mode` is the end of ``CUDNN_REDUCE_TENSOR_*`` in lower case: ``"add"``, ``"max"``.
        """
        if _broadcast(x.shape, shape) != x.shape:
            raise ArgumentError(f"cannot reduce shape {x.shape} to {tuple(shape)}")
        operator = choose("reduction", mode, _REDUCTIONS)
        settings = _settings("reduction", operator=operator, comp_type=self._compute)
        y = self._result(shape, dtype, x)
        self.operation("reduction", xdesc=x, ydesc=y, desc=settings)
        return y

    def build(
        self, *, avoid: Collection[str] = (), device: int = 0, profile: str | None = None
    ) -> Plan:
        """Plan the graph on the most promising engine that accepts it.

        Parameters
        ----------
        avoid : collection of str
            `Config.notes` that rule an engine out: ``"nondeterministic"``, or ``"tensor_core"``,
            which keeps float32 from running as TF32.
        device, profile
            As for `configs`.

        Raises
        ------
        UnsupportedError
            If no engine runs the graph.
        """
        unwanted = {avoid} if isinstance(avoid, str) else set(avoid)
        for note in unwanted:
            choose("note", note, _NOTES)
        reasons = []
        for mode in ("a", "fallback"):
            for config in self.configs(mode, device, profile):
                try:
                    if not (noted := config.notes & unwanted):
                        return config.build()
                    reasons.append(f"avoided for its note {min(noted)}")
                except UnsupportedError as error:
                    reasons.append(str(error))
        raise UnsupportedError(
            "no engine of cuDNN runs this graph"
            + "".join(f"\n  {reason}" for reason in dict.fromkeys(reasons))
        )

    def configs(
        self,
        mode: Literal["a", "b", "fallback"] = "a",
        device: int = 0,
        profile: str | None = None,
    ) -> list[Config]:
        """Ask cuDNN's heuristics how to run the graph.

        Parameters
        ----------
        mode : {"a", "b", "fallback"}
            ``"a"`` is quick, ``"b"`` thinks longer, and ``"fallback"`` promises no speed.
        device : int
            Where the plans will run. Its context must be current, unless `profile` is given.
        profile : str, optional
            cuDNN's JSON description of a device, with which planning needs no GPU.

        Returns
        -------
        list of Config
            The most promising first. Empty if no engine fits.

        Raises
        ------
        UnsupportedError
            If cuDNN does not support the graph itself.
        """
        with declining():
            return self._finalized(device, profile).propose(mode)

    def config(self, name: str, device: int = 0, profile: str | None = None) -> Config:
        """The configuration with this `Config.name`, without asking the heuristics.

        `device` and `profile` are as for `configs`.

        Raises
        ------
        UnsupportedError
            If cuDNN does not support the graph, or that engine and those knobs for it.
        """
        with declining():
            graph = self._finalized(device, profile)
        try:
            return graph.named(name)
        except CudnnError as error:  # it calls an engine or a knob out of range a bad parameter
            raise UnsupportedError(error.message) from error

    def _finalized(self, device: int, profile: str | None) -> Finalized:
        if not any(self._tensors[uid - 1].virtual for uid in self._real):
            raise ArgumentError("the graph writes nothing: pass a result to Graph.output")
        described = {t.uid: describe(self._real.get(t.uid, t)) for t in self._tensors}

        def lower(value: object) -> object:
            if isinstance(value, list | tuple):
                return [lower(item) for item in value]
            return described[value.uid] if isinstance(value, Tensor) else value

        operations = [
            Descriptor(kind, **{name: lower(v) for name, v in attributes.items()}).finalize()
            for kind, attributes in self._operations
        ]
        return Finalized(operations, tuple(self._real.values()), device, profile)

    def _add(
        self,
        shape: Sequence[int],
        dtype: str,
        strides: Sequence[int] | None,
        *,
        alignment: int = 16,
        virtual: bool = False,
        by_value: bool = False,
    ) -> Tensor:
        strides = packed(shape, range(len(shape))) if strides is None else tuple(strides)
        uid = len(self._tensors) + 1
        self._tensors.append(
            Tensor(uid, tuple(shape), dtype, strides, alignment, virtual, by_value)
        )
        return self._tensors[-1]

    def _result(self, shape: Sequence[int], dtype: str | None, like: Tensor) -> Tensor:
        return self.virtual(shape, dtype, packed(shape, memory_order(like)))

    def _require_own(self, tensor: Tensor) -> None:
        if tensor not in self._tensors and tensor is not self._real.get(tensor.uid):
            raise ArgumentError(f"{tensor} belongs to another graph")

    def _scale(self, value: float) -> float | ctypes.c_float:
        return float(value) if self.compute == "float64" else ctypes.c_float(value)

    def _convolution(
        self,
        x_shape: Sequence[int],
        w_shape: Sequence[int],
        stride: _Steps | None,
        padding: _Padding | None,
        dilation: _Steps | None,
        flip: bool,
    ) -> tuple[tuple[int, ...], dict[str, object]]:
        """The shape of the forward result, and the attributes that all three passes share."""
        rank = len(x_shape) - 2
        stride, dilation = _each_axis(stride, 1, rank), _each_axis(dilation, 1, rank)
        pairs = [_each_axis(sides, 0, 2) for sides in _each_axis(padding, 0, rank)]
        per_axis = (x_shape[2:], w_shape[2:], stride, pairs, dilation)
        same_rank = all(len(values) == rank for values in per_axis)
        if not (1 <= rank <= 3 and same_rank) or min(*stride, *x_shape, *w_shape) < 1:
            raise ArgumentError(
                f"shapes {tuple(x_shape)} and {tuple(w_shape)}, stride {stride}, padding {padding} "
                f"and dilation {dilation} do not describe a convolution"
            )
        if x_shape[1] % w_shape[1] or w_shape[0] % (x_shape[1] // w_shape[1]):
            raise ArgumentError(f"shapes {tuple(x_shape)} and {tuple(w_shape)} form no groups")
        sizes = (
            (size + before + after - gap * (kernel - 1) - 1) // step + 1
            for size, kernel, step, (before, after), gap in zip(*per_axis, strict=True)
        )
        modes = api.cudnnConvolutionMode_t
        settings = _settings(
            "convolution",
            comp_type=self._compute,
            conv_mode=modes.CUDNN_CONVOLUTION if flip else modes.CUDNN_CROSS_CORRELATION,
            spatial_dims=rank,
            pre_paddings=[before for before, _ in pairs],
            post_paddings=[after for _, after in pairs],
            dilations=list(dilation),
            filter_strides=list(stride),
        )
        # cuDNN accepts an operation without alpha and beta, and then computes a wrong result.
        scales = {"alpha": self._scale(1), "beta": self._scale(0)}
        return (x_shape[0], w_shape[0], *sizes), {"conv_desc": settings, **scales}


def _settings(kind: str, /, **attributes: object) -> Descriptor:
    with declining():
        return Descriptor(kind, **attributes).finalize()


def _each_axis(value: Any, default: int, rank: int) -> tuple[Any, ...]:
    value = default if value is None else value
    return (value,) * rank if isinstance(value, Integral) else tuple(value)


def _pointwise_ports(mode: str) -> tuple[str, ...]:
    """The attributes that take a mode's inputs, and last its result."""
    if mode.endswith("_bwd"):
        return "dydesc", "xdesc", "dxdesc"
    if mode == "binary_select":
        return "xdesc", "bdesc", "tdesc", "ydesc"
    return ("xdesc", "bdesc", "ydesc") if _BINARY.fullmatch(mode) else ("xdesc", "ydesc")


def _require_gradient_shape(dy: Tensor, shape: tuple[int, ...]) -> None:
    if dy.shape != shape:
        raise ArgumentError(f"dy has shape {dy.shape}, but the convolution gives {shape}")


def _broadcast(*shapes: Sequence[int]) -> tuple[int, ...]:
    axes = [set(sizes) for sizes in zip(*shapes, strict=False)]
    if any(len(shape) != len(axes) for shape in shapes) or any(len(s - {1}) > 1 for s in axes):
        raise ArgumentError(f"shapes {shapes} must have one rank, and sizes that are equal or 1")
    return tuple(max(sizes) for sizes in axes)
