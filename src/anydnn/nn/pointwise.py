"""Layers that treat each element, or each sample, by itself."""

from typing import Any

import anydnn as dnn
from anydnn.nn.layer import Layer
from anydnn.nn.seeds import advancing
from anydnn.ops.arguments import ActivationName
from anydnn.ops.drop_path import drop_path
from anydnn.ops.random import Rng
from anydnn.problems import activation
from anydnn.problems.dropout import Rate


class Identity(Layer):
    """Returns its input itself."""

    _takes_an_array = False

    def forward(self, x: Any) -> Any:
        return x


class Activation(Layer):
    """`anydnn.activation`."""

    def __init__(self, kind: ActivationName, *, coef: float | None = None) -> None:
        activation.Activation.parse("Activation: kind", kind, coef)
        self._keywords = {"kind": kind, "coef": coef}

    def forward(self, x: Any) -> Any:
        return dnn.activation(x, **self._keywords)


class _Dropping(Layer):
    def __init__(self, p: float, *, rng: Rng = None) -> None:
        Rate.parse(f"{type(self).__name__}: p", p)
        self._keywords = {"p": p}
        self.rng = advancing(rng)

    def _drop(self, op: Any, x: Any) -> Any:
        if not self.training or not self._keywords["p"]:
            return x
        return op(x, rng=self.rng, **self._keywords)


class Dropout(_Dropping):
    """`anydnn.dropout` in training, with a new mask on each call; otherwise the identity.

    Attributes
    ----------
    rng : Generator
        The one given, or one with the given seed.
    """

    def forward(self, x: Any) -> Any:
        return self._drop(dnn.dropout, x)


class DropPath(_Dropping):
    """Stochastic depth, as timm's: `Dropout` that keeps or drops each sample as a whole.

    In training, each ``x[n]`` is multiplied by 0 with probability `p`, and otherwise by
    ``1 / (1 - p)``. Put it at the end of a residual branch. Outside training it is the identity.

    Attributes
    ----------
    rng : Generator
        The one given, or one with the given seed.

    Examples
    --------
    >>> from anydnn import nn
    >>> nn.DropPath(0.5, rng=0)(np.ones((2, 3)), training=True)
    array([[0., 0., 0.],
           [2., 2., 2.]])
    """

    def forward(self, x: Any) -> Any:
        return self._drop(drop_path, x)
