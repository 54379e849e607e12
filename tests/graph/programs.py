"""Seeded random programs, as Python source that runs on anydnn and on its mirror in PyTorch.

A test that fails prints its program.
"""

import math
import random
import re
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from tests import samples
from tests.graph import mirror
from tests.samples import TOLERANCES

_SMOOTH = ("sigmoid", "tanh", "swish", "gelu", "gelu_tanh", "softplus", "mish", "identity")
_KINKED = ("relu", "relu", "clipped_relu", "leaky_relu", "elu", "hardsigmoid", "hardswish")
_COEFS = {"clipped_relu": 0.75, "leaky_relu": 0.25, "elu": 0.5, "swish": 1.5, "softplus": 2.0}
_NUMBERS = (0.5, -0.25, 2, 1, 1.5, -1)
_SHAPES = (
    (2, 8, 4, 4),
    (2, 3, 4, 4),
    (1, 8, 3, 2),
    (2, 4, 4, 8),
    (4, 4),
    (3, 8),
    (2, 3, 4),
    (4,),
    (),
)
_LARGEST = 2048
_NAME = re.compile(r"\b[acvx]\d+")


@dataclass
class Input:
    """An argument of the program, or an array in its closure."""

    shape: tuple
    dtype: np.dtype
    form: object = samples.row_major
    scale: float = 1.0
    is_positive: bool = False
    """An integer always is, and is less than `scale`."""

    def draw(self, generator):
        if self.dtype == mirror.INT64:
            return self.form(generator.integers(0, self.scale, self.shape))
        values = self.scale * generator.standard_normal(self.shape)
        values = 0.5 + np.abs(values) if self.is_positive else values
        return self.form(np.asarray(values).astype(self.dtype))

    def __str__(self):
        return f"{self.dtype} {self.shape}, {self.form.__name__}"


@dataclass
class Program:
    """`source` defines ``f``, and ``arguments``, which nests the arrays as ``f`` takes them."""

    source: str
    arguments: dict
    closure: dict

    def __str__(self):
        inputs = self.arguments | self.closure
        return "".join(f"# {name}: {given}\n" for name, given in inputs.items()) + self.source

    def bound(self, dnn, closure):
        """``f`` and ``arguments``."""
        names = {"dnn": dnn, "__name__": "program", **closure}
        exec(compile(self.source, "program", "exec"), names)
        return names["f"], names["arguments"]


def generate(seed, dtype, library="numpy"):
    """It does only what the `library` allows for its own arrays."""
    return _Writer(random.Random(seed), np.dtype(dtype), library).program()


class _UnfitError(Exception):
    """A step has not found what it needs."""


@dataclass
class _Function:
    """One that is being written."""

    names: list
    is_smooth: bool = False
    """Whether it may be differentiated twice."""
    lines: list = field(default_factory=list)
    passes: list = field(default_factory=list)
    """For each `vjp` in it, the names of its backward pass, its result and its inputs."""
    foreign: set = field(default_factory=set)
    """The memory that its arguments stand for, which it writes only through them."""


