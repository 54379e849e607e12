import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import anydnn as dnn
from benchmarks import report, runner
from benchmarks.accuracy import TOLERANCE, WrongResultError, check
from benchmarks.row import Outcome, Row, Timing
from benchmarks.rows import attention, conv, cpu, decode, dense, new_shape, pool
from benchmarks.sweep.case import Operand
from benchmarks.timing import Replayed, medians

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch finds no GPU")

TRAINED_LAYER = replace(conv.layer((2, 8, 9, 9), 8, 3), train=True)
SMALL = {
    "layer": TRAINED_LAYER,
    "depthwise": conv.layer((2, 8, 9, 9), 8, 7, groups=8),
    "patches": conv.biased_layer((2, 3, 32, 32), 8, 16, stride=16),
    "dense": replace(dense.layer(9, 16, 24), train=True),
    "product": dense.product(9, 16, 25),
    "upsampling": conv.upsampling_layer((2, 8, 5, 5), 4),
    "image": conv.image_filter((2, 1, 12, 12), 9, train=True),
    "volume": conv.image_filter((1, 1, 6, 6, 6), 5),
    "max_pool": pool.max_pool((2, 8, 32, 32), 3, 2, 1, train=True),
    "avg_pool": pool.avg_pool((2, 8, 8, 8), 2, train=True),
}


@pytest.mark.parametrize("name", SMALL)
def test_each_kind_of_row_agrees_with_its_reference(name):
    op = SMALL[name]
    error, _ = op.check(op.arrays("cpu"))
    assert 0 < error <= TOLERANCE[op.dtype]


def test_each_sample_of_the_new_shape_row_has_a_size_of_its_own(monkeypatch):
    sizes, conv2d = [], torch.nn.functional.conv2d

    def noted(x, w, padding):
        sizes.extend([x.shape] * (x.dtype == torch.bfloat16))
        return conv2d(x, w, padding=padding)

    monkeypatch.setattr(torch.nn.functional, "conv2d", noted)
    timing = new_shape.NewShape(1, 4, range(3, 11), "cpu").measure(Outcome(), False)
    assert len(sizes) == len(set(sizes)) == new_shape.WARM_UP + new_shape.ROUNDS
    assert 0 < timing.error <= TOLERANCE[torch.bfloat16]


@pytest.mark.parametrize(
    "keywords", [{"mask": Operand((1, 2, 9, 9))}, {"key_heads": 1, "dropout": 0.1, "rng": 0}]
)
def test_attention_is_timed_against_each_back_end_that_takes_the_call(keywords):
    work = replace(attention.training((3, 2, 9, 8), **keywords), device="cpu")
    timing = work.measure(Outcome(), False)
    assert {"eager", "math"} <= timing.peers.keys() <= {"eager", "math", "flash"}
    assert 0 < timing.error <= TOLERANCE[torch.bfloat16]


def test_each_call_of_the_decoding_row_has_one_more_key(monkeypatch):
    lengths, attend, plan = [], dnn.attention, dnn.plan
    monkeypatch.setattr(dnn, "attention", lambda *a: lengths.append(a[1].shape[2]) or attend(*a))
    monkeypatch.setattr(dnn, "plan", lambda _, *arrays: plan(attend, *arrays))
    outcome = Outcome()
    timing = attention.Growing(2, 8, 5, "cpu").measure(outcome, False)
    assert lengths == [lengths[0] + i for i in range(attention.WARM_UP + attention.ROUNDS)]
    assert not outcome.failures
    assert 0 < timing.error <= TOLERANCE[torch.bfloat16]


def test_both_sides_of_the_language_model_row_give_the_same_logits():
    sizes = {"vocab_size": 99, "n_positions": 20, "n_embd": 32, "n_layer": 2, "n_head": 2}
    timing = decode.Decoding(decode.gpt2.SMALL | sizes, "cpu").measure(outcome := Outcome(), False)
    assert "graphed" in timing.peers
    assert not outcome.failures
    assert 0 < timing.error < 1e-2


