"""The soak finds the faults that are planted here."""

import subprocess
import sys
from collections import Counter

import numpy as np
import pytest

import anydnn as dnn
from benchmarks import soak
from tests import catalogue
from tests.catalogue.draw import Draw
from tests.samples import TOLERANCES, values
from tests.trials import Trial


class Spoilt(Trial):
    """One element of the result is off by ten times the tolerance."""

    def _compare(self, name, actual, dtype):
        if name == "y":
            actual = actual.copy()
            actual.flat[-1] += 10 * TOLERANCES[dtype] * np.abs(values(actual)).max()
        super()._compare(name, actual, dtype)


def test_one_wrong_element_is_found():
    names = ["conv", "dense", "softmax", "avg_pool", "attention", "batch_norm", "resize"]
    for seed, name in enumerate(names * 4):
        with pytest.raises(AssertionError, match=r"y is off by .* in 1 of"):
            Spoilt(name, Draw(seed, 0, empty=0), "call").run("cpu")


def test_an_op_that_is_not_in_the_catalogue_is_an_error():
    with pytest.raises(LookupError, match="no function that draws a call of unheard_of"):
        catalogue.arguments("unheard_of", Draw(0, 0))


def test_a_wrong_result_is_printed_with_its_number(monkeypatch, capsys):
    monkeypatch.setattr(soak, "Trial", Spoilt)
    assert soak.run_case(6, ["conv"], dnn.cuda.device.CPU, [None]) == ("conv", "wrong")
    assert capsys.readouterr().out.startswith("case 6: ")


@pytest.mark.parametrize(
    ("host", "device", "outcome", "passes"),
    [
        (0, 0, "right", True),
        (1 << 16, 0, "right", False),
        (0, 512, "right", False),
        (0, 0, "wrong", False),
    ],
)
def test_the_verdict(host, device, outcome, passes):
    """Memory that rises at first and then stays is level."""
    history = [
        soak.Memory(n, min(n, 500) * 10**6 + n * host, n * device) for n in range(0, 999, 32)
    ]
    record = soak.Record(Counter([outcome]), Counter(conv=1.0), history)
    assert soak.report([record], 1.0) == passes


def test_the_command(device):
    options = "--cases", "40", "--ops", "add", "--device", device
    command = [sys.executable, "-m", "benchmarks.soak", *options]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.startswith("40 cases in ")