class _Writer:
    """Each line is run on the mirror as it is written, which gives shapes and shared memory."""

    def __init__(self, generator, dtype, library):
        self.random, self.dtype, self.library = generator, dtype, library
        self.values, self.arguments, self.closure, self.twins = {"dnn": mirror.dnn}, {}, {}, {}
        self.functions, self.count = [_Function([])], 0
        self.frozen, self.row_major, self.untraced = set(), set(), set()
        self.statistics = {}
        self.weights = [
            weight * generator.choice((0, 1, 1, 3)) + 0.01 for weight in _STEPS.values()
        ]

    def program(self):
        mirror.begin()
        for _ in range(self.random.randint(1, 2)):
            self.input(self.choose(*_SHAPES), self.dtype, is_traced=True)
        self.steps(self.random.randint(3, 14))
        traced = [name for name in self.function.names if self.is_traced(name)]
        floats = [name for name in traced if self.is_float(name)]
        words = _NAME.findall(" ".join(self.function.lines))
        unread = [name for name in floats[:-1] if words.count(name) == 1 and name[0] == "v"]
        results = [name for name in unread if self.chance(0.8)] + floats[-1:]
        results += self.random.sample(traced, min(len(traced), self.choose(0, 0, 1, 3)))
        names = [*self.arguments, *self.twins]
        self.random.shuffle(names)
        cut = self.random.randint(1, len(names))
        groups = [group for group in (names[:cut], names[cut:]) if group]
        given, lines = [], []
        for index, group in enumerate(groups):
            source, paths = self.nested(group, lambda name: self.twins.get(name, name))
            given.append(source)
            lines += [f"{name} = p{index}{path}" for name, path in paths.items()]
        lines += [*self.function.lines, f"return {self.nested(results, str)[0]}"]
        source = [f"def arguments({', '.join(self.arguments)}):", f"    return {', '.join(given)},"]
        source += [f"def f({', '.join(f'p{index}' for index in range(len(groups)))}):"]
        source += [f"    {line}" for line in lines]
        return Program("\n".join(source), self.arguments, self.closure)

    def nested(self, names, spelled):
        """The source of a tree of these, and the path to each."""
        if len(names) == 1 and self.chance(0.8):
            return spelled(names[0]), {names[0]: ""}
        cut = self.random.randint(0, len(names) - 1)
        parts = [self.nested([name], spelled) for name in names[:cut]]
        parts.append(self.nested(names[cut:], spelled))
        kind = self.choose("({},)", "[{}]", "{{{}}}")
        keys = [f"'k{i}'" if kind[0] == "{" else i for i in range(len(parts))]
        items, paths = [], {}
        for key, (source, inner) in zip(keys, parts, strict=True):
            items.append(f"{key}: {source}" if kind[0] == "{" else source)
            paths |= {name: f"[{key}]{path}" for name, path in inner.items()}
        return kind.format(", ".join(items)), paths

    # What the steps are written with.

    @property
    def function(self):
        return self.functions[-1]

    def choose(self, *options):
        return self.random.choice(options)

    def chance(self, probability):
        return self.random.random() < probability

    def name(self, letter):
        self.count += 1
        return f"{letter}{self.count}"

    def shape(self, name):
        return self.values[name].shape

    def memory(self, name):
        return self.values[name].memory

    def is_float(self, name):
        return self.values[name].dtype in TOLERANCES

    def is_traced(self, name):
        return self.memory(name) not in self.untraced

    def is_writable(self, name):
        memory = self.memory(name)
        return not (memory in self.frozen or memory in self.function.foreign)

    def require(self, condition):
        if not condition:
            raise _UnfitError

    def once_only(self):
        """For an op that has no second derivative."""
        self.require(not self.function.is_smooth)

    def steps(self, count):
        while count:
            with suppress(_UnfitError):
                self.random.choices(list(_STEPS), self.weights)[0](self)
                count -= 1

    def do(self, line):
        exec(line, self.values)
        self.function.lines.append(line)

    def let(self, expression):
        name = self.name("v")
        self.do(f"{name} = {expression}")
        if self.values[name].size <= _LARGEST:
            self.function.names.append(name)
        return name

    def input(self, shape, dtype, is_traced=False, is_listed=True, **keywords):
        is_argument = is_traced or (is_traced is not None and self.chance(0.6))
        forms = [samples.row_major] * 3 + [samples.channels_last, samples.fortran, samples.sliced]
        forms += [samples.misaligned] + [samples.flipped] * (self.library == "numpy")
        forms += [samples.broadcast] * is_listed
        name = self.name("a" if is_argument else "c")
        given = Input(tuple(shape), dtype, **{"form": self.choose(*forms)} | keywords)
        (self.arguments if is_argument else self.closure)[name] = given
        self.values[name] = mirror.Value.from_numpy(given.draw(np.random.default_rng(self.count)))
        memory = self.memory(name)
        if not is_argument:
            self.untraced.add(memory)
        if given.form is samples.broadcast or self.library == "jax":
            self.frozen.add(memory)
        if given.form is samples.row_major:
            self.row_major.add(memory)
        if is_listed:
            self.functions[0].names.append(name)
        if is_argument and is_listed and self.chance(0.05):
            self.twins[twin := self.name("a")] = name
            self.values[twin] = self.values[name]
            self.functions[0].names.append(twin)
            self.frozen.add(memory)
        return name

    def pick(self, test=lambda _: True, is_float=True, is_traced=True):
        """Recent values are the likeliest, so that chains form."""
        names = [name for function in self.functions for name in function.names]
        names = [name for name in names if self.is_float(name) or not is_float]
        names = [n for n in names if (self.is_traced(n) or not is_traced) and test(self.values[n])]
        self.require(names)
        return names[-1] if self.chance(0.5) else self.choose(*names)

    def operand(self, shape, dtype, **keywords):
        """An old value or a new input."""
        with suppress(_UnfitError):
            self.require(self.chance(0.6))
            return self.pick(lambda v: (v.shape, v.dtype) == (shape, dtype), is_traced=False)
        return self.input(shape, dtype, **keywords)

    def partner(self, x, may_be_number=True):
        """What broadcasts to `x`."""
        if may_be_number and self.chance(0.25):
            return str(self.choose(*_NUMBERS))
        shape = self.shape(x)
        if self.chance(0.4):
            shape = tuple(self.choose(1, n) for n in shape)[self.random.randint(0, len(shape)) :]
        return self.operand(shape, self.values[x].dtype)

    def weight(self, x, *shape):
        return self.operand(shape, self.values[x].dtype, scale=1 / math.sqrt(math.prod(shape[1:])))

    def perhaps(self, x, *shape):
        return self.weight(x, *shape) if self.chance(0.5) else None

    def image(self):
        try:
            return self.pick(lambda v: v.ndim == 4 and v.size and min(v.shape[1:]) > 1)
        except _UnfitError:
            return self.input(self.choose(*_SHAPES[:4]), self.dtype, is_traced=True)

    def axis(self, x):
        return self.random.randrange(len(self.shape(x)))

    def key(self, x, may_reverse=True):
        items = []
        for size in self.shape(x)[: self.random.randint(1, 4)]:
            options = [":", ":", ":", "1:", ":-1", "::2", "1::2", f":{size // 2}", f"{size // 2}:"]
            options = options if size > 1 or self.chance(0.1) else [":"]
            options += ["::-1", "::-2", "-2::-1"] * may_reverse + ["None, :"]
            options += [str(self.random.randrange(-size, size))] * 2 if size else []
            items.append(self.choose(*options))
        return ", ".join([*items, "..."])

    def activation(self):
        return self.choose(*_SMOOTH, *_KINKED)

    def call(self, op, *arguments, blends=False, in_place=()):
        """Now and then its result goes into `out`."""
        call = f"dnn.{op}({', '.join(map(str, arguments))}"
        with suppress(_UnfitError):
            self.require(self.chance(0.15))
            y = eval(f"{call})", self.values)
            out = self.pick(lambda v: (v.shape, v.dtype) == (y.shape, y.dtype))
            read = {*_NAME.findall(call)} - {*in_place}
            self.require(self.is_writable(out) and self.memory(out) not in map(self.memory, read))
            return self.let(f"{call}, out={out}{self.blend() if blends else ''})")
        return self.let(f"{call}{', alpha=0.5' if blends and self.chance(0.1) else ''})")

    def blend(self):
        return self.choose("", ", alpha=0.5", ", beta=1", ", alpha=-1.5, beta=0.5")

    # The steps.

    def unary(self):
        x, op = self.pick(), self.choose("abs", "negative", "sin", "cos", "exp", "log", "sqrt")
        if op in ("log", "sqrt"):
            x = self.let(self.choose(f"{x} * {x} + 0.5", f"abs({x}) + 1"))
        elif op == "exp":
            x = self.let(f"dnn.sin({x})")
        self.call(op, x, in_place=[x])

    def activate(self, x=None):
        x, kind = x or self.pick(), self.activation()
        coef = [f"coef={_COEFS[kind]}"] if kind in _COEFS and self.chance(0.5) else []
        return self.call("activation", x, repr(kind), *coef, blends=True, in_place=[x])

    def binary(self):
        x = self.pick()
        pair = self.random.sample([x, self.partner(x)], 2)
        if self.chance(0.6):
            self.let(f" {self.choose(*'+-*')} ".join(pair))
        else:
            op = self.choose("add", "subtract", "multiply", "maximum", "minimum")
            self.call(op, *pair, in_place=pair)

    def mixed(self):
        """Of any two shapes and dtypes that broadcast."""
        a, b = self.pick(is_float=False), self.pick()
        pairs = zip(self.shape(a)[::-1], self.shape(b)[::-1], strict=False)
        self.require(all(n == m or 1 in (n, m) for n, m in pairs))
        self.let(f"{a} {self.choose(*'+-*')} {b}")

    def ratio(self):
        x = self.pick()
        y, positive = self.partner(x), self.let(f"dnn.cos({x}) + 2")
        powers = (
            f"{positive} ** dnn.sin({x})",
            f"{x} ** 2",
            f"2 ** -{positive}",
            f"{positive} ** -1.5",
        )
        self.let(self.choose(f"{y} / {positive}", f"{x} / 4", f"{y} / {positive}", *powers))

    def select(self):
        x, symbol = self.pick(), self.choose("<", "<=", ">", ">=", "==", "!=")
        if self.chance(0.3) and self.values[x].size and self.shape(x):
            other = f"{x}.{self.choose('max', 'min')}({self.axis(x)}, keepdims=True)"
        else:
            other = self.partner(x)
        mask = self.let(f"{x} {symbol} {other}")
        if self.chance(0.7):
            pair = self.random.sample([x, self.partner(x)], 2)
            self.call("where", mask, *pair, in_place=pair)
        else:
            self.let(f"{mask} * {x}")

    def clip(self):
        x = self.pick()
        self.call("clip", x, *self.choose((-0.5, 0.75), (None, self.partner(x)), (0.25, None)))

    def cast(self):
        x = self.pick(is_float=False)
        self.let(f"{x}.astype('{self.choose('float32', 'float64', self.dtype.name)}')")

    def copy(self):
        x = self.pick()
        if len(self.shape(x)) > 2 and self.chance(0.3):
            self.let(f"dnn.transform({x}, order='channels_last')")
        elif self.chance(0.5):
            self.row_major.add(self.memory(self.let(f"dnn.transform({x}, order='channels_first')")))
        else:
            self.call("transform", x, blends=True, in_place=[x])

    def create(self):
        x = self.pick()
        broadcast = f"dnn.broadcast_to({x}, {(2, *self.shape(x))})"
        self.let(self.choose(f"dnn.zeros_like({x})", f"dnn.ones_like({x})", broadcast))

    def reduce(self):
        x, kind = self.pick(is_float=False), self.choose("sum", "mean", "mean", "max", "min", None)
        self.require(self.values[x].size or kind == "sum")
        if kind not in ("sum", "mean"):
            self.once_only()
        ndim, keepdims = len(self.shape(x)), f"keepdims={self.chance(0.5)}"
        axes = tuple(sorted(self.random.sample(range(ndim), self.random.randint(0, ndim)))) or None
        if kind:
            self.let(f"{x}.{kind}({axes}, {keepdims})")
        else:
            self.require(self.is_float(x) and ndim)
            kind = self.choose("prod", "max_abs", "norm1", "norm2")
            self.call("reduce", x, repr(kind), f"axis={self.axis(x)}", keepdims)

    def view(self):
        x = self.pick(is_float=self.chance(0.8), is_traced=self.library == "jax")
        ndim = len(self.shape(x))
        if self.is_traced(x) and self.chance(0.3):
            order = self.random.sample(range(ndim), ndim)
            self.let(self.choose(f"{x}.T", f"{x}.transpose({order})"))
        else:
            self.require(ndim < 6)
            self.let(f"{x}[{self.key(x, self.is_traced(x) or self.library == 'numpy')}]")

    def reshape(self):
        x = self.pick(lambda v: v.size and v.ndim < 6, is_float=self.chance(0.8))
        old = self.shape(x)
        cut = self.random.randint(0, len(old))
        merged = (*old[:cut], math.prod(old[cut:])), (math.prod(old[:cut]), *old[cut:])
        splits = [(*old[:i], 2, n // 2, *old[i + 1 :]) for i, n in enumerate(old) if n % 2 == 0]
        new = self.choose(*merged, old[::-1], (-1,), *splits[:2])
        y = self.let(f"{x}.reshape({new})")
        if new not in splits and self.memory(x) not in self.row_major:  # it may or may not copy
            self.frozen |= {self.memory(x), self.memory(y)}

    def stop(self):
        self.let(f"dnn.stop_gradient({self.pick()})")

    def write(self, target=None):
        target = target or self.pick(is_traced=False)
        self.require(self.is_writable(target))
        if not self.is_traced(target):
            self.write_closure(target)
            return
        if self.chance(0.5):
            target = self.let(f"{target}[{self.key(target)}]")
        y, symbol = self.partner(target), self.choose(*"+-*")
        with suppress(_UnfitError):
            self.require(self.chance(0.3))  # of any dtype
            y = self.pick(lambda v: v.shape == self.shape(target), is_float=False)
        kind = self.choose("operator", "operator", "assign", "assign", "slice", "fill", "put")
        if kind == "operator":
            self.do(f"{self.let(target)} {symbol}= {y}")
        elif kind == "assign":
            self.do(f"{target}[...] = {y}")
        elif kind == "slice":
            self.do(f"{target}[{self.key(target)}] {self.choose('', symbol)}= 0.5")
        elif kind == "fill":
            self.do(f"dnn.fill({target}, {self.choose(*_NUMBERS)})")
        else:
            self.put(target, self.operand)

    def overwrite(self):
        """An argument or a closure array that has been read, perhaps for a gradient."""
        words = _NAME.findall(" ".join(self.function.lines))
        known = {name for function in self.functions for name in function.names}
        inputs = [name for name in words if name[0] != "v" and name in known]
        self.require(inputs)
        self.write(self.choose(*inputs))

    def put(self, target, source):
        self.require(self.shape(target) and self.values[target].size)
        axis, shape = self.axis(target), list(self.shape(target))
        indices = [self.random.randrange(-shape[axis], shape[axis]) for _ in range(3)]
        shape[axis] = self.choose(3, 3, 1)
        values = source(tuple(shape), self.values[target].dtype)
        self.require(
            self.values.get(values) is None or self.memory(values) is not self.memory(target)
        )
        self.do(f"dnn.put({target}, {indices}, {values}, axis={axis})")

    def write_closure(self, target):
        def source(shape, dtype):
            x = self.operand(shape, dtype)
            x = x if self.is_traced(x) else self.input(shape, dtype, is_traced=True)
            return f"dnn.stop_gradient({x})"

        kind, like = self.choose("transform", "add", "operator", "fill", "put"), self.values[target]
        if kind == "put":
            self.put(target, source)
        elif kind == "fill":
            self.do(f"dnn.fill({target}, 0.5)")
        elif kind == "add":
            self.do(f"dnn.add({target}, {source(like.shape, like.dtype)}, out={target})")
        elif kind == "operator":
            self.do(f"{self.let(target)} -= {source(like.shape, like.dtype)}")
        else:
            self.do(f"dnn.transform({source(like.shape, like.dtype)}, out={target}{self.blend()})")

    def conv(self):
        x, is_last = self.image(), self.chance(0.2)
        channels, filters = self.shape(x)[-1 if is_last else 1], self.choose(8, 8, 4, 3)
        size, op = self.choose(1, 1, 3), self.choose("conv", "conv", "conv", "conv_transpose")
        first, second = (filters, channels) if op == "conv" else (channels, filters)
        w = self.weight(x, first, *((size, size, second) if is_last else (second, size, size)))
        bias = self.perhaps(x, filters) if self.chance(0.6) else None
        keywords = [f"padding={size // 2}"] + ["stride=2"] * (op == "conv" and self.chance(0.2))
        keywords += ["layout='channels_last'"] * is_last
        keywords += [f"activation={self.activation()!r}"] * self.chance(0.15)
        y = self.call(op, x, w, bias, *keywords, blends=True)
        if self.chance(0.5) and not self.function.is_smooth:
            self.near_miss([x, w, y])
            self.forget(y)
            with suppress(_UnfitError):
                self.batch_norm(y, is_last ^ self.chance(0.1))
                return
        self.epilogue(y, [x, w], -1 if is_last else 1)

    def dense(self):
        x = self.pick(lambda v: v.ndim > 1 and v.size)
        features = self.choose(8, 4, self.shape(x)[-1])
        w = self.weight(x, features, self.shape(x)[-1])
        keywords = [f"activation={self.activation()!r}"] * self.chance(0.15)
        if self.chance(0.15):
            keywords.append(f"residual={self.weight(x, *self.shape(x)[:-1], features)}")
        self.epilogue(self.call("dense", x, w, self.perhaps(x, features), *keywords), [x, w], -1)

    def matmul(self):
        x = self.pick(lambda v: v.ndim and v.size)
        *batch, size = self.shape(x)
        w = self.weight(x, *self.choose((size,), (size, 4), (*batch[:-1], size, 3)))
        y = self.let(f"{x} @ {w}") if self.chance(0.5) else self.call("matmul", x, w)
        self.epilogue(y, [x, w], -1)

    def batch_norm(self, x=None, is_last=False):
        self.once_only()
        x = x or self.image()
        axis, training = -1 if is_last else 1, self.chance(0.35)
        channels, dtype = self.shape(x)[axis], self.values[x].dtype
        self.require(self.values[x].size > 2 * channels)
        keywords, read = [f"training={training}"] + ["layout='channels_last'"] * is_last, [x]
        if not training or (self.library != "jax" and self.chance(0.7)):
            if (channels, dtype) not in self.statistics:
                given = {"is_traced": None, "is_listed": False, "is_positive": True}
                pair = [self.input((channels,), dtype, **given) for _ in range(2)]
                self.statistics[channels, dtype] = pair
            mean, var = self.statistics[channels, dtype]
            keywords.append(f"running_mean={mean}, running_var={var}")
            read.append(mean)
        if self.chance(0.15):
            keywords.append(f"residual={self.operand(self.shape(x), dtype)}")
        keywords += [f"activation={self.activation()!r}"] * self.chance(0.15)
        affine = self.perhaps(x, channels), self.perhaps(x, channels)
        self.epilogue(self.call("batch_norm", x, *affine, *keywords), read, axis)

    def norm(self):
        self.once_only()
        op = self.choose("group_norm", "instance_norm", "layer_norm", "rms_norm")
        is_image = op in ("group_norm", "instance_norm")
        x = self.image() if is_image else self.pick(lambda v: v.size and v.shape[-1:] > (2,))
        size = self.shape(x)[1 if is_image else -1]
        arguments = [self.perhaps(x, size) for _ in range(1 if op == "rms_norm" else 2)]
        arguments += [f"groups={2 - size % 2}"] * (op == "group_norm")
        self.epilogue(self.call(op, x, *arguments), [x], 1 if is_image else -1)

    def epilogue(self, y, read, axis):
        """What may be fused into the op that has made `y` from the values in `read`."""
        kinds = [kind for kind in ("bias", "residual", "activation") if self.chance(0.55)]
        if self.chance(0.15):
            self.random.shuffle(kinds)
        for kind in kinds if self.shape(y) else ():
            self.near_miss([*read, y])
            self.forget(y)
            if kind == "activation":
                y = self.activate(y)
                continue
            shape = self.shape(y)
            if kind == "bias":
                along = (axis if self.chance(0.8) else self.axis(y)) % len(shape)
                shape = (shape[along], *[1] * (len(shape) - along - 1))
            read = [*read, term := self.operand(shape, self.values[y].dtype)]
            if self.chance(0.3) and self.is_writable(y):
                self.do(f"{y} += {term}")
                y = self.let(y)
            else:
                y = self.let(self.choose(f"{y} + {term}", f"{term} + {y}"))

    def forget(self, name):
        """Mostly, since a value that is used again cannot be fused away."""
        if name in self.function.names and self.chance(0.8):
            self.function.names.remove(name)

    def near_miss(self, names):
        with suppress(_UnfitError):
            self.require(self.chance(0.25))
            self.write(self.choose(*names))

    def spatial(self):
        x, op = self.image(), self.choose("avg_pool", "max_pool", "pad", "resize")
        if op == "max_pool":
            self.once_only()
        size = {"pad": 1, "resize": tuple(2 * n for n in self.shape(x)[2:])}.get(op, 2)
        self.call(op, x, size, blends=op.endswith("pool"))

    def softmax(self):
        self.once_only()
        x = self.pick(lambda v: v.ndim and v.size)
        self.call(self.choose("softmax", "log_softmax"), x, self.axis(x), blends=True)

    def concat(self):
        x = self.pick(lambda v: v.ndim)
        parts = [x, *(self.operand(self.shape(x), self.values[x].dtype) for _ in range(2))]
        self.call("concat", f"[{', '.join(parts[: self.choose(1, 2, 3)])}]", self.axis(x))

    def take(self):
        x = self.pick(lambda v: 0 < v.ndim < 5 and v.size)
        axis = self.axis(x)
        size = self.shape(x)[axis]
        if self.chance(0.5):
            indices = [self.random.randrange(-size, size) for _ in range(3)]
        elif self.chance(0.5) and len(self.shape(x)) < 3:
            indices = self.let(f"dnn.argmax({x}, axis={axis})")
        else:
            indices = self.input((2,), mirror.INT64, is_traced=None, is_listed=False, scale=size)
            if len(self.shape(x)) == 2 and axis == 0:
                self.call("embedding", indices, x)
                return
        self.call("take", x, indices, f"axis={axis}")

    def attention(self):
        self.once_only()
        q = self.pick(lambda v: v.ndim == 4 and v.size)
        k, v = (self.operand(self.shape(q), self.values[q].dtype) for _ in range(2))
        (batch, _, keys, _), causal = self.shape(q), self.choose(False, True, "end")
        window = self.choose(None, 1, 2) if causal else None
        lengths = self.choose(None, [self.random.randint(0, keys) for _ in range(batch)])
        if self.chance(0.3):
            lengths = self.input((batch,), mirror.INT64, None, False, scale=keys + 1)
        self.call("attention", q, k, v, f"{causal=}", f"lengths={lengths}", f"{window=}")

    def rnn(self):
        self.once_only()
        x = self.pick(lambda v: v.ndim == 3 and v.size)
        (cell, gates), dtype = (
            self.choose(("tanh", 1), ("gru", 3), ("lstm", 4)),
            self.values[x].dtype,
        )
        size = self.shape(x)[2]
        given = {"is_listed": False, "form": samples.row_major, "scale": 0.3}
        flat = self.input((gates * 4 * (size + 4 + 2),), dtype, **given)
        self.closure[weights := self.name("w")] = Weights(cell, size, 4, dtype)
        self.values[weights] = self.closure[weights].make(mirror.dnn, "cpu")
        self.do(f"{(both := self.name('r'))} = dnn.rnn({x}, {weights}.with_flat({flat}))")
        for index in self.choose((0,), (1,), (1, 0)):
            self.let(f"{both}[{index}]")

    def loss(self):
        self.once_only()
        x = self.pick(lambda v: v.size)
        reduction = f"reduction={self.choose('mean', 'none')!r}"
        if len(self.shape(x)) > 1 and self.chance(0.5):
            batch, classes, *rest = self.shape(x)
            given = {"is_traced": None, "is_listed": False, "scale": classes}
            self.call(
                "cross_entropy", x, self.input((batch, *rest), mirror.INT64, **given), reduction
            )
        else:
            self.call("mse_loss", x, self.operand(self.shape(x), self.values[x].dtype), reduction)

    def dropout(self):
        self.once_only()
        self.call("dropout", self.pick(), 0.5, f"rng={self.count}")

    def inner_function(self):
        """Its gradient is part of the program, so the program's own is of a higher order."""
        self.require(len(self.functions) < 3)
        given = [self.pick() for _ in range(self.choose(1, 1, 2))]
        parameters = [self.name("x") for _ in given]
        around = {value.memory for value in self.values.values() if isinstance(value, mirror.Value)}
        inner = _Function([*parameters], is_smooth=True, foreign={*map(self.memory, given)})
        inner.foreign |= self.function.foreign
        for x, parameter in zip(given, parameters, strict=True):
            self.values[parameter] = mirror.dnn.transform(self.values[x])
            is_shared = [*map(self.memory, given)].count(self.memory(x)) > 1
            if is_shared or not all(map(self.is_writable, given)):
                self.frozen.add(self.memory(parameter))
        self.functions.append(inner)
        self.steps(self.random.randint(1, 4))
        y = self.pick(lambda v: v.memory not in around)
        self.functions.pop()
        for x, parameter in zip(given, parameters, strict=True):
            if self.memory(parameter) in self.frozen:
                self.frozen.add(self.memory(x))
        name, is_scalar = self.name("g"), self.chance(0.6)
        last = f"return dnn.sin({y}).sum()" if is_scalar else f"return {y} * 1"
        lines = [f"def {name}({', '.join(parameters)}):"]
        lines += [f"    {line}" for line in (*inner.lines, last)]
        exec("\n".join(lines), self.values)
        self.function.lines += lines
        if is_scalar:
            self.let(f"dnn.grad({name}, {self.random.randrange(len(given))})({', '.join(given)})")
        else:
            self.pull(name, given, parameters)

    def inner_op(self):
        x = self.pick(lambda v: v.size)
        if self.chance(0.5) and len(self.shape(x)) > 1:
            w = self.input((4, self.shape(x)[-1]), self.values[x].dtype, is_traced=True, scale=0.5)
            self.pull("dnn.dense", [x, w], "xw", f"activation={self.activation()!r}")
        else:
            self.pull("dnn.activation", [x], "x", f"kind={self.activation()!r}")

    def pull(self, function, given, names, *keywords):
        y, backward = self.name("v"), self.name("backward")
        self.do(f"{y}, {backward} = dnn.vjp({', '.join([function, *given, *keywords])})")
        self.function.names.append(y)
        self.function.passes.append((backward, y, dict(zip(names, given, strict=True))))
        self.near_miss([*given, y])
        self.backward()

    def backward(self):
        """Of an earlier `vjp`, perhaps after writes to what it has read."""
        self.require(self.function.passes)
        backward, y, given = self.choose(*self.function.passes)
        dy, name = self.operand(self.shape(y), self.values[y].dtype), self.choose(*given)
        into = ""
        if self.chance(0.4):
            like = self.values[given[name]]
            out = self.input(like.shape, like.dtype, is_traced=True)
            if self.chance(0.6) or not self.is_writable(out):
                out = self.let(f"dnn.cos({out})")
            into = f", out={{{name!r}: {out}}}{self.blend()}"
        self.let(f"{backward}({dy}{into})[{name!r}]")


@dataclass
class Weights:
    """Stands in a closure for an `RNNWeights`, of which only the sizes are used."""

    cell: str
    input_size: int
    hidden_size: int
    dtype: np.dtype

    def make(self, dnn, device):
        sizes = self.input_size, self.hidden_size
        return dnn.RNNWeights(self.cell, *sizes, dtype=self.dtype, device=device)


_STEPS = {
    _Writer.unary: 3,
    _Writer.activate: 2,
    _Writer.binary: 6,
    _Writer.mixed: 3,
    _Writer.ratio: 1.5,
    _Writer.select: 2,
    _Writer.clip: 0.5,
    _Writer.cast: 0.7,
    _Writer.copy: 2,
    _Writer.create: 1,
    _Writer.reduce: 3,
    _Writer.view: 6,
    _Writer.reshape: 3,
    _Writer.stop: 1,
    _Writer.write: 6,
    _Writer.overwrite: 4,
    _Writer.conv: 4,
    _Writer.dense: 1.5,
    _Writer.matmul: 1,
    _Writer.batch_norm: 1,
    _Writer.norm: 1,
    _Writer.spatial: 1,
    _Writer.softmax: 0.7,
    _Writer.concat: 1,
    _Writer.take: 1,
    _Writer.attention: 0.4,
    _Writer.rnn: 0.7,
    _Writer.loss: 0.5,
    _Writer.dropout: 0.5,
    _Writer.inner_function: 1.5,
    _Writer.inner_op: 0.7,
    _Writer.backward: 2,
}
"""How likely each is. A program scales these at random, so that some are all of a few kinds."""
