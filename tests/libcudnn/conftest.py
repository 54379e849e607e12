import pytest

from anydnn import cudnn
from anydnn.errors import LibraryError

try:
    cudnn.library()
except LibraryError:
    collect_ignore_glob = ["test_*.py"]  # Importing libcudnn loads cuDNN.


@pytest.fixture
def handle(gpu):
    import libcudnn

    handle = libcudnn.cudnnCreate()
    yield handle
    libcudnn.cudnnDestroy(handle)
