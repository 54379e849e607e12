"""The call of a layer: what it hands down to the layers below, and what its ``forward`` gets."""

import inspect
import sys
from collections.abc import Callable
from contextvars import ContextVar
from enum import Enum
from functools import partial
from itertools import pairwise
from operator import attrgetter
from traceback import walk_tb
from typing import Any, NamedTuple

from anydnn.arrays import tracers
from anydnn.arrays.operands import is_array
from anydnn.errors import DTypeError
from anydnn.graph import scope
from anydnn.graph.op import NAMED_ERRORS, current
from anydnn.problems import checks
from anydnn.runtime.undo import Attempt
from anydnn.transforms.capture import Captured


class Mode(NamedTuple):
    training: bool = False
    lengths: Any = None

    def seen_by(self, layer: Any) -> "Mode":
        """A frozen layer never trains. It hands the mode down as it came, for those that do."""
        is_held = self.training and layer is not None and layer._is_frozen
        return self._replace(training=False) if is_held else self


class Default(Enum):
    INHERITED = "the caller's"

    def __repr__(self) -> str:
        return "<inherited>"


INHERITED = Default.INHERITED
mode: ContextVar[Mode | None] = ContextVar("anydnn.nn.mode", default=None)
"""None outside every layer."""
_AT_FIRST = Mode()


class FromMode:
    """A layer's attribute that reads the current mode, unless the layer has set one of its own."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, layer: object, owner: type | None = None) -> Any:
        return getattr((mode.get() or _AT_FIRST).seen_by(layer), self._name)


class Caller:
    """Calls the ``forward`` of one class of layers."""

    def __init__(self, kind: Any) -> None:
        self._kind, self._forward = kind, inspect.getattr_static(kind, "forward")
        self.signature = inspect.signature(self.bound(kind))
        self._asked = {
            name: sys.maxsize if parameter.kind is parameter.KEYWORD_ONLY else position
            for position, (name, parameter) in enumerate(self.signature.parameters.items())
            if name in Mode._fields
        }
        """The parts of the mode that it has parameters for, with their positions."""
        self._is_built_in = getattr(self._forward, "__module__", "").startswith(f"{__package__}.")
        """Then it can do without traced values, which makes a plain call cheaper."""
        self._takes_an_array = self._is_built_in and kind._takes_an_array
        self._captured = None
        if isinstance(self._forward, Captured):

            def whole(layer: Any, args: Any, kwargs: Any, now: Mode) -> Any:
                """The mode is an argument, or else a program would freeze it."""
                return self._run(layer, self.bound(layer), args, kwargs, now)

            whole.__name__ = kind.__name__
            self._captured = Captured(whole)

    def bound(self, layer: Any) -> Any:
        """That ``forward`` as a method of `layer`, whatever a subclass has put in its place."""
        bind = getattr(self._forward, "__get__", None)
        return bind(layer, self._kind) if bind else self._forward

    def __call__(
        self,
        layer: Any,
        forward: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        training: object,
        lengths: object,
    ) -> Any:
        outer = mode.get()
        if outer is None and current.get() is None and tracers.takes_calls_of(layer):
            method = attrgetter("forward") if forward == layer.forward else self.bound
            rest = args, kwargs, training, lengths
            return tracers.bridge("layers").call(layer, partial(self._on_copy, method, rest))
        now = outer or _AT_FIRST
        if self._asked or training is not INHERITED or lengths is not INHERITED:
            now = self._changed(now, layer, args, {"training": training, "lengths": lengths})
        if self._takes_an_array and args and not is_array(args[0]):
            kind, came = type(layer).__name__, type(args[0]).__name__
            raise DTypeError(f"{kind}: x must be an array; got {came}")
        if self._captured and current.get() is None:
            return self._captured(layer, args, kwargs, now)
        return self._run(layer, forward, args, kwargs, now)

    def _on_copy(self, method: Callable[[Any], Any], rest: tuple[Any, ...], copy: Any) -> Any:
        return self(copy, method(copy), *rest)

    def _changed(self, now: Mode, layer: Any, args: tuple[Any, ...], given: dict[str, Any]) -> Mode:
        kind, changes = type(layer).__name__, {n: v for n, v in given.items() if v is not INHERITED}
        for name, position in self._asked.items():
            if position < len(args):
                if name in changes:
                    raise DTypeError(f"{kind}: {name} is given twice, by position and by name")
                changes[name] = args[position]
        if not changes:
            return now
        training = checks.flag(f"{kind}: training", changes.get("training", now.training))
        return Mode(training, changes.get("lengths", now.lengths))

    def _run(
        self,
        layer: Any,
        forward: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        now: Mode,
    ) -> Any:
        kind, outer = type(layer), mode.get()
        if self._asked:
            own, asked = now.seen_by(layer), self._asked
            kwargs = kwargs | {n: getattr(own, n) for n in asked if asked[n] >= len(args)}
            if own is not now:
                args = tuple(False if i == asked.get("training") else a for i, a in enumerate(args))
        # A traced call also takes back its writes to running statistics, if the model then fails.
        if current.get() is None and (not self._is_built_in or (now.training and kind.constants)):
            forward, args, kwargs = scope.run, (forward, kind.__name__, args, kwargs), {}
        if now is outer:
            return forward(*args, **kwargs)
        token = mode.set(now)
        try:
            with Attempt():
                return forward(*args, **kwargs)
        except NAMED_ERRORS as error:
            raise (error if outer else _located(error)) from error.__cause__
        finally:
            mode.reset(token)


def _located(error: Exception) -> Exception:
    """The error, with the path to the layer that raised it."""
    call = Caller._run.__code__
    frames = (frame for frame, _ in walk_tb(error.__traceback__) if frame.f_code is call)
    layers = list({id(layer := frame.f_locals["layer"]): layer for frame in frames}.values())
    names = []
    for parent, child in pairwise(layers):
        below = (prefix for prefix, layer in parent._layers() if layer is child)
        names.append(next(below, f"{type(child).__name__}."))
    if not (path := "".join(names).removesuffix(".")):
        return error
    return type(error)(f"in {path}: {error}").with_traceback(error.__traceback__)
