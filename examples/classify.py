"""Classify photos with a pretrained ResNet, on a GPU or the CPU, with no framework.

On a GPU, `dnn.capture` folds batch norm into the filters, runs each layer as one `dnn.conv` with
its bias, shortcut and relu, and makes the whole network one CUDA graph.
"""

import argparse
import json
import sys
from collections.abc import Callable, Sequence
from importlib.resources import files
from pathlib import Path

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from PIL import Image
from safetensors import SafetensorError
from safetensors.numpy import load_file

import anydnn as dnn
from anydnn import nn

if __package__:
    from examples.hub import fetch
    from examples.photos import WHITE_HELP, PhotoError, positive, read_photo
    from examples.resnet import NotAResNetError, resnet
else:  # a script sees its own folder, not the one above
    from hub import fetch
    from photos import WHITE_HELP, PhotoError, positive, read_photo
    from resnet import NotAResNetError, resnet

MODELS = {"resnet18": "timm/resnet18.a1_in1k", "resnet50": "timm/resnet50.a1_in1k"}
DTYPES = {"float32": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}

# How the weights were evaluated: short side to 235, the central 224, ImageNet's statistics.
RESIZE, CROP = 235, 224
MEAN, DEVIATION = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])

Floats = NDArray[np.floating]


class InputError(Exception):
    """A weights file or a list of labels cannot be used."""


def load_resnet(path: Path) -> nn.Layer:
    """Return the ResNet that a file's tensor names describe, with its weights."""
    try:
        stored = load_file(path)
    except (OSError, SafetensorError, TypeError) as error:
        raise InputError(f"{path}: not a readable safetensors file ({error})") from error
    # Wrappers such as DataParallel put their own name in front of every tensor's.
    first = "layer1.0.conv1.weight"
    prefix = next((name.removesuffix(first) for name in stored if name.endswith(first)), "")
    tensors = {
        name.removeprefix(prefix): tensor
        for name, tensor in stored.items()
        if not name.endswith("num_batches_tracked")  # only training reads it
    }
    try:
        model = resnet({name: tensor.shape for name, tensor in tensors.items()})
    except (NotAResNetError, dnn.ArgumentError) as error:
        raise InputError(f"{path}: {error}") from error

    # load_state_dict would list every misfit; for another network, the first says enough.
    needed = {n: a for n, a in model.state_dict().items() if not n.endswith("num_batches_tracked")}
    for name, array in needed.items():
        if name not in tensors:
            raise InputError(f"{path}: not a ResNet: it has no {array.ndim}-D tensor named {name}")
        if tensors[name].shape != array.shape:
            raise InputError(
                f"{path}: {name.rpartition('.')[0]} does not match the layer before it: "
                f"{name} has shape {tensors[name].shape}, not {array.shape}"
            )
    if unused := sorted(tensors.keys() - needed.keys()):
        raise InputError(f"{path}: not a plain ResNet: it also has {unused[0]}")
    model.load_state_dict(tensors)
    return model


def load_classifier(
    path: Path, device: str, dtype: str
) -> tuple[Callable[[Floats], NDArray[np.float32]], int]:
    """Return a function from one prepared photo to its probabilities, and how many there are."""
    model = load_resnet(path).to(device, dtype=dtype)
    run = dnn.capture(lambda x: dnn.softmax(model(x)))

    def classify(photo: Floats) -> NDArray[np.float32]:
        x = dnn.to_device(photo.transpose(2, 0, 1)[None].astype(DTYPES[dtype]), device)
        return dnn.to_numpy(run(x))[0].astype(np.float32)

    return classify, model.parameters()["fc.bias"].shape[0]


def load_photo(path: Path, white: float | None = None) -> Floats:
    """Return a photo as the network wants it: (224, 224, 3), normalised."""
    image = read_photo(path, white)

    def centre(side: int) -> tuple[float, float]:
        resized = RESIZE * side // min(image.size)
        start = round((resized - CROP) / 2)
        return start * side / resized, (start + CROP) * side / resized

    # Only the part that the crop keeps is resampled, so a long, thin strip costs nothing.
    (left, right), (top, bottom) = centre(image.width), centre(image.height)
    image = image.resize((CROP, CROP), Image.Resampling.BICUBIC, (left, top, right, bottom))
    return np.asarray((np.asarray(image) / 255 - MEAN) / DEVIATION)


def sample_photos() -> list[Path]:
    return [Path(str(files("skimage.data") / name)) for name in ("chelsea.png", "coffee.png")]


def find_weights(model: str) -> Path:
    if model in MODELS:
        return fetch(MODELS[model], "model.safetensors")
    if not Path(model).is_file():
        raise InputError(f"{model}: neither a file nor one of {', '.join(MODELS)}")
    return Path(model)


def load_labels(path: Path | None, classes: int) -> list[str]:
    """Return a name for each class: from the file, else ImageNet's, else blanks and a note."""
    if path:
        try:
            labels = path.read_text(encoding="utf-8-sig").rstrip().splitlines()
        except UnicodeError as error:
            raise InputError(f"{path}: not UTF-8 text") from error
        if len(labels) != classes:
            raise InputError(f"{path}: {len(labels)} lines, but the model has {classes} classes")
        return labels
    reason = f"the model has {classes} classes, not ImageNet's 1000"
    if classes == 1000:
        try:
            names = json.loads(fetch("microsoft/resnet-50", "config.json").read_bytes())["id2label"]
            return [names[str(index)] for index in range(classes)]
        except ConnectionError as error:
            reason = str(error)
    print(f"note: class numbers only, unless you give --labels: {reason}", file=sys.stderr)
    return [""] * classes


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("photos", nargs="*", type=Path, metavar="PHOTO", help="default: two of scikit-image's")
    add("--model", default="resnet18", help="resnet18 (default), resnet50 or FILE.safetensors")
    add("--labels", type=Path, metavar="FILE", help="class names, one a line (default: ImageNet's)")
    add("--white", type=positive, metavar="VALUE", help=WHITE_HELP)
    add("--device", help="cpu, cuda, cuda:1... (default: a GPU if there is one)")
    add("--dtype", choices=DTYPES, default="float32", help="default: float32")
    return parser.parse_intermixed_args(argv)


def main(argv: Sequence[str] | None = None) -> int:
    args = parse(argv)
    try:
        device = args.device or next((name for name in dnn.devices() if name != "cpu"), "cpu")
        classify, classes = load_classifier(find_weights(args.model), device, args.dtype)
        labels = load_labels(args.labels, classes)
    except (InputError, OSError, dnn.Error) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1

    status = 0
    for path in args.photos or sample_photos():
        try:
            probabilities = classify(load_photo(path, args.white))
            if not np.isfinite(probabilities).all():
                raise InputError(f"{path}: {args.model} gives NaN in {args.dtype}")
        except (InputError, PhotoError, dnn.Error) as error:
            print(f"error: {error}", file=sys.stderr)
            status = 1
            continue
        print(f"{path if args.photos else path.stem} ({args.model}, {args.dtype}, {device})")
        for index in np.argsort(-probabilities, kind="stable")[:5]:
            print(f"  {probabilities[index]:.4f}  {index:3}  {labels[index]}".rstrip())
    return status


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="backslashreplace")  # the locale may lack a label's letters
    sys.exit(main())
