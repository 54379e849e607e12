"""The sweep's calls, its check of values and its verdict. Its clock needs a GPU."""

from dataclasses import replace

import pytest

pytest.importorskip("torch")

from benchmarks import sweep
from benchmarks.accuracy import WrongResultError
from benchmarks.sweep_cases import DTYPES, FAMILIES, cases


def smallest(family):
    """In float32, which PyTorch has for every op on the CPU."""
    drawn = [case for case in cases(0) if case.family == family]
    case = min(drawn, key=lambda case: case.floor())
    return replace(case, dtype=DTYPES["float32"], precision="float32", train=True)


def test_a_seed_gives_the_same_varied_calls():
    drawn = list(cases(0))
    names = [str(case) for case in drawn]
    assert names == [str(case) for case in cases(0)] != [str(case) for case in cases(1)]
    assert len(set(names)) >= 100
    assert {case.precision for case in drawn} == DTYPES.keys()
    assert len({(case.channels_last, case.train) for case in drawn}) == 4
    assert {case.shapes["x"][-1] % 2 for case in drawn} == {0, 1}


@pytest.mark.parametrize("family", FAMILIES)
def test_both_sides_compute_the_same_function(family):
    (trial,) = sweep.prepare([smallest(family)], "cpu")
    assert 0 < trial.check() < 1e-4


def test_a_wrong_result_is_refused():
    case = replace(smallest("softmax"), pytorch=lambda x: x.softmax(0))
    with pytest.raises(WrongResultError, match=r"y of .*softmax"):
        sweep.prepare([case], "cpu")[0].check()


@pytest.mark.parametrize(
    ("eager", "is_met"), [((9.2, 25), True), ((9, 100), False), ((14, 16), False)]
)
def test_the_bar_is_on_the_worst_call_and_on_the_mean(eager, is_met):
    results = [sweep.Result("dense", f"call {time}", "cudnn", 0, 10, time) for time in eager]
    text, verdict = sweep.summary(results)
    assert verdict == is_met
    assert ("slower: call 9" in text) == (eager[0] == 9)
