"""The weights of a recurrent network."""

import re
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, Literal

import numpy as np

from anydnn.arrays import dtypes, tracers
from anydnn.arrays.host import LiveData
from anydnn.arrays.indexing import Steps
from anydnn.arrays.operands import LIBRARIES, Reading, prefixed
from anydnn.cuda.device import CPU, parse
from anydnn.errors import ArgumentError, DTypeError, OutOfMemoryError
from anydnn.graph.bundles import Unpacked
from anydnn.graph.traced import Traced
from anydnn.ops.concat import concat
from anydnn.ops.random import Rng, key
from anydnn.ops.transfer import to_device
from anydnn.problems import checks
from anydnn.problems.network import GATES, Block, Network
from anydnn.problems.problem import Tensor
from anydnn.runtime.operands import Operands

CellName = Literal["relu", "tanh", "lstm", "gru"]


class RNNWeights:
    """The sizes of a recurrent network, and all its weights in one array, for `rnn`.

    `flat` holds the matrices of each layer and direction in turn, ``weight_ih``, ``weight_hh``
    and ``weight_hr``, and after them the biases of each, ``bias_ih`` and ``bias_hh``. They are
    row-major, with PyTorch's shapes, and there are no gaps. It is so on every device.

    Parameters
    ----------
    cell : "relu", "tanh", "lstm" or "gru"
    input_size, hidden_size, layers : int
    bidirectional : bool
    bias : bool
        Whether each gate has its two biases.
    projection : int
        If not 0, the size to which an LSTM projects its state and its output.
    skip_input : bool
        The first layer has no input matrices, and adds the input itself to each gate.
    dtype : dtype or its name
    device : "cpu", "cuda" or "cuda:N"
        `flat` is a NumPy array on the CPU and an `Array` on a GPU; see `with_flat` for others.
    rng : int or Generator, optional
        Values start uniform within ``1 / sqrt(hidden_size)`` of zero, as PyTorch's do.

    Examples
    --------
    >>> weights = dnn.RNNWeights("lstm", 3, 2, rng=0)
    >>> weights.flat.shape, weights.matrix(0, 1).shape
    ((56,), (2, 3))
    >>> weights.bias(0, 1)[...] = 1
    >>> weights.state_dict()["bias_ih_l0"][2:4]
    array([1., 1.], dtype=float32)
    """

    __slots__ = ("_flat", "_network")

    def __init__(
        self,
        cell: CellName,
        input_size: int,
        hidden_size: int,
        *,
        layers: int = 1,
        bidirectional: bool = False,
        bias: bool = True,
        projection: int = 0,
        skip_input: bool = False,
        dtype: object = "float32",
        device: object = "cpu",
        rng: Rng = None,
    ) -> None:
        try:
            self._network = network = Network.parse(
                cell, input_size, hidden_size, layers, bidirectional, bias, projection, skip_input
            )
            kind, place = _floating(dtype), parse(device)
            seed = key(rng)
        except (ArgumentError, DTypeError) as error:
            raise prefixed(error, "RNNWeights: ") from None
        for home, itemsize in (place, kind.itemsize), (CPU, 8):  # values are drawn in float64
            if not home.could_hold(network.size * itemsize):
                raise OutOfMemoryError(network.size * itemsize, str(home))
        if isinstance(seed, LiveData):
            seed.settle()
        bound = network.hidden_size**-0.5
        values = np.random.default_rng(seed.values).uniform(-bound, bound, network.size)
        self._flat = to_device(values.astype(kind), place)
        tracers.register_tree(RNNWeights)

    @property
    def flat(self) -> Any:
        """The one array. Write into it, or use `with_flat`."""
        return self._flat

    @property
    def cell(self) -> str:
        return self._network.cell

    @property
    def input_size(self) -> int:
        return self._network.input_size

    @property
    def hidden_size(self) -> int:
        return self._network.hidden_size

    @property
    def layers(self) -> int:
        return self._network.layers

    @property
    def bidirectional(self) -> bool:
        return self._network.bidirectional

    @property
    def projection(self) -> int:
        return self._network.projection

    @property
    def skip_input(self) -> bool:
        return self._network.skip_input

    def __repr__(self) -> str:
        sizes = ", ".join(f"{name}={value!r}" for name, value in asdict(self._network).items())
        if not hasattr(self._flat, "dtype"):  # JAX's tree functions put anything in its place
            return f"<RNNWeights {sizes}, flat={self._flat!r}>"
        return f"<RNNWeights {sizes}, dtype={self._flat.dtype}>"

    def matrix(self, layer: int, index: int) -> Any:
        """A writable view of one gate's matrix, shaped (hidden_size, inputs).

        Parameters
        ----------
        layer : int
            With two directions, ``2 * layer + direction``.
        index : int
            The gates' matrices on the input come first, then those on the state. An LSTM's gates
            are input, forget, new and output, and its projection is 8. A GRU's are reset, update
            and new.
        """
        return self._gate("matrix", "weight", layer, index)

    def bias(self, layer: int, index: int) -> Any:
        """A writable view of one gate's bias, numbered as for `matrix`."""
        return self._gate("bias", "bias", layer, index)

    def state_dict(self) -> dict[str, Any]:
        """Writable views of `flat`, with the names, shapes and order of PyTorch's modules."""
        return {name: self._view(block) for name, block in self._blocks().items()}

    @classmethod
    def from_state_dict(cls, cell: CellName, tensors: Mapping[str, Any]) -> "RNNWeights":
        """A copy of the weights of PyTorch's ``RNN``, ``LSTM`` or ``GRU``, or of `state_dict`.

        The sizes follow from the names and shapes. `flat` has the library, dtype and device of
        `tensors`.
        """
        try:
            if not isinstance(tensors, Mapping):
                raise DTypeError(f"tensors must be a dict; got {type(tensors).__name__}")
            tensors = {name: array for name, array in tensors.items() if array is not None}
            described = _described(tensors) if tensors else {}
            network = _inferred(checks.choice("cell", cell, GATES), described)
            shapes = {network.name(*place): b.shape for place, b in network.blocks.items()}
            if shapes.keys() != tensors.keys():
                raise ArgumentError(
                    f"tensors lacks {[name for name in shapes if name not in tensors]}, and should "
                    f"not have {[name for name in tensors if name not in shapes]}"
                )
            for name, shape in shapes.items():
                checks.shaped(name, described[name], shape, f"as cell is {cell!r}")
            checks.floats(**described)
        except (ArgumentError, DTypeError) as error:
            raise prefixed(error, "RNNWeights.from_state_dict: ") from None
        return weights_over(network, concat([tensors[name].reshape(-1) for name in shapes], axis=0))

    def with_flat(self, flat: object) -> "RNNWeights":
        """Weights of the same sizes over `flat`, which is not copied.

        It may be an array of any library, floating-point dtype and device.
        """
        try:
            if flat is None:
                raise DTypeError("flat must be an array; got None")
            tensor = _described({"flat": LIBRARIES[type(flat)].borrowed(flat)})["flat"]
            checks.floats(flat=tensor)
            checks.shaped("flat", tensor, (self._network.size,), "a value for each weight")
        except (ArgumentError, DTypeError) as error:
            raise prefixed(error, "RNNWeights.with_flat: ") from None
        return weights_over(self._network, flat)

    def to(self, device: object) -> "RNNWeights":
        """The weights on that device, with `flat` moved as by `to_device`."""
        return weights_over(self._network, to_device(self._flat, device))

    def _unpacked(self, name: str) -> Unpacked:
        network = self._network
        return Unpacked({name: self._flat}, network, lambda arrays: weights_over(network, *arrays))

    def tree_flatten(self) -> tuple[tuple[Any], Network]:
        """For JAX, to which the weights are a pytree with `flat` as its one leaf."""
        return (self._flat,), self._network

    @classmethod
    def tree_unflatten(cls, network: Network, leaves: tuple[Any]) -> "RNNWeights":
        """The inverse of `tree_flatten`."""
        return weights_over(network, *leaves)

    def _steps(self) -> dict[str, Steps]:
        """From `flat` to each entry of `state_dict`."""
        return {
            name: (("slice", 0, block.start, block.stop, 1), ("reshape", block.shape))
            for name, block in self._blocks().items()
        }

    def _blocks(self) -> dict[str, Block]:
        blocks = sorted(self._network.blocks.items(), key=lambda item: _rank(*item[0]))
        return {self._network.name(*place): block for place, block in blocks}

    def _gate(self, method: str, kind: str, layer: int, index: int) -> Any:
        network = self._network
        count = 2 * network.gates + bool(network.projection and kind == "weight")
        try:
            for name, value, stop in ("layer", layer, network.sweeps), ("index", index, count):
                if not 0 <= checks.integer(name, value) < stop:
                    raise ArgumentError(f"{name} must lie in [0, {stop}); got {value}")
            block = network.gate(kind, int(layer), int(index))
            if block is None:
                why = "bias=False" if kind == "bias" else "skip_input=True"
                raise ArgumentError(f"layer {layer} has none at index {index}, as {why}")
        except ArgumentError as error:
            raise prefixed(error, f"RNNWeights.{method}: ") from None
        return self._view(block)

    def _view(self, block: Block) -> Any:
        return self._flat[block.start : block.stop].reshape(block.shape)


