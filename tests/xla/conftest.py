import jax
import pytest


@pytest.fixture
def place(device):
    """JAX's name for the `device`, which is its default for the test."""
    try:
        found = jax.devices("cpu" if device == "cpu" else "cuda")[0]
    except RuntimeError:
        pytest.skip("needs JAX with CUDA")
    with jax.default_device(found), jax.default_matmul_precision("highest"):
        yield found
