"""One float32 training pass of a recurrent network, with the checksums of NVIDIA's RNN sample.

Inputs, states, incoming gradients and biases are 1, and each matrix is filled with 1 over its
size. GFLOPS count every matrix as hidden by hidden, as the sample does.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

import anydnn as dnn

MATRICES = {"relu": 2, "tanh": 2, "lstm": 8, "gru": 6}
SEED = 1337


@dataclass(frozen=True)
class Sample:
    length: int = 20
    layers: int = 2
    hidden: int = 512
    input: int = 512
    batch: int = 64
    dropout: float = 0.0
    bidirectional: bool = False
    cell: Any = "lstm"
    device: str = "cpu"

    @property
    def sweeps(self) -> int:
        return self.layers * (1 + self.bidirectional)

    @property
    def flop(self) -> int:
        """Of each phase."""
        return 2 * MATRICES[self.cell] * self.sweeps * self.hidden**2 * self.length * self.batch

    def operands(self) -> tuple[dict[str, Any], tuple[Any, ...]]:
        """The arguments of `rnn`, and the gradients of its results."""
        weights = dnn.RNNWeights(
            self.cell, self.input, self.hidden, layers=self.layers, bidirectional=self.bidirectional
        )
        for layer in range(self.sweeps):
            for index in range(MATRICES[self.cell]):
                matrix = weights.matrix(layer, index)
                matrix[...], weights.bias(layer, index)[...] = 1 / matrix.size, 1

        def ones(rows: int, width: int) -> Any:
            return dnn.to_device(np.ones((rows, self.batch, width), np.float32), self.device)

        h = ones(self.sweeps, self.hidden)
        c = h if self.cell == "lstm" else None
        arguments = {"x": ones(self.length, self.input), "weights": weights.to(self.device)}
        arguments |= {"h0": h, "c0": c, "dropout": self.dropout, "rng": SEED}
        return arguments, (ones(self.length, self.hidden * (1 + self.bidirectional)), h, c)

    def checksums(self) -> dict[str, float]:
        arguments, dys = self.operands()
        (y, h, c), backward = dnn.vjp(dnn.rnn, **arguments)
        gradients = backward(dys)
        arrays = {"y": y, "hy": h, "cy": c, "dx": gradients["x"], "dhx": gradients["h0"]}
        arrays |= {"dcx": gradients.get("c0"), "dw": gradients["weights"].flat}
        present = {name: dnn.to_numpy(a) for name, a in arrays.items() if a is not None}
        return {name: float(a.sum(dtype=np.float64)) for name, a in present.items()}

    def seconds(self) -> dict[str, float]:
        """Wall times. That of the weights is what their gradient adds to the backward pass."""
        arguments, dys = self.operands()
        data = [name for name in ("x", "h0", "c0") if arguments[name] is not None]
        _, backward = dnn.vjp(dnn.rnn, **arguments)
        _, backward_data = dnn.vjp(dnn.rnn, wrt=data, **arguments)
        forward = _median(lambda: dnn.vjp(dnn.rnn, **arguments)[0][1])
        part, whole = _median(lambda: backward_data(dys)["x"]), _median(lambda: backward(dys)["x"])
        return {"forward": forward, "backward data": part, "backward weights": whole - part}


def _median(run: Callable[[], Any]) -> float:
    times = []
    for _ in range(9):
        start = time.perf_counter()
        dnn.to_numpy(run()[:1, :1, :1])  # waits for the device
        times.append(time.perf_counter() - start)
    return statistics.median(times[4:])


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"must be a positive integer; got {text!r}")
    return int(text)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.rnn",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    sizes = {
        "length": "steps in each sequence",
        "layers": "layers in each direction",
        "hidden": "size of the state",
        "input": "size of the input",
        "batch": "sequences",
    }
    for name, meaning in sizes.items():
        add(f"--{name}", type=_positive, default=getattr(Sample, name), help=meaning)
    add("--dropout", type=float, default=0.0, help="probability, between layers")
    add("--bidirectional", action="store_true", help="run in both directions")
    add("--cell", choices=MATRICES, default="lstm", help="kind of cell")
    add("--device", default=dnn.devices()[:2][-1], help="cpu, cuda or cuda:N")
    sample = Sample(**vars(parser.parse_args(argv)))
    try:
        seconds, checksums = sample.seconds(), sample.checksums()
    except dnn.Error as error:
        parser.error(str(error))
    for phase, taken in seconds.items():
        rate = f"{sample.flop / taken / 1e9:10.1f} GFLOPS" if taken > 0 else "  within the noise"
        print(f"{phase:<16} {taken * 1e3:10.3f} ms {rate}")
    for name, total in checksums.items():
        print(f"{name + ' checksum':<16} {total:13.6e}")


if __name__ == "__main__":
    main()
