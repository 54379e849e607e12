"""The descriptors of the classic API, one class for each kind."""

import ctypes
from collections.abc import Sequence

from numpy.typing import DTypeLike

from anydnn.cudnn import api
from anydnn.cudnn._classic import Choice, Classic, Field, Shape, per_axis
from anydnn.cudnn._invoke import call, invoke
from anydnn.errors import ArgumentError

_DType = DTypeLike | int
_Sizes = int | Sequence[int]
_MOST_SPATIAL_AXES = api.CUDNN_DIM_MAX - 2


class TensorDescriptor(Classic, kind="Tensor", getters=["cudnnGetTensorNdDescriptor"]):
    """How a tensor lies in memory.

    `shape` is ``(N, C, *spatial)`` in any `format`: ``"nchw"``, ``"nhwc"`` or ``"nchw_vect_c"``.
    `strides`, in elements, replace the format.
    """

    shape = Field[Shape]("dimA")
    dtype = Field[str]("dataType")
    strides = Field[Shape]("strideA")

    def __init__(
        self,
        shape: Sequence[int],
        dtype: _DType = "float32",
        strides: Sequence[int] | None = None,
        *,
        format: Choice | None = None,
    ) -> None:
        super().__init__()
        if strides is None:
            call("cudnnSetTensorNdDescriptorEx", self, format or 0, dtype, len(shape), shape)
        elif format is None:
            call("cudnnSetTensorNdDescriptor", self, dtype, len(shape), shape, strides)
        else:
            raise ArgumentError("a tensor takes strides or a format, not both")

    @property
    def nbytes(self) -> int:
        """The bytes from its first element to the end of its last."""
        return int(call("cudnnGetTensorSizeInBytes", self))


class FilterDescriptor(Classic, kind="Filter", getters=["cudnnGetFilterNdDescriptor"]):
    """Packed filters. `shape` is ``(K, C / groups, *kernel)`` in any `format`."""

    shape = Field[Shape]("filterDimA")
    dtype = Field[str]("dataType")
    format = Field[str]("format")

    def __init__(
        self, shape: Sequence[int], dtype: _DType = "float32", *, format: Choice = "nchw"
    ) -> None:
        super().__init__()
        call("cudnnSetFilterNdDescriptor", self, dtype, format, len(shape), shape)

    @property
    def nbytes(self) -> int:
        """The bytes that the filters take."""
        return int(call("cudnnGetFilterSizeInBytes", self))


class ConvolutionDescriptor(
    Classic,
    kind="Convolution",
    getters=[
        "cudnnGetConvolutionNdDescriptor",
        "cudnnGetConvolutionGroupCount",
        "cudnnGetConvolutionMathType",
        "cudnnGetConvolutionReorderType",
    ],
):
    """The geometry and arithmetic of a convolution. Single numbers alone mean two axes.

    `flip` makes it a true convolution. `math` is ``"default"``, which lets float32 run as TF32,
    ``"fma"``, which does not, ``"tensor_op"`` or ``"tensor_op_allow_conversion"``. `reorder` is
    ``"no"`` for int8 filters that are already reordered. These two and `groups` can be assigned.
    """

    padding = Field[Shape]("padA")
    stride = Field[Shape]("strideA")
    dilation = Field[Shape]("dilationA")
    groups = Field[int]("groupCount")
    flip = Field[bool]("mode", lambda mode: mode == api.cudnnConvolutionMode_t.CUDNN_CONVOLUTION)
    compute = Field[str]("computeType")
    math = Field[str]("mathType")
    reorder = Field[str]("reorderType")

    def __init__(
        self,
        *,
        padding: _Sizes = 0,
        stride: _Sizes = 1,
        dilation: _Sizes = 1,
        groups: int = 1,
        flip: bool = False,
        compute: _DType = "float32",
        math: Choice = "default",
        reorder: Choice = "default",
    ) -> None:
        super().__init__()
        axes = per_axis(padding, stride, dilation)
        mode = "convolution" if flip else "cross_correlation"
        call("cudnnSetConvolutionNdDescriptor", self, len(axes[0]), *axes, mode, compute)
        self.groups, self.math, self.reorder = groups, math, reorder

    def output_shape(self, x: TensorDescriptor, w: FilterDescriptor) -> Shape:
        """The shape of the convolution of `x` with `w`."""
        shape = tuple(call("cudnnGetConvolutionNdForwardOutputDim", self, x, w, len(x.shape)))
        if shape[1] % self.groups:
            raise ArgumentError(f"{shape[1]} filters do not divide into {self.groups} groups")
        return shape

    def _request(self) -> tuple[object, ...]:
        return (_MOST_SPATIAL_AXES,)


