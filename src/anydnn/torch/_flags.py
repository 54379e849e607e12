"""PyTorch's own settings, for the layers that anydnn runs in PyTorch's place."""

import torch

from anydnn import settings
from anydnn.arrays.torch_private import allows_tf32
from anydnn.settings import Options


def options(kind: str) -> Options:
    """anydnn's options, with the TF32 and determinism that PyTorch has for "conv" or "rnn"."""
    cudnn, ours = torch.backends.cudnn, settings.current()
    is_deterministic = cudnn.deterministic or torch.are_deterministic_algorithms_enabled()
    return ours._replace(
        tf32=allows_tf32(kind),
        deterministic=ours.deterministic or is_deterministic,
    )
