"""Launch our CUDA kernels at odd sizes, forward and backward, for a sanitizer to watch.

    compute-sanitizer --tool memcheck python tools/sanitize.py [VARIANT...]

Each array is an allocation of its own, so a stray access leaves it. The kernels that the chosen
variants did not reach are listed at the end.
"""

import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

import anydnn as dnn
from anydnn import nn
from anydnn.engines.kernels import launches

sys.path.insert(0, str(Path(__file__).parents[1]))  # a script sees only its own folder
from tests import catalogue
from tests.catalogue import filters
from tests.catalogue.operands import Odd

KERNEL_NAME = re.compile(r"__global__\s+void\s+(?:__\w+__\(.*?\)\s+|[A-Z_]+\s+)*(\w+)\(")
VARIANTS = {
    "odd": ("bfloat16", 7, False),
    "packs": ("float16", 24, True),
    "wide": ("float32", 5, True),
}
"""The dtype, the number of channels, and whether they are innermost."""


def run(dtype: str, c: int, channels_last: bool) -> None:
    for op, args, kwargs in catalogue.calls("odd", Odd(dtype, c, channels_last, "cuda")):
        names = [n for n in dnn.plan(op, *args, **kwargs).candidates if n.startswith("kernels")]
        for name, deterministic in [*((name, False) for name in names), ("kernels", True)]:
            with dnn.options(engine=name, deterministic=deterministic):
                op(*args, **kwargs)
                if catalogue.RECORDS[op.__name__].peer is None:  # it has no gradient
                    continue
                with suppress(dnn.UnsupportedError):  # this candidate may save nothing
                    y, backward = dnn.vjp(op, *args, **kwargs)
                    backward(y)
    for op, args, kwargs in filters.kernels(Odd("float32", c, False, "cuda").floats):
        y, backward = dnn.vjp(op, *args, **kwargs)
        backward(y)
    x = dnn.to_device(np.full((3, c, 19, 16), 0.3, dtype), "cuda")
    with dnn.options(deterministic=True, workspace_limit=0):
        y, backward = dnn.vjp(dnn.grid_sample, x, x[..., :2])
    backward(y)
    floats = Odd(dtype, c, channels_last, "cuda").floats
    normalized = dnn.capture(lambda x, w: dnn.dense(dnn.layer_norm(x, w[0]), w))
    normalized(floats(2, 45 * c), floats(163, 45 * c))
    with dnn.options(engine=None):  # only cuDNN needs a long stride unfolded
        w = dnn.to_device(np.ones((30, c, 13, 7), dtype), "cuda")
        y, backward = dnn.vjp(dnn.conv, x, w, stride=(9, 1), padding=(12, 3))
        backward(y)
    model = nn.Dense(c, 4099).to("cuda", dtype=dtype)
    gradients = {name: dnn.multiply(p, 0.5) for name, p in model.parameters().items()}
    for accumulate in 1, 2:
        optimizer = nn.Adam(model, clip_norm=1.0, accumulate=accumulate)
        for given in gradients, {"bias": gradients["bias"]}:
            optimizer.step(given)
    nn.EMA(model, 0.5, optimizer=optimizer).update()
    dnn.to_numpy(dnn.fill(model.weight, 0))


def main() -> None:
    sources = Path(launches.__file__).parent.rglob("*.cu")
    unreached = {(s.stem, name) for s in sources for name in KERNEL_NAME.findall(s.read_text())}
    compile_kernel = launches.compile_kernel

    def noting(source: Path, expression: str, capability: int, *macros: str) -> Any:
        unreached.discard((source.stem, expression.partition("<")[0]))
        return compile_kernel(source, expression, capability, *macros)

    launches.compile_kernel = noting
    with dnn.options(engine="kernels"):
        for variant in sys.argv[1:] or VARIANTS:
            run(*VARIANTS[variant])
    print("not reached:", ", ".join(".".join(kernel) for kernel in sorted(unreached)) or "none")


if __name__ == "__main__":
    main()
