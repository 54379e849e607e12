"""Whole recurrent networks. A candidate's name is the `method` that both passes keep to.

The standard algorithm launches kernels for each step, and the host cannot keep up with them, so it
is replayed from a CUDA graph. A graph is tied to addresses. Inputs and results are new on most
calls, while an allocator hands out the same workspace again, so they are copied through that.
"""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from functools import partial
from itertools import groupby, product
from typing import NamedTuple

import numpy as np

from anydnn.arrays import dtypes
from anydnn.arrays.operands import ALIGNMENT
from anydnn.arrays.view import row_major
from anydnn.cuda import driver, memory, streams
from anydnn.cuda.replays import Replays
from anydnn.cudnn import _rnn
from anydnn.cudnn._rnn import Addresses, Algorithm, Sequences
from anydnn.engines.engine import Call, Candidate, Kernel, Rank, Target, notes, offers
from anydnn.engines.kernels.rnn.layer import may_persist, persists_small
from anydnn.errors import UnsupportedError
from anydnn.problems.problem import Tensor
from anydnn.problems.rnn import Rnn, RnnBackward

_MOST_STEPS = 65_535
_GRAIN = 256


class _Method(NamedTuple):
    algorithm: Algorithm
    is_replayed: bool = True
    is_staged: bool = False


_METHODS = {
    "standard": _Method(Algorithm.CUDNN_RNN_ALGO_STANDARD, is_staged=True),
    "standard_plain": _Method(Algorithm.CUDNN_RNN_ALGO_STANDARD, is_replayed=False),
    "persistent": _Method(Algorithm.CUDNN_RNN_ALGO_PERSIST_STATIC),
    "persistent_small": _Method(Algorithm.CUDNN_RNN_ALGO_PERSIST_STATIC_SMALL_H),
}


@offers(Rnn, RnnBackward)
def _network(problem: Rnn | RnnBackward, target: Target) -> Iterator[Candidate]:
    _refuse(problem, target)
    for name in [problem.method] if problem.method else _preferred(problem, target):
        if name in _METHODS:
            # Tuning would see nothing of what it is there for: less workspace, and no capture.
            is_spare = name == "standard_plain" and not (problem.lengths or problem.method)
            build = partial(_build, problem, target, name)
            yield Candidate(name, build, Rank.LAST if is_spare else Rank.USUAL)


@notes(Rnn)
def _notes(problem: Rnn, target: Target, candidate: str) -> Rnn:
    size = max(_described(problem, target, candidate).reserve_size, 1)
    return replace(problem, reserve=Tensor.empty((size,), dtypes.UINT8), method=candidate)


def _refuse(problem: Rnn | RnnBackward, target: Target) -> None:
    network, (steps, batch, _) = problem.network, problem.x.shape
    if problem.lengths and not problem.lengths.on_host:
        raise UnsupportedError("needs the lengths on the host")
    if steps > _MOST_STEPS:
        raise UnsupportedError(f"takes at most {_MOST_STEPS:,} steps")
    gates = steps * batch * network.directions * network.gates * network.hidden_size
    if max(gates, *(t.size for name, t in problem.tensors.items() if name != "reserve")) >> 31:
        raise UnsupportedError("counts elements in 32 bits")
    for tensor in problem.tensors.values():
        is_plain = tensor.is_packed(row_major(tensor.ndim)) and tensor.alignment == ALIGNMENT
        if not (is_plain or tensor.on_host):
            raise UnsupportedError("needs packed and aligned operands, with the steps outermost")
    if not target.device.has_context:
        raise UnsupportedError("plans a recurrent network only on the GPU itself")


def _preferred(problem: Rnn | RnnBackward, target: Target) -> list[str]:
    """In the order that was fastest on compute capability 9.0."""
    if problem.lengths:  # they set the launches, and the persistent algorithm refuses them
        return ["standard_plain"]
    names = ["standard", "standard_plain"]
    if not (isinstance(problem, Rnn) and may_persist(problem.x.dtype, target.device)):
        return names
    network, batch = problem.network, problem.x.shape[1]
    hidden = network.hidden_size
    is_regular = hidden % 128 == network.input_size % 128 == batch % 8 == 0
    if is_regular and network.sweeps == 1 and hidden <= 1024 and batch <= 128:
        names.insert(0 if batch <= 32 else 1, "persistent")
    if not network.projection and persists_small(network.gates, hidden, batch):
        names.insert(0, "persistent_small")
    return names


def _build(problem: Rnn | RnnBackward, target: Target, name: str) -> Kernel:
    rnn = _described(problem, target, name)
    _check_order(problem, rnn)
    run = _Pass(problem, rnn, _METHODS[name])
    return Kernel(run.launch, run.size)


def _described(problem: Rnn | RnnBackward, target: Target, name: str) -> _rnn.Rnn:
    steps, batch, _ = problem.x.shape
    return _rnn.Rnn(
        target.device.index,
        _METHODS[name].algorithm,
        problem.x.dtype.name,
        tf32=target.options.tf32,
        steps=steps,
        batch=batch,
        padded=problem.lengths is not None,
        **asdict(problem.network),
    )