def weights_over(network: Network, flat: object) -> RNNWeights:
    tracers.register_tree(RNNWeights)
    weights = RNNWeights.__new__(RNNWeights)
    weights._network, weights._flat = network, flat
    return weights


def _floating(dtype: object) -> dtypes.DType:
    try:
        if (found := dtypes.parse(dtype)) in dtypes.FLOATS:
            return found
    except DTypeError:
        pass
    raise DTypeError(f"dtype must be float16, bfloat16, float32 or float64; got {dtype!r}")


def _described(arrays: Mapping[str, Any]) -> dict[str, Tensor]:
    real = [a._operand().array if isinstance(a, Traced) else a for a in arrays.values()]
    return Operands.describe(Reading(tracers.outlined(real), list(arrays))).tensors


def _rank(name: str, sweep: int) -> tuple[int, bool]:
    """PyTorch lists a sweep's biases before its projection."""
    return sweep, name == "weight_hr"


def _inferred(cell: str, tensors: Mapping[str, Tensor]) -> Network:
    shapes = {name: tensor.shape for name, tensor in tensors.items() if tensor.ndim == 2}
    if "weight_hh_l0" not in shapes:
        raise ArgumentError(
            f"tensors must have a matrix called 'weight_hh_l0', with no prefix; got {list(tensors)}"
        )
    rows, state_size = shapes["weight_hh_l0"]
    is_projected = "weight_hr_l0" in shapes
    hidden_size = shapes["weight_hr_l0"][1] if is_projected else state_size
    if rows != GATES[cell] * hidden_size:
        raise ArgumentError(
            f"weight_hh_l0 has {rows} rows, but cell={cell!r} has {GATES[cell]} gates of "
            f"{hidden_size}"
        )
    return Network.parse(
        cell,
        shapes.get("weight_ih_l0", (rows, hidden_size))[1],
        hidden_size,
        layers=sum(bool(re.fullmatch(r"weight_hh_l\d+", str(name))) for name in tensors),
        bidirectional="weight_hh_l0_reverse" in tensors,
        bias="bias_hh_l0" in tensors,
        projection=state_size if is_projected else 0,
        skip_input="weight_ih_l0" not in tensors,
    )
