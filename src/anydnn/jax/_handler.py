"""What XLA calls, in a thread of its own choice. Calling JAX from there could deadlock."""

import atexit
import math
import operator
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ctypes import PyDLL, addressof, c_uint64, sizeof, string_at
from functools import partial
from itertools import compress
from typing import NamedTuple

import jax
import numpy as np

from anydnn.arrays import jax_private
from anydnn.arrays.operands import ALIGNMENT
from anydnn.cuda import driver
from anydnn.cuda.device import CPU, gpu
from anydnn.errors import ArgumentError, UnsupportedError
from anydnn.jax import _ffi, _programs


class Target(NamedTuple):
    """A kind of custom call. XLA keeps its traits by name."""

    is_capturable: bool
    is_stacked: bool
    """Each buffer has a row for each piece of a batch, and XLA may shard the rows."""

    @property
    def name(self) -> str:
        return "anydnn" + "_stacked" * self.is_stacked + "_uncaptured" * (not self.is_capturable)


TARGETS = [Target(captures, stacked) for captures in (True, False) for stacked in (False, True)]
_NOTHING = b"nothing"
_callbacks: list[object] = []
"""XLA has only their addresses."""

_C = PyDLL("ucrtbase" if os.name == "nt" else None)
_FloatMode = c_uint64 * 64  # room for any platform's fenv_t
_C.fegetenv(_USUAL_MODE := _FloatMode())


def register() -> None:
    """JAX holds a platform's handlers back until that platform is loaded."""
    for target in TARGETS:
        for platform in ("cpu", "CUDA"):
            _callbacks.append(_ffi.Function(partial(_handle, target, platform == "CUDA")))
            capsule = jax.ffi.pycapsule(_callbacks[-1])
            jax.ffi.register_ffi_target(target.name, capsule, platform=platform)
        if target.is_stacked:
            jax.ffi.register_ffi_target_as_batch_partitionable(target.name)
    atexit.register(_drain, os.getpid())


def _drain(process: int) -> None:
    """Wait for the programs that are queued. Once Python has ended, they could never finish.

    A device runs its programs in order, so it is given one more, whose call has nothing to do.
    """
    if process != os.getpid() or not jax_private.backends_are_initialized():
        return
    last = jax.ffi.ffi_call(Target(False, False).name, jax.ShapeDtypeStruct((1,), "uint8"))
    wait = jax.jit(partial(last, call=_NOTHING.decode()))
    for platform in ["cpu", "cuda"] if _programs.has_used_a_gpu() else ["cpu"]:
        # The error is of a platform that is absent, or has failed and said so.
        with suppress(RuntimeError), jax.set_mesh(None):
            for device in jax.local_devices(backend=platform):
                wait(jax.device_put(np.uint8(0), device)).block_until_ready()


def _handle(target: Target, is_gpu: bool, address: int) -> int | None:
    frame = _ffi.CallFrame.from_address(address)
    try:
        if frame.extension_start and _describe(frame, target.is_capturable and is_gpu):
            return None
        return _execute(frame, target.is_stacked, is_gpu)
    except BaseException as error:  # ctypes would print it, and hand XLA a random pointer
        message = f"anydnn: {type(error).__name__}: {error}".encode(errors="replace")
        code = _ffi.INVALID_ARGUMENT if isinstance(error, ArgumentError) else _ffi.INTERNAL
        report = _ffi.ErrorArgs(sizeof(_ffi.ErrorArgs), None, message, code)
        made: int = frame.api[0].XLA_FFI_Error_Create(addressof(report))
        return made


def _describe(frame: _ffi.CallFrame, is_capturable: bool) -> bool:
    """Answer XLA, if it is only asking for the handler's version and traits."""
    extension = _ffi.MetadataExtension.from_address(frame.extension_start)
    if extension.extension_base.type != _ffi.METADATA_EXTENSION:
        return False
    metadata = extension.metadata[0]
    metadata.api_version = _ffi.Version(sizeof(_ffi.Version), None, *_ffi.VERSION)
    metadata.traits = _ffi.COMMAND_BUFFER_COMPATIBLE if is_capturable else 0
    return True


def _execute(frame: _ffi.CallFrame, is_stacked: bool, is_gpu: bool) -> int | None:
    """Returns XLA's own error, if it gives one."""
    span = frame.attrs.attrs[0][0]
    if (text := string_at(span.ptr, span.len)) == _NOTHING:
        return None
    device, stream = CPU, 0
    if is_gpu:
        api = frame.api[0]
        ordinal = _ffi.OrdinalArgs(sizeof(_ffi.OrdinalArgs), None, frame.ctx)
        queue = _ffi.StreamArgs(sizeof(_ffi.StreamArgs), None, frame.ctx)
        failure: int | None = api.XLA_FFI_DeviceOrdinal_Get(addressof(ordinal))
        if failure := failure or api.XLA_FFI_Stream_Get(addressof(queue)):
            return failure
        device, stream = gpu(ordinal.device_ordinal), queue.stream or 0
    args, rets = frame.args, frame.rets
    buffers = args.args[: args.size] + rets.rets[: rets.size]
    pointers = [buffer[0].data or 0 for buffer in buffers]
    entered = device.enter()
    try:
        # XLA may be capturing the stream, and a library may set itself up at its first launch.
        with driver.relaxed() if is_gpu else _keeping_subnormals():
            program = _programs.find(text, device)
            if len(pointers) != len(program.steps):
                raise UnsupportedError("XLA gave other buffers than this program was made for")
            if math.gcd(ALIGNMENT, *compress(pointers, program.steps)) != ALIGNMENT:
                raise UnsupportedError(f"XLA gave a buffer not aligned to {ALIGNMENT} bytes")
            for row in range(buffers[0][0].dims[0] if is_stacked else 1):
                if row:
                    pointers = list(map(operator.add, pointers, program.steps))
                program.launch(pointers, stream)
    finally:
        if entered:
            device.leave()
    return None


@contextmanager
def _keeping_subnormals() -> Iterator[None]:
    """XLA has the CPU flush them to zero. Threads that a kernel starts would do so for ever."""
    _C.fegetenv(before := _FloatMode())
    _C.fesetenv(_USUAL_MODE)
    try:
        yield
    finally:
        _C.fesetenv(before)
