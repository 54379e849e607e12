"""Dense layers and matrix products."""

import math

from benchmarks.sweep.case import Case, Operand
from benchmarks.sweep.draw import Draw

# The model, the positions in an item, inputs, outputs and the activation.
_DENSE = [
    ("ViT", (197,), 768, 2304, None),
    ("ViT", (197,), 768, 3072, "gelu"),
    ("BERT", (128,), 3072, 768, None),
    ("BERT", (512,), 1024, 4096, "gelu"),
    ("BERT", (128,), 768, 30522, None),
    ("GPT-2", (1024,), 768, 3072, "gelu_tanh"),
    ("GPT-2", (1024,), 768, 50257, None),
    ("GPT-2, decoding", (), 1600, 6400, "gelu_tanh"),
    ("Llama, decoding", (), 4096, 11008, "swish"),
    ("ConvNeXt", (56, 56), 96, 384, "gelu"),
    ("ConvNeXt", (14, 14), 1536, 384, None),
    ("ResNet", (), 2048, 1000, None),
    ("Whisper", (1500,), 512, 512, None),
    ("wav2vec 2", (500,), 768, 29, None),
    ("NeRF", (4096,), 63, 256, "relu"),
]
# The model, the axes after the batch, and each matrix's rows, inner size and columns.
_BATCHED = [
    ("BERT's scores", (12,), 128, 64, 128),
    ("ViT's scores", (12,), 197, 64, 197),
    ("ViT's values", (12,), 197, 197, 64),
    ("GPT-2's values", (12,), 1024, 1024, 64),
    ("Swin's scores", (64, 3), 49, 32, 49),
    ("mixture of experts", (), 512, 1024, 2048),
    ("Gram matrix", (), 256, 4096, 256),
    ("PointNet", (), 1024, 3, 3),
    ("DLRM", (16,), 27, 128, 27),
]


def _dense(draw: Draw) -> Case:
    model, sides, inputs, outputs, activation = draw.deal(_DENSE)
    inputs, outputs = draw.width(inputs), draw.width(outputs)
    rows = draw.positions(sides, max(inputs, outputs), inputs * outputs)
    operands = {"x": Operand((*rows, inputs)), "w": Operand((outputs, inputs), scale=inputs**-0.5)}
    if draw.chance(0.75):
        operands["bias"] = Operand((outputs,))
    if not activation and draw.chance(0.25):
        operands["residual"] = Operand((*rows, outputs))
    return draw.case(model, "dense", operands, activation=activation)


def _matmul(draw: Draw) -> Case:
    """In half of the calls the second operand is a transposed view, as keys are."""
    model, heads, rows, inner, columns = draw.deal(_BATCHED)
    count = math.prod(heads)
    inner, columns = draw.width(inner), draw.width(columns)
    elements = count * max(inner, columns, inner * columns / rows)
    batch, rows = draw.positions((rows,), elements, count * inner * columns)
    last = len(heads) + 2
    order = (*range(last - 1), last, last - 1) if draw.chance(0.5) else None
    a = Operand((batch, *heads, rows, inner))
    b = Operand((batch, *heads, inner, columns), scale=inner**-0.5, order=order)
    return draw.case(model, "matmul", {"a": a, "b": b})


FAMILIES = {"dense": (_dense, 24), "matmul": (_matmul, 12)}
