"""The engines, in one folder per family and one file per family of ops.

A family's ``__init__`` has `version()`, which names the code whose speed tuning measures.
"""

from functools import cache
from importlib import import_module
from types import ModuleType

from anydnn import lazy
from anydnn.cuda.device import Device
from anydnn.engines.engine import ENGINES, Engine, Target
from anydnn.problems.problem import Problem

_HOMES = {
    "argmax": {"cudnn": "", "kernels": "reduction"},
    "attention": {"cudnn": "attention", "kernels": "attention"},
    "conv": {"cudnn": "conv matmul", "kernels": "conv"},
    "conv_norm": {"cudnn": "", "kernels": "fused"},
    "ctc": {"cudnn": "", "kernels": "reduction"},
    "dropout": {"cudnn": "", "kernels": "pointwise"},
    "elementwise": {"cudnn": "", "kernels": "pointwise"},
    "embedding": {"cudnn": "", "kernels": "gather"},
    "filter": {"cudnn": "", "kernels": "filter"},
    "local_response": {"cudnn": "", "kernels": "norm"},
    "loss": {"cudnn": "", "kernels": "reduction"},
    "matmul": {"cudnn": "matmul", "kernels": "conv matmul"},
    "norm": {"cudnn": "", "kernels": "norm"},
    "norm_product": {"cudnn": "", "kernels": "norm"},
    "pad": {"cudnn": "", "kernels": "gather"},
    "pool": {"cudnn": "", "kernels": "pool"},
    "reduce": {"cudnn": "", "kernels": "reduction"},
    "resize": {"cudnn": "", "kernels": "gather"},
    "sampling": {"cudnn": "", "kernels": "gather"},
    "softmax": {"cudnn": "", "kernels": "reduction"},
    "take": {"cudnn": "", "kernels": "gather"},
    "unfold": {"cudnn": "", "kernels": "conv"},
    "update": {"cudnn": "", "kernels": "pointwise"},
}
"""For a file of problems, the files and folders of a family that have engines for them. A first
call imports only those, and the whole family where nothing is said here."""


def families(device: Device) -> tuple[str, ...]:
    """The families that run on `device`, in order of preference within a rank."""
    return ("cudnn", "kernels") if device.is_gpu else ("onednn", "numpy")


def load(family: str) -> ModuleType:
    """Import all the family's files, which register its engines."""
    return _imported(family)


def version(family: str) -> str:
    found: str = import_module(f"{__name__}.{family}").version()
    return found


def registered(family: str, kind: type[Problem]) -> list[Engine]:
    homes = _HOMES.get(kind.__module__.removeprefix("anydnn.problems."), {})
    if family in homes:
        for name in homes[family].split():
            _imported(f"{family}.{name}")
    else:
        load(family)
    return [engine for engine in ENGINES[kind] if engine.family == family]


def allowed(kind: type[Problem], target: Target) -> list[Engine]:
    """Those of the device's families, or of the one that is forced."""
    found = (
        engine
        for family in families(target.device)
        if target.options.family in (None, family)
        for engine in registered(family, kind)
    )
    return sorted(found, key=lambda engine: not engine.leads)


@cache
def _imported(name: str) -> ModuleType:
    return lazy.import_all(f"{__name__}.{name}")
