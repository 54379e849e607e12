"""A moving average of a model's weights."""

import math
from functools import partial
from typing import Any, cast

import numpy as np

from anydnn.arrays import dtypes
from anydnn.errors import ArgumentError, DTypeError
from anydnn.graph.op import Arguments
from anydnn.nn import update
from anydnn.nn.held import Follower
from anydnn.nn.layer import Layer
from anydnn.nn.optimizers import Optimizer
from anydnn.nn.storage import Place, array_at, as_operand, describe, largest, placed
from anydnn.problems import checks


class EMA(Follower):
    """An exponential moving average of a model's parameters and running statistics.

    It starts as a copy of them, and each `update` does::

        average = decay * average + (1 - decay) * value

    The averages are float32, or float64 for a float64 model. On a GPU one launch updates them all.

    Parameters
    ----------
    model : Layer
        Already on its device, in its dtype and with its first weights.
    decay : float
        From 0 to 1.
    optimizer : optimizer, optional
        `update` then does nothing unless this optimizer's last `step` changed the weights. Give it
        if that has `accumulate` or `loss_scale`, and call `update` after every step. A 16-bit
        parameter's value is then this optimizer's master weight, which is more exact.

    Examples
    --------
    >>> from anydnn import nn
    >>> model, averaged = nn.LayerNorm(2), nn.LayerNorm(2)
    >>> optimizer, ema = nn.SGD(model, lr=1.0), nn.EMA(model, 0.75)
    >>> optimizer.step({"bias": np.float32([4, -8])})
    >>> ema.update()
    >>> _ = averaged.load_state_dict(ema.state_dict())
    >>> averaged.bias
    array([-1.,  2.], dtype=float32)
    """

    __slots__ = ("_decay", "_optimizer")

    def __init__(self, model: Layer, decay: float, *, optimizer: Optimizer | None = None) -> None:
        super().__init__("EMA", model)
        if optimizer is not None and not isinstance(optimizer, Optimizer):
            came = type(optimizer).__name__
            raise DTypeError(f"EMA: optimizer must be nn.SGD, nn.Adam or nn.AdamW; got {came}")
        if optimizer and not optimizer._is_apart and not optimizer._names_in(model):
            raise ArgumentError(
                "EMA: the optimizer was made for another model. Pass the model that it trains; "
                "the averages are copies already"
            )
        self._optimizer: Any = optimizer
        self._decay = np.zeros(())
        self.decay = decay
        for name, place in self._places_in(model).items():
            view, device = describe(value := array_at(place), name)
            wide = dtypes.accumulator(view.dtype)
            self._state[name] = placed(name, value, device, wide, view.order)
        if not self._refresh().arrays:
            raise ArgumentError("EMA: the model has no parameters")

    @property
    def decay(self) -> float:
        """It may be set at any time, as for a warm-up, also between the replays of a capture."""
        return cast(float, largest(self._decay))

    @decay.setter
    def decay(self, value: float) -> None:
        self._decay = self._number(
            "EMA: decay", self._decay, value, partial(checks.fraction, "EMA: decay")
        )

    def update(self) -> None:
        """Move the averages toward the model's values. It may be part of a captured function."""
        held = self._refresh()
        held.shortcuts.call(update.average, (), [], partial(self._arguments, held.arrays))

    def state_dict(self) -> dict[str, Any]:
        """The model's `state_dict`, with the averages in place of its floating-point arrays.

        They are not copies. To evaluate them, load them into a second model.
        """
        if self._is_apart:
            return dict(self._state)
        self._refresh()
        found = self._model.state_dict()
        for _, names in self._model._aliases(Layer._floats):
            found |= dict.fromkeys(names, self._state[names[0]])
        return found

    def __repr__(self) -> str:
        return f"<EMA with decay={self.decay}>"

    def _apart(self) -> dict[str, Any]:
        """The optimizer goes through JAX by itself, so only whether it has one is kept."""
        return super()._apart() | {"_optimizer": None if self._optimizer is None else True}

    def _arguments(self, values: dict[str, Any]) -> Arguments:
        masters: dict[str, Any] = {}
        counts = None
        if self._optimizer:
            masters, counts = self._optimizer._for_average(self._model)
        rows = {name: (a, masters.get(name), self._state[name]) for name, a in values.items()}
        table = update.Table(update.AVERAGED, rows)
        return {"table": table, "decay": as_operand(self._decay), "counts": counts}

    @staticmethod
    def _places_in(model: Layer) -> dict[str, Place]:
        return {names[0]: place for place, names in model._aliases(Layer._floats)}

    def _prepare(self) -> dict[str, Place]:
        places = self._places_in(self._model)
        if places.keys() != self._state.keys():
            raise ArgumentError(self._stale())
        return {name: place for name, place in places.items() if math.prod(place[0].shape)}

    def _stale(self) -> str:
        return (
            "EMA: the model has other arrays than when this average was made. Make it after "
            "model.to(), and after replacing a layer or a parameter"
        )
