"""Recurrent layers: which kernel takes one, and whether it should be taken from cuDNN.

cluster.cu and resident.cu hold the matrix on the chip, and recurrence.cu takes any layer. The first
two and cuDNN each have an estimate of the cycles in a step. The kernel with the least is of the
first rank if it beats cuDNN, and the network is then stated layer by layer.
"""

from collections.abc import Iterator
from dataclasses import fields, replace
from functools import partial

from anydnn.arrays import dtypes
from anydnn.arrays.operands import ALIGNMENT
from anydnn.arrays.view import row_major
from anydnn.engines.engine import Candidate, Kernel, Rank, Target, offers, solves
from anydnn.engines.kernels.launches import Launch, assemble, blocks
from anydnn.engines.kernels.rnn import cluster_tiling, resident, resident_tiling
from anydnn.engines.kernels.rnn.layer import (
    Layer,
    Pass,
    gates_of,
    lanes,
    may_persist,
    persists_small,
    sizes_of,
)
from anydnn.errors import UnsupportedError
from anydnn.problems.problem import Problem
from anydnn.problems.recurrence import Recurrence, RecurrenceBackward, Trim

_PER_THREAD = 64
"""The weights that each thread should have in a step."""

_Tiling = cluster_tiling.Tiling | resident_tiling.Tiling


@offers(Recurrence, RecurrenceBackward, rank=Rank.FIRST)
def _clusters(problem: Pass, target: Target) -> Iterator[Candidate]:
    _refuse_strided(problem)
    for tiling in _tilings(problem, Layer.of(problem), target):
        if isinstance(tiling, cluster_tiling.Tiling):
            build = partial(_on_clusters, problem, target, tiling)
            yield Candidate("cluster", build, _rank(problem, target, tiling))


@offers(Recurrence, RecurrenceBackward, rank=Rank.FIRST)
def _resident(problem: Pass, target: Target) -> Iterator[Candidate]:
    resident.refuse_strided(problem)
    for tiling in _tilings(problem, Layer.of(problem), target):
        if isinstance(tiling, resident_tiling.Tiling):
            build = partial(resident.build, problem, target, tiling)
            yield Candidate("resident", build, _rank(problem, target, tiling))


def _tilings(problem: Pass, layer: Layer, target: Target) -> list[_Tiling]:
    """Those of the kernels that can hold the matrix, fastest first."""
    rows = layer.directions * gates_of(problem).shape[1] * layer.batch
    if problem.weight_hr or problem.weight_hh.dtype == dtypes.FLOAT64 or rows >> 30:
        return []
    found: list[_Tiling | None] = [resident_tiling.best(layer, target.device)]
    if _may_use_tensor_cores(layer, target):
        found.append(cluster_tiling.best(layer, target.device))
    return sorted(filter(None, found), key=lambda tiling: tiling.cycles)


def _rank(problem: Pass, target: Target, tiling: _Tiling) -> Rank:
    layer = Layer.of(problem)
    if tiling != _tilings(problem, layer, target)[0]:
        return Rank.USUAL
    if isinstance(problem, RecurrenceBackward):  # cuDNN cannot read our notes
        return Rank.FIRST
    lead = _cycles_of_cudnn(problem, target) - tiling.cycles
    if problem.notes:
        backward = _tilings(problem, layer._replace(is_backward=True), target)
        lead = lead + _cycles_of_cudnn(problem, target) - backward[0].cycles if backward else 0
    return Rank.FIRST if lead > 0 else Rank.USUAL


def _cycles_of_cudnn(problem: Pass, target: Target) -> float:
    """For a step, as measured on an H200. The standard algorithm makes two launches for each."""
    layer, device = Layer.of(problem), target.device
    terms = layer.directions * layer.batch * layer.gates * layer.hidden
    persists = may_persist(problem.weight_hh.dtype, device) and not (
        problem.notes or problem.lengths
    )
    if persists and persists_small(layer.gates, layer.hidden, layer.batch):
        return (1_500 if layer.hidden <= 256 else 8_000) + terms / device.multiprocessors
    latency, speed = (9_000, 4.0) if _may_use_tensor_cores(layer, target) else (20_000, 0.6)
    if problem.lengths:  # there is no graph, so each launch waits for the host
        latency = 30_000
    return latency + terms * layer.hidden / (speed * lanes(device) * device.multiprocessors)


def _may_use_tensor_cores(layer: Layer, target: Target) -> bool:
    return layer.itemsize == 2 or (target.options.tf32 and target.device.capability >= 80)


def _on_clusters(problem: Pass, target: Target, tiling: cluster_tiling.Tiling) -> Kernel:
    layer = Layer.of(problem)
    grid = (tiling.size * blocks(layer.batch, tiling.share), layer.directions)
    launch = _launch(problem, "rnn/cluster", (layer.hidden, tiling.per_warp, tiling.shared), grid)
    constants = (*launch.constants, tiling.share)
    return assemble(problem, target, replace(launch, constants=constants, shared=tiling.shared))


@solves(Recurrence, RecurrenceBackward, name="sequences")
def _sequences(problem: Pass, target: Target) -> Kernel:
    _refuse_strided(problem)
    directions, _, batch, gates, hidden = gates_of(problem).shape
    state, width = sizes_of(problem)[-1], ALIGNMENT // problem.weight_hh.dtype.itemsize
    warps = min(blocks(gates * hidden * state, 32 * _PER_THREAD), 32)
    packing = 1 if hidden % width or state % width else width
    launch = _launch(problem, "rnn/recurrence", (packing,), (directions * batch,))
    return assemble(problem, target, replace(launch, block=(32 * warps,)))


def _launch(problem: Pass, file: str, template: tuple[int, ...], grid: tuple[int, ...]) -> Launch:
    """The kernels of cluster.cu and recurrence.cu take the same parameters."""
    length = problem.lengths.dtype if problem.lengths else "int64"
    return Launch(
        f"{file}.forward" if isinstance(problem, Recurrence) else f"{file}.backward",
        (f"Cell::{problem.cell}", gates_of(problem).dtype, length, *template),
        [problem.tensors.get(field.name) for field in fields(problem) if field.name != "cell"],
        (sizes_of(problem),),
        grid,
    )


@solves(Trim, name="trim")
def _trim(problem: Trim, target: Target) -> Kernel:
    _refuse_strided(problem)
    x, lengths = problem.x, problem.lengths
    launch = Launch(
        "rnn/recurrence.trim",
        (x.dtype, lengths.dtype),
        (x, lengths, problem.y),
        (x.size, *x.shape[1:]),
        (blocks(x.size),),
    )
    return assemble(problem, target, launch)


def _refuse_strided(problem: Problem) -> None:
    for tensor in problem.tensors.values():
        if not tensor.is_packed(row_major(tensor.ndim)) or tensor.alignment != ALIGNMENT:
            raise UnsupportedError("needs packed, aligned and row-major operands")
