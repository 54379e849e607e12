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

Format 2 is written only if the file needs any of the following, which a reader of format 1 would
pass over. Such a reader refuses it by its number.

====================================  ==========================================================
``optimizer/accumulate``              int64 (): how many calls make an update
``optimizer/accumulated``             int64 (): the calls since an update was last due
``optimizer/has_updated``             int64 (): whether the last call changed the weights
``optimizer/sum/NAME``                The sum of those calls' gradients, if there were any
``optimizer/summed/NAME``             int64 (): how many there were
``optimizer/loss_scale``              float32 ()
``optimizer/finite_steps``            int64 (): the updates since the loss scale last changed
``ema/decay``                         float64 ()
``ema/average/NAME``                  float32 or float64; a tied array under its first name
``anydnn.frozen``                     With an optimizer: a JSON object that says, of each layer
                                      that has ever been frozen, whether it is now. A key is the
                                      layer's path and a dot; "" is the model. A frozen parameter
                                      that has never been trained has no state
``anydnn.groups``                     A JSON list of pairs: a pattern, and an object with some of
                                      "share" (of the learning rate), "weight_decay", "momentum"
                                      (also Adam's first beta), "beta2" and "eps"
``anydnn.extra``                      The caller's JSON object
``anydnn.crc32``                      It goes on over ``json.dumps([names, items])``, with the
                                      tensors' names and the other metadata, both sorted
====================================  ==========================================================

A safetensors file without ``anydnn.format`` is read as a plain `state_dict`.
"""

import json
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

import anydnn as dnn
from anydnn.arrays import tracers
from anydnn.arrays.operands import prefixed
from anydnn.errors import ArgumentError, DTypeError
from anydnn.nn import files, resuming
from anydnn.nn.ema import EMA
from anydnn.nn.files import Metadata, Tensors
from anydnn.nn.layer import Layer
from anydnn.nn.optimizers import Optimizer
from anydnn.nn.storage import conflicts, mismatches, overwrite, refuse

_GENERATOR, _EMA = "generator/", "ema/"
_FORMAT_2 = ("anydnn.frozen", "anydnn.groups", "anydnn.extra", "optimizer/accumulate", "ema/decay")


def save(
    path: str | os.PathLike[str],
    model: Layer,
    optimizer: Optimizer | None = None,
    *,
    ema: EMA | None = None,
    extra: Mapping[str, Any] | None = None,
) -> None:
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
        Made for `model`, or for a part of it. With it go its groups, its loss scale, the sums of an
        accumulation that is under way, and which layers are frozen.
    ema : EMA, optional
    extra : dict, optional
        Anything of your own that JSON can hold, such as the epoch. `load` returns it, with lists
        for tuples, and Python's numbers for NumPy's and for arrays with no axes, such as a loss.

    Examples
    --------
    >>> import tempfile
    >>> from anydnn import nn
    >>> model, other = nn.Dense(2, 3), nn.Dense(2, 3)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     nn.save(f"{folder}/model.safetensors", model, extra={"epoch": 3})
    ...     nn.load(f"{folder}/model.safetensors", other)
    {'epoch': 3}
    >>> np.array_equal(model.weight, other.weight)
    True
    """
    _check("save", path, model, optimizer, ema)
    if model._holds_jax_arrays or any(part and part._is_apart for part in (optimizer, ema)):
        model, optimizer, ema = tracers.bridge("training").hosted(model, optimizer, ema)
    metadata = {} if extra is None else {"anydnn.extra": _extra_as_json(extra)}
    try:
        tensors, own = contents(model, optimizer)
        tensors |= _hosted(_generator_states(model) | _ema_arrays(ema))
    except ArgumentError as error:
        raise prefixed(error, "save: ") from None
    metadata |= own
    is_new = any(name in tensors or name in metadata for name in _FORMAT_2)
    files.write(path, tensors, metadata | {"anydnn.format": "2" if is_new else "1"})


def load(
    path: str | os.PathLike[str],
    model: Layer,
    optimizer: Optimizer | None = None,
    *,
    ema: EMA | None = None,
) -> dict[str, Any]:
    """Read a file into the arrays of `model`, `optimizer` and `ema`, on any device and dtype.

    Everything is checked first: an error names all that does not fit, and nothing has changed.

    Parameters
    ----------
    path : str or path
        A file from `save`, or any safetensors file of weights under the model's names.
    model : Layer
    optimizer : optimizer, optional
        Made for `model`, or for a part of it. It gets its state, its learning rate, and the file's
        groups if there are any; its other settings stay as it was made. A layer that the saved run
        had frozen at some time is frozen or unfrozen as it was when it was saved, with a warning if
        that changes it. Other layers stay as they are, and without an optimizer all do.
    ema : EMA, optional
        It gets its averages and its decay.

    Returns
    -------
    dict
        The `extra` that was saved, or an empty one.
    """
    _check("load", path, model, optimizer, ema)
    try:
        _trained(model, optimizer), _ema_arrays(ema)  # these faults are not the file's
    except ArgumentError as error:
        raise prefixed(error, "load: ") from None
    try:
        tensors, metadata = files.read(Path(path).expanduser())
        if optimizer and metadata.get("anydnn.optimizer") != optimizer._method.kind:
            held = metadata.get("anydnn.optimizer", "no optimizer")
            raise ArgumentError(
                f"it holds the state of {held}, not of {optimizer._method.kind}; leave the "
                "optimizer out to load the model alone"
            )
        if ema and _EMA + "decay" not in tensors:
            raise ArgumentError("it holds no EMA; leave that out, and make one after loading")
        if "anydnn.format" not in metadata:
            model.load_state_dict(tensors)
            return {}
        extra: dict[str, Any] = json.loads(metadata.get("anydnn.extra", "{}"))
        restore(tensors, metadata, model, optimizer, ema)
    except (ArgumentError, DTypeError) as error:
        raise prefixed(error, f"load: {path}: ") from None
    return extra


def contents(model: Layer, optimizer: Optimizer | None) -> tuple[Tensors, Metadata]:
    """What a file holds of these two, but for generators."""
    if optimizer is None:
        return _hosted(model.state_dict()), {}
    trained = _trained(model, optimizer)
    metadata: Metadata = {"anydnn.optimizer": optimizer._method.kind}
    if any(name != whole for name, whole in trained.items()):
        metadata["anydnn.trains"] = json.dumps(trained, sort_keys=True)
    layers = _named_layers(model)
    if frozen := {prefix: own._is_frozen for prefix, own in layers if "_is_frozen" in vars(own)}:
        metadata["anydnn.frozen"] = json.dumps(frozen)
    if optimizer._groups:
        metadata["anydnn.groups"] = json.dumps([(p, dict(own)) for p, own in optimizer._groups])
    return _hosted(model.state_dict() | resuming.saved(optimizer)), metadata


def restore(
    tensors: Tensors,
    metadata: Metadata,
    model: Layer,
    optimizer: Optimizer | None,
    ema: EMA | None = None,
    is_replica: bool = False,
) -> None:
    """Check everything, and then write it.

    A replica on another rank keeps its own generators, and none of its own freezing.
    """
    stored, resumed = tensors, None
    generators = {} if is_replica else _generator_states(model)
    frozen, layers = json.loads(metadata.get("anydnn.frozen", "{}")), dict(_named_layers(model))
    # A model that only serves may have other dropout than the one that was trained.
    states = {name: state for name, state in generators.items() if optimizer or name in tensors}
    ignored = (*[_GENERATOR, resuming.PREFIX] * (not optimizer), *[_EMA] * (not ema))
    tensors = {n: t for n, t in tensors.items() if n in states or not n.startswith(ignored)}
    targets = model.state_dict() | states | _ema_arrays(ema)
    if optimizer:
        trained = _trained(model, optimizer)
        if json.loads(metadata.get("anydnn.trains", "null")) not in (None, trained):
            raise ArgumentError(
                f"its optimizer trained another part of the model, {metadata['anydnn.trains']}; "
                "leave the optimizer out to load the model alone"
            )
        groups = json.loads(metadata.get("anydnn.groups", "[]"))
        resumed = resuming.Resumed(optimizer, tensors, trained, groups, any(frozen.values()))
    refuse(mismatches(targets | (resumed.expected if resumed else {}), tensors))
    if optimizer and (absent := [p[:-1] for p in frozen if frozen[p] and p not in layers]):
        refuse([f"it has no layer {', '.join(absent)}, which was frozen"])
    # Layers may share a generator too, which matters only where training goes on.
    refuse(conflicts(model.state_dict() | (generators if optimizer else {}), stored))
    if resumed:
        targets, tensors = resumed.with_state(targets, tensors)
        if not is_replica:
            _warn_of_changes(frozen, layers)
    # A tied parameter has its master under its first name, which is therefore written last.
    overwrite(dict(reversed(targets.items())), tensors)
    for name, generator in model._generators().items():
        if _GENERATOR + name in states:
            generator.state = states[_GENERATOR + name]
    if resumed:
        for prefix, layer in layers.items():
            if prefix in frozen:
                layer._set_frozen(True)  # so that the next file names it too
            if prefix in frozen or is_replica:
                layer._set_frozen(frozen.get(prefix, False))
        resumed.finish()


def _warn_of_changes(frozen: dict[str, bool], layers: dict[str, Layer]) -> None:
    """A run that resumes needs them, but one that starts its next stage from the file does not."""
    changed = {p: now for p, now in frozen.items() if p in layers and layers[p]._is_frozen != now}
    changes = [
        f"{'freezes' if now else 'unfreezes'} {prefix[:-1] or 'the model'}"
        for prefix, now in changed.items()
        if not any(prefix.startswith(p) and p != prefix and changed[p] == now for p in changed)
    ]
    if changes:
        warnings.warn(
            f"load: to go on as the saved run did, this {', '.join(changes)}. To train other "
            "layers, freeze and unfreeze after loading",
            stacklevel=4,
        )


def _named_layers(model: Layer, prefix: str = "") -> list[tuple[str, Layer]]:
    """As `Layer._layers`, but the body of a `Residual` has a prefix of its own, too."""
    children = model._children().items()
    below = [_named_layers(child, f"{prefix}{name or 'body'}.") for name, child in children]
    return [(prefix, model), *(item for items in below for item in items)]


def _hosted(arrays: dict[str, Any]) -> Tensors:
    return {name: np.asarray(dnn.to_numpy(array), order="C") for name, array in arrays.items()}


def _generator_states(model: Layer) -> Tensors:
    """A generator that layers share has one array for all its names."""
    generators = model._generators()
    states = {rng: rng.state for rng in generators.values()}
    return {_GENERATOR + name: states[rng] for name, rng in generators.items()}


def _ema_arrays(ema: EMA | None) -> dict[str, Any]:
    if ema is None:
        return {}
    ema._refresh()
    return {_EMA + "decay": ema._decay} | {f"{_EMA}average/{n}": a for n, a in ema._state.items()}


def _extra_as_json(extra: object) -> str:
    def plain(value: object, name: str) -> object:
        if isinstance(value, Mapping):
            for key in value.keys() - {key for key in value if isinstance(key, str)}:
                raise DTypeError(f"save: the keys of {name} must be strings; got {key!r}")
            return {key: plain(item, f"{name}[{key!r}]") for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [plain(item, f"{name}[{index}]") for index, item in enumerate(value)]
        if getattr(value, "shape", None) == ():
            value = value.item() if isinstance(value, np.generic) else dnn.to_numpy(value).item()
        if not isinstance(value, str | int | float | None):
            raise DTypeError(
                f"save: {name} must be a number, a string, None, a list or a dict; got "
                f"{type(value).__name__}"
            )
        return value

    if not isinstance(extra, Mapping):
        raise DTypeError(f"save: extra must be a dict; got {type(extra).__name__}")
    return json.dumps(plain(extra, "extra"))


def _check(caller: str, path: object, model: object, optimizer: object, ema: object) -> None:
    if not isinstance(path, str | os.PathLike):
        raise DTypeError(f"{caller}: path must be a str or a Path; got {type(path).__name__}")
    if not isinstance(model, Layer):
        raise DTypeError(f"{caller}: model must be a layer; got {type(model).__name__}")
    if optimizer is not None and not isinstance(optimizer, Optimizer):
        came = type(optimizer).__name__
        raise DTypeError(f"{caller}: optimizer must be nn.SGD, nn.Adam or nn.AdamW; got {came}")
    if ema is not None and not isinstance(ema, EMA):
        raise DTypeError(f"{caller}: ema must be an nn.EMA; got {type(ema).__name__}")


def _trained(model: Layer, optimizer: Optimizer | None) -> dict[str, str]:
    """From the optimizer's name for each of its parameters to the model's."""
    if optimizer is None:
        return {}
    optimizer._refresh()
    names = optimizer._names_in(model)
    if foreign := [name for name in optimizer._names if name not in names]:
        raise ArgumentError(
            f"the optimizer was made for another model: its {foreign[0]} is not a parameter of "
            "this one. Pass the model that it trains, or leave the optimizer out"
        )
    return names
