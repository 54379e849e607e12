"""Data-parallel training over MPI."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

import anydnn as dnn
from anydnn.arrays import dtypes
from anydnn.arrays.array import empty
from anydnn.arrays.view import View
from anydnn.errors import ArgumentError, DTypeError
from anydnn.graph.op import current
from anydnn.nn import checkpoint, scaling
from anydnn.nn.agreement import agreed
from anydnn.nn.held import Follower
from anydnn.nn.optimizers import Optimizer
from anydnn.nn.packing import Gradients, pack
from anydnn.nn.storage import Place, array_at, describe, placed
from anydnn.problems import checks

_PIECE = 1 << 28
"""The most bytes in one MPI call. Before MPI 4, and in Open MPI 5, a count must fit a C int."""
_ROUND = 32
"""Each step compares a share of the parameters with rank 0's, and so many steps cover them all."""


class DataParallel(Optimizer):
    """An optimizer that steps with the mean of every MPI rank's gradients.

    Making it gives every rank the parameters, running statistics, frozen layers and optimizer
    state of rank 0. With `accumulate`, every call of `step` averages over the ranks, so they all
    hold the same sums and any rank's checkpoint is whole. With `loss_scale`, a gradient that is
    not finite on one rank makes all skip the update.

    From then on it stands in for `optimizer`, whose state it shares, in `save` and `load` too.
    Every rank must make it, and call `step`, at the same points. If one fails there, or differs
    in its model, learning rate or choice of gradients, all raise an error and none has stepped.
    Weights are compared too: all at the first step, and then each at least every 32 steps.

    Parameters
    ----------
    optimizer : SGD, Adam or AdamW
    comm : mpi4py communicator
        Such as ``MPI.COMM_WORLD``.
    cuda_aware : bool
        Hand GPU memory to MPI, which must have been built for that. By default it is copied
        through the host.
    timeout : float
        The seconds to wait for the other ranks to come, before raising an error.
    """

    __slots__ = ("_comm", "_cuda_aware", "_flat", "_has_stepped", "_means", "_timeout")

    def __init__(
        self, optimizer: Optimizer, comm: Any, *, cuda_aware: bool = False, timeout: float = 600
    ) -> None:
        if not hasattr(comm, "Iallgather"):
            came = type(comm).__name__
            raise DTypeError(f"DataParallel: comm must be an mpi4py communicator; got {came}")
        if checks.number("DataParallel: timeout", timeout) <= 0:
            raise ArgumentError(f"DataParallel: timeout must be above 0; got {timeout!r}")
        self._comm, self._timeout, self._has_stepped = comm, timeout, False
        self._cuda_aware = checks.flag("DataParallel: cuda_aware", cuda_aware)
        with agreed(comm, timeout) as facts:
            if not isinstance(optimizer, Optimizer) or isinstance(optimizer, DataParallel):
                raise DTypeError(
                    "DataParallel: optimizer must be nn.SGD, nn.Adam or nn.AdamW; "
                    f"got {type(optimizer).__name__}"
                )
            for name in {*Optimizer.__slots__, *Follower.__slots__} - {"__weakref__"}:
                setattr(self, name, getattr(optimizer, name))
            self._held = None
            self._means: dict[str, tuple[Any, View]] = {}
            tensors, metadata = checkpoint.contents(optimizer._model, optimizer)
            facts["the optimizer"] = self._method, self._default, self.loss_scale is not None
            facts["the groups"] = [pattern for pattern, _ in self._groups]
            facts |= {n: f"{tensors[n].dtype} {tensors[n].shape}" for n in self._model.state_dict()}
            if not self._names:
                raise ArgumentError("DataParallel: the model has no parameters")
            self._refresh()
        listing = {name: (array.shape, array.dtype.name) for name, array in tensors.items()}
        listing, metadata = comm.bcast((listing, metadata))
        if comm.rank:
            tensors = {n: np.empty(shape, dtypes.parse(t)) for n, (shape, t) in listing.items()}
        for array in tensors.values():
            _broadcast(comm, array)
        with agreed(comm, timeout):
            checkpoint.restore(tensors, metadata, self._model, self, is_replica=True)

    def _apart(self) -> dict[str, Any]:
        raise DTypeError(
            "DataParallel: MPI cannot run inside JAX. Pass a plain optimizer, and shard the batch"
        )

    def step(self, gradients: Mapping[str, Any]) -> None:
        """Average the gradients over the ranks, in float32 or better, and update the parameters.

        It waits for the other ranks, so it cannot be part of a `capture`.

        Parameters
        ----------
        gradients : dict
            As for the optimizer itself. Ranks count equally, so batches of one size give
            the gradient of their joined batch's mean loss.
        """
        from mpi4py import MPI

        if current.get() is not None:
            raise ArgumentError(
                "DataParallel: MPI cannot be captured. Capture a function that returns the "
                "gradients, and pass them to step outside it"
            )
        with agreed(self._comm, self._timeout) as facts:
            held = self._refresh()
            if not isinstance(gradients, Mapping):
                came = type(gradients).__name__
                raise DTypeError(f"DataParallel: gradients must be a dict; got {came}")
            scaling.check("DataParallel", gradients, self._state.get("scale"))
            steps, counts = self.steps, dnn.to_numpy(self._state["counts"])
            facts |= {"lr": self.lr, "the count of steps": steps, "the loss scale": self.loss_scale}
            facts |= {
                "the accumulated calls": counts[0],
                "the unfrozen parameters": len(held.arrays),
            }
            inputs = {"x"} - held.arrays.keys()
            names = [name for name, a in gradients.items() if a is not None and name not in inputs]
            facts |= {f"the gradient of {name}": "given" for name in names}
            given = {name: gradients[name] for name in sorted(held.arrays.keys() & names)}
            views = tuple(self._means[name][1] for name in given)
            flat = self._flat[: sum(view.size for view in views)]
            pack(flat, Gradients(given, views))
            with dnn.options(engine=None, tune=False):
                dnn.transform(flat, out=flat, alpha=1 / self._comm.size)
            if self._cuda_aware:
                dnn.to_numpy(flat[:1])  # waits for the stream, which MPI knows nothing of
            total = flat if self._cuda_aware else dnn.to_numpy(flat)
            weights = {
                name: dnn.to_numpy(held.arrays[name]) for name in self._due(list(given), steps)
            }
        self._compare(weights)
        _, device = describe(flat)
        with device.active():  # a CUDA-aware MPI works in the thread's current context
            for piece in _pieces(total):
                self._comm.Allreduce(MPI.IN_PLACE, piece)
        means = {name: self._means[name][0] for name in given}
        pack(dnn.to_device(total, device), Gradients(means, views), reverse=True)
        super().step((scaling.Scaled if "scale" in self._state else dict)({**gradients, **means}))
        self._has_stepped = True

    def __repr__(self) -> str:
        return f"<DataParallel, rank {self._comm.rank} of {self._comm.size}: {super().__repr__()}>"

    def _due(self, names: list[str], steps: int) -> list[str]:
        """The parameters whose turn it is. Comparing all of them would double a step's traffic."""
        if not self._has_stepped:
            return names
        # The smallest costs little, and shows at once that one rank has loaded a file.
        smallest = sorted(names, key=lambda name: self._means[name][1].size)[:1]
        return smallest + names[steps % _ROUND :: _ROUND]

    def _compare(self, weights: dict[str, np.ndarray]) -> None:
        """Equal steps never bring together the weights that one rank alone has written."""
        strays = []
        for name, own in weights.items():
            first = (
                np.empty(own.shape, own.dtype) if self._comm.rank else np.asarray(own, order="C")
            )
            _broadcast(self._comm, first)
            if self._comm.rank and not _is_near(own, first):
                strays.append(name)
        with agreed(self._comm, self._timeout):
            if strays:
                raise ArgumentError(
                    f"DataParallel: the weights on rank {self._comm.rank} are not those of rank 0, "
                    f"as in {strays[0]}. Load or change them on every rank, or on rank 0 before "
                    "making the DataParallel"
                )

    def _prepare(self) -> dict[str, Place]:
        """Also an array for each parameter's mean gradient, and a buffer that can hold them all."""
        places = super()._prepare()
        if self._means and places.keys() <= self._means.keys():
            return places
        means = dict(self._means)
        for name in places.keys() - means.keys():
            view, device = describe(parameter := array_at(places[name]), name)
            wide = dtypes.accumulator(view.dtype)
            means[name] = placed(name, parameter, device, wide, view.order), view
        views, device = [view for _, view in means.values()], describe(self._state["steps"])[1]
        dtype = np.result_type(np.float32, *{dtypes.accumulator(view.dtype) for view in views})
        size = sum(view.size for view in views)
        self._flat: Any
        if device.is_gpu:
            # Between the processes of one machine MPI uses CUDA IPC, which rejects pool memory.
            with device.active():
                self._flat = empty(
                    View((size,), (1,), dtype), device, 0, pooled=not self._cuda_aware
                )
        else:
            self._flat = np.empty(size, dtype)
        self._means = means
        return places


def _is_near(own: np.ndarray, first: np.ndarray) -> bool:
    """Ranks on different kinds of device round their updates differently, and that adds up."""
    if np.array_equal(own, first):
        return True
    share = 2**-7 if dtypes.is_bfloat16(own.dtype) else 1e-3  # a last bit or more
    own, first = (a.astype(dtypes.accumulator(a.dtype), copy=False) for a in (own, first))
    largest = np.abs(first).max(initial=0, where=np.isfinite(first))
    return np.allclose(own, first, rtol=0, atol=share * largest + 1e-6, equal_nan=True)


def _broadcast(comm: Any, array: np.ndarray) -> None:
    for piece in _pieces(array.reshape(-1).view(np.uint8)):
        comm.Bcast(piece)


def _pieces(flat: Any) -> Iterator[Any]:
    count = _PIECE // flat.dtype.itemsize
    return (flat[start : start + count] for start in range(0, flat.size, count))