def test_the_cpu_row_covers_three_passes_in_both_orders():
    cases = list(cpu.passes("small", conv.layer((2, 4, 9, 9), 6, 3, stride=2, groups=2)))
    assert len({case.name for case in cases}) == 6
    for case in cases:
        torch.testing.assert_close(case.ours(), case.eager(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("value", [0.0, torch.nan])
def test_one_wrong_element_in_a_million_fails(value):
    result = torch.ones(1_000_000)
    result[123] = value
    with pytest.raises(WrongResultError):
        check("y", result, torch.ones(1_000_000), TOLERANCE[torch.bfloat16])


def test_a_wrong_gradient_fails_though_the_result_is_right():
    def steeper_in_w(x, w, bias):
        return TRAINED_LAYER.pytorch(x, 1.05 * w - 0.05 * w.detach(), bias)

    with pytest.raises(WrongResultError, match="dw is off"):
        replace(TRAINED_LAYER, pytorch=steeper_in_w).check(TRAINED_LAYER.arrays("cpu"))


def test_only_tied_windows_are_left_out_of_the_gradient_check():
    x = torch.tensor([[[[3.0, 1, 3, 1], [0, 3, 0, 2]]]], dtype=torch.float64)
    tied = pool.max_pool(x.shape, 2, 2, 0).ambiguous(None, None, x)
    assert tied.flatten().tolist() == [True, False]


def test_the_floor_is_bytes_or_arithmetic_whichever_takes_longer():
    assert conv.layer((128, 64, 56, 56), 256, 1).floor() == pytest.approx(86, abs=0.5)
    assert conv.upsampling_layer((32, 256, 64, 64), 128).floor() == pytest.approx(172, abs=0.5)
    assert conv.layer((128, 96, 56, 56), 96, 7, groups=96).floor() == pytest.approx(63, abs=0.5)
    assert conv.image_filter((16, 1, 1024, 1024), 9, True).floor() == pytest.approx(136, abs=0.5)
    assert pool.avg_pool((128, 64, 112, 112), 2, True).floor() == pytest.approx(171, abs=0.5)


def test_contenders_take_turns_and_warm_up_is_not_counted():
    order, times = [], {"a": iter([900, 1, 2, 50]), "b": iter([900, 6, 4, 5])}
    samplers = {name: lambda name=name: order.append(name) or next(times[name]) for name in times}
    assert medians(samplers, rounds=3, warm_up=1) == {"a": 2, "b": 5}
    assert all({*order[i : i + 2]} == {"a", "b"} for i in range(0, 8, 2))


@needs_gpu
def test_device_time_grows_with_the_work():
    x = torch.randn(1 << 26, device="cuda")
    samplers = {"all": Replayed(lambda: [x + 1]), "little": Replayed(lambda: [x[:8] + 1])}
    times = medians(samplers, rounds=9, warm_up=1)
    assert 0 < 3 * times["little"] < times["all"]


@needs_gpu
def test_a_result_that_the_graph_does_not_write_fails():
    y = torch.randn(8, device="cuda")
    with pytest.raises(WrongResultError):
        Replayed(lambda: [y])


@needs_gpu
def test_nan_counts_as_unwritten_only_where_a_direct_call_gives_none():
    x = -torch.ones(8, device="cuda")
    assert Replayed(lambda: [x.log()], repeats=False)() > 0
    results = iter([x.clone() for _ in range(3)])
    with pytest.raises(WrongResultError, match="left NaN"):
        Replayed(lambda: [next(results)], repeats=False)


CATALOGUE = """
import os
from benchmarks.row import Row, Timing

def loses_a_peer(outcome, compiled):
    with outcome.attempt("rival"):
        raise ImportError("not installed")
    return Timing(2.0, {"eager": 5.0}, 1e-3, "numpy")

MEASURES = {"raises": lambda *_: 1 / 0, "dies": lambda *_: os._exit(1), "last": loses_a_peer}
ROWS = {name: Row(name, 1.0, measure, needs_gpu=False) for name, measure in MEASURES.items()}
"""


@pytest.mark.cpu
def test_a_failure_costs_only_its_own_row_or_peer(tmp_path, monkeypatch):
    (tmp_path / "troubled_rows.py").write_text(CATALOGUE)
    monkeypatch.syspath_prepend(tmp_path)
    outcomes = dict(runner.run(["raises", "dies", "last"], False, "troubled_rows"))
    assert outcomes["raises"].failures["ours"].startswith("ZeroDivisionError")
    assert outcomes["dies"].failures["ours"].startswith("BrokenProcessPool")
    assert outcomes["last"].failures == {"rival": "ImportError: not installed"}
    assert outcomes["last"].timing.peers == {"eager": 5.0}


@pytest.mark.cpu
def test_saved_results_render_as_a_table_against_the_fastest_peer(tmp_path):
    timing = Timing(100.0, {"eager": 500.0, "compiled": 200.0}, 2e-3, "cudnn", floor=86.0)
    results = report.start(compiled=True)
    report.add(results, Row("met", 2.0, None), Outcome(timing))
    report.add(results, Row("missed", 2.2, None), Outcome(timing))
    report.add(results, Row("unsure", 2.0, None), Outcome(timing, {"cupy": "ImportError: cupy"}))
    report.add(results, Row("absent", 1.0, None), Outcome(skipped="there is no GPU"))
    path = tmp_path / "results.json"
    report.save(results, path)
    assert json.loads(path.read_text())["rows"]["met"]["peers"] == timing.peers

    command = [sys.executable, "-m", "benchmarks", "--markdown", path]
    text = subprocess.check_output(command, cwd=Path(report.__file__).parents[1], text=True)
    table = [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines()]
    verdicts = {cells[0]: (cells[3], cells[5]) for cells in table if cells}
    assert verdicts["met"] == ("2.00", "yes")
    assert verdicts["missed"] == ("2.00", "no")
    assert verdicts["unsure"] == ("2.00", "?")
    assert "FAILED unsure (cupy): ImportError: cupy" in text
    assert "Skipped, as there is no GPU: absent" in text
