"""The adapted forms of a problem give what the problem itself gives."""

import numpy as np
import pytest

import anydnn as dnn
from anydnn.cuda.device import CPU
from anydnn.problems.conv import PRODUCT, Conv
from anydnn.problems.problem import Tensor
from anydnn.select import adapters
from tests import formulas
from tests.cases import filters
from tests.reference import check
from tests.samples import flipped, on, random, sliced

X, W, Y = (5, 4, 6, 6), (3, 4, 3, 3), (5, 3, 5, 6)
PADDING = [(1, 0), 1]


@pytest.fixture
def check_adapted(monkeypatch, no_plans):
    """`check`, on engines that are shown only the forms of a convolution that have `label`."""
    forms = adapters.forms

    def run(label, op, reference, arrays, **keywords):
        def chosen(problem, device):
            with monkeypatch.context() as inner:
                inner.setattr(adapters, "forms", forms)
                found = list(forms(problem, device))
            wanted = [form for form in found if label in form.label]
            return iter(wanted if wanted and hasattr(problem, "geometry") else found)

        monkeypatch.setattr(adapters, "forms", chosen)
        check(op, reference, arrays, wrt=(), blend=(2, -1), form=sliced, **keywords)
        assert label in dnn.plan(op, **arrays, **keywords).engine

    return run


@pytest.fixture
def low_limit(monkeypatch):
    """Indices that hold two or three items of the batch, and not all five."""
    monkeypatch.setattr(adapters, "_INDEX_LIMIT", 500)


def _fused():
    return {"x": random(X), "w": filters(W, np.float32), "bias": random(3), "residual": random(Y)}


@pytest.mark.parametrize("label", ["+packed", "+reordered", "+unfused"])
def test_packing_and_unfusing(label, check_adapted):
    arrays = _fused()
    arrays |= {"x": flipped(arrays["x"]), "w": sliced(arrays["w"])}
    check_adapted(label, dnn.conv, formulas.conv, arrays, padding=PADDING, activation="relu")


@pytest.mark.usefixtures("low_limit")
def test_a_split_batch_whose_last_piece_is_shorter(check_adapted):
    check_adapted("+split", dnn.conv, formulas.conv, _fused(), padding=PADDING, activation="relu")


@pytest.mark.parametrize("label", ["+split", "+unfused"])
@pytest.mark.parametrize(("suffix", "wanted", "other"), [("data", "x", "w"), ("filter", "w", "x")])
def test_the_adjoints(suffix, wanted, other, label, check_adapted, request):
    if label == "+split":
        request.getfixturevalue("low_limit")
    shapes = {"x": X, "w": W}
    arrays = {"dy": random(Y), other: random(shapes[other])}
    op, reference = getattr(dnn, f"conv_backward_{suffix}"), formulas.adjoint(formulas.conv, wanted)
    keywords = {f"{wanted}_shape": shapes[wanted], "padding": PADDING}
    check_adapted(label, op, reference, arrays, **keywords)


def test_an_empty_problem_needs_no_engine(device):
    run = dnn.plan(dnn.conv, *on(device, random((0, 4, 6, 6)), random(W)))
    assert (run.engine, run.candidates, run.workspace_size) == ("none", (), 0)


@pytest.mark.usefixtures("low_limit")
def test_items_that_interleave_are_not_cut_one_by_one():
    x = Tensor.empty((100, 4, 3), np.dtype("f4"), (1, 2, 0))
    w = Tensor.empty((4, 4, 1), x.dtype)
    forms = adapters.forms(Conv(x, w, None, None, x.like(), PRODUCT), CPU)
    assert len(next(form for form in forms if form.label == "+split").problems) == 3
