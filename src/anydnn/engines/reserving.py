"""Kernels whose forward pass leaves the backward pass notes in a format of their own."""

from dataclasses import dataclass

from anydnn.engines.engine import Kernel


@dataclass(frozen=True, eq=False, kw_only=True)
class Reserving(Kernel):
    """What an engine builds for a backward problem that has no reserve yet."""

    method: str
    """Names the format. Both passes are then stated with it, and other engines decline them."""
    reserve_size: int
