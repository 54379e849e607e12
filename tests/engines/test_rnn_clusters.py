"""Our kernel that holds a recurrent layer's matrix on the chip."""

from dataclasses import replace

import numpy as np
import pytest

import anydnn as dnn
from anydnn.arrays import dtypes
from anydnn.engines.kernels.rnn import cluster_tiling, resident_tiling
from anydnn.engines.kernels.rnn.layer import Layer
from tests.ops.test_rnn import compare
from tests.samples import assert_equal, on, random, values
from tools import op_table


@pytest.mark.parametrize(
    ("dtype", "tf32", "hidden", "batch", "expected"),
    [
        ("float16", False, 512, 16, "kernels:cluster"),
        ("float32", True, 512, 64, "kernels:cluster"),
        ("float32", False, 512, 64, "kernels:resident"),
        ("float16", False, 520, 16, "kernels:resident"),
        ("float16", False, 20, 16, "kernels:resident"),
    ],
)
def test_it_takes_the_layers_that_fit(dtype, tf32, hidden, batch, expected):
    def floats(*shape):
        return op_table.placeholder(shape, dtypes.parse(dtype), op_table.h100())

    weights = dnn.RNNWeights("lstm", 8, hidden)
    weights = weights.with_flat(floats(weights.flat.size))
    with dnn.options(tf32=tf32, engine="kernels"):
        assert dnn.plan(dnn.rnn, floats(4, batch, 8), weights).engine == expected


@pytest.mark.parametrize(("multiprocessors", "largest"), [(132, 512), (114, 512), (78, 320)])
def test_a_cluster_is_no_larger_than_a_group_of_multiprocessors(multiprocessors, largest):
    device = replace(op_table.h100(), multiprocessors=multiprocessors)
    assert cluster_tiling.best(Layer(4, largest, 1, 16, 2, False), device)
    assert not cluster_tiling.best(Layer(4, largest + 8, 1, 16, 2, False), device)


@pytest.fixture
def on_clusters(hopper, monkeypatch, no_plans):
    """Also where the kernel in float32 arithmetic would be taken."""
    monkeypatch.setattr(resident_tiling, "best", lambda *_: None)
    return hopper


@pytest.mark.parametrize(
    ("cell", "batch", "hidden"),
    # Among many units, rounding to 16 bits would take some relu across its kink.
    [("relu", 19, 72), ("tanh", 43, 296), ("lstm", 43, 296), ("lstm", 21, 296), ("gru", 67, 296)],
)
def test_ragged_batches_match_pytorch(on_clusters, cell, batch, hidden):
    options = {"lengths": [n * 5 % 8 for n in range(batch)], "bidirectional": True}
    compare(on_clusters, cell, np.float16, 7, batch, (8, hidden), **options)


@pytest.mark.parametrize(("cell", "hidden", "batch"), [("lstm", 512, 64), ("gru", 512, 3)])
@pytest.mark.parametrize("kind", ["bfloat16", "tf32"])
def test_the_largest_matrices_match_pytorch(on_clusters, kind, cell, hidden, batch):
    dtype, precision = (np.float32, np.float16) if kind == "tf32" else (dtypes.BFLOAT16, None)
    with dnn.options(tf32=True):
        compare(on_clusters, cell, dtype, 4, batch, (16, hidden), precision=precision)


def test_tf32_takes_sizes_that_are_multiples_of_four(on_clusters):
    with dnn.options(tf32=True):
        compare(on_clusters, sizes=(5, 44), layers=2, lengths=[5, 0, 3], precision=np.float16)


def test_cudnn_stays_a_candidate(on_clusters):
    weights = dnn.RNNWeights("gru", 16, 16, dtype="float16", device=on_clusters)
    run = dnn.plan(dnn.rnn, on(on_clusters, random((4, 2, 16), np.float16)), weights)
    assert run.engine == "kernels:cluster"
    assert "cudnn:standard" in run.candidates


def test_nan_and_a_bad_length_spoil_only_their_sequences(on_clusters):
    weights = dnn.RNNWeights("lstm", 8, 40, dtype="float16", device=on_clusters, rng=0)
    x = random((6, 5, 8), np.float16)
    clean = values(dnn.rnn(on(on_clusters, x), weights, lengths=on(on_clusters, np.full(5, 6)))[0])
    x[2, 1] = np.nan
    y = values(
        dnn.rnn(on(on_clusters, x), weights, lengths=on(on_clusters, np.array([6, 6, 6, 7, 6])))[0]
    )
    clean[2:, 1] = clean[:, 3] = np.nan
    assert_equal(y, clean)


def test_a_long_run_over_many_clusters_repeats_its_bits(on_clusters):
    """A block that ran ahead of the others would show as a difference."""
    weights = dnn.RNNWeights("lstm", 16, 512, dtype="float16", device=on_clusters, rng=0)
    x = on(on_clusters, random((300, 200, 16), np.float16))

    def train():
        (y, h, c), backward = dnn.vjp(dnn.rnn, x, weights, wrt="x")
        return values(h), values(backward((y, h, c))["x"])

    first = train()
    assert np.isfinite(first[1]).all()
    for _ in range(10):
        for again, expected in zip(train(), first, strict=True):
            assert_equal(again, expected)
