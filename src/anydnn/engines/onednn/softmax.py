"""Softmax along the axis on which memory runs."""

import numpy as np

from anydnn.engines.engine import Kernel, Target, solves
from anydnn.engines.numpy import softmax as numpy_softmax
from anydnn.engines.onednn.api import Alg, Arg, Prop
from anydnn.engines.onednn.pipeline import Pipeline, kernel
from anydnn.engines.onednn.primitives import Layout, Primitive
from anydnn.engines.onednn.rows import as_rows
from anydnn.errors import UnsupportedError
from anydnn.problems.softmax import Softmax


@solves(Softmax, name="rows")
def softmax(problem: Softmax, target: Target) -> Kernel:
    def fill(steps: Pipeline) -> None:
        if problem.log:
            raise UnsupportedError("has a logarithm that is good to only six digits")
        x, y = as_rows(problem.axes, problem.x, problem.y)
        algorithm, layout = Alg.SOFTMAX_ACCURATE, Layout.of(x)
        primitive = Primitive(
            "softmax_forward", Prop.FORWARD_INFERENCE, algorithm, layout, layout, 1
        )
        # It gives zeros in a row that holds NaN or inf.
        steps.unless(lambda x: x.max() < np.inf, [x], numpy_softmax.softmax(problem, target))
        steps.run(primitive.optimized(), {Arg.SRC: x}, {Arg.DST: y})

    return kernel(problem, target, fill)
