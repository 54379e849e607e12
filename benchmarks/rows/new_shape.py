"""The wall time of a convolution's first call on an image size, which has to be planned."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from random import Random

import torch
from torch import Tensor
from torch.nn import functional

import anydnn as dnn
from benchmarks.accuracy import TOLERANCE, check
from benchmarks.op import random_tensor
from benchmarks.row import Outcome, Row, Timing
from benchmarks.timing import medians, queued

DTYPE, ROUNDS, WARM_UP = torch.bfloat16, 41, 10


@dataclass(frozen=True)
class NewShape:
    """Both sides meet the same sizes, and neither is tuned.

    A check beforehand would make the size a known one, so each result is checked afterwards.
    """

    batch: int
    channels: int
    sides: range
    device: str = "cuda"

    def measure(self, outcome: Outcome, compiled: bool) -> Timing:
        torch.manual_seed(0)
        tensor = partial(random_tensor, dtype=DTYPE, device=self.device, channels_last=True)
        w = tensor((self.channels, self.channels, 3, 3), scale=(9 * self.channels) ** -0.5)
        sizes = Random(0).sample(list(product(self.sides, repeat=2)), WARM_UP + ROUNDS)
        images = [tensor((self.batch, self.channels, *size)) for size in sizes]
        # The allocator keeps this block, so that neither side waits for the driver's.
        torch.empty(4 * sum(x.nbytes for x in images), dtype=torch.uint8, device=self.device)
        results: dict[str, list[Tensor]] = {"ours": [], "eager": []}

        def advance(name: str, conv: Callable[..., Tensor], rest: Iterator[Tensor]) -> None:
            results[name].append(conv(next(rest), w, padding=1))

        samplers = {
            name: queued(partial(advance, name, conv, iter(images)), 1)
            for name, conv in (("ours", dnn.conv), ("eager", functional.conv2d))
        }
        with torch.backends.cudnn.flags(enabled=True, benchmark=False):
            times = medians(samplers, ROUNDS, WARM_UP)
            expected = (functional.conv2d(x.double(), w.double(), padding=1) for x in images)
            pairs = zip(results["ours"], expected, strict=True)
            error = max(check("y", *pair, TOLERANCE[DTYPE]) for pair in pairs)
        engines = {dnn.plan(dnn.conv, x, w, padding=1).engine.partition("_")[0] for x in images}
        return Timing(times.pop("ours"), times, error, ", ".join(sorted(engines)))


ROWS = [Row("new-shape", 0.8, NewShape(8, 128, range(32, 97)).measure)]
