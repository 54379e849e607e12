"""``anydnn doctor``: what is here, whether it works, and what to install."""

import ctypes
import platform
import sys
from collections.abc import Callable
from functools import partial
from importlib import metadata

import numpy as np

import anydnn
from anydnn import cudnn, disk, engines
from anydnn.cuda import compiler, cufft, driver
from anydnn.cuda.device import parse
from anydnn.engines.onednn import library as onednn
from anydnn.engines.onednn import threads
from anydnn.errors import Error, LibraryError

_ARRAY_LIBRARIES = ("numpy", "torch", "cupy-cuda13x", "cupy-cuda12x", "cupy", "jax", "numba")


def examine() -> bool:
    """Print the report. False if an engine fails, or if there is a GPU that cannot be used."""
    print(f"anydnn {anydnn.__version__}, Python {platform.python_version()}, {platform.platform()}")
    _line("arrays", ", ".join(_installed(_ARRAY_LIBRARIES)))
    _line("cache", str(disk.folder()))
    print("\nLibraries")
    found = [_report("driver", _driver), _report("cuDNN", _cudnn), _report("NVRTC", _nvrtc)]
    found.append(_report("cuFFT", _cufft))
    has_onednn = _report("oneDNN", _onednn)
    print("\nDevices and engines")
    passed = []
    for name in anydnn.devices():
        device = parse(name)
        detail = f", compute capability {device.capability / 10}" if device.is_gpu else ""
        _line(name, device.model + detail)
        for family in engines.families(device):
            if has_onednn or family != "onednn":
                passed.append(_report(f"  {family}", partial(_self_test, name, family)))
    if not has_onednn:
        print("\nWithout oneDNN, the CPU runs everything on NumPy, which is slower in float32.")
    if not all(passed):
        print("\nAn engine failed: see above.")
    elif all(found):
        print("\nEverything works.")
    elif _has_driver():
        print("\nThe CPU works. There is an NVIDIA driver, but the GPU cannot be used: see above.")
        return False
    else:
        print("\nThe CPU works. There is no NVIDIA driver; nothing else is needed without a GPU.")
    return all(passed)


def _line(label: str, text: str) -> None:
    print(f"  {label:<10} " + text.replace("\n", "\n" + " " * 13))


def _report(label: str, check: Callable[[], str]) -> bool:
    try:
        _line(label, check())
    except Error as error:
        _line(label, f"{'missing' if isinstance(error, LibraryError) else 'FAILED'}: {error}")
        return False
    return True


def _installed(names: tuple[str, ...]) -> list[str]:
    return [f"{d.name} {d.version}" for name in names for d in metadata.distributions(name=name)]


def _has_driver() -> bool:
    """Asks the system, since cuda-bindings may be what is missing."""
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return True


def _driver() -> str:
    version = driver.call("cuDriverGetVersion")
    bindings = metadata.version("cuda-bindings")
    return f"CUDA {driver.spelt(version)}, through cuda-bindings {bindings}"


def _cudnn() -> str:
    found = cudnn.library()
    if len(anydnn.devices()) > 1:
        driver.require(driver.call("cuDriverGetVersion"), found.path, found.cuda_version)
    version = f"{found.version // 10000}.{found.version // 100 % 100}.{found.version % 100}"
    return f"{version} for CUDA {found.cuda_version // 1000}, via {found.found_via}\n{found.path}"


def _nvrtc() -> str:
    major, minor = compiler.version()
    from cuda import pathfinder

    return f"{major}.{minor}\n{pathfinder.load_nvidia_dynamic_lib('nvrtc').abs_path}"


def _cufft() -> str:
    version = cufft.version()
    return f"{version // 1000}.{version // 100 % 10}.{version % 100}\n{cufft.path()}"


def _onednn() -> str:
    found = onednn.load()
    return f"{found.release}, with an OpenMP thread count of {threads.allowed()}\n{found.path}"


def _self_test(device: str, family: str) -> str:
    """A fused convolution, against its definition."""
    random = np.random.default_rng(0)
    x, w, bias = (random.standard_normal(s, np.float32) for s in [(2, 8, 9, 9), (8, 8, 3, 3), (8,)])
    patches = np.lib.stride_tricks.sliding_window_view(x.astype(float), (3, 3), (2, 3))
    expected = np.maximum(np.einsum("nchwrs,kcrs->nkhw", patches, w) + bias[:, None, None], 0)
    operands = [anydnn.to_device(a, device) for a in (x, w, bias)]
    with anydnn.options(engine=family):
        run = anydnn.plan(anydnn.conv, *operands, activation="relu")
    error = np.abs(anydnn.to_numpy(run(*operands)) - expected).max() / expected.max()
    if not error < 1e-5:
        raise Error(f"{run.engine} convolved wrongly, with a relative error of {error:.1e}")
    return f"ok: {run.engine} convolves with a relative error of {error:.1e}"
