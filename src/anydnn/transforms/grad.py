"""`grad`, `value_and_grad` and `stop_gradient`."""

from collections.abc import Callable, Sequence
from functools import wraps
from numbers import Number
from typing import Any, ParamSpec, TypeVar

from anydnn.arrays import dtypes, tracers
from anydnn.arrays.operands import is_array
from anydnn.errors import ArgumentError, DTypeError
from anydnn.graph import trees, writes
from anydnn.graph.op import current
from anydnn.graph.scope import name_of
from anydnn.graph.traced import Traced, described
from anydnn.problems import checks
from anydnn.runtime.undo import Attempt
from anydnn.transforms.recorded import Recorded, has_gradient, has_number, is_layer

P = ParamSpec("P")
R = TypeVar("R")


def value_and_grad(
    f: Callable[P, R], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[P, tuple[R, Any]]:
    """Make a function that returns the result of `f` and its gradient.

    Parameters
    ----------
    f : function
        It returns a floating-point array of shape (), such as a loss.
    argnums : int or sequence of int
        The position of the argument whose gradient is wanted. Several give a tuple of gradients.
        An argument may be an array, a layer, an `RNNWeights`, or tuples, lists and dicts of
        these. Its gradient is made up in the same way, and a layer's is a dict by parameter name.
    has_aux : bool
        Whether `f` returns a pair: the loss, and anything else, which is passed through.

    Examples
    --------
    >>> loss, gradient = dnn.value_and_grad(lambda x: (x**2).sum())(np.array([1.0, 2.0]))
    >>> float(loss), gradient
    (5.0, array([2., 4.]))
    """
    if not callable(f):
        raise DTypeError(f"grad: f must be a function; got {type(f).__name__}")
    name, has_aux = name_of(f), checks.flag("grad: has_aux", has_aux)
    asked = argnums if isinstance(argnums, Sequence) else [argnums]
    positions = [checks.integer("grad: argnums", position) for position in asked]

    @wraps(f, updated=())
    def checked(*args: Any, **kwargs: Any) -> Any:
        result = f(*args, **kwargs)
        if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
            raise DTypeError(f"grad: with has_aux, {name} must return a pair; got {_kind(result)}")
        loss = result[0] if has_aux else result  # type: ignore[index]
        view = described("the result", loss)[0] if is_array(loss) else None
        if view is None or view.ndim or view.dtype not in dtypes.FLOATS:
            advice = "Reduce it with sum() or mean(), or use vjp"
            if isinstance(loss, tuple | list):
                advice = "To return more, pass has_aux=True"
            elif view and view.dtype.kind == "c":
                advice = "A loss is real: take abs or anydnn.real of it"
            raise (ArgumentError if view and view.ndim else DTypeError)(
                f"grad: {name} must return a floating-point scalar, an array of shape (); got "
                f"{_kind(loss)}. {advice}"
            )
        return result

    checked.__name__ = name

    @wraps(f, updated=())
    def both(*args: Any, **kwargs: Any) -> Any:
        places = [_checked_place(name, position, args) for position in positions]
        if len(set(places)) < len(places):
            raise ArgumentError(f"grad: argnums names an argument twice; got {argnums!r}")
        with Attempt():  # the backward pass may refuse too
            recorded = Recorded(checked, args, kwargs, places)
            seed = recorded.values.get("[0]" if has_aux else ""), 1.0
            gradients = recorded.gradients([seed], recorded.wanted, is_last=True)
        return recorded.result, tuple(gradients) if asked is argnums else gradients[0]

    return both


def grad(
    f: Callable[P, Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[P, Any]:
    """As `value_and_grad`, for the gradient alone; with `has_aux`, for ``(gradient, aux)``.

    The gradient of a gradient works through convolutions, `dense`, `matmul`, views, sums and
    pointwise ops.

    Examples
    --------
    >>> cube = lambda x: x**3
    >>> dnn.grad(cube)(np.array(2.0)), dnn.grad(dnn.grad(cube))(np.array(2.0))
    (array(12.), array(12.))
    """
    both = value_and_grad(f, argnums, has_aux)

    @wraps(f, updated=())
    def gradient(*args: Any, **kwargs: Any) -> Any:
        result, gradients = both(*args, **kwargs)
        return (gradients, result[1]) if has_aux else gradients

    return gradient


def stop_gradient(x: R) -> R:
    """`x` as a constant, through which no gradient passes. It may hold tuples, lists and dicts.

    For an argument of the function, or a value made in it, later writes to `x` do not change it.

    Examples
    --------
    >>> dnn.grad(lambda x: x * dnn.stop_gradient(x))(np.array(3.0))
    array(3.)
    """

    def stopped(_: str, leaf: Any) -> Any:
        if is_layer(leaf):
            raise DTypeError("stop_gradient: takes arrays, not a layer; give it the layer's result")
        if tracers.are_among({"": leaf}):
            return tracers.bridge().stop_gradient(leaf)
        scope = current.get()
        found = scope.lift("x", leaf) if scope and is_array(leaf) else leaf
        return writes.stopped(found) if isinstance(found, Traced) else leaf

    result: R = trees.mapped(stopped, x)
    return result


def _checked_place(name: str, position: int, args: tuple[Any, ...]) -> int:
    if not -len(args) <= position < len(args):
        raise ArgumentError(
            f"grad: argnums is {position}, but {name} got {len(args)} arguments by position"
        )
    argument = args[position]
    if not (has_number(argument) or any(map(has_gradient, trees.flat(argument)))):
        raise DTypeError(
            f"grad: argument {position} of {name} must hold a layer or a floating-point array; got "
            f"{_kind(argument)}"
        )
    return position % len(args)


def _kind(item: Any) -> str:
    if isinstance(item, Number):
        return f"the number {item}"
    return f"{item.dtype} of shape {tuple(item.shape)}" if is_array(item) else type(item).__name__
