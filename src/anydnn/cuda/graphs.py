"""CUDA graphs, made by stream capture. The caller makes the device current."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from anydnn.cuda import driver, streams
from anydnn.errors import CudaError

_capturing: set[int] = set()
_lock = threading.RLock()


@dataclass
class Capture:
    """What was queued on a stream under capture. Filled in when the capture ends."""

    graph: Any = None
    """None if the capture was spoilt, by waiting for the stream for example."""

    @property
    def is_empty(self) -> bool:
        return self.graph is not None and driver.api().cuGraphGetNodes(self.graph)[2] == 0


@contextmanager
def capturing(stream: int) -> Iterator[Capture]:
    """Record the work queued on `stream` instead of running it."""
    api = driver.api()
    capture = Capture()
    mode = api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    with _lock:
        driver.call("cuStreamBeginCapture", stream, mode)
        _capturing.add(stream)
    try:
        yield capture
    finally:
        status, graph = api.cuStreamEndCapture(stream)
        _capturing.discard(stream)
        if not status:
            capture.graph = graph
            driver.release_with(capture, api.cuGraphDestroy, graph)


@contextmanager
def none_in_progress() -> Iterator[bool]:
    """Whether no thread is inside `capturing`. None starts meanwhile."""
    with _lock:
        yield not _capturing


class Graph:
    """The launches that `queue(stream)` makes, to be replayed as one."""

    def __init__(self, queue: Callable[[int], None]) -> None:
        stream = streams.private()
        with capturing(stream) as capture:
            queue(stream)
        if capture.graph is None:
            raise CudaError("the capture was spoilt: another thread may have waited for the device")
        self._handle = driver.call("cuGraphInstantiate", capture.graph, 0)
        driver.release_with(self, driver.api().cuGraphExecDestroy, self._handle)
        self._launch = driver.api().cuGraphLaunch
        self._lock = threading.Lock()  # a graph is not thread-safe

    def launch(self, stream: int) -> None:
        with self._lock:
            (status,) = self._launch(self._handle, stream)
        if status:
            raise driver.failure("cuGraphLaunch", status)
