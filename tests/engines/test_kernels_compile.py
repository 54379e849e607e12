"""Every CUDA kernel compiles, for the oldest GPU that we support and for an H100, with no GPU.

Kernels are templates, so the instances come from building every candidate for some sample calls.
"""

from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import anydnn as dnn
from anydnn.arrays import dtypes
from anydnn.cuda import compiler, launch
from anydnn.engines.kernels import launches
from anydnn.nn import update
from anydnn.problems.update import Method, Setting
from anydnn.select import adapters
from anydnn.select.joins import joined
from anydnn.select.routes import Search
from tests import catalogue
from tests.catalogue import filters
from tests.catalogue.operands import Small
from tools import op_table, sanitize

_SOURCES = sorted(Path(launches.__file__).parent.rglob("*.cu"))
_NEEDS = {
    "implicit_gemm": 90,
    "halo": 90,
    "cluster": 90,
    "stem": 80,
    **{f"flash_{name}": 80 for name in ("forward", "merge", "queries", "keys", "bias")},
    "thin": 80,
    "split_tf32": 80,
    "split_tf32_prepare": 80,
}
"""The files that need more than the oldest compute capability."""


def _calls(device):
    """Those of the catalogue, and the filters and an optimiser's step, which are no public ops."""
    a = Small(partial(op_table.placeholder, device=device), dtypes.BFLOAT16)
    yield from (op_table.sample(name, dtypes.BFLOAT16, device) for name in catalogue.OPS)
    yield from catalogue.calls("kernels", a)
    yield from filters.kernels(partial(a.array, dtype=np.float32))
    wide, counts = a.array(32, 16, dtype=np.float32), a.array(3, dtype=np.int32)
    number, setting = a.array(dtype=np.float32), Setting(1.0, 0.0, 0.9)
    stepped = update.Table(update.STEPPED, {"w": (a.rows, a.rows, *[wide] * 4)}, ((0,), (setting,)))
    method = Method("Adam", 2, clip_norm=1.0, accumulate=2)
    yield update.step, [stepped, number, counts, counts, counts, number], {"method": method}
    yield update.average, [update.Table(update.AVERAGED, {"w": (a.rows, wide, wide)}), number], {}


def _traces(device):
    """Those of `_calls`, and of a step of decoding: an attention that saves nothing, and two ops
    which only a capture would put side by side."""
    yield from (trace for call in _calls(device) for trace in op_table.traces(call))
    a = Small(partial(op_table.placeholder, device=device), dtypes.BFLOAT16)
    yield dnn.plan(dnn.attention, a.array(2, 2, 1, 64), a.heads, a.heads)._planned.trace
    x = a.array(1, 256)
    calls = (dnn.layer_norm, [x], {}), (dnn.dense, [x, a.array(256, 256)], {})
    first, second = (next(iter(op_table.traces(call))) for call in calls)
    (norm,), (product,) = first.tasks, second.tasks
    moved = product.problem.moved({product.problem.x.storage: norm.problem.y})
    normalized = replace(norm.problem, mean=None, inverse=None)
    tasks = [norm._replace(problem=normalized), product._replace(problem=moved)]
    yield SimpleNamespace(tasks=tasks, target=first.target)


def _searches(trace):
    for (stated, *_), _ in joined(trace.tasks):
        for form in adapters.forms(stated, trace.target.device):
            yield from (Search(problem, trace.target) for problem in form.problems)


@pytest.fixture(scope="module", params=[75, 90], ids="sm_{}".format)
def instances(request, nvrtc):
    """The capability, and each kernel's first instance in each file, with its arguments' sizes."""
    found = {source: {} for source in _SOURCES}

    def note(asked, sizes):
        source, expression, *_ = asked
        found[source].setdefault(expression.partition("<")[0], (expression, sizes))

    # Plans are kept by device, so a new one keeps these hollow kernels from other tests.
    device = replace(op_table.h100(), capability=request.param)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(launches, "compile_kernel", lambda *asked: asked)
        patch.setattr(launch, "_check", note)
        for deterministic in (False, True):
            with dnn.options(engine="kernels", deterministic=deterministic):
                traces = list(_traces(device))
            for search in (search for trace in traces for search in _searches(trace)):
                for route in search.routes():
                    search.build(route)
    return request.param, found


@pytest.mark.parametrize("source", _SOURCES, ids=lambda source: source.name)
def test_every_kernel_compiles_and_gets_the_arguments_that_it_declares(source, instances):
    capability, found = instances
    if capability < _NEEDS.get(source.stem, 0):
        assert not found[source], "it has to decline"
        return
    text = source.read_text()
    names = sanitize.KERNEL_NAME.findall(text)
    assert len(names) == text.count("__global__")
    assert found[source].keys() == set(names), "each kernel needs a sample call that reaches it"
    for expression, sizes in found[source].values():
        binary = compiler.compile_kernel(source, expression, capability)
        assert binary.symbol in binary.image
        launch._check(binary, sizes)
