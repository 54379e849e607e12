"""Norms, softmax and the losses."""

import math
from dataclasses import replace

from benchmarks.sweep.calls.features import feature_map, tokens
from benchmarks.sweep.case import Case, Operand, integers
from benchmarks.sweep.draw import Draw

_LOGITS = 3
"""Their standard deviation."""
# The model, the positions in an item, and classes.
_CLASSES = [
    ("ResNet", (), 1000),
    ("BERT", (128,), 30522),
    ("GPT-2", (1024,), 50257),
    ("wav2vec 2", (500,), 29),
]
_TAGS = [("DLRM", (), 1), ("RetinaNet", (1000,), 80), ("AudioSet tagger", (), 527)]
_SCORES = [("ViT", (12, 197), 197), ("GPT-2", (12, 1024), 1024), ("Swin", (192, 49), 49)]
# The model, classes and sides.
_SEGMENTS = [("DeepLab", 21, (513, 513)), ("U-Net", 2, (256, 256)), ("3-D U-Net", 14, (96, 96, 96))]


def _batch_norm(draw: Draw) -> Case:
    """Its vectors are float32 in a model of any dtype. Inference uses the running statistics."""
    model, x = feature_map(draw)
    vector, training = Operand(x.shape[1:2], dtype="float32"), draw.deal((True, True, False))
    operands = {"x": x, "scale": vector, "bias": vector}
    if not training:
        operands |= {"running_mean": vector, "running_var": replace(vector, values="positive")}
    activation = draw.deal((None, "relu", "relu", "swish", "hardswish"))
    if activation == "relu" and draw.chance(0.4):
        operands["residual"] = x
    keywords = {"training": training, "activation": activation}
    return draw.case(model, "batch_norm", operands, train=training, **keywords)


def _group_norm(draw: Draw) -> Case:
    model, x = feature_map(draw)
    operands = {"x": x} | dict.fromkeys(("scale", "bias"), Operand(x.shape[1:2]))
    if draw.deal(("group", "instance")) == "instance":
        activation = draw.choice((None, "leaky_relu"))
        return draw.case(model, "instance_norm", operands, activation=activation)
    groups, activation = math.gcd(x.shape[1], draw.choice((8, 32))), draw.choice((None, "swish"))
    return draw.case(model, "group_norm", operands, groups=groups, activation=activation)


def _layer_norm(draw: Draw) -> Case:
    model, x = tokens(draw)
    op, vector = draw.deal(("layer_norm", "layer_norm", "rms_norm")), Operand(x.shape[-1:])
    names = ("scale", "bias") if op == "layer_norm" else ("scale",)
    return draw.case(model, op, {"x": x} | dict.fromkeys(names, vector))


def _local_response_norm(draw: Draw) -> Case:
    """With the default alpha, bfloat16 could not tell the result from x."""
    model, channels, sides = draw.deal([("AlexNet", 96, (55, 55)), ("GoogLeNet", 192, (56, 56))])
    x = draw.image(channels, sides)
    return draw.case(model, "local_response_norm", {"x": x}, size=5, alpha=1.0)


def _logits(draw: Draw, rows: list[tuple[str, tuple[int, ...], int]]) -> tuple[str, Operand]:
    """With the classes on axis 1."""
    if draw.deal(("rows", "rows", "image")) == "image":
        model, classes, sides = draw.deal(_SEGMENTS)
        return model, replace(draw.image(classes, sides), scale=_LOGITS)
    model, sides, classes = draw.deal(rows)
    classes = draw.width(classes)
    return model, Operand((math.prod(draw.positions(sides, classes)), classes), scale=_LOGITS)


def _softmax(draw: Draw) -> Case:
    model, x = _logits(draw, _CLASSES + _SCORES)
    return draw.case(model, draw.deal(("softmax", "softmax", "log_softmax")), {"x": x}, axis=1)


def _cross_entropy(draw: Draw) -> Case:
    model, logits = _logits(draw, _CLASSES)
    batch, classes, *sides = logits.shape
    operands = {"logits": logits, "labels": integers((batch, *sides), classes)}
    ignored = classes - 1 if draw.chance(0.4) and classes > 2 else None
    if is_soft := draw.chance(0.25):
        ignored = None
        operands["labels"] = replace(logits, values="positive", scale=1 / classes, is_constant=True)
    if draw.chance(0.3):
        operands["weight"] = Operand((classes,), "positive", is_constant=True)
    # To smooth weighted classes PyTorch waits for the GPU, so no CUDA graph could time it.
    smoothing = draw.choice((0.0, 0.1)) if is_soft or "weight" not in operands else 0.0
    keywords = {"ignore_index": ignored, "label_smoothing": smoothing}
    return draw.case(model, "cross_entropy", operands, **keywords)


def _binary_cross_entropy(draw: Draw) -> Case:
    model, logits = _logits(draw, _TAGS)
    target = replace(logits, values="integers", scale=2, is_constant=True)
    operands = {"logits": logits, "target": target}
    if draw.chance(0.4):
        shape = (logits.shape[1], *[1] * (len(logits.shape) - 2))
        operands["pos_weight"] = Operand(shape, "positive", is_constant=True)
    return draw.case(model, "binary_cross_entropy", operands)


def _regression(draw: Draw) -> Case:
    images = [("diffusion U-Net", 4, (64, 64)), ("denoiser", 3, (256, 256)), ("TTS", 80, (800,))]
    model, channels, sides = draw.deal(images)
    x = draw.image(channels, sides)
    op = draw.choice(("mse_loss", "l1_loss"))
    return draw.case(model, op, {"x": x, "target": replace(x, is_constant=True)})


def _ctc_loss(draw: Draw) -> Case:
    """PyTorch has it only in float32. The last class is the blank."""
    model, steps, classes = draw.deal([("wav2vec 2", 500, 29), ("Conformer", 250, 1025)])
    batch, steps = draw.positions((steps,), max(classes, steps), least=16)
    operands = {
        "log_probs": Operand((steps, batch, classes), "log_probs"),
        "targets": integers((batch, steps // 4), classes - 1),
    }
    shortest = draw.uniform(0.5, 1)
    inputs = tuple(round(steps * shortest ** (item / batch)) for item in range(batch))
    lengths = {"input_lengths": inputs, "target_lengths": tuple(n // 4 for n in inputs)}
    return draw.case(model, "ctc_loss", operands, dtypes=["float32"], blank=classes - 1, **lengths)


def _loss(draw: Draw) -> Case:
    kinds = [_cross_entropy] * 4 + [_regression] * 2 + [_binary_cross_entropy, _ctc_loss]
    return draw.deal(kinds)(draw)


FAMILIES = {
    "batch-norm": (_batch_norm, 14),
    "group-norm": (_group_norm, 12),
    "layer-norm": (_layer_norm, 12),
    "lrn": (_local_response_norm, 3),
    "softmax": (_softmax, 12),
    "loss": (_loss, 14),
}
