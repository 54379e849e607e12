"""Optimizers. On a GPU a few launches update all the parameters, and the host never waits."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, ParamSpec, TypeVar, cast

import numpy as np

import anydnn as dnn
from anydnn import lazy
from anydnn.arrays import dtypes, tracers
from anydnn.errors import ArgumentError, DTypeError
from anydnn.graph.op import Arguments
from anydnn.nn import groups, scaling, update
from anydnn.nn.held import Follower
from anydnn.nn.layer import Layer
from anydnn.nn.storage import Place, array_at, as_operand, describe, largest, placed
from anydnn.problems import checks
from anydnn.problems.update import COUNTS, FIRST_SCALE, Method, Setting

P = ParamSpec("P")
R = TypeVar("R")
Kind = Literal["SGD", "Adam", "AdamW"]
Patterns = Mapping[str, Mapping[str, Any]]


@lazy.lacks(
    {
        "zero_grad": (
            "Leave the call out, as step takes new gradients each time. To add up those of "
            "several calls, make the optimizer with accumulate="
        ),
        "param_groups add_param_group": (
            "Read and set optimizer.lr. To give some parameters other settings, make the "
            "optimizer with groups="
        ),
        "state_dict load_state_dict": "Pass the optimizer to nn.save and nn.load",
    }
)
class Optimizer(Follower):
    """What `SGD`, `Adam` and `AdamW` share."""

    # With no other attributes, setting a fixed value such as `momentum` fails, as it should.
    __slots__ = ("_default", "_groups", "_lr", "_method", "_names", "_settings")

    def __init__(
        self,
        kind: Kind,
        model: Layer,
        numbers: dict[str, Any],
        clip_norm: float | None,
        patterns: Patterns | None,
        accumulate: int,
        loss_scale: str | None,
        nesterov: bool = False,
    ) -> None:
        super().__init__(kind, model)
        own = Setting(**groups.fields(f"{kind}: ", numbers))
        self._lr, self._default = np.array(own.share), own._replace(share=1.0)
        self._groups = () if patterns is None else groups.parse(kind, patterns, own.share, numbers)
        places = self._places()
        self._names, self._settings = tuple(places), self._resolved(kind, self._groups)
        has_momentum = any(setting.momentum for setting in (own, *self._settings))
        if checks.flag(f"{kind}: nesterov", nesterov) and not has_momentum:
            raise ArgumentError(f"{kind}: nesterov needs a momentum above 0")
        if (calls := checks.integer(f"{kind}: accumulate", accumulate, 1)) >= 1 << 31:
            raise ArgumentError(f"{kind}: accumulate must be below 2**31; got {calls}")
        self._method = Method(
            kind,
            int(has_momentum) if kind == "SGD" else 2,
            _limit(kind, clip_norm),
            calls,
            bool(nesterov),
        )
        shared = {"steps": np.zeros(len(places), np.int32)}
        shared["counts"] = np.zeros(len(COUNTS), np.int32)
        if self._method.accumulate > 1:
            shared["summed"] = shared["steps"].copy()
        if loss_scale is not None:
            checks.choice(f"{kind}: loss_scale", loss_scale, ("dynamic",))
            shared["scale"] = np.array(FIRST_SCALE, np.float32)
        lead = next(iter((model._variables() or places).values()), (self._lr,))[0]
        self._state |= {name: dnn.to_device(a, describe(lead)[1]) for name, a in shared.items()}
        self._refresh()

    @property
    def lr(self) -> float:
        """The learning rate. It may be set at any time, also between the replays of a capture.

        The rates of the groups keep their proportions to it.
        """
        return cast(float, largest(self._lr))

    @lr.setter
    def lr(self, value: float) -> None:
        name = f"{self._method.kind}: lr"
        self._lr = self._number(name, self._lr, value, partial(groups.at_least_zero, name))

    @property
    def steps(self) -> int:
        """The most updates that any parameter has had. Reading it waits for the GPU."""
        return cast(int, largest(self._state["steps"]))

    @property
    def loss_scale(self) -> float | None:
        """What the loss is multiplied by now, if it is scaled. Reading it waits for the GPU."""
        return largest(self._state["scale"]) if "scale" in self._state else None

    def value_and_grad(
        self, f: Callable[P, R], argnums: int = 0, has_aux: bool = False
    ) -> Callable[P, tuple[R, dict[str, Any]]]:
        """As `anydnn.value_and_grad`, for the model that is argument `argnums` of `f`.

        With ``loss_scale="dynamic"`` the gradients are those of the loss times `loss_scale`, and
        `step` takes no others. The loss itself is returned as `f` gives it. Pass each dict of
        gradients to `step` before computing the next, since a step may change the scale.

        Examples
        --------
        >>> from anydnn import nn
        >>> model = nn.Dense(2, 1).to(dtype="float16")
        >>> optimizer = nn.SGD(model, lr=0.1, loss_scale="dynamic")
        >>> error = lambda model, x: (model(x) ** 2).mean()
        >>> loss, gradients = optimizer.value_and_grad(error)(model, np.ones((4, 2), np.float16))
        >>> optimizer.step(gradients)  # they overflow, so it only lowers the scale
        >>> optimizer.steps, optimizer.loss_scale
        (0, 32768.0)
        """
        differentiate: Any = (tracers.bridge("training") if self._is_apart else dnn).value_and_grad
        if "scale" in self._state:
            differentiate = partial(scaling.value_and_grad, differentiate, self._state["scale"])
        both: Callable[P, tuple[R, dict[str, Any]]] = differentiate(f, argnums, has_aux)
        return both

    def step(self, gradients: Mapping[str, Any]) -> None:
        """Update, in place, the parameters that have a gradient. The others stay as they are.

        Parameters
        ----------
        gradients : dict
            By parameter name, as a model's backward pass gives them. Those of its inputs are
            passed over. They may be of any library and memory order, and are not changed. A 16-bit
            parameter's may be float32.
        """
        kind, held = self._method.kind, self._refresh()
        if not isinstance(gradients, Mapping):
            raise DTypeError(f"{kind}: gradients must be a dict; got {type(gradients).__name__}")
        scaling.check(kind, gradients, self._state.get("scale"))
        given = {name: g for name in held.arrays if (g := gradients.get(name)) is not None}
        if len(gradients) > len(given) and (
            others := gradients.keys() - held.arrays.keys() - {"x"}
        ):
            self._refuse({name: gradients[name] for name in others})
        if not given:
            advice = "see the wrt of vjp" if held.arrays else "none is unfrozen"
            raise ArgumentError(f"{kind}: got the gradient of no parameter; {advice}")
        arguments = partial(self._arguments, held.arrays, given)
        held.shortcuts.call(update.step, list(given), list(given.values()), arguments)

    def __repr__(self) -> str:
        return f"<{self._method.kind} with lr={self.lr} after {self.steps} steps>"

    @property
    def _moments(self) -> tuple[str, str]:
        """What the two are called, whether or not it has them."""
        return "momentum_buffer" if self._method.kind == "SGD" else "exp_avg", "exp_avg_sq"

    def _arguments(self, parameters: dict[str, Any], given: dict[str, Any]) -> Arguments:
        """For `update.step`. A parameter that has a sum takes part even with no new gradient."""
        state, roles = self._state, ("master", *self._moments, "sum")
        chosen = parameters if "summed" in state else given
        places = tuple(place for place, name in enumerate(self._names) if name in chosen)
        rows = {
            name: (parameters[name], given.get(name), *(state.get(f"{r}/{name}") for r in roles))
            for name in map(self._names.__getitem__, places)
        }
        table = update.Table(
            update.STEPPED, rows, (places, tuple(self._settings[p] for p in places))
        )
        shared = {name: state.get(name) for name in ("steps", "counts", "summed", "scale")}
        return {"table": table, "lr": as_operand(self._lr), **shared, "method": self._method}

    def _refuse(self, others: dict[str, Any]) -> None:
        """Unless these are the gradients of inputs or of empty parameters."""
        kind, names = self._method.kind, others.keys() - self._model._caller.signature.parameters
        if frozen := [name for name in self._names if others.get(name) is not None]:
            raise ArgumentError(f"{kind}: got a gradient for {frozen[0]}, which is frozen")
        if names and (unknown := names - {own[0] for _, own in self._model._uses()}):
            raise ArgumentError(f"{kind}: the model has no parameter {sorted(map(str, unknown))}")

    def _uses(self) -> list[tuple[Place, list[str]]]:
        """Every parameter that it could train, frozen or not, with all its names."""
        return [(place, names) for place, names in self._model._uses() if math.prod(place[0].shape)]

    def _places(self) -> dict[str, Place]:
        return {names[0]: place for place, names in self._uses()}

    def _resolved(self, kind: str, chosen: groups.Groups) -> tuple[Setting, ...]:
        return groups.settings(kind, chosen, self._default, (names for _, names in self._uses()))

    def _prepare(self) -> dict[str, Place]:
        """A parameter gets its state when it is first found unfrozen, and then keeps it."""
        variables = self._model._variables()
        places = {name: variables[name] for name in self._names if name in variables}
        for name, place in places.items():
            self._state |= self._lacking(name, place)
        return places

    def _lacking_roles(self, name: str, place: Place) -> dict[str, str]:
        """From the key of each array that a parameter does not have yet to its role."""
        roles = self._roles(place) + ("sum",) * ("summed" in self._state)
        return {key: role for role in roles if (key := f"{role}/{name}") not in self._state}

    def _lacking(self, name: str, place: Place) -> dict[str, Any]:
        """Those arrays: its master, and zeros for the others."""
        if not (keys := self._lacking_roles(name, place)):
            return {}
        view, device = describe(parameter := array_at(place), name)
        wide, zeros = dtypes.accumulator(view.dtype), np.broadcast_to(np.float32(0), view.shape)
        return {
            key: placed(name, parameter if role == "master" else zeros, device, wide, view.order)
            for key, role in keys.items()
        }

    def _roles(self, place: Place) -> tuple[str, ...]:
        """The arrays that a parameter keeps from one update to the next."""
        moments = self._moments[: self._method.moments]
        return ("master", *moments) if place[0].dtype.itemsize == 2 else moments

    def _names_in(self, model: Layer) -> dict[str, str]:
        """From its name for each parameter that `model` has too, to that model's."""
        others = {(id(array), steps): names[0] for (array, steps), names in model._uses()}
        keys = {name: (id(array), steps) for name, (array, steps) in self._places().items()}
        return {name: others[key] for name, key in keys.items() if key in others}

    def _for_average(self, model: Layer) -> tuple[dict[str, Any], Any]:
        """The masters of what it trains now, under the names of `model`, and its counts."""
        trained, names, state = self._refresh().arrays, self._names_in(model), self._state
        masters = {names[n]: state.get(f"master/{n}") for n in names if n in trained}
        return masters, state["counts"]

    def _stale(self) -> str:
        return (
            f"{self._method.kind}: the model has other arrays than when this optimizer was made. "
            "Make the optimizer after model.to(), and after replacing a layer or a parameter; "
            "nn.save and nn.load can carry its state over"
        )


