"""The graphs of attention.

cuDNN finds its fused kernels by matching a pattern, so the operations cannot be rearranged.
Of the statistics it uses the first quarter, for each query's ``log(sum(exp(scores)))``.
"""

from dataclasses import replace

import numpy as np

from anydnn import cudnn
from anydnn.arrays import dtypes
from anydnn.arrays.view import Shape, packed_strides
from anydnn.cudnn import api
from anydnn.engines.cudnn import faults
from anydnn.problems.attention import AttentionBackward, AttentionPass
from anydnn.problems.problem import Tensor

_TRANSPOSE = (0, 1, 3, 2)
_FLOAT = cudnn.data_type("float32")


class AttentionGraph:
    """`operands` says what each pointer of `graph` is: part of a tensor, or a host scalar.

    A tensor that is not one of the problem's is scratch.
    """

    def __init__(self, problem: AttentionPass) -> None:
        self.graph = cudnn.Graph()
        self.operands: list[Tensor | np.ndarray] = []
        self._problem, self._dtype = problem, problem.q.dtype.name
        self._q, self._k = self._read(problem.q), self._read(problem.k.permute(_TRANSPOSE))
        self._scale = self._scalar(problem.scale)
        scores = self._apply("mul", self._matmul(self._q, self._k), self._scale)
        if isinstance(problem, AttentionBackward):
            self._backward(problem, scores)
        else:
            self._forward(problem, scores)

    def _forward(self, problem: AttentionPass, scores: cudnn.Tensor) -> None:
        scores = self._hide_future(scores)
        peak = self._reduce("max", scores)
        powers = self._apply("exp", self._apply("sub", scores, peak))
        weight = self._reduce("add", powers)
        log_weight = self._apply("add", peak, self._apply("log", weight))
        if problem.statistics:
            self._write(log_weight, self._per_query(problem.statistics))
        weights = self._apply("div", powers, weight, dtype=self._dtype)
        self._write(self._matmul(weights, self._read(problem.v)), problem.y)

    def _backward(self, problem: AttentionBackward, scores: cudnn.Tensor) -> None:
        assert problem.statistics
        dy = self._read(problem.dy)
        sums = self._reduce("add", self._apply("mul", dy, self._read(problem.y)))
        sums = self._apply("mul", sums, self._scalar(1.0))  # the pattern's place for dropout
        sums = self._write(sums, self._per_query(problem.sums))
        if faults.scores_padding(problem):
            keys = self._scalar(np.int32(problem.k.shape[2]))
            scores = self._keep(scores, "cmp_lt", self._index(scores, 3), keys)
        scores = self._apply("sub", scores, self._read(self._per_query(problem.statistics)))
        weights = self._apply("exp", self._hide_future(scores))
        slopes = self._matmul(dy, self._read(problem.v.permute(_TRANSPOSE)))
        self._write_keys(weights, dy, problem.dv or problem.v.like())
        slopes = self._apply("mul", self._apply("sub", slopes, sums), weights)
        slopes = self._apply("mul", slopes, self._scale)
        self._write_keys(slopes, self._q, problem.dk or problem.k.like())
        dq = self._matmul(slopes, self._transposed(self._k, "float32"))
        dq = self._write(dq, Tensor.empty(problem.q.shape, dtypes.FLOAT32))
        self._write(self._apply("identity", dq), problem.dq or problem.q.like())

    def _write_keys(self, weights: cudnn.Tensor, rows: cudnn.Tensor, out: Tensor) -> None:
        """``out = weights.T @ rows``, summed over the heads that share a key head."""
        result = self._matmul(self._transposed(weights, self._dtype), rows, self._dtype)
        self._write(
            result if result.shape == out.shape else self._reduce("add", result, out.shape), out
        )

    def _hide_future(self, scores: cudnn.Tensor) -> cudnn.Tensor:
        if not self._problem.causal:
            return scores
        return self._keep(scores, "cmp_ge", self._index(scores, 2), self._index(scores, 3))

    def _per_query(self, flat: Tensor) -> Tensor:
        shape = (*self._problem.q.shape[:3], 1)
        return replace(flat, shape=shape, strides=packed_strides(shape))

    def _read(self, tensor: Tensor) -> cudnn.Tensor:
        self.operands.append(tensor)
        return self.graph.tensor(tensor.shape, *_memory(tensor))

    def _write(self, result: cudnn.Tensor, tensor: Tensor) -> cudnn.Tensor:
        self.operands.append(tensor)
        return self.graph.output(result, *_memory(tensor))

    def _scalar(self, value: float | np.int32) -> cudnn.Tensor:
        self.operands.append(held := np.array(value, getattr(value, "dtype", np.float32)))
        return self.graph.tensor((1, 1, 1, 1), held.dtype.name, by_value=True)

    def _apply(self, mode: str, *inputs: cudnn.Tensor, dtype: str | None = None) -> cudnn.Tensor:
        return self.graph.pointwise(mode, *inputs, dtype=dtype)

    def _index(self, scores: cudnn.Tensor, axis: int) -> cudnn.Tensor:
        return self.graph.pointwise("gen_index", scores, dtype="int32", axis=axis)

    def _keep(self, scores: cudnn.Tensor, comparison: str, *sides: cudnn.Tensor) -> cudnn.Tensor:
        """With -inf where the comparison fails."""
        holds = self._apply(comparison, *sides, dtype="bool")
        return self._apply("binary_select", scores, self._scalar(-np.inf), holds)

    def _reduce(self, mode: str, x: cudnn.Tensor, shape: Shape | None = None) -> cudnn.Tensor:
        """Along the last axis, or over groups of heads, which `Graph.reduce` would refuse."""
        operator = api.cudnnReduceTensorOp_t[f"CUDNN_REDUCE_TENSOR_{mode.upper()}"]
        settings = cudnn.Descriptor("reduction", operator=operator, comp_type=_FLOAT)
        y = self.graph.virtual(shape or (*x.shape[:3], 1))
        self.graph.operation("reduction", xdesc=x, ydesc=y, desc=settings.finalize())
        return y

    def _matmul(self, a: cudnn.Tensor, b: cudnn.Tensor, dtype: str | None = None) -> cudnn.Tensor:
        """`b` may have fewer heads, which `Graph.matmul` would refuse."""
        settings = cudnn.Descriptor("matmul", comp_type=_FLOAT)
        c = self.graph.virtual((*a.shape[:3], b.shape[3]), dtype)
        self.graph.operation("matmul", adesc=a, bdesc=b, cdesc=c, desc=settings.finalize())
        return c

    def _transposed(self, x: cudnn.Tensor, dtype: str) -> cudnn.Tensor:
        shape, strides = ([part[axis] for axis in _TRANSPOSE] for part in (x.shape, x.strides))
        y = self.graph.virtual(shape, dtype, strides)
        self.graph.operation("reshape", xdesc=x, ydesc=y)
        return y


def _memory(tensor: Tensor) -> tuple[str, Shape, int]:
    """The dtype, strides and alignment. cuDNN checks the strides of axes of size 1 too."""
    axes = zip(tensor.shape, tensor.strides, packed_strides(tensor.shape), strict=True)
    strides = tuple(stride if n > 1 else usual for n, stride, usual in axes)
    return tensor.dtype.name, strides, tensor.alignment
