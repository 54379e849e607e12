"""Writes docs/conformance.md: ``python -m tests.conformance.page``."""

import textwrap
from collections import Counter, defaultdict
from pathlib import Path

import onnx

from tests.conformance import sequences, spatial, tensors  # noqa: F401 (they fill OPERATORS)
from tests.conformance.cases import OPERATORS, Excluded, cases

PATH = Path(__file__).parents[2] / "docs" / "conformance.md"
RELEASE = f"onnx {onnx.__version__} "

_HEAD = """\
# ONNX conformance

{release}generates {} single-node test cases for the {count} operators below. Through anydnn's
public functions, {} pass in full, {} pass on the outputs that anydnn returns, and none fails. The
other {} ask for something that anydnn does not offer, and are listed under their reasons.

anydnn does not run ONNX models. The cases are an independent check of its results, by ONNX's own
comparison and tolerances. The translation reshapes, transposes, mirrors and slices, renumbers the
indices of `MaxPool`, and does none of the arithmetic. A case is excluded by a rule on its
attributes and inputs, before it runs.

`pytest tests/conformance` runs the cases on each device that is present.
`python -m tests.conformance.page` runs them on the CPU and writes this page.

| Operator | Through | Cases | Pass | Pass in part | Excluded |
|---|---|--:|--:|--:|--:|
"""


def _outcome(case):
    """Its column, and the reasons for it."""
    try:
        reasons = case.check("cpu")
    except Excluded as rule:
        return "Excluded cases", {str(rule)}
    return "Outputs that are not compared" if reasons else "Pass", reasons


def render():
    titles = ("Pass", "Outputs that are not compared", "Excluded cases")
    rows, totals, listed = [], [], {title: defaultdict(list) for title in titles}
    for name, operator in sorted(OPERATORS.items()):
        counts = Counter()
        for case in cases(name):
            title, reasons = _outcome(case)
            counts[title] += 1
            for reason in sorted(reasons):
                listed[title][reason].append(case.name)
        totals.append([counts.total(), *(counts[title] for title in titles)])
        through = operator.through.replace(", ", "`, `")
        rows.append(f"| {name} | `{through}` | {' | '.join(map(str, totals[-1]))} |\n")
    head = _HEAD.format(*map(sum, zip(*totals, strict=True)), release=RELEASE, count=len(rows))
    sections = (_section(title, reasons) for title, reasons in listed.items() if reasons)
    return "".join([head, *rows, *sections])


def _section(title, reasons):
    items = (
        f"- **{reason}** ({len(names)}): {', '.join(f'`{name}`' for name in sorted(names))}"
        for reason, names in reasons.items()
    )
    lines = (textwrap.fill(item, 100, subsequent_indent="  ") + "\n" for item in items)
    return f"\n## {title}\n\n{''.join(lines)}"


if __name__ == "__main__":
    PATH.write_text(render())