class PoolingDescriptor(Classic, kind="Pooling", getters=["cudnnGetPoolingNdDescriptor"]):
    """A pooling window. `stride` defaults to the window; single numbers alone mean two axes.

    `mode` is ``"max"``, ``"max_deterministic"``, ``"average_count_include_padding"`` or
    ``"average_count_exclude_padding"``.
    """

    mode = Field[str]("mode")
    window = Field[Shape]("windowDimA")
    stride = Field[Shape]("strideA")
    padding = Field[Shape]("paddingA")
    propagate_nan = Field("maxpoolingNanOpt", bool)

    def __init__(
        self,
        mode: Choice,
        window: _Sizes,
        *,
        stride: _Sizes | None = None,
        padding: _Sizes = 0,
        propagate_nan: bool = True,
    ) -> None:
        super().__init__()
        axes = per_axis(window, padding, window if stride is None else stride)
        call("cudnnSetPoolingNdDescriptor", self, mode, propagate_nan, len(axes[0]), *axes)

    def output_shape(self, x: TensorDescriptor) -> Shape:
        """The shape that pooling `x` gives."""
        return tuple(call("cudnnGetPoolingNdForwardOutputDim", self, x, len(x.shape)))

    def _request(self) -> tuple[object, ...]:
        return (_MOST_SPATIAL_AXES,)


class ActivationDescriptor(
    Classic,
    kind="Activation",
    getters=["cudnnGetActivationDescriptor", "cudnnGetActivationDescriptorSwishBeta"],
):
    """An activation: ``"relu"``, ``"sigmoid"``, ``"tanh"``, ``"clipped_relu"``, ``"elu"``...

    `coef` is the ceiling of a clipped ReLU, or the scale of an ELU's negative side.
    """

    mode = Field[str]("mode")
    coef = Field[float]("coef")
    swish_beta = Field[float]("swish_beta")
    propagate_nan = Field("reluNanOpt", bool)

    def __init__(
        self, mode: Choice, *, coef: float = 0, swish_beta: float = 1, propagate_nan: bool = True
    ) -> None:
        super().__init__()
        call("cudnnSetActivationDescriptor", self, mode, propagate_nan, coef)
        self.swish_beta = swish_beta


class LRNDescriptor(Classic, kind="LRN", getters=["cudnnGetLRNDescriptor"]):
    """Local response normalisation: ``x / (k + alpha / size * sum(x ** 2)) ** beta``."""

    size = Field[int]("lrnN")
    alpha = Field[float]("lrnAlpha")
    beta = Field[float]("lrnBeta")
    k = Field[float]("lrnK")

    def __init__(self, size: int, *, alpha: float = 1e-4, beta: float = 0.75, k: float = 1) -> None:
        super().__init__()
        call("cudnnSetLRNDescriptor", self, size, alpha, beta, k)


class OpTensorDescriptor(Classic, kind="OpTensor", getters=["cudnnGetOpTensorDescriptor"]):
    """An elementwise op: ``"add"``, ``"mul"``, ``"min"``, ``"max"``, ``"sqrt"`` or ``"not"``."""

    op = Field[str]("opTensorOp")
    compute = Field[str]("opTensorCompType")
    propagate_nan = Field("opTensorNanOpt", bool)

    def __init__(
        self, op: Choice, *, compute: _DType = "float32", propagate_nan: bool = True
    ) -> None:
        super().__init__()
        call("cudnnSetOpTensorDescriptor", self, op, compute, propagate_nan)


class ReduceTensorDescriptor(
    Classic, kind="ReduceTensor", getters=["cudnnGetReduceTensorDescriptor"]
):
    """A reduction: ``"add"``, ``"mul"``, ``"min"``, ``"max"``, ``"amax"``, ``"avg"``...

    With `indices`, a minimum or maximum also writes where it was found, in 32 bits.
    """

    op = Field[str]("reduceTensorOp")
    compute = Field[str]("reduceTensorCompType")
    indices = Field("reduceTensorIndices", bool)
    propagate_nan = Field("reduceTensorNanOpt", bool)

    def __init__(
        self,
        op: Choice,
        *,
        compute: _DType = "float32",
        indices: bool = False,
        propagate_nan: bool = True,
    ) -> None:
        super().__init__()
        call("cudnnSetReduceTensorDescriptor", self, op, compute, propagate_nan, indices, "32bit")


class SpatialTransformerDescriptor(Classic, kind="SpatialTransformer"):
    """Bilinear sampling into a result of `shape`, ``(N, C, H, W)``."""

    def __init__(self, shape: Sequence[int], dtype: _DType = "float32") -> None:
        super().__init__()
        call("cudnnSetSpatialTransformerNdDescriptor", self, "bilinear", dtype, len(shape), shape)
        self._result = TensorDescriptor(shape, dtype)  # cuDNN has no getter for this kind.

    @property
    def shape(self) -> Shape:
        return self._result.shape

    @property
    def dtype(self) -> str:
        return self._result.dtype


