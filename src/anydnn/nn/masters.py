"""The float32 values of 16-bit parameters, before rounding.

They belong to the parameter's array and last as long as it does, so every optimizer and `EMA` of
a model finds the same ones. Values that were rounded before any optimizer trained the parameter
wait on the host. An element of a master holds only while it rounds to the parameter's, so nothing
has to know when something else writes the parameter.
"""

import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np

import anydnn as dnn
from anydnn.arrays import dtypes
from anydnn.arrays.indexing import Steps
from anydnn.cuda.device import CPU
from anydnn.nn.storage import Place, array_at, describe, overwrite, placed


@dataclass
class _Master:
    live: Any = None
    """On the parameter's device, where optimizers update it."""
    waiting: np.ndarray | None = None
    """Newer values. They replace `live` only once that is needed, so that loading other weights
    for an evaluation, and then the old ones again, loses nothing."""


_by_array: dict[int, dict[Steps, _Master]] = {}
changes = 0
"""How often a master has been made, given values or dropped."""


def is_needed(place: Place) -> bool:
    return bool(place[0].dtype.itemsize == 2)


def remember(name: str, place: Place, values: Any, always: bool = False) -> None:
    """Note what a parameter has just been rounded from, if that lost anything or `always`."""
    if not is_needed(place):
        return
    wide = placed(name, values, CPU, dtypes.FLOAT32)
    with np.errstate(invalid="ignore", over="ignore"):
        is_lossless = np.array_equal(wide.astype(describe(place[0])[0].dtype), wide)
    own = _changed(place)
    own.waiting = wide if not is_lossless or (always and own.live is not None) else None


def forget(array: Any) -> None:
    global changes
    _by_array.get(id(array), {}).clear()
    changes += 1


def live(place: Place) -> Any:
    """The master that optimizers update, brought up to date, or None."""
    own = _found(place)
    if own.live is not None and own.waiting is not None:
        overwrite({"a master": own.live}, {"a master": own.waiting})
        own.waiting = None
    return own.live


def stored(place: Place) -> Any:
    """The master, wherever it is, or None."""
    found = live(place)
    return _found(place).waiting if found is None else found


def exact(name: str, place: Place) -> np.ndarray:
    """A parameter's most exact values, as a copy on the host in the dtype of arithmetic."""
    parameter, master = array_at(place), stored(place)
    dtype = describe(parameter, name)[0].dtype
    values = placed(name, parameter, CPU, dtypes.accumulator(dtype))
    return values if master is None else merged(dnn.to_numpy(master), values, dtype)


def merged(master: np.ndarray, values: np.ndarray, dtype: dtypes.DType) -> np.ndarray:
    """The master where it rounds to `values` in `dtype`, and those values elsewhere."""
    with np.errstate(invalid="ignore", over="ignore"):
        return np.where(master.astype(dtype) == values, master, values.astype(master.dtype))


def claim(name: str, place: Place, held: Any) -> Any:
    """`live`, for an optimizer. If there is none, the one that it has `held` or else a new one."""
    if _found(place).live is None:
        if held is None:
            view, device = describe(array_at(place), name)
            held = placed(name, exact(name, place), device, dtypes.FLOAT32, view.order)
            _changed(place).waiting = None
        _changed(place).live = held
    return live(place)


def _found(place: Place) -> _Master:
    array, steps = place
    return _by_array.get(id(array), {}).get(steps) or _Master()


def _changed(place: Place) -> _Master:
    global changes
    array, steps = place
    if id(array) not in _by_array:
        weakref.finalize(array, _by_array.pop, id(array))
        _by_array[id(array)] = {}
    changes += 1
    return _by_array[id(array)].setdefault(steps, _Master())
