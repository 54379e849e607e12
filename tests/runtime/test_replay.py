"""The order of a replay's stages and graphs on a GPU, with stand-ins for the driver."""

from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

from anydnn.cuda import graphs, memory, streams, threads
from anydnn.engines.engine import Call, Kernel
from anydnn.problems.elementwise import Fill
from anydnn.problems.problem import Tensor
from anydnn.runtime.loans import WriteWatch
from anydnn.runtime.replay import Replay, Scratch, Stages
from anydnn.runtime.schedule import Step

_GPU = SimpleNamespace(is_gpu=True)
_CALL = Call(0, 1.0, 0.0)


@pytest.fixture
def made(monkeypatch):
    """The graphs that have been made. Every allocation gets the same address."""
    found = []
    monkeypatch.setattr(graphs, "Graph", lambda queue: found.append(Mock()) or found[-1])
    monkeypatch.setattr(memory, "Reservation", lambda *_: SimpleNamespace(pointer=1 << 20))
    monkeypatch.setattr(streams, "Event", Mock)
    monkeypatch.setattr(threads, "is_alone", lambda: False)
    return found


def _replay(scratch, size=1, setup=None):
    def step(launch):
        return Step(Fill(Tensor.empty((size,), np.dtype(np.float32))), Kernel(launch))

    stages = Stages([step(setup)] if setup else [], [], [step(Mock())], [])
    replay = Replay(stages, [], {}, {}, [], [], scratch, _GPU)
    replay.record()
    return replay


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_a_setup_that_fails_is_run_again(made, error):
    setup = Mock(side_effect=[error, None])
    replay = _replay(Scratch(_GPU), setup=setup)
    replay.watch = WriteWatch([], [])
    with pytest.raises(error):
        replay.launch([], _CALL)
    for _ in range(3):
        replay.launch([], _CALL)
    assert setup.call_count == 2


def test_a_launch_makes_no_graph_beside_other_threads(made, monkeypatch):
    replay = _replay(Scratch(_GPU), setup=(setup := Mock()))
    replay.watch = WriteWatch([], [SimpleNamespace(is_lent=True)])
    for _ in range(3):
        replay.launch([], _CALL)
    assert (len(made), setup.call_count) == (1, 3)
    monkeypatch.setattr(threads, "is_alone", lambda: True)
    replay.launch([], _CALL)
    assert (len(made), made[1].launch.call_count) == (2, 1)


def test_no_graph_outlives_the_scratch_that_it_was_made_on(made):
    small = _replay(scratch := Scratch(_GPU))
    large = _replay(scratch, size=1000)
    _replay(scratch)
    small.launch([], _CALL)
    large.launch([], _CALL)
    assert [graph.launch.call_count for graph in made] == [0, 1, 1, 0]
