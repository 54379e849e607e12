"""A layer's ``forward`` from its ``vjp``, and its ``vjp`` from its ``forward``.

Each is made for the class that defines the other, so ``super()`` gives what that class computes.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import anydnn as dnn
from anydnn.errors import DTypeError
from anydnn.graph.custom import Pass, custom
from anydnn.graph.op import current
from anydnn.nn import calling
from anydnn.nn.calling import INHERITED, Caller, Mode
from anydnn.transforms.backward import OfFunction
from anydnn.transforms.recorded import Recorded


def forward_from(kind: Any) -> Callable[..., Any]:
    """For a class that defines ``vjp``. To that, ``self.forward`` is the one that it replaces."""
    vjp, replaced = kind.vjp, Caller(kind)
    running: ContextVar[tuple[Any, Mode] | None] = ContextVar("anydnn.nn.vjp", default=None)

    def forward(self: Any, x: Any, *more: Any, **keywords: Any) -> Any:
        if (inside := running.get()) and inside[0] is self:
            return replaced(self, replaced.bound(self), (x, *more), keywords, *inside[1])
        if more or keywords:
            raise DTypeError(f"{kind.__name__}: a layer that defines vjp takes one array, x")
        training, lengths = (calling.mode.get() or Mode()).seen_by(self)

        def run(wrt: frozenset[str], x: Any, lengths: Any) -> Pass:
            mark = running.set((self, Mode(training, lengths)))
            token = calling.mode.set(None)  # it hands the mode down by hand
            try:
                found: Pass = vjp(self, x, wrt, training=training, lengths=lengths)
            finally:
                calling.mode.reset(token)
                running.reset(mark)
            if not (isinstance(found, tuple | list) and len(found) == 2 and callable(found[1])):
                raise DTypeError(f"the vjp of {kind.__name__} must give a result and a function")
            return found

        if current.get() is None:
            return run(frozenset(), x, lengths)[0]
        state = self.state_dict()
        inputs = {"x": x} | {name: state[name] for _, names in self._uses() for name in names}
        link = getattr(current.get(), "custom", custom)  # JAX has its own
        return link(type(self).__name__, inputs, run, (x, lengths))

    return forward


def vjp_from(caller: Caller) -> Callable[..., Pass]:
    """For a class that defines ``forward``."""

    def vjp(
        self: Any,
        x: Any,
        wrt: frozenset[str],
        *,
        training: object = INHERITED,
        lengths: object = INHERITED,
    ) -> Pass:
        def call(layer: Any, x: Any) -> Any:
            return caller(layer, caller.bound(layer), (x,), {}, training, lengths)

        if not wrt:
            return call(self, x), lambda dy: {}
        call.__name__ = type(self).__name__
        recorded = Recorded(call, (self, x), {}, [0, 1] if "x" in wrt else [0])
        y, (own, *rest) = recorded.result, recorded.wanted
        wanted = own | dict(zip("x", rest, strict=False))
        backward = OfFunction(type(self).__name__, recorded, {}, wanted)
        others = [name for _, names in self._uses() for name in names[1:]]

        def gradients(dy: Any) -> dict[str, Any]:
            """A parameter with several names has the whole sum under the first."""
            found, state = backward(dy), self.state_dict() if others else {}
            return found | {name: dnn.zeros_like(state[name]) for name in others}

        return y, gradients

    return vjp
