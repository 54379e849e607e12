"""`capture`: a function as one fused program."""

import threading
import warnings
from collections.abc import Callable, Hashable
from functools import update_wrapper
from operator import call
from types import MethodType
from typing import Any, ParamSpec, TypeVar, cast

from anydnn import settings
from anydnn.arrays.operands import Reading, is_array, prefixed
from anydnn.cuda.device import Device
from anydnn.engines import precedents
from anydnn.errors import ArgumentError, DTypeError
from anydnn.graph import scope, trees
from anydnn.graph.op import current
from anydnn.runtime.program import Program
from anydnn.runtime.replay import Scratch
from anydnn.transforms.capturing import MadeInside
from anydnn.transforms.prepared import Prepared, prepare

P = ParamSpec("P")
R = TypeVar("R")

_MOST_KINDS = 32


class Captured:
    """What `capture` returns. Calls from several threads take turns."""

    __wrapped__: Callable[..., Any]

    def __init__(self, function: Callable[..., Any]) -> None:
        update_wrapper(self, function, updated=())
        self._name, self._options = scope.name_of(function), settings.scoped()
        self._kinds: dict[object, tuple[Prepared | None, object]] = {}
        """From the least recently used. Each keeps the objects that its key knows by identity."""
        self._last: object = None
        self._scratches: dict[Device, Scratch] = {}
        self._lock = threading.RLock()

    __reduce__ = Program.__reduce__

    def __repr__(self) -> str:
        return f"<Captured {self._name}, prepared for {len(self._kinds)} kinds of arguments>"

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if current.get() is None:
            with self._lock:
                prepared, reading = self._prepared(args, kwargs)
                if prepared:
                    return prepared(reading)
        with settings.under(self._options or settings.current()):
            return scope.run(self.__wrapped__, self._name, args, kwargs)

    def _prepared(self, args: Any, kwargs: Any) -> tuple[Prepared | None, Reading]:
        arrays: dict[str, Any] = {}
        others: list[object] = []
        form: object = None  # as most calls have it, with nothing but arrays by position
        if kwargs or not all(map(is_array, args)):
            form = _form(args, "args", arrays, others), _form(kwargs, "kwargs", arrays, others)
        else:
            arrays = {f"args[{index}]": array for index, array in enumerate(args)}
        try:
            reading = Reading(list(arrays.values()), list(arrays))
        except (ArgumentError, DTypeError) as error:
            raise prefixed(error, "capture: ") from None
        options = self._options or settings.current()
        key = (form, reading.key, options)
        found = self._kinds.get(key)
        if found is None or (found[0] and not all(map(call, found[0].guards))):
            try:
                with settings.under(options), precedents.ignored():
                    found = prepare(self.__wrapped__, args, kwargs, self._scratches), others
            except MadeInside as line:
                found = None, others
                warnings.warn(
                    f"capture: {self._name} uses an array ({line}) that another library makes "
                    "inside it, so it is run call by call. To have it fused, make that array "
                    "outside, even if it is only arithmetic on a global array",
                    stacklevel=3,
                )
        if found is not self._last:
            self._kinds.pop(key, None)
            self._kinds[key] = self._last = found
            if len(self._kinds) > _MOST_KINDS:
                del self._kinds[next(iter(self._kinds))]
        return found[0], reading


def _form(tree: Any, name: str, arrays: dict[str, Any], others: list[object]) -> object:
    """All about `tree` but its arrays, which are added to `arrays`."""
    children = trees.children(tree)
    if children is not None:
        parts = [_form(item, f"{name}[{key!r}]", arrays, others) for key, item in children.items()]
        return type(tree), trees.description(tree), *parts
    if is_array(tree):
        arrays[name] = tree
        return None
    if isinstance(tree, float):
        return type(tree), repr(tree)  # NaN is not equal to itself, and -0.0 is equal to 0.0
    others.append(tree)
    is_value = isinstance(tree, Hashable) and not isinstance(tree, trees.Leaf)  # as a layer is not
    return type(tree), tree if is_value else id(tree)


def capture(f: Callable[P, R], /, *args: Any, **kwargs: Any) -> Callable[P, R]:
    """Run a function as one fused program: on a GPU, as one CUDA graph.

    The first call traces `f`: it gets values that have no data, and nothing runs. Bias, residual
    and activation then go into the convolution, `dense` or norm before them, chains of pointwise
    ops become one kernel, and what no result needs is dropped. Later calls replay that program.
    It is prepared again for arguments of another shape, dtype or layout, and for other numbers;
    the last 32 programs are kept.

    Arrays that `f` reaches by itself, such as weights, are used in place and kept alive, so later
    writes to them are seen. Python numbers and control flow are frozen.

    Parameters
    ----------
    f : function
        It may call anydnn's functions, layers, `vjp`, `grad` and optimizers.
    *args, **kwargs
        Examples of its arguments, for which it is prepared at once. No array changes.

    Returns
    -------
    function
        Its arrays may be nested in tuples, lists and dicts. Each call gives new results.

    Examples
    --------
    >>> @dnn.capture
    ... def step(x):
    ...     return dnn.softmax(dnn.activation(x, "relu") * 2)
    >>> step(np.array([[-1.0, 0.0]]))
    array([[0.5, 0.5]])
    """
    if not callable(f):
        raise DTypeError(f"capture: f must be a function; got {type(f).__name__}")
    captured = Captured(f)
    if (args or kwargs) and current.get() is None:
        captured._prepared(args, kwargs)
    return cast(Callable[P, R], captured)
