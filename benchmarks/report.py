"""Results as plain data, as a JSON file and as a table."""

import json
import os
import platform
from argparse import ArgumentTypeError
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

import anydnn as dnn
from anydnn import drafts
from benchmarks.row import Outcome, Row

Results = dict[str, Any]

_PACKAGES = ("numpy", "torch", "triton", "cupy-cuda12x", "cupy-cuda13x", "nvidia-cudnn-frontend")
_PACKAGES += ("torchvision", "timm")


def start(compiled: bool) -> Results:
    """Return results that describe this machine and have no rows yet."""
    return {**machine(), "compiled": compiled, "rows": {}, "failures": {}, "skipped": {}}


def machine() -> Results:
    device = f"{platform.machine()} CPU, {os.cpu_count()} cores"
    versions = {"anydnn": dnn.__version__, "python": platform.python_version()}
    for package in _PACKAGES:
        if found := next(iter(metadata.distributions(name=package)), None):
            versions[package] = found.version
    if torch.cuda.is_available():
        device = f"{torch.cuda.get_device_name()}; {device}"
        cudnn = torch.backends.cudnn.version()
        versions["cuda"] = torch.version.cuda
        versions["cudnn"] = f"{cudnn // 10000}.{cudnn // 100 % 100}.{cudnn % 100}"
    return {"device": device, "versions": versions}


def add(results: Results, row: Row, outcome: Outcome) -> None:
    if outcome.timing:
        results["rows"][row.id] = {**asdict(outcome.timing), "target": row.target}
    if outcome.failures:
        results["failures"][row.id] = outcome.failures
    if outcome.skipped:
        results["skipped"][row.id] = outcome.skipped


def writable(text: str) -> Path:
    """The type of an option that names a file for results, so that a long run is not lost."""
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir():
        raise ArgumentTypeError(f"needs a file in a folder that exists, not {path}")
    return path


def save(results: Results, path: Path) -> None:
    """Replace the file whole, so that a run cut short leaves its finished rows readable."""
    drafts.publish(path, f"{json.dumps(results, indent=2)}\n".encode())


def markdown(results: Results) -> str:
    """Return a table that reads as well in a terminal as in the docs, with notes on its gaps."""
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    parts = [f"{results['device']}. {versions}."]
    if results["rows"]:
        header = ["Row", "Ours", "Peers", "Ratio", "Target", "Met", "Floor", "Error", "Engine"]
        lines = [_cells(name, row, results["failures"]) for name, row in results["rows"].items()]
        parts.append(_table(header, lines, text={"Row", "Peers", "Met", "Engine"}))
        parts.append(
            "Times are in microseconds. The ratio is the fastest peer's time over ours. "
            "The floor is an H100's."
        )
        if any(row.get("graphed") for row in results["rows"].values()):
            parts.append("Graphed is PyTorch in a hand-made CUDA graph; ours must be within 10%.")
        if not results["compiled"]:
            parts.append("torch.compile was left out, so ratios may be too high.")

    notes = [
        f"- FAILED {name} ({contender}): {message.splitlines()[0]}"
        for name, failures in results["failures"].items()
        for contender, message in failures.items()
    ]
    for reason in dict.fromkeys(results["skipped"].values()):
        names = [name for name, why in results["skipped"].items() if why == reason]
        notes.append(f"- Skipped, as {reason}: {', '.join(names)}")
    return "\n\n".join([*parts, "\n".join(notes)]).rstrip()


def _cells(name: str, row: dict[str, Any], failures: dict[str, Any]) -> list[str]:
    ratio = min(row["peers"].values()) / row["ours"] if row["peers"] else None
    graphed = row.get("graphed")
    peers = ", ".join(f"{peer} {_time(time)}" for peer, time in row["peers"].items())
    if (ratio is not None and ratio < row["target"]) or (graphed and row["ours"] > 1.1 * graphed):
        met = "no"
    else:  # a peer that failed might have been the fastest
        met = "?" if name in failures else "yes"
    return [
        name,
        _time(row["ours"]) + (f" (untuned {_time(row['untuned'])})" if row.get("untuned") else ""),
        f"{peers} (graphed {_time(graphed)})" if graphed else peers,
        "" if ratio is None else f"{ratio:.2f}",
        f"{row['target']:.2f}",
        met,
        "" if row["floor"] is None else f"{row['floor']:.0f}",
        f"{row['error']:.1e}",
        row["engine"],
    ]


def _time(microseconds: float) -> str:
    return f"{microseconds:.1f}" if microseconds < 100 else f"{microseconds:,.0f}"


def _table(header: list[str], lines: list[list[str]], text: set[str]) -> str:
    columns = []
    for title, *cells in zip(header, *lines, strict=True):
        width = max(map(len, (title, *cells)))
        align, rule = (str.ljust, "-") if title in text else (str.rjust, ":")
        columns.append([align(cell, width) for cell in (title, rule.rjust(width, "-"), *cells)])
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*columns, strict=True))
