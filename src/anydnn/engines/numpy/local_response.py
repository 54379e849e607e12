"""Local response normalisation, on tiles that hold every channel."""

import numpy as np

from anydnn.engines.engine import Kernel, Target, solves
from anydnn.engines.numpy.host import Output, kernel, widen
from anydnn.engines.numpy.tiles import Grid, budget, fit
from anydnn.problems.local_response import LocalResponse, LocalResponseBackward, Response
from anydnn.problems.problem import Tensor


def _grid(x: Tensor) -> Grid:
    return Grid(x.shape, fit(x.shape, [axis for axis in x.order if axis != 1], budget()))


def _window_sums(terms: np.ndarray, before: int, after: int) -> np.ndarray:
    """Term by term: differences of a running sum would cancel, and spread a NaN."""
    sums = terms.copy(order="K")
    for shift in range(1, before + 1):
        sums[:, shift:] += terms[:, :-shift]
    for shift in range(1, after + 1):
        sums[:, :-shift] += terms[:, shift:]
    return sums


def _base(x: np.ndarray, response: Response) -> np.ndarray:
    base = _window_sums(x * x, response.before, response.after)
    base *= response.weight
    base += response.k
    return base


def _power(base: np.ndarray, exponent: float) -> np.ndarray:
    """`log` and `exp` are vectorised on more processors than `power` is."""
    power: np.ndarray = np.log(base)
    power *= exponent
    np.exp(power, out=power)
    return power


@solves(LocalResponse, name="tiled")
def local_response(problem: LocalResponse, target: Target) -> Kernel:
    grid, response = _grid(problem.x), problem.response

    def run(x: np.ndarray, y: Output) -> None:
        for box in grid:
            values = widen(x[box])
            gain = _power(_base(values, response), -response.beta)
            y[box] = np.multiply(values, gain, out=y.direct(box))

    return kernel(problem, run)


@solves(LocalResponseBackward, name="tiled", blends=True)
def backward(problem: LocalResponseBackward, target: Target) -> Kernel:
    grid, response = _grid(problem.x), problem.response

    def run(x: np.ndarray, dy: np.ndarray, dx: Output) -> None:
        for box in grid:
            values = widen(x[box])
            base = _base(values, response)
            direct = _power(base, -response.beta) * widen(dy[box])
            shared = _window_sums(direct * values / base, response.after, response.before)
            shared *= values * (-2 * response.weight * response.beta)
            dx[box] = np.add(direct, shared, out=dx.direct(box))

    return kernel(problem, run)
