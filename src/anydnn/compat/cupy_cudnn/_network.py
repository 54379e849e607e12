"""The descriptor of a recurrent network, and where its gates lie in the packed weights."""

from anydnn import cudnn
from anydnn.compat.cupy_cudnn._arguments import Array, array, meaning
from anydnn.compat.cupy_cudnn._descriptors import Descriptor, holding
from anydnn.cudnn.api import cudnnDirectionMode_t as Direction
from anydnn.cudnn.api import cudnnRNNMode_t as Mode
from anydnn.errors import ArgumentError
from anydnn.problems import checks
from anydnn.problems.network import Network

_CELLS = {
    Mode.CUDNN_RNN_RELU: "relu",
    Mode.CUDNN_RNN_TANH: "tanh",
    Mode.CUDNN_LSTM: "lstm",
    Mode.CUDNN_GRU: "gru",
}
_IS_BIDIRECTIONAL = {Direction.CUDNN_UNIDIRECTIONAL: False, Direction.CUDNN_BIDIRECTIONAL: True}


def network(
    mode: int, direction: int, inputs: int, hidden: int, layers: int, skip_input: bool = False
) -> Network:
    cell = meaning("rnn_mode", mode, _CELLS)
    bidirectional = meaning("direction_mode", direction, _IS_BIDIRECTIONAL)
    return Network.parse(cell, inputs, hidden, layers, bidirectional, True, 0, skip_input)


def check_size(sizes: Network, w: Array) -> None:
    if w.size != sizes.size:
        raise ArgumentError(f"w must have {sizes.size} values for {sizes}; got shape {w.shape}")


def create_rnn_descriptor(
    hidden_size: int,
    num_layers: int,
    dropout_desc: Descriptor | None,
    input_mode: int,
    direction: int,
    mode: int,
    data_type: int,
    algo: int | None = None,
) -> Descriptor:
    """A ``cudnnRNNDescriptor_t``. Its input size is `hidden_size` until it meets an ``x_desc``."""
    made = cudnn.RNNDescriptor(
        mode,
        hidden_size,
        hidden_size,
        layers=num_layers,
        bidirectional=meaning("direction", direction, _IS_BIDIRECTIONAL),
        skip_input=checks.flag("input_mode", input_mode),
        dtype=data_type,
        algorithm=algo or 0,
        dropout=dropout_desc and dropout_desc.value,  # type: ignore[arg-type]
    )
    return holding(made, dropout_desc)


def described(rnn_desc: int, x_desc: int) -> Network:
    """The network of two raw descriptors. The first learns its input size from the second."""
    inputs = cudnn.call("cudnnGetTensorNdDescriptor", x_desc, cudnn.api.CUDNN_DIM_MAX).dimA[1]
    was = cudnn.call("cudnnGetRNNDescriptor_v8", rnn_desc)
    sizes = network(was.cellMode, was.dirMode, inputs, was.hiddenSize, was.numLayers, was.inputMode)
    cudnn.call("cudnnSetRNNDescriptor_v8", rnn_desc, *was._replace(inputSize=inputs))
    return sizes


def get_rnn_lin_layer_matrix_params(
    handle: int | None,
    rnn_desc: Descriptor,
    layer: int,
    x_desc: Descriptor,
    w_desc: Descriptor,
    w: Array,
    lin_layer_id: int,
) -> Array:
    """A writable view ``w[start:stop]`` of one gate's matrix, empty if the input is skipped.

    `layer` and `lin_layer_id` count as in `anydnn.RNNWeights.matrix`. `x_desc` describes one step,
    of shape (N, features, 1).
    """
    return _gate("weight", described(rnn_desc.value, x_desc.value), layer, lin_layer_id, w)


def get_rnn_lin_layer_bias_params(
    handle: int | None,
    rnn_desc: Descriptor,
    layer: int,
    x_desc: Descriptor,
    w_desc: Descriptor,
    w: Array,
    lin_layer_id: int,
) -> Array:
    """As `get_rnn_lin_layer_matrix_params`, for the gate's bias."""
    return _gate("bias", described(rnn_desc.value, x_desc.value), layer, lin_layer_id, w)


def _gate(kind: str, sizes: Network, layer: int, index: int, w: Array) -> Array:
    check_size(sizes, array("w", w))
    if len(w) != w.size:
        raise ArgumentError(f"w must have shape ({w.size},) or ({w.size}, 1, 1); got {w.shape}")
    for name, value, stop in (
        ("layer", layer, sizes.sweeps),
        ("lin_layer_id", index, 2 * sizes.gates),
    ):
        if not 0 <= checks.integer(name, value) < stop:
            raise ArgumentError(f"{name} must lie in [0, {stop}); got {value}")
    block = sizes.gate(kind, int(layer), int(index))
    return w[block.start : block.stop] if block else w[:0]
