"""Check torch.compile(backend="anydnn") on whole models, and time it against plain Inductor.

Each trial is compiled in a process of its own, many at once. When one is ready the others are
paused while it is timed. Both compilers tune their kernels on a busy GPU, and ``cudnn.benchmark``
is off, so run a close case again alone. The exit status is 1 if a trial is wrong, fails or runs
out of time.
"""

import argparse
import json
import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict
from multiprocessing.connection import Connection, wait
from typing import Any

import torch._inductor.config

from benchmarks import report
from benchmarks.backend_trial import Trial

# Those with the most kinds of layer first, and training before inference: the short trials then
# fill the cores that fall idle.
MODELS = [
    "timm:swin_tiny_patch4_window7_224",
    "torchvision:efficientnet_b0",
    "timm:mobilevit_xxs",
    "torchvision:mobilenet_v3_small",
    "timm:resnetv2_50d_gn",
    "torchvision:mobilenet_v2",
    "torchvision:convnext_tiny",
    "torchvision:regnet_y_400mf",
    "torchvision:resnext50_32x4d",
    "torchvision:resnet50",
    "torchvision:shufflenet_v2_x1_0",
    "timm:poolformer_s12",
    "timm:vit_small_patch16_224",
    "torchvision:squeezenet1_1",
    "torchvision:vgg11_bn",
    "torchvision:resnet18",
]
_PASSES = {"training": True, "inference": False}
_REFERENCES_AT_ONCE = 4
_DRAIN = 0.3
"""The seconds in which the GPU finishes what the paused processes have queued."""
_LONGEST_TIMING = 60

Result = dict[str, Any]


def _work(trial: Trial, pipe: Connection, much_memory: Any) -> None:
    # Launch sizes that were picked on a busy GPU must not reach a later run.
    torch._inductor.config.autotune_local_cache = False
    try:
        findings, measure = trial.prepare(much_memory)
        pipe.send(findings)
        pipe.recv()
        pipe.send({"times": measure()})
    except Exception as error:
        traceback.print_exc()
        pipe.send({"failure": f"{type(error).__name__}: {error}"})


def _receive(pipe: Connection, seconds: float = 0) -> Result:
    try:
        return pipe.recv() if pipe.poll(seconds) else {"failure": "it did not answer"}
    except (EOFError, OSError):
        return {"failure": "its process died"}


def _timed(pipe: Connection, others: Sequence[Any]) -> Result:
    paused = [process.pid for process in others if process.is_alive()]
    try:
        for pid in paused:
            os.kill(pid, signal.SIGSTOP)
        time.sleep(_DRAIN if paused else 0)
        with suppress(OSError):  # it has died, which `_receive` reports
            pipe.send(None)
        return _receive(pipe, _LONGEST_TIMING)
    finally:
        for pid in paused:
            os.kill(pid, signal.SIGCONT)


def run(trials: Sequence[Trial], jobs: int, seconds: float) -> Iterator[tuple[Trial, Result]]:
    """Yield each trial's result as soon as there is one."""
    context, deadline = multiprocessing.get_context("spawn"), time.monotonic() + seconds
    much_memory = context.Semaphore(_REFERENCES_AT_ONCE)
    waiting, running = list(trials), {}
    try:
        while (waiting or running) and time.monotonic() < deadline:
            while waiting and len(running) < jobs:
                trial, (pipe, theirs) = waiting.pop(0), context.Pipe()
                process = context.Process(target=_work, args=(trial, theirs, much_memory))
                process.start()
                theirs.close()
                running[pipe] = trial, process, time.monotonic()
            for pipe in wait(list(running), max(deadline - time.monotonic(), 0)):
                trial, process, start = running[pipe]
                result = _receive(pipe) | {"seconds": round(time.monotonic() - start)}
                if "failure" not in result:
                    result |= _timed(pipe, [p for _, p, _ in running.values() if p is not process])
                process.kill()
                process.join()
                del running[pipe]
                yield trial, result
    finally:
        for _, process, _ in running.values():
            process.kill()
            process.join()
    for trial in [*(trial for trial, _, _ in running.values()), *waiting]:
        yield trial, {"failure": "out of time"}


def _heading(trial: Trial) -> Result:
    fields = asdict(trial)
    fields["pass"] = "training" if fields.pop("training") else "inference"
    return fields


