"""Matrix products."""

from torch.nn import functional

import anydnn as dnn
from benchmarks.op import Op

ROWS = [
    Op(
        dnn.dense,
        {"activation": "gelu"},
        {"x": (8192, 1024), "w": (4096, 1024), "bias": (4096,)},
        lambda x, w, bias: functional.gelu(functional.linear(x, w, bias)),
    ).row("dense", 1.1),
]
