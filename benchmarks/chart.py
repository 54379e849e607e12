"""Draw each row's untuned ratio, from the JSON that `python -m benchmarks` writes."""

import argparse
import json
from pathlib import Path
from typing import Any

from matplotlib import rc_context, ticker
from matplotlib.figure import Figure

FASTER, SLOWER, INK = "#2a7f62", "#c2571a", "#222222"


def draw(results: dict[str, Any]) -> Figure:
    rows = {name: row for name, row in results["rows"].items() if row["peers"]}
    ratios = [
        min(row["peers"].values()) / (row.get("untuned") or row["ours"]) for row in rows.values()
    ]
    colours = [FASTER if ratio >= 1 else SLOWER for ratio in ratios]

    figure = Figure((7.5, 1.2 + 0.24 * len(rows)), layout="constrained")
    axes = figure.subplots()
    axes.barh(list(rows), [ratio - 1 for ratio in ratios], 0.7, left=1, color=colours)
    for name, ratio in zip(rows, ratios, strict=True):
        axes.text(1.04 * max(ratio, 1), name, f"{ratio:.2f}", va="center", size=8, color=INK)
    axes.axvline(1, color=INK, linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
    axes.set_xlim(0.85 * min(*ratios, 1), 1.6 * max(*ratios, 1))
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.set_xlabel("Times faster than the fastest peer")
    axes.set_title(results["device"].partition(";")[0], loc="left", size=10)
    axes.tick_params(axis="y", length=0, labelsize=9)
    axes.spines[["top", "right", "left"]].set_visible(False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("results", type=Path, help="a file written by --json")
    parser.add_argument("picture", type=Path, help="such as speed.svg")
    args = parser.parse_args()
    try:
        figure = draw(json.loads(args.results.read_bytes()))
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"{args.results} is not a file written by --json: {error!r}")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "anydnn"}):
        figure.savefig(args.picture, metadata={"Date": None})


if __name__ == "__main__":
    main()
