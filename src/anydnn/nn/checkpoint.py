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
``anydnn.trains``                     For an optimizer over a part of the model, whose ``NAME`` is
                                      the part's: a JSON object from those names to the model's.
                                      It may be absent
``anydnn.crc32``                      The CRC-32, in decimal, of the tensors' bytes in the order
                                      of their sorted names
====================================  ==========================================================

A safetensors file without ``anydnn.format`` is read as a plain `state_dict`.
"""

import errno
import json
import os
import stat
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

import anydnn as dnn
from anydnn import drafts
from anydnn.arrays.operands import Opened, prefixed
from anydnn.errors import ArgumentError, DTypeError
from anydnn.nn.layer import Layer
from anydnn.nn.optimizers import Optimizer
from anydnn.nn.storage import conflicts, mismatches, overwrite, refuse

FORMAT = 1
_GENERATOR, _OPTIMIZER, _MASTER = "generator/", "optimizer/", "optimizer/master/"
_SPECIAL = "it is a pipe, a socket or a device; a checkpoint must be a regular file"

Tensors = dict[str, np.ndarray]


def save(path: str | os.PathLike[str], model: Layer, optimizer: Optimizer | None = None) -> None:
    """Write all that training needs to go on: parameters, statistics, generators and optimizer.

    The file is safetensors. It appears whole or not at all, so an older one at `path` outlives a
    save that fails.

    Parameters
    ----------
    path : str or path
        A symbolic link is followed. A file that is there keeps its permissions; a read-only
        one, a folder, a pipe or a device is refused.
    model : Layer
    optimizer : optimizer, optional
        Made for `model`, or for a part of it.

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
    trained = _trained("save", model, optimizer)
    target, old = _destination(path)
    arrays = model.state_dict() | _generator_states(model) | _optimizer_arrays(optimizer)
    tensors = {name: np.asarray(dnn.to_numpy(array), order="C") for name, array in arrays.items()}
    metadata = {"anydnn.format": str(FORMAT), "anydnn.crc32": _checksum(tensors)}
    if optimizer:
        metadata["anydnn.optimizer"] = optimizer._method.kind
    if any(name != whole for name, whole in trained.items()):
        metadata["anydnn.trains"] = _as_json(trained)
    content = safetensors.numpy.save(tensors, metadata)
    drafts.sweep(target.parent)
    try:
        drafts.publish(target, content, like=old or 0o666, durable=True)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(target)) from None


def load(path: str | os.PathLike[str], model: Layer, optimizer: Optimizer | None = None) -> None:
    """Read a file into the arrays that `model` and `optimizer` have, on any device and dtype.

    Everything is checked first: an error names all that does not fit, and nothing has changed.

    Parameters
    ----------
    path : str or path
        A file from `save`, or any safetensors file of weights under the model's names.
    model : Layer
    optimizer : optimizer, optional
        Made for `model`, or for a part of it. It gets its state and its learning rate; its other
        settings stay as it was made.
    """
    _check("load", path, model, optimizer)
    trained = _trained("load", model, optimizer)
    try:
        tensors, metadata = _read(Path(path).expanduser())
        if optimizer and metadata.get("anydnn.optimizer") != optimizer._method.kind:
            held = metadata.get("anydnn.optimizer", "no optimizer")
            raise ArgumentError(
                f"it holds the state of {held}, not of {optimizer._method.kind}; leave the "
                "optimizer out to load the model alone"
            )
        if optimizer and metadata.get("anydnn.trains") not in (None, _as_json(trained)):
            raise ArgumentError(
                f"its optimizer trained another part of the model, {metadata['anydnn.trains']}; "
                "leave the optimizer out to load the model alone"
            )
        if "anydnn.format" in metadata:
            _restore(tensors, model, optimizer, trained)
        else:
            model.load_state_dict(tensors)
    except (ArgumentError, DTypeError) as error:
        raise prefixed(error, f"load: {path}: ") from None


