"""Sharpen a microscope's 3-D stack by Richardson-Lucy deconvolution, on a GPU if there is one.

The iteration is that of ``skimage.restoration.richardson_lucy``, with `anydnn.signal` in the place
of ``scipy.signal``. Its convolutions go through an FFT, and `capture` fuses the rest of a step.
"""

import argparse
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray
from tqdm import trange

import anydnn as dnn
from anydnn import signal

TAPS, PHOTONS = 31, 2000

Floats = NDArray[np.float32]


def point_spread() -> Floats:
    """A wide-field microscope's: a bell that widens away from the focal plane."""
    z, y, x = np.ogrid[(slice(-(TAPS // 2), TAPS // 2 + 1),) * 3]
    variance = 2 + 0.12 * z**2
    psf = np.exp(-(x**2 + y**2) / (2 * variance) - z**2 / 50) / variance
    return (psf / psf.sum()).astype(np.float32)


def specimen(shape: Sequence[int], random: np.random.Generator) -> Floats:
    """Hollow cells and bright beads on a dim background."""
    volume = np.full(shape, 0.02, np.float32)
    grid, count = np.ogrid[tuple(map(slice, shape))], 1 + volume.size // 200_000
    for centre in random.uniform(0.2, 0.8, (min(count, 12), 3)) * shape:
        distance = np.sqrt(sum((axis - at) ** 2 for axis, at in zip(grid, centre, strict=True)))
        volume[abs(distance - random.uniform(0.15, 0.3) * min(shape)) < 1] = 0.5
    volume[*random.integers(shape, size=(20 * count, 3)).T] = 5
    return volume


@dnn.capture
def step(estimate: Any, blurred: Any, psf: Any) -> Any:
    ratio = blurred / (signal.convolve(estimate, psf, "same") + 1e-12)
    return estimate * signal.convolve(ratio, psf[::-1, ::-1, ::-1], "same")


def richardson_lucy(blurred: Floats, psf: Floats, steps: int, device: str) -> Floats:
    unit = blurred.max() or 1  # so that the 1e-12 in `step` is small in any physical units
    estimate, *given = (
        dnn.to_device(a, device) for a in (np.full_like(blurred, 0.5), blurred / unit, psf)
    )
    for _ in trange(steps, desc=f"deconvolving on {device}", unit="step"):
        estimate = step(estimate, *given)
        float(estimate[0, 0, 0])  # waits, so that the bar shows the GPU's progress
    return dnn.to_numpy(estimate) * unit


def save_picture(volumes: dict[str, Floats], path: Path) -> None:
    """The middle plane of each volume, from above and from the side."""
    depth, height, _ = next(iter(volumes.values())).shape
    figure = Figure((4 * len(volumes), 6), layout="constrained")
    panels = figure.subplots(2, len(volumes), height_ratios=(height, depth))
    for (top, side), (title, volume) in zip(panels.T, volumes.items(), strict=True):
        for panel, plane in (top, volume[depth // 2]), (side, volume[:, height // 2]):
            panel.imshow(plane, "magma", vmin=0, vmax=np.quantile(plane, 0.995))
            panel.set_axis_off()
        top.set_title(title)
    figure.savefig(path)


def read_volume(path: Path) -> Floats:
    try:
        volume = np.load(path)
    except (ValueError, EOFError):
        raise ValueError(f"{path} is not a .npy file of numbers") from None
    if not isinstance(volume, np.ndarray) or volume.ndim != 3 or volume.dtype.kind not in "iuf":
        raise ValueError(f"{path} must hold one array of real numbers with three axes")
    with np.errstate(over="ignore"):
        volume = volume.astype(np.float32)
    if not (volume.any() and np.isfinite(volume).all() and volume.min() >= 0):
        raise ValueError(
            f"{path} must hold intensities: finite in float32, not negative, not all 0"
        )
    return volume


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("stack", nargs="?", type=Path, help="a .npy volume (default: a simulated one)")
    add("--psf", type=Path, metavar="NPY", help=f"default: a simulated one, {TAPS} cells wide")
    add("--size", type=int, nargs=3, default=(64, 160, 160), help="of the simulated stack")
    add("--steps", type=int, default=50, help="default: %(default)s")
    add("--device", choices=dnn.devices(), default=dnn.devices()[-1], help="default: %(default)s")
    add("--picture", type=Path, default="deconvolve.png", metavar="PNG")
    add("--output", type=Path, metavar="NPY", help="where to save the restored volume")
    args = parser.parse_args(argv)
    for name, least in ("steps", args.steps), ("size", min(args.size)):
        if least < 1:
            parser.error(f"--{name} must be 1 or more; got {least}")
    for name, suffix in ("picture", ".png"), ("output", ".npy"):
        if (path := getattr(args, name)) and (path.suffix != suffix or not path.parent.is_dir()):
            parser.error(f"--{name} needs a {suffix} file in a folder that exists; got {path}")
    try:
        psf = read_volume(args.psf) if args.psf else point_spread()
        volumes = {"blurred": read_volume(args.stack)} if args.stack else {}
    except (OSError, ValueError) as error:
        parser.error(str(error))
    psf /= psf.sum()
    if not volumes:
        random = np.random.default_rng(0)
        sharp = specimen(args.size, random)
        photons = random.poisson(PHOTONS * signal.convolve(sharp, psf, "same").clip(0))
        volumes = {"original": sharp, "blurred": (photons / PHOTONS).astype(np.float32)}

    start = time.perf_counter()
    volumes["restored"] = richardson_lucy(volumes["blurred"], psf, args.steps, args.device)
    print(
        f"{args.steps} steps on {volumes['blurred'].shape} in {time.perf_counter() - start:.1f} s"
    )
    save_picture(volumes, args.picture)
    print(f"picture ({', '.join(volumes)}): {args.picture}")
    if args.output:
        np.save(args.output, volumes["restored"])


if __name__ == "__main__":
    try:
        main()
    except (OSError, dnn.Error) as error:
        sys.exit(f"error: {error}")
