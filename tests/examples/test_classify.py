import os
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from safetensors.numpy import load_file, save_file
from torch.nn import functional

from examples import classify

CHELSEA, COFFEE = classify.sample_photos()


def from_hub(repository, name):
    try:
        return classify.fetch(repository, name)
    except ConnectionError as error:
        pytest.skip(str(error))


def weights(model="resnet18"):
    return from_hub(classify.MODELS[model], "model.safetensors")


@pytest.fixture
def run(capsys):
    """Runs the example: its status, each photo's top five as rows of words, and its errors."""

    def run(*args):
        status = classify.main([str(arg) for arg in args])
        out, err = capsys.readouterr()
        rows = [line.split(maxsplit=2) for line in out.splitlines() if line.startswith("  ")]
        return status, [rows[i : i + 5] for i in range(0, len(rows), 5)], err.splitlines()

    return run


@pytest.fixture
def cat():
    with Image.open(CHELSEA) as image:
        return image.convert("RGB")


@pytest.fixture
def prepared(tmp_path):
    def prepared(image, suffix="png", **options):
        image.save(tmp_path / f"photo.{suffix}", **options)
        return classify.load_photo(tmp_path / f"photo.{suffix}")

    return prepared


def test_resnet18_gives_the_known_probabilities(run, device):
    status, (chelsea, coffee), _ = run("--model", weights(), "--device", device)
    assert status == 0
    assert (chelsea[0][1], coffee[0][1]) == ("285", "967")
    assert float(chelsea[0][0]) == pytest.approx(0.9614, abs=0.001)
    assert float(coffee[0][0]) == pytest.approx(0.9986, abs=0.001)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bit_floats_give_the_same_top_class(run, device, dtype):
    status, (chelsea, coffee), _ = run("--model", weights(), "--device", device, "--dtype", dtype)
    assert (status, chelsea[0][1], coffee[0][1]) == (0, "285", "967")


def unfolded_resnet50(tensors, x):
    t = {name: torch.from_numpy(tensor).double() for name, tensor in tensors.items()}

    def layer(x, conv, norm, stride=1):
        w = t[f"{conv}.weight"]
        statistics = [t[f"{norm}.{p}"] for p in ("running_mean", "running_var", "weight", "bias")]
        return functional.batch_norm(torch.conv2d(x, w, None, stride, w.shape[2] // 2), *statistics)

    x = functional.max_pool2d(layer(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for stage, (depth, stride) in enumerate([(3, 1), (4, 2), (6, 2), (3, 2)], 1):
        for index in range(depth):
            at = f"layer{stage}.{index}."
            y = layer(x, at + "conv1", at + "bn1").relu()
            y = layer(y, at + "conv2", at + "bn2", 1 if index else stride).relu()
            if index == 0:
                x = layer(x, at + "downsample.0", at + "downsample.1", stride)
            x = (x + layer(y, at + "conv3", at + "bn3")).relu()
    return functional.linear(x.mean((2, 3)), t["fc.weight"], t["fc.bias"]).softmax(1)


def test_resnet50_equals_pytorch_with_batch_norm_unfolded(device):
    path, photo = weights("resnet50"), classify.load_photo(CHELSEA)
    expected = unfolded_resnet50(load_file(path), torch.from_numpy(photo).permute(2, 0, 1)[None])
    predict, _ = classify.load_classifier(path, device, "float32")
    np.testing.assert_allclose(predict(photo), expected[0].numpy(), rtol=1e-3)


def run_script(*args, **environment):
    command = [sys.executable, "-X", "importtime", classify.__file__, *args]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def test_the_script_names_classes_and_needs_no_pytorch():
    weights(), from_hub("microsoft/resnet-50", "config.json")
    done = run_script()
    assert "285  Egyptian cat" in done.stdout
    assert "967  espresso" in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "anydnn" in imported
    assert "torch" not in imported


@pytest.mark.cpu
def test_local_weights_work_without_the_hub(tmp_path):
    done = run_script("--model", weights(), COFFEE, HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path))
    assert done.stdout.splitlines()[1].split()[1:] == ["967"]
    assert "note: class numbers only" in done.stderr


def test_labels_come_from_a_file_with_one_line_per_class(run, tmp_path):
    labels = tmp_path / "labels.txt"
    labels.write_bytes("".join(f"café {i}\r\n" for i in range(1000)).encode("utf-8-sig"))
    _, (coffee,), _ = run("--model", weights(), "--labels", labels, COFFEE)
    assert coffee[0][1:] == ["967", "café 967"]

    labels.write_text("cat\ndog\n")
    status, _, errors = run("--model", weights(), "--labels", labels, COFFEE)
    assert (status, errors) == (1, [f"error: {labels}: 2 lines, but the model has 1000 classes"])


@pytest.mark.cpu
def test_labels_are_printed_in_an_ascii_locale(tmp_path):
    (tmp_path / "labels").write_text("café\n" * 1000, "utf-8")
    arguments = "--model", weights(), "--labels", tmp_path / "labels", COFFEE
    assert r"967  caf\xe9" in run_script(*arguments, LC_ALL="C", PYTHONUTF8="0").stdout


def test_weights_may_be_prefixed_and_in_bfloat16(run, tmp_path):
    tensors = load_file(weights())
    path = tmp_path / "wrapped.safetensors"
    save_file({f"module.{k}": v.astype(ml_dtypes.bfloat16) for k, v in tensors.items()}, path)
    status, (coffee,), _ = run("--model", path, COFFEE)
    assert (status, coffee[0][1]) == (0, "967")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"fc.bias": None}, "no 1-D tensor named fc.bias"),
        ({"conv1.weight": np.ones((64, 3), np.float32)}, "no 4-D tensor named conv1.weight"),
        ({"bn1.bias": np.ones(1, np.float32)}, "bn1 does not match"),
        ({"layer1.0.se.fc1.weight": np.ones(1, np.float32)}, "also has layer1.0.se.fc1.weight"),
    ],
)
def test_weights_of_another_network_are_refused_in_one_line(run, tmp_path, change, cause):
    path = tmp_path / "other.safetensors"
    save_file({k: v for k, v in (load_file(weights()) | change).items() if v is not None}, path)
    status, results, (error,) = run("--model", path)
    assert (status, results) == (1, [])
    assert cause in error


