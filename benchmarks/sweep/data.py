"""Seeded tensors for the operands of a case."""

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.sweep.case import Case, Operand


def tensors(case: Case, device: str) -> dict[str, Tensor]:
    torch.manual_seed(0)
    found = {}
    for name, operand in case.operands.items():
        dtype = getattr(torch, operand.dtype or case.dtype)
        empty = torch.empty_strided(operand.shape, operand.strides, dtype=dtype, device=device)
        found[name] = empty.copy_(_values(operand, device))
    return found


def _values(operand: Operand, device: str) -> Tensor:
    shape = operand.shape
    match operand.values:
        case "normal":
            return torch.randn(shape, device=device) * operand.scale
        case "positive":
            return (torch.rand(shape, device=device) + 0.5) * operand.scale
        case "integers":
            return torch.randint(int(operand.scale), shape, device=device)
        case "log_probs":
            return torch.randn(shape, device=device).log_softmax(-1)
        case "prefix":  # each row keeps half of its keys or more
            kept = torch.randint(shape[-1] // 2, shape[-1] + 1, (*shape[:-1], 1), device=device)
            return torch.arange(shape[-1], device=device) < kept
        case "grid":  # a slight affine warp, so that neighbours read neighbouring cells
            batch, *sides, rank = shape
            theta = 0.1 * torch.randn(batch, rank, rank + 1, device=device)
            theta += torch.eye(rank, rank + 1, device=device)
            return functional.affine_grid(theta, [batch, 1, *sides], align_corners=False)
