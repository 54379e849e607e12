"""What the sweep found: for each call, for each family and overall."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from statistics import geometric_mean
from typing import Any

WORST, MEAN = 1 / 1.1, 1.5
"""The least ratio that any call should have, and the least geometric mean of all."""
WORST_AGAINST_BEST = 0.85
"""The least ratio of an attention to the fastest of PyTorch's back ends."""
HEADER = " ratio      ours     eager  id: call [forward engines; backward engines]"


@dataclass
class Result:
    """Times are in microseconds. The error is ours, relative to float64."""

    id: str
    family: str
    model: str
    call: str
    engine: str | None = None
    error: float | None = None
    ours: float | None = None
    eager: float | None = None
    failure: str | None = None
    skipped: str | None = None
    """Why a call that passed its check has no peer."""
    backends: dict[str, float] = field(default_factory=dict)
    """For attention, the time of each of PyTorch's back ends that takes the call."""

    @property
    def ratio(self) -> float | None:
        return self.eager / self.ours if self.eager and self.ours else None

    @property
    def best_ratio(self) -> float | None:
        """Against the fastest of `backends` and the default."""
        if not (self.backends and self.ratio):
            return None
        return min(self.eager, *self.backends.values()) / self.ours

    def __str__(self) -> str:
        call = f"{self.id}: {self.call} [{self.engine}]"
        if self.best_ratio:
            times = self.backends | {"default": self.eager}
            call += f" {self.best_ratio:.2f} against the best, {min(times, key=times.get)}"
        if self.ratio:
            return f"{self.ratio:6.2f} {self.ours:9.1f} {self.eager:9.1f}  {call}"
        word, why = ("FAILED", self.failure) if self.failure else ("no peer", self.skipped)
        return f"{word:26}  {call}: {why.splitlines()[0]}"


def figures(results: Sequence[Result]) -> dict[str, dict[str, Any]]:
    """By family, and then under "all"."""
    families = {r.family: [o for o in results if o.family == r.family] for r in results}
    return {name: _figures(own) for name, own in (families | {"all": results}).items()}


def _figures(results: Sequence[Result]) -> dict[str, Any]:
    timed = [result for result in results if result.ratio]
    worst = min(timed, key=lambda result: result.ratio, default=None)
    best = [result.best_ratio for result in timed if result.backends]
    return {
        "calls": len(results),
        "timed": len(timed),
        "failed": sum(bool(result.failure) for result in results),
        "geometric_mean": geometric_mean(result.ratio for result in timed) if timed else None,
        "worst": worst and worst.ratio,
        "worst_call": worst and worst.id,
        "worst_engine": worst and worst.engine,
        "geometric_mean_against_best": geometric_mean(best) if best else None,
        "worst_against_best": min(best, default=None),
    }


def record(results: Sequence[Result]) -> dict[str, Any]:
    calls = [asdict(r) | {"ratio": r.ratio, "best_ratio": r.best_ratio} for r in results]
    return {"families": figures(results), "calls": calls}


def summary(results: Sequence[Result]) -> str:
    slow = sorted((r for r in results if r.ratio and r.ratio < WORST), key=lambda r: r.ratio)
    lines = [f"{len(slow)} calls are over 10% slower than PyTorch:", *map(str, slow)]
    lines += [str(result) for result in results if not result.ratio]
    lines += ["", "family       calls  timed  failed    mean   worst"]
    for name, own in figures(results).items():
        line = f"{name:12} {own['calls']:5} {own['timed']:6} {own['failed']:7}"
        if own["timed"]:
            line += f" {own['geometric_mean']:7.2f} {own['worst']:7.2f}"
            line += f"  {own['worst_call']} [{own['worst_engine']}]"
        lines.append(line)
    whole = _figures(results)
    if worst := whole["worst_against_best"]:
        mean = whole["geometric_mean_against_best"]
        lines += [
            "",
            f"Attention against PyTorch's best back end: mean {mean:.2f}, worst {worst:.2f}",
        ]
        lines += [str(r) for r in results if r.best_ratio and r.best_ratio < WORST_AGAINST_BEST]
    return "\n".join(lines)


def meets_the_bar(results: Sequence[Result]) -> bool:
    whole = _figures(results)
    if not whole["timed"] or (whole["worst_against_best"] or 1) < WORST_AGAINST_BEST:
        return False
    return whole["worst"] >= WORST and whole["geometric_mean"] >= MEAN
