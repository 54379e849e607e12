import pytest

from anydnn import cudnn
from anydnn.errors import LibraryError


@pytest.fixture(autouse=True)
def library():
    try:
        return cudnn.library()
    except LibraryError as error:
        pytest.skip(f"needs cuDNN: {error}")


@pytest.fixture
def handle(gpu):
    """On the default stream, where `memory.Buffer` copies."""
    pytest.importorskip("cuda.core").Device(0).set_current()
    return cudnn.handle(0, 0)
