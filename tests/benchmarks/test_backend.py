"""python -m benchmarks.backend, on small models."""

import json

import pytest

torch = pytest.importorskip("torch")

from benchmarks import backend, backend_trial  # noqa: E402
from benchmarks.backend_trial import Trial  # noqa: E402

pytestmark = pytest.mark.cpu

MODELS = "tests.autograd.models"


@pytest.mark.parametrize("training", [False, True])
def test_a_trial_checks_and_times_both_compilers(monkeypatch, training):
    cheap = torch._dynamo.lookup_backend("aot_eager")
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", lambda g, x, **_: cheap(g, x))
    findings, time = Trial(f"{MODELS}:MobileNet", training, 4, 8, "cpu", "all").prepare()
    assert (findings["wrong"], findings["took"], findings["left"]) == ([], 9 if training else 5, 0)
    assert set(findings["errors"]["ours"]) == (
        {"output", "gradient", "buffer"} if training else {"output"}
    )
    assert set(time()) == {"ours", "inductor"}


def test_a_wrong_or_missing_tensor_is_reported():
    exact = {name: torch.ones(4) for name in "abcd"}
    peer = {name: tensor + 0.01 for name, tensor in exact.items()}
    ours = {"a": exact["a"] - 0.02, "b": exact["b"] + 0.1, "c": exact["c"] * torch.nan}
    assert [line[0] for line in backend_trial.wrong(ours, [peer], exact, 1e-3)] == ["d", "b", "c"]


def deep():
    nn, widths = torch.nn, [3] + [16] * 16
    units = [(nn.Conv2d(n, 16, 3, 1, 1, bias=False), nn.BatchNorm2d(16), nn.ReLU()) for n in widths]
    return nn.Sequential(*(nn.Sequential(*unit) for unit in units))


def test_rounding_in_a_deep_model_leaves_no_room_for_a_wrong_gradient():
    model, x = backend_trial.build(f"{__name__}:deep", True), torch.randn(4, 3, 8, 8)
    exact, eager = (
        backend_trial._Stepper(model, x, dtype).results()
        for dtype in (torch.float32, torch.bfloat16)
    )
    filters = [name for name in exact if name.endswith(".0.weight")]
    halved = eager | {name: eager[name] / 2 for name in filters}
    assert len(backend_trial.wrong(halved, [eager], exact, 1e-2)) == len(filters) == 17


def test_the_command_writes_results_and_failures(tmp_path, monkeypatch):
    for name in "TORCHINDUCTOR_COMPILE_THREADS", "OMP_NUM_THREADS":
        monkeypatch.setenv(name, "1")
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    data, table = tmp_path / "results.json", tmp_path / "results.md"
    options = "--device cpu --only training --batch 2 --size 8 --jobs 2"
    files = ["--json", str(data), "--markdown", str(table)]
    assert backend.main([f"{MODELS}:pool", f"{MODELS}:absent", *options.split(), *files]) == 1
    rows = {row["model"].split(":")[1]: row for row in json.loads(data.read_text())["rows"]}
    assert min(rows["pool"]["times"].values()) > 0
    assert "AttributeError" in rows["absent"]["failure"]
    assert "| pool | training | 2 | 0 of 0 |" in table.read_text()

    asked = []
    monkeypatch.setattr(backend, "run", lambda trials, *_: asked.extend(trials) or [])
    backend.main([f"{MODELS}:pool", f"{MODELS}:absent", *options.split(), *files, "--resume"])
    assert [trial.model for trial in asked] == [f"{MODELS}:absent"]


def test_what_is_not_done_in_time_is_given_up():
    trials = [Trial(f"{MODELS}:pool", training, 2, 8, "cpu") for training in (False, True)]
    assert list(backend.run(trials, 1, 0.2)) == [(t, {"failure": "out of time"}) for t in trials]
