"""Reading a photo as people save them, for the examples that take one."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, TiffImagePlugin, UnidentifiedImageError

WHITE_HELP = "the value of white in a photo of over 8 bits, as 4095 for 12 (default: from the file)"

# Pillow keeps only the high byte of a 16-bit colour. For each such PNG, this is how to decode it
# again for the low bytes, and the channels in which they then lie.
_LOW_BYTES = {
    "RGB;16B": ("RGB;16L", [0, 1, 2]),
    "RGBA;16B": ("RGBA;16L", [0, 1, 2, 3]),
    "LA;16B": ("RGBA", [1, 1, 1, 3]),
}


class PhotoError(Exception):
    """The message names the file and the cause."""


def positive(text: str) -> float:
    """The type of ``--white``."""
    if not 0 < float(text) < np.inf:
        raise ValueError(text)
    return float(text)


def read_photo(path: Path | str, white: float | None = None, least: int = 0) -> Image.Image:
    """Return the picture as a viewer shows it: upright, 8-bit RGB, on white where transparent.

    With `least`, a JPEG is decoded faster at a smaller size, whose sides are still that long.
    """
    try:
        # Given a path, Pillow maps an uncompressed TIFF, and scrambles one that lies on its side.
        with open(path, "rb") as stream, Image.open(stream) as file:
            if least:
                file.draft(None, (least, least))
            image = _in_8_bits(file, path, white)
    except UnidentifiedImageError as error:
        is_tiff = Path(path).suffix.lower() in (".tif", ".tiff")
        hint = " (it reads no TIFF of 64 bits, or of colours in floats)" if is_tiff else ""
        raise PhotoError(f"{path}: not an image in a format that Pillow reads{hint}") from error
    except Exception as error:  # each of Pillow's decoders has its own types for a damaged file
        raise PhotoError(f"{path}: {getattr(error, 'strerror', None) or error}") from error
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _in_8_bits(file: Image.Image, path: Path | str, white: float | None) -> Image.Image:
    tags = getattr(file, "tag_v2", {})
    bits = np.max(tags.get(TiffImagePlugin.BITSPERSAMPLE, 8))
    layout = file.tile[0].args if file.format in ("PNG", "PPM") and file.tile else None
    is_cut = bits == 16 or (isinstance(layout, tuple) and layout[-1] == 65535)
    image = ImageOps.exif_transpose(file)
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion would clip these at 255
        levels = np.asarray(image)[..., None]
    elif layout in _LOW_BYTES:
        levels = np.asarray(image).astype(np.uint16) << 8 | _low_bytes(path, layout)
    elif is_cut and (white or np.asarray(image.convert("RGB")).max() < 64):
        raise ValueError(
            f"its colours may use only a part of their 16 bits, and in a {file.format} file Pillow "
            "reads just the upper 8; save it as a PNG"
        )
    else:
        return image

    colours, alpha = levels[..., :3], levels[..., 3:]
    white = white or (4095 if bits == 12 else _white(colours))
    if not np.isfinite(colours).all():
        raise ValueError("it holds NaN or infinity")
    shades = colours / white
    if tags.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == 0:  # zero is white
        shades = 1 - shades
    if alpha.size:
        cover = alpha / (white if alpha.max() <= white else 65535)
    else:
        cover = (levels != image.info.get("transparency", np.nan)).any(-1, keepdims=True)
    pixels = np.rint(255 * (shades.clip(0, 1) * cover + (1 - cover))).astype(np.uint8)
    return Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)


def _low_bytes(path: Path | str, layout: str) -> NDArray[np.uint8]:
    other, channels = _LOW_BYTES[layout]
    with Image.open(path) as file:
        file.tile = [tile._replace(args=other) for tile in file.tile]
        return np.asarray(ImageOps.exif_transpose(file))[..., channels]


def _white(levels: NDArray[np.number]) -> float:
    """Programs store 8 to 14 bits in wider numbers as they are, and the file does not say so."""
    low, high = levels.min(), levels.max()
    if levels.dtype.kind == "f" and not (high > 1 and (levels == np.rint(levels)).all()):
        white = 1
    else:
        white = 255 if high <= 255 else 65535
    # Under a quarter of white it is a very dark photo or one of fewer bits, and nobody can tell.
    if low < 0 or high > white or (white != 255 and 0 < high < white / 4):
        raise ValueError(
            f"its values run from {low:g} to {high:g}, so it is unclear which is white; say so "
            "with --white, as in --white 4095 for 12 bits"
        )
    return white
