"""Photos of more than 8 bits, written by other programs than the Pillow that reads them."""

import struct
import zlib

import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image, features
from skimage import data

from examples.photos import PhotoError, read_photo

CAT = data.chelsea()[100:140, 150:200].astype(np.int64)
GREY = CAT[..., :1]


def png(path, levels, **chunks):
    """16 bits a channel, each byte stored as its difference from the pixel to its left."""
    height, width, channels = levels.shape
    kind = {1: 0, 2: 4, 3: 2, 4: 6}[channels]
    pixels = np.ascontiguousarray(levels, ">u2").view(np.uint8)
    rows = np.diff(pixels, axis=1, prepend=np.uint8(0)).reshape(height, -1)
    header = struct.pack(">2I5B", width, height, 16, kind, 0, 0, 0)
    body = zlib.compress(np.insert(rows, 0, 1, axis=1).tobytes())
    content = b"\x89PNG\r\n\x1a\n"
    for name, chunk in {"IHDR": header, **chunks, "IDAT": body, "IEND": b""}.items():
        named = name.encode() + chunk
        content += len(chunk).to_bytes(4) + named + zlib.crc32(named).to_bytes(4)
    path.write_bytes(content)
    return path


def tiff(path, levels, dtype="u2", **options):
    tifffile.imwrite(path, levels.squeeze().astype(dtype), **options)
    return path


def ppm(path, levels):
    height, width, channels = levels.shape
    header = f"P{5 if channels == 1 else 6} {width} {height} 65535\n"
    path.write_bytes(header.encode() + levels.astype(">u2").tobytes())
    return path


@pytest.fixture
def path(tmp_path):
    return tmp_path / "photo.tif"  # Pillow goes by the content


def assert_shows(path, expected, white=None):
    np.testing.assert_array_equal(read_photo(path, white), np.broadcast_to(expected, CAT.shape))


@pytest.mark.parametrize("scale", [1, 257])
@pytest.mark.parametrize("has_alpha", [False, True])
@pytest.mark.parametrize("photo", [GREY, CAT], ids=["grey", "colour"])
def test_a_16_bit_png_may_hold_8_or_16_bits(path, photo, has_alpha, scale):
    levels, expected = photo, photo.copy()
    if has_alpha:
        levels = np.dstack([photo, np.full_like(GREY, 255)])
        levels[:5, :, -1], expected[:5] = 0, 255
    assert_shows(png(path, levels * scale), expected)


@pytest.mark.parametrize("bits", [10, 12, 14])
@pytest.mark.parametrize(("write", "photo"), [(png, GREY), (png, CAT), (tiff, GREY), (ppm, GREY)])
def test_other_depths_in_16_bits_need_their_white(path, write, photo, bits):
    white = 2**bits - 1
    write(path, np.rint(photo * white / 255))
    with pytest.raises(PhotoError, match=r"values run from \d+ to \d+, .* --white"):
        read_photo(path)
    assert_shows(path, photo, white)


@pytest.mark.parametrize("write", [tiff, ppm])
def test_16_bit_colours_that_pillow_would_read_as_black_are_refused(path, write):
    assert_shows(write(path, CAT * 257), CAT)
    for scale in 1, 16:
        with pytest.raises(PhotoError, match="only a part of their 16 bits"):
            read_photo(write(path, CAT * scale))


@pytest.mark.parametrize(
    ("dtype", "scale"), [("f4", 1 / 255), ("f4", 1), ("f4", 257), ("i2", 1), ("i4", 1), ("u4", 257)]
)
def test_a_grey_tiff_may_have_any_usual_type_and_range(path, dtype, scale):
    assert_shows(tiff(path, GREY * scale, dtype), GREY)


@pytest.mark.parametrize(
    ("levels", "cause"),
    [
        (GREY * 0.99, "unclear which is white"),
        (GREY / 65535, "unclear which is white"),
        (GREY - 128, "values run from -"),
        (np.where(GREY > 100, np.nan, 0.5), "NaN"),
        (CAT / 255, "colours in floats"),
    ],
    ids=["bright", "dark", "signed", "NaN", "colour"],
)
def test_floats_that_cannot_be_read_for_sure_are_refused(path, levels, cause):
    photometric = "rgb" if levels.shape[-1] == 3 else None
    with pytest.raises(PhotoError, match=cause):
        read_photo(tiff(path, levels, "f4", photometric=photometric))


def test_a_tiff_may_say_that_zero_is_white(path):
    assert_shows(tiff(path, (255 - GREY) * 257, photometric="miniswhite"), GREY)


@pytest.mark.parametrize("photo", [GREY, CAT], ids=["grey", "colour"])
def test_a_deep_png_is_turned_upright_and_its_transparent_colour_is_white(path, photo):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    chunks = {"eXIf": exif.tobytes()[6:], "tRNS": photo[0, 0].astype(">u2").tobytes()}
    expected = np.where((photo == photo[0, 0]).all(-1, keepdims=True), 255, photo)
    assert_shows(png(path, np.rot90(photo), **chunks), expected)


@pytest.mark.parametrize(("dtype", "scale"), [("u1", 1), ("u2", 257)])
def test_an_uncompressed_tiff_is_turned_upright(path, dtype, scale):
    turned = [(ExifTags.Base.Orientation, "H", 1, 6)]
    assert_shows(tiff(path, np.rot90(GREY) * scale, dtype, extratags=turned), GREY)


@pytest.mark.skipif("avif" not in features.get_supported_modules(), reason="needs Pillow's AVIF")
def test_a_damaged_avif_is_named(path):
    Image.fromarray(CAT.astype(np.uint8)).save(path, "AVIF")
    path.write_bytes(path.read_bytes().replace(b"av01", b"av00"))
    with pytest.raises(PhotoError, match=path.name):
        read_photo(path)
