"""`Backward`: what `vjp` returns beside the result."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

from anydnn.arrays import dtypes
from anydnn.arrays.operands import Opened, is_array, prefixed
from anydnn.arrays.view import Shape, View
from anydnn.cuda.device import Device
from anydnn.errors import ArgumentError, DTypeError
from anydnn.graph import pullbacks, trees
from anydnn.graph.bundles import unpack
from anydnn.graph.lines import users_line
from anydnn.graph.nodes import Call, Value
from anydnn.graph.op import NAMED_ERRORS, current
from anydnn.graph.trace import gradient_name, parse_blend
from anydnn.graph.traced import Traced, described
from anydnn.problems import checks
from anydnn.runtime.program import Program
from anydnn.transforms.recorded import Recorded


class Backward:
    """The backward pass of one call. It may run any number of times, from any thread.

    It borrows the inputs and results that it reads. Once anydnn or PyTorch has written to one of
    them, it raises `ArgumentError`. Other writes cannot always be seen.

    Attributes
    ----------
    inputs : dict
        The arguments that have gradients, under the same names.
    """

    def __init__(self, name: str, inputs: dict[str, Any]) -> None:
        self._name, self.inputs, scope = name, inputs, current.get()
        self._home = scope.root if scope and scope.graph.is_symbolic else None

    __reduce__ = Program.__reduce__

    def __repr__(self) -> str:
        names = ", ".join(self.inputs) if len(self.inputs) < 8 else f"{len(self.inputs)} inputs"
        return f"<Backward of {self._name} for {names}>"

    def __call__(
        self,
        dy: Any = None,
        *,
        out: Mapping[str, Any] | None = None,
        alpha: float = 1,
        beta: float = 0,
    ) -> dict[str, Any]:
        """The gradients of the inputs, by name.

        Parameters
        ----------
        dy : array
            The gradient of the result, which is not changed. For a scalar it may be a number,
            and defaults to 1. Several results take the same tuples, lists and dicts that they
            came in, with None for zero.
        out : dict, optional
            Arrays to write gradients into, by name.
        alpha, beta : float
            Each gradient is ``alpha * gradient``, plus ``beta * out[name]`` where that is given.
        """
        out = {} if out is None else out
        try:
            if self._home and self._home is not getattr(current.get(), "root", None):
                raise ArgumentError(
                    f"it was made inside {self._home.name}, which is captured, and is used outside "
                    f"that call ({users_line()}). Call it there, and return the gradients"
                )
            if not isinstance(out, Mapping) or not out.keys() <= self._names():
                came = list(out) if isinstance(out, Mapping) else type(out).__name__
                names = list(self._names())
                raise ArgumentError(f"out must be a dict with names out of {names}; got {came}")
            return self._run(dy, out, checks.number("alpha", alpha), beta)
        except NAMED_ERRORS as error:
            raise prefixed(error, f"{self._name} backward: ") from None

    def _names(self) -> Any:
        return self.inputs.keys()

    def _run(self, dy: Any, out: Mapping[str, Any], alpha: float, beta: float) -> dict[str, Any]:
        raise NotImplementedError


class OfOp(Backward):
    """The graph of one node, whose own kernels blend the gradients into `out`."""

    def __init__(self, call: Call, inputs: dict[str, Any]) -> None:
        super().__init__(call.op.name, inputs)
        self._call = call

    def _run(self, dy: Any, out: Mapping[str, Any], alpha: float, beta: float) -> dict[str, Any]:
        dys, scale = self._incoming(dy)
        wrt, bundles = self._call.planned.wrt, self._call.op.traits.get("bundles", ())
        targets: dict[str, Any] = {}
        for name, given in self.inputs.items():
            arrays = [out.get(name)] * len(wrt[name])
            if arrays[0] is not None and name in bundles:
                target = unpack(gradient_name(name), out[name])
                if target.description != unpack(name, given).description:
                    raise ArgumentError(f"{gradient_name(name)} must be made up as {name} is")
                arrays = list(target.arrays.values())
            targets.update(zip(wrt[name], arrays, strict=True))
        if not targets:
            return {}
        found = iter(pullbacks.pull(self._call, dys, targets, scale * alpha, beta))
        gradients = {}
        for name, given in self.inputs.items():
            arrays = [next(found) for _ in wrt[name]]
            if name not in bundles:
                gradients[name] = arrays[0]
            else:
                gradients[name] = out.get(name) or unpack(name, given).pack(arrays)
        return gradients

    def _incoming(self, dy: Any) -> tuple[list[Any], float]:
        """The gradient of each result, and the factor that a number stands for."""
        trace = self._call.planned.trace
        count = len(trace.results) + len(trace.absent)
        if count > 1:
            if not isinstance(dy, tuple | list) or len(dy) != count:
                raise ArgumentError(f"dy must be a tuple of {count}, one for each result")
            for place in trace.absent:
                if dy[place] is not None:
                    raise ArgumentError(f"dy[{place}] must be None, as that result is")
            return [item for index, item in enumerate(dy) if index not in trace.absent], 1.0
        (y,) = trace.results.values()
        if dy is not None and (y.ndim or not isinstance(dy, Real)):
            return [dy], 1.0
        if y.ndim:
            raise ArgumentError(f"dy is needed, with the result's shape {y.shape}")
        return [None], 1.0 if dy is None else checks.number("dy", dy)


class OfFunction(Backward):
    """`wanted` has a tree for each of `inputs`."""

    def __init__(
        self, name: str, recorded: Recorded, inputs: dict[str, Any], wanted: dict[str, Any]
    ) -> None:
        super().__init__(name, inputs)
        self._recorded, self._wanted = recorded, wanted

        def like(name: str, leaf: Any) -> _Like | None:
            if value := recorded.values.get(name):
                return _Like(value.view, value.device, value)
            return _Like(*described(name, leaf), None) if is_array(leaf) else None

        self._results = trees.mapped(like, recorded.result, keeps=False)
        del recorded.result

    def _names(self) -> Any:
        return self._wanted.keys()

    def _run(self, dy: Any, out: Mapping[str, Any], alpha: float, beta: float) -> dict[str, Any]:
        if dy is None and type(self._results) is not _Like:
            raise ArgumentError("dy is needed, made up as the result is, with None for zero")
        seeds = []
        for name, like, item in _paired(
            "dy", self._results, 1.0 if dy is None else dy, "the result"
        ):
            if dy is None and like.view.ndim:
                raise ArgumentError(f"dy is needed, with the result's shape {like.view.shape}")
            if isinstance(item, Real) and not like.view.ndim:
                item = checks.number(name, item)
            else:
                _check(name, item, like.view.shape, [like.view.dtype], like.device)
            seeds.append((like.value, item))
        targets = {}
        for name, wanted, array in _paired("out", self._wanted, out, "its gradient"):
            value = wanted.value
            _check(name, array, wanted.shape, dtypes.of_gradient(value.dtype), value.device)
            _check_writable(name, array)
            targets[name] = array
        _, alpha, beta = parse_blend(alpha, beta, bool(targets))
        gradients = self._recorded.gradients(seeds, self._wanted)

        def scaled(name: str, gradient: Any) -> Any:
            is_done = gradient is None or name in targets
            return gradient if is_done else pullbacks.blended(gradient, None, alpha, 0)

        def written(name: str, gradient: Any) -> Any:
            target = targets.get(name)
            return gradient if target is None else pullbacks.blended(gradient, target, alpha, beta)

        # The writes come last, so that running out of memory leaves no sum half added to.
        gradients = gradients if alpha == 1 else trees.mapped(scaled, gradients, "out")
        found: dict[str, Any] = trees.mapped(written, gradients, "out") if targets else gradients
        return found


class _Like:
    """Stands for a result, without keeping it alive."""

    def __init__(self, view: View, device: Device, value: Value | None) -> None:
        self.view, self.device, self.value = view, device, value


def _paired(name: str, tree: Any, given: Any, meaning: str) -> list[tuple[str, Any, Any]]:
    """Each leaf of `given` that is not None, with its name and the leaf of `tree` at its place."""
    if given is None or tree is None:
        return []
    own = trees.children(tree)
    if own is None:
        return [(name, tree, given)]
    theirs = dict(given) if isinstance(given, Mapping) else trees.children(given)
    is_row = isinstance(tree, tuple | list)
    if theirs is None or not (
        theirs.keys() == own.keys() if is_row else theirs.keys() <= own.keys()
    ):
        form = f"a {type(tree).__name__} of {len(own)}" if is_row else f"keyed by {list(own)}"
        raise ArgumentError(f"{name} must be {form}, as {meaning} is")
    return [
        pair
        for k, item in theirs.items()
        for pair in _paired(f"{name}[{k!r}]", own[k], item, meaning)
    ]


def _check(
    name: str, array: Any, shape: Shape, allowed: list[dtypes.DType], device: Device
) -> None:
    view, own = described(name, array)
    if own is not device:
        raise ArgumentError(f"{name} is on {own} but the result is on {device}")
    if view.shape != shape:
        raise ArgumentError(f"{name} must have shape {shape}; got {view.shape}")
    if view.dtype not in allowed:
        raise DTypeError(
            f"{name} must have dtype {' or '.join(map(str, allowed))}; got {view.dtype}"
        )


def _check_writable(name: str, array: Any) -> None:
    if isinstance(array, Traced):
        return
    library, holder, _, view, _ = Opened.of(name, array)
    try:
        if view.overlaps_itself:
            raise ArgumentError("is broadcast; pass an array with its own memory")
        library.will_write(holder)
    except ArgumentError as error:
        raise prefixed(error, f"{name} ") from None