class SGD(Optimizer):
    """Gradient descent, as PyTorch's::

        g = gradient + weight_decay * p
        m = momentum * m + g
        p -= lr * (g + momentum * m if nesterov else m)

    A 16-bit parameter is updated through a float32 master copy, which follows whatever else is
    written into the parameter. A frozen parameter is left alone, and needs no state until it is
    unfrozen.

    Parameters
    ----------
    model : Layer
        Already on its device and in its dtype.
    lr, momentum, weight_decay : float
    nesterov : bool
    clip_norm : float, optional
        Scale the gradients down first, if their norm, taken all together, is above this. It
        applies to the gradients of an update: after averaging, and without the loss scale.
    groups : dict, optional
        Other numbers for some parameters, as in
        ``{"head.*": {"lr": 1e-3}, "*.bias": {"weight_decay": 0}}``. Each key is a glob pattern for
        whole names, in which ``*`` also matches dots. It must match a parameter, frozen or not,
        under any of its names. Where patterns set the same number, the later one wins. Setting
        `lr` afterwards scales every group's rate by the same factor.
    accumulate : int
        Only every n-th call of `step` updates. It uses the sum of the last n calls' gradients,
        divided by n, so each call counts equally whatever the size of its batch. A gradient that
        a call lacks counts as zero, and a parameter that gets none is not updated. The sums are
        float32, or float64 for float64 parameters.
    loss_scale : "dynamic", optional
        For float16, whose small gradients would round to zero. The gradients must then come from
        `value_and_grad`. An update with an infinite or NaN gradient is skipped, and halves the
        scale. That starts at 65536, and doubles after 2000 updates in a row.

    Examples
    --------
    >>> from anydnn import nn
    >>> norm = nn.LayerNorm(2)
    >>> optimizer = nn.SGD(norm, lr=1.0, groups={"bias": {"lr": 0.5}}, accumulate=2)
    >>> for gradient in np.float32([[1, -4], [3, -4]]):
    ...     optimizer.step({"bias": gradient})
    >>> norm.bias
    array([-1.,  2.], dtype=float32)
    """

    __slots__ = ()

    def __init__(
        self,
        model: Layer,
        lr: float,
        *,
        momentum: float = 0.0,
        nesterov: bool = False,
        weight_decay: float = 0.0,
        clip_norm: float | None = None,
        groups: Patterns | None = None,
        accumulate: int = 1,
        loss_scale: Literal["dynamic"] | None = None,
    ) -> None:
        numbers = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay}
        super().__init__("SGD", model, numbers, clip_norm, groups, accumulate, loss_scale, nesterov)


