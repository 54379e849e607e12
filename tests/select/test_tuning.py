import itertools
from dataclasses import replace

import numpy as np
import pytest

import anydnn as dnn
from anydnn import engines
from anydnn.cuda.device import CPU, parse
from anydnn.engines.engine import ENGINES, Candidate, Kernel, Rank
from anydnn.problems.conv import Conv
from anydnn.problems.problem import Storage, Tensor
from anydnn.select import tuning, winners
from anydnn.select.bench import Bench
from tests.samples import DTYPES, Placed, assert_close, assert_equal, flipped, on, random, sliced

pytestmark = pytest.mark.usefixtures("cache_folder")


@pytest.fixture
def races(monkeypatch):
    """The rivals of each race. They are timed, but the last wins, which no default would choose.

    Every engine enters each form of the problem, so that the CPU has rivals too.
    """
    seen, race, registered = [], tuning._race, engines.registered

    def rigged(names, measure):
        race(names, measure)
        seen.append(names)
        return names[-1]

    def eager(*key):
        return [replace(engine, tries_forms=True) for engine in registered(*key)]

    monkeypatch.setattr(tuning, "_race", rigged)
    monkeypatch.setattr(engines, "registered", eager)
    return seen


def _engine(device, **options):
    dnn.cache.clear()
    x, w = (dnn.to_device(np.ones(s, np.float32), device) for s in [(2, 4, 8, 8), (4, 4, 3, 3)])
    with dnn.options(**options):
        return dnn.plan(dnn.conv, x[..., ::2], w).engine


def test_the_first_call_of_a_process_blends_once(device, python):
    code = f"""
        import numpy as np, anydnn as dnn
        x, w, out = (dnn.to_device(np.full((1, 1, 1), v, "f4"), {device!r}) for v in (1, 1, 0))
        with dnn.options(tune=True):
            print(dnn.to_numpy(dnn.conv(x, w, out=out, alpha=1, beta=1)).item())
    """
    assert python(code) == "1.0"


def test_tuning_touches_none_of_the_callers_arrays(device, races):
    hosts = flipped(random((2, 4, 8, 8))), random((4, 4, 3, 3)), sliced(random((2, 4, 6, 6)))
    x, w, out = placed = [Placed(a, device) for a in hosts]
    with dnn.options(tune=True):
        run = dnn.plan(dnn.conv, x.array, w.array, out=out.array, beta=1)
    assert run.engine == races[0][-1]
    assert all(p.is_unchanged for p in placed)
    run(x.array, w.array, out=out.array)
    assert_close(out.read(), dnn.conv(*hosts[:2]) + hosts[2])


def test_tuning_an_op_that_runs_in_place(device, races):
    x = on(device, sliced(np.full((4, 8), -8, np.float32)))
    with dnn.options(tune=True):
        dnn.activation(x, "leaky_relu", coef=0.5, out=x)
    assert races
    assert_equal(x, np.full((4, 8), -4))


def test_the_winner_is_remembered_except_when_deterministic(device, races, python):
    usual, repeatable = _engine(device), _engine(device, deterministic=True)
    assert not races
    winner = _engine(device, tune=True)
    assert usual != winner == _engine(device) == _engine(device, tune=True)
    assert _engine(device, deterministic=True, tune=True) == repeatable
    assert len(races) == 1
    code = f"""
        import numpy as np, anydnn as dnn
        x, w = (dnn.to_device(np.ones(s, "f4"), {device!r}) for s in [(2, 4, 8, 8), (4, 4, 3, 3)])
        print(dnn.plan(dnn.conv, x[..., ::2], w).engine)
    """
    assert python(code) == winner


@pytest.mark.usefixtures("races")
@pytest.mark.parametrize("fate", ["cut", "cleared", "withdrawn"])
def test_a_winner_that_is_lost_gives_way_to_the_usual_choice(fate, cache_folder, monkeypatch):
    usual = _engine("cpu")
    assert _engine("cpu", tune=True) != usual
    (entry,) = cache_folder.rglob("*.entry")
    if fate == "cut":
        entry.write_bytes(entry.read_bytes()[:-3])
    elif fate == "cleared":
        dnn.cache.clear(disk=True)
    else:
        monkeypatch.setattr(winners, "recall", lambda search: "numpy:unheard-of")
    assert _engine("cpu") == usual


