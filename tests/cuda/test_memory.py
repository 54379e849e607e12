"""Device memory levels off. The pool is this process's own, so other programs do not disturb it."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import anydnn as dnn
from anydnn.cuda import driver, memory
from anydnn.cuda.device import parse


def _used(gpu):
    gc.collect()
    dnn.to_device(np.ones(1), gpu)  # waits for the stream, and frees what had to be left
    dnn.to_device(np.ones(1), gpu)
    device = parse(gpu)
    attribute = driver.api().CUmemPool_attribute.CU_MEMPOOL_ATTR_USED_MEM_CURRENT
    with device.active():
        return int(driver.call("cuMemPoolGetAttribute", memory._pool(device), attribute))


@pytest.mark.parametrize("is_lent", [False, True])
def test_results_and_scratch_go_back_to_the_pool(is_lent, gpu):
    x, w = (dnn.to_device(np.ones(s, "f4"), gpu) for s in [(4, 16, 128, 128), (16, 16, 3, 3)])

    def step():
        y, backward = dnn.vjp(dnn.conv, x, w, padding=1, padding_mode="reflect", activation="gelu")
        backward(y)
        return y.__dlpack__() if is_lent else y

    kept = step()
    before = _used(gpu)
    assert before >= 2 * x.nbytes
    for _ in range(20):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(step).result()
    del kept
    assert _used(gpu) < before
