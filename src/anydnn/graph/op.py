"""An op: its one definition, and the way from a public call to its program."""

import inspect
import math
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial, update_wrapper
from typing import Any, TypedDict, TypeVar, Unpack, cast

import numpy as np

from anydnn import settings
from anydnn.arrays import dtypes, tracers
from anydnn.arrays.host import integers
from anydnn.arrays.library import Library
from anydnn.arrays.operands import Reading, is_array, prefixed
from anydnn.engines.engine import Extents, Target
from anydnn.errors import ArgumentError, DTypeError, UnsupportedError
from anydnn.graph import growth
from anydnn.graph.bundles import Bundle, unpack
from anydnn.graph.trace import Rule, Trace, parse_blend
from anydnn.lazy import lazy
from anydnn.problems.problem import Blend
from anydnn.runtime import cache
from anydnn.runtime.operands import Operands
from anydnn.runtime.program import Program
from anydnn.runtime.work import Work
from anydnn.select import choice, joins
from anydnn.settings import Options

A = TypeVar("A")
"""An array of any library. A result is of the same kind."""
F = TypeVar("F", bound=Callable[..., Any])
Arguments = dict[str, Any]

NAMED_ERRORS = (ArgumentError, DTypeError, UnsupportedError)
"""These get the op's name before their message."""

current: ContextVar[Any] = ContextVar("anydnn.scope", default=None)
"""The `Scope` of the function that is being traced, if there is one."""

_PLAIN = frozenset([type(None), bool, int, float, str])
_ONE, _ZERO = 1, 0
UNBLENDED = (Blend.NONE, 1.0, 0.0)


@dataclass(frozen=True, eq=False)
class Planned:
    """One kind of call: its forward pass, and under `vjp` what its backward pass starts from."""

    trace: Trace
    operands: Operands
    rule: Rule | None
    wrt: dict[str, tuple[str, ...]]
    """The arguments whose gradients are wanted, each with the names of its arrays."""
    in_place: tuple[str, ...]
    """The inputs that ``out`` may be."""

    @property
    def library(self) -> Library:
        """That of the results."""
        return self.operands.libraries[self.operands.lead]

    @lazy
    def parts(self) -> tuple[str, ...]:
        """The arrays of all of `wrt`."""
        return tuple(part for parts in self.wrt.values() for part in parts)

    @lazy
    def written(self) -> tuple[str, ...]:
        """The operands that the forward pass writes."""
        storages = self.trace.written
        return tuple(name for name, t in self.operands.tensors.items() if t.storage in storages)

    @lazy
    def dy_names(self) -> tuple[str, ...]:
        """What errors call the gradient of each result."""
        places = range(len(self.trace.results) + len(self.trace.absent))
        found = tuple(f"dy[{place}]" for place in places if place not in self.trace.absent)
        return ("dy",) if len(places) == 1 else found

    @lazy
    def program(self) -> Program:
        """Engines are chosen only when this is first asked for."""
        return program(self.trace, self.operands, self.library, self.in_place)


@dataclass(frozen=True, eq=False)
class _Shared(Planned):
    """A plan as calls of other lengths see it."""

    stretched: growth.Stretched

    @lazy
    def program(self) -> Program:
        return self.stretched.program()


def program(work: Work, operands: Operands, library: Library, in_place: Sequence[str]) -> Program:
    choose = partial(choice.steps, joins.without_uploads(work.tasks), operands.device)
    return Program(work, operands, library, choose, in_place)


class Traits(TypedDict, total=False):
    in_place: tuple[str, ...]
    """The inputs that ``out`` may be."""
    constants: tuple[str, ...]
    """The floating-point inputs that have no gradient."""
    bundles: tuple[str, ...]
    """The inputs that are lists of arrays or the like. The definition gets a `Bundle` for each."""
    prepare: Callable[[Arguments], Arguments]
    """Gives new values for inputs, on every call: `HostData` for a number or a seed, say."""
    plain_without: str
    """`prepare` changes nothing while this keyword is None, so such a call takes the quick ways."""
    from_host: tuple[str, ...]
    """The integer inputs, such as lengths, that may be lists or host arrays whatever the device."""
    anew: Callable[[Arguments], Any]
    """For an op that must have ``out``: gives what that would hold, without writing it."""
    pointwise: bool
    """It is one expression of its inputs, so it has derivatives of every order."""
    linear: tuple[str, ...]
    """It is linear in each of these inputs, but for a bias, a residual and an activation. So it
    has derivatives of every order."""
    is_linear: Callable[[Arguments], bool]
    """If `linear` holds only for some parameters."""
    tangent: Callable[[Arguments, Arguments], Any]
    """For an op that is neither `pointwise` nor `linear`. From its arguments, and changes in some
    inputs, it gives the change in the result. It calls ops that have derivatives of every order."""
    convolves: bool
    """Its input "x" is an image, which a graph may keep in the engines' favourite memory order."""
    grows: Mapping[str, int]
    """The inputs that are longer at each call, as a cache is, with that axis counted from the end.
    From a length of 2 on, the definition states the same work and refuses the same calls, but for
    a `Trace.check`, which may get the true length after its values. See growth.py."""
    is_assistant: bool
    """It serves the graph, so the options `engine` and `tune` do not apply to it."""


