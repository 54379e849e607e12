"""The new process of the cold-start row: ``first_call.py anydnn|torch FOLDER``.

It times everything from the first import to a convolution's result on the host.
"""

import sys
import time
from pathlib import Path


def main(library: str, folder: Path) -> None:
    start = time.perf_counter()
    import numpy as np

    x, w, bias = np.load(folder / "operands.npz").values()
    operands = (np.moveaxis(x, -1, 1), np.moveaxis(w, -1, 1), bias)  # stored channels-last
    if library == "anydnn":
        import anydnn as dnn

        x, w, bias = (dnn.to_device(operand, "cuda") for operand in operands)
        y = dnn.to_numpy(dnn.conv(x, w, bias, padding=1, activation="relu"))
        seconds = time.perf_counter() - start
        engine = str(dnn.plan(dnn.conv, x, w, bias, padding=1, activation="relu").engine)
    else:
        import torch

        x, w, bias = (torch.from_numpy(operand).cuda() for operand in operands)
        y = torch.conv2d(x, w, bias, padding=1).relu_().cpu().numpy()
        seconds = time.perf_counter() - start
        engine = ""
    np.savez(folder / "result.npz", y=y, seconds=seconds, engine=engine)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
