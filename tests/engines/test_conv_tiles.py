"""Our convolutions for few channels to a group, against PyTorch in float64."""

import pytest

import anydnn as dnn
from tests import formulas
from tests.cases import filters
from tests.reference import check
from tests.samples import DTYPES, channels_last, flipped, misaligned, random, row_major, sliced

HALF, BRAIN, SINGLE, DOUBLE = DTYPES
TILED = "kernels:tiled"

# The input's shape, the filter's, their dtype and form, and the keywords.
CASES = {
    "image": ((2, 1, 19, 24), (1, 1, 9, 9), SINGLE, row_major, {"padding": 4}),
    "odd image": ((1, 1, 37, 131), (1, 1, 4, 3), DOUBLE, row_major, {"padding": "same"}),
    "long filter": ((3, 1, 1000), (2, 1, 131), SINGLE, row_major, {"padding": "full", "flip": True}),
    "volume": ((1, 2, 7, 9, 12), (3, 2, 3, 5, 3), HALF, row_major, {"padding": [1, (0, 3), 2]}),
    "planes": ((3, 5, 7, 7), (5, 1, 3, 3), BRAIN, misaligned, {"groups": 5, "padding": 1}),
    "strides": ((2, 2, 17, 32), (2, 2, 5, 4), SINGLE, row_major, {"stride": (3, 2), "padding": 5}),
    "dilation": ((1, 1, 30, 64), (1, 1, 3, 4), SINGLE, flipped, {"dilation": (2, 9), "stride": 2}),
    "depthwise": ((2, 70, 9, 10), (70, 1, 7, 7), BRAIN, channels_last, {"groups": 70, "padding": 3}),
    "halving": ((2, 24, 13, 10), (24, 1, 3, 3), HALF, channels_last, {"groups": 24, "stride": 2}),
    "groups": ((2, 12, 6, 7), (24, 2, 1, 3), DOUBLE, channels_last, {"groups": 6}),
    "first layer": ((2, 3, 14, 15), (20, 3, 3, 3), SINGLE, channels_last, {"stride": 2}),
    "gaps": ((2, 3, 40), (3, 1, 5), SINGLE, sliced, {"groups": 3, "dilation": 2}),
}  # fmt: skip


@pytest.mark.parametrize("case", CASES)
def test_values_and_both_gradients(case, gpu):
    x, w, dtype, form, keywords = CASES[case]
    arrays = {"x": form(random(x, dtype)), "w": form(filters(w, dtype))}
    check(dnn.conv, formulas.conv, arrays, on=[(gpu, TILED)], **keywords)
