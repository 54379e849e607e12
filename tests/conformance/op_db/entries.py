"""The entries of PyTorch's `op_db` that our ops cover, and the way to check one on a device."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import anydnn as dnn
from tests.samples import assert_close, on


class Sample(NamedTuple):
    """A call of PyTorch's, with NumPy arrays for its tensors, and what PyTorch makes of it."""

    args: tuple
    kwargs: dict
    results: list
    dy: np.ndarray | None
    """For the first result."""
    grads: dict
    """By place among the arrays of the call."""

    def check(self, translate, device):
        given = [*self.args, *self.kwargs.values()]
        places = [place for place, value in enumerate(given) if isinstance(value, np.ndarray)]
        hosts = [given[place] for place in places]
        arrays = [on(device, a) for a in hosts]

        def function(wanted):
            for index, place in enumerate(places):
                given[place] = wanted.get(index, arrays[index])
            keywords = zip(self.kwargs, given[len(self.args) :], strict=True)
            results = translate(*given[: len(self.args)], **dict(keywords))
            return results if isinstance(results, tuple) else (results,)

        dtype = hosts[0].dtype
        for y, expected in zip(function({}), self.results, strict=True):
            _compare("result", y, expected, dtype if expected.dtype.kind in "fc" else None)
        if self.grads:
            wanted = {index: arrays[index] for index in self.grads}
            y, backward = dnn.vjp(lambda wanted: function(wanted)[0], wanted)
            _compare("result under vjp", y, self.results[0], dtype)
            grads = backward(on(device, self.dy))["wanted"]
            for index, expected in self.grads.items():
                _compare(f"gradient {index}", grads[index], expected, hosts[index].dtype)

    def __repr__(self):
        def short(value):
            return f"{value.dtype}{list(value.shape)}" if isinstance(value, np.ndarray) else value

        return f"{[*map(short, self.args)]}, { ({k: short(v) for k, v in self.kwargs.items()}) }"


def _compare(name, actual, expected, dtype):
    """Without a `dtype` the values are integers of any width, and have to be equal."""
    actual = dnn.to_numpy(actual)
    assert (name, actual.shape) == (name, expected.shape)
    if dtype is None:
        np.testing.assert_array_equal(actual, expected, name)
        return
    assert (name, actual.dtype) == (name, dtype)
    parts = (np.stack([a.real, a.imag]) if dtype.kind == "c" else a for a in (actual, expected))
    assert_close(*parts, least_scale=1.0, name=name)  # the inputs are of that size or larger


class Skip(NamedTuple):
    """Samples that ask for what anydnn does not offer."""

    reason: str
    count: int
    """How many there are, in each dtype and over all the names that share a translation."""
    applies: Callable
    """Takes a sample's arguments."""


class Entry(NamedTuple):
    names: tuple
    translate: Callable
    dtypes: tuple
    skips: tuple
    step: int

    def kept(self, samples):
        """The samples that no `Skip` applies to, once it is clear that each has its count."""
        firsts = [
            next((skip.reason for skip in self.skips if skip.applies(*s.args, **s.kwargs)), None)
            for s in samples
        ]
        counts = Counter(filter(None, firsts))
        assert dict(counts) == {skip.reason: skip.count for skip in self.skips}
        return [sample for sample, reason in zip(samples, firsts, strict=True) if reason is None]


def batched(op, rank, x, *args, **keywords):
    """Call an op on `rank` spatial axes. PyTorch also takes one image without a batch."""
    if x.ndim == rank + 2:
        return op(x, *args, **keywords)
    results = op(x[None], *args, **keywords)
    return tuple(y[0] for y in results) if isinstance(results, tuple) else results[0]


ENTRIES: dict[str, Entry] = {}


def entry(*names, dtypes=("float32", "float64"), skips=(), step=1):
    """Register a translation for the entries of `op_db` with these full names.

    It has PyTorch's signature, gets arrays on the device, and gives PyTorch's result or tuple of
    results. It is differentiated, so it may use only what a traced value offers. Where samples
    are many, only every `step`-th runs unless ``ANYDNN_FULL_TESTS`` is set. Choose a prime, since
    they are made as a product of options.
    """

    def register(translate):
        ENTRIES[translate.__name__] = Entry(names, translate, tuple(dtypes), tuple(skips), step)
        return translate

    return register
