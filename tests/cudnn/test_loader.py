import importlib.util
import shutil
import sys
from pathlib import Path

import pytest

from anydnn import cudnn

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux file names and /proc")

LOAD = """
from anydnn import cudnn, errors
try:
    found = cudnn.library()
    print(found.found_via, found.path)
except errors.LibraryError as error:
    print("LibraryError:", error)
"""
MAPPED = """
with open("/proc/self/maps") as maps:
    print(len({line.split()[-1] for line in maps if "/libcudnn.so" in line}))
"""


@pytest.fixture
def folder(library, tmp_path):
    """A second, complete cuDNN."""
    folder = tmp_path / "other cudnn" / "cudnn" / "lib"
    folder.mkdir(parents=True)
    for part in Path(library.path).parent.glob("libcudnn_*.so.9"):
        (folder / part.name).symlink_to(part)
    shutil.copy(library.path, folder / "libcudnn.so.9")
    return folder


def test_the_record_describes_the_loaded_library(library):
    assert Path(library.path).is_file()
    assert cudnn.version() == library.version == cudnn.api.cudnnGetVersion()
    assert library.cuda_version == cudnn.api.cudnnGetCudartVersion()


def test_importing_loads_no_library(python):
    assert python("import anydnn.cudnn" + MAPPED) == "0"


@pytest.mark.parametrize("suffix", ["", "/", "/libcudnn.so.9", "/.."])
def test_the_override_takes_a_folder_its_parent_or_the_file(python, folder, suffix):
    via, path = python(LOAD, ANYDNN_CUDNN_PATH=f"{folder}{suffix}").split(" ", 1)
    assert (via, Path(path).resolve()) == ("ANYDNN_CUDNN_PATH", folder.resolve() / "libcudnn.so.9")


def test_a_wrong_override_says_where_it_looked_and_what_to_install(python, tmp_path):
    message = python(LOAD, ANYDNN_CUDNN_PATH=tmp_path)
    assert message.startswith("LibraryError")
    assert str(tmp_path / "libcudnn.so.9") in message
    assert 'pip install "anydnn[cu13]"' in message


@pytest.mark.parametrize("part", ["graph", "ops", "heuristic", "engines_precompiled"])
def test_a_missing_part_is_an_error_and_not_an_abort(python, folder, part):
    (folder / f"libcudnn_{part}.so.9").unlink()
    assert f"lacks libcudnn_{part}.so.9" in python(LOAD, ANYDNN_CUDNN_PATH=folder)


def test_a_damaged_part_is_an_error_and_not_an_abort(python, folder):
    part = folder / "libcudnn_graph.so.9"
    part.unlink()
    part.write_text("not a library")
    assert f"LibraryError: cannot load {part}" in python(LOAD, ANYDNN_CUDNN_PATH=folder)


def test_a_missing_cublas_is_an_error_and_not_an_abort(python, folder, library):
    code = "import sys; sys.modules['cuda'] = None" + LOAD
    message = python(code, ANYDNN_CUDNN_PATH=folder, LD_LIBRARY_PATH="")
    if message.startswith("ANYDNN_CUDNN_PATH"):
        pytest.skip("the system's own cuBLAS cannot be hidden")
    assert f"needs libcublasLt.so.{library.cuda_version // 1000}" in message


def test_another_major_version_is_refused(python, tmp_path):
    (tmp_path / "libcudnn.so.8").touch()
    assert "not cuDNN 9 but cuDNN 8" in python(LOAD, ANYDNN_CUDNN_PATH=tmp_path / "libcudnn.so.8")


def test_without_the_extra_the_error_says_what_to_install(python):
    message = python("import sys; sys.modules['cuda'] = None" + LOAD, ANYDNN_CUDNN_PATH="")
    assert message.startswith("LibraryError")
    assert 'pip install "anydnn[cu13]"' in message


def test_a_cudnn_already_in_the_process_wins(python, folder):
    other = folder / "libcudnn.so.9"
    code = f"import ctypes; ctypes.CDLL({str(other)!r})" + LOAD + MAPPED
    found, count = python(code, ANYDNN_CUDNN_PATH="").splitlines()
    assert (found.split(" ", 1)[1], count) == (str(other), "1")


def test_a_later_load_by_name_gets_our_cudnn(python, folder):
    code = LOAD + "import ctypes; ctypes.CDLL('libcudnn.so.9')" + MAPPED
    assert python(code, ANYDNN_CUDNN_PATH=folder).splitlines()[-1] == "1"


def test_the_override_never_loads_a_second_cudnn(python, folder, library):
    code = f"import ctypes; ctypes.CDLL({library.path!r})" + LOAD + MAPPED
    message, count = python(code, ANYDNN_CUDNN_PATH=folder).splitlines()
    assert "already loaded another cuDNN" in message
    assert count == "1"


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")
@pytest.mark.parametrize("torch_first", [True, False])
def test_one_cudnn_is_shared_with_pytorch(python, torch_first):
    steps = [LOAD, "\nimport torch; torch.backends.cudnn.version()\n"]
    code = "".join(reversed(steps) if torch_first else steps) + MAPPED
    found, count = python(code).splitlines()
    assert "libcudnn.so" in found
    assert (found.startswith("LibraryError"), count) == (False, "1")
