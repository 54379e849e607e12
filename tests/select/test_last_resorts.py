"""No call of the benchmarks' sweep may land on a last resort, on any of four GPUs.

Nothing runs. `absent_gpu` says how much of the planning is real, and tests/data/README.md where
the profiles come from.
"""

from contextlib import suppress

import pytest

import anydnn as dnn
from anydnn import cudnn
from anydnn.engines.engine import Rank
from benchmarks.sweep import planning
from benchmarks.sweep.calls import cases
from benchmarks.sweep.draw import BUDGETS
from tests.select import absent_gpu

pytestmark = pytest.mark.cpu

CARDS = {card: absent_gpu.described(card) for card in ("h100", "a100", "l4", "t4")}
CALLS = {f"seed{seed}-{case.id}": case for seed in (0, 1) for case in cases(seed, BUDGETS["cuda"])}

VERSION = 92900
"""Of the cuDNN whose heuristics have a float32 engine for every call that needs one on an L4."""


class LastResortError(AssertionError):
    pass


def known_cause(card, name):
    """Why this call is known to land on a last resort, or None."""
    case, is_old = CALLS[name], CARDS[card].capability < 80
    has_many_queries = case.op == "attention" and case.operands["q"].shape[2] > 1
    has_no_cores = is_old and has_many_queries and case.dtype != "float16"
    return "attention in a dtype that the card's tensor cores lack" if has_no_cores else None


def expectations():
    has_other_heuristics = False
    with suppress(dnn.LibraryError):
        has_other_heuristics = cudnn.version() != VERSION
    for card in CARDS:
        for name, case in CALLS.items():
            cause, is_sure = known_cause(card, name), True
            is_plain_float32 = case.dtype == "float32" and not case.tf32
            if (
                has_other_heuristics
                and card == "l4"
                and is_plain_float32
                and case.op.startswith("conv")
            ):
                cause, is_sure = "this cuDNN's heuristics may offer only TF32 engines", False
            mark = pytest.mark.xfail(reason=cause, raises=LastResortError, strict=is_sure)
            yield pytest.param(card, name, marks=[mark] if cause else [], id=f"{card}-{name}")


@pytest.fixture(scope="module")
def routes():
    with pytest.MonkeyPatch.context() as monkeypatch:
        yield absent_gpu.stand_in(monkeypatch)
    dnn.cache.clear()


@pytest.fixture
def planned(routes, cudnn_library):
    """Each step of a call on a card, copies and the like included, with its route."""

    def plan(card, case):
        choices = planning.choices(case, planning.placeholders(case, CARDS[card]))
        return [(step.problem, routes[step.kernel]) for _, steps in choices for step in steps]

    return plan


def refuse_last_resorts(case, steps):
    """Routes of the last rank, and the general recurrent kernel, whose rank is the usual one."""
    slow = [
        f"{type(problem).__name__} on {route.name}"
        for problem, route in steps
        if route.rank is Rank.LAST or route.candidate.name == "sequences"
    ]
    if slow:
        raise LastResortError(f"{case}: {', '.join(slow)}")


@pytest.mark.parametrize(("card", "name"), list(expectations()))
def test_a_call_has_a_fast_engine(planned, card, name):
    steps = planned(card, CALLS[name])
    assert steps
    refuse_last_resorts(CALLS[name], steps)


def test_the_direct_convolution_counts_as_a_last_resort(planned):
    case = next(c for c in CALLS.values() if c.family == "conv-2d" and c.dtype == "float32")
    with dnn.options(engine="kernels"), pytest.raises(LastResortError, match="kernels:direct"):
        refuse_last_resorts(case, planned("l4", case))


def test_a_t4_multiplies_bfloat16_in_float32(planned):
    """It has no tensor cores for that dtype, so the best there is runs at float32's speed."""
    products = ("conv", "conv_transpose", "dense", "matmul")
    chosen = [case for case in CALLS.values() if case.op in products and case.dtype == "bfloat16"]
    dtypes = {
        tensor.dtype.name
        for case in chosen
        for problem, route in planned("t4", case)
        if route.engine.family == "cudnn"
        for tensor in problem.tensors.values()
    }
    assert dtypes == {"float32"}
