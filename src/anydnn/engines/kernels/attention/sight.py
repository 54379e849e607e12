"""The lengths, causality and the window, as sight.cuh takes them."""

from anydnn.problems.attention import AttentionPass

_NO_WINDOW = 1 << 62


def sight(problem: AttentionPass) -> tuple[int, ...]:
    """A ``Visibility``."""
    lengths = problem.lengths
    layout = (lengths.dtype.itemsize, lengths.byte_strides[0]) if lengths else (0, 0)
    return int(problem.causal), min(problem.window or _NO_WINDOW, _NO_WINDOW), *layout
