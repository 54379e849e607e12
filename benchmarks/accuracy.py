"""The check that a result passes before it is timed."""

from contextlib import AbstractContextManager

import torch
from torch import Tensor

# A little over two roundings of a 16-bit result. For float32, below what TF32 would give.
TOLERANCE = {torch.bfloat16: 1e-2, torch.float16: 1.25e-3, torch.float32: 1e-4}

# Peers choose their own precision; this only shows that they compute the same function.
SAME_FUNCTION = 5e-2


class WrongResultError(Exception):
    """A result is too far from its reference for its time to mean anything."""


def plain_float32() -> AbstractContextManager[None]:
    """For a reference: PyTorch's cuDNN takes no TF32, and spends no time on tuning."""
    return torch.backends.cudnn.flags(enabled=True, benchmark=False, allow_tf32=False)


def check(name: str, result: Tensor, expected: Tensor, tolerance: float) -> float:
    """Return the relative error, or raise if it is over `tolerance` or NaN.

    It is the larger of two: in the 2-norm, which sees a slight error everywhere, and in the
    maximum norm, which sees one wrong element among millions.
    """
    if result.shape != expected.shape:
        raise WrongResultError(f"{name} has shape {(*result.shape,)}, not {(*expected.shape,)}")
    expected = expected.double()
    difference = result.double() - expected
    norm = torch.linalg.vector_norm
    errors = torch.stack([norm(difference, p) / norm(expected, p) for p in (2, torch.inf)])
    error = float(errors.max())
    if not error <= tolerance:
        raise WrongResultError(f"{name} is off by {error:.2e}; at most {tolerance:.2e} will do")
    return error
