"""An optimizer's step and a moving average, in tiles, so that arrays pass the cache once."""

import math
from typing import Any

import numpy as np

from anydnn.engines.engine import Kernel, Target, solves
from anydnn.engines.numpy.host import kernel, widen
from anydnn.engines.numpy.tiles import Grid
from anydnn.problems.update import (
    LEAST_SCALE,
    MOST_SCALE,
    PATIENCE,
    SHRINK,
    Average,
    Method,
    Setting,
    SumGradients,
    Update,
)


@solves(SumGradients, name="tiled")
def sum_gradients(problem: SumGradients, target: Target) -> Kernel:
    pairs = zip(problem.sums, problem.gradients, strict=True)
    grids = [Grid.over(next(filter(None, pair))) for pair in pairs]

    def run(summed: Any = None, squares: Any = None, **arrays: Any) -> None:
        totals = np.zeros(2)
        for index, (grid, place) in enumerate(zip(grids, problem.places, strict=True)):
            gradient: Any = arrays.get(f"gradients[{index}]")
            total: Any = arrays.get(f"sums[{index}]")
            has_begun = total is not None and summed[place]
            for box in grid if has_begun or gradient is not None else ():
                tile = total.array[box] if gradient is None else widen(gradient[box])
                if total is not None and gradient is not None:
                    total[box] = tile = total.array[box] + tile if has_begun else tile
                if squares is not None:
                    totals += _squares(tile.ravel("K"))
        if squares is not None:
            squares[:, 1:] = 0
            squares[:, 0] = totals

    return kernel(problem, run)


def _squares(tile: np.ndarray) -> tuple[float, float]:
    total = float(tile @ tile)
    if total != math.inf:
        return total, total * SHRINK * SHRINK
    wide = tile.astype(np.float64)
    return float(wide @ wide), float((wide * SHRINK) @ (wide * SHRINK))


def _gains(unit: float, clip_norm: float | None, squares: np.ndarray | None) -> list[float]:
    """The factors that multiply by `unit`, and then clip. Two, where one could underflow."""
    if clip_norm is None or squares is None:
        return [unit]
    plain, shrunk = squares.ravel().tolist()
    if plain < 1e30:
        return [unit * min(1, clip_norm / (unit * math.sqrt(plain) + 1e-6))]
    root = math.sqrt(clip_norm / math.sqrt(plain if plain < math.inf else shrunk))
    root *= 1 if plain < math.inf else math.sqrt(SHRINK)
    return [unit] if root * root >= unit else [root, root]


@solves(Update, name="tiled")
def update(problem: Update, target: Target) -> Kernel:
    method, grids = problem.method, [Grid.over(t) for t in problem.parameters]
    rows = list(zip(grids, problem.places, problem.settings, strict=True))
    places, fields = list(problem.places), ("parameters", "masters", "first", "second")

    def run(lr: np.ndarray, steps: Any, counts: Any, squares: Any = None, **arrays: Any) -> None:
        summed, scale = (a and a.array for a in map(arrays.get, ("summed", "scale")))
        unit = 1 / (method.accumulate * (1 if scale is None else scale.item()))
        is_finite = scale is None or math.isfinite(squares.item(1))
        is_due = _count(counts.array, scale, is_finite, method.accumulate)
        if summed is not None:
            summed[places] += problem.are_given
        gains = [gain for gain in _gains(unit, method.clip_norm, squares) if gain != 1]
        for index, (grid, place, setting) in enumerate(rows if is_due and is_finite else ()):
            if summed is not None and not summed[place]:
                continue
            steps.array[place] += 1
            outputs = [arrays.get(f"{field}[{index}]") for field in fields]
            rate, count = lr.item() * setting.share, int(steps.array[place])
            for box in grid:
                tiles: list[Any] = [a and a.array[box] for a in outputs]
                parameter, master, first, second = tiles
                gradient = widen(arrays[f"gradients[{index}]"][box])
                if master is not None:
                    np.copyto(master, parameter, where=master.astype(parameter.dtype) != parameter)
                for gain in gains:
                    gradient = gradient * gain
                exact = parameter if master is None else master
                _step(method, setting, exact, gradient, first, second, rate, count)
                if master is not None:
                    parameter[...] = master
        if is_due and summed is not None:
            summed[...] = 0

    return kernel(problem, run)


def _count(counts: np.ndarray, scale: np.ndarray | None, is_finite: bool, calls: int) -> bool:
    """Count a call, and say whether an update is due."""
    accumulated, streak, _ = counts.tolist()
    is_due: bool = accumulated + 1 >= calls
    if is_due and scale is not None:
        streak = streak + 1 if is_finite else 0
        factor = 2 if streak >= PATIENCE else 1 if is_finite else 0.5
        scale[...] = min(max(scale.item() * factor, LEAST_SCALE), MOST_SCALE)
    counts[...] = 0 if is_due else accumulated + 1, streak % PATIENCE, is_due and is_finite
    return is_due


def _step(method: Method, own: Setting, p: Any, g: Any, m: Any, v: Any, lr: float, t: int) -> None:
    if own.weight_decay and method.kind == "AdamW":
        p *= 1 - lr * own.weight_decay
    elif own.weight_decay:
        g = g + own.weight_decay * p
    if method.kind != "SGD":
        m += (1 - own.momentum) * (g - m)
        v *= own.beta2
        v += (1 - own.beta2) * g * g
        g = m / (np.sqrt(v) / math.sqrt(1 - own.beta2**t) + own.eps)
        lr /= 1 - own.momentum**t
    elif m is not None:
        m *= own.momentum
        m += g
        g = g + own.momentum * m if method.nesterov else m
    p -= lr * g


@solves(Average, name="tiled")
def average(problem: Average, target: Target) -> Kernel:
    grids = [Grid.over(t) for t in problem.averages]

    def run(decay: np.ndarray, gate: np.ndarray | None = None, **arrays: Any) -> None:
        keep = decay.item()
        for index, grid in enumerate(grids if gate is None or gate.item() else ()):
            values, master = arrays[f"values[{index}]"], arrays.get(f"masters[{index}]")
            for box in grid:
                old, new = arrays[f"averages[{index}]"].array[box], widen(values[box])
                if master is not None:
                    np.copyto(new, master[box], where=master[box].astype(values.dtype) == new)
                # From the nearer end, which is then exact. An infinite constant stays as it is.
                moved = old + (1 - keep) * (new - old) if keep > 0.5 else new - keep * (new - old)
                np.copyto(old, moved, where=new != old)

    return kernel(problem, run)