def _line(row: Result) -> str:
    cells = [row["model"].partition(":")[2], row["pass"], str(row["batch"])]
    if "failure" in row:
        return f"| {' | '.join(cells)} | | | | | | | {row['failure'].splitlines()[0][:100]} |"
    ours, theirs = row["times"]["ours"], row["times"]["inductor"]
    cells += [f"{row['took']} of {row['took'] + row['left']}"]
    cells += [f"{theirs / 1e3:.2f}", f"{ours / 1e3:.2f}", f"{theirs / ours:.2f}"]
    cells += [f"{max(row['errors'][who].values()):.1e}" for who in ("ours", "eager")]
    slow = "agrees, but over 3% slower" if ours > 1.03 * theirs else "agrees"
    verdict = f"WRONG in {len(row['wrong'])}: {row['wrong'][0]}" if row["wrong"] else slow
    verdict += "".join(f"; {who} ran without CUDA graphs" for who in row["ungraphed"])
    return f"| {' | '.join([*cells, verdict])} |"


def markdown(results: Result) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    rows = sorted(results["rows"], key=lambda row: (row["pass"], row["model"]))
    lines = [
        f"{results['device']}. {versions}.",
        "",
        "| Model | Pass | Batch | Layers taken | Inductor, ms | anydnn, ms | Ratio | Our error "
        "| Eager's error | Result |",
        "|---|---|--:|--:|--:|--:|--:|--:|--:|---|",
        *map(_line, rows),
        "",
        "An error is relative to float32: the largest of the outputs', gradients' and buffers'.",
    ]
    return "\n".join(lines) + "\n"


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.backend", description=__doc__)
    add = parser.add_argument
    add("models", nargs="*", metavar="MODEL", help=f"SOURCE:NAME, or a NAME out of {MODELS}")
    add(
        "--json",
        type=report.writable,
        metavar="FILE",
        help="write the results here after each trial",
    )
    add("--markdown", type=report.writable, metavar="FILE", help="and the table here")
    add("--resume", action="store_true", help="keep the trials that --json's file has finished")
    add("--only", choices=_PASSES, help="default: both passes")
    add("--seconds", type=float, default=540, help="give up on what is not done by then")
    add("--jobs", type=int, default=min(os.cpu_count() or 1, 16), help="processes at once")
    add("--batch", type=int, help="default: 64 in inference and 32 in training")
    add("--size", type=int, default=224, help="of the images")
    add("--device", default="cuda")
    add("--take", choices=("faster", "all"), default="faster", help="the backend's option")
    args = parser.parse_intermixed_args(argv)
    known = {model.partition(":")[2]: model for model in MODELS}
    models = [known.get(model, model) for model in args.models] or MODELS
    if unknown := [model for model in models if ":" not in model]:
        parser.error(f"{unknown[0]} needs its source, as in timm:{unknown[0]}")
    if args.resume and not args.json:
        parser.error("--resume needs --json")
    if args.jobs < 1:
        parser.error("--jobs must be 1 or more")
    trials = [
        Trial(
            model, trains, args.batch or (32 if trains else 64), args.size, args.device, args.take
        )
        for name, trains in _PASSES.items()
        if args.only in (None, name)
        for model in models
    ]
    # Each trial has a core to compile on.
    os.environ.update(TORCHINDUCTOR_COMPILE_THREADS="1", OMP_NUM_THREADS="1")
    results = report.machine() | {"rows": []}
    if args.resume and args.json.exists():
        earlier = json.loads(args.json.read_text())
        if (earlier["device"], earlier["versions"]) != (results["device"], results["versions"]):
            parser.error(f"{args.json} is from another machine, or other versions")
        results["rows"] = [row for row in earlier["rows"] if "failure" not in row]
    done = [{name: row[name] for name in _heading(trials[0])} for row in results["rows"]]
    for trial, result in run(
        [t for t in trials if _heading(t) not in done], args.jobs, args.seconds
    ):
        results["rows"].append(_heading(trial) | result)
        print(_line(results["rows"][-1]), file=sys.stderr, flush=True)
        if args.json:
            report.save(results, args.json)
        if args.markdown:
            args.markdown.write_text(markdown(results))
    print(markdown(results), end="")
    return int(any("failure" in row or row["wrong"] for row in results["rows"]))


if __name__ == "__main__":
    sys.exit(main())
