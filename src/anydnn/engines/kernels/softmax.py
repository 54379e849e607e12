"""Softmax, on softmax.cu."""

from anydnn.engines.engine import Kernel, Target, solves
from anydnn.engines.kernels.launches import Launch, assemble
from anydnn.engines.kernels.teams import Teams
from anydnn.problems.softmax import Softmax, SoftmaxBackward


@solves(Softmax, SoftmaxBackward, name="teams", blends=True)
def _softmax(problem: Softmax | SoftmaxBackward, target: Target) -> Kernel:
    tensors = list(problem.tensors.values())
    teams = Teams.of(tensors, problem.axes, target.device)
    launch = Launch(
        "softmax.softmax" if isinstance(problem, Softmax) else "softmax.softmax_backward",
        (tensors[0].dtype, problem.log, tensors[-1].blend, *teams.template),
        tensors,
        teams.walks,
        (teams.blocks,),
        teams.block,
    )
    return assemble(problem, target, launch)
