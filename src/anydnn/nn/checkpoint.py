"""Checkpoints. Every later release reads what an earlier one wrote.

Format 1 is a safetensors file. Its tensors are row-major, have PyTorch's shapes and keep their
dtypes, whatever the device that they came from:

====================================  ==========================================================
name                                  content
====================================  ==========================================================
``NAME``                              Each entry of ``model.state_dict()``
``generator/NAME``                    uint64 (2,): the seed and count of a layer's `Generator`
``optimizer/lr``                      float64 (): the learning rate
``optimizer/step/NAME``               int64 (): the steps that the parameter has taken
``optimizer/master/NAME``             float32: a 16-bit parameter before rounding. Where it does
                                      not round to the parameter, the parameter holds
``optimizer/momentum_buffer/NAME``    For SGD with momentum
``optimizer/exp_avg/NAME``            For Adam and AdamW
``optimizer/exp_avg_sq/NAME``         Likewise
====================================  ==========================================================

Its metadata has:

====================================  ==========================================================
``anydnn.format``                     "1"
``anydnn.optimizer``                  "SGD", "Adam" or "AdamW", if there is one
``anydnn.crc32``                      The CRC-32, in decimal, of the tensors' bytes in the order
                                      of their sorted names
====================================  ==========================================================

A safetensors file without ``anydnn.format`` is read as a plain `state_dict`.
"""

import os
import uuid
import zlib
from pathlib import Path
from typing import Any

import numpy as np

import anydnn as dnn
from anydnn.arrays.operands import prefixed
from anydnn.errors import ArgumentError, DTypeError
from anydnn.nn.layer import Layer
from anydnn.nn.optimizers import Optimizer
from anydnn.nn.storage import mismatches, overwrite

FORMAT = 1
_GENERATOR, _OPTIMIZER, _MASTER = "generator/", "optimizer/", "optimizer/master/"

Tensors = dict[str, np.ndarray]


def save(path: str | os.PathLike[str], model: Layer, optimizer: Optimizer | None = None) -> None:
    """Write all that training needs to go on: parameters, statistics, generators and optimizer.

    The file is safetensors. It appears whole or not at all, so an older one at `path` outlives a
    save that fails.

    Examples
    --------
    >>> import tempfile
    >>> from anydnn import nn
    >>> model, other = nn.Dense(2, 3), nn.Dense(2, 3)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     nn.save(f"{folder}/model.safetensors", model)
    ...     nn.load(f"{folder}/model.safetensors", other)
    >>> np.array_equal(model.weight, other.weight)
    True
    """
    import safetensors.numpy

    _check("save", path, model, optimizer)
    arrays = model.state_dict() | _generator_states(model) | _optimizer_arrays(optimizer)
    tensors = {name: np.asarray(dnn.to_numpy(array), order="C") for name, array in arrays.items()}
    metadata = {"anydnn.format": str(FORMAT), "anydnn.crc32": _checksum(tensors)}
    if optimizer:
        metadata["anydnn.optimizer"] = optimizer._method.kind
    _replace(Path(path).expanduser().resolve(), safetensors.numpy.save(tensors, metadata))


def load(path: str | os.PathLike[str], model: Layer, optimizer: Optimizer | None = None) -> None:
    """Read a file into the arrays that `model` and `optimizer` have, on any device and dtype.

    Everything is checked first: an error names all that does not fit, and nothing has changed.

    Parameters
    ----------
    path : str or path
        A file from `save`, or any safetensors file of weights under the model's names.
    model : Layer
    optimizer : optimizer, optional
        Gets its state and its learning rate. Its other settings stay as it was made.
    """
    _check("load", path, model, optimizer)
    try:
        tensors, metadata = _read(Path(path).expanduser())
        if optimizer and metadata.get("anydnn.optimizer") != optimizer._method.kind:
            held = metadata.get("anydnn.optimizer", "no optimizer")
            raise ArgumentError(
                f"it holds the state of {held}, not of {optimizer._method.kind}; leave the "
                "optimizer out to load the model alone"
            )
        if "anydnn.format" in metadata:
            _restore(tensors, model, optimizer)
        else:
            model.load_state_dict(tensors)
    except (ArgumentError, DTypeError) as error:
        raise prefixed(error, f"load: {path}: ") from None


