"""The back ends of PyTorch's attention. Its default is not always the fastest of them."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

R = TypeVar("R")

BACKENDS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "math": SDPBackend.MATH,
}


def on(backend: str, step: Callable[[], R]) -> R:
    with sdpa_kernel(BACKENDS[backend]):
        return step()


def accepting(step: Callable[[], R]) -> dict[str, Callable[[], R]]:
    """`step` on each back end that can run it. Each is tried once."""
    found = {}
    for name in BACKENDS:
        with warnings.catch_warnings(action="ignore"):  # they give the reasons for a refusal
            try:
                on(name, step)
            except torch.AcceleratorError:
                raise
            except RuntimeError:
                continue
        found[name] = partial(on, name, step)
    return found
