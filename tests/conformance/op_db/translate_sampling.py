"""`grid_sample`. PyTorch has no entry for `affine_grid`."""

import anydnn as dnn
from tests.conformance.op_db.entries import entry

_MODES = {"bilinear": "linear", "nearest": "nearest", "bicubic": "cubic"}
_PADDINGS = {"zeros": "zeros", "border": "replicate", "reflection": "reflect"}


@entry("nn.functional.grid_sample")
def grid_sample(x, grid, mode, padding_mode, align_corners):
    mode, padding_mode = _MODES[mode], _PADDINGS[padding_mode]
    return dnn.grid_sample(
        x, grid, mode=mode, padding_mode=padding_mode, align_corners=align_corners
    )


@entry("grid_sampler_2d")
def grid_sampler(x, grid, mode, padding_mode, align_corners):
    return grid_sample(x, grid, [*_MODES][mode], [*_PADDINGS][padding_mode], align_corners)
