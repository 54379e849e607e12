"""Launches whose blocks wait for each other, and so must all be on the GPU at once."""

import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from anydnn.cuda import driver
from anydnn.cuda.compiler import compile_kernel
from anydnn.cuda.graphs import Chain
from anydnn.cuda.launch import Launcher
from anydnn.cuda.streams import LEGACY
from anydnn.engines.engine import Call, Kernel, Target
from anydnn.engines.kernels.launches import Launch, instance
from anydnn.problems.problem import Problem


class _Launcher(Launcher):
    def launch(self, key: object, stream: int | Chain) -> None:
        with self._lock:
            if key != self._key:
                self._pack(key)
            driver.call("cuLaunchCooperativeKernel", *self._fixed, stream, self._table_address)


def assemble(problem: Problem, target: Target, launch: Launch) -> Kernel:
    """As `launches.assemble`, for one list of operands and constants that are tuples of integers.

    The last operand is the workspace, which is cleared first.
    """
    stem, name = launch.kernel.split(".")
    source = Path(__file__).parents[1] / f"{stem}.cu"
    binary = compile_kernel(source, instance(name, *launch.template), target.device.capability)
    operands: Any = launch.operands[0]
    constants: Any = launch.constants
    size = operands[-1].nbytes
    slots = {t.storage: slot for slot, t in enumerate([*problem.tensors.values(), operands[-1]])}
    fields: list[str | bytes] = [
        "Q" * len(operands),
        struct.pack("dd", 1, 0),
        *(struct.pack("q" * len(values), *values) for values in constants),
    ]

    def arguments(pointers: Sequence[int]) -> list[int]:
        return [pointers[slots[t.storage]] + t.offset if t else 0 for t in operands]

    grid, block = ((*sizes, 1, 1)[:3] for sizes in (launch.grid, launch.block))
    launcher = _Launcher(binary, target.device, grid, block, launch.shared, fields, arguments)

    def run(pointers: Sequence[int], call: Call) -> None:
        stream = call.stream or LEGACY
        driver.call("cuMemsetD8Async", pointers[-1], 0, size, stream)
        launcher.launch(tuple(pointers), stream)

    return Kernel(run, size)
