"""`install_cupy` changes the process, so each test has a new one."""

import os
from importlib.util import find_spec

import pytest

FOUND = """
    import sys
    from importlib.util import find_spec
    from anydnn.compat import install_cupy

    install_cupy()
    install_cupy()
    import cupy.cudnn, cupyx.cudnn
    from cupy.cuda import cudnn

    assert all(map(find_spec, ("cupy.cudnn", "cupyx.cudnn", "cupy.cuda.cudnn")))
    print(cupy.cudnn.__name__, cupyx.cudnn.__name__, cudnn.__name__)
"""
OURS = [f"anydnn.compat.{name}" for name in ("cupy_cudnn", "cupy_cudnn", "cupy_cuda_cudnn")]
OWN = ["cupy.cudnn", "cupyx.cudnn", "cupy.cuda.cudnn"]


@pytest.mark.parametrize(
    ("present", "expected"),
    [([], OURS), (["cupy.cudnn", "cupy.cuda.cudnn"], OURS), (OWN, OWN)],
    ids=["none", "only the wrappers", "its own"],
)
def test_the_modules_are_installed_unless_cupy_has_its_own(present, expected, python, tmp_path):
    """On empty packages with CuPy's names, since only the import system takes part."""
    (tmp_path / "cupy" / "cuda").mkdir(parents=True)
    (tmp_path / "cupyx").mkdir()
    for name in ("cupy.__init__", "cupyx.__init__", "cupy.cuda.__init__", *present):
        (tmp_path / f"{name.replace('.', '/')}.py").touch()
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    assert python(FOUND, PYTHONPATH=path).split() == expected


SIGPY = """
    import anydnn.compat; anydnn.compat.install_cupy()

    from unittest.mock import Mock
    import cupy, numpy as np, sigpy

    ours = anydnn.compat.cupy_cudnn
    passes = {n: Mock(wraps=f) for n, f in vars(ours).items() if n.startswith("convolution_")}
    vars(ours).update(passes)

    rng = np.random.default_rng(0)

    def random(shape, dtype):
        real, imaginary = rng.standard_normal((2, *shape))
        return (real + 1j * imaginary if np.dtype(dtype).kind == "c" else real).astype(dtype)

    def check(dtype, x_shape, w_shape, **keywords):
        x, w = random(x_shape, dtype), random(w_shape, dtype)
        y = random(sigpy.convolve(x, w, **keywords).shape, dtype)
        for function, arrays, shape in [
            (sigpy.convolve, (x, w), ()),
            (sigpy.convolve_data_adjoint, (y, w), (x_shape,)),
            (sigpy.convolve_filter_adjoint, (y, x), (w_shape,)),
        ]:
            expected = function(*arrays, *shape, **keywords)
            actual = function(*map(cupy.asarray, arrays), *shape, **keywords)
            bound = 128 * np.finfo(dtype).eps * abs(expected).max()
            np.testing.assert_allclose(actual.get(), expected, 0, bound, strict=True)

    for double, single in ("float64", "float32"), ("complex128", "complex64"):
        check(double, (2, 17), (4,))
        check(single, (2, 3, 9, 8), (2, 3, 3, 2), strides=(2, 3), multi_channel=True)
        check(single, (6, 7, 5), (2, 3, 2), mode="valid")
    print([counted.call_count for counted in passes.values()])
"""


def test_sigpy_convolves_on_the_gpu_as_on_the_cpu(cupy, python):
    if not find_spec("sigpy") or find_spec("cupyx.cudnn"):
        pytest.skip("needs SigPy, and a CuPy without cuDNN")
    # At each of three ranks, each of our passes runs once for real data and four times for complex.
    assert python(SIGPY, PYTHONWARNINGS="ignore") == "[15, 15, 15]"
