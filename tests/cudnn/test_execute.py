"""Plans on a real GPU, against NumPy."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from anydnn import cudnn


def checked(result):
    status, *values = result
    assert status == 0, status
    return values[0] if values else None


@pytest.fixture
def runtime():
    runtime = pytest.importorskip("cuda.bindings.runtime")
    status, count = runtime.cudaGetDeviceCount()
    if status != 0 or not count:
        pytest.skip("needs a GPU")
    checked(runtime.cudaSetDevice(0))
    return runtime


def run(runtime, plan, arrays):
    """Execute on a new stream, on copies of packed host arrays; the last gets the result."""
    checked(runtime.cudaSetDevice(0))
    stream = checked(runtime.cudaStreamCreate())
    sizes = [array.nbytes for array in arrays] + [plan.workspace_size + 1]
    *pointers, workspace = (int(checked(runtime.cudaMalloc(size))) for size in sizes)
    kind = runtime.cudaMemcpyKind.cudaMemcpyDefault
    for pointer, array in zip(pointers, arrays, strict=True):
        checked(runtime.cudaMemcpy(pointer, array.ctypes.data, array.nbytes, kind))
    for _ in range(20):
        plan.execute(pointers, workspace, int(stream))
    checked(runtime.cudaStreamSynchronize(stream))
    checked(runtime.cudaMemcpy(arrays[-1].ctypes.data, pointers[-1], arrays[-1].nbytes, kind))
    for pointer in (*pointers, workspace):
        checked(runtime.cudaFree(pointer))
    checked(runtime.cudaStreamDestroy(stream))
    return arrays[-1]


@pytest.mark.parametrize(
    ("dtype", "fused"), [("float16", True), ("float32", False), ("float64", False)]
)
def test_threads_that_share_a_plan_each_get_their_own_result(runtime, dtype, fused):
    shapes = [(4, 10, 10, 8), (16, 3, 3, 8), (1, 1, 1, 16)][: 2 + fused]
    g = cudnn.Graph("float64" if dtype == "float64" else "float32")
    x, w, *bias = (g.tensor((n, c, h, w), dtype, (h * w * c, 1, w * c, c)) for n, h, w, c in shapes)
    y = g.conv(x, w)
    g.output(g.pointwise("relu_fwd", g.pointwise("add", y, *bias)) if fused else y, dtype)
    plan = (g.configs() + g.configs("fallback"))[0].build()
    barrier = threading.Barrier(8)

    def work(seed):
        # Small integers make every sum exact, whatever the engine's precision.
        rng = np.random.default_rng(seed)
        x, w, *bias = (rng.integers(-3, 4, shape).astype(dtype) for shape in shapes)
        windows = np.lib.stride_tricks.sliding_window_view(x.astype(float), (3, 3), axis=(1, 2))
        expected = np.einsum("nhwcij,kijc->nhwk", windows, w)
        expected = np.maximum(expected + bias[0], 0) if fused else expected
        barrier.wait(timeout=60)
        result = run(runtime, plan, [x, w, *bias, np.full(expected.shape, np.nan, dtype)])
        np.testing.assert_allclose(result, expected, rtol=0, atol=1e-2)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
