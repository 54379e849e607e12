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
    x_shape, w_shape, dtypes, keywords = CASE
    for dtype in map(np.dtype, dtypes):

        def random(shape):
            real, imaginary = rng.standard_normal((2, *shape))
            return (real + 1j * imaginary if dtype.kind == "c" else real).astype(dtype)

        x, w = random(x_shape), random(w_shape)
        y = random(sigpy.convolve(x, w, **keywords).shape)
        for function, arrays, shape in [
            (sigpy.convolve, (x, w), ()),
            (sigpy.convolve_data_adjoint, (y, w), (x_shape,)),
            (sigpy.convolve_filter_adjoint, (y, x), (w_shape,)),
        ]:
            expected = function(*arrays, *shape, **keywords)
            actual = function(*map(cupy.asarray, arrays), *shape, **keywords)
            bound = 128 * np.finfo(dtype).eps * abs(expected).max()
            np.testing.assert_allclose(actual.get(), expected, 0, bound, strict=True)
    print([counted.call_count for counted in passes.values()])
"""


@pytest.mark.parametrize(
    "case",
    [
        ((2, 17), (4,), "dD", {}),
        ((2, 3, 9, 8), (2, 3, 3, 2), "fF", {"strides": (2, 3), "multi_channel": True}),
        ((6, 7, 5), (2, 3, 2), "fF", {"mode": "valid"}),
    ],
    ids=["1-d", "2-d", "3-d"],
)
def test_sigpy_convolves_on_the_gpu_as_on_the_cpu(case, cupy, python):
    if not find_spec("sigpy") or find_spec("cupyx.cudnn"):
        pytest.skip("needs SigPy, and a CuPy without cuDNN")
    # Each of our passes runs for the real call, and four times for the complex one.
    assert python(SIGPY.replace("CASE", repr(case)), PYTHONWARNINGS="ignore") == "[5, 5, 5]"
