"""The geometry of a convolution, and the measures by which its checks are counted."""

from typing import Any

from anydnn.engines.kernels.teams import power_of_two
from anydnn.problems.conv import ConvPass
from anydnn.problems.problem import Problem

Geometry = dict[str, Any]


def of(problem: Problem) -> Geometry:
    """As its engine sees it: channels first, and a convolution as its forward pass."""
    found: Geometry = {"pass": type(problem).__name__}
    if not isinstance(problem, ConvPass):
        return found
    window = problem.geometry.window
    return found | {
        **{name: tensor.shape for name, tensor in zip("xwy", problem.roles, strict=True)},
        **{key: getattr(window, key) for key in ("stride", "dilation", "padding", "extent")},
        "groups": problem.geometry.groups,
        "padding_mode": problem.geometry.padding_mode,
        "dtype": problem.roles[0].dtype.name,
        "x_strides": problem.roles[0].strides,
        "has_epilogue": problem.has_epilogue,
    }


def measures(geometry: Geometry) -> dict[str, Any]:
    """Each is the most along any axis, as a limit would state it."""
    if "stride" not in geometry:
        return {}
    axes = [*zip(geometry["x"][2:], geometry["extent"], geometry["padding"], strict=True)]
    past = ["window"] * any(max(pair) >= extent for _, extent, pair in axes)
    past += ["input"] * any(max(pair) > cells for cells, _, pair in axes)
    return {
        "dtype": geometry["dtype"],
        "stride": _step(max(geometry["stride"])),
        "dilation": _step(max(geometry["dilation"])),
        f"extent in {len(axes)}-D": power_of_two(max(geometry["extent"])),
        "padding": f"past the {' and the '.join(past)}" if past else "narrow",
        "channels": power_of_two(min(geometry["w"][1], geometry["w"][0] // geometry["groups"])),
    }


def _step(n: int) -> int:
    return n if n <= 16 else power_of_two(n)
