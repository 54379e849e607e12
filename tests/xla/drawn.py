"""An op's drawn call as a JAX function of its arrays, beside the same call outside JAX."""

import jax
import numpy as np

import anydnn as dnn
import anydnn.jax
from anydnn.arrays.dtypes import FLOAT32
from tests import catalogue
from tests.catalogue.draw import Draw, arrays, mapped
from tests.samples import assert_close, assert_equal

PURE = [name for name in catalogue.OPS if name not in ("fill", "put")]
_STATISTICS = ("running_mean", "running_var")


class Drawn:
    """`arrays` are NumPy's. Other `values` give other arrays for the same kind of call."""

    def __init__(self, name, seed, values=0, dtypes=(FLOAT32,), empty=0.0):
        self.name, self.op = name, getattr(dnn, name)
        self._arguments = catalogue.arguments(name, Draw(seed, values, empty=empty, dtypes=dtypes))
        found = arrays(self._arguments)
        self.arrays = {n: np.asarray(a, order="C") for n, a in found.items()}
        self.variables = [
            n
            for n, a in self.arrays.items()
            if catalogue.RECORDS[name].peer and a.dtype.kind in "fV" and n not in _STATISTICS
        ]

    def __call__(self, given):
        """The results, as a list."""
        arguments, op = mapped(lambda name, _: given[name], self._arguments), self.op
        if "running_mean" in given and isinstance(given["x"], jax.Array):
            return [anydnn.jax.batch_norm(**arguments)[0]]
        results = op(**arguments)
        return [y for y in results if y is not None] if isinstance(results, tuple) else [results]

    def with_gradients(self, given, dys):
        """The results, then the gradient of each of the `variables`."""
        if not self.variables:
            return self(given)
        variables = {name: given[name] for name in self.variables}
        results, backward = jax.vjp(lambda changed: self(given | changed), variables)
        (gradients,) = backward(_for_each(results, dys, _no_tangent))
        return results + list(map(gradients.get, self.variables))

    def outside(self, device, given=None, dys=None):
        """`dys`, random by default, and what `with_gradients` should give for them."""
        given = {n: dnn.to_device(a.copy(), device) for n, a in (given or self.arrays).items()}
        if not self.variables:
            return [], [dnn.to_numpy(y) for y in self(given)]
        variables = [given[name] for name in self.variables]
        results, backward = dnn.vjp(
            lambda variables: self(given | dict(zip(self.variables, variables, strict=True))),
            variables,
        )
        floats = [y for y in results if y.dtype.kind in "fV"]
        normal = np.random.default_rng(0).standard_normal
        dys = dys or [np.asarray(normal(y.shape)).astype(y.dtype) for y in floats]
        placed = [dnn.to_device(dy, device) for dy in dys]
        gradients = backward(_for_each(results, placed, lambda y: None))["variables"]
        return dys, [dnn.to_numpy(y) for y in (*results, *gradients)]


def _no_tangent(y):
    return np.zeros(y.shape, jax.dtypes.float0)


def _for_each(results, dys, otherwise):
    """Indices come last, and have no gradient."""
    return [*dys, *map(otherwise, results[len(dys) :])]


def assert_same(actual, expected):
    assert len(actual) == len(expected)
    for index, (a, b) in enumerate(zip(actual, expected, strict=True)):
        assert a.dtype == jax.dtypes.canonicalize_dtype(b.dtype)
        if b.dtype.kind in "fV":
            assert_close(np.asarray(a), b, least_scale=1, name=f"output {index}")
        else:
            assert_equal(np.asarray(a), b)
