"""oneDNN's objects: layouts of memory, and the primitives that compute on them."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from ctypes import byref, c_char_p, c_void_p
from dataclasses import replace
from typing import Any, NamedTuple

from anydnn.arrays.view import Order, Shape, View, packed_strides
from anydnn.engines.onednn import api, threads
from anydnn.engines.onednn.api import Alg, Arg, Dims
from anydnn.engines.onednn.library import load
from anydnn.errors import UnsupportedError
from anydnn.problems.problem import Tensor

MOST_BYTES = 1 << 31
"""The generated kernels hold some offsets in 32 bits."""
_failed: "list[Primitive]" = []
"""Those that did not compile. oneDNN's cache still points into them, and reads them to evict."""


class _Handle:
    """An object of oneDNN's, which lasts as long as this one. ctypes passes it as its pointer."""

    def __init__(self, kind: str, create: str, *arguments: object) -> None:
        dnnl, self._as_parameter_ = load(), c_void_p()
        getattr(dnnl, create)(self._as_parameter_, *arguments)
        self._destroy = getattr(dnnl, f"{kind}_destroy")

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # A daemon thread may be using it at exit, and would upset `weakref.finalize`'s list.
        if hasattr(self, "_destroy") and not is_finalizing():
            self._destroy(self._as_parameter_)


class Layout(_Handle):
    """A memory descriptor."""

    def __init__(self, way: str, *arguments: object) -> None:
        super().__init__("memory_desc", f"memory_desc_{way}", *arguments)
        self.size: int = load().memory_desc_get_size(self)

    @classmethod
    def of(cls, view: View) -> "Layout":
        """The same for all views of the same memory, whatever the strides of axes of size 1.

        Those strides steer oneDNN's choice of a kernel, but the key of its cache leaves them out.
        """
        if not view.is_packed():
            raise UnsupportedError("needs packed operands")
        telling = view.broadcast_strides
        return cls.packed(view, replace(view, strides=telling).order)

    @classmethod
    def of_part(cls, view: View) -> "Layout":
        """Of a box within a packed view. If it has gaps, it is fit only for a reorder."""
        if view.is_packed():
            return cls.of(view)
        strides = view.broadcast_strides
        beyond = max(n * stride for n, stride in zip(view.shape, strides, strict=True))
        return cls._strided(view, tuple(stride or beyond for stride in strides))

    @classmethod
    def packed(cls, view: View, order: Order) -> "Layout":
        """That of a copy in `order`."""
        return cls._strided(view, packed_strides(view.shape, order))

    @classmethod
    def _strided(cls, view: View, strides: Shape) -> "Layout":
        dtype = api.DATA_TYPES[view.dtype.name]
        return cls("create_with_strides", view.ndim, Dims(*view.shape), dtype, Dims(*strides))

    @classmethod
    def tagged(cls, shape: Shape, tag: int = api.FORMAT_TAG_ANY) -> "Layout":
        """Float32, by default in whichever layout a primitive likes best."""
        return cls("create_with_tag", len(shape), Dims(*shape), api.DATA_TYPES["float32"], tag)

    def matches(self, other: "Layout") -> bool:
        return bool(load().memory_desc_equal(self, other))


class Binary(NamedTuple):
    """A step that combines each element with one of `tensor`, which broadcasts."""

    algorithm: Alg
    tensor: Tensor


class Eltwise(NamedTuple):
    """A step that applies a function to each element."""

    algorithm: Alg
    alpha: float
    beta: float


