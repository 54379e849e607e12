"""Runs of launches that turn into CUDA graphs once they repeat on the same addresses."""

import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import suppress

from anydnn.cuda import driver
from anydnn.cuda.graphs import Graph
from anydnn.errors import CudaError, CudnnError

BUDGET = 1 << 15
"""The launches that all graphs together may hold. Each takes about 8 KB of host memory."""
_LEAST = 256

_recent: OrderedDict[tuple[weakref.ref["Replays"], Hashable], int] = OrderedDict()
"""Every key that has been seen lately, oldest first, with its share of the budget."""
_spent = 0
_lock = threading.Lock()


class Replays:
    """The graphs of one run of about `launches` launches.

    Making a graph costs about as much as launching the run twice, so it waits until a key comes
    again. A key takes its share of the budget from the start: if more are in use than would fit,
    they are forgotten before they come again, and no graph is made only to be dropped.
    """

    def __init__(self, launches: int) -> None:
        self._share = max(launches, _LEAST)
        self.graphs: dict[Hashable, Graph] = {}
        self._reference = weakref.ref(self)

    def launch(self, key: Hashable, queue: Callable[[int], None], stream: int) -> None:
        """``queue(stream)``, or the same from a graph. `key` holds all that `queue` depends on.

        The caller makes the device current. `stream` must not be under capture.
        """
        graph = self.graphs.get(key)
        if self._is_recent(key) and graph is None and _is_alone():
            # A daemon thread can still spoil it. A fault of `queue` itself shows again below.
            with suppress(CudaError, CudnnError), driver.relaxed():
                graph = Graph(queue)
                with _lock:
                    if (self._reference, key) in _recent:
                        self.graphs[key] = graph
        if graph is None:
            queue(stream)
        else:
            graph.launch(stream)

    def _is_recent(self, key: Hashable) -> bool:
        """Whether the key has been seen lately. From now on it has."""
        global _spent
        if 4 * self._share > BUDGET:
            return False
        entry = (self._reference, key)
        with _lock:
            if entry in _recent:
                _recent.move_to_end(entry)
                return True
            _recent[entry] = self._share
            _spent += self._share
            while _spent > BUDGET:
                (reference, oldest), share = _recent.popitem(last=False)
                _spent -= share
                if owner := reference():
                    owner.graphs.pop(oldest, None)
        return False


def _is_alone() -> bool:
    """Whether a capture is safe: a thread that waits for the whole device during one gets an error.

    Daemon threads, such as those of progress bars and data loaders, are taken not to do that.
    """
    this = threading.current_thread()
    return all(thread.daemon or thread is this for thread in threading.enumerate())
