import gc
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, settings

import anydnn as dnn
from anydnn import cudnn
from anydnn.cuda import compiler
from anydnn.cuda.device import parse
from tests import cases, libraries, samples

# Shrinking would plan and compile hundreds of cases; a failure prints its own case instead.
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=20,
    phases=[Phase.explicit, Phase.generate],
    report_multiple_bugs=False,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")

# The workers and the tests' own processes share the cores, so their idle threads must not spin.
_ENVIRONMENT = {
    "OMP_WAIT_POLICY": "passive",
    "OPENBLAS_THREAD_TIMEOUT": "4",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
}
if dnn.devices() == ["cpu"]:
    # XLA and Inductor take far longer to optimise the machine code around our ops than it runs.
    _ENVIRONMENT |= {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1", "TORCHINDUCTOR_VEC_ISA_OK": "0"}
for _name, _value in _ENVIRONMENT.items():
    os.environ.setdefault(_name, _value)

_WITHOUT_GPU = re.compile(
    r"[\[-](cpu|numpy)\b|test_(numpy|onednn\w*|kernels_compile|generate_bindings|loader|disk)\.py"
)
_WITH_GPU = re.compile(r"cuda|-gpu\b|cudnn_is_shared")  # only PyTorch's GPU build has a cuDNN

_MANY_MODULES = 200
_FROZEN_MODULES = pytest.StashKey[int]()


def pytest_configure(config):
    config.addinivalue_line("markers", "cpu: does the same with a GPU and without one")
    config.addinivalue_line("markers", "brief_without(*dtypes): left out where they would compile")
    config.addinivalue_line("markers", "brief_on_cpu: tests how a framework traces, not a device")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Importing makes a million objects and little garbage."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.enable()


def pytest_collection_modifyitems(config, items):
    """A brief run saves compiling: our kernels, and what XLA and Inductor make for a GPU."""

    def is_left_out(item):
        if cases.IS_BRIEF and item.get_closest_marker("brief_on_cpu"):
            return item.callspec.params["device"] != "cpu"
        marker = cases.IS_BRIEF and item.get_closest_marker("brief_without")
        return marker and str(item.callspec.params["dtype"]) in marker.args

    config.hook.pytest_deselected(items=[item for item in items if is_left_out(item)])
    items[:] = [item for item in items if not is_left_out(item)]


def pytest_runtest_setup(item):
    """Hides libraries from the garbage collector, once they are imported.

    A full collection, which a capture may ask for, would spend most of a second on their objects.
    """
    if len(sys.modules) > item.config.stash.get(_FROZEN_MODULES, 0) + _MANY_MODULES:
        item.config.stash[_FROZEN_MODULES] = len(sys.modules)
        gc.collect()
        gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()  # so that pytest's last collection reports the errors of all finalizers


def pytest_itemcollected(item):
    """``-m "not cpu"`` is the suite for a GPU machine."""
    if _WITHOUT_GPU.search(item.nodeid) and not _WITH_GPU.search(item.name):
        item.add_marker("cpu")


def _present(device):
    if device not in dnn.devices():
        pytest.skip("needs a GPU")
    return device


@pytest.fixture(autouse=True)
def _seed():
    """A test sees the same data whichever tests ran before it."""
    samples.reseed()


@pytest.fixture(scope="session")
def gpu():
    return _present("cuda:0")


@pytest.fixture
def ampere(gpu):
    if parse(gpu).capability < 80:
        pytest.skip("needs compute capability 8.0")
    return gpu


@pytest.fixture
def hopper(gpu):
    if parse(gpu).capability != 90:
        pytest.skip("needs compute capability 9.0")
    return gpu


@pytest.fixture(scope="session")
def nvrtc():
    try:
        compiler.version()
    except dnn.LibraryError as error:
        pytest.skip(f"needs NVRTC: {error}")


@pytest.fixture
def cudnn_library():
    try:
        return cudnn.library()
    except dnn.LibraryError as error:
        pytest.skip(f"needs cuDNN: {error}")


@pytest.fixture(scope="session", params=["cpu", "cuda:0"])
def device(request):
    return _present(request.param)


@pytest.fixture(params=["cpu", "cpu-numpy", "cuda:0", "cuda:0-kernels"])
def anywhere(request):
    """Each device; and again on our own engine, which the vendor's library would otherwise hide."""
    device, _, family = request.param.partition("-")
    with dnn.options(engine=family or None):
        yield _present(device)


@pytest.fixture(params=["eager", "captured"])
def run(request):
    """Takes a function, and gives it as it is or captured."""
    return dnn.capture if request.param == "captured" else lambda f: f


@pytest.fixture(params=samples.DTYPES, ids=str, scope="session")
def dtype(request):
    return request.param


_STREAMED = ["torch-gpu", "cupy-gpu"]
_WRITABLE = ["numpy-cpu", "torch-cpu", "array-gpu", "numba-gpu", *_STREAMED]


@pytest.fixture(params=[*_WRITABLE, "jax-cpu", "jax-gpu"])
def any_library(request):
    return libraries.load(request.param)


@pytest.fixture(params=_WRITABLE)
def writable_library(request):
    return libraries.load(request.param)


@pytest.fixture(params=_STREAMED)
def streamed_library(request):
    return libraries.load(request.param)


@pytest.fixture
def no_plans():
    """For a test that counts plans or changes how they are made. It gets none, and leaves none."""
    dnn.cache.clear()
    yield
    dnn.cache.clear()


@pytest.fixture
def cache_folder(tmp_path, monkeypatch, no_plans):
    """Empty caches, so that what this test tunes steers no other."""
    monkeypatch.setenv("ANYDNN_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def profile():
    """An H100, as cuDNN describes it."""
    return (Path(__file__).parent / "data" / "h100-device.json").read_text()


@pytest.fixture
def python():
    """Run code in a new interpreter, which must exit cleanly, and return what it printed."""

    def run(code, **environment):
        command = [sys.executable, "-c", textwrap.dedent(code)]
        environment = os.environ | {name: str(value) for name, value in environment.items()}
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout.strip()

    return run
