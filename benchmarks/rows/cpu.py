"""Wall time on the CPU in float32, against PyTorch on the same cores. Ours is untuned."""

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

import anydnn as dnn
import anydnn.nn
from benchmarks.accuracy import SAME_FUNCTION, TOLERANCE, WrongResultError, check
from benchmarks.cpu_timing import Case, mean_of, race
from benchmarks.models.resnet import folded, resnet18
from benchmarks.op import Op
from benchmarks.row import Outcome, Row, Timing
from benchmarks.rows.conv import layer
from benchmarks.rows.models import MOMENTUM, RATE, captured_gradients, training_step
from benchmarks.rows.rnn import Recurrent
from examples.resnet import resnet

LAYERS = {
    "3x3": layer((8, 64, 56, 56), 64, 3),
    "1x1": layer((8, 256, 56, 56), 64, 1),
    "stem": layer((8, 3, 224, 224), 64, 7, stride=2),
    "depthwise": layer((8, 96, 56, 56), 96, 3, groups=96),
}

FLIPPED_RELUS = 2e-2
"""How far a gradient of the whole model may be from float64's. PyTorch's are 1.2e-2 off."""


def passes(name: str, op: Op) -> Iterator[Case]:
    """The three passes of a layer's bare convolution, in both memory orders, each checked."""
    geometry = {key: op.keywords[key] for key in ("stride", "padding", "groups")}
    stride, padding, groups = geometry.values()

    def pytorch(index: int, x: Tensor, w: Tensor, dy: Tensor | None) -> Tensor:
        if index == 0:
            return torch.conv2d(x, w, None, stride, padding, 1, groups)
        wanted = [index == 1, index == 2, False]
        return torch.ops.aten.convolution_backward(
            dy, x, w, None, [stride] * 2, [padding] * 2, [1, 1], False, [0, 0], groups, wanted
        )[index - 1]

    torch.manual_seed(0)
    x, w = torch.randn(op.shapes["x"]), torch.randn(op.shapes["w"])
    dy = torch.randn_like(pytorch(0, x, w, None))
    references = [pytorch(index, x.double(), w.double(), dy.double()) for index in range(3)]
    for order, memory in ("first", torch.contiguous_format), ("last", torch.channels_last):
        x, w, dy = (tensor.clone(memory_format=memory) for tensor in (x, w, dy))
        calls: list[partial[Any]] = [
            partial(dnn.conv, x, w, **geometry),
            partial(dnn.conv_backward_data, dy, w, tuple(x.shape), **geometry),
            partial(dnn.conv_backward_filter, dy, x, tuple(w.shape), **geometry),
        ]
        for index, result in enumerate(("y", "dx", "dw")):
            case = f"{name} {result} channels-{order}"
            error = check(case, calls[index](), references[index], TOLERANCE[torch.float32])
            yield Case(case, calls[index], partial(pytorch, index, x, w, dy), error)


def conv(engine: str | None, outcome: Outcome, compiled: bool) -> Timing:
    """Over every layer, pass and memory order."""
    with dnn.options(engine=engine):
        cases = [case for name, op in LAYERS.items() for case in passes(name, op)]
        ours = (case.ours for case in cases)
        engines = {str(dnn.plan(f.func, *f.args, **f.keywords).engine) for f in ours}
        return mean_of(cases, ", ".join(sorted(engines)))


def _resnets() -> tuple[nn.Module, dnn.nn.Layer, Tensor]:
    """PyTorch's model, ours with the same weights, and a batch in PyTorch's faster order."""
    module = resnet18()
    x = torch.randn(8, 3, 224, 224).to(memory_format=torch.channels_last)
    torch.optim.swa_utils.update_bn([x], module)
    weights = {name: tensor.numpy() for name, tensor in module.state_dict().items()}
    model = resnet({name: array.shape for name, array in weights.items()})
    model.load_state_dict(weights)
    return module, model, x


@torch.no_grad()
def inference(outcome: Outcome, compiled: bool) -> Timing:
    module, model, x = _resnets()
    ours, eager = partial(dnn.capture(model), x.contiguous().numpy()), partial(folded(module), x)
    expected = module.double().eval()(x.double())
    check("eager's logits", eager(), expected, SAME_FUNCTION)
    error = check("logits", torch.from_numpy(ours()), expected, TOLERANCE[torch.float32])
    return race(ours, eager, error, calls=3)


def training(outcome: Outcome, compiled: bool) -> Timing:
    module, model, x = _resnets()
    exact, labels = copy.deepcopy(module).double(), torch.arange(len(x))
    expected = cross_entropy(exact(x.double()), labels)
    expected.backward()
    optimizer = dnn.nn.SGD(model, RATE, momentum=MOMENTUM)
    peer = torch.optim.SGD(module.parameters(), RATE, MOMENTUM, fused=True)
    batch = x.contiguous().numpy(), labels.numpy()
    ours = partial(dnn.capture(training_step(model, optimizer)), *batch)

    def eager() -> Tensor:
        peer.zero_grad()
        loss = cross_entropy(module(x), labels)
        loss.backward()
        peer.step()
        return loss.detach()

    gradients, loss = captured_gradients(model, *batch), ours()
    check("eager's loss", eager(), expected.detach(), SAME_FUNCTION)
    error = check("the loss", torch.from_numpy(loss), expected.detach(), TOLERANCE[torch.float32])
    for name, parameter in exact.named_parameters():
        # In the 2-norm alone: a relu that rounding flips moves single elements far.
        miss = (gradients[name] - parameter.grad).norm() / parameter.grad.norm()
        if not miss <= FLIPPED_RELUS:
            raise WrongResultError(f"d{name} is off by {miss:.2e}")
    check("the loss after a step", torch.from_numpy(ours()), eager(), FLIPPED_RELUS)
    return race(ours, eager, error, calls=1)


def recurrent(work: Recurrent, outcome: Outcome, compiled: bool) -> Timing:
    module, weights, x, dy = work.operands("cpu")
    ours, eager = partial(work.ours, weights, x, dy), partial(work.theirs, module, x, dy)
    error = work.check(module, weights, x, dy)
    check("eager's y", eager()[0], ours()[0], SAME_FUNCTION)
    return race(ours, eager, error, calls=5)


ROWS = [
    Row(id, target, measure, needs_gpu=False)
    for id, target, measure in [
        ("cpu-conv", 0.9, partial(conv, None)),
        ("cpu-conv-numpy", 0.55, partial(conv, "numpy")),
        ("cpu-resnet18", 0.85, inference),
        ("cpu-resnet18-train", 0.8, training),
        (
            "cpu-lstm-train",
            0.7,
            partial(recurrent, Recurrent("lstm", torch.float32, 50, 32, 256, 1, True)),
        ),
    ]
]
