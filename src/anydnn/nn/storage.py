"""The arrays that layers and optimizers own: placing them, and writing other values into them."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

import anydnn as dnn
from anydnn.arrays import dtypes, tracers
from anydnn.arrays.host import LiveData
from anydnn.arrays.indexing import Steps
from anydnn.arrays.operands import Opened, is_array
from anydnn.arrays.view import Order, View, row_major
from anydnn.cuda.device import CPU, Device
from anydnn.errors import ArgumentError
from anydnn.graph.traced import real_view

Place = tuple[Any, Steps]
"""A stored array, and the steps to a view of it."""


def array_at(place: Place) -> Any:
    """Never a traced value."""
    return real_view(*place)[0]


def as_operand(number: Any) -> Any:
    """An array of shape (), such as a rate. One on the host is read again for each replay."""
    if not isinstance(number, np.ndarray):
        return number
    return LiveData(number.item, 1, dtypes.FLOAT64)


def largest(array: Any) -> Any:
    """The greatest of 0 and an array's elements, as Python's number unless JAX traces it."""
    if tracers.are_among({"": array}):
        return array.max(initial=0)
    values = np.asarray(array) if tracers.is_jax_array(array) else dnn.to_numpy(array)
    return values.max(initial=0).item()


def describe(array: Any, name: str = "x") -> tuple[View, Device]:
    opened = Opened.of(name, array)
    return opened.view, opened.device


def placed(
    name: str, array: Any, device: Device, dtype: dtypes.DType, order: Order | None = None
) -> Any:
    """A packed copy of `array`, as a NumPy array or an `Array`."""
    # PyTorch's parameters are only read here, so no gradient is cut off.
    values = dnn.to_numpy(array.detach() if hasattr(array, "detach") else array)
    order = order or row_major(values.ndim)
    with np.errstate(over="ignore", invalid="ignore"):
        copy = values.transpose(order).astype(dtype, order="C").transpose(np.argsort(order))
        if dtype != values.dtype and (np.isinf(copy) & np.isfinite(values)).any():
            raise ArgumentError(f"{name} has values that are too large for {dtype}")
    return dnn.to_device(copy, device)


def mismatches(
    targets: Mapping[str, Any], sources: Mapping[str, Any], strict: bool = True
) -> list[str]:
    """Every reason why `sources` cannot be written into the `targets` of the same names."""
    found = []
    if strict:
        found += _listed("missing", (name for name in targets if name not in sources))
        found += _listed("unexpected", (name for name in sources if name not in targets))
    for name, target in targets.items():
        if name not in sources:
            continue
        source = sources[name]
        if not is_array(source) and not isinstance(source, np.generic):
            found.append(f"{name} must be an array; got {type(source).__name__}")
            continue
        if tracers.is_jax_array(target):
            advice = "load into a model that is newly made, or call anydnn.jax.replace"
            return [f"the model's {name} is a JAX array, and those never change; {advice}"]
        came, _ = describe(source.detach() if hasattr(source, "detach") else source, name)
        own, _ = describe(target, name)
        if isinstance(target, np.ndarray) and not target.flags.writeable:
            found.append(f"the model's {name} is read-only")
        elif came.shape != own.shape:
            found.append(f"{name} must have shape {own.shape}; got {came.shape}")
        elif _kind(came.dtype) != _kind(own.dtype):
            found.append(f"{name} must hold {_kind(own.dtype)}; got {came.dtype}")
    return found


def conflicts(targets: Mapping[str, Any], sources: Mapping[str, Any]) -> list[str]:
    """The `targets` that share memory, but whose `sources` differ there. All must fit."""
    found = []
    for group in _neighbours({n: Opened.of(n, a) for n, a in targets.items() if n in sources}):
        values = {n: placed(n, sources[n], CPU, own.view.dtype) for n, own in group.items()}
        # A rehearsal on the host, which serves transposes and slices as well as plain ties.
        start = min(own.addresses.start for own in group.values())
        block = np.empty(max(own.addresses.stop for own in group.values()) - start, np.uint8)
        copies = {
            name: own.view.at(block.ctypes.data + own.pointer - start, block)
            for name, own in group.items()
        }
        for name, copy in copies.items():
            copy[...] = values[name]
        for name, copy in copies.items():
            with np.errstate(invalid="ignore"):
                is_kept = np.array_equal(copy, values[name], equal_nan=True)
            if not is_kept:
                tied = [n for n, other in copies.items() if np.shares_memory(copy, other)]
                found.append(f"{' and '.join(tied)} are tied, but got different values")
    return list(dict.fromkeys(found))


def refuse(faults: list[str]) -> None:
    if faults:
        raise ArgumentError("\n  ".join(["the tensors do not fit the model:", *faults]))


def overwrite(targets: Mapping[str, Any], sources: Mapping[str, Any]) -> None:
    """Write in place, once all that can fail has been done."""
    staged = []
    for name, target in targets.items():
        if name in sources:
            view, device = describe(target, name)
            staged.append((placed(name, sources[name], device, view.dtype, view.order), target))
    with dnn.options(engine=None, tune=False):
        for source, target in staged:
            dnn.transform(source, out=target)


def _neighbours(arrays: Mapping[str, Opened]) -> list[dict[str, Opened]]:
    """The groups of two or more arrays whose ranges of addresses meet."""
    groups: list[dict[str, Opened]] = []
    end = ("", 0)
    for name in sorted(arrays, key=lambda n: (str(arrays[n].device), arrays[n].addresses.start)):
        own = arrays[name]
        if own.view.size:
            if (str(own.device), own.addresses.start) >= end:
                groups.append({})
            groups[-1][name] = own
            end = max(end, (str(own.device), own.addresses.stop))
    return [group for group in groups if len(group) > 1]


def _kind(dtype: dtypes.DType) -> str:
    if dtype in dtypes.FLOATS:
        return "floating-point numbers"
    return "integers" if dtype.kind in "iu" else dtype.name


def _listed(label: str, names: Iterable[object]) -> list[str]:
    text = ", ".join(map(str, names))
    return [f"{label}: {text}"] if text else []
