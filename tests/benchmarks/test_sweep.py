"""The sweep's calls, its checks, its processes and its report. Its GPU clocks need a GPU."""

import json
import os
import time
from contextlib import closing
from dataclasses import replace

import pytest

pytest.importorskip("torch")

import torch

import anydnn as dnn
from benchmarks.accuracy import TOLERANCE, WrongResultError
from benchmarks.sweep import __main__ as command
from benchmarks.sweep import reference, report, trial, workers
from benchmarks.sweep.calls import FAMILIES, cases
from benchmarks.sweep.draw import BUDGETS, DTYPES, Budget

FULL, TINY = cases(0, BUDGETS["cuda"]), cases(0, Budget(1 << 13, 1 << 20))


def weight(case):
    return sum(torch.Size(operand.shape).numel() for operand in case.operands.values())


def kind(case):
    """Calls of one kind take the same way through PyTorch's side and the reference."""
    named = [f"{k}={v}" for k, v in case.keywords.items() if isinstance(v, str | bool)]
    named = [name for name in named if not name.startswith("activation")]
    extras = {*case.operands, *case.keywords} & {"mask", "residual", "dropout"}
    return "-".join([case.op, *named, *sorted(extras), *["train"] * case.train])


KINDS = {kind(case): case for case in sorted(TINY, key=weight, reverse=True)}


def check(case, device="cpu"):
    tried = trial.Trial(case, device)
    with tried.settings():
        return tried.check()


def test_a_seed_gives_the_same_varied_calls():
    names = [str(case) for case in FULL]
    assert names == [str(case) for case in cases(0, BUDGETS["cuda"])]
    assert names != [str(case) for case in cases(1, BUDGETS["cuda"])]
    assert len(set(names)) >= 300
    assert len({(c.dtype, c.channels_last, c.train) for c in FULL}) == 4 * len(DTYPES)
    assert {c.operands["x"].shape[-1] % 2 for c in FULL if c.op == "conv"} == {0, 1}
    assert {case.family for case in FULL} == FAMILIES.keys()


def test_a_budget_changes_nothing_but_sizes():
    def choices(case):
        return case.id, case.model, case.dtype, case.channels_last, kind(case)

    assert list(map(choices, TINY)) == list(map(choices, FULL))
    assert all(weight(tiny) <= weight(full) for tiny, full in zip(TINY, FULL, strict=True))


@pytest.mark.parametrize("name", KINDS)
def test_both_sides_compute_the_same_function(name):
    assert check(KINDS[name]) <= TOLERANCE[getattr(torch, KINDS[name].dtype)]


@pytest.mark.parametrize(
    ("name", "keywords", "message"),
    [
        ("softmax-train", {"axis": 0}, "y is off"),
        ("dropout-train", {"p": 0.3}, "were dropped"),
        ("attention-causal=True-dropout-train", {"dropout": 0.2}, "were dropped"),
        ("attention-causal=True-dropout-train", {"scale": 0.2}, "y is off"),
    ],
)
def test_a_wrong_result_is_refused(monkeypatch, name, keywords, message):
    vjp = dnn.vjp
    monkeypatch.setattr(dnn, "vjp", lambda f, **arguments: vjp(f, **arguments | keywords))
    with pytest.raises(WrongResultError, match=message):
        check(KINDS[name])


def test_a_wrong_gradient_is_reported_and_not_timed(monkeypatch):
    ours = trial.Trial.ours
    monkeypatch.setattr(trial.Trial, "ours", lambda *a: [ours(*a)[0], 1.05 * ours(*a)[1]])
    result = trial.measure(KINDS["softmax-train"], "cpu")
    assert result.failure.startswith("check: WrongResultError: dx is off")
    assert result.engine
    assert result.ratio is None


@pytest.mark.parametrize("name", ["conv-train", "dropout-train", "argmax", "rnn-train"])
def test_a_call_is_timed_on_each_device(name, device):
    if device != "cpu" and not torch.cuda.is_available():
        pytest.skip("PyTorch finds no GPU")
    result = trial.measure(KINDS[name], device)
    assert result.failure is None
    assert result.ratio > 0
    assert result.engine.count(";") == KINDS[name].train


@pytest.mark.cpu
def test_the_reference_is_row_major_even_along_one_channel():
    x = torch.zeros(2, 5, 1).transpose(1, 2)
    assert reference.exact({"x": x})["x"].stride() == (5, 5, 1)


@pytest.mark.cpu
def test_a_worker_outlives_a_crash_and_a_hang(tmp_path):
    with closing(workers.Worker(str(tmp_path))) as worker:
        with pytest.raises(workers.WorkerError, match="died with status 3"):
            worker.call(os._exit, 3)
        assert worker.call(os.getenv, "ANYDNN_CACHE_DIR") == str(tmp_path)
        worker.patience = 0.1
        with pytest.raises(workers.WorkerError, match="hung"):
            worker.call(time.sleep, 60)


@pytest.mark.cpu
def test_the_command_writes_each_call_and_carries_on_after_a_failure(tmp_path, monkeypatch, capsys):
    good = [KINDS["softmax-train"], KINDS["argmax"]]
    bad = replace(good[0], id="softmax-99", keywords={"axis": 9})
    monkeypatch.setattr(command, "cases", lambda *_: [good[0], bad, good[1]])
    path = tmp_path / "sweep.json"
    assert command.main(["--device", "cpu", "--processes", "2", "--json", str(path)]) == 1
    record = json.loads(path.read_text())
    first, failed, last = record["calls"]
    assert "axis" in failed["failure"]
    assert record["families"]["all"]["geometric_mean"] == pytest.approx(
        (first["ratio"] * last["ratio"]) ** 0.5
    )
    assert record["families"]["softmax"]["worst_engine"] == first["engine"]
    assert "FAILED" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("eager", "is_met"), [((9.2, 25), True), ((9, 100), False), ((14, 16), False)]
)
def test_the_bar_is_on_the_worst_call_and_on_the_mean(eager, is_met):
    results = [report.Result(f"dense-{us}", "dense", "", "", ours=10, eager=us) for us in eager]
    assert report.meets_the_bar(results) == is_met
    assert report.figures(results)["dense"]["worst_call"] == f"dense-{eager[0]}"
    assert report.summary(results).startswith(f"{int(eager[0] == 9)} calls are over 10% slower")


@pytest.mark.parametrize(("flash", "is_met"), [(8.6, True), (8.4, False), (30, True)])
def test_attention_is_also_held_to_the_best_back_end(flash, is_met):
    times = {"ours": 10, "eager": 20, "backends": {"math": 90, "flash": flash}}
    result = report.Result("attention-0", "attention", "", "", **times)
    assert (result.ratio, result.best_ratio) == (2, min(flash, 20) / 10)
    assert report.meets_the_bar([result]) == is_met
    assert f"worst {result.best_ratio:.2f}" in report.summary([result])
