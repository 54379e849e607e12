"""What a traced function sees in the place of an array."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from anydnn.arrays import tracers
from anydnn.arrays.indexing import Steps, follow, shape_after
from anydnn.arrays.library import Library
from anydnn.arrays.operands import LIBRARIES, Opened, is_array
from anydnn.arrays.operators import Operators, operator_ops
from anydnn.arrays.transfer import to_numpy
from anydnn.arrays.view import View, packed_strides
from anydnn.cuda.device import Device
from anydnn.errors import ArgumentError, DTypeError
from anydnn.graph import primitives, trees
from anydnn.graph.lines import users_line
from anydnn.graph.nodes import NO_TAPES, Graph, Operand, Tapes, Value, Viewing
from anydnn.graph.op import BY_FUNCTION, current

if TYPE_CHECKING:
    from anydnn.graph.scope import Scope

_SYMBOLS = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/", "power": "**"}
_SYMBOLS |= {"matmul": "@", "less": "<", "less_equal": "<=", "equal": "==", "not_equal": "!="}
_SYMBOLS |= {"bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^"}
_MIRRORED = {"greater": "<", "greater_equal": "<="}
_OUR_NAMES = {"power": "pow", "absolute": "abs", "dot": "matmul", "clamp": "clip"}
_OUR_NAMES |= dict.fromkeys(("concatenate", "cat", "stack"), "concat")
_TORCH_IN_PLACE = {"add_": "+", "sub_": "-", "mul_": "*", "div_": "/"}
_TORCH_IN_PLACE |= {"__iand__": "&", "__ior__": "|", "__ixor__": "^"}
_TO_NUMPY = "a conversion to a NumPy array"
_FOR_METHOD = {
    name: instead
    for names, instead in {
        "flatten ravel view squeeze unsqueeze": "reshape, or an index",
        "permute swapaxes mT": "transpose, with every axis",
        "copy clone contiguous": "anydnn.transform(x)",
        "detach": "anydnn.stop_gradient(x)",
        "var": "((x - x.mean()) ** 2).mean()",
        "std": "((x - x.mean()) ** 2).mean() ** 0.5",
        "chunk split unbind": "slices",
        "expand": "anydnn.broadcast_to",
        "backward grad": "anydnn.grad on the function that computes the loss",
        "masked_fill": "anydnn.where",
        "real": "anydnn.real",
        "imag": "anydnn.imag",
        "to float double half long": "astype",
        "any": "x.sum() > 0, for a mask",
        "all": "(~x).sum() == 0, for a mask",
        "at": "x[i] = value, or anydnn.put",
    }.items()
    for name in names.split()
}


@dataclass(eq=False, slots=True)
class Cell:
    """The present contents of an array, for it and all its views. A write may replace them."""

    operand: Operand
    scope: "Scope"
    is_own: bool = True
    """Whether the function made it. If not, a write must reach the memory that it came in."""
    is_shared: bool = False
    """Whether a backward pass or another cell may read its memory, so that it must not change."""
    is_argument: bool = False
    origin: "Traced | None" = None
    """What it stands for. A write that replaces its contents is repeated there."""
    device: Device | None = None
    """None until it is asked for. No write changes it."""


class Traced(Operators):
    """An array inside `vjp`, `grad`, `capture` or a layer's ``forward``.

    It has the operators and methods of `Array`, and every op takes it. It is valid until the
    function in which it was made returns.
    """

    __slots__ = ("_cell", "_like", "_steps")

    def __init__(self, cell: Cell, steps: Steps = (), like: View | None = None) -> None:
        self._cell, self._steps, self._like = cell, steps, like

    @property
    def _view(self) -> View:  # type: ignore[override]
        if self._like is None:
            self._like, self._cell.device = Opened.of("a value", self._cell.operand.array)[3:]
        return self._like

    @property
    def device(self) -> str:
        return str(described("a value", self)[1])

    def __repr__(self) -> str:
        if self._cell.scope.graph.is_symbolic or not self._is_valid:
            return f"Traced(shape={self.shape}, dtype={self.dtype})"
        return f"Traced({np.array2string(to_numpy(self._operand().array), prefix='Traced(')})"

    def __getattr__(self, name: str) -> NoReturn:
        hint = f"Use {_FOR_METHOD[name]}. " if name in _FOR_METHOD else ""
        raise AttributeError(
            f"a traced value has no {name!r} ({users_line()}). {hint}"
            "It has shape, dtype, ndim, size, T, "
            "reshape, transpose, astype, conj, sum, mean, max, min, indexing and operators; for "
            "the rest, call anydnn's functions on it"
        )

    def __reduce__(self) -> NoReturn:
        raise DTypeError("a traced value cannot be pickled or copied; anydnn.transform copies it")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(self._foreign(_TO_NUMPY), dtype, copy=copy)

    def __dlpack__(self, **keywords: Any) -> Any:
        return self._foreign("a conversion through DLPack").__dlpack__(**keywords)

    def __dlpack_device__(self) -> Any:
        return self._foreign("a conversion through DLPack").__dlpack_device__()

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **keywords: Any) -> Any:
        """``array + traced`` and ``array += traced`` arrive here too."""
        name, (out, *_) = ufunc.__name__, keywords.get("out", [None])
        is_operator = method == "__call__" and keywords.keys() <= {"out"}
        if is_operator and not isinstance(inputs[0], Traced) and (out is None or out is inputs[0]):
            if name in _SYMBOLS:
                return operator_ops().binary(_SYMBOLS[name], *inputs, out=out)
            if name in _MIRRORED:
                return operator_ops().binary(_MIRRORED[name], *reversed(inputs))
        return _foreign_call(f"numpy.{name}", getattr(ufunc, method), inputs, keywords)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function in (np.shape, np.ndim, np.size) and args:
            return function(np.broadcast_to(0, self.shape), *args[1:], **kwargs)
        return _foreign_call(f"numpy.{function.__name__}", function, args, kwargs)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """For an operator, PyTorch takes a `TypeError` as its cue to leave the work to us."""
        name = function.__name__
        if name in _TORCH_IN_PLACE and len(args) == 2 and not kwargs:
            return operator_ops().binary(_TORCH_IN_PLACE[name], *args, out=args[0])
        return _foreign_call(f"torch.{name}", function, args, kwargs or {})

    def _stepped(self, steps: Steps) -> "Traced":
        scope = self._scope()
        like = follow(self._view, steps)
        if like is None:  # as in NumPy, such a reshape gives a copy
            return scope.own(viewed(scope.graph, self._operand(), steps, scope.tapes, True)[0])
        return Traced(self._cell, self._steps + steps, like)

    def _is(self, other: object) -> bool:
        """Whether they are the same view of one array."""
        return isinstance(other, Traced) and (self._cell, self._steps) == (
            other._cell,
            other._steps,
        )

    @property
    def _is_valid(self) -> bool:
        home, scope = self._cell.scope, current.get()
        return home.is_open and scope is not None and scope.graph is home.graph

    def _scope(self) -> "Scope":
        """The current one, in which it must be valid."""
        if not self._is_valid:
            raise self._escaped()
        scope: Scope = current.get()
        return scope

    def _escaped(self) -> ArgumentError:
        return ArgumentError(
            f"a traced value of {self._cell.scope.name} is used outside that call "
            f"({users_line()}). Return it instead of storing it; with grad, return it as aux and "
            "pass has_aux=True"
        )

    def _read(self) -> tuple[Operand, bool]:
        """Its present contents, and whether they lie in the cell's own memory."""
        scope = self._scope()
        if not self._steps:
            return self._cell.operand, True
        return viewed(scope.graph, self._cell.operand, self._steps, scope.tapes)

    def _operand(self) -> Operand:
        return self._read()[0]

    @property
    def _is_active(self) -> bool:
        """Whether a gradient that is being taken depends on it."""
        value = self._cell.operand.value
        return value is not None and not value.tapes.isdisjoint(self._scope().tapes)

    def _concrete(self, use: str) -> Any:
        """The real array. `use` says what wants it."""
        if self._scope().graph.is_symbolic:
            raise ArgumentError(
                f"{use} needs the data of a traced value, which it does not have inside capture "
                f"({users_line()}). Choose with anydnn.where, or return the value and look at it "
                "outside"
            )
        return self._operand().array

    def _stored(self, name: str, old: Any) -> Any:
        """What an attribute that held `old` should hold, when this is assigned to it."""
        scope = self._scope()
        held = scope.attribute(name, old)._cell if is_array(old) else None
        is_old = held and (held is self._cell or held.operand.array is self._cell.operand.array)
        if is_old and not self._steps:  # as after ``self.total += x``
            return old
        if scope.graph.is_symbolic or self._is_active:
            raise ArgumentError(
                f"a traced value cannot outlive its function in {name} ({users_line()}). Return "
                "it, or write it into an array that is there, as in self.name[...] = "
                "anydnn.stop_gradient(value)"
            )
        self._cell.is_shared = True
        return self._operand().array

    def _foreign(self, use: str) -> Any:
        """The real array, where no gradient can be cut off and nothing frozen."""
        scope = self._scope()
        if not scope.tapes and not scope.graph.is_symbolic:
            return self._operand().array
        name = use.rpartition(".")[2]
        name = _OUR_NAMES.get(name, name)
        is_op = getattr(import_module("anydnn"), name, None) in BY_FUNCTION
        instead = f"anydnn.{name}" if is_op else "anydnn's functions and the operators"
        if name in ("sum", "mean", "max", "min", "reshape", "transpose"):
            instead = f"the value's own {name}()"
        elif name in ("tanh", "sigmoid", "relu", "gelu"):
            instead = f"anydnn.activation(x, {name!r})"
        elif use == _TO_NUMPY:  # as in ``table[indices]``
            instead += " (anydnn.take, to index by it)"
        loss = "a replay would leave it out" if scope.graph.is_symbolic else "it has no gradient"
        raise DTypeError(
            f"{use} cannot take a traced value, as {loss} ({users_line()}). Use {instead}, or put "
            "the code in a layer that defines vjp"
        )