class DropoutDescriptor(Classic, kind="Dropout", getters=["cudnnGetDropoutDescriptor"]):
    """Dropout with probability `p`.

    `states` is the address of `states_size` bytes on the device, at least as many as
    ``cudnnDropoutGetStatesSize`` says. They are seeded on the handle's stream, and the caller
    keeps them alive.
    """

    p = Field[float]("dropout")
    states = Field[int | None]("states")
    seed = Field[int]("seed")

    def __init__(
        self, handle: int, p: float, states: int | None, states_size: int, *, seed: int = 0
    ) -> None:
        super().__init__()
        self._handle = handle
        call("cudnnSetDropoutDescriptor", self, handle, p, states, states_size, seed)

    def _request(self) -> tuple[object, ...]:
        return (self._handle,)


class RNNDescriptor(Classic, kind="RNN", getters=["cudnnGetRNNDescriptor_v8"]):
    """A recurrent network of ``"relu"``, ``"tanh"``, ``"lstm"`` or ``"gru"`` cells.

    `bias` is ``"double"``, ``"single_inp"``, ``"single_rec"`` or ``"no"``. `output_size`, if less
    than `hidden_size`, projects an LSTM's state. `padded` allows the unpacked data layouts.
    `algorithm` is ``"standard"``, ``"persist_static"``, ``"persist_static_small_h"`` or
    ``"persist_dynamic"``. `compute` defaults to float64 for float64, else float32.
    """

    cell = Field[str]("cellMode")
    input_size = Field[int]("inputSize")
    hidden_size = Field[int]("hiddenSize")
    output_size = Field[int]("projSize")
    layers = Field[int]("numLayers")
    bidirectional = Field("dirMode", bool)
    bias = Field[str]("biasMode")
    skip_input = Field("inputMode", bool)
    padded = Field("auxFlags", bool)
    dtype = Field[str]("dataType")
    compute = Field[str]("mathPrec")
    math = Field[str]("mathType")
    algorithm = Field[str]("algo")

    def __init__(
        self,
        cell: Choice,
        input_size: int,
        hidden_size: int,
        *,
        output_size: int | None = None,
        layers: int = 1,
        bidirectional: bool = False,
        bias: Choice = "double",
        skip_input: bool = False,
        padded: bool = True,
        dtype: _DType = "float32",
        compute: _DType | None = None,
        math: Choice = "default",
        algorithm: Choice = "standard",
        dropout: DropoutDescriptor | None = None,
    ) -> None:
        super().__init__()
        if compute is None:
            is_double = TensorDescriptor((1, 1, 1), dtype).dtype == "float64"
            compute = "float64" if is_double else "float32"
        call(
            "cudnnSetRNNDescriptor_v8",
            self,
            *(algorithm, cell, bias, bidirectional, skip_input),
            *(dtype, compute, math),
            *(input_size, hidden_size, output_size or hidden_size, layers),
            dropout,
            api.CUDNN_RNN_PADDED_IO_ENABLED if padded else api.CUDNN_RNN_PADDED_IO_DISABLED,
        )
        if isinstance(dropout, DropoutDescriptor):
            self._point_to("dropout", [dropout])


class RNNDataDescriptor(Classic, kind="RNNData", getters=["cudnnGetRNNDataDescriptor"]):
    """Sequences of `lengths` vectors, each of `size` elements.

    `layout` is ``"seq_major_unpacked"``, ``"batch_major_unpacked"`` or ``"seq_major_packed"``.
    The first two are padded to `steps`, by default the longest length, with `fill` in outputs.
    """

    lengths = Field[Shape]("seqLengthArray")
    size = Field[int]("vectorSize")
    dtype = Field[str]("dataType")
    steps = Field[int]("maxSeqLength")
    layout = Field[str]("layout")

    def __init__(
        self,
        lengths: Sequence[int],
        size: int,
        dtype: _DType = "float32",
        *,
        steps: int | None = None,
        layout: Choice = "seq_major_unpacked",
        fill: float | None = 0,
    ) -> None:
        super().__init__()
        sizes = (max(lengths, default=0) if steps is None else steps, len(lengths), size)
        call("cudnnSetRNNDataDescriptor", self, dtype, layout, *sizes, lengths, fill)

    def _request(self) -> tuple[object, ...]:
        fill = (ctypes.c_double * 1)()
        return invoke("cudnnGetRNNDataDescriptor", (self, 0, fill)).batchSize, fill


class CTCLossDescriptor(Classic, kind="CTCLoss", getters=["cudnnGetCTCLossDescriptor_v9"]):
    """The CTC loss, of logits if `softmax`, else of probabilities.

    For a target that no alignment reaches, `gradients` is ``"zero_oob_gradients"``, or
    ``"skip_oob_gradients"`` to leave the buffer as it was.
    """

    compute = Field[str]("compType")
    softmax = Field("normMode", bool)
    gradients = Field[str]("ctcGradMode")
    max_label_length = Field[int]("maxLabelLength")

    def __init__(
        self,
        *,
        compute: _DType = "float32",
        softmax: bool = True,
        gradients: Choice = "zero_oob_gradients",
        max_label_length: int = 255,
    ) -> None:
        super().__init__()
        call("cudnnSetCTCLossDescriptor_v9", self, compute, softmax, gradients, max_label_length)