def _check_order(problem: Rnn | RnnBackward, rnn: _rnn.Rnn) -> None:
    """cuDNN does not promise the order of its weights."""
    network, itemsize = problem.network, problem.w.dtype.itemsize
    indices = range(2 * network.gates + bool(network.projection))
    for sweep, index in product(range(network.sweeps), indices):
        blocks = (network.gate(kind, sweep, index) for kind in ("weight", "bias"))
        ours = tuple(block and block.start * itemsize for block in blocks)
        if rnn.offsets(sweep, index) != ours or rnn.weight_size != problem.w.nbytes:
            raise UnsupportedError("keeps these weights in another order than RNNWeights")


class _Pass:
    """Launches a forward pass, a backward pass, or both."""

    def __init__(self, problem: Rnn | RnnBackward, rnn: _rnn.Rnn, method: _Method) -> None:
        self._problem, self._rnn, self._names = problem, rnn, list(problem.tensors)
        self._is_backward = isinstance(problem, RnnBackward)
        self.is_both = self._is_backward and not problem.reserve
        sizes = {name: tensor.nbytes for name, tensor in problem.tensors.items()}
        # cuDNN's backward pass writes to the reserve, and to dx even if nobody wants it.
        moved = set()
        if self._is_backward:
            sizes |= {"reserve": max(rnn.reserve_size, 1), "dx": sizes["x"]}
            moved = {"reserve", *({"dx"} - {*self._names}), *(["y"] if self.is_both else [])}
        staged = moved | (sizes.keys() - {"w", "reserve"}) if method.is_staged else moved
        is_training = "reserve" in sizes
        self.size = rnn.training_workspace_size if is_training else rnn.inference_workspace_size
        places = {}
        for name in sorted(staged):
            places[name] = -(-self.size // _GRAIN) * _GRAIN, sizes[name]
            self.size = sum(places[name])
        self.size = max(self.size, 1)
        self._staged, self._moved = places, {name: places[name] for name in moved}
        launches = 2 * problem.x.shape[0] * problem.network.sweeps * (1 + self.is_both)
        is_standard = method.algorithm is Algorithm.CUDNN_RNN_ALGO_STANDARD
        self._replays = Replays(launches if is_standard else 0) if method.is_replayed else None

    def launch(self, pointers: Sequence[int], call: Call) -> None:
        stream, workspace, outputs = call.stream, pointers[-1], self._problem.outputs
        given = dict(zip(self._names, pointers, strict=False))
        lengths = given.pop("lengths", None)
        replays = None if streams.is_capturing(stream) else self._replays
        used, results = given.copy(), []
        for name, (offset, size) in (self._staged if replays else self._moved).items():
            used[name] = workspace + offset
            if name in given and name in outputs:
                results.append((given[name], used[name], size))
            elif name in given:
                memory.copy(used[name], given[name], size, stream)
        at = Addresses(workspace, **used)
        if lengths:
            self._queue_ragged(at, lengths, stream)
        elif replays:
            replays.launch(at, partial(self._queue, at, self._rnn.whole), stream)
        else:
            self._queue(at, self._rnn.whole, stream)
        for result in results:
            memory.copy(*result, stream)

    def _queue(self, at: Addresses, sequences: Sequences, stream: int) -> None:
        if self.is_both or not self._is_backward:
            self._rnn.forward(at, sequences, stream)
        if self._is_backward:
            self._rnn.backward_data(at, sequences, stream)
        if at.dw:
            _clear(at.dw, self._problem.w.nbytes, stream)
            self._rnn.backward_weights(at, sequences, stream)

    def _queue_ragged(self, at: Addresses, address: int, stream: int) -> None:
        """cuDNN loses the states of an empty sequence, and writes nothing if all are empty."""
        problem = self._problem
        assert problem.lengths
        lengths = problem.lengths.at(address)
        if lengths.any():
            self._queue(at, self._rnn.sequences(lengths.tolist()), stream)
        elif self._is_backward:
            _clear(at.dx, problem.x.nbytes, stream)
            _clear(at.dw, problem.w.nbytes, stream)
        else:
            _clear(at.y, problem.y.nbytes, stream)
        if not lengths.all():
            self._pass_states_on(at, lengths, stream)

    def _pass_states_on(self, at: Addresses, lengths: np.ndarray, stream: int) -> None:
        network, itemsize = self._problem.network, self._problem.x.dtype.itemsize
        h, c = (
            ((at.dh, at.dh0), (at.dc, at.dc0))
            if self._is_backward
            else ((at.h0, at.h), (at.c0, at.c))
        )
        rows = (h, network.state_size * itemsize), (c, network.hidden_size * itemsize)
        first = 0
        for is_empty, run in groupby(np.tile(lengths == 0, network.sweeps).tolist()):
            count = len(list(run))
            for (old, new), row in rows if is_empty else ():
                if old and new:
                    memory.copy(new + first * row, old + first * row, count * row, stream)
                elif new:
                    _clear(new + first * row, count * row, stream)
            first += count


def _clear(address: int, size: int, stream: int) -> None:
    if address:
        driver.call("cuMemsetD8Async", address, 0, size, stream or streams.LEGACY)
