"""cuDNN's algorithms for recurrent networks, and their replay from graphs."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import anydnn as dnn
from anydnn.cuda import replays, threads
from tests import libraries
from tests.ops.test_rnn import CELLS, compare, module_of
from tests.samples import assert_close, on, random, values

torch = pytest.importorskip("torch")


@pytest.fixture
def built(gpu, monkeypatch, no_plans):
    """The graphs that replaying makes."""
    graphs, tester = [], threading.current_thread()

    class Noted(replays.Graph):
        def __init__(self, queue):
            super().__init__(queue)
            graphs.append(None)

    monkeypatch.setattr(replays, "Graph", Noted)
    monkeypatch.setattr(threads, "is_alone", lambda: threading.current_thread() is tester)
    return graphs


def train(x, weights, **keywords):
    with dnn.options(engine=None if isinstance(x, np.ndarray) else "cudnn"):
        (y, h, c), backward = dnn.vjp(dnn.rnn, x, weights, **keywords)
        gradients = backward((y, h, c))
    return y, h, c, gradients["x"], gradients["weights"].flat


def assert_as_on_the_cpu(results, x, weights, **keywords):
    expected = train(dnn.to_numpy(x), weights.with_flat(dnn.to_numpy(weights.flat)), **keywords)
    for result, exact in zip(results, expected, strict=True):
        assert_close(result, exact)


def in_torch(*arrays):
    return map(libraries.load("torch-gpu").put, arrays)


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("name", ["standard", "standard_plain"])
def test_each_way_to_launch_matches_pytorch(gpu, name, cell):
    with dnn.options(engine=f"cudnn:{name}"):
        compare(gpu, cell, np.float16, layers=2, bidirectional=True)


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize(("name", "batch"), [("persistent", 8), ("persistent_small", 1100)])
def test_the_persistent_algorithms_run_inference_and_never_training(gpu, cell, name, batch):
    weights, x = (
        dnn.RNNWeights(cell, 128, 128, dtype="float16", rng=0),
        random((5, batch, 128), np.float16),
    )
    expected, _ = module_of(weights)(torch.tensor(values(x)))
    x, weights = on(gpu, x), weights.to(gpu)
    if f"cudnn:{name}" not in dnn.plan(dnn.rnn, x, weights).candidates:
        pytest.skip("it is not used on this GPU")
    with dnn.options(engine=f"cudnn:{name}"):
        for _ in range(4):
            assert_close(dnn.rnn(x, weights)[0], expected.detach())
        with pytest.raises(dnn.UnsupportedError):
            dnn.vjp(dnn.rnn, x, weights)


@pytest.mark.parametrize(
    "options",
    [
        {"projection": 4, "layers": 2, "bidirectional": True, "lengths": [0, 5, 2]},
        {"skip_input": True, "sizes": (8, 8), "batch_first": True},
        {"cell": "gru", "bias": False, "states": (), "wrt": ["weights"]},
    ],
    ids=str,
)
def test_cudnn_itself_takes_every_option(gpu, dtype, options):
    with dnn.options(engine="cudnn"):
        compare(gpu, dtype=dtype, **options)


def test_forcing_cudnn_says_why_it_declines(gpu):
    x, lengths = on(gpu, random((3, 2, 4)), np.array([1, 2]))
    with dnn.options(engine="cudnn"), pytest.raises(dnn.UnsupportedError, match="on the host"):
        dnn.rnn(x, dnn.RNNWeights("gru", 4, 8, device=gpu), lengths=lengths)


@pytest.mark.parametrize("family", [None, "cudnn"])
def test_tuning_keeps_the_two_passes_together(gpu, cache_folder, family):
    with dnn.options(tune=True, engine=family):
        compare(gpu, dtype=np.float16, sizes=(32, 32), layers=2)
        compare(gpu, dtype=np.float16, lengths=[1, 5, 0])


def test_few_graphs_serve_inputs_and_results_at_ever_new_addresses(built):
    weights = dnn.RNNWeights("lstm", 8, 16, layers=2)
    flat, xs = in_torch(weights.flat, random((20, 6, 4, 8)))
    weights = weights.with_flat(flat)
    kept = [train(x, weights) for x in xs]
    assert 2 <= len(built) <= 8
    for x, results in zip(xs, kept, strict=True):
        assert_as_on_the_cpu(results, x, weights)


def test_a_replay_sees_changed_and_other_weights(gpu):
    x = on(gpu, random((6, 4, 8)))
    both = [dnn.RNNWeights("lstm", 8, 16, rng=seed, device=gpu) for seed in (0, 1)]
    for weights in both * 4:
        dnn.transform(weights.flat, out=weights.flat, alpha=0.9)
        assert_as_on_the_cpu(train(x, weights), x, weights)


def test_threads_may_run_it_and_wait_for_the_device(gpu):
    weights = dnn.RNNWeights("lstm", 8, 16, layers=2)
    flat, xs = in_torch(weights.flat, random((8, 6, 4, 8)))
    weights = weights.with_flat(flat)

    def work(x):
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(6):
                results = train(x, weights)
                torch.cuda.synchronize()
                yield [a.cpu() for a in results]

    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(list, map(work, xs)))
    for x, runs in zip(xs, found, strict=True):
        for results in runs:
            assert_as_on_the_cpu(results, x, weights)


def test_a_graph_is_replayed_on_a_side_stream_and_by_another_thread(built):
    weights = dnn.RNNWeights("lstm", 8, 16, layers=2)
    flat, xs = in_torch(weights.flat, random((6, 6, 4, 8)))
    weights, stream = weights.with_flat(flat), torch.cuda.Stream()

    def work(x):
        with torch.cuda.stream(stream):
            assert_as_on_the_cpu(train(x, weights), x, weights)

    for x in xs[:4]:
        work(x)
    assert built
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, xs[4:]))


@pytest.mark.parametrize("lengths", [None, [6, 0, 2, 3]])
def test_it_runs_inside_a_graph_of_the_callers(gpu, lengths):
    weights = dnn.RNNWeights("lstm", 8, 16, layers=2)
    flat, x = in_torch(weights.flat, random((6, 4, 8)))
    weights, graph = weights.with_flat(flat), torch.cuda.CUDAGraph()
    for _ in range(3):
        train(x, weights, lengths=lengths)
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        results = train(x, weights, lengths=lengths)
    for _ in range(2):
        x.normal_()
        train(x, weights, lengths=lengths and [1, 5, 4, 6])
        graph.replay()
        assert_as_on_the_cpu(results, x, weights, lengths=lengths)


def test_ever_new_lengths_take_no_memory(gpu):
    resource = pytest.importorskip("resource")
    weights, x = dnn.RNNWeights("tanh", 4, 4, device=gpu), on(gpu, random((2, 512, 4)))
    generator = np.random.default_rng(0)

    def peak_after(calls):
        for _ in range(calls):
            y, _, _ = dnn.rnn(x, weights, lengths=generator.integers(1, 3, 512))
        assert np.isfinite(values(y)).all()
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, dnn.cache.info().size

    with dnn.options(engine="cudnn"):
        (before, plans), (after, later) = peak_after(500), peak_after(5_000)
    assert later == plans
    assert after - before < 4 << 10
