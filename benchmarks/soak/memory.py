"""How much memory a process uses, and whether that is level."""

import ctypes
import gc
import sys
from typing import NamedTuple

import numpy as np
import psutil

from anydnn.cuda import driver, memory, streams
from anydnn.cuda.device import Device

LEVEL = 4096
"""The most bytes for each check by which memory may drift. One plan takes more on the host."""
FEWEST = (2 << 20) // LEVEL
"""Checks in each process, below which one step of an allocator would pass for a leak."""


class Memory(NamedTuple):
    """The bytes that a process uses."""

    host: int
    """Its resident memory."""
    pool: int
    """Its arrays and scratch on the device."""


def in_use(device: Device) -> Memory:
    """Once all that is no longer used has been given back."""
    gc.collect()
    if sys.platform == "linux":
        ctypes.CDLL(None).malloc_trim(0)
    host = psutil.Process().memory_info().rss
    if not device.is_gpu:
        return Memory(host, 0)
    with device.active():
        streams.release_held(wait=True)
        memory.reclaim(device)
        driver.call("cuCtxSynchronize")
        pool, attributes = memory._pool(device), driver.api().CUmemPool_attribute
        driver.call("cuMemPoolTrimTo", pool, 0)
        used = driver.call(
            "cuMemPoolGetAttribute", pool, attributes.CU_MEMPOOL_ATTR_USED_MEM_CURRENT
        )
        return Memory(host, int(used))


def card_in_use(device: Device) -> int:
    """By all processes, so it means something only while they all rest."""
    with device.active():
        return device.memory - driver.call("cuMemGetInfo") if device.is_gpu else 0


def is_level(histories: list[dict[int, Memory]], card_growth: int) -> bool:
    """Print the verdict on the last pass of each process. A short one shows only the pool."""
    pool = max((memory.pool for history in histories for memory in history.values()), default=0)
    spans = [max(history) - min(history) for history in histories]
    if sum(spans) < FEWEST * max(len(spans), 1):
        print(f"{pool:,} bytes were left in the pool. The run was too short to judge other memory")
        return not pool
    slopes = [
        np.polyfit(list(history), [memory.host for memory in history.values()], 1)[0] if span else 0
        for history, span in zip(histories, spans, strict=True)
    ]
    host, card = np.average(slopes, weights=spans), card_growth / sum(spans)
    verdict = not pool and max(host, card) <= LEVEL
    print(
        f"Memory is {'level' if verdict else 'NOT level'}. The last pass left {pool:,} bytes in "
        f"the pool, and added {host:,.0f} bytes a check on the host and {card:,.0f} on the card"
    )
    return verdict
