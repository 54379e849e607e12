"""A batch norm whose statistics come from the convolution before it, which saves a pass."""

from anydnn.engines.engine import Kernel, Target, solves
from anydnn.engines.kernels.conv.implicit_gemm import with_moments
from anydnn.engines.kernels.norm.any_axes import after_partial_moments
from anydnn.engines.kernels.norm.operands import Operands, assembled
from anydnn.engines.kernels.norm.stages import Stages
from anydnn.errors import UnsupportedError
from anydnn.problems.conv_norm import ConvAndNormalize

_TINY = 2.0**-100
"""As ``Range<float>::tiny``."""


@solves(ConvAndNormalize, name="implicit_gemm")
def _conv_and_normalize(problem: ConvAndNormalize, target: Target) -> Kernel:
    if problem.formula.eps < _TINY:
        raise UnsupportedError("needs an eps that hides the squares which underflow")
    rows, conv = with_moments(problem.conv, target.device)
    partials = rows.reshape((*problem.statistics_shape, rows.shape[1]))
    assert partials
    p = Operands.of(problem).without("source", "w", "offset")
    rest = after_partial_moments(p, Stages(p, target.device), partials)
    return assembled(problem, target, [conv, *rest])
