"""The losses."""

import anydnn as dnn
from tests.conformance.op_db.entries import entry


@entry("nn.functional.cross_entropy")
def cross_entropy(logits, labels, ignore_index=-100, **keywords):
    return dnn.cross_entropy(logits, labels, ignore_index=ignore_index, **keywords)


@entry("nn.functional.binary_cross_entropy_with_logits")
def binary_cross_entropy(logits, target, **keywords):
    return dnn.binary_cross_entropy(logits, target, **keywords)


@entry("nn.functional.l1_loss")
def l1_loss(x, target, reduction="mean"):
    return dnn.l1_loss(x, target, reduction=reduction)


@entry("nn.functional.mse_loss")
def mse_loss(x, target, reduction="mean"):
    return dnn.mse_loss(x, target, reduction=reduction)
