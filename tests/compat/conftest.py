import numpy as np
import pytest


@pytest.fixture(scope="session")
def cupy(gpu):
    return pytest.importorskip("cupy")


@pytest.fixture(params=["numpy", "cupy"])
def xp(request):
    return np if request.param == "numpy" else request.getfixturevalue("cupy")


@pytest.fixture(params=["float16", "float32", "float64"])
def dtype(request):
    if request.param != "float16" and request.node.callspec.params.get("xp") == "cupy":
        pytest.skip("a GPU compiles anew for each dtype, and the tests of the ops have them all")
    return np.dtype(request.param)
