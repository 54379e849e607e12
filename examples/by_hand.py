"""Drive cuDNN by hand: time the classic algorithms of a convolution, then fuse it with more.

Memory, copies, streams and events are cuda.core's. Needs a GPU.
"""

import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from cuda.core import Buffer, Device, EventOptions, Stream
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

import anydnn as dnn
from anydnn import cudnn

# cuDNN's shapes are (N, C, H, W) in any layout. In memory these have their channels last.
X, W, BIAS, Y = (8, 32, 34, 34), (64, 32, 3, 3), (1, 64, 1, 1), (8, 64, 32, 32)


def upload(array: NDArray[Any], stream: Stream) -> Buffer:
    buffer = stream.device.allocate(array.nbytes, stream=stream)
    buffer.copy_from(Buffer.from_handle(array.ctypes.data, array.nbytes), stream=stream)
    return buffer


def download(buffer: Buffer, stream: Stream) -> NDArray[np.float16]:
    array = np.empty(buffer.size // 2, np.float16)
    buffer.copy_to(Buffer.from_handle(array.ctypes.data, array.nbytes), stream=stream)
    stream.sync()
    return array


def microseconds(launch: Callable[[], None], stream: Stream, repeats: int = 100) -> float:
    launch()
    start = stream.record(options=EventOptions(timing_enabled=True))
    for _ in range(repeats):
        launch()
    end = stream.record(options=EventOptions(timing_enabled=True))
    end.sync()
    return float(end - start) * 1e3 / repeats


def classic(x: Buffer, w: Buffer, y: Buffer, stream: Stream) -> None:
    """``y = conv(x, w)``, by the algorithm that turns out fastest."""
    conv = cudnn.Convolution(
        cudnn.TensorDescriptor(X, "float16", format="nhwc"),
        cudnn.FilterDescriptor(W, "float16", format="nhwc"),
        cudnn.ConvolutionDescriptor(),
    )
    handle = cudnn.handle(stream.device.device_id, int(stream.handle))
    timed = conv.forward.time(handle)
    for algorithm in timed:
        print(
            f"{algorithm.name:22} {algorithm.math:10} {algorithm.seconds * 1e6:8.1f} us"
            f" {algorithm.workspace_size:12,} bytes"
        )
    workspace = stream.device.allocate(timed[0].workspace_size + 1, stream=stream)
    conv.forward.run(
        *(handle, x.handle, w.handle, y.handle),
        algorithm=timed[0],
        workspace=workspace.handle,
        workspace_size=workspace.size,
    )
    workspace.close(stream)


def fused(x: Buffer, w: Buffer, bias: Buffer, y: Buffer, stream: Stream) -> None:
    """``y = tanh(conv(x, w) + bias)``, in one kernel."""
    graph = cudnn.Graph()
    image, filters, shift = (graph.tensor(s, "float16", channels_last=True) for s in (X, W, BIAS))
    result = graph.pointwise("tanh_fwd", graph.pointwise("add", graph.conv(image, filters), shift))
    graph.output(result, "float16")
    plan = graph.build(device=stream.device.device_id)
    workspace = stream.device.allocate(plan.workspace_size + 1, stream=stream)
    pointers = [int(buffer.handle) for buffer in (x, w, bias, y)]
    arguments = pointers, int(workspace.handle), int(stream.handle)
    print(
        f"fused with bias and tanh: {microseconds(lambda: plan.execute(*arguments), stream):.1f} us"
    )
    workspace.close(stream)


def main() -> None:
    if "cuda:0" not in dnn.devices():
        sys.exit("This example needs a GPU. `anydnn doctor` says why none was found.")
    device = Device(0)
    device.set_current()
    stream = device.create_stream()
    rng = np.random.default_rng(0)
    arrays = [rng.normal(0, 0.25, (n, h, w, c)).astype(np.float16) for n, c, h, w in (X, W, BIAS)]
    x, w, bias = (upload(array, stream) for array in arrays)
    y = device.allocate(2 * math.prod(Y), stream=stream)

    windows = sliding_window_view(arrays[0].astype(np.float32), W[2:], axis=(1, 2))
    expected = np.einsum("nhwcij,kijc->nhwk", windows, arrays[1], optimize=True)
    classic(x, w, y, stream)
    print(f"differs from NumPy by {np.abs(download(y, stream) - expected.ravel()).max():.5f}")
    fused(x, w, bias, y, stream)
    expected = np.tanh(expected + arrays[2])
    print(f"differs from NumPy by {np.abs(download(y, stream) - expected.ravel()).max():.5f}")


if __name__ == "__main__":
    main()
