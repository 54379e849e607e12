"""Sampling in every mode, of images and of volumes."""

from benchmarks.sweep.case import Case, Operand
from benchmarks.sweep.draw import Draw

# The model, channels, sides, the mode and the padding.
_WARPS = [
    ("VoxelMorph", 1, (160, 192, 224), "linear", "zeros"),
    ("integration of a velocity field", 3, (80, 96, 112), "linear", "replicate"),
    ("warp of a segmentation", 1, (128, 128, 128), "nearest", "replicate"),
    ("3-D augmentation", 4, (96, 96, 96), "linear", "reflect"),
    ("face reenactment", 32, (16, 64, 64), "linear", "zeros"),
    ("augmentation", 3, (256, 256), "cubic", "reflect"),
    ("video super-resolution", 64, (64, 112), "nearest", "zeros"),
    ("depth from video", 3, (192, 640), "linear", "replicate"),
]


def _warp(draw: Draw) -> Case:
    model, channels, sides, mode, padding = draw.deal(_WARPS)
    x = draw.image(channels, sides, len(sides) / channels)
    grid = Operand((x.shape[0], *x.shape[2:], len(sides)), "grid", is_constant=mode == "nearest")
    operands, aligned = {"x": x, "grid": grid}, draw.chance(0.5)
    return draw.case(
        model, "grid_sample", operands, mode=mode, padding_mode=padding, align_corners=aligned
    )


FAMILIES = {"warp": (_warp, 8)}