class Primitive(_Handle):
    """The description of a primitive, whose code is generated when a layout is first asked for.

    `arguments` are those of its kind in `api`, with tuples for sizes. Each element of its result
    passes through the steps of `then`.
    """

    def __init__(self, kind: str, *arguments: Any, then: Sequence[Binary | Eltwise] = ()) -> None:
        self._dnnl = dnnl = load()
        self.post_operands: dict[int, Tensor] = {}
        """The tensors of `then`, by their roles."""
        post_ops = _Handle("post_ops", "post_ops_create")
        for number, step in enumerate(then, 1):
            if isinstance(step, Eltwise):
                dnnl.post_ops_append_eltwise(post_ops, *step)
            else:
                dnnl.post_ops_append_binary(post_ops, step.algorithm, Layout.of(step.tensor))
                role = number * api.ARG_ATTR_MULTIPLE_POST_OP_BASE | Arg.SRC_1
                self.post_operands[role] = step.tensor
        attributes = _Handle("primitive_attr", "primitive_attr_create")
        dnnl.primitive_attr_set_post_ops(attributes, post_ops)
        # Scratch of oneDNN's own would belong to this thread, and crash any other.
        dnnl.primitive_attr_set_scratchpad_mode(attributes, api.SCRATCHPAD_MODE_USER)
        # An environment variable could otherwise round float32 to bfloat16.
        dnnl.primitive_attr_set_fpmath_mode(attributes, api.FPMATH_MODE_STRICT)
        given = [Dims(*value) if isinstance(value, tuple) else value for value in arguments]
        if kind == "reorder":
            given = [given[0], dnnl.engine, given[1], dnnl.engine]
        else:
            given.insert(0, dnnl.engine)
        super().__init__("primitive_desc", f"{kind}_primitive_desc_create", *given, attributes)
        self._code: _Handle | None = None
        self._layouts: dict[int, Layout] = {}
        self._seats: list[_Seat] = []

    @property
    def name(self) -> str:
        """That of the implementation, as "jit:avx2"."""
        name = c_char_p()
        self._dnnl.primitive_desc_query(self, api.Query.IMPL_INFO_STR, 0, byref(name))
        return (name.value or b"").decode()

    def optimized(self) -> "Primitive":
        """Itself, unless it is one of the plain loops that oneDNN falls back on."""
        if self.name.startswith(("ref", "simple")):
            raise UnsupportedError(f"has only its slow {self.name!r} kernel for this")
        return self

    def layout(self, role: int) -> Layout:
        """As the code has it: from the cache, that may come from another, equal description."""
        if role not in self._layouts:
            self._dnnl.primitive_get_primitive_desc(self._compiled(), own := c_void_p())
            found = self._dnnl.primitive_desc_query_md(own, api.Query.EXEC_ARG_MD, role)
            self._layouts[role] = Layout("clone", found)
        return self._layouts[role]

    def _compiled(self) -> _Handle:
        if self._code is None:
            # Its assembler keeps an error for the life of the thread, and fails all later code.
            self._code = threads.apart(self._compile)
        return self._code

    def _compile(self) -> _Handle:
        try:
            return _Handle("primitive", "primitive_create", self)
        except UnsupportedError:
            _failed.append(self)
            raise

    def execute(self, addresses: Mapping[int, int]) -> None:
        """`addresses` has the same roles in every call."""
        dnnl = self._dnnl
        try:
            seat = self._seats.pop()
        except IndexError:
            seat = _Seat(self, addresses)
        for role, memory in seat.memories.items():
            dnnl.memory_set_data_handle(memory, addresses[role])
        dnnl.primitive_execute(self._code, seat.stream, len(seat.operands), seat.operands)
        dnnl.stream_wait(seat.stream)
        self._seats.append(seat)


class _Seat:
    """A stream and memory objects, which serve one thread at a time."""

    def __init__(self, primitive: Primitive, roles: Iterable[int]) -> None:
        engine = load().engine
        self.stream = _Handle("stream", "stream_create", engine, api.STREAM_IN_ORDER)
        self.memories = {
            role: _Handle("memory", "memory_create", primitive.layout(role), engine, None)
            for role in roles
        }
        pairs = [api.ExecArg(role, m._as_parameter_) for role, m in self.memories.items()]
        self.operands = (api.ExecArg * len(pairs))(*pairs)
