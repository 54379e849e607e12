"""Every case that ONNX generates for an operator that we cover passes, or a rule excludes it."""

import numpy as np
import pytest

pytest.importorskip("onnx")

from tests.conformance import page
from tests.conformance.cases import OPERATORS, Excluded, cases


def _is_recorded():
    return page.RELEASE in page.PATH.read_text()


@pytest.mark.parametrize("name", sorted(OPERATORS))
def test_the_cases_of_an_operator_pass(name, device):
    if not cases(name) and not _is_recorded():
        pytest.skip(f"{page.RELEASE}has no cases for {name}")
    passed, failures = 0, []
    for case in cases(name):
        try:
            case.check(device)
            passed += 1
        except Excluded:
            pass
        except Exception as error:
            error.add_note(f"in {case.name}")
            failures.append(error)
    if failures:
        raise ExceptionGroup(f"{name} fails {len(failures)} of its cases", failures)
    assert passed


def test_a_wrong_result_would_fail():
    case = cases("Relu")[0]
    with pytest.raises(AssertionError):
        case._replace(outputs={0: case.outputs[0] * np.float32(1.002)}).check("cpu")


def test_the_page_is_up_to_date():
    if not _is_recorded():
        pytest.skip(f"the page was not made with {page.RELEASE}")
    assert page.PATH.read_text() == page.render(), "run python -m tests.conformance.page"
