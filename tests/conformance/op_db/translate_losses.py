"""The losses."""

import anydnn as dnn
from tests.conformance.op_db.entries import entry


@entry("nn.functional.mse_loss")
def mse_loss(x, target, reduction="mean"):
    return dnn.mse_loss(x, target, reduction=reduction)
