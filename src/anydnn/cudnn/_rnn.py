"""Recurrent networks, through the v8 calls: the graph API has no operation for them."""

from collections.abc import Sequence
from typing import NamedTuple

from anydnn import cudnn
from anydnn.cudnn import api
from anydnn.cudnn._handles import handle, planning_handle
from anydnn.cudnn._plan import declining

Algorithm = api.cudnnRNNAlgo_t

_INFERENCE = api.cudnnForwardMode_t.CUDNN_FWD_MODE_INFERENCE
_TRAINING = api.cudnnForwardMode_t.CUDNN_FWD_MODE_TRAINING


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


class Sequences(NamedTuple):
    """The descriptors of the input and the output, which hold the lengths."""

    x: "cudnn.RNNDataDescriptor"
    y: "cudnn.RNNDataDescriptor"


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
        self._device, self._dtype, self._steps = device, dtype, steps
        directions, state_size = 1 + bidirectional, projection or hidden_size
        self._widths = (input_size, directions * state_size)
        self._layout = "seq_major_unpacked" if padded else "seq_major_packed"
        with declining():
            self._network = cudnn.RNNDescriptor(
                cell,
                input_size,
                hidden_size,
                output_size=state_size,
                layers=layers,
                bidirectional=bidirectional,
                bias="double" if bias else "no",
                skip_input=skip_input,
                padded=padded,
                dtype=dtype,
                math=_math(dtype, tf32),
                algorithm=algorithm,
            )
            self._h = cudnn.TensorDescriptor((layers * directions, batch, state_size), dtype)
            self._c = cudnn.TensorDescriptor((layers * directions, batch, hidden_size), dtype)
            self.whole = self.sequences([steps] * batch)
            """Every sequence at its full length, which also needs the most memory."""
            self.weight_size: int = cudnn.call(
                "cudnnGetRNNWeightSpaceSize", planning_handle(device), self._network
            )
            self.training_workspace_size, self.reserve_size = self._sizes(_TRAINING)
            self.inference_workspace_size, _ = self._sizes(_INFERENCE)

    def sequences(self, lengths: Sequence[int]) -> Sequences:
        x, y = (
            cudnn.RNNDataDescriptor(
                lengths, width, self._dtype, steps=self._steps, layout=self._layout
            )
            for width in self._widths
        )
        return Sequences(x, y)

    def offsets(self, sweep: int, index: int) -> tuple[int | None, int | None]:
        """Where a gate's matrix and its bias start in the weights, in bytes, if it has them."""
        base = 1 << 32  # only added to
        matrix, bias = cudnn.call(
            "cudnnGetRNNWeightParams",
            planning_handle(self._device),
            self._network,
            *(sweep, self.weight_size, base, index),
            *(cudnn.TensorDescriptor.empty(), cudnn.TensorDescriptor.empty()),
        )
        return matrix and matrix - base, bias and bias - base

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

    def _sizes(self, mode: api.cudnnForwardMode_t) -> tuple[int, int]:
        workspace, reserve = cudnn.call(
            "cudnnGetRNNTempSpaceSizes",
            *(planning_handle(self._device), self._network, mode, self.whole.x),
        )
        return workspace, reserve


def _math(dtype: str, tf32: bool) -> str:
    if dtype in ("float16", "bfloat16"):
        return "tensor_op"
    return "fma" if dtype == "float32" and not tf32 else "default"
