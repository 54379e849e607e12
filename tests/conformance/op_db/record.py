"""Runs entries of PyTorch's `op_db` on their own samples, and records the results and gradients.

Importing `op_db` freezes PyTorch's flags and changes Hypothesis' profile, and drawing a sample
seeds every generator. So this file is run as a process of its own, which never imports anydnn::

    python record.py FOLDER NAME:DTYPE ...
"""

import pickle
import sys
from pathlib import Path


def _sample(torch, op, given):
    """The fields of an `entries.Sample`. The results are computed in double precision."""
    from torch.utils._pytree import tree_leaves, tree_map_only

    def widened(a):
        is_inexact = a.is_floating_point() or a.is_complex()
        dtype = torch.promote_types(a.dtype, torch.float64) if is_inexact else a.dtype
        return a.detach().to(dtype, copy=True).requires_grad_(a.requires_grad)

    call = (given.input, *given.args), given.kwargs
    args, kwargs = tree_map_only(torch.Tensor, widened, call)
    tensors = [a for a in tree_leaves((args, kwargs)) if torch.is_tensor(a)]
    results = tree_leaves(op(*args, **kwargs))
    dy, grads = None, {}
    if results[0].requires_grad:
        dy = torch.randn_like(results[0], dtype=given.input.dtype)
        wanted = {place: a for place, a in enumerate(tensors) if a.requires_grad}
        found = torch.autograd.grad(results[0], [*wanted.values()], widened(dy))
        grads = dict(zip(wanted, found, strict=True))
    return tree_map_only(torch.Tensor, lambda a: a.numpy(force=True), (*call, results, dy, grads))


def main(folder, *keys):
    import torch
    from torch.testing._internal.common_methods_invocations import op_db

    ops = {op.full_name: op for op in op_db}
    for key in keys:
        name, dtype = key.split(":")
        op, dtype = ops[name], getattr(torch, dtype)
        has_gradient = dtype.is_floating_point or dtype.is_complex
        samples = [_sample(torch, op, s) for s in op.sample_inputs("cpu", dtype, has_gradient)]
        (Path(folder) / key).write_bytes(pickle.dumps(samples))


if __name__ == "__main__":
    main(*sys.argv[1:])