def _foreign_call(name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    def real(_: str, leaf: Any) -> Any:
        return leaf._foreign(name) if isinstance(leaf, Traced) else leaf

    return function(*trees.mapped(real, tuple(args)), **trees.mapped(real, kwargs))


def explain(error: TypeError) -> None:
    """JAX and CuPy ask a traced value nothing. They raise an error that names its type."""
    if repr(Traced) in str(error):
        raise DTypeError(
            f"another library cannot take a traced value ({users_line(error)}). Use anydnn's "
            "functions and the operators, or put the code in a layer that defines vjp"
        ).with_traceback(error.__traceback__) from None


def viewed(
    graph: Graph, source: Operand, steps: Steps, tapes: Tapes, must_copy: bool = False
) -> tuple[Operand, bool]:
    """A view, or else a copy; and which. Of `tapes`, those that `source` is on follow it."""
    library, _, address, like, device = opened = Opened.of("a value", source.array)
    tapes = tapes & source.value.tapes if source.value else NO_TAPES
    view = None if must_copy else follow(like, steps)
    is_view = view is not None
    if view is None:
        shape = shape_after(like.shape, steps)
        bare = View(shape, packed_strides(shape), like.dtype)
    else:
        bare = View(view.shape, view.strides, view.dtype)
    if not graph.is_symbolic:
        array, is_view = _view_or_copy(source.array, opened, steps, view)
        result = Operand(array, Value(bare, device, library, tapes) if tapes else None)
    elif view and source.value:
        value = Value(bare, device, library, tapes, address + view.offset, source.value.root)
        result = Operand(value, value)
    else:
        result = Operand(value := graph.new(bare, device, library, tapes), value)
    if source.value and result.value:
        graph.nodes.append(Viewing({"x": source.value}, {"y": result.value}, steps))
    return result, is_view


def real_view(array: Any, steps: Steps) -> tuple[Any, bool]:
    """As `viewed`, for an array that is not traced."""
    if not steps:
        return array, True
    opened = Opened.of("x", array)
    return _view_or_copy(array, opened, steps, follow(opened.view, steps))


def _view_or_copy(array: Any, opened: Opened, steps: Steps, view: View | None) -> tuple[Any, bool]:
    """`view` is where the steps lead, or None for a copy."""
    if view and not steps:
        return array, True
    found = None if view is None else opened.library.viewed(opened.holder, view)
    if found is None:
        return BY_FUNCTION[primitives.gather].run({"x": array, "steps": steps}), False
    return found, True


def view_of(array: Any, steps: Steps) -> Any:
    """A view of any array, traced or not, or else a copy."""
    scope = current.get()
    traced = scope.lift("x", array) if scope else array
    if isinstance(traced, Traced):
        return traced._stepped(steps)
    try:
        return real_view(array, steps)[0]
    except (ArgumentError, DTypeError):  # a JAX array that is traced or sharded cannot be read
        if not tracers.is_jax_array(array):
            raise
    return tracers.bridge().viewed(array, steps)


def described(name: str, array: Any) -> tuple[View, Device]:
    """Of any array, traced or not."""
    if isinstance(array, Traced):
        view, cell = array._view, array._cell
        cell.device = cell.device or Opened.of(name, cell.operand.array).device
        return view, cell.device
    return Opened.of(name, array)[3:]


class _Escaped(Library):
    """An op reads a traced value as an array only where it is not valid."""

    def read(self, array: Traced) -> NoReturn:
        raise ArgumentError(f"is not an array: {array._escaped()}")

    def describe(self, holder: Any) -> NoReturn:
        raise NotImplementedError

    def allocator(self, view: View, device: Device) -> NoReturn:
        raise NotImplementedError


LIBRARIES[Traced] = _Escaped()