class Adam(Optimizer):
    """Adam, as PyTorch's. At a parameter's step ``t``::

        g = gradient + weight_decay * p
        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g**2
        p -= lr * m / (1 - beta1**t) / (sqrt(v / (1 - beta2**t)) + eps)

    `model`, `clip_norm`, `groups`, `accumulate`, `loss_scale` and 16-bit parameters are as for
    `SGD`. A group may set `lr`, `betas`, `eps` and `weight_decay`.
    """

    __slots__ = ()

    def __init__(
        self,
        model: Layer,
        lr: float = 1e-3,
        *,
        betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        clip_norm: float | None = None,
        groups: Patterns | None = None,
        accumulate: int = 1,
        loss_scale: Literal["dynamic"] | None = None,
    ) -> None:
        numbers = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__("Adam", model, numbers, clip_norm, groups, accumulate, loss_scale)


class AdamW(Optimizer):
    """`Adam` with its weight decay apart from the gradient: ``p *= 1 - lr * weight_decay``."""

    __slots__ = ()

    def __init__(
        self,
        model: Layer,
        lr: float = 1e-3,
        *,
        betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        clip_norm: float | None = None,
        groups: Patterns | None = None,
        accumulate: int = 1,
        loss_scale: Literal["dynamic"] | None = None,
    ) -> None:
        numbers = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__("AdamW", model, numbers, clip_norm, groups, accumulate, loss_scale)


def _limit(kind: str, clip_norm: float | None) -> float | None:
    if clip_norm is None:
        return None
    if (number := checks.number(f"{kind}: clip_norm", clip_norm)) <= 0:
        raise ArgumentError(f"{kind}: clip_norm must be positive, or None; got {clip_norm!r}")
    return number
