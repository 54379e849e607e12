"""How far oneDNN's sums can be trusted. It adds one term after another in float32."""

import numpy as np

RUN = 1 << 12
_MOST_DEVIATIONS = 4


def runs(rows: int) -> list[tuple[int, int]]:
    """The start and the stop of each stretch of rows that is short enough not to drift."""
    return [(start, min(start + RUN, rows)) for start in range(0, rows, RUN)]


def is_well_conditioned(mean: np.ndarray, variance: np.ndarray) -> bool:
    """Whether all is finite, and no mean so far from 0 that its rounding would show."""
    return bool(((mean**2 <= _MOST_DEVIATIONS**2 * variance) & (variance < np.inf)).all())
