"""``torch.compile(model, backend="anydnn")``: rewrite Dynamo's graph, then call Inductor."""

import copy
from collections.abc import Callable, Sequence
from importlib.metadata import entry_points
from typing import Any

import torch
from torch import fx

from anydnn.arrays import torch_private
from anydnn.errors import ArgumentError
from anydnn.torch import _flags
from anydnn.torch._backend.policy import Setup
from anydnn.torch._backend.rewrite import rewrite

_NAME = "anydnn"
_TAKE = "anydnn.take"


def backend(
    graph: fx.GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """The backend of ``torch.compile`` that is registered as "anydnn".

    It gives anydnn the layers that anydnn runs faster, and Inductor the rest.

    Parameters
    ----------
    graph, inputs
        From ``torch.compile``.
    mode : str, optional
        Inductor's.
    options : dict, optional
        Inductor's, and "anydnn.take": "faster", which is the default, or "all" for every layer
        that anydnn can run.
    """
    given = {name.replace("-", "_"): value for name, value in (options or {}).items()}
    inductors = torch_private.inductor_options(mode) | given
    take = inductors.pop(_TAKE, "faster")
    if take not in ("faster", "all"):
        raise ArgumentError(f"options[{_TAKE!r}] must be 'faster' or 'all'; got {take!r}")
    original, flags = fx.GraphModule(graph, copy.deepcopy(graph.graph)), _settings()
    setup = Setup(
        *(torch_private.is_on(name, inductors) for name in ("triton.cudagraphs", "freezing"))
    )
    took = rewrite(graph, _flags.options("conv"), take == "all", setup)
    compiled: Callable[..., Any] = torch_private.inductor(graph, inputs, inductors)
    if not took:
        return compiled
    variants = {flags: compiled}

    def run(*arguments: Any) -> Any:
        # Dynamo has no guard on cuDNN's flags, because PyTorch's own ops read them as they run.
        if (now := _settings()) not in variants:
            again = fx.GraphModule(original, copy.deepcopy(original.graph))
            variants[now] = torch.compile(again, backend=backend, mode=mode, options=options)
        return variants[now](*arguments)

    return run


backend.reset = torch_private.drop_cuda_graphs  # type: ignore[attr-defined]


def _settings() -> tuple[bool, bool]:
    return torch_private.allows_tf32("conv"), torch.backends.cudnn.deterministic


# PyTorch registers an entry point when it has loaded it, and refuses a name that is taken.
if not entry_points(group="torch_dynamo_backends", name=_NAME):
    torch_private.register_backend(_NAME, backend)
