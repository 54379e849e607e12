"""Results and gradients from PyTorch in float64, and the comparison with them."""

import pytest

from tests.samples import assert_close, random, values

torch = pytest.importorskip("torch")
torch.set_num_threads(1)
F = torch.nn.functional


def tensor(a):
    return torch.tensor(values(a), requires_grad=True)


def differentiated(function, *arrays):
    """The result, a random gradient for it, and the gradient of each array."""
    tensors = [tensor(a) for a in arrays]
    y = function(*tensors)
    dy = random(y.shape, arrays[0].dtype)
    gradients = torch.autograd.grad(y, tensors, torch.tensor(values(dy)))
    return y.detach().numpy(), dy, [gradient.numpy() for gradient in gradients]


def assert_result(xp, actual, expected, dtype, precision=None):
    """Callers rely on getting a C-contiguous array of their own library."""
    assert (type(actual), actual.dtype, actual.flags.c_contiguous) == (xp.ndarray, dtype, True)
    assert_close(actual, expected, dtype=precision)
