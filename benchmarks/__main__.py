"""Time anydnn against its peers. A row or peer that fails gives exit status 1; a slow one, 0."""

import argparse
import json
import sys
from pathlib import Path

from benchmarks import report, runner
from benchmarks.rows import ROWS


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("ids", nargs="*", metavar="ID", help=f"default: all of {' '.join(ROWS)}")
    add(
        "--json", type=report.writable, metavar="FILE", help="write the results here after each row"
    )
    add("--no-compile", action="store_true", help="leave out torch.compile, for a quick look")
    add(
        "--markdown", type=Path, metavar="FILE", help="run nothing: print FILE's results as a table"
    )
    args = parser.parse_intermixed_args()
    if unknown := [name for name in args.ids if name not in ROWS]:
        parser.error(f"no row named {unknown[0]}; there are: {' '.join(ROWS)}")

    if args.markdown:
        try:
            print(report.markdown(json.loads(args.markdown.read_bytes())))
        except (OSError, ValueError, KeyError, TypeError) as error:
            parser.error(f"{args.markdown} is not a file written by --json: {error!r}")
        return 0

    results = report.start(compiled=not args.no_compile)
    for name, outcome in runner.run(list(dict.fromkeys(args.ids or ROWS)), not args.no_compile):
        report.add(results, ROWS[name], outcome)
        if args.json:
            report.save(results, args.json)
    print(report.markdown(results))
    return 1 if results["failures"] else 0


if __name__ == "__main__":
    sys.exit(main())
