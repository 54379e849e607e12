"""The calls of the sweep. Each file has tables of layers from real models, and draws around them.

A slow call is a reason to change an engine, never these tables.
"""

from benchmarks.sweep.calls import conv, images, norms, products, sequences, tensors, warps
from benchmarks.sweep.case import Case
from benchmarks.sweep.draw import Budget, Draw

FAMILIES = {
    name: family
    for module in (conv, products, sequences, norms, images, tensors, warps)
    for name, family in module.FAMILIES.items()
}
"""How to draw a call of each family, and how many to draw."""


def cases(seed: int, budget: Budget) -> list[Case]:
    found = []
    for name, (make, count) in FAMILIES.items():
        draw = Draw(name, seed, budget)
        found += [make(draw) for _ in range(count)]
    return found
