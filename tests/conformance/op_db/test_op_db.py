"""Our ops give PyTorch's results and gradients on the samples with which PyTorch tests its own."""

import fcntl
import importlib
import os
import pickle
import random
import subprocess
import sys
from pathlib import Path

import pytest

from tests import cases
from tests.conformance.op_db.entries import ENTRIES, Sample, Skip

_HERE = Path(__file__).parent
for _path in _HERE.glob("translate_*.py"):
    importlib.import_module(f"tests.conformance.op_db.{_path.stem}")

_FEW = 3
"""The samples of each entry in a brief run, where nearly each compiles kernels."""
_CASES = [
    (name, dtype)
    for name, entry in sorted(ENTRIES.items())
    for dtype in entry.dtypes
    if not (cases.IS_BRIEF and dtype in ("float64", "complex128"))
]


@pytest.fixture(scope="session")
def samples(request, tmp_path_factory):
    """Gives the samples of an entry. The first worker to get here records them for all."""
    pytest.importorskip("torch")
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if hasattr(request.config, "workerinput") else base) / "op_db"
    folder.mkdir(exist_ok=True)
    keys = {f"{full}:{dtype}" for name, dtype in _CASES for full in ENTRIES[name].names}
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not all((folder / key).exists() for key in keys):
            command = [sys.executable, "-P", _HERE / "record.py", folder, *keys]
            subprocess.run(command, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, check=True)

    def load(name, dtype):
        files = [folder / f"{full}:{dtype}" for full in ENTRIES[name].names]
        return [Sample(*fields) for file in files for fields in pickle.loads(file.read_bytes())]

    return load


@pytest.mark.parametrize(("name", "kind"), _CASES)
def test_the_samples_of_an_entry_pass(name, kind, device, samples):
    entry, failures = ENTRIES[name], []
    kept = entry.kept(samples(name, kind))
    assert kept
    if cases.IS_BRIEF:
        kept = random.Random(0).sample(kept, min(len(kept), _FEW))
    elif not os.environ.get("ANYDNN_FULL_TESTS"):
        kept = kept[:: entry.step]
    for sample in kept:
        try:
            sample.check(entry.translate, device)
        except Exception as error:
            error.add_note(f"in {sample}")
            failures.append(error)
    if failures:
        raise ExceptionGroup(f"{name} fails {len(failures)} of its samples", failures)


def test_a_wrong_result_or_gradient_would_fail(samples):
    sample = samples("matmul", "complex64")[0]
    for wrong in (
        sample._replace(results=[sample.results[0] * 1.001]),
        sample._replace(grads=sample.grads | {1: sample.grads[1].conj()}),
    ):
        with pytest.raises(AssertionError):
            wrong.check(ENTRIES["matmul"].translate, "cpu")


def test_a_skip_that_takes_more_than_its_count_would_fail(samples):
    entry = ENTRIES["matmul"]._replace(skips=[Skip("A vector", 1, lambda a, b: a.ndim == 1)])
    with pytest.raises(AssertionError):
        entry.kept(samples("matmul", "complex64"))


def test_op_db_stays_out_of_this_process(samples):
    assert "torch.testing._internal.common_methods_invocations" not in sys.modules
