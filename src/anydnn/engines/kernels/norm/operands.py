"""The host's side of operands.cuh: a problem's tensors and constants, as its kernels take them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from anydnn.arrays import dtypes
from anydnn.arrays.view import Order, Shape, View
from anydnn.engines.engine import Call, Kernel, Target
from anydnn.engines.kernels.launches import Launch, assemble, instance
from anydnn.engines.kernels.norm.traversal import Traversal
from anydnn.problems.norm import Norm, Normalize
from anydnn.problems.problem import Tensor

GRADIENTS = ("dscale", "dbias")
STATISTICS = ("mean", "variance", "spread")
RUNNING = ("running_mean", "running_var", "momentum")
_DATA = ("x", "residual", "dy", "out", "dresidual", "signs")
_COLUMNS = (*_DATA, *STATISTICS, "scale", "bias", *GRADIENTS, *RUNNING, "partials", "sums")


@dataclass(frozen=True)
class Operands:
    problem: Norm
    tensors: dict[str, Tensor]
    """By the names of operands.cuh."""

    @classmethod
    def of(cls, problem: Norm) -> "Operands":
        names = {"y": "out", "dx": "out", "inverse": "spread"}
        if not isinstance(problem, Normalize):
            names["variance"] = "spread"
        return cls(
            problem, {names.get(n, n): t for n, t in problem.tensors.items() if not t.on_host}
        )

    def having(self, **tensors: Tensor | None) -> "Operands":
        merged: dict[str, Tensor | None] = {**self.tensors, **tensors}
        return replace(self, tensors={name: t for name, t in merged.items() if t})

    def without(self, *names: str) -> "Operands":
        return self.having(**dict.fromkeys(names))

    def only(self, *names: str) -> "Operands":
        return self.without(*self.tensors.keys() - set(names))

    def has(self, *names: str) -> bool:
        """Whether any of these is present."""
        return any(name in self.tensors for name in names)

    @property
    def moved(self) -> list[Tensor]:
        """The tensors of the shape of `x`."""
        views = self._views()
        return [views[name] for name in _DATA if name in views]

    @property
    def columns(self) -> list[View | None]:
        return list(map(self._views().get, _COLUMNS))

    def _views(self) -> dict[str, Tensor]:
        """Signs are walked bit by bit."""
        x, order = self.problem.x, self.problem.sign_order
        bits = {"signs": Tensor.empty(x.shape, x.dtype, order)} if self.has("signs") else {}
        return self.tensors | bits

    def scratch(self, shape: Shape, fields: int, order: Order | None = None) -> Tensor:
        """Room for records of `fields` numbers."""
        size = fields * dtypes.accumulator(self.problem.x.dtype).itemsize
        return Tensor.empty(shape, np.dtype((np.void, size)), order)

    def launch(
        self,
        kernel: str,
        template: Sequence[object],
        constants: Sequence[object],
        grid: Shape,
        block: Shape,
    ) -> Launch:
        """Of ``kernel<Operands, *template>(Operands, Scale, Constants, *constants)``."""
        template, constants = (self.type, *template), (self.constants, *constants)
        return Launch(kernel, template, (self.pointers,), constants, grid, block, starts_early=True)

    def traversing(self, kernel: str, traversal: Traversal, *template: object) -> Launch:
        return self.launch(
            f"norm/any_axes.{kernel}",
            (traversal.type, *template),
            (traversal.encoded(),),
            traversal.grid,
            traversal.block,
        )

    def finishing(self, kernel: str, partials: Tensor, kept: Shape) -> Launch:
        """Adds up `partials`, whose last axis is the parts, to the shape `kept`."""
        views = {name: t.unsqueeze(t.ndim) for name, t in self.tensors.items()}
        columns = list(map((views | {"partials": partials}).get, _COLUMNS))
        axes = [axis for axis, n in enumerate((*kept, 1)) if n == 1]
        # As wide as a pack, because the kernel takes one record at a time.
        records = replace(partials, dtype=np.dtype((np.void, 16)))
        traversal = Traversal.of([records], columns, axes, run=128)
        return self.having(partials=partials).traversing(kernel, traversal)

    @property
    def pointers(self) -> list[Tensor | None]:
        return list(map(self.tensors.get, _COLUMNS))

    @property
    def type(self) -> str:
        data = self.problem.x.dtype
        wide = dtypes.accumulator(data)
        roles = ("scale", "bias", "dscale", "dbias"), ("mean",), ("running_mean",), ("momentum",)
        found = (next((self.tensors[n].dtype for n in r if self.has(n)), wide) for r in roles)
        return instance("Operands", data, *found)

    @property
    def constants(self) -> list[object]:
        formula = self.problem.formula
        n = formula.group_size(self.problem.x.shape)
        outputs = map(self.tensors.get, ("out", "dresidual", "dscale", "dbias"))
        blends = [int(tensor.blend) if tensor else 0 for tensor in outputs]
        reals = formula.eps, formula.activation.coef, 1 / n, n / max(n - 1, 1)
        is_inverted = isinstance(self.problem, Normalize) or self.problem.inverse is not None
        return [*reals, formula.centered, is_inverted, *blends]


def assembled(problem: Norm, target: Target, launches: Iterable[Launch]) -> Kernel:
    """A momentum on the host goes with the launch as its alpha, which saves a copy to the GPU."""
    kernel = assemble(problem, target, *launches)
    momentum = problem.tensors.get("momentum")
    if not momentum or not momentum.on_host:
        return kernel
    slot = list(problem.tensors).index("momentum")

    def launch(pointers: Sequence[int], call: Call) -> None:
        kernel.launch(pointers, call._replace(alpha=float(momentum.at(pointers[slot]))))

    return replace(kernel, launch=launch)
