import pytest


@pytest.fixture
def place(device):
    """Each device on which PyTorch has tensors."""
    if device != "cpu" and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs PyTorch with CUDA")
    return device