@pytest.mark.usefixtures("races")
def test_a_winner_holds_only_for_the_versions_that_it_was_timed_with(monkeypatch):
    usual, winner = _engine("cpu"), _engine("cpu", tune=True)
    with monkeypatch.context() as other:
        other.setattr(engines, "version", lambda family: "newer")
        assert _engine("cpu") == usual != winner == _engine("cpu", tune=True)
    assert _engine("cpu") == winner


def test_the_median_decides_not_a_lucky_or_a_first_run():
    times = {
        "steady": itertools.chain([50.0], itertools.repeat(1.0)),
        "lucky": itertools.chain([0.1, 1.1, 0.5], itertools.repeat(1.1)),
        "slow": itertools.repeat(3.0),
    }
    assert tuning._race(["slow", "lucky", "steady"], lambda name: next(times[name])) == "steady"


def test_stand_ins_are_as_aligned_as_new_arrays_unless_the_real_ones_are_not():
    for alignment, remainder in [(16, 0), (4, 4)]:
        tensor = Tensor((8,), (1,), np.dtype("f4"), storage=Storage(32, alignment))
        assert Bench(CPU, [tensor]).address(tensor) % 16 == remainder


def _lazy(launch):
    """Writes nothing, which no rival can do faster."""
    return lambda pointers, call: None


def _mistaken(launch):
    """Takes the result's old values for the image, and is otherwise a convolution."""
    return lambda pointers, call: launch([pointers[2], *pointers[1:]], call)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("spoil", [_lazy, _mistaken])
def test_a_wrong_candidate_does_not_win_however_fast(spoil, dtype, device, monkeypatch):
    hosts = random((2, 4, 8, 8), dtype), random((4, 4, 3, 3), dtype)
    expected = dnn.conv(*(a.astype(float) for a in hosts), padding=1)
    family = engines.families(parse(device))[-1]
    general = max((e for e in engines.registered(family, Conv) if e.blends), key=lambda e: e.rank)

    def offer(problem, target):
        kernel = next(iter(general.offer(problem, target))).build()
        yield Candidate("wrong", lambda: Kernel(spoil(kernel.launch)), Rank.FIRST)

    wrong = replace(general, offer=offer, rank=Rank.FIRST)
    monkeypatch.setitem(ENGINES, Conv, [*ENGINES[Conv], wrong])
    seen = []

    def race(names, measure):
        seen.append(next((name for name in names if "wrong" in name), names[0]))
        return seen[-1]

    monkeypatch.setattr(tuning, "_race", race)
    dnn.cache.clear()
    x, w = (dnn.to_device(a, device) for a in hosts)
    with dnn.options(tune=True, engine=family):
        run = dnn.plan(dnn.conv, x, w, padding=1)
    dnn.cache.clear()
    assert "wrong" in seen[0]
    assert "wrong" not in run.engine
    assert_close(run(x, w), expected)


def test_the_reference_runs_if_no_rival_is_right(monkeypatch):
    def offer(problem, target):
        return [Candidate(name, lambda: Kernel(_lazy(None)), Rank.FIRST) for name in "ab"]

    vendors = replace(engines.registered("onednn", Conv)[0], offer=offer)
    monkeypatch.setitem(ENGINES, Conv, [vendors, *engines.registered("numpy", Conv)])
    x, w = np.ones((2, 16, 12, 12), np.float32), np.ones((16, 16, 3, 3), np.float32)
    dnn.cache.clear()
    refusal = pytest.raises(dnn.UnsupportedError, match="gives wrong results; numpy:gemm is right")
    with dnn.options(tune=True, engine="onednn"), refusal:
        dnn.conv(x, w)
    for tune in True, False:
        with dnn.options(tune=tune):
            assert_equal(dnn.conv(x, w), np.full((2, 16, 10, 10), 144))
    dnn.cache.clear()
