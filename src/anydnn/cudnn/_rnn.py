"""Recurrent networks, through the v8 calls: the graph API has no operation for them."""

import ctypes
import weakref
from collections.abc import Sequence
from typing import NamedTuple

from anydnn.cudnn import api
from anydnn.cudnn._calls import unchecked
from anydnn.cudnn._handles import handle, planning_handle
from anydnn.cudnn._plan import declining
from anydnn.cudnn._tensor import data_type

Algorithm = api.cudnnRNNAlgo_t

_CELLS = {
    "relu": api.cudnnRNNMode_t.CUDNN_RNN_RELU,
    "tanh": api.cudnnRNNMode_t.CUDNN_RNN_TANH,
    "lstm": api.cudnnRNNMode_t.CUDNN_LSTM,
    "gru": api.cudnnRNNMode_t.CUDNN_GRU,
}
_INFERENCE = api.cudnnForwardMode_t.CUDNN_FWD_MODE_INFERENCE
_TRAINING = api.cudnnForwardMode_t.CUDNN_FWD_MODE_TRAINING
_ZERO = ctypes.c_double(0)  # in every dtype


class Addresses(NamedTuple):
    """Of packed arrays. 0 leaves a state out, or its gradient; for `reserve` it means inference."""

    workspace: int
    x: int
    w: int
    y: int
    h0: int = 0
    c0: int = 0
    h: int = 0
    c: int = 0
    dy: int = 0
    dh: int = 0
    dc: int = 0
    dx: int = 0
    dw: int = 0
    dh0: int = 0
    dc0: int = 0
    reserve: int = 0


class _Owned:
    """A descriptor of the C API that lasts as long as this object."""

    def __init__(self, kind: str) -> None:
        address = ctypes.c_void_p()
        getattr(api, f"cudnnCreate{kind}Descriptor")(ctypes.byref(address))
        self.address = address.value or 0
        destroy = unchecked(f"cudnnDestroy{kind}Descriptor")
        weakref.finalize(self, destroy, self.address).atexit = False


class Sequences(NamedTuple):
    """The descriptors of the input and the output, which hold the lengths."""

    x: _Owned
    y: _Owned


