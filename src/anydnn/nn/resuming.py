"""An optimizer's state as the tensors of a checkpoint, and back."""

from typing import Any

import numpy as np

import anydnn as dnn
from anydnn.arrays.indexing import shape_after
from anydnn.errors import ArgumentError
from anydnn.nn.files import Tensors
from anydnn.nn.optimizers import Optimizer
from anydnn.problems.update import COUNTS, FIRST_SCALE

PREFIX = "optimizer/"


def saved(optimizer: Optimizer) -> dict[str, Any]:
    trained, state, method = optimizer._refresh().arrays, optimizer._state, optimizer._method
    steps = dnn.to_numpy(state["steps"]).astype(np.int64)
    summed = dnn.to_numpy(state["summed"]).astype(np.int64) if "summed" in state else steps * 0
    found: dict[str, Any] = {"lr": optimizer._lr}
    for index, (name, place) in enumerate(optimizer._places().items()):
        if name in trained or steps[index] or summed[index]:
            keys = [f"{role}/{name}" for role in optimizer._roles(place)]
            found |= {f"step/{name}": steps[index, ...]} | {key: state[key] for key in keys}
        if summed[index]:
            found |= {f"summed/{name}": summed[index, ...], f"sum/{name}": state[f"sum/{name}"]}
    if "summed" in state or "scale" in state:
        counts = [*dnn.to_numpy(state["counts"]), method.accumulate]
        for name, count in zip((*COUNTS, "accumulate"), counts, strict=True):
            found[name] = np.array(count, np.int64)
    if "scale" in state:
        found["loss_scale"] = state["scale"]
    return {PREFIX + name: array for name, array in found.items()}


class Resumed:
    """The loading of an optimizer: what to check, then what to write, and then `finish`.

    Parameters
    ----------
    tensors : dict
        The file's.
    trained : dict
        From the optimizer's name for each parameter to the model's.
    groups : list
        The file's.
    has_frozen : bool
        Whether parameters may lack state.

    Attributes
    ----------
    expected : dict
        An array of the right shape and kind for each tensor that the file must have.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        tensors: Tensors,
        trained: dict[str, str],
        groups: list[Any],
        has_frozen: bool,
    ) -> None:
        self._optimizer, self._places, method = optimizer, optimizer._places(), optimizer._method
        self._groups = tuple((p, tuple(own.items())) for p, own in groups) or optimizer._groups
        self._settings = optimizer._resolved(method.kind, self._groups)
        self._new: dict[str, Any] = {}
        count, real = np.empty((), np.int64), np.empty(())
        expected: dict[str, np.ndarray] = {"lr": real}
        for name, (array, steps) in self._places.items():
            like = np.empty(shape_after(tuple(array.shape), steps), np.float32)
            if PREFIX + f"step/{name}" in tensors or not has_frozen:
                expected[f"step/{name}"] = count
                expected |= {f"{m}/{name}": like for m in optimizer._moments[: method.moments]}
            if PREFIX + f"sum/{name}" in tensors:
                expected |= {f"summed/{name}": count, f"sum/{name}": like}
            if PREFIX + f"master/{name}" in tensors:
                expected[f"master/{name}"] = like
        if PREFIX + "accumulate" in tensors:
            expected |= dict.fromkeys((*COUNTS, "accumulate"), count)
        if PREFIX + "loss_scale" in tensors:
            expected["loss_scale"] = real
        self.expected = {PREFIX + name: like for name, like in expected.items()}
        self._trained = trained

    def with_state(
        self, targets: dict[str, Any], tensors: Tensors
    ) -> tuple[dict[str, Any], Tensors]:
        """These, and the optimizer's arrays with their new values. `tensors` has been checked."""
        optimizer, tensors = self._optimizer, dict(tensors)
        own = {n.removeprefix(PREFIX): t for n, t in tensors.items() if n.startswith(PREFIX)}
        self._refuse_other_sums(own)
        for name, place in self._places.items():
            whole, master = self._trained[name], own.get(f"master/{name}")
            if "master" in optimizer._roles(place):
                own.setdefault(f"master/{name}", tensors[whole])
            elif master is not None:  # training goes on in a wider dtype
                tensors[whole] = _merged(master, tensors[whole])
            if f"step/{name}" in own:
                self._new |= optimizer._lacking(name, place)
        for key, role in ("steps", "step"), ("summed", "summed"):
            own[key] = np.array([own.get(f"{role}/{name}", 0) for name in self._places], np.int64)
        own.setdefault("has_updated", np.array(own["steps"].any()))
        own["counts"] = np.array([own.get(name, 0) for name in COUNTS], np.int64)
        own["scale"] = own.get("loss_scale", np.array(FIRST_SCALE))
        state = {"lr": optimizer._lr} | optimizer._state | self._new
        for key, array in state.items():
            zeros = np.broadcast_to(np.float32(0), array.shape)
            tensors[PREFIX + key] = own.get(key, zeros)
        return targets | {PREFIX + key: array for key, array in state.items()}, tensors

    def finish(self) -> None:
        """Once the arrays have been written, and the layers frozen."""
        optimizer = self._optimizer
        optimizer._state |= self._new
        has_changed = self._settings != optimizer._settings
        optimizer._groups, optimizer._settings = self._groups, self._settings
        if has_changed:  # its programs have the old ones
            optimizer._held = None
            optimizer._refresh()

    def _refuse_other_sums(self, own: Tensors) -> None:
        """Between two accumulations, an optimizer may go on with another length or scaling."""
        then = int(own.get("accumulate", 1)), "loss_scale" in own
        now = self._optimizer._method.accumulate, "scale" in self._optimizer._state
        if own.get("accumulated", 0) and then != now:
            raise ArgumentError(
                f"it was saved in the middle of an accumulation, so the optimizer needs "
                f"accumulate={then[0]} and loss_scale={'dynamic' if then[1] else None!r}"
            )


def _merged(master: np.ndarray, rounded: np.ndarray) -> np.ndarray:
    """The master where it rounds to the parameter's values, and those values elsewhere."""
    with np.errstate(invalid="ignore", over="ignore"):
        is_current = master.astype(rounded.dtype) == rounded
        return np.where(is_current, master, rounded.astype(master.dtype))
