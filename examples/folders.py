"""A folder of photos with a sub-folder for each class, as arrays to train on."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from importlib.resources import files
from itertools import product
from pathlib import Path
from tempfile import TemporaryFile
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ImageOps
from tqdm import tqdm

if __package__:
    from examples.photos import PhotoError, read_photo
else:  # a script sees its own folder, not the one above
    from photos import PhotoError, read_photo

# Pillow does not read all of these, but then the user should hear that a photo was left out.
SUFFIXES = "avif bmp dng gif heic heif jfif jp2 jpe jpeg jpg jxl pbm pgm png ppm tif tiff webp"
# Archives from macOS and Synology's file servers keep thumbnails of the photos in these.
THUMBNAILS = ("__MACOSX", "@eaDir")
SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}
SAMPLES = {
    "astronaut": "astronaut.png",
    "cat": "chelsea.png",
    "coffee": "coffee.png",
    "galaxies": "hubble_deep_field.jpg",
    "motorcycle": "motorcycle_left.png",
    "retina": "retina.jpg",
    "rocket": "rocket.jpg",
    "tissue": "ihc.png",
}


class FolderError(Exception):
    """The message names the folder and what it lacks."""


class Photos(NamedTuple):
    pixels: NDArray[np.uint8]
    """(photos, side, side, 3), in a file, of which only the rows that are in use take memory."""
    labels: NDArray[np.int64]
    classes: list[str]


def read_folder(folder: Path, side: int, white: float | None, scratch: Path) -> Photos:
    """Scale and crop each photo to a square. One that cannot be read is named and left out.

    So is a copy of another in its class, or one might be held out and the other trained on.
    The squares go into a temporary file in the folder `scratch`.
    """
    found = {}
    for path in sorted(folder.iterdir()):
        if path.is_dir() and _is_shown(path.name):
            if photos := _photos_in(path):
                found[path] = photos
            else:
                _warn(f"{path}: it holds no photo")
    if found and {path.name.lower() for path in found} <= SPLITS:
        raise FolderError(
            f"{folder}: its sub-folders ({', '.join(path.name for path in found)}) are parts of a "
            "data set and not classes; pass the one to train on"
        )
    if len(found) < 2:
        raise FolderError(
            f"{folder}: needs a sub-folder of photos for each of 2 or more classes; "
            f"it has {f'only {next(iter(found)).name}' if found else 'none'}"
        )
    for path, photos in found.items():
        _refuse_few(path, len(photos))

    def square(path: Path) -> bytes:
        try:
            return ImageOps.fit(read_photo(path, white, 2 * side), (side, side)).tobytes()
        except PhotoError as error:
            _warn(str(error))
            return b""

    counts, total = [], sum(map(len, found.values()))
    with (
        TemporaryFile(dir=scratch) as file,
        ThreadPoolExecutor() as pool,
        tqdm(total=total, desc="reading", unit="photo") as bar,
    ):
        for path, photos in found.items():
            kept: dict[bytes, Path] = {}
            for photo, content in zip(photos, pool.map(square, photos), strict=True):
                if (digest := sha256(content).digest()) in kept:
                    _warn(f"{photo}: it is a copy of {kept[digest]}")
                elif file.write(content):
                    kept[digest] = photo
                bar.update()
            counts.append(len(kept))
            _refuse_few(path, counts[-1])
        pixels = np.memmap(file, np.uint8, "r", shape=(sum(counts), side, side, 3))
    classes = [os.fsencode(path.name).decode(errors="replace") for path in found]
    return Photos(pixels, np.repeat(np.arange(len(counts)), counts), classes)


def write_samples(folder: Path, across: int = 8, tile: int = 48) -> Path:
    """Cut some of scikit-image's photos into tiles that do not overlap. Each photo is a class."""
    for name, file in SAMPLES.items():
        (folder / name).mkdir()
        photo = ImageOps.fit(read_photo(str(files("skimage.data") / file)), (across * tile,) * 2)
        for left, top in product(range(0, photo.width, tile), repeat=2):
            piece = photo.crop((left, top, left + tile, top + tile))
            piece.save(folder / name / f"{top}-{left}.png")
    return folder


def _photos_in(folder: Path, above: tuple[Path, ...] = ()) -> list[Path]:
    """At any depth and through links, in an order that does not depend on the file system."""
    if any(path.is_relative_to(folder.resolve()) for path in above):
        _warn(f"{folder}: it is a link to a folder above it")
        return []
    found = []
    try:
        for path in sorted(path for path in folder.iterdir() if _is_shown(path.name)):
            if path.is_dir():
                found += _photos_in(path, (*above, folder.resolve()))
            elif path.suffix[1:].lower() in SUFFIXES.split():
                found.append(path)
    except OSError as error:
        _warn(f"{folder}: {error.strerror}")
        return []
    return found


def _is_shown(name: str) -> bool:
    return not name.startswith(".") and name not in THUMBNAILS


def _warn(cause: str) -> None:
    tqdm.write(f"warning: left out {cause}", sys.stderr)


def _refuse_few(folder: Path, count: int) -> None:
    if count < 2:
        raise FolderError(
            f"{folder}: a class needs 2 photos or more, to train on and to hold out; "
            f"this one has {count}"
        )
