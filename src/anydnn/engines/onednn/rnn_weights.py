"""Between a layer's part of `RNNWeights.flat` and oneDNN's weights.

Those are shaped (1, directions, inputs, gates, hidden), and the bias lacks the axis of the inputs.
There is one bias for each gate, the sum of our two; a GRU has a fourth, for the state's term in n.
"""

from collections.abc import Mapping
from functools import partial

import numpy as np

from anydnn.arrays.view import Shape
from anydnn.engines.onednn.api import Arg
from anydnn.engines.onednn.pipeline import Pipeline, reshaped
from anydnn.problems.network import Network
from anydnn.problems.problem import Tensor

_MATRICES = {Arg.WEIGHTS: "weight_ih", Arg.WEIGHTS_ITER: "weight_hh"}
_AS_OURS = (0, 1, 3, 4, 2)
"""The memory order of our matrices, which have a row for each output."""
_GRU_GATES = {
    "weight_ih": [1, 0, 2],
    "weight_hh": [1, 0, 2],
    "bias_ih": [1, 0, 2],
    "bias_hh": [1, 0, 3],
}
"""Where oneDNN has each of our gates. In the other cells the order is the same."""


def shapes(layer: Network) -> dict[Arg, Shape]:
    outer, gates, hidden = (1, layer.directions), layer.gates, layer.hidden_size
    return {
        Arg.WEIGHTS: (*outer, layer.input_size, gates, hidden),
        Arg.WEIGHTS_ITER: (*outer, hidden, gates, hidden),
        Arg.BIAS: (*outer, gates + (layer.cell == "gru"), hidden),
    }


def gathered(steps: Pipeline, whole: Network, index: int, flat: Tensor) -> dict[Arg, Tensor]:
    views = _views(whole, index, flat)
    found = {Arg.BIAS: steps.filled(shapes(whole.layer(index))[Arg.BIAS])}
    for name, view in views.items():
        gates = _gates(whole, name)
        if name not in _MATRICES.values():
            steps.numpy(partial(_add, gates), view, found[Arg.BIAS])
        elif whole.cell == "gru" or not view.is_packed():
            views[name] = Tensor.empty(view.shape, view.dtype, _AS_OURS)
            steps.numpy(partial(_put, gates), view, views[name])
    return found | {role: views[name] for role, name in _MATRICES.items()}


def zeros(steps: Pipeline, layer: Network) -> dict[Arg, Tensor]:
    """For the gradients, to which oneDNN adds. It transposes them faster than NumPy would."""
    return {
        Arg[f"DIFF_{role.name}"]: steps.filled(shape, 0, _AS_OURS if role in _MATRICES else None)
        for role, shape in shapes(layer).items()
    }


def scatter(
    steps: Pipeline, whole: Network, index: int, gradients: Mapping[Arg, Tensor], flat: Tensor
) -> None:
    roles = {name: Arg[f"DIFF_{role.name}"] for role, name in _MATRICES.items()}
    for name, view in _views(whole, index, flat).items():
        theirs = gradients[roles.get(name, Arg.DIFF_BIAS)]
        steps.numpy(partial(_take, _gates(whole, name)), view, theirs)


def _views(whole: Network, index: int, flat: Tensor) -> dict[str, Tensor]:
    """Our blocks, with oneDNN's axes."""
    views, outer = {}, (1, whole.directions, whole.gates, whole.hidden_size)
    for name, block in whole.views(flat, index).items():
        view = reshaped(block, *outer, *block.shape[2:])
        views[name] = view.moveaxis(4, 2) if view.ndim == 5 else view
    return views


def _gates(network: Network, name: str) -> list[int]:
    return _GRU_GATES[name] if network.cell == "gru" else list(range(network.gates))


def _add(gates: list[int], ours: np.ndarray, theirs: np.ndarray) -> None:
    theirs[..., gates, :] += ours


def _put(gates: list[int], ours: np.ndarray, theirs: np.ndarray) -> None:
    for gate, place in enumerate(gates):
        theirs[..., place, :] = ours[..., gate, :]


def _take(gates: list[int], ours: np.ndarray, theirs: np.ndarray) -> None:
    for gate, place in enumerate(gates):
        ours[..., gate, :] = theirs[..., place, :]
