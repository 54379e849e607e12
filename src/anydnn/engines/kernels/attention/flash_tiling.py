"""How flash attention's kernels divide their work, and the shared memory that this takes."""

from dataclasses import dataclass, replace
from enum import Enum

from anydnn.cuda.device import Device
from anydnn.engines.kernels.launches import blocks

_SHARED, _USUAL_SHARED = {75: 64, 80: 163, 87: 163, 90: 227, 100: 227, 103: 227}, 99
"""The most that a block may have, in KiB, by compute capability."""
_RESERVED = 1 << 10
"""What the driver keeps of the shared memory for each block."""


class Role(Enum):
    """Which kernel."""

    FORWARD = "flash_forward.attend"
    QUERIES = "flash_queries.query_gradient"
    KEYS = "flash_keys.key_gradients"
    BIAS = "flash_bias.mask_gradient"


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
    tiling = _on_warpgroups(work) if _has_warpgroups(work) else _on_warps(work)
    while shared_size(work, tiling) > most_shared(work.device):
        tiling = _smaller(tiling)
    return tiling


def _has_warpgroups(work: Work) -> bool:
    return work.device.capability == 90 and work.itemsize == 2


def _on_warpgroups(work: Work) -> Tiling:
    """Small blocks on one multiprocessor hide each other's waits, which a large one cannot."""
    width, role = max(work.widths), work.role
    if width > 128:
        return Tiling(8 if work.owned > 64 and role is Role.FORWARD else 4, 64, 1, True)
    if width > 64:
        return Tiling(4, 64, 2, True)
    is_busy = work.drops or work.mask_itemsize > 1
    resident = {Role.FORWARD: 4, Role.QUERIES: 4, Role.KEYS: 3 if width <= 32 else 2, Role.BIAS: 3}
    return Tiling(4, 64, min(resident[role], 3 if is_busy else 4), True)


def _on_warps(work: Work) -> Tiling:
    warps = min(4, 1 << (blocks(work.owned, 16) - 1).bit_length())
    row = max(work.widths) * work.itemsize
    if warps == 4 and row >= 512 and work.role is not Role.FORWARD:  # only one block would fit
        return Tiling(8, 32)
    if warps == 1 and row >= 512:
        return Tiling(1, 16)
    is_narrow = row <= 128 or (work.itemsize == 4 and row <= 256 and work.role is Role.QUERIES)
    return Tiling(warps, 64 if is_narrow else 32)


def _smaller(tiling: Tiling) -> Tiling:
    fewest_warps, least_step = (4, 32) if tiling.uses_warpgroups else (1, 16)
    if tiling.warps > fewest_warps and (tiling.rows > 2 * tiling.step or tiling.step == least_step):
        return replace(tiling, warps=tiling.warps // 2)
    return replace(tiling, step=tiling.step // 2)


def most_shared(device: Device) -> int:
    return _SHARED.get(device.capability, _USUAL_SHARED) << 10


def shared_size(work: Work, tiling: Tiling) -> int:
    """Each kernel checks that its ``Memory`` fits."""
    rows, step = tiling.rows, tiling.step
    key, value = (blocks(width * work.itemsize, 128) * 128 for width in work.widths)
    queries, keys = (step, rows) if work.role is Role.KEYS else (rows, step)
    mask = (queries if work.mask_has_rows else 1) * (keys * work.mask_itemsize + 16)
    size = {
        Role.FORWARD: max(rows * key + 2 * step * (key + value) + 2 * mask, rows * value),
        Role.QUERIES: (rows + 2 * step) * (key + value) + 2 * mask,
        Role.KEYS: (rows + 2 * step) * (key + value) + 2 * mask + 32 * step,
        Role.BIAS: (rows + step) * (key + value) + mask,
    }[work.role]
    return blocks(size, 1024) * 1024


def parts(work: Work, tiling: Tiling, owners: int, steps: int) -> int:
    """Into how many parts to divide the `steps` of each of so many blocks, to fill the GPU."""
    by_memory = (most_shared(work.device) + _RESERVED) // (shared_size(work, tiling) + _RESERVED)
    room = work.device.multiprocessors * min(by_memory, max(tiling.blocks, 8 // tiling.warps))
    # A part has to be worth writing and reading again, which costs little if it has few rows.
    least = 2 if work.owned <= 16 or work.role is Role.BIAS else 8
    if work.is_causal and work.role is Role.KEYS:  # the first keys have twice the mean's work
        room, least = 4 * room, 2 * least
    count = min(room // owners, steps // least)
    return blocks(steps, blocks(steps, count)) if count > 1 else 1