class Op:
    """Wraps a definition: ``define(trace, *inputs, **parameters) -> gradient rule``.

    The definition's positional parameters are the op's inputs. Every other parameter of the
    public function, except ``out`` and its ``alpha`` and ``beta``, goes into the cache key, so
    that none can be left out of it.
    """

    def __init__(self, define: Callable[..., Rule | None], traits: Traits) -> None:
        self.define = define
        self.traits = traits
        self.is_plain = not traits.keys() & {"bundles", "prepare", "from_host"}
        self.from_host = traits.get("from_host", ())
        _, *declared = inspect.signature(define).parameters.values()
        self.inputs = tuple(p.name for p in declared if p.kind is p.POSITIONAL_OR_KEYWORD)

    def public(self, function: F) -> F:
        """Decorates a signature with a docstring, and gives the function that runs the op."""
        self.name = function.__name__
        self.signature = inspect.signature(function)
        declared = self.signature.parameters
        self.positional = [n for n, p in declared.items() if p.kind is not p.KEYWORD_ONLY]
        self.defaults = {n: p.default for n, p in declared.items() if p.default is not p.empty}
        self.blends = (self.defaults.get("alpha"), self.defaults.get("beta")) == (1, 0)
        self.array_names = (*self.inputs, "out") if "out" in declared else self.inputs
        apart = (*self.array_names, "alpha", "beta") if self.blends else self.array_names
        self.parameter_names = [name for name in declared if name not in apart]
        self._arrays = _getter(self.array_names)
        self._parameters = _getter(self.parameter_names)
        grows = self.traits.get("grows", {})
        self.growing = [(self.array_names.index(name), name, grows[name]) for name in grows]
        names, self._count = list(declared), len(declared)
        self._keywords = {n: frozenset(names[n:]) for n in range(len(self.positional) + 1)}
        public = _forwarding(function, self.run, self.call)
        BY_FUNCTION[public] = self
        return public

    def is_plain_on(self, arguments: Arguments) -> bool:
        """Whether the call's inputs are read as they are given."""
        keyword = self.traits.get("plain_without")
        return self.is_plain if keyword is None else arguments[keyword] is None

    def call(self, arguments: Arguments) -> Any:
        scope = current.get()
        return self.run(arguments) if scope is None else scope.call(self, arguments)

    def run(self, arguments: Arguments) -> Any:
        """On real arrays, whatever is being traced."""
        try:
            reading = self.read(arguments)
            blend, alpha, beta = self.blend(arguments)
            if self.growing:
                planned, extents = self.planned_for_any_length(arguments, reading, blend)
                program = planned.program
                program.run(reading.holders, reading.pointers, alpha, beta, extents=extents)
            else:
                program = self.planned(arguments, reading, blend).program
                program.run(reading.holders, reading.pointers, alpha, beta)
        except Exception as error:
            # A JAX tracer cannot be read. Looking for one only now keeps that off the warm path.
            if not tracers.are_among(arguments):
                if isinstance(error, NAMED_ERRORS):
                    raise prefixed(error, f"{self.name}: ") from None
                raise
        else:
            return program.results(reading.holders, arguments.get("out"))
        return tracers.bridge().call(self, arguments)

    def bind(self, args: Sequence[Any], kwargs: Arguments) -> Arguments:
        """Every argument by name, as the public function would see them."""
        arguments = self.defaults.copy()
        arguments.update(zip(self.positional, args, strict=False), **kwargs)
        keywords = self._keywords.get(len(args))
        if keywords is None or len(arguments) != self._count or not keywords.issuperset(kwargs):
            try:
                self.signature.bind(*args, **kwargs)
            except TypeError as error:
                raise DTypeError(str(error)) from None
        return arguments

    def read(self, arguments: Arguments) -> Reading:
        if self.is_plain:
            return Reading(self._arrays(arguments), self.array_names)
        if "bundles" not in self.traits:
            prepare = self.traits.get("prepare")
            changes = prepare(arguments) if prepare else {}
            for name in self.from_host:
                if (value := changes.get(name, arguments[name])) is not None:
                    changes = changes | {name: integers(name, value)}
            arrays = self._arrays(arguments | changes if changes else arguments)
            return Reading(arrays, self.array_names)
        return self.reading(*self.arrays(arguments))

    def arrays(
        self, arguments: Arguments, keeps_arrays: bool = False
    ) -> tuple[dict[str, Any], tuple[Hashable, ...]]:
        """Each operand by name, and all else about the bundles.

        If it `keeps_arrays`, only lists become `HostData`.
        """
        if "prepare" in self.traits:
            arguments = arguments | self.traits["prepare"](arguments)
        bundles = self.traits.get("bundles", ())
        arrays: dict[str, Any] = {}
        description: tuple[Hashable, ...] = ()
        for name in self.array_names:
            if name in bundles:
                bundle = unpack(name, arguments[name])
                arrays |= bundle.arrays
                description += (bundle.description,)
            else:
                arrays[name] = arguments[name]
        for name in self.from_host:
            if not (keeps_arrays and is_array(arrays[name])):
                arrays[name] = integers(name, arrays[name])
        return arrays, description

    def reading(self, arrays: dict[str, Any], description: tuple[Hashable, ...]) -> Reading:
        reading = Reading(list(arrays.values()), list(arrays))
        reading.key += description
        return reading

    def blend(self, arguments: Arguments) -> tuple[Blend, float, float]:
        if not self.blends or (arguments["alpha"] is _ONE and arguments["beta"] is _ZERO):
            return UNBLENDED
        return parse_blend(
            plain(arguments["alpha"]), plain(arguments["beta"]), arguments["out"] is not None
        )

    def planned(
        self,
        arguments: Arguments,
        reading: Reading,
        blend: Blend,
        wrt: tuple[str, ...] | None = (),
        options: Options | None = None,
    ) -> Planned:
        """Find the call's plan, or make it. A `wrt` of None means every input with a gradient."""
        options = options or settings.current()
        values = self._parameters(arguments)
        found: Planned | None = cache._find(self._key(reading, blend, wrt, options, values))
        if found is None:
            values = tuple(map(plain, values))
            found = cache._find(key := self._key(reading, blend, wrt, options, values))
            if found is None:
                arguments = arguments | dict(zip(self.parameter_names, values, strict=True))
                found = self.trace(arguments, reading, blend, wrt, options)
                cache._keep(key, found)
        return found

    def planned_for_any_length(
        self, arguments: Arguments, reading: Reading, blend: Blend
    ) -> tuple[Planned, Extents | None]:
        """For a call without gradients: its own plan, or another length's with the true extents."""
        options, values = settings.current(), self._parameters(arguments)
        if not _PLAIN.issuperset(map(type, values)):
            values = tuple(map(plain, values))
        if found := cache._find(exact := self._key(reading, blend, (), options, values)):
            return found, None
        if not (parts := growth.split(reading, self.growing)):
            return self.planned(arguments, reading, blend), None
        kind, extents = parts
        key = (kind, *exact[1:], _Shared)
        shared: _Shared | None = cache._find(key)
        if shared and not shared.stretched.overlaps(reading.pointers, extents):
            return shared, extents
        own, axes = self.planned(arguments, reading, blend), self.traits["grows"]
        if not shared and growth.can_stretch(own.program, axes):
            stretched = growth.Stretched(own.program, axes, extents.length)
            shared = _Shared(own.trace, own.operands, own.rule, own.wrt, own.in_place, stretched)
            cache._keep(key, shared, is_new=False)
        return own, None

    def _key(
        self, reading: Reading, blend: Blend, wrt: object, options: Options, values: tuple[Any, ...]
    ) -> tuple[Any, ...]:
        """A plan's key in the cache. All that it says of the arrays is in its first item."""
        return reading.key, self, blend, wrt, options, values, _types(values)

    def trace(
        self,
        arguments: Arguments,
        reading: Reading,
        blend: Blend,
        wrt: tuple[str, ...] | None,
        options: Options,
    ) -> Planned:
        """Run the definition. The arrays may be placeholders. The parameters must be `plain`."""
        for name in self.array_names:
            if arguments[name] is None and name not in self.defaults:
                raise DTypeError(f"{name} must be an array; got None")
        operands = Operands.describe(reading)
        tensors, library = operands.tensors, operands.libraries[operands.lead]
        inputs: dict[str, Any] = {name: tensors.get(name) for name in self.inputs}
        members: dict[str, tuple[str, ...]] = {n: (n,) for n in self.inputs if n in tensors}
        for name in self.traits.get("bundles", ()):
            arrays, description, _ = unpack(name, arguments[name])
            members[name] = tuple(arrays)
            inputs[name] = Bundle({part: tensors[part] for part in arrays}, description)
        offered = {}
        for name in self.inputs:
            parts = [p for p in members.get(name, ()) if dtypes.has_gradient(tensors[p].dtype)]
            parts = [part for part in parts if not tensors[part].on_host]
            if parts and name not in self.traits.get("constants", ()):
                offered[name] = tuple(parts)
        wanted = {name: parts for name, parts in offered.items() if wrt is None or name in wrt}
        if "is_assistant" in self.traits:
            options = options._replace(engine=None, tune=False)
        differentiated = {part: tensors[part] for parts in wanted.values() for part in parts}
        target = Target(operands.device, options)
        trace = Trace(tensors, target, blend, library.row_major, differentiated)
        parameters = {name: arguments[name] for name in self.parameter_names}
        rule = self.define(trace, *inputs.values(), **parameters)
        if wrt != () and rule is None:
            raise ArgumentError("has no gradient, so vjp cannot take it")
        if set(wrt or ()) - wanted.keys():
            raise ArgumentError(
                f"wrt must name arrays out of {list(offered)}; got {list(wrt or ())}"
            )
        # The gradient rule may read an input, so under vjp none is overwritten.
        in_place = () if wanted else self.traits.get("in_place", ())
        return Planned(trace, operands, rule, wanted, in_place)


