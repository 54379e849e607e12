import importlib
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def generator():
    for module in ("pcpp", "pycparser", "cuda.pathfinder"):
        pytest.importorskip(module)
    return importlib.import_module("tools.generate_bindings")


@pytest.fixture(scope="module")
def committed(generator):
    return generator.OUTPUT.read_text(encoding="utf-8")


@pytest.fixture
def other_release(committed):
    return committed.replace("CUDNN_VERSION: Final = ", "CUDNN_VERSION: Final = 1")


def test_the_bindings_agree_with_the_installed_headers(generator, committed):
    folder = generator.find_nvidia_header_directory("cudnn")
    if folder is None:
        pytest.skip("needs cuDNN's headers")
    assert generator.drift(committed, generator.Headers(Path(folder)).source()) == []


def test_a_new_name_is_drift_only_in_the_recorded_release(generator, committed, other_release):
    assert generator.drift(committed, other_release + "CUDNN_NEW: Final = 1\n") == []
    assert len(generator.drift(committed, committed + "CUDNN_NEW: Final = 1\n")) == 1


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        ("CUDNN_DATA_HALF", "CUDNN_DATA_HALF = 2", "CUDNN_DATA_HALF = 99"),
        ("CUDNN_ATTR_TENSOR_VECTOR_COUNT", "VECTOR_COUNT = 904", "VECTOR_COUNT = 99"),
        ("CUDNN_DIM_MAX", "CUDNN_DIM_MAX: Final = 8", "CUDNN_DIM_MAX: Final = 9"),
        ("cudnnFraction_t", '"numerator", ctypes.c_int64', '"numerator", ctypes.c_int'),
        ("cudnnDestroy", "cudnnDestroy(handle: cudnnHandle_t", "cudnnDestroy(handle: Int"),
    ],
)
def test_a_conflict_is_drift_in_any_release(
    generator, committed, other_release, name, before, after
):
    (conflict,) = generator.drift(committed, other_release.replace(before, after))
    assert conflict.startswith(f"{name}:")
