"""Classify photos with a pretrained ResNet, on a GPU or the CPU, with no framework.

Batch norm is folded into the filters, so each layer is one `dnn.conv` with its bias, shortcut and
relu fused, and `dnn.capture` turns the whole network into one CUDA graph.
"""

import argparse
import json
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import huggingface_hub as hub
import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError
from safetensors import SafetensorError
from safetensors.numpy import load_file

import anydnn as dnn

MODELS = {"resnet18": "timm/resnet18.a1_in1k", "resnet50": "timm/resnet50.a1_in1k"}
DTYPES = {"float32": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}

# How the weights were evaluated: short side to 235, the central 224, ImageNet's statistics.
RESIZE, CROP = 235, 224
MEAN, DEVIATION = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])

Floats = NDArray[np.floating]
Tensor = Any  # a NumPy array on the CPU, a dnn.Array on a GPU


class InputError(Exception):
    """A photo, a weights file or a list of labels cannot be used."""


@dataclass(frozen=True)
class Conv:
    """A convolution with its batch norm folded in. Filters and data are channels-last."""

    w: Tensor
    bias: Tensor
    stride: int

    def __call__(self, x: Tensor, residual: Tensor = None, *, relu: bool = True) -> Tensor:
        return dnn.conv(
            x,
            self.w,
            self.bias,
            stride=self.stride,
            padding=self.w.shape[1] // 2,
            groups=x.shape[-1] // self.w.shape[-1],
            residual=residual,
            activation="relu" if relu else None,
            layout="channels_last",
        )


@dataclass(frozen=True)
class Block:
    """Two or three convolutions, and a shortcut around them that the last one adds."""

    body: Sequence[Conv]
    downsample: Conv | None

    def __call__(self, x: Tensor) -> Tensor:
        shortcut = self.downsample(x, relu=False) if self.downsample else x
        for conv in self.body[:-1]:
            x = conv(x)
        return self.body[-1](x, shortcut)


@dataclass(frozen=True)
class ResNet:
    """Maps images, (N, height, width, 3), to probabilities, (N, classes)."""

    stem: Conv
    blocks: Sequence[Block]
    w: Tensor
    bias: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        x = dnn.max_pool(self.stem(x), 3, stride=2, padding=1, layout="channels_last")
        for block in self.blocks:
            x = block(x)
        x = dnn.avg_pool(x, x.shape[1:3], layout="channels_last")
        return dnn.softmax(dnn.dense(x.reshape((x.shape[0], x.shape[3])), self.w, self.bias))


def load_resnet(path: Path, upload: Callable[[Floats], Tensor]) -> ResNet:
    """Build the ResNet that a file's tensor names describe, as timm and torchvision write them."""
    try:
        stored = load_file(path)
    except (OSError, SafetensorError, TypeError) as error:
        raise InputError(f"{path}: not a readable safetensors file ({error})") from error
    # Wrappers such as DataParallel put their own name in front of every tensor's.
    first = "layer1.0.conv1.weight"
    prefix = next((name.removesuffix(first) for name in stored if name.endswith(first)), "")
    tensors = {name.removeprefix(prefix): tensor for name, tensor in stored.items()}

    def take(name: str, rank: int = 1) -> Floats:
        if name not in tensors or tensors[name].ndim != rank:
            raise InputError(f"{path}: not a ResNet: it has no {rank}-D tensor named {name}")
        return tensors.pop(name).astype(np.float64)

    def fold(conv: str, norm: str, stride: int) -> Conv:
        w = take(f"{conv}.weight", rank=4)
        parts = [take(f"{norm}.{p}") for p in ("weight", "bias", "running_mean", "running_var")]
        if any(len(part) != len(w) for part in parts):
            raise InputError(f"{path}: {norm} does not match the {len(w)} filters of {conv}")
        scale, shift, mean, variance = parts
        scale = scale / np.sqrt(variance + 1e-5)
        w = w.transpose(0, 2, 3, 1) * scale[:, None, None, None]
        return Conv(upload(w), upload(shift - mean * scale), stride)

    def block(name: str, stride: int) -> Block:
        # The stride belongs to the first 3x3 convolution, which a bottleneck has second.
        strides = (1, stride, 1) if f"{name}.conv3.weight" in tensors else (stride, 1)
        body = [fold(f"{name}.conv{i}", f"{name}.bn{i}", s) for i, s in enumerate(strides, 1)]
        if f"{name}.downsample.0.weight" not in tensors:
            return Block(body, None)
        return Block(body, fold(f"{name}.downsample.0", f"{name}.downsample.1", stride))

    stem, blocks = fold("conv1", "bn1", stride=2), []
    for stage in (1, 2, 3, 4):
        blocks.append(block(f"layer{stage}.0", stride=1 if stage == 1 else 2))
        index = 1
        while f"layer{stage}.{index}.conv1.weight" in tensors:
            blocks.append(block(f"layer{stage}.{index}", stride=1))
            index += 1
    model = ResNet(stem, blocks, upload(take("fc.weight", rank=2)), upload(take("fc.bias")))
    if unused := sorted(name for name in tensors if not name.endswith("num_batches_tracked")):
        raise InputError(f"{path}: not a plain ResNet: it also has {unused[0]}")
    return model


