"""Layers made of layers."""

from collections.abc import Iterator
from typing import Any, overload

import anydnn as dnn
from anydnn.errors import ArgumentError, DTypeError
from anydnn.nn.layer import Layer
from anydnn.ops.arguments import ActivationName
from anydnn.problems import checks


class _Container(Layer):
    def __setattr__(self, name: str, value: Any) -> None:
        """In a layer's place, a function or a class would be passed over, and not called."""
        if callable(value) and isinstance(vars(self).get(name), Layer):
            self._check_layer(name, value)
        super().__setattr__(name, value)

    def _adopt(self, *layers: Layer, **named: Layer) -> None:
        for name, layer in (*((str(i), layer) for i, layer in enumerate(layers)), *named.items()):
            if not name or "." in name or hasattr(self, name):
                raise ArgumentError(f"{type(self).__name__}: a layer cannot be called {name!r}")
            self._put(name, layer)

    def _put(self, name: str, layer: Layer) -> None:
        self._check_layer(name, layer)
        setattr(self, name, layer)

    def _check_layer(self, name: str, layer: object) -> None:
        if not isinstance(layer, Layer):
            raise DTypeError(f"{type(self).__name__}: {name} must be a layer; got {layer!r}")


class _Row(_Container):
    _takes_an_array = False

    def __len__(self) -> int:
        return len(self._children())

    def __iter__(self) -> Iterator[Layer]:
        return iter(self._children().values())

    def __getitem__(self, key: int | str) -> Layer:
        """A layer by position or by name. One that has a name is also an attribute."""
        return self._children()[key] if isinstance(key, str) else list(self)[key]

    def __setitem__(self, key: int | str, layer: Layer) -> None:
        """Replace a layer, by position or by name. The new one takes over its name."""
        kind, names = type(self).__name__, list(self._children())
        if not isinstance(key, str):
            position = checks.integer(f"{kind}: the position to assign to", key)
            if not -len(names) <= position < len(names):
                raise IndexError(f"{kind}: there is no position {key} among {len(names)} layers")
            key = names[position]
        if key not in names or key not in vars(self):
            raise KeyError(f"{kind}: {key!r} is none of its own layers, {names}")
        self._put(key, layer)


class Sequential(_Row):
    """Layers one after another. Each is named by its position or by its keyword.

    ``model[-1] = layer`` replaces one. A slice is a `Sequential` of the same layers, not of copies,
    under the same names, so ``model[:-1].freeze()`` freezes all of `model` but its last layer.

    Examples
    --------
    >>> from anydnn import nn
    >>> nn.Sequential(nn.Flatten(), head=nn.Dense(64, 10))
    Sequential()  # 650 parameters
      0: Flatten()
      head: Dense(weight (10, 64), bias (10,))  # 650 parameters
    """

    def __init__(self, /, *layers: Layer, **named: Layer) -> None:
        self._adopt(*layers, **named)

    @overload
    def __getitem__(self, key: int | str) -> Layer: ...
    @overload
    def __getitem__(self, key: slice) -> "Sequential": ...
    def __getitem__(self, key: int | str | slice) -> Layer:
        if not isinstance(key, slice):
            return super().__getitem__(key)
        part = Sequential()
        vars(part).update(list(self._children().items())[key])
        return part

    def forward(self, x: Any) -> Any:
        for layer in self:
            x = layer(x)
        return x


class Concat(_Row):
    """Runs each branch on the same input, and joins the results along `axis`, their channels.

    The branches are named as the layers of a `Sequential`. `Identity` makes a skip connection.
    """

    def __init__(self, /, *branches: Layer, axis: int = 1, **named: Layer) -> None:
        if not branches and not named:
            raise ArgumentError("Concat: needs one branch or more; got none")
        self._keywords = {"axis": checks.integer("Concat: axis", axis)}
        self._adopt(*branches, **named)

    def forward(self, x: Any) -> Any:
        return dnn.concat([branch(x) for branch in self], **self._keywords)


class Residual(_Container):
    """``activation(body(x) + shortcut(x))``, where the shortcut is the identity unless given.

    The body's names have no prefix, and the shortcut's have its keyword, as in the blocks of
    public ResNets.

    Examples
    --------
    >>> from anydnn import nn
    >>> body = nn.Sequential(conv1=nn.Conv(4, 8, (3,), padding=1, bias=False))
    >>> block = nn.Residual(body, activation="relu", downsample=nn.Conv(4, 8, (1,), bias=False))
    >>> list(block.parameters())
    ['conv1.weight', 'downsample.weight']
    """

    def __init__(
        self,
        body: Layer,
        *,
        activation: ActivationName | None = None,
        coef: float | None = None,
        **shortcut: Layer | None,
    ) -> None:
        given = {name: layer for name, layer in shortcut.items() if layer is not None}
        if len(given) > 1:
            raise ArgumentError(f"Residual: takes one shortcut at most; got {list(given)}")
        self._keywords = {"activation": activation, "coef": coef}
        self._adopt(body=body, **given)
        taken = {name.partition(".")[0] for name in (*body.state_dict(), *body._generators())}
        for name in given.keys() & taken:
            raise ArgumentError(f"Residual: the body uses the name {name!r}; rename the shortcut")

    body: Layer

    def forward(self, x: Any) -> Any:
        shortcut = next((child for name, child in self._children().items() if name), None)
        skipped, y = x if shortcut is None else shortcut(x), self.body(x)
        if tuple(y.shape) != tuple(skipped.shape):
            raise ArgumentError(
                f"Residual: the body gives shape {tuple(y.shape)} but the shortcut gives "
                f"{tuple(skipped.shape)}"
            )
        y, kind = dnn.add(y, skipped), self._keywords["activation"]
        return dnn.activation(y, kind, coef=self._keywords["coef"]) if kind else y

    def _children(self) -> dict[str, Layer]:
        return {"" if name == "body" else name: c for name, c in super()._children().items()}
