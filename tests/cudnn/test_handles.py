"""Who holds which handle. Numbers stand in for handles, since a real one needs a GPU."""

import itertools
import os
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import pytest

from anydnn import cudnn
from anydnn.cudnn import _handles


@pytest.fixture(autouse=True)
def streams_set(monkeypatch):
    calls = []
    monkeypatch.setattr(_handles, "_thread", _handles._Thread())
    monkeypatch.setattr(_handles, "_idle", defaultdict(list))
    monkeypatch.setattr(_handles, "_create", itertools.count(1).__next__)
    monkeypatch.setattr(_handles, "unchecked", lambda name: lambda *call: calls.append(call))
    return calls


def test_each_device_has_its_handle_and_the_stream_is_set_only_on_change(streams_set):
    uses = [(0, 0), (0, 0), (1, 0), (0, 5), (0, 5), (1, 0)]
    assert [cudnn.handle(*use) for use in uses] == [1, 1, 2, 1, 1, 2]
    assert streams_set == [(1, 0), (2, 0), (1, 5)]


def test_live_threads_never_share_a_handle():
    barrier = threading.Barrier(8)

    def work(_):
        handle = cudnn.handle(0, 0)
        barrier.wait(timeout=30)
        return handle

    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(work, range(8)))) == 8


def test_short_lived_threads_reuse_one_handle_and_each_sets_its_stream(streams_set):
    for _ in range(200):
        thread = threading.Thread(target=cudnn.handle, args=(0, 0))
        thread.start()
        thread.join()
    assert streams_set == [(1, 0)] * 200


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_does_not_use_its_parents_handle(python):
    code = """
        import itertools, os, warnings
        from anydnn.cudnn import _handles

        warnings.simplefilter("ignore", DeprecationWarning)
        _handles._create = itertools.count(1).__next__
        _handles.planning_handle(0)
        if os.fork():
            os.wait()
        print(_handles.planning_handle(0))
    """
    assert python(code).split() == ["2", "1"]