@pytest.mark.parametrize(
    ("model", "cause"), [("resnet19", "neither a file"), (CHELSEA, "not a readable safetensors")]
)
def test_a_model_that_is_no_weights_file_is_refused_in_one_line(run, model, cause):
    status, results, (error,) = run("--model", model)
    assert (status, results) == (1, [])
    assert cause in error


def test_each_bad_photo_gets_one_line_and_the_rest_are_classified(run, tmp_path):
    (tmp_path / "text.jpg").write_text("not a photo")
    (tmp_path / "cut.png").write_bytes(CHELSEA.read_bytes()[:50_000])
    bad = [tmp_path / "missing.jpg", tmp_path / "text.jpg", tmp_path / "cut.png", tmp_path]
    status, (coffee,), lines = run("--model", weights(), *bad, COFFEE)
    assert (status, coffee[0][1]) == (1, "967")
    errors = [line.split(": ")[:2] for line in lines if not line.startswith("note:")]
    assert errors == [["error", str(path)] for path in bad]


def test_preparation_is_a_resize_then_a_centre_crop(cat, prepared):
    pixels = np.asarray(cat.resize((353, 235), Image.Resampling.BICUBIC))[6:230, 64:288]
    restored = (prepared(cat) * [0.229, 0.224, 0.225] + [0.485, 0.456, 0.406]) * 255
    assert np.abs(restored - pixels).max() < 1.001
    assert np.abs(restored - pixels).mean() < 0.01


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [("1", "png"), ("L", "png"), ("LA", "png"), ("P", "gif"), ("RGBA", "png"), ("CMYK", "tiff")],
)
def test_every_colour_mode_reads_as_its_rgb(cat, prepared, mode, suffix):
    image = cat.convert(mode)
    np.testing.assert_array_equal(prepared(image, suffix), prepared(image.convert("RGB")))


@pytest.mark.parametrize(
    ("dtype", "white", "suffix"),
    [("<u2", 65535, "png"), (">u2", 65535, "tiff"), ("<u2", 65535, "pgm"), ("f4", 1, "tiff")],
)
def test_deep_greyscale_is_scaled_and_not_clipped(cat, prepared, dtype, white, suffix):
    grey = cat.convert("L")
    deep = Image.fromarray((np.asarray(grey) * (white / 255)).astype(dtype))
    np.testing.assert_array_equal(prepared(deep, suffix), prepared(grey))


def test_a_shallow_photo_in_16_bits_gives_its_class_or_a_message(run, cat, tmp_path):
    grey, paths = np.asarray(cat.convert("L")), [tmp_path / f"{n}.png" for n in range(3)]
    for path, levels in zip(paths, (grey, np.uint16(grey), np.uint16(grey) * 16), strict=True):
        Image.fromarray(levels).save(path)
    status, (plain, wide), lines = run("--model", weights(), *paths)
    assert (status, wide) == (1, plain)
    assert "say so with --white" in lines[-1]
    assert run("--model", weights(), "--white", 4080, paths[2])[:2] == (0, [plain])


def test_transparent_pixels_are_white(cat, prepared):
    white = prepared(Image.new("RGB", cat.size, "white"))
    cat.putalpha(0)
    np.testing.assert_array_equal(prepared(cat), white)


def test_exif_rotation_is_applied(cat, prepared):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    sideways = cat.transpose(Image.Transpose.ROTATE_90)
    np.testing.assert_array_equal(prepared(sideways, exif=exif), prepared(cat))


@pytest.mark.parametrize("size", [(1, 1), (3, 2), (1, 60_000)])
def test_tiny_and_thin_photos_fill_the_crop(prepared, size):
    expected = prepared(Image.new("RGB", (300, 300), "teal"))
    np.testing.assert_array_equal(prepared(Image.new("RGB", size, "teal")), expected)
