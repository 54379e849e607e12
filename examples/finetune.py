"""Fine-tune a pretrained DINOv2 on a folder of photos that has a sub-folder for each class.

The early blocks are frozen, the new head learns faster than the rest, and the gradients of several
batches add up to one step. `dnn.capture` fuses all that, on a GPU into one CUDA graph. A fifth of
each class is held out. Ctrl-C saves a checkpoint, and the same command goes on from there.
"""

import argparse
import json
import math
import signal
import sys
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Event
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, get_font
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file
from tqdm import tqdm, trange

import anydnn as dnn
from anydnn import nn

if __package__:
    from examples.dinov2 import USUAL, Classifier, DINOv2
    from examples.folders import FolderError, Photos, read_folder, write_samples
    from examples.hub import ModelError, read_config, read_file
    from examples.photos import WHITE_HELP, positive
else:  # a script sees its own folder, not the one above
    from dinov2 import USUAL, Classifier, DINOv2
    from folders import FolderError, Photos, read_folder, write_samples
    from hub import ModelError, read_config, read_file
    from photos import WHITE_HELP, positive

BATCH, ACCUMULATE, DROP_PATH, SECONDS_BETWEEN_SAVES = 8, 4, 0.1, 60
STATISTICS = 255 * np.float32([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
"""The mean and the deviation of each colour in ImageNet."""

Rows = NDArray[np.int64]


class TrainingError(Exception):
    """A run cannot start or go on."""


def load_pretrained(name: str, drop_path: float, rng: dnn.Generator) -> DINOv2:
    config = read_config(name, USUAL) | {"drop_path_rate": drop_path}
    stored = read_file(name, "model.safetensors", load_file)
    stored = {key.removeprefix("dinov2."): array for key, array in stored.items()}
    try:
        model = DINOv2(config, rng)
        model.load_state_dict({key: stored[key] for key in model.state_dict()})
    except KeyError as error:
        raise ModelError(f"{name}: not a DINOv2: it has no {error}") from error
    return model


def optimizer_for(model: Classifier, blocks: int, lr: float) -> nn.AdamW:
    """It trains the last `blocks` and what follows them."""
    model.dinov2.embeddings.freeze()
    layers = model.dinov2.encoder.layer
    layers[: max(len(layers) - blocks, 0)].freeze()
    groups = {"classifier.*": {"lr": 20 * lr}}
    groups |= {pattern: {"weight_decay": 0} for pattern in ("*.bias", "*norm*", "*.lambda1")}
    return nn.AdamW(model, lr, weight_decay=0.05, groups=groups, accumulate=ACCUMULATE, clip_norm=1)


def split(labels: Rows, rng: np.random.Generator) -> tuple[Rows, Rows]:
    """The rows to train on, and those held out: a fifth of each class, and at least one."""
    members = (rng.permutation(np.flatnonzero(labels == label)) for label in np.unique(labels))
    held_out = rng.permutation(np.concatenate([rows[::5] for rows in members]))
    return np.setdiff1d(np.arange(len(labels)), held_out), held_out


def crops(photos: Photos, rows: Rows, size: int, rng: np.random.Generator | None = None) -> Any:
    """(rows, size, size, 3) bytes: from the middle of each photo, or from a random place."""
    slack, shape = photos.pixels.shape[1] - size, (len(rows), 2)
    corners = rng.integers(slack + 1, size=shape) if rng else np.full(shape, slack // 2)
    pairs = zip(rows, corners, strict=True)
    return np.stack([photos.pixels[row, y : y + size, x : x + size] for row, (y, x) in pairs])


def logits(model: Classifier, pixels: Any, statistics: Any, training: bool = False) -> Any:
    """Of `crops`, which travel to the device as bytes."""
    x = (pixels.astype("float32") - statistics[0]) / statistics[1]
    return model(x.astype(model.classifier.weight.dtype).transpose(0, 3, 1, 2), training=training)


def captured_step(model: Classifier, optimizer: nn.AdamW, device: str) -> Callable[..., Any]:
    """A function from a batch to its loss. Every few calls, the optimizer takes a step."""
    statistics = dnn.to_device(STATISTICS, device)

    def error(model: Classifier, pixels: Any, labels: Any) -> Any:
        return dnn.cross_entropy(logits(model, pixels, statistics, training=True), labels)

    @dnn.capture
    def step(pixels: Any, labels: Any) -> Any:
        loss, gradients = dnn.value_and_grad(error)(model, pixels, labels)
        optimizer.step(gradients)
        return loss

    return step


def resume(path: Path, run: dict[str, Any], model: Classifier, optimizer: nn.AdamW) -> list[float]:
    """Load the checkpoint of this very `run`, if there is one. Return the losses so far."""
    if not path.exists():
        return []
    advice = "delete it, or name another file with --checkpoint"
    try:
        with safe_open(path, "numpy") as file:
            theirs = json.loads(file.metadata()["anydnn.extra"])["run"]
    except (OSError, SafetensorError, KeyError, TypeError, ValueError) as error:
        raise TrainingError(f"{path} is not a checkpoint of this example; {advice}") from error
    if others := [name for name in run if theirs.get(name) != run[name]]:
        raise TrainingError(f"{path} is from a run that differs in {', '.join(others)}; {advice}")
    losses = nn.load(path, model, optimizer)["losses"]
    print(f"resumed from {path} after {len(losses)} batches")
    return losses


@contextmanager
def interruption() -> Iterator[Event]:
    """Ctrl-C then only sets an event, since it might otherwise leave a step half done."""
    event = Event()
    before = signal.signal(signal.SIGINT, lambda *_: event.set())
    try:
        yield event
    finally:
        signal.signal(signal.SIGINT, before)


def train(model: Classifier, photos: Photos, rows: Rows, args: argparse.Namespace) -> list[float]:
    """Return the loss of each batch."""
    run = {f"--{name}": getattr(args, name) for name in ("size", "steps", "blocks", "lr", "seed")}
    run |= {"classes": photos.classes, "photos": checksum([photos.pixels, photos.labels])}
    run["--model"] = checksum(map(dnn.to_numpy, model.dinov2.state_dict().values()))
    optimizer = optimizer_for(model.to(args.device, dtype=args.dtype), args.blocks, args.lr)
    losses = resume(args.checkpoint, run, model, optimizer)
    step, total = captured_step(model, optimizer, args.device), args.steps * ACCUMULATE

    # A batch depends only on the seed and on its number, so a resumed run sees the same ones.
    passes = np.tile(rows, (math.ceil(total * BATCH / len(rows)), 1))
    order = np.random.default_rng(args.seed).permuted(passes, axis=1).ravel()
    bar = tqdm(desc=f"training on {args.device}", total=total, initial=len(losses), unit="batch")
    with bar, interruption() as interrupted:
        saved = time.monotonic()
        for index in range(len(losses), total):
            done = (index // ACCUMULATE + 0.5) / args.steps
            optimizer.lr = args.lr * min(10 * done, (1 + math.cos(math.pi * done)) / 2)
            chosen = order[index * BATCH :][:BATCH]
            pixels = crops(photos, chosen, args.size, np.random.default_rng([args.seed, index]))
            loss = step(*(dnn.to_device(a, args.device) for a in (pixels, photos.labels[chosen])))
            losses.append(float(loss))
            if not math.isfinite(losses[-1]):
                raise TrainingError(f"the loss has become {losses[-1]}; try a lower --lr")
            bar.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
            bar.update()
            stops = interrupted.is_set()
            if stops or len(losses) == total or time.monotonic() > saved + SECONDS_BETWEEN_SAVES:
                nn.save(args.checkpoint, model, optimizer, extra={"run": run, "losses": losses})
                saved = time.monotonic()
            if stops:
                raise KeyboardInterrupt(f"the same command goes on from {args.checkpoint}")
    return losses


def checksum(arrays: Iterable[NDArray[Any]]) -> int:
    return reduce(lambda crc, array: zlib.crc32(array, crc), arrays, 0)


def predict(model: Classifier, photos: Photos, rows: Rows, size: int, device: str) -> Rows:
    statistics, guesses = dnn.to_device(STATISTICS, device), []
    guess = dnn.capture(lambda pixels: dnn.argmax(logits(model, pixels, statistics), axis=1))
    for start in trange(0, len(rows), BATCH, desc="testing", unit="batch"):
        pixels = dnn.to_device(crops(photos, rows[start : start + BATCH], size), device)
        guesses.append(dnn.to_numpy(guess(pixels)))
    return np.concatenate(guesses)


def report(classes: Sequence[str], labels: Rows, guesses: Rows) -> None:
    """Class by class too, since a large class can hide that a small one is never recognised."""
    is_right = guesses == labels
    for label, name in enumerate(classes):
        own = is_right[labels == label]
        print(f"class {label}, {name}: {own.sum()} of {len(own)} right")
    print(f"held-out accuracy: {is_right.mean():.1%} of {len(labels)} photos")


def captions(classes: Sequence[str]) -> list[str]:
    """The names, or the number of a class whose name has letters that the picture's font lacks."""
    letters = set(map(chr, get_font(findfont(FontProperties())).get_charmap()))
    return [name[:18] if set(name) <= letters else f"class {i}" for i, name in enumerate(classes)]


def draw(losses: Sequence[float], photos: Photos, rows: Rows, guesses: Rows) -> Figure:
    """The loss curve, and some held-out photos with a few of the mistakes first."""
    figure = Figure((14, 5.5), layout="constrained")
    left, right = figure.subfigures(1, 2, width_ratios=(1, 2))
    left.suptitle("Training loss")
    curve = left.subplots(subplot_kw={"xlabel": "step", "ylabel": "cross entropy", "yscale": "log"})
    curve.plot(np.reshape(losses, (-1, ACCUMULATE)).mean(1))
    labels, names = photos.labels[rows], captions(photos.classes)
    is_right = guesses == labels
    right.suptitle(f"Held out: {is_right.sum()} of {len(rows)} right; mistakes first")
    shown = [*np.flatnonzero(~is_right)[:12], *np.flatnonzero(is_right)][:18]
    for place, index in enumerate(shown, 1):
        axes = right.add_subplot(3, 6, place, xticks=[], yticks=[])
        axes.imshow(photos.pixels[rows[index]])
        title = axes.set_title(names[guesses[index]], fontsize=10, parse_math=False)
        if not is_right[index]:
            title.set(text=f"{title.get_text()}\n(is {names[labels[index]]})", color="crimson")
    return figure


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("folder", nargs="?", type=Path, help="default: tiles cut from scikit-image's photos")
    add("--model", default="facebook/dinov2-small", help="a name on the hub, or a folder")
    add("--size", type=int, help="of a crop, in pixels (default: 224, or 84 for the tiles)")
    add("--steps", type=int, help="of 32 photos each (default: three passes, and at least 40)")
    add("--blocks", type=int, default=4, help="how many of the last ones learn (default: 4)")
    add("--lr", type=positive, default=5e-5, help="the head gets 20 times this (default: 5e-5)")
    add("--seed", type=int, default=0, help="default: %(default)s")
    add("--white", type=positive, metavar="VALUE", help=WHITE_HELP)
    add("--device", help="cpu, cuda, cuda:1... (default: a GPU if there is one)")
    add("--dtype", choices=("float32", "bfloat16"), default="float32", help="default: float32")
    add("--checkpoint", type=Path, default="finetune.safetensors", help="default: %(default)s")
    add("--picture", type=Path, default="finetune.png", metavar="PNG", help="default: %(default)s")
    args = parser.parse_args(argv)
    for name, least in ("size", 1), ("steps", 1), ("blocks", 0), ("seed", 0):
        if (given := getattr(args, name)) is not None and given < least:
            parser.error(f"--{name} must be {least} or more; got {given}")
    for name, suffix in ("checkpoint", ".safetensors"), ("picture", ".png"):
        if (path := getattr(args, name)).suffix.lower() != suffix or not path.parent.is_dir():
            parser.error(f"--{name} needs a {suffix} file in a folder that exists; got {path}")
    if args.folder and not args.folder.is_dir():
        parser.error(f"{args.folder}: no such folder")
    args.size = args.size or (224 if args.folder else 84)
    args.device = args.device or next((name for name in dnn.devices() if name != "cpu"), "cpu")
    return args


def finetune(args: argparse.Namespace) -> None:
    rng = dnn.Generator(args.seed)
    dinov2 = load_pretrained(args.model, DROP_PATH, rng)
    if args.size % dinov2.patch:
        raise TrainingError(f"--size must be a multiple of {dinov2.patch}; got {args.size}")
    if not args.folder:
        print("no folder given, so the task is to tell which photo a small tile was cut from")
    with TemporaryDirectory() as samples:
        folder = args.folder or write_samples(Path(samples))
        # The system's folder for temporary files may lie in memory, so the pixels go elsewhere.
        photos = read_folder(folder, args.size * 8 // 7, args.white, args.checkpoint.parent)
    training, held_out = split(photos.labels, np.random.default_rng(args.seed))
    print(f"{len(training)} photos to train on, in the classes {', '.join(photos.classes)}")
    args.steps = args.steps or max(40, 3 * len(training) // (BATCH * ACCUMULATE))

    model = Classifier(dinov2, len(photos.classes), rng)
    losses = train(model, photos, training, args)
    guesses = predict(model, photos, held_out, args.size, args.device)
    report(photos.classes, photos.labels[held_out], guesses)
    draw(losses, photos, held_out, guesses).savefig(args.picture)
    print(f"picture: {args.picture}\ncheckpoint: {args.checkpoint}")


def main(argv: Sequence[str] | None = None) -> int:
    args = parse(argv)
    try:
        with dnn.options(deterministic=True):  # so that a resumed run ends with the same bits
            finetune(args)
    except (FolderError, ModelError, TrainingError, OSError, dnn.Error) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt as advice:
        print("interrupted", *advice.args, sep="; ", file=sys.stderr)
        return 130
    return 0


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="backslashreplace")  # the locale may lack a class's letters
    sys.exit(main())
