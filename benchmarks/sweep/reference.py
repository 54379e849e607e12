"""What a case should give: PyTorch's results in float64, with our own dropout mask."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from benchmarks.accuracy import WrongResultError
from benchmarks.sweep import pytorch
from benchmarks.sweep.case import Case

Tensors = Mapping[str, Tensor]
Ours = Callable[[Tensors], Sequence[Tensor]]

_KINKS = {"relu": (0,), "leaky_relu": (0,), "clipped_relu": (0, 6), "hardswish": (-3, 3)}
_CELL_EDGE = 1e-3


def _row_major(tensor: Tensor) -> Tensor:
    """In float64, with new strides even on axes of size 1, by which PyTorch tells channels-last.

    PyTorch 2.11 on a GPU gets the gradient of a padded channels-last average wrong.
    """
    dtype = torch.float64 if tensor.is_floating_point() else tensor.dtype
    return tensor.new_empty(tensor.shape, dtype=dtype).copy_(tensor)


def exact(tensors: Tensors) -> Tensors:
    return {name: _row_major(tensor) for name, tensor in tensors.items()}


def results(case: Case, tensors: Tensors, dy: Tensor | None, ours: Ours) -> list[Tensor]:
    """The result, then in training the gradients. `ours` runs our side on other tensors."""
    rate = case.keywords.get("dropout") or case.keywords.get("p")
    changes = {"kept": _kept(case, tensors, ours, rate)} if rate else {}
    forward, leaves = pytorch.forward(case, exact(tensors), **changes)
    y = forward()
    if dy is None:
        return [y]
    gradients = torch.autograd.grad(y, leaves, _row_major(dy))
    if case.op == "ctc_loss":  # PyTorch adds a term that only a log-softmax before it cancels
        (log_probs,), (gradient,) = leaves, gradients
        lengths = torch.tensor(case.keywords["input_lengths"], device=dy.device)
        labels = torch.tensor(case.keywords["target_lengths"], device=dy.device)
        is_used = torch.arange(len(log_probs), device=dy.device)[:, None] < lengths
        weights = is_used * dy.double() / (labels * len(labels))
        gradients = (gradient - log_probs.detach().exp() * weights[..., None],)
    return [y.detach(), *gradients]


@torch.no_grad()
def kinks(case: Case, tensors: Tensors, tolerance: float) -> Tensor | None:
    """The outputs so near a jump in the gradient that rounding may put them on either side."""
    if places := _KINKS.get(case.keywords.get("activation")):
        z = pytorch.forward(case, exact(tensors), activation=None)[0]()
        reach = tolerance * z.abs().max()
        return torch.stack([(z - place).abs() < reach for place in places]).any(0)
    if case.op == "grid_sample":
        grid = tensors["grid"].double()
        sizes = grid.new_tensor(tensors["x"].shape[:1:-1])
        cells = (grid * (sizes - int(case.keywords["align_corners"])) + sizes - 1) / 2
        return ((cells - cells.round()).abs() < _CELL_EDGE).any(-1).unsqueeze(1)
    return None


def _kept(case: Case, tensors: Tensors, ours: Ours, rate: float) -> Tensor:
    """Our dropout mask, read from our results for inputs that show it."""
    if case.op == "dropout":
        kept = ours({"x": torch.ones_like(tensors["x"])})[0] != 0
        seen = torch.ones_like(kept)
    else:
        kept, seen = _kept_weights(case, tensors, ours)
    count = int(seen.sum())
    dropped = 1 - int(kept.sum()) / count
    if abs(dropped - rate) > 1e-4 + 5 * (rate * (1 - rate) / count) ** 0.5:
        raise WrongResultError(f"{dropped:.2%} were dropped, and not {rate:.2%}")
    return kept


def _kept_weights(case: Case, tensors: Tensors, ours: Ours) -> tuple[Tensor, Tensor]:
    """Those of attention that survive, and those that its masks let it see.

    Values that are columns of the identity give those columns of the weights.
    """
    q, v = torch.zeros_like(tensors["q"]), torch.empty_like(tensors["v"])
    keys, width = v.shape[2:]
    identity = torch.eye(keys, keys + -keys % width, device=v.device)
    columns = [ours({**tensors, "q": q, "v": v.copy_(c)})[0] != 0 for c in identity.split(width, 1)]
    kept = torch.cat(columns, -1)[..., :keys]
    seen = torch.ones_like(kept) & tensors.get("mask", True)
    return kept, seen.tril() if case.keywords["causal"] else seen
