"""Time seeded calls of every family of ops against eager PyTorch, with neither side tuned.

A ratio is PyTorch's time over ours. The exit status is 1 if a call fails or gives a wrong result.
On a GPU it is also 1 if a call is over 10% slower, or the geometric mean of all is under 1.5.
Attention is also timed on each of PyTorch's back ends, and must reach 0.85 of the fastest.
"""

import argparse
import os
import sys
import time

import torch

from benchmarks.report import machine, save, writable
from benchmarks.sweep import report, workers
from benchmarks.sweep.calls import FAMILIES, cases
from benchmarks.sweep.draw import BUDGETS

_MEMORY_PER_PROCESS = 4 << 30


def _processes(device: str) -> int:
    """As many as there are cores and GPU memory for. The CPU has nothing to compile."""
    if device == "cpu":
        return 1
    room = torch.cuda.get_device_properties(0).total_memory // _MEMORY_PER_PROCESS
    return max(min(os.cpu_count() or 1, room, 16), 1)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.sweep", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help=f"a call, as dense-3, or: {', '.join(FAMILIES)}")
    add("--device", choices=BUDGETS, default="cuda", help="on the CPU the calls are smaller")
    add("--seed", type=int, default=0)
    add("--json", type=writable, metavar="FILE", help="write the results here after each call")
    add("--processes", type=int, help="how many compile side by side, before any call is timed")
    args = parser.parse_intermixed_args(argv)
    drawn, names = cases(args.seed, BUDGETS[args.device]), set(args.names or FAMILIES)
    if unknown := names - FAMILIES.keys() - {case.id for case in drawn}:
        parser.error(f"nothing is called {min(unknown)}; the families are {', '.join(FAMILIES)}")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU; --device cpu needs none")
    if args.processes is not None and args.processes < 1:
        parser.error(f"--processes must be 1 or more; got {args.processes}")

    chosen = [case for case in drawn if names & {case.id, case.family}]
    head = machine() | {"ran_on": args.device, "seed": args.seed, "drawn": len(chosen)}
    print(f"{len(chosen)} calls on {head['device']}\n{report.HEADER}", flush=True)
    start, results = time.perf_counter(), []
    for result in workers.run(chosen, args.device, args.processes or _processes(args.device)):
        results.append(result)
        print(result, flush=True)
        if args.json:
            seconds = round(time.perf_counter() - start)
            save(head | {"seconds": seconds} | report.record(results), args.json)
    print(f"\n{report.summary(results)}")
    is_slow = args.device == "cuda" and not report.meets_the_bar(results)
    return int(is_slow or any(result.failure for result in results))


if __name__ == "__main__":
    sys.exit(main())
