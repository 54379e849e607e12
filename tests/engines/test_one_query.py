"""The kernel for attention of one query."""

from dataclasses import replace

import numpy as np
import pytest

import anydnn as dnn
from anydnn.arrays.dtypes import BFLOAT16, FLOAT16
from tests.ops.test_attention import formula, masking, operands
from tests.reference import check
from tests.samples import assert_close, on, random, values
from tools import op_table

ENGINE = "kernels:one_query"
WINDOW = {"causal": "end", "window": 1100}


@pytest.mark.parametrize(
    ("dtype", "batch", "heads", "keys", "widths", "mask", "keywords"),
    [
        (FLOAT16, 1, (12, 12), 1031, (64, 64), None, {}),
        (BFLOAT16, 3, (8, 2), 2500, (128, 72), ((3, 1, 1, 2500), bool), WINDOW),
        (FLOAT16, 70, (12, 4), 37, (40, 256), ((12, 1, 37), FLOAT16), {"scale": -0.2}),
        (np.float32, 2, (12, 4), 300, (4, 4), ((2, 12, 1, 1), np.float32), {}),
        (np.float32, 4, (2, 2), 777, (128, 128), None, {"lengths": [0, 1, 777, 65]}),
    ],
)
def test_values_match_pytorch(dtype, batch, heads, keys, widths, mask, keywords, gpu):
    arrays = operands(dtype, batch, heads, (1, keys), widths)
    arrays |= {"mask": masking(*mask)} if mask else {}
    check(dnn.attention, formula, arrays, wrt=(), **keywords, on=[(gpu, ENGINE)])


def test_only_differences_in_a_mask_count_and_only_valid_keys(gpu):
    q, k, v = operands(np.float32, 4, (2, 2), (1, 600), (32, 32)).values()
    hidden = random((4, 1, 1, 600)) < 0
    mask = np.where(hidden, np.finfo(np.float32).min, -1e9).astype(np.float32)
    mask[1], hidden[1] = np.finfo(np.float32).min, False
    weights = np.exp(values(q) @ values(k).swapaxes(2, 3) / 32**0.5)[..., :500] * ~hidden[..., :500]
    expected = weights / weights.sum(3, keepdims=True) @ values(v)[:, :, :500]
    k[:, :, 500:] = v[:, :, 500:] = mask[..., 500:] = np.nan
    *arrays, mask, lengths = on(gpu, q, k, v, mask, np.array([500, 500, 601, -1]))
    with dnn.options(engine=ENGINE):
        y = dnn.to_numpy(dnn.attention(*arrays, mask=mask, lengths=lengths))
    assert_close(y[:2], expected[:2], dtype=np.float32)
    assert np.isnan(y[2:]).all()


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("capability", "batch", "heads", "is_taken"),
    [
        (90, 1, (12, 12), True),
        (90, 1, (32, 8), False),
        (90, 1, (2, 2), False),
        (80, 1, (12, 12), False),
        (80, 32, (12, 12), True),
        (75, 1, (32, 1), True),
    ],
)
def test_it_is_taken_where_it_fills_the_gpu_and_reads_keys_once(capability, batch, heads, is_taken):
    device = replace(op_table.h100(), capability=capability)
    sizes = zip(heads, (1, 900), strict=True)
    q, k = (op_table.placeholder((batch, *size, 64), BFLOAT16, device) for size in sizes)
    with dnn.options(engine="kernels"):
        assert (dnn.plan(dnn.attention, q, k, k).engine == ENGINE) == is_taken
