"""examples/swap.py, at a small size."""

import re

import pytest

torch = pytest.importorskip("torch")
torch.set_num_threads(1)

from examples import swap  # noqa: E402


def test_both_models_start_from_the_same_loss_and_report_a_speed(capsys, device):
    """Later losses part once a ReLU's input rounds to the other side of 0; float64's do not."""
    swap.main(f"--device {device} --steps 4 --batch 16 --size 32 --width 8".split())
    out = capsys.readouterr().out
    plain, swapped = map(float, re.findall(r"loss (\S+) to", out))
    assert swapped == pytest.approx(plain, rel=1e-4 if device == "cpu" else 0.02)
    assert re.search(r"[\d.]+x PyTorch's", out)


@pytest.mark.cpu
def test_a_step_leaves_both_models_in_the_same_state():
    plain = swap.resnet50(2, swap.Norm, torch.nn.MaxPool2d).double()
    swapped = swap.resnet50(2, swap.SwappedNorm, swap.SwappedPool).double()
    images, labels = swap.stripes(4, 40, torch.device("cpu"))
    for step in map(swap.trainer, (plain, swapped)):
        step(images.double(), labels)
        step(images.double(), labels)  # the first leaves the blocks' bodies as they were
    torch.testing.assert_close(swapped.state_dict(), plain.state_dict())
