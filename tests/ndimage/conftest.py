import pytest

from tests import cases


@pytest.fixture
def compiling(device):
    """The device, for a test whose kernels differ from those of the others only in their types."""
    if device != "cpu" and cases.IS_BRIEF:
        pytest.skip("compiles many kernels; set ANYDNN_FULL_TESTS")
    return device
