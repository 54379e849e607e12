"""The ops behind every optimizer, and behind `EMA`. They write their operands in place."""

from dataclasses import dataclass
from typing import Any

from anydnn.arrays import dtypes
from anydnn.graph.bundles import Bundle, Unpacked
from anydnn.graph.op import op
from anydnn.graph.trace import Trace
from anydnn.problems import checks
from anydnn.problems.elementwise import Copy
from anydnn.problems.problem import Tensor
from anydnn.problems.reduce import Reduce
from anydnn.problems.update import CHUNK, COUNTS, Average, Method, Setting, SumGradients, Update

STEPPED = ("parameter", "gradient", "master", "first moment", "second moment", "sum")
AVERAGED = ("value", "master", "average")


@dataclass(frozen=True)
class Table:
    """For each parameter's name, an array or None in each of `roles`, and any constants."""

    roles: tuple[str, ...]
    rows: dict[str, tuple[Any, ...]]
    constants: tuple[Any, ...] = ()

    def _unpacked(self, _: str) -> Unpacked:
        arrays = {
            _label(role, name): array
            for name, row in self.rows.items()
            for role, array in zip(self.roles, row, strict=True)
            if array is not None
        }
        return Unpacked(arrays, (tuple(self.rows), tuple(arrays), self.constants), list)


def _label(role: str, name: str) -> str:
    return f"the {role} of {name}" if role != "parameter" else f"the parameter {name}"


def _columns(table: Bundle, roles: tuple[str, ...]) -> list[Any]:
    names = table.description[0]
    return [tuple(table.tensors.get(_label(role, name)) for name in names) for role in roles]


@op(bundles=("table",))
def _step(
    t: Trace,
    table: Bundle,
    lr: Tensor,
    steps: Tensor,
    counts: Tensor,
    summed: Tensor | None,
    scale: Tensor | None,
    *,
    method: Method,
) -> None:
    names, _, (places, settings) = table.description
    parameters, given, masters, first, second, sums = _columns(table, STEPPED)
    gradients: Any = tuple(
        gradient and _admitted(t, name, parameter, gradient)
        for name, parameter, gradient in zip(names, parameters, given, strict=True)
    )
    parts = squares = None
    if scale or method.clip_norm is not None:
        parts = Tensor.empty((2, sum(-(-p.size // CHUNK) for p in parameters)), dtypes.FLOAT64)
    if parts or summed:
        t.assist(SumGradients(gradients, sums, summed, parts, places))
    if parts:
        t.assist(Reduce(parts, squares := parts.like((2, 1))))
    arrays = parameters, sums if summed else gradients, masters, first, second
    shared = squares, steps, summed, counts, scale
    rows = places, tuple(map(bool, given)), tuple(map(Setting._make, settings))
    t.assist(Update(*arrays, t.on_device(lr), *shared, *rows, method))


@_step.public
def step(
    table: Table,
    lr: Any,
    steps: Any,
    counts: Any,
    summed: Any = None,
    scale: Any = None,
    *,
    method: Method,
) -> None:
    """One call of `Update`. The constants of `table` are its places and its settings."""


def _admitted(t: Trace, name: str, parameter: Tensor, gradient: Tensor) -> Tensor:
    """The gradient, in the parameter's memory order where that matters."""
    label, floats = _label("gradient", name), {_label("parameter", name): parameter}
    is_wide = gradient.dtype == dtypes.FLOAT32 and parameter.dtype.itemsize == 2
    checks.floats(**floats, **({} if is_wide else {label: gradient}))
    checks.shaped(label, gradient, parameter.shape, "the parameter's")
    if t.device.is_gpu and not gradient.is_packed(parameter.order):
        t.assist(Copy(gradient, gradient := parameter.like(dtype=gradient.dtype)))
    return gradient


@op(bundles=("table",))
def _average(t: Trace, table: Bundle, decay: Tensor, counts: Tensor | None) -> None:
    values, masters, averages = _columns(table, AVERAGED)
    for name, value, own in zip(table.description[0], values, averages, strict=True):
        checks.floats(**{name: value})
        checks.shaped(name, value, own.shape, "its average's")
    gate = counts and counts.select(0, COUNTS.index("has_updated"))
    t.assist(Average(values, masters, averages, t.on_device(decay), gate))


@_average.public
def average(table: Table, decay: Any, counts: Any = None) -> None:
    """Move each average. With an optimizer's `counts`, only if its last call made an update."""