BY_FUNCTION: dict[object, Op] = {}


def op(**traits: Unpack[Traits]) -> Callable[[Callable[..., Rule | None]], Op]:
    """Decorates a definition."""
    return lambda define: Op(define, traits)


def of(caller: str, function: object) -> Op:
    """The op behind a public function."""
    found = BY_FUNCTION.get(function) if isinstance(function, Hashable) else None
    if found is None:
        raise DTypeError(f"{caller}: f must be an anydnn op, such as anydnn.conv; got {function!r}")
    return found


def plain(value: Any) -> Any:
    """A parameter with tuples for its lists and small arrays, and Python's numbers for NumPy's."""
    is_small = isinstance(value, np.generic) or (is_array(value) and math.prod(value.shape) <= 64)
    if is_small and hasattr(value, "tolist"):
        value = value.tolist()
    return tuple(map(plain, value)) if isinstance(value, list | tuple | range) else value


def _forwarding(like: F, run: Callable[[Arguments], Any], call: Callable[[Arguments], Any]) -> F:
    """A function with the signature of `like`, which gives `run` its arguments by name,
    or `call` if a function is being traced.

    It is compiled, as a dataclass's methods are: binding by hand would add a tenth to a warm call.
    """
    signature = inspect.signature(like)
    bare = [inspect.Parameter(name, p.kind) for name, p in signature.parameters.items()]
    named = ", ".join(f"{name!r}: {name}" for name in signature.parameters)
    scope: dict[str, Any] = {"_run": run, "_call": call, "_scope": current.get}
    callee = "(_run if _scope() is None else _call)"
    exec(f"def forward{inspect.Signature(bare)}: return {callee}({{{named}}})", scope)
    forward = scope["forward"]
    forward.__defaults__, forward.__kwdefaults__ = like.__defaults__, like.__kwdefaults__
    forward.__code__ = forward.__code__.replace(co_name=like.__name__)
    return cast(F, update_wrapper(forward, like))


def _types(values: tuple[Any, ...]) -> tuple[object, ...]:
    """Keeps True and 1.0, which are refused, from finding the plan for 1; inside tuples too."""
    types = tuple(map(type, values))
    if tuple not in types:
        return types
    return tuple([repr(value) if type(value) is tuple else type(value) for value in values])


def _getter(names: Sequence[str]) -> Callable[[Arguments], tuple[Any, ...]]:
    if len(names) > 1:
        return operator.itemgetter(*names)
    return lambda arguments: tuple([arguments[name] for name in names])
