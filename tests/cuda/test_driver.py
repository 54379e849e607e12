"""What anydnn asks of the driver."""

import re
from pathlib import Path

import pytest

import anydnn as dnn
from anydnn.cuda import driver

INTRODUCED = {
    9000: "LaunchCooperativeKernel",
    10000: """
        CtxGetCurrent CtxGetDevice CtxPopCurrent CtxPushCurrent DeviceGet DeviceGetAttribute
        DeviceGetCount DeviceGetName DevicePrimaryCtxRetain DeviceTotalMem DriverGetVersion
        EventCreate EventDestroy EventElapsedTime EventQuery EventRecord EventSynchronize
        FuncGetAttribute FuncSetAttribute GetErrorString GraphCreate GraphDestroy GraphExecDestroy
        GraphGetNodes GraphLaunch Init LaunchKernel MemAlloc MemFree MemcpyAsync MemsetD8Async
        ModuleGetFunction ModuleLoadData PointerGetAttribute StreamCreate StreamDestroy
        StreamEndCapture StreamIsCapturing StreamSynchronize StreamWaitEvent
    """,
    10010: "StreamBeginCapture ThreadExchangeStreamCaptureMode",
    11000: "GraphKernelNodeSetAttribute",
    11020: "MemAllocFromPoolAsync MemFreeAsync MemPoolCreate MemPoolDestroy MemPoolSetAttribute",
    11040: "GraphInstantiate",
    11060: "LaunchKernelEx",
    12000: "GraphAddKernelNode TensorMapEncodeTiled TensorMapReplaceAddress",
}
"""The CUDA version by which a driver has each function, in the form that cuda-bindings 12 calls.

A function's version is the suffix of its type in CUDA's ``cudaTypedefs.h``.
"""


def test_the_oldest_driver_has_every_function_that_is_called():
    sources = Path(dnn.__file__).parents[1]
    paths = [path for name in ("anydnn", "libcudnn") for path in (sources / name).rglob("*.py")]
    text = "\n".join(path.read_text(encoding="utf-8") for path in paths)
    called = set(re.findall(r"[\".]cu([A-Z][a-z]\w+)", text))
    present = " ".join(names for version, names in INTRODUCED.items() if version <= driver.OLDEST)
    assert "LaunchKernel" in called
    assert called - set(present.split()) == set()


@pytest.mark.parametrize(
    ("version", "built_for"), [(12000, 12090), (12020, 12090), (12040, 12090), (13000, 12090)]
)
def test_a_driver_takes_libraries_of_its_major_version_or_an_older_one(version, built_for):
    driver.require(version, "cuDNN", built_for)
    with pytest.raises(dnn.LibraryError, match=rf"cuDNN is for CUDA 14.*\[cu{version // 1000}\]"):
        driver.require(version, "cuDNN", 14000)


def test_a_driver_from_before_cuda_12_is_refused_with_the_one_to_install():
    with pytest.raises(dnn.LibraryError, match=r"for CUDA 11\.8.*driver 525"):
        driver.require(11080, "cuda-bindings", 12090)
