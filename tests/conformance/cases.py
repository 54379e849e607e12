"""The single-node cases that the onnx package generates, and the way to run one on a device."""

import importlib
import pkgutil
import warnings
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
import onnx
from onnx.backend.test.case import node as generators
from onnx.backend.test.runner import Runner

import anydnn as dnn
from tests.samples import DTYPES, on


class Excluded(Exception):
    """The case asks for what anydnn does not offer. Only `exclude_if` raises it."""


def exclude_if(condition, reason):
    if condition:
        raise Excluded(reason)


class Ops:
    """The public functions on one device, taking and giving NumPy arrays."""

    def __init__(self, device):
        self.device = device

    def place(self, value):
        if isinstance(value, list):
            return [self.place(item) for item in value]
        return on(self.device, value) if isinstance(value, np.ndarray) else value

    def __getattr__(self, name):
        def call(*args, **kwargs):
            kwargs = {key: self.place(value) for key, value in kwargs.items()}
            result = getattr(dnn, name)(*map(self.place, args), **kwargs)
            if isinstance(result, tuple):
                return [None if item is None else dnn.to_numpy(item) for item in result]
            return dnn.to_numpy(result)

        return call


class Operator(NamedTuple):
    translate: Callable
    """Takes `Ops`, the node's inputs by position and its attributes by name.

    Gives the output, or a list of them, in which a string says why that one is not compared.
    """
    through: str
    any_dtype: bool


OPERATORS: dict[str, Operator] = {}


def operator(name, through, any_dtype=False):
    """Register a translation. Unless it takes `any_dtype`, other data than floats is excluded."""

    def register(translate):
        OPERATORS[name] = Operator(translate, through, any_dtype)
        return translate

    return register


class Case(NamedTuple):
    name: str
    operator: str
    inputs: list
    attributes: dict
    outputs: dict
    """By place among the operator's outputs."""
    rtol: float
    atol: float

    def check(self, device):
        """Compare as ONNX's own runner does. Gives the reasons for outputs that were left out."""
        translate, _, any_dtype = OPERATORS[self.operator]
        is_float = self.inputs[0].dtype in DTYPES
        exclude_if(not (is_float or any_dtype), "The op takes floating-point data only")
        results = translate(Ops(device), *self.inputs, **self.attributes)
        results = results if isinstance(results, list) else [results]
        left_out = {place for place in self.outputs if isinstance(results[place], str)}
        compared = sorted(self.outputs.keys() - left_out)
        assert compared
        expected, actual = ([arrays[i] for i in compared] for arrays in (self.outputs, results))
        assert [a.shape for a in actual] == [a.shape for a in expected]
        Runner.assert_similar_outputs(expected, actual, self.rtol, self.atol)
        return {results[place] for place in left_out}


@cache
def cases(name):
    """Importing a generator makes its cases, and importing them all takes too long."""
    for module in pkgutil.iter_modules(generators.__path__):
        if module.name.replace("_", "") == name.lower():
            with warnings.catch_warnings(action="ignore"):  # they overflow on purpose
                importlib.import_module(f"{generators.__name__}.{module.name}")
    return [
        _case(made)
        for made in generators._NodeTestCases
        if [node.op_type for node in made.model.graph.node] == [name]
        and "_expanded" not in made.name
    ]


def _case(made):
    (node,), (arrays,) = made.model.graph.node, made.data_sets
    inputs, outputs = (map(_plain, group) for group in arrays)
    return Case(
        made.name.removeprefix("test_"),
        node.op_type,
        [np.asarray(next(inputs)) if name else None for name in node.input],
        {a.name: _plain(onnx.helper.get_attribute_value(a)) for a in node.attribute},
        {place: np.asarray(next(outputs)) for place, name in enumerate(node.output) if name},
        made.rtol,
        made.atol,
    )


def _plain(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return value.decode() if isinstance(value, bytes) else value
