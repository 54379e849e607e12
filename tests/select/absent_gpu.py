"""Choosing engines for a GPU that is only a profile.

All our rules of choice run as they are, and the real cuDNN builds every convolution. The rest needs
a card or takes too long, and is replaced at the point where our rules have handed it over:

- our kernels are assumed to compile;
- cuBLAS is assumed to take each product, and cuDNN each graph of attention;
- cuDNN is assumed to take each recurrent network, except in bfloat16 without tensor cores for it.
"""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

from anydnn import engines
from anydnn.cuda.device import Device
from anydnn.engines.cudnn import attention, matmul, rnn
from anydnn.engines.engine import ENGINES, Candidate, Kernel
from anydnn.engines.kernels import launches
from anydnn.errors import UnsupportedError
from anydnn.select.routes import Search


def described(card):
    path = Path(__file__).parents[1] / "data" / f"{card}-device.json"
    return Device.from_profile(path.read_text())


def stand_in(monkeypatch):
    """Returns a dict, which gets the route of each kernel that is built from now on."""
    for family in "cudnn", "kernels":  # one that signed up later would be lost with the patches
        engines.load(family)
    for kind, registered in list(ENGINES.items()):
        monkeypatch.setitem(ENGINES, kind, [_as_if_present(engine) for engine in registered])
    fused = Candidate("attention", lambda: Kernel(_never))
    monkeypatch.setattr(attention, "graphs", SimpleNamespace(candidates=lambda *_: [fused]))
    monkeypatch.setattr(matmul, "Product", lambda *_: SimpleNamespace(**vars(Kernel(_never))))
    monkeypatch.setattr(rnn, "_build", _network)
    monkeypatch.setattr(rnn, "_described", lambda *_: SimpleNamespace(reserve_size=1))
    monkeypatch.setattr(launches, "_launcher", lambda *_: Kernel(_never))

    routes, build = {}, Search.build

    def noted(search, route):
        routes[kernel := build(search, route)] = route
        return kernel

    monkeypatch.setattr(Search, "build", noted)
    return routes


def _never(*arguments):
    raise AssertionError("nothing can run on a profile")


def _network(problem, target, name):
    if problem.x.dtype.name == "bfloat16" and not target.device.multiplies_bfloat16:
        raise UnsupportedError("is not known to take bfloat16 on this GPU")
    return Kernel(_never)


def _as_if_present(engine):
    """cuBLAS and cuDNN's recurrent networks decline a device that has a profile."""
    if engine.offer.__module__ not in (matmul.__name__, rnn.__name__):
        return engine

    def offer(problem, target):
        return engine.offer(problem, target._replace(device=replace(target.device, profile=None)))

    return replace(engine, offer=offer)
