"""A pass as the JSON that XLA's program carries. Its content is its name, so no cache mixes two."""

import json
from dataclasses import astuple
from functools import cache
from typing import Any

import anydnn
from anydnn import lazy
from anydnn.arrays import dtypes
from anydnn.errors import UnsupportedError
from anydnn.graph.op import BY_FUNCTION, Op, plain
from anydnn.jax._call import Call, Operand, Pass
from anydnn.ops.filter import Recipe
from anydnn.problems import expression
from anydnn.problems.activation import Activation
from anydnn.problems.expression import Constant, Expression, Input, Part, Primitive, Slope
from anydnn.problems.network import Network
from anydnn.problems.update import Method
from anydnn.settings import Options

_RECORDS: dict[str, Any] = {
    kind.__name__: kind for kind in (Activation, Constant, Input, Method, Network, Recipe)
}


def write(work: Pass, wiring: list[Any], scratch_size: int) -> str:
    call = work.call
    fields = [call.parameters, call.operands, call.bundles, call.alpha, call.options, call.wrt]
    whole = [anydnn.__version__, call.op.name, fields, work.dys, wiring, scratch_size]
    return json.dumps(whole, default=_encoded)


def read(text: str) -> tuple[Pass, list[Any], int]:
    if (version := json.loads(text)[0]) != anydnn.__version__:
        raise UnsupportedError(
            f"this program was made by anydnn {version}, and this is {anydnn.__version__}; "
            "export it again"
        )
    _, name, fields, dys, wiring, scratch_size = json.loads(text, object_hook=_decoded)
    parameters, operands, bundles, alpha, options, wrt = fields
    call = Call(
        _ops()[name],
        {key: plain(value) for key, value in parameters.items()},
        tuple(Operand(*plain(operand)) for operand in operands),
        {key: plain(value) for key, value in bundles.items()},
        alpha,
        Options(*options),
        tuple(wrt),
    )
    return Pass(call, tuple(dys)), wiring, scratch_size


@cache
def _ops() -> dict[str, Op]:
    """By name. An exported program may call one that this process has not imported."""
    lazy.import_all("anydnn.ops")
    return {op.name: op for op in BY_FUNCTION.values()}


def _encoded(value: Any) -> dict[str, Any]:
    if isinstance(value, expression.Call):
        places = {step: place for place, step in enumerate(expression.steps(value))}
        steps = [
            [s.function, *map(places.get, s.operands)] if isinstance(s, expression.Call) else s
            for s in places
        ]
        return {"$steps": steps}
    if isinstance(value, Primitive):
        return {"$primitive": value.name}
    if isinstance(value, Part):
        return {"$part": value.name}
    if isinstance(value, complex):
        return {"$complex": [value.real, value.imag]}
    if isinstance(value, Slope):
        return {"$slope": value.activation}
    if type(value) in _RECORDS.values():
        return {"$record": [type(value).__name__, *astuple(value)]}
    return {"$dtype": dtypes.parse(value).name}


def _decoded(fields: dict[str, Any]) -> Any:
    match fields:
        case {"$steps": steps}:
            done: list[Expression] = []
            for step in steps:
                if isinstance(step, list):
                    step = expression.Call(step[0], tuple(done[place] for place in step[1:]))
                done.append(step)
            return done[-1]
        case {"$primitive": name}:
            return Primitive[name]
        case {"$part": name}:
            return Part[name]
        case {"$complex": parts}:
            return complex(*parts)
        case {"$slope": activation}:
            return Slope(activation)
        case {"$record": [kind, *values]}:
            return _RECORDS[kind](*map(plain, values))
        case {"$dtype": name}:
            return dtypes.parse(name)
    return fields
