import numpy as np
import pytest
from PIL import Image
from scipy.signal import fftconvolve
from skimage.restoration import richardson_lucy

from examples import deconvolve


def test_it_restores_a_stack_as_scikit_image_does(device, tmp_path, capsys):
    sharp = deconvolve.specimen((32, 40, 48), np.random.default_rng(1))
    psf = np.roll(deconvolve.point_spread(), (1, -2), (0, 2))  # so that a missing flip would show
    blurred = fftconvolve(sharp.astype(float), psf, "same").astype(np.float32)
    stack, kernel, output, picture = (tmp_path / n for n in ("s.npy", "k.npy", "o.npy", "p.png"))
    np.save(stack, blurred)
    np.save(kernel, psf)
    options = {"psf": kernel, "output": output, "picture": picture, "device": device, "steps": 20}
    deconvolve.main([str(stack), *(f"--{name}={value}" for name, value in options.items())])

    restored = np.load(output)
    expected = richardson_lucy(blurred.astype(float), psf.astype(float), 20, clip=False)
    np.testing.assert_allclose(restored, expected, 0, 1e-4 * expected.max())
    assert np.std(restored - sharp) < np.std(blurred - sharp)
    assert "20/20" in capsys.readouterr().err
    with Image.open(picture) as image:
        assert min(half.std() for half in np.split(np.asarray(image), 2, axis=1)) > 20


def test_the_units_of_the_stack_do_not_matter():
    blurred = deconvolve.specimen((9, 20, 24), np.random.default_rng(1))
    psf = deconvolve.point_spread()[13:18, 13:18, 13:18]
    expected = richardson_lucy(blurred.astype(float), psf.astype(float), 3, clip=False)
    restored = deconvolve.richardson_lucy(blurred * 1e-18, psf, 3, "cpu")
    np.testing.assert_allclose(restored * 1e18, expected, 1e-4)


def test_without_a_stack_it_simulates_one(tmp_path, capsys):
    picture = tmp_path / "p.png"
    deconvolve.main(
        ["--size", "9", "20", "24", "--steps=1", "--device=cpu", f"--picture={picture}"]
    )
    assert "original, blurred, restored" in capsys.readouterr().out
    assert picture.exists()


@pytest.mark.parametrize(
    ("volume", "message"),
    [
        (np.ones((4, 4)), "three axes"),
        (-np.ones((2, 2, 2)), "not negative"),
        (np.full((2, 2, 2), 1e40), "finite in float32"),
    ],
)
def test_a_file_that_is_no_stack_is_refused(volume, message, tmp_path, capsys):
    np.save(tmp_path / "s.npy", volume)
    with pytest.raises(SystemExit):
        deconvolve.main([str(tmp_path / "s.npy")])
    assert message in capsys.readouterr().err