def _restore(tensors: Tensors, model: Layer, optimizer: Optimizer | None) -> None:
    states = _generator_states(model)
    if optimizer:
        _match_masters(tensors, _optimizer_arrays(optimizer))
    else:  # a model that only serves may have other dropout than the one that was trained
        states = {name: state for name, state in states.items() if name in tensors}
        tensors = {
            name: tensor
            for name, tensor in tensors.items()
            if name in states or not name.startswith((_GENERATOR, _OPTIMIZER))
        }
    targets = model.state_dict() | states | _optimizer_arrays(optimizer)
    if found := mismatches(targets, tensors):
        raise ArgumentError("\n  ".join(["the tensors do not fit the model:", *found]))
    # A tied parameter has its master under its first name, which is therefore written last.
    overwrite(dict(reversed(targets.items())), tensors)
    for name, generator in model._generators().items():
        if _GENERATOR + name in states:
            generator.state = states[_GENERATOR + name]


def _match_masters(tensors: Tensors, own: dict[str, Any]) -> None:
    """Lets training go on in another dtype, from the most exact values that there are."""
    for name in [name for name in tensors if not name.startswith((_GENERATOR, _OPTIMIZER))]:
        key, rounded = _MASTER + name, tensors[name]
        if key in own:
            tensors.setdefault(key, rounded)
        elif key in tensors and tensors[key].shape == rounded.shape:
            master = tensors.pop(key)
            is_current = master.astype(rounded.dtype) == rounded
            tensors[name] = np.where(is_current, master, rounded.astype(master.dtype))


def _generator_states(model: Layer) -> Tensors:
    return {_GENERATOR + name: rng.state for name, rng in model._generators().items()}


def _optimizer_arrays(optimizer: Optimizer | None) -> dict[str, Any]:
    return {_OPTIMIZER + name: a for name, a in optimizer._arrays().items()} if optimizer else {}


def _check(caller: str, path: object, model: object, optimizer: object) -> None:
    if not isinstance(path, str | os.PathLike):
        raise DTypeError(f"{caller}: path must be a str or a Path; got {type(path).__name__}")
    if not isinstance(model, Layer):
        raise DTypeError(f"{caller}: model must be a layer; got {type(model).__name__}")
    if optimizer is not None and not isinstance(optimizer, Optimizer):
        came = type(optimizer).__name__
        raise DTypeError(f"{caller}: optimizer must be nn.SGD, nn.Adam or nn.AdamW; got {came}")


def _checksum(tensors: Tensors) -> str:
    crc = 0
    for name in sorted(tensors):
        crc = zlib.crc32(tensors[name].reshape(-1).view(np.uint8).data, crc)
    return str(crc)


def _replace(path: Path, content: bytes) -> None:
    draft = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with draft.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            draft.chmod(path.stat().st_mode)
        draft.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        draft.unlink(missing_ok=True)


def _read(path: Path) -> tuple[Tensors, dict[str, str]]:
    import safetensors

    with path.open("rb") as plain:
        start = plain.read(9)
    if start[8:] != b"{" and start.startswith((b"PK\x03\x04", b"\x80")):
        raise ArgumentError(
            "it is a pickle or a zip archive, as torch.save and numpy.savez write. A pickle can "
            "run code, so only safetensors is read; open it with the library that wrote it, and "
            "pass the tensors to model.load_state_dict"
        )
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata: dict[str, str] = file.metadata() or {}
            version = metadata.get("anydnn.format", str(FORMAT))
            names = file.keys() if version == str(FORMAT) else ()
            tensors = {name: file.get_tensor(name) for name in names}
    except (safetensors.SafetensorError, ValueError) as error:  # NumPy refuses absurd shapes
        raise ArgumentError(f"it is not a safetensors file, or it is damaged ({error})") from None
    except (AttributeError, TypeError) as error:
        raise DTypeError(f"it has a tensor of a type that NumPy lacks ({error})") from None
    if version != str(FORMAT):
        raise ArgumentError(
            f"it has format {version}, and anydnn {dnn.__version__} reads format {FORMAT}; "
            "upgrade anydnn"
        )
    if "anydnn.format" in metadata and metadata.get("anydnn.crc32") != _checksum(tensors):
        raise ArgumentError("it is damaged: its tensors do not match its checksum")
    return tensors, metadata
