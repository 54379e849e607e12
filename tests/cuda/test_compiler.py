"""NVRTC needs no GPU."""

import pytest

from anydnn import CudaError, UnsupportedError
from anydnn.cuda import compiler
from anydnn.cuda.launch import Launcher
from tools.op_table import h100


def _compile(source, expression="fill<3>", capability=90):
    """As a new process would, but without emptying the caches of this one."""
    return compiler.compile_kernel.__wrapped__(source, expression, capability)


@pytest.fixture
def source(tmp_path, cache_folder, nvrtc):
    (tmp_path / "step.cuh").write_text("constexpr int STEP = 1;")
    path = tmp_path / "fill.cu"
    path.write_text(
        '#include "step.cuh"\ntemplate <int N> __global__ void fill(int* y) { *y = N * STEP; }'
    )
    return path


def test_a_kernel_is_compiled_once(source, monkeypatch):
    binary = _compile(source)
    assert binary.image.startswith(b"\x7fELF")
    assert binary.symbol in binary.image
    monkeypatch.setattr(compiler, "_compile", lambda *_: pytest.fail("compiled again"))
    assert _compile(source) == binary


def test_arguments_architecture_and_headers_each_make_another_kernel(source):
    binaries = {_compile(source), _compile(source, "fill<4>"), _compile(source, capability=80)}
    source.with_name("step.cuh").write_text("constexpr int STEP = 2;")
    compiler._read.cache_clear()
    assert len(binaries | {_compile(source)}) == 4


def test_a_damaged_kernel_is_rebuilt(source, cache_folder):
    binary = _compile(source)
    (entry,) = cache_folder.rglob("*.entry")
    whole = entry.read_bytes()
    entry.write_bytes(whole[:-100])
    assert _compile(source) == binary
    assert entry.read_bytes() == whole


def test_an_error_carries_the_compilers_log(source):
    with pytest.raises(CudaError, match=r'(?s)could not compile.*"missing" is undefined'):
        _compile(source, "fill<missing>")


def test_an_unknown_architecture_is_declined(source):
    with pytest.raises(UnsupportedError, match="sm_11"):
        _compile(source, capability=11)


@pytest.mark.parametrize("fields", [[], ["Q", bytes(8)], ["QQ"]], ids=["few", "many", "long"])
def test_arguments_that_a_kernel_does_not_declare_are_refused(fields, source):
    binary = compiler.compile_kernel(source, "fill<3>", 90)
    assert binary.parameter_sizes == [8]
    Launcher(binary, h100(), (1, 1, 1), (1, 1, 1), 0, ["Q"], tuple)
    with pytest.raises(TypeError, match=r"takes arguments of \[8\] bytes"):
        Launcher(binary, h100(), (1, 1, 1), (1, 1, 1), 0, fields, tuple)
