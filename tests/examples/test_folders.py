"""Folders of photos, as people really keep them."""

import tracemalloc

import numpy as np
import pytest
from PIL import ExifTags, Image
from skimage import data

from examples.folders import FolderError, read_folder, write_samples

pytestmark = pytest.mark.cpu

CAT = Image.fromarray(data.chelsea()[:296, :448])


def fill(folder, *names):
    """Another photo for each name that ends as one, and text for any other."""
    for index, name in enumerate(names):
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".png":
            CAT.rotate(10 * index).resize((12, 9)).save(path)
        else:
            path.write_text("no photo")
    return folder


def test_photos_of_any_kind_are_read_and_stray_files_are_not(tmp_path, capsys):
    fill(tmp_path, "loose.png", ".DS_Store", ".cache/1.png", ".cache/2.png", "notes/to do.txt")
    fill(tmp_path, "a/Thumbs.db", "a/._0.JPG", "a/notes.txt", "a/.thumbnails/0.png")
    fill(tmp_path, "é/1.png", "é/2024.jpg/2.png", "é/@eaDir/1.png/small.png", "__MACOSX/a/._0.JPG")
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    CAT.resize((1344, 888)).save(tmp_path / "a/0.JPG")
    CAT.convert("CMYK").save(tmp_path / "a/1.jpeg")
    CAT.convert("RGBA").resize((224, 148)).save(tmp_path / "a/2.PNG")
    CAT.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "a/3.jpg", exif=exif)
    CAT.convert("L").save(tmp_path / "a/4.Tiff")

    pixels, labels, classes = read_folder(tmp_path, 32, None, tmp_path)
    assert (classes, labels.tolist()) == (["a", "é"], [0, 0, 0, 0, 0, 1, 1])
    middle = CAT.resize((32, 32), box=(76, 0, 372, 296))
    for found, expected in zip(pixels, [*[middle] * 4, middle.convert("L")], strict=False):
        assert np.abs(found - np.asarray(expected.convert("RGB"), float)).mean() < 2
    (warning,) = (line for line in capsys.readouterr().err.splitlines() if "warning" in line)
    assert f"{tmp_path / 'notes'}: it holds no photo" in warning


def test_each_unreadable_photo_is_named_and_left_out(tmp_path, capsys):
    fill(tmp_path, "a/1.png", "a/2.jpg", "a/3.png", "a/4.HEIC", "b/1.png", "b/2.png", "b/3.png")
    (tmp_path / "b/1.png").write_bytes((tmp_path / "b/1.png").read_bytes()[:99])
    (tmp_path / "b/4.png").symlink_to("gone.png")
    pixels, labels, _ = read_folder(tmp_path, 8, None, tmp_path)
    assert (len(pixels), labels.tolist()) == (4, [0, 0, 1, 1])
    errors = capsys.readouterr().err
    for name in "a/2.jpg", "a/4.HEIC", "b/1.png", "b/4.png":
        assert f"left out {tmp_path / name}: " in errors


def test_linked_folders_are_followed_unless_they_lead_back(tmp_path, capsys):
    fill(tmp_path, "set/a/1.png", "set/a/2.png", "set/b/1.png", "more/1.png", "more/2.png")
    for link, target in ("set/b/more", "more"), ("more/back", "set/b"), ("set/a/up", "set"):
        (tmp_path / link).symlink_to(tmp_path / target)
    assert read_folder(tmp_path / "set", 8, None, tmp_path).labels.tolist() == [0, 0, 1, 1, 1]
    errors = capsys.readouterr().err
    for name in "set/a/up", "set/b/more/back":
        assert f"left out {tmp_path / name}: it is a link" in errors


def test_a_copy_is_named_and_left_out_so_that_no_held_out_photo_is_trained_on(tmp_path, capsys):
    fill(tmp_path, "a/1.png", "a/2.png", "b/1.png", "b/2.png")
    with Image.open(tmp_path / "a/1.png") as photo:
        photo.save(tmp_path / "a/3.bmp")
    pixels, labels, _ = read_folder(tmp_path, 8, None, tmp_path)
    assert (len(np.unique(pixels, axis=0)), labels.tolist()) == (4, [0, 0, 1, 1])
    assert f"3.bmp: it is a copy of {tmp_path / 'a/1.png'}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["1.png", "2.png"], "2 or more classes; it has none"),
        (["cats/1.png", "cats/2.png", "dogs/notes.txt"], "2 or more classes; it has only cats"),
        (["Train/cats/1.png", "val/cats/1.png"], r"\(Train, val\) are parts of a data set"),
        (["cats/1.png", "cats/2.png", "dogs/1.png"], "dogs: a class needs 2 .* has 1"),
        (["cats/1.png", "cats/2.png", "dogs/1.jpg", "dogs/2.jpg"], "dogs: a class .* has 0"),
    ],
)
def test_too_few_classes_or_photos_are_refused(tmp_path, names, message):
    with pytest.raises(FolderError, match=message):
        read_folder(fill(tmp_path, *names), 8, None, tmp_path)


def test_the_pixels_take_no_memory_and_leave_no_file(tmp_path):
    write_samples(tmp_path, across=6, tile=4)
    before = sorted(tmp_path.iterdir())
    tracemalloc.start()
    try:
        photos = read_folder(tmp_path, 256, None, tmp_path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert photos.pixels.shape == (8 * 36, 256, 256, 3)
    assert peak < photos.pixels.nbytes / 2
    assert sorted(tmp_path.iterdir()) == before
