import pytest

from anydnn import cudnn


@pytest.fixture(autouse=True)
def library(cudnn_library):
    return cudnn_library


@pytest.fixture
def handle(gpu):
    """On the default stream, where `memory.Buffer` copies."""
    pytest.importorskip("cuda.core").Device(0).set_current()
    return cudnn.handle(0, 0)
