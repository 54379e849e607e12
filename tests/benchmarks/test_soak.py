"""The soak finds the faults that are planted here."""

import json
import os
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import numpy as np
import pytest

from benchmarks import soak
from benchmarks.soak import memory
from tests import formulas
from tests.catalogue.draw import Draw, mapped
from tests.reference import Kinked, torch
from tests.samples import TOLERANCES, assert_close, values
from tests.trials import SpreadError, Trial


class Spoilt(Trial):
    """One element of the result is off by ten times the tolerance."""

    def _compare(self, name, actual, dtype):
        if name == "y":
            actual = actual.copy()
            actual.flat[-1] += 10 * TOLERANCES[dtype] * np.abs(values(actual)).max()
        super()._compare(name, actual, dtype)


@pytest.mark.cpu
def test_one_wrong_element_is_found():
    names = ["conv", "dense", "softmax", "avg_pool", "attention", "batch_norm", "resize"]
    for seed, name in enumerate(names * 4):
        with pytest.raises(AssertionError, match=r"y is off by .* in 1 of"):
            Spoilt(name, Draw(seed, 0, empty=0), "call").run("cpu")


@pytest.mark.parametrize(
    ("sizes", "card", "verdict"),
    [
        (lambda n: (10**9 + 2**20 * (n % 96 > 0), 0), 2**21, True),
        (lambda n: (8192 * n, 0), 0, False),
        (lambda n: (2**24 * (n > 800), 0), 0, False),
        (lambda n: (0, 16), 0, False),
        (lambda n: (0, 0), 8192 * 960, False),
    ],
    ids=["jitter", "host", "host-once", "pool", "card"],
)
def test_the_verdict_on_memory(sizes, card, verdict):
    history = {n: memory.Memory(*sizes(n)) for n in range(0, 961, 48)}
    assert memory.is_level([history], card) == verdict


def _soak(*options, planted=""):
    """The exit status, the output and the JSON file. `planted` runs in each process."""
    with tempfile.TemporaryDirectory() as folder:
        script, file = Path(folder, "planted.py"), Path(folder, "soak.json")
        lines = "from benchmarks.soak.__main__ import main", textwrap.dedent(planted)
        script.write_text("\n".join([*lines, "if __name__ == '__main__': exit(main())"]))
        path = os.pathsep.join([str(Path(soak.__file__).parents[2]), *sys.path])
        command = [sys.executable, script, "--processes", "1", "--json", file, *options]
        environment = os.environ | {"PYTHONPATH": path}
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
        assert done.stderr == ""
        return done.returncode, done.stdout, json.loads(file.read_text())


def test_the_command(device):
    status, text, report = _soak("--ops", "add", "--checks", "20", "--device", device)
    assert (status, report["findings"]) == (0, [])
    assert report["outcomes"]["right"] >= 20
    assert text.startswith(f"{report['outcomes']['right']} checks of {report['cases']} cases")


_FAULT = """
    import os, time
    from anydnn import settings
    from tests.trials import Trial

    def compare(trial, name, actual, dtype, compare=Trial._compare):
        if settings.current().engine == "numpy:gemm" and max(trial.arguments["stride"]) > 8:
            {}
        compare(trial, name, actual, dtype)

    Trial._compare = compare
"""
"""In a candidate that has to be forced, and only at a long stride."""
_WRONG = _FAULT.format("actual = 1 - actual")
_DATA_GRADIENTS = "--ops", "conv_backward_data", "--device", "cpu", "--seed", "1", "--once"


@pytest.fixture(scope="module")
def found():
    """The output, the report, and its first finding at a long stride."""
    status, text, report = _soak(*_DATA_GRADIENTS, "--checks", "300", planted=_WRONG)
    assert status == 1
    return text, report, next(f for f in report["findings"] if max(f["geometry"]["stride"]) > 8)


@pytest.mark.cpu
def test_a_fault_of_one_candidate_at_long_strides_is_found_and_counted(found):
    text, report, finding = found
    assert (finding["seed"], finding["route"], finding["outcome"]) == (1, "numpy:gemm", "wrong")
    assert f"case {finding['case']}, wrong: {finding['call']} | numpy:gemm" in text
    strides = report["engines"]["ConvBackwardData numpy:gemm"]["stride"]
    assert strides["2"][0] > 0
    assert sum(faults for n, (_, faults, _) in strides.items() if int(n) > 8) > 0
    totals = np.sum([engine["all"] for engine in report["engines"].values()], axis=0)
    assert totals.tolist() == [sum(report["outcomes"].values()), len(report["findings"]), 0]


@pytest.fixture(scope="module")
def repeated(found):
    """The report on that finding's case alone, where no candidate is left out for want of time."""
    return _soak(*_DATA_GRADIENTS, "--case", str(found[2]["case"]), planted=_WRONG)[2]


@pytest.mark.cpu
def test_a_finding_is_repeated_by_its_seed_and_number(found, repeated):
    assert repeated["findings"] == [found[2]]


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("fault", "outcome"),
    [
        ("raise RuntimeError", "failed"),
        ("os._exit(1)", "lost process"),
        ("time.sleep(99)", "lost process"),
    ],
    ids=["error", "crash", "hang"],
)
def test_a_lost_process_is_reported_and_every_other_candidate_is_checked(repeated, fault, outcome):
    number = repeated["findings"][0]["case"]
    options = *_DATA_GRADIENTS, "--case", str(number), "--patience", "10"
    status, _, report = _soak(*options, planted=_FAULT.format(fault))
    (finding,) = report["findings"]
    assert (status, finding["case"], finding["route"]) == (1, number, "numpy:gemm")
    assert report["outcomes"] == {"right": repeated["outcomes"]["right"], outcome: 1}


@pytest.mark.cpu
def test_a_nan_outside_the_windows_that_hold_it_is_found():
    class Smeared(Trial):
        def _compare(self, name, actual, dtype):
            super()._compare(name, np.full_like(actual, np.nan), dtype)

    for seed in range(5):
        with pytest.raises(SpreadError):
            Smeared("conv", Draw(seed, 0, empty=0), "call", nans=1).run("cpu")


@pytest.mark.cpu
@pytest.mark.parametrize("name", ["conv", "conv_transpose", "max_pool", "avg_pool"])
def test_the_reference_agrees_with_pytorch_far_from_the_usual(name):
    for seed in range(25):
        draw = Draw(seed, 0, empty=0, far=1, dtypes=[np.dtype(np.float64)])
        trial = Trial(name, draw, "call", views=0, nans=name == "conv")
        given = {key: value for key, value in trial.arguments.items() if value is not None}
        given.pop("return_indices", None)  # the values come first
        y = getattr(formulas, name)(**mapped(lambda _, a: torch.tensor(a), given))
        assert_close(
            next(iter(trial._expected.values())),
            y[0] if isinstance(y, Kinked) else y,
            name=str(trial),
        )