class Rnn:
    """One network on `batch` sequences of `steps` steps, or if `padded` of up to so many.

    Any thread may run it. The device must be current, also while it is made.

    Raises
    ------
    UnsupportedError
        If cuDNN declines.
    """

    def __init__(
        self,
        device: int,
        algorithm: Algorithm,
        dtype: str,
        *,
        tf32: bool,
        steps: int,
        batch: int,
        padded: bool,
        cell: str,
        input_size: int,
        hidden_size: int,
        layers: int,
        bidirectional: bool,
        bias: bool,
        projection: int,
        skip_input: bool,
    ) -> None:
        self._device, self._dtype, self._steps = device, data_type(dtype), steps
        directions, state_size = 1 + bidirectional, projection or hidden_size
        self._widths = (input_size, directions * state_size)
        layouts, biases = api.cudnnRNNDataLayout_t, api.cudnnRNNBiasMode_t
        self._layout = (
            layouts.CUDNN_RNN_DATA_LAYOUT_SEQ_MAJOR_UNPACKED
            if padded
            else layouts.CUDNN_RNN_DATA_LAYOUT_SEQ_MAJOR_PACKED
        )
        self._network = _Owned("RNN")
        with declining():
            api.cudnnSetRNNDescriptor_v8(
                self._network.address,
                algorithm,
                _CELLS[cell],
                biases.CUDNN_RNN_DOUBLE_BIAS if bias else biases.CUDNN_RNN_NO_BIAS,
                api.cudnnDirectionMode_t(bidirectional),
                api.cudnnRNNInputMode_t(skip_input),
                self._dtype,
                data_type("float64" if dtype == "float64" else "float32"),
                _math(dtype, tf32),
                input_size,
                hidden_size,
                state_size,
                layers,
                None,
                api.CUDNN_RNN_PADDED_IO_ENABLED if padded else api.CUDNN_RNN_PADDED_IO_DISABLED,
            )
            self._h = self._state(layers * directions, batch, state_size)
            self._c = self._state(layers * directions, batch, hidden_size)
            self.whole = self.sequences([steps] * batch)
            """Every sequence at its full length, which also needs the most memory."""
            size = ctypes.c_size_t()
            api.cudnnGetRNNWeightSpaceSize(
                planning_handle(device), self._network.address, ctypes.byref(size)
            )
            self.weight_size = size.value
            self.training_workspace_size, self.reserve_size = self._sizes(_TRAINING)
            self.inference_workspace_size, _ = self._sizes(_INFERENCE)

    def sequences(self, lengths: Sequence[int]) -> Sequences:
        described = Sequences(_Owned("RNNData"), _Owned("RNNData"))
        array = (ctypes.c_int * len(lengths))(*lengths)
        for data, width in zip(described, self._widths, strict=True):
            sizes = (self._steps, len(lengths), width)
            fill = ctypes.addressof(_ZERO)
            api.cudnnSetRNNDataDescriptor(
                data.address, self._dtype, self._layout, *sizes, array, fill
            )
        return described

    def offsets(self, sweep: int, index: int) -> tuple[int | None, int | None]:
        """Where a gate's matrix and its bias start in the weights, in bytes, if it has them."""
        base = 1 << 32  # only added to
        matrix, bias = ctypes.c_void_p(), ctypes.c_void_p()
        shapes = _Owned("Tensor"), _Owned("Tensor")
        api.cudnnGetRNNWeightParams(
            planning_handle(self._device),
            self._network.address,
            sweep,
            self.weight_size,
            base,
            index,
            shapes[0].address,
            ctypes.byref(matrix),
            shapes[1].address,
            ctypes.byref(bias),
        )
        return matrix.value and matrix.value - base, bias.value and bias.value - base

    def forward(self, at: Addresses, sequences: Sequences, stream: int) -> None:
        api.cudnnRNNForward(
            handle(self._device, stream),
            self._network.address,
            _TRAINING if at.reserve else _INFERENCE,
            None,
            *(sequences.x.address, at.x),
            *(sequences.y.address, at.y),
            *(self._h.address, at.h0, at.h),
            *(self._c.address, at.c0, at.c),
            *(self.weight_size, at.w),
            *self._spaces(at),
        )

    def backward_data(self, at: Addresses, sequences: Sequences, stream: int) -> None:
        """It writes to the reserve."""
        api.cudnnRNNBackwardData_v8(
            handle(self._device, stream),
            self._network.address,
            None,
            *(sequences.y.address, at.y, at.dy),
            *(sequences.x.address, at.dx),
            *(self._h.address, at.h0, at.dh, at.dh0),
            *(self._c.address, at.c0, at.dc, at.dc0),
            *(self.weight_size, at.w),
            *self._spaces(at),
        )

    def backward_weights(self, at: Addresses, sequences: Sequences, stream: int) -> None:
        """Add to `dw`, from the reserve as `backward_data` left it."""
        api.cudnnRNNBackwardWeights_v8(
            handle(self._device, stream),
            self._network.address,
            api.cudnnWgradMode_t.CUDNN_WGRAD_MODE_ADD,
            None,
            *(sequences.x.address, at.x),
            *(self._h.address, at.h0),
            *(sequences.y.address, at.y),
            *(self.weight_size, at.dw),
            *self._spaces(at),
        )

    def _spaces(self, at: Addresses) -> tuple[int, int, int, int]:
        if at.reserve:
            return self.training_workspace_size, at.workspace, self.reserve_size, at.reserve
        return self.inference_workspace_size, at.workspace, 0, 0

    def _state(self, sweeps: int, batch: int, size: int) -> _Owned:
        state, triple = _Owned("Tensor"), ctypes.c_int * 3
        shape, strides = triple(sweeps, batch, size), triple(batch * size, size, 1)
        api.cudnnSetTensorNdDescriptor(state.address, self._dtype, 3, shape, strides)
        return state

    def _sizes(self, mode: api.cudnnForwardMode_t) -> tuple[int, int]:
        workspace, reserve = ctypes.c_size_t(), ctypes.c_size_t()
        api.cudnnGetRNNTempSpaceSizes(
            planning_handle(self._device),
            self._network.address,
            mode,
            self.whole.x.address,
            ctypes.byref(workspace),
            ctypes.byref(reserve),
        )
        return workspace.value, reserve.value


def _math(dtype: str, tf32: bool) -> api.cudnnMathType_t:
    if dtype in ("float16", "bfloat16"):
        return api.cudnnMathType_t.CUDNN_TENSOR_OP_MATH
    if dtype == "float32" and not tf32:
        return api.cudnnMathType_t.CUDNN_FMA_MATH
    return api.cudnnMathType_t.CUDNN_DEFAULT_MATH
