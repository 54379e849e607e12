"""Every op on the CPU, in vectorised NumPy over BLAS."""

import numpy as np


def version() -> str:
    return np.__version__
