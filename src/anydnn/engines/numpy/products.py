"""The one way in which this family multiplies matrices, so that another library can stand in."""

from collections.abc import Callable
from contextvars import ContextVar

import numpy as np

MATMUL: ContextVar[Callable[..., np.ndarray]] = ContextVar("anydnn.matmul", default=np.matmul)


def matmul(a: np.ndarray, b: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    return MATMUL.get()(a, b, out=out)
