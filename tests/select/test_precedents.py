"""A convolution of a size like an earlier one's is planned without cuDNN's heuristics."""

import numpy as np
import pytest

import anydnn as dnn
from anydnn import cudnn
from anydnn.arrays.numpy import LIBRARY
from anydnn.arrays.placeholder import Placeholder
from anydnn.arrays.view import View, channels_last, packed_strides
from anydnn.engines import precedents
from anydnn.engines.cudnn import bans, graphs
from anydnn.graph import op
from anydnn.problems.problem import Blend
from anydnn.select import choice
from tests import samples
from tests.cases import filters
from tests.select.absent_gpu import described

pytestmark = pytest.mark.usefixtures("cache_folder")
H100 = described("h100")
FIRST, LIKE = (8, 128, 64, 64), (8, 128, 60, 70)


@pytest.fixture(autouse=True)
def after_one_size(monkeypatch):
    monkeypatch.setattr(precedents, "_FEW_SIZES", 1)


@pytest.fixture
def queries(monkeypatch):
    asked, configs = [], cudnn.Graph.configs

    def counted(graph, *arguments):
        asked.append(graph)
        return configs(graph, *arguments)

    monkeypatch.setattr(cudnn.Graph, "configs", counted)
    return asked


def engine(x, outputs=128, dtype="float16", padding=1, **options):
    shapes = x, (outputs, x[1], 3, 3)
    views = [View(s, packed_strides(s, channels_last(4)), np.dtype(dtype)) for s in shapes]
    conv = op.of("engine", dnn.conv)
    arguments = conv.bind([Placeholder(v, H100, LIBRARY) for v in views], {"padding": padding})
    with dnn.options(**{"engine": "cudnn"} | options):
        trace = conv.planned(arguments, conv.read(arguments), Blend.NONE).trace
    return choice.steps(trace.tasks, H100).name


def test_a_like_size_takes_the_same_engine_without_a_query(queries):
    assert engine(FIRST) == engine(LIKE) == engine((4, 128, 90, 90))
    assert len(queries) == 1


def test_a_layer_with_few_sizes_gets_the_answer_for_each(queries, monkeypatch):
    monkeypatch.setattr(precedents, "_FEW_SIZES", 3)
    for width in range(64, 69):
        engine((8, 128, 64, width))
    assert len(queries) == 3


@pytest.mark.parametrize(
    "other",
    [
        {"x": (8, 128, 72, 72)},
        {"x": (8, 128, 16, 256)},
        {"outputs": 256},
        {"dtype": "float32"},
        {"padding": 0},
        {"deterministic": True},
    ],
    ids=str,
)
def test_any_other_asks_the_heuristics(other, queries):
    engine(FIRST, deterministic="deterministic" in other)
    engine(**{"x": LIKE} | other)
    assert len(queries) == 2


def test_choices_do_not_drift_through_a_chain_of_like_sizes(queries):
    for side in 64, 68, 72:
        engine((8, 128, side, side))
    assert len(queries) == 2


@pytest.mark.parametrize("fault", ["declined", "index", "note"])
def test_a_precedent_that_may_not_run_gives_way_to_the_heuristics(fault, queries, monkeypatch):
    first = engine(FIRST)
    if fault == "declined":
        monkeypatch.setattr(precedents, "find", lambda *_: "eng9999")
    elif fault == "index":
        index = int(first.removeprefix("cudnn:eng").partition("_")[0])
        monkeypatch.setattr(bans, "indices", lambda *_: {index})
    else:
        monkeypatch.setattr(graphs, "_banned_notes", lambda *_: {"tensor_core"})
    assert engine(LIKE) != first or fault == "declined"
    assert len(queries) > 1


def test_the_name_of_a_precedent_can_be_forced_where_the_heuristics_do_not_give_it(monkeypatch):
    name = engine(FIRST)
    dnn.cache.clear()
    monkeypatch.setattr(cudnn.Graph, "configs", lambda *_: [])
    assert engine(LIKE, engine=name) == name


@pytest.mark.parametrize("spelling", ["eng{}", "eng0{}"])
def test_a_banned_engine_cannot_be_forced(spelling, monkeypatch):
    rest = engine(FIRST).removeprefix("cudnn:eng")
    monkeypatch.setattr(bans, "indices", lambda *_: {int(rest.partition("_")[0])})
    with pytest.raises(dnn.UnsupportedError):
        engine(LIKE, engine="cudnn:" + spelling.format(rest))


def test_results_are_right_on_a_precedent(gpu, queries):
    w = samples.channels_last(filters((64, 64, 3, 3), np.float16))
    for size in (32, 32), (27, 39), (45, 23):
        x = samples.channels_last(samples.random((2, 64, *size), np.float16))
        with dnn.options(engine="cudnn"):
            y = dnn.conv(samples.on("cuda", x), samples.on("cuda", w), padding=1)
        samples.assert_close(y, dnn.conv(x.astype(float), w.astype(float), padding=1))
    assert len(queries) == 1