def load_classifier(
    path: Path, device: str, dtype: str
) -> tuple[Callable[[Floats], NDArray[np.float32]], int]:
    """Return a function from one prepared photo to its probabilities, and how many there are."""

    def upload(array: Floats) -> Tensor:
        return dnn.to_device(array.astype(DTYPES[dtype], order="C"), device)

    model = load_resnet(path, upload)
    run = dnn.capture(model, upload(np.zeros((1, CROP, CROP, 3))))

    def classify(photo: Floats) -> NDArray[np.float32]:
        return np.array(dnn.to_numpy(run(upload(photo[None])))[0], np.float32)

    return classify, model.w.shape[0]


def to_rgb(image: Image.Image) -> Image.Image:
    """Return the picture as a viewer shows it: upright, 8-bit RGB, on white where transparent."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion would clip these at 255
        levels, white = np.asarray(image), 1 if image.mode == "F" else 65535
        if not 0 <= levels.min() <= levels.max() <= white:
            raise ValueError(f"its values do not lie between 0 and {white}")
        image = Image.fromarray(np.rint(levels * (255 / white)).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def load_photo(path: Path) -> Floats:
    """Return a photo as the network wants it: (224, 224, 3), normalised."""
    try:
        with Image.open(path) as file:
            image = to_rgb(file)
    except UnidentifiedImageError as error:
        raise InputError(f"{path}: not an image in a format that Pillow reads") from error
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', None) or error}") from error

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


def fetch(repository: str, name: str) -> Path:
    """Return a file of the Hugging Face hub, with no request if it is in the cache."""
    if isinstance(cached := hub.try_to_load_from_cache(repository, name), str):
        return Path(cached)
    try:
        # One quick request first: with no network, a download keeps retrying.
        hub.get_hf_file_metadata(hub.hf_hub_url(repository, name), timeout=5)
        return Path(hub.hf_hub_download(repository, name))
    except Exception as error:  # the types belong to whichever HTTP client the hub's version uses
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise ConnectionError(f"cannot fetch {repository}/{name} from the hub ({cause})") from error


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
            probabilities = classify(load_photo(path))
            if not np.isfinite(probabilities).all():
                raise InputError(f"{path}: {args.model} gives NaN in {args.dtype}")
        except (InputError, dnn.Error) as error:
            print(f"error: {error}", file=sys.stderr)
            status = 1
            continue
        print(f"{path if args.photos else path.stem} ({args.model}, {args.dtype}, {device})")
        for index in np.argsort(-probabilities, kind="stable")[:5]:
            print(f"  {probabilities[index]:.4f}  {index:3}  {labels[index]}".rstrip())
    return status


if __name__ == "__main__":
    sys.exit(main())
