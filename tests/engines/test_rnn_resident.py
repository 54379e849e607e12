"""Our recurrent kernel in float32 arithmetic, and the choice between it and cuDNN."""

import numpy as np
import pytest

import anydnn as dnn
from anydnn.arrays import dtypes
from anydnn.engines.kernels.rnn import resident_tiling
from anydnn.problems.recurrence import Recurrence
from anydnn.problems.rnn import Rnn
from anydnn.select import choice
from tests import libraries
from tests.ops.test_rnn import compare, module_of
from tests.samples import assert_close, assert_equal, on, random, values
from tests.select import absent_gpu
from tests.select.test_statements import backward, floats, traced

torch = pytest.importorskip("torch")

LINKS = ("none", "cluster", "memory")


def stated(card, dtype, hidden, batch, **keywords):
    device, weights = absent_gpu.described(card), dnn.RNNWeights("lstm", 8, hidden)
    weights = weights.with_flat(floats(device, weights.flat.size, dtype=dtype))
    return traced(dnn.rnn, floats(device, 6, batch, 8, dtype=dtype), weights, **keywords)


@pytest.fixture
def link(request, monkeypatch, no_plans):
    """Two teams with this link take the batch in turns, and half of each matrix is in registers."""

    def best(layer, device):
        found = resident_tiling.tilings(layer._replace(batch=3), device)
        own = [tiling for tiling in found if tiling.link == request.param and tiling.size <= 3]
        if not own:
            pytest.skip("needs compute capability 9.0")
        tiling = max(own, key=lambda tiling: (tiling.size, tiling.held))
        held, teams = max(tiling.held // 2, 1), min(layer.batch, 2)
        shared = tiling.shared + 16 * layer.itemsize * tiling.threads * (tiling.held - held)
        return tiling._replace(held=held, shared=shared, teams=teams)

    monkeypatch.setattr(resident_tiling, "best", best)


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("card", "dtype", "hidden", "batch", "lengths", "expected"),
    [
        ("h100", dtypes.FLOAT32, 128, 32, False, Recurrence),
        ("h100", dtypes.FLOAT32, 650, 8, False, Recurrence),
        ("h100", dtypes.FLOAT32, 1024, 512, False, Rnn),
        ("h100", dtypes.FLOAT16, 1024, 32, False, Rnn),
        ("h100", dtypes.FLOAT16, 1024, 32, True, Recurrence),
        ("a100", dtypes.FLOAT16, 137, 16, False, Recurrence),
        ("l4", dtypes.FLOAT32, 256, 64, False, Recurrence),
        ("t4", dtypes.FLOAT32, 1024, 1, False, Rnn),
        ("t4", dtypes.FLOAT64, 16, 4, False, Rnn),
    ],
)
def test_cudnn_keeps_what_is_too_large(monkeypatch, card, dtype, hidden, batch, lengths, expected):
    monkeypatch.setattr(choice, "choose", lambda *_: choice.Choice("", []))
    planned = stated(card, dtype, hidden, batch, lengths=[6] * batch if lengths else None, wrt=())
    assert type(planned.trace.contested[0]) is expected


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("card", "link"), [("h100", "cluster"), ("t4", "memory")], indirect=["link"]
)
def test_teams_compile_and_fit_their_shared_memory(card, link):
    planned = stated(card, dtypes.FLOAT32, 21, 5, wrt=("x",))
    (task,) = (task for task in backward(planned, "x").tasks if task.is_main)
    assert choice.choose(task.problem, planned.trace.target).name == "kernels:resident"


@pytest.mark.parametrize(
    ("link", "cell", "hidden", "dtype"),
    [
        ("none", "lstm", 37, np.float32),
        ("none", "relu", 44, np.float32),
        ("cluster", "gru", 41, np.float32),
        ("cluster", "tanh", 52, dtypes.BFLOAT16),
        ("memory", "lstm", 48, np.float32),
        ("memory", "gru", 35, np.float16),
    ],
    indirect=["link"],
)
def test_ragged_batches_match_pytorch(gpu, link, cell, hidden, dtype):
    options = {"lengths": [0, 6, 3, 0, 0, 1, 5], "bidirectional": True}
    with dnn.options(engine="kernels:resident"):
        compare(gpu, cell, dtype, 6, 7, (8, hidden), **options)


def test_a_backward_pass_on_packed_copies_reads_the_transposed_matrix(gpu):
    with dnn.options(engine="kernels"):
        compare(gpu, "gru", sizes=(4, 10), form=lambda a: np.repeat(a, 2, -1)[..., ::2])


@pytest.mark.parametrize("link", LINKS, indirect=True)
@pytest.mark.parametrize("cell", ["relu", "gru"])
def test_nan_and_infinity_spread_as_in_the_general_kernel(gpu, link, cell):
    weights, x = dnn.RNNWeights(cell, 4, 28, device=gpu, rng=0), random((4, 5, 4))
    x[1, 0, 2], x[3, 2, 1], x[2, 3, 0] = np.nan, np.inf, -np.inf
    results = []
    for name in "resident", "sequences":
        with dnn.options(engine=f"kernels:{name}"):
            results.append(values(dnn.rnn(on(gpu, x), weights)[0]))
    assert np.isfinite(results[0][:, [1, 4]]).all()
    np.testing.assert_allclose(*results, atol=1e-5)


def test_float32_is_as_exact_as_cudnn(gpu):
    weights, x = dnn.RNNWeights("lstm", 16, 200, rng=0), random((40, 4, 16))
    leaf = torch.tensor(values(x), requires_grad=True)
    y, _ = module_of(weights)(leaf)
    exact = y.detach().numpy(), torch.autograd.grad(y, leaf, y)[0].numpy()

    def errors(engine):
        with dnn.options(engine=engine):
            (y, _, _), pullback = dnn.vjp(dnn.rnn, on(gpu, x), weights.to(gpu), wrt="x")
            found = y, pullback((y, None, None))["x"]
        return np.array([np.linalg.norm(values(a) - b) for a, b in zip(found, exact, strict=True)])

    assert (errors("kernels:resident") < 2 * errors("cudnn")).all()


def test_teams_that_fill_the_gpu_repeat_their_bits_on_two_streams_and_in_a_graph(gpu):
    """Blocks that wait for each other must not start before there is room for all."""
    put = libraries.load("torch-gpu").put
    weights = dnn.RNNWeights("lstm", 8, 600, rng=0)
    weights = weights.with_flat(put(weights.flat))
    x = put(random((50, 12, 8)))

    def train(engine="kernels:resident"):
        with dnn.options(engine=engine):
            (y, h, c), pullback = dnn.vjp(dnn.rnn, x, weights, wrt="x")
            return pullback((y, h, c))["x"]

    first, again, graph = train(), [], torch.cuda.CUDAGraph()
    assert_close(first, values(train("cudnn")))
    for stream in [torch.cuda.Stream(), torch.cuda.Stream()] * 5:
        with torch.cuda.stream(stream):
            again.append(train())
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        again.append(train())
    for _ in range(2):
        graph.replay()
    torch.cuda.synchronize()
    for result in again:
        assert_equal(result, values(first))
