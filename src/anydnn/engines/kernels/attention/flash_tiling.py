"""How flash attention's kernels divide their work, and the shared memory that this takes."""

from dataclasses import dataclass
from enum import Enum, auto

from anydnn.cuda.device import Device
from anydnn.engines.kernels.launches import blocks

_ENOUGH_WARPS = 8
_RESERVED = 1 << 10
"""What the driver keeps of the shared memory for each block."""


class Role(Enum):
    """What a kernel writes: the result, or some gradients."""

    FORWARD = auto()
    QUERIES = auto()
    KEYS = auto()
    """With the values' too, if that is wanted and there is room."""
    VALUES = auto()
    BIAS = auto()

    @property
    def owns_keys(self) -> bool:
        return self in (Role.KEYS, Role.VALUES)


@dataclass(frozen=True)
class Work:
    """What decides a kernel's tiles."""

    role: Role
    device: Device
    itemsize: int
    widths: tuple[int, int]
    """Of the keys and of the values, in multiples of 16."""
    mask_itemsize: int
    mask_has_rows: bool
    drops: bool
    is_causal: bool
    owned: int
    """The rows of one head that blocks share out."""
    streamed: int
    heads: int
    """In the whole batch."""


@dataclass(frozen=True)
class Tiling:
    """As in ``Flash`` of flash.cuh."""

    warps: int
    step: int
    blocks: int = 1
    """That a multiprocessor's registers must have room for."""
    uses_warpgroups: bool = False

    @property
    def rows(self) -> int:
        return 16 * self.warps


def choose(work: Work) -> Tiling:
    """The first that fits and gives a multiprocessor enough warps, or else the first that fits."""
    has_warpgroups = work.device.capability == 90 and work.itemsize == 2
    tilings = _on_warpgroups(work) if has_warpgroups else _on_warps(work)
    fitting = [t for t in tilings if _by_memory(work, t) and (t.warps <= 4 or work.owned > 64)]
    full = (t for t in fitting if t.warps * _by_memory(work, t) >= _ENOUGH_WARPS)
    return next(full, fitting[0]) if work.owned > 64 else fitting[0]


def _on_warpgroups(work: Work) -> list[Tiling]:
    """Small blocks on one multiprocessor hide each other's waits, which a large one cannot."""
    width, most = max(work.widths), 3 if work.drops or work.mask_itemsize > 1 else 4
    if work.role.owns_keys:
        most = 3 if width <= 32 else 2
    elif work.role is Role.BIAS:
        most = 3
    resident = most if width <= 64 else 2 if width <= 128 else 1
    return [Tiling(4, 64, resident, True), Tiling(8, 64, 1, True), Tiling(4, 32, 1, True)]


def _on_warps(work: Work) -> list[Tiling]:
    warps = min(4, 1 << (blocks(work.owned, 16) - 1).bit_length())
    row = max(work.widths) * work.itemsize
    is_narrow = row <= 128 or (work.itemsize == 4 and row <= 256 and work.role is Role.QUERIES)
    steps = (64, 32, 16) if is_narrow else (16,) if warps == 1 and row >= 512 else (32, 16)
    return [Tiling(n, step) for step in steps for n in (warps, 8)] + [Tiling(2, 16), Tiling(1, 16)]


def _by_memory(work: Work, tiling: Tiling) -> int:
    """How many blocks a multiprocessor's shared memory holds."""
    return (work.device.shared_memory + _RESERVED) // (shared_size(work, tiling) + _RESERVED)


def shared_size(work: Work, tiling: Tiling) -> int:
    """Each kernel checks that its ``Memory`` fits."""
    rows, step = tiling.rows, tiling.step
    key, value = (blocks(width * work.itemsize, 128) * 128 for width in work.widths)
    queries, keys = (step, rows) if work.role.owns_keys else (rows, step)
    mask = (queries if work.mask_has_rows else 1) * (keys * work.mask_itemsize + 16)
    size = {
        Role.FORWARD: max(rows * key + 2 * step * (key + value) + 2 * mask, rows * value),
        Role.QUERIES: (rows + 2 * step) * (key + value) + 2 * mask,
        Role.KEYS: (rows + 2 * step) * (key + value) + 2 * mask + 32 * step,
        Role.VALUES: max(rows * key + 8 * value + 2 * step * (key + value), rows * value)
        + 2 * mask
        + 32 * step,
        Role.BIAS: (rows + step) * (key + value) + mask,
    }[work.role]
    return blocks(size, 1024) * 1024


def parts(work: Work, tiling: Tiling, owners: int, steps: int) -> int:
    """Into how many parts to divide the `steps` of each of so many blocks, to fill the GPU."""
    resident = min(_by_memory(work, tiling), max(tiling.blocks, _ENOUGH_WARPS // tiling.warps))
    room = work.device.multiprocessors * resident
    # A part has to be worth writing and reading again, which costs little if it has few rows.
    least = 2 if work.owned <= 16 or work.role is Role.BIAS else 8
    if work.is_causal and work.role.owns_keys:  # the first keys have twice the mean's work
        room, least = 4 * room, 2 * least
    count = min(room // owners, steps // least)
    return blocks(steps, blocks(steps, count)) if count > 1 else 1
