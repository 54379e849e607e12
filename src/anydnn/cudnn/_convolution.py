"""The classic convolution calls: list, time and force the algorithms of each pass."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from anydnn.cudnn import _enums, api
from anydnn.cudnn._classic import Choice
from anydnn.cudnn._invoke import call
from anydnn.cudnn._kinds import ConvolutionDescriptor, FilterDescriptor, TensorDescriptor
from anydnn.errors import ArgumentError, CudnnError

_Direction = Literal["Forward", "BackwardData", "BackwardFilter"]
_Operand = TensorDescriptor | FilterDescriptor
_ENUMS = {
    "Forward": api.cudnnConvolutionFwdAlgo_t,
    "BackwardData": api.cudnnConvolutionBwdDataAlgo_t,
    "BackwardFilter": api.cudnnConvolutionBwdFilterAlgo_t,
}


@dataclass(frozen=True)
class Algorithm:
    """One way to run a `Pass`.

    Attributes
    ----------
    name : str
        The end of its C name in lower case: ``"implicit_gemm"``, ``"fft"``, ``"1"``.
    number : int
        Its value in C.
    math : str
        The math type that goes with it, as in `ConvolutionDescriptor`.
    workspace_size : int
        In bytes.
    deterministic : bool
    seconds : float or None
        What it took, if it comes from `Pass.time`.
    """

    name: str
    number: int
    math: str
    workspace_size: int
    deterministic: bool
    seconds: float | None


class Pass:
    """One of the three passes of a `Convolution` or a `TransposedConvolution`."""

    def __init__(
        self,
        direction: _Direction,
        inputs: tuple[_Operand, _Operand],
        settings: ConvolutionDescriptor,
        result: _Operand,
        *,
        swapped: bool = False,
    ) -> None:
        """`inputs` are in the order of `run`, and `swapped` if C takes them in the other."""
        self._direction, self._settings, self._result = direction, settings, result
        self._step = -1 if swapped else 1
        self._inputs = inputs[:: self._step]
        self._variants: dict[str, ConvolutionDescriptor] = {}

    def algorithms(self, handle: int) -> list[Algorithm]:
        """Those that can run the pass, the most promising first. Nothing is launched."""
        return self._ask(f"cudnnGetConvolution{self._direction}Algorithm_v7", handle, timed=False)

    def time(self, handle: int) -> list[Algorithm]:
        """Run each algorithm on memory of cuDNN's own, wait, and list them, the fastest first."""
        return self._ask(f"cudnnFindConvolution{self._direction}Algorithm", handle, timed=True)

    def workspace_size(self, handle: int, algorithm: Algorithm | Choice) -> int:
        """The bytes that an algorithm needs. Raises `CudnnError` if it cannot run the pass."""
        function = f"cudnnGetConvolution{self._direction}WorkspaceSize"
        settings, choice = self._resolve(algorithm)
        return int(call(function, handle, *self._inputs, settings, self._result, choice))

    def run(
        self,
        handle: int,
        first: int,
        second: int,
        out: int,
        /,
        *,
        algorithm: Algorithm | Choice,
        workspace: int | None = None,
        workspace_size: int = 0,
        alpha: float = 1,
        beta: float = 0,
    ) -> None:
        """Queue ``out = alpha * result + beta * out`` on the handle's stream.

        Parameters
        ----------
        handle : int
        first, second, out : int
            Addresses, by pass: ``x, w, y``; or ``dy, w, dx``; or ``dy, x, dw``.
        algorithm : Algorithm, str or int
            An `Algorithm` brings its math type. A name or a number runs with the descriptor's.
        workspace, workspace_size : int
            The address of scratch on the device, and its bytes.
        """
        settings, choice = self._resolve(algorithm)
        given = workspace_size if workspace else 0
        first, second = (first, second)[:: self._step]
        try:
            call(
                f"cudnnConvolution{self._direction}",
                *(handle, alpha, self._inputs[0], first, self._inputs[1], second),
                *(settings, choice, workspace, given),
                *(beta, self._result, out),
            )
        except CudnnError as error:
            try:
                needed = f"{self.workspace_size(handle, algorithm):,} needed"
            except CudnnError:
                needed = "but no amount lets this algorithm run"
            message = f"{error.message}\n  workspace: {given} bytes given, {needed}"
            raise CudnnError(error.call, error.status, message) from None

    def _ask(self, function: str, handle: int, timed: bool) -> list[Algorithm]:
        most = call(f"cudnnGetConvolution{self._direction}AlgorithmMaxCount", handle)
        _, answers = call(function, handle, *self._inputs, self._settings, self._result, most)
        return [self._algorithm(answer, timed) for answer in answers if not answer.status]

    def _algorithm(self, answer: Any, timed: bool) -> Algorithm:
        return Algorithm(
            _enums.short_name(_enums.known(_ENUMS[self._direction], answer.algo)),
            answer.algo,
            _enums.short_name(_enums.known(api.cudnnMathType_t, answer.mathType)),
            answer.memory,
            bool(answer.determinism),
            answer.time / 1e3 if timed else None,
        )

    def _resolve(self, algorithm: Algorithm | Choice) -> tuple[ConvolutionDescriptor, Choice]:
        if not isinstance(algorithm, Algorithm):
            return self._settings, algorithm
        if algorithm.math not in self._variants:
            variant = ConvolutionDescriptor(**self._settings._fields())
            variant.math = algorithm.math
            self._variants[algorithm.math] = variant
        # By name, because the number of another pass's algorithm would mean something else here.
        return self._variants[algorithm.math], algorithm.name


