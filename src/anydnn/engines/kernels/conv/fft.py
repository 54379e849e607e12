"""When a convolution goes through the FFT of ``kernels/fft``, which few layers need to import."""

from collections.abc import Iterator
from functools import partial

from anydnn.engines.correlation import wants_fft
from anydnn.engines.engine import Candidate, Rank, Target, offers
from anydnn.problems.conv import Conv, ConvBackwardData, ConvBackwardFilter, ConvPass

_WINS, _MAY_WIN = 1.5, 0.4
"""The estimated time of a direct sum over that of the FFT, above which the FFT is taken, and above
which tuning tries it. The margin is wide because a direct sum is the more accurate."""


@offers(Conv, ConvBackwardData, ConvBackwardFilter, rank=Rank.FIRST, blends=True, leads=True)
def _offer(problem: ConvPass, target: Target) -> Iterator[Candidate]:
    is_forced, device = wants_fft(problem, target.options), target.device
    from anydnn.engines.kernels.fft import costs, passes

    blocking = costs.cheapest(problem, device)
    gain = costs.direct_time(problem, target) / costs.fft_time(blocking, device)
    if is_forced or gain > _MAY_WIN:
        rank = Rank.FIRST if is_forced or gain > _WINS else Rank.SECOND
        yield Candidate("fft", partial(passes.build, problem, target, blocking), rank)
