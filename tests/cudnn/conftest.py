import pytest

from anydnn import cudnn
from anydnn.errors import LibraryError


@pytest.fixture(autouse=True)
def library():
    try:
        return cudnn.library()
    except LibraryError as error:
        pytest.skip(f"needs cuDNN: {error}")
