"""What a call costs the host, on a convolution so small that the GPU waits for Python."""

import subprocess
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from torch import Tensor

import anydnn as dnn
import anydnn.torch
from benchmarks.accuracy import SAME_FUNCTION, TOLERANCE, check
from benchmarks.row import Outcome, Row, Timing
from benchmarks.rows.conv import layer
from benchmarks.timing import medians, queued

TINY = replace(layer((1, 32, 8, 8), 32, 3), dtype=torch.float16)
CALLS = 500


def call(outcome: Outcome, compiled: bool) -> Timing:
    x, w, bias = arrays = TINY.arrays("cuda")
    error, _ = TINY.check(arrays)
    samplers = {
        "ours": queued(lambda: dnn.conv(x, w, bias, padding=1, activation="relu"), CALLS),
        "eager": queued(lambda: torch.conv2d(x, w, bias, padding=1).relu_(), CALLS),
    }
    times = medians(samplers, rounds=15, warm_up=2)
    engine = dnn.plan(dnn.conv, x, w, bias, padding=1, activation="relu").engine
    return Timing(times.pop("ours"), times, error, str(engine))


def call_autograd(outcome: Outcome, compiled: bool) -> Timing:
    arrays = [array.requires_grad_() for array in TINY.arrays("cuda")]
    exact = [array.detach().double().requires_grad_() for array in arrays]
    expected = TINY.pytorch(*exact)
    dy = TINY.dy(expected.detach())

    def ours() -> tuple[Tensor, ...]:
        y = anydnn.torch.conv(*arrays, padding=1, activation="relu")
        return y, *torch.autograd.grad(y, arrays, dy)

    def eager() -> tuple[Tensor, ...]:
        y = torch.conv2d(*arrays, padding=1).relu_()
        return y, *torch.autograd.grad(y, arrays, dy)

    references = expected, *torch.autograd.grad(expected, exact, dy.double())
    error = max(
        check(name, found.detach(), reference.detach(), TOLERANCE[TINY.dtype])
        for name, found, reference in zip(("y", "dx", "dw", "db"), ours(), references, strict=True)
    )
    samplers = {"ours": queued(ours, CALLS), "eager": queued(eager, CALLS)}
    times = medians(samplers, rounds=9, warm_up=2)
    with torch.no_grad():
        engine = dnn.plan(dnn.conv, *arrays, padding=1, activation="relu").engine
    return Timing(times.pop("ours"), times, error, str(engine))


def frontend(x: Tensor, w: Tensor, bias: Tensor, y: Tensor) -> Callable[[], object]:
    """The same fused convolution as a built graph of NVIDIA's cudnn-frontend."""
    import cudnn

    handle = cudnn.create_handle()
    cudnn.set_stream(handle=handle, stream=torch.cuda.current_stream().cuda_stream)
    graph = cudnn.pygraph(
        handle=handle,
        io_data_type=cudnn.data_type.HALF,
        intermediate_data_type=cudnn.data_type.FLOAT,
        compute_data_type=cudnn.data_type.FLOAT,
    )
    bias = bias.view(1, 1, 1, -1).permute(0, 3, 1, 2)
    nodes = [graph.tensor(dim=list(t.shape), stride=list(t.stride())) for t in (x, w, bias)]
    conv = graph.conv_fprop(nodes[0], nodes[1], padding=[1, 1], stride=[1, 1], dilation=[1, 1])
    result = graph.relu(graph.bias(conv, nodes[2]))
    result.set_output(True).set_dim(list(y.shape)).set_stride(list(y.stride()))
    graph.build([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
    workspace = torch.empty(max(graph.get_workspace_size(), 1), dtype=torch.uint8, device=x.device)
    buffers = dict(zip([*nodes, result], (x, w, bias, y), strict=True))
    return lambda: graph.execute(buffers, workspace, handle=handle)


def call_planned(outcome: Outcome, compiled: bool) -> Timing:
    x, w, bias = arrays = TINY.arrays("cuda")
    expected = TINY.pytorch(*(array.double() for array in arrays))
    y = torch.full_like(TINY.dy(expected), torch.nan)
    run = dnn.plan(dnn.conv, x, w, bias, padding=1, activation="relu")
    run(x, w, bias, out=y)
    error = check("y", y, expected, TOLERANCE[TINY.dtype])
    samplers = {"ours": queued(lambda: run(x, w, bias, out=y), CALLS)}
    with outcome.attempt("cudnn-frontend"):
        execute = frontend(x, w, bias, y.fill_(torch.nan))
        execute()
        check("cudnn-frontend's y", y, expected, SAME_FUNCTION)
        samplers["cudnn-frontend"] = queued(execute, CALLS)
    times = medians(samplers, rounds=15, warm_up=2)
    return Timing(times.pop("ours"), times, error, str(run.engine))


def cold_start(outcome: Outcome, compiled: bool) -> Timing:
    arrays = TINY.arrays("cpu")
    expected = TINY.pytorch(*(array.double() for array in arrays))
    script = Path(__file__).parents[1] / "first_call.py"
    errors, engines = [], set()

    def sample(library: str, folder: Path) -> float:
        subprocess.run([sys.executable, "-P", script, library, folder], check=True, timeout=120)
        with np.load(folder / "result.npz") as result:
            y = torch.from_numpy(result["y"])
            if library == "anydnn":
                errors.append(check("y", y, expected, TOLERANCE[TINY.dtype]))
                engines.add(str(result["engine"]))
            else:
                check("eager's y", y, expected, SAME_FUNCTION)
            return float(result["seconds"]) * 1e6

    with TemporaryDirectory() as name:
        folder = Path(name)
        np.savez(folder / "operands.npz", *(a.movedim(1 % a.ndim, -1).numpy() for a in arrays))
        samplers = {
            "ours": partial(sample, "anydnn", folder),
            "eager": partial(sample, "torch", folder),
        }
        # The median of three passes over a first run that had to fill a disk cache.
        times = medians(samplers, rounds=3, warm_up=0)
    return Timing(times.pop("ours"), times, max(errors), ", ".join(sorted(engines)))


ROWS = [
    Row("call", 1.4, call),
    Row("call-planned", 1.6, call_planned),
    Row("call-autograd", 0.9, call_autograd),
    Row("cold-start", 3.5, cold_start),
]
