"""Time random calls against eager PyTorch, with neither side tuned.

    python -m benchmarks.sweep [--seed N] [--json FILE] [FAMILY...]

It fails if a result is wrong, if a call is over 10% slower than PyTorch, or if the geometric mean
of the ratios is under 1.5.
"""

import argparse
import json
import os
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import geometric_mean

import torch
from torch import Tensor

import anydnn as dnn
from benchmarks.accuracy import TOLERANCE, check
from benchmarks.sweep_cases import DTYPES, FAMILIES, Case, cases
from benchmarks.timing import Replayed, medians

WORST, MEAN = 1 / 1.1, 1.5
# TF32 keeps as many bits as float16.
_TOLERANCE = {"tf32": TOLERANCE[torch.float16], "float64": 1e-12}


@dataclass(frozen=True)
class Result:
    """Times are in microseconds. The engine is the forward pass's."""

    family: str
    call: str
    engine: str
    error: float
    ours: float
    eager: float

    @property
    def ratio(self) -> float:
        return self.eager / self.ours

    def __str__(self) -> str:
        return f"{self.ratio:6.2f} {self.ours:8.1f} {self.eager:8.1f}  {self.call}  [{self.engine}]"


class Trial:
    """A case with its data. Making one plans our side, and may run in any thread."""

    def __init__(self, case: Case, arrays: Sequence[Tensor]) -> None:
        self.case, self.arrays = case, arrays
        with dnn.options(tf32=case.precision == "tf32"):
            plan = dnn.plan(case.function, *arrays, **case.keywords)
            self.engine, y = plan.engine, plan(*arrays)
            self.dy = y.normal_(generator=torch.Generator(y.device).manual_seed(1))
            self.ours()

    def ours(self) -> Sequence[Tensor]:
        return self.case.ours(self.arrays, self.dy)

    def eager(self) -> Sequence[Tensor]:
        return self.case.theirs(self.case.pytorch, self.arrays, self.dy)

    @contextmanager
    def settings(self) -> Iterator[None]:
        tf32 = self.case.precision == "tf32"
        with dnn.options(tf32=tf32), torch.backends.cudnn.flags(enabled=True, allow_tf32=tf32):
            yield

    def check(self) -> float:
        """Our largest error against float64. Outputs at a kink lose their `dy` for good.

        The reference is channels-first: on a GPU, PyTorch 2.11 gets the gradient of a padded,
        channels-last average wrong.
        """
        case, exact = self.case, [array.double().contiguous() for array in self.arrays]
        with self.settings():
            if case.ambiguous:
                self.dy.masked_fill_(case.ambiguous(self.ours()[0], case.pytorch(*exact)), 0)
            pairs = zip(
                self.ours(),
                case.theirs(case.pytorch, exact, self.dy.double().contiguous()),
                strict=True,
            )
            self.eager()
        tolerance = _TOLERANCE.get(case.precision) or TOLERANCE[DTYPES[case.precision]]
        names = ["y", *(f"d{name}" for name in case.shapes)]
        return max(
            check(f"{name} of {case}", *pair, tolerance)
            for name, pair in zip(names, pairs, strict=False)
        )

    def measure(self, error: float) -> Result:
        with self.settings():
            samplers = {"ours": Replayed(self.ours), "eager": Replayed(self.eager)}
        times = medians(samplers, rounds=21, warm_up=3)
        return Result(self.case.family, str(self.case), self.engine, error, **times)


def prepare(chosen: Sequence[Case], device: str) -> list[Trial]:
    """Most of this is compiling, which threads do side by side."""
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(Trial, chosen, (case.arrays(device) for case in chosen)))


def summary(results: Sequence[Result]) -> tuple[str, bool]:
    """The means and the worst ratio, and whether they meet the bar."""
    families = {r.family: [o.ratio for o in results if o.family == r.family] for r in results}
    ratios = families[f"all {len(results)}"] = [result.ratio for result in results]
    lines = [
        f"{name:12} geometric mean {geometric_mean(own):5.2f}, worst {min(own):5.2f}"
        for name, own in families.items()
    ]
    lines += [f"Over 10% slower: {result.call}" for result in results if result.ratio < WORST]
    return "\n".join(lines), min(ratios) >= WORST and geometric_mean(ratios) >= MEAN


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("families", nargs="*", metavar="FAMILY", help=", ".join(FAMILIES))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json", type=Path, metavar="FILE")
    arguments = parser.parse_args()
    if unknown := set(arguments.families) - FAMILIES.keys():
        parser.error(f"no family is called {min(unknown)}; choose from {', '.join(FAMILIES)}")
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")
    chosen = [c for c in cases(arguments.seed) if c.family in (arguments.families or FAMILIES)]
    print(" ratio     ours    eager  call [engine]")
    results = []
    for trial in prepare(chosen, "cuda"):
        results.append(trial.measure(trial.check()))
        print(results[-1], flush=True)
    text, is_met = summary(results)
    print(text)
    if arguments.json:
        record = {
            "device": torch.cuda.get_device_name(),
            "seed": arguments.seed,
            "calls": [asdict(result) for result in results],
        }
        arguments.json.write_text(json.dumps(record, indent=1))
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