class _Passes:
    """What a convolution and its transpose have in common."""

    forward: Pass
    backward_data: Pass
    backward_filter: Pass

    def __init__(
        self,
        x: TensorDescriptor,
        w: FilterDescriptor,
        settings: ConvolutionDescriptor,
        y: TensorDescriptor,
    ) -> None:
        self.x, self.w, self.settings, self.y = x, w, settings, y

    @cached_property
    def bias(self) -> TensorDescriptor:
        """One value for each channel of `y`."""
        _, channels, *spatial = self.y.shape
        return TensorDescriptor((1, channels, *[1] * len(spatial)), self.y.dtype)

    def backward_bias(
        self, handle: int, dy: int, db: int, /, *, alpha: float = 1, beta: float = 0
    ) -> None:
        """Queue the sum of `dy` over all but its channels, blended into `db`."""
        call("cudnnConvolutionBackwardBias", handle, alpha, self.y, dy, beta, self.bias, db)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.x}, {self.w}, {self.settings}, {self.y})"


class Convolution(_Passes):
    """A convolution on raw pointers. Do not change or close its descriptors while it is in use.

    Parameters
    ----------
    x : TensorDescriptor
    w : FilterDescriptor
        Of shape ``(K, C / groups, *kernel)``.
    settings : ConvolutionDescriptor
    y : TensorDescriptor, optional
        By default packed, with the dtype of `x` and the format of `w`.

    Attributes
    ----------
    forward, backward_data, backward_filter : Pass
    x, w, settings, y, bias
        The descriptors. A gradient has that of its tensor.
    """

    def __init__(
        self,
        x: TensorDescriptor,
        w: FilterDescriptor,
        settings: ConvolutionDescriptor,
        y: TensorDescriptor | None = None,
    ) -> None:
        y = y or TensorDescriptor(settings.output_shape(x, w), x.dtype, format=w.format)
        super().__init__(x, w, settings, y)
        self.forward = Pass("Forward", (x, w), settings, y)
        self.backward_data = Pass("BackwardData", (y, w), settings, x, swapped=True)
        self.backward_filter = Pass("BackwardFilter", (y, x), settings, w, swapped=True)


class TransposedConvolution(_Passes):
    """A `Convolution` from `y` to `x`, with the passes exchanged. It has the same attributes.

    `w` has the shape ``(C, K / groups, *kernel)``. By default each axis of `y` has
    ``(size - 1) * stride - 2 * padding + (kernel - 1) * dilation + 1`` cells. Give a `y` with up
    to ``stride - 1`` more for output padding. `forward` has the algorithms of a convolution's
    `backward_data`, and the other way round.
    """

    def __init__(
        self,
        x: TensorDescriptor,
        w: FilterDescriptor,
        settings: ConvolutionDescriptor,
        y: TensorDescriptor | None = None,
    ) -> None:
        y = y or TensorDescriptor(_transposed_shape(x, w, settings), x.dtype, format=w.format)
        if (found := settings.output_shape(y, w)) != x.shape:
            raise ArgumentError(
                f"y of shape {y.shape} is the transposed convolution of shape {found}, "
                f"not of {x.shape}"
            )
        super().__init__(x, w, settings, y)
        self.forward = Pass("BackwardData", (x, w), settings, y, swapped=True)
        self.backward_data = Pass("Forward", (y, w), settings, x)
        self.backward_filter = Pass("BackwardFilter", (y, x), settings, w)


def _transposed_shape(
    x: TensorDescriptor, w: FilterDescriptor, settings: ConvolutionDescriptor
) -> tuple[int, ...]:
    axes = (x.shape[2:], w.shape[2:], settings.stride, settings.padding, settings.dilation)
    if len({len(values) for values in axes}) > 1:
        raise ArgumentError(f"{x}, {w} and {settings} differ in their number of spatial axes")
    if x.shape[1] != w.shape[0]:
        raise ArgumentError(
            f"transposed filters start with the input's {x.shape[1]} channels, but w is {w.shape}"
        )
    sizes = [
        (size - 1) * stride - 2 * padding + (kernel - 1) * dilation + 1
        for size, kernel, stride, padding, dilation in zip(*axes, strict=True)
    ]
    if min(sizes, default=0) < 1:
        raise ArgumentError(f"padding {settings.padding} leaves nothing of the result")
    return x.shape[0], w.shape[1] * settings.groups, *sizes
