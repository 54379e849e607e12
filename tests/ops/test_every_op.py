"""What holds for every op, tried on seeded random calls out of the catalogue."""

import inspect
import re

import numpy as np
import pytest

import anydnn as dnn
from anydnn.arrays.view import channels_last
from anydnn.select import adapters
from tests import catalogue
from tests.catalogue.draw import Draw, arrays, mapped
from tests.samples import Placed, assert_equal, values
from tests.trials import MANNERS, Trial

every_op = pytest.mark.parametrize("name", catalogue.OPS)


def _draws(name, count, **shares):
    start = 1000 * int.from_bytes(name.encode()) % 999_983
    return [Draw(seed, 0, **shares) for seed in range(start, start + count)]


def _run(trial, device):
    try:
        trial.run(device)
    except Exception as error:
        error.add_note(f"{trial.draw}: {trial}")
        raise


@every_op
def test_any_view_gives_the_result_of_a_packed_copy_and_no_input_changes(name, device):
    """On a GPU most calls compile a kernel, so the soak is left to try many."""
    manners = ("vjp", *MANNERS) * 2 if device == "cpu" else ("vjp", "capture")
    for draw, manner in zip(_draws(name, len(manners), empty=0), manners, strict=True):
        _run(Trial(name, draw, manner), device)


@every_op
def test_empty_arrays(name, device):
    for draw in _draws(name, 3 if device == "cpu" else 1, empty=1):
        _run(Trial(name, draw, "vjp"), device)


@every_op
def test_an_engine_reads_the_strides_that_an_adapter_gives_it(name, device, monkeypatch):
    """In the backward pass alone: an engine that misreads its own tables in both would get by."""
    forms = adapters.forms

    def reordered_first(problem, device):
        if "Backward" in type(problem).__name__:
            yield adapters.Form.of("+last", problem, adapters._packed(problem, channels_last))
        yield from forms(problem, device)

    monkeypatch.setattr(adapters, "forms", reordered_first)
    dnn.cache.clear()
    with dnn.options(engine="numpy" if device == "cpu" else "kernels"):
        _run(Trial(name, *_draws(name, 1, empty=0), "vjp"), device)
    dnn.cache.clear()


@every_op
def test_a_nan_is_never_lost(name, gpu):
    for draw in _draws(name, 1, empty=0):
        _run(Trial(name, draw, "call", nans=1), gpu)


def _respelt(value):
    """With lists for tuples, and NumPy's scalars for Python's."""
    if isinstance(value, tuple | list) and not any(isinstance(v, np.ndarray) for v in value):
        return [_respelt(item) for item in value]
    return np.array(value)[()] if type(value) in (bool, int, float, str) else value


@pytest.mark.cpu
@every_op
def test_lists_and_numpy_scalars_mean_the_same(name):
    for draw in _draws(name, 3):
        arguments = catalogue.arguments(name, draw)
        respelt = {key: _respelt(v) for key, v in mapped(lambda _, a: a.copy(), arguments).items()}
        results = [getattr(dnn, name)(**given) for given in (arguments, respelt)]
        plain, other = (y[0] if isinstance(y, tuple) else y for y in results)
        assert_equal(other, values(plain))


NONSENSE = (object(), "nonsense", {1: 1}, 1j, [[None]], np.array(["text"]))
TAKE_COMPLEX = ("add", "subtract", "multiply", "divide", "where")
"""For these a complex number is a valid operand."""
DOUBTFUL = (None, -1, 0, 1.5, True, np.nan, 2**40, 2**70, (), (1,) * 9, np.arange(99))
"""Some parameter or other takes each of these."""


def _spoilt(a):
    """Other shapes and dtypes, of which some ops take some."""
    yield from (a[None], a[..., None], a.ravel(), np.zeros([n + 1 for n in a.shape], a.dtype))
    yield from (np.zeros(a.shape, dtype) for dtype in ("f2", "f8", "i4", "u1", "?", "c8"))


def _refusal(op, arguments, device):
    """The error, once it is clear that nothing was written; or None."""
    placed = []

    def place(_, a):
        if a.dtype.kind == "U":
            return a
        placed.append(Placed(a, device))
        return placed[-1].array

    given = {key: v for key, v in arguments.items() if key != "arrays" or _is_arrays(v)}
    try:
        op(**arguments | mapped(place, given))
    except dnn.Error as error:
        assert all(p.is_unchanged for p in placed)
        return error
    return None


def _is_arrays(value):
    return isinstance(value, list) and all(isinstance(a, np.ndarray) for a in value)


@every_op
def test_an_invalid_argument_is_named_and_nothing_is_written(name, device):
    op, (draw,) = getattr(dnn, name), _draws(name, 1, empty=0)
    good, parameters = catalogue.arguments(name, draw), inspect.signature(op).parameters
    good.pop("return_indices", None)
    if "out" in parameters and "out" not in good:
        good["out"] = np.full_like(op(**good), 7)
    assert _refusal(op, good, device) is None  # its plan must not let the others pass
    has_labels = any(a.dtype.kind == "i" for a in arrays(good).values())
    for key in parameters:
        others = _spoilt(good[key]) if isinstance(good.get(key), np.ndarray) else ()
        for index, value in enumerate((*NONSENSE, *DOUBTFUL, *others)):
            error = _refusal(op, good | {key: value}, "cpu")
            message, case = str(error), f"{key}={value!r:.60} among {list(arrays(good))}"
            is_operand = type(value) is complex and key in ("a", "b") and name in TAKE_COMPLEX
            if index < len(NONSENSE) and not is_operand:
                assert re.match(rf"{name}: .*\b{key}\b", message), case
            elif error and not isinstance(error, dnn.OutOfMemoryError):
                # Of two arguments that do not agree, either may be named.
                assert re.match(rf"{name}: .*\b({'|'.join(parameters)})\b", message), case
            is_moved = isinstance(value, np.ndarray) and key not in arrays(good)
            if error and device != "cpu" and not is_moved and draw.chance(0.3):
                there = _refusal(op, good | {key: value}, device)
                # The values of labels and lengths on a GPU cannot be checked.
                if there or not has_labels:
                    assert str(there).replace("got Array", "got ndarray") == message, case
