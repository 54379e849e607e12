"""An optimizer's numbers, and the groups of parameters that have other ones."""

from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from anydnn.errors import ArgumentError, DTypeError
from anydnn.problems import checks
from anydnn.problems.update import Setting

Groups = tuple[tuple[str, tuple[tuple[str, float], ...]], ...]
"""Each pattern, with the fields of `Setting` that it changes."""


def fields(prefix: str, keywords: Mapping[str, Any]) -> dict[str, float]:
    """The fields of `Setting` for an optimizer's keywords. "share" holds the learning rate."""
    found = {}
    for key, value in keywords.items():
        if key == "betas":
            if np.array(value, object).shape != (2,):
                raise ArgumentError(f"{prefix}betas must be two numbers; got {value!r}")
            found["momentum"] = _fraction(f"{prefix}betas[0]", value[0])
            found["beta2"] = _fraction(f"{prefix}betas[1]", value[1])
        else:
            check = _fraction if key == "momentum" else at_least_zero
            found["share" if key == "lr" else key] = check(prefix + key, value)
    return found


def parse(kind: str, groups: object, lr: float, keys: Collection[str]) -> Groups:
    if not isinstance(groups, Mapping):
        raise DTypeError(
            f'{kind}: groups must be a dict such as {{"head.*": {{"lr": 0.1}}}}; got {groups!r}'
        )
    found = []
    for pattern, keywords in groups.items():
        prefix = f"{kind}: groups[{pattern!r}]: "
        if not (isinstance(pattern, str) and isinstance(keywords, Mapping)):
            raise DTypeError(f"{prefix}a group is a pattern of names with a dict; got {keywords!r}")
        if unknown := [key for key in keywords if key not in keys]:
            raise ArgumentError(f"{prefix}a group may set {', '.join(keys)}; got {unknown[0]!r}")
        own = fields(prefix, keywords)
        if own.get("share"):
            if not lr:
                raise ArgumentError(
                    f"{prefix}its lr is kept in proportion to the optimizer's, which is 0. Make "
                    "the optimizer with its full lr, and then set optimizer.lr = 0"
                )
            own["share"] /= lr
        found.append((pattern, tuple(own.items())))
    return tuple(found)


def settings(
    kind: str, groups: Groups, default: Setting, parameters: Iterable[list[str]]
) -> tuple[Setting, ...]:
    """For each parameter, which comes as all its names."""
    named = list(parameters)
    found = [default] * len(named)
    for pattern, changes in groups:
        members = [i for i, own in enumerate(named) if any(fnmatchcase(n, pattern) for n in own)]
        if not members:
            examples = dict.fromkeys(own[0] for own in named[:2] + named[-2:])
            raise ArgumentError(
                f"{kind}: the group {pattern!r} matches no parameter. A pattern must match the "
                f"whole of a name, such as {', '.join(examples)}"
            )
        for index in members:
            found[index] = found[index]._replace(**dict(changes))
    return tuple(found)


def at_least_zero(name: str, value: object) -> float:
    if (number := checks.number(name, value)) < 0:
        raise ArgumentError(f"{name} must not be negative; got {value!r}")
    return number


def _fraction(name: str, value: object) -> float:
    if not 0 <= (number := checks.number(name, value)) < 1:
        raise ArgumentError(f"{name} must lie in [0, 1); got {value!r}")
    return number