def _restore(
    tensors: Tensors, model: Layer, optimizer: Optimizer | None, trained: dict[str, str]
) -> None:
    states, stored = _generator_states(model), dict(tensors)
    if optimizer:
        _match_masters(tensors, _optimizer_arrays(optimizer), trained)
    else:  # a model that only serves may have other dropout than the one that was trained
        states = {name: state for name, state in states.items() if name in tensors}
        tensors = {
            name: tensor
            for name, tensor in tensors.items()
            if name in states or not name.startswith((_GENERATOR, _OPTIMIZER))
        }
    targets = model.state_dict() | states | _optimizer_arrays(optimizer)
    refuse(mismatches(targets, tensors))
    # Layers may share a generator too, which matters only where training goes on.
    shared = _generator_states(model) if optimizer else {}
    refuse(conflicts(model.state_dict() | shared, stored))
    # A tied parameter has its master under its first name, which is therefore written last.
    overwrite(dict(reversed(targets.items())), tensors)
    for name, generator in model._generators().items():
        if _GENERATOR + name in states:
            generator.state = states[_GENERATOR + name]


def _match_masters(tensors: Tensors, own: dict[str, Any], trained: dict[str, str]) -> None:
    """Lets training go on in another dtype, from the most exact values that there are."""
    for short, name in trained.items():
        if name not in tensors:
            continue
        key, rounded = _MASTER + short, tensors[name]
        if key in own:
            tensors.setdefault(key, rounded)
        elif key in tensors and tensors[key].shape == rounded.shape:
            master = tensors.pop(key)
            is_current = master.astype(rounded.dtype) == rounded
            tensors[name] = np.where(is_current, master, rounded.astype(master.dtype))


def _generator_states(model: Layer) -> Tensors:
    """A generator that layers share has one array for all its names."""
    generators = model._generators()
    states = {rng: rng.state for rng in generators.values()}
    return {_GENERATOR + name: states[rng] for name, rng in generators.items()}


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


def _trained(caller: str, model: Layer, optimizer: Optimizer | None) -> dict[str, str]:
    """From the optimizer's name for each of its parameters to the model's."""
    if optimizer is None:
        return {}

    def place(name: str, array: Any) -> object:
        # A recurrent layer's parameters are new views each time, so identity would not do.
        opened = Opened.of(name, array)
        return opened.device, opened.pointer, opened.view

    try:
        optimizer._refuse_stale()
    except ArgumentError as error:
        raise prefixed(error, f"{caller}: ") from None
    names = {place(name, a): name for name, a in reversed(model.parameters().items())}
    places = {name: place(name, row[0]) for name, row in optimizer._state.items()}
    if foreign := [name for name in places if places[name] not in names]:
        raise ArgumentError(
            f"{caller}: the optimizer was made for another model: its {foreign[0]} is not a "
            "parameter of this one. Pass the model that it trains, or leave the optimizer out"
        )
    return {name: names[places[name]] for name in places}


def _as_json(names: dict[str, str]) -> str:
    return json.dumps(names, sort_keys=True)


def _checksum(tensors: Tensors) -> str:
    crc = 0
    for name in sorted(tensors):
        crc = zlib.crc32(tensors[name].reshape(-1).view(np.uint8).data, crc)
    return str(crc)


def _destination(path: str | os.PathLike[str]) -> tuple[Path, os.stat_result | None]:
    """Where a save goes once links are followed, and the file that it would replace."""
    given, old = os.path.expanduser(path), None
    with suppress(FileNotFoundError):
        old = os.stat(given)
    if not os.path.basename(given) or (old and stat.S_ISDIR(old.st_mode)):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), given)
    if old and not stat.S_ISREG(old.st_mode):
        raise ArgumentError(f"save: {path}: {_SPECIAL}")
    if old and not os.access(given, os.W_OK):  # renaming would ask only the folder
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), given)
    return Path(given).resolve(), old


def _read(path: Path) -> tuple[Tensors, dict[str, str]]:
    import ml_dtypes  # noqa: F401  safetensors asks NumPy for bfloat16 by its name
    import safetensors

    if path.exists() and not (path.is_file() or path.is_dir()):
        raise ArgumentError(_SPECIAL)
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
