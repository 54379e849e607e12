"""Resizing by short sums, on resize_tables.cu."""

import math
from typing import NamedTuple

from anydnn.arrays import dtypes
from anydnn.cuda.device import Device
from anydnn.engines.kernels.gather.resize_teams import SHORT
from anydnn.engines.kernels.gather.stretch import Pass
from anydnn.engines.kernels.indexing import Walk, divisor, index_type, pack_width
from anydnn.engines.kernels.launches import BLOCK, Launch, blocks
from anydnn.engines.kernels.pointwise.elementwise import as_bits
from anydnn.engines.kernels.teams import power_of_two
from anydnn.problems.resize import Weighting

_SHARED = 48 << 10
_ROW_BYTES = {"int": 16, "int64": 32}
_MOST_ROWS = 512
"""Of a tile."""
_DEEPEST = 8
"""The rows of a thread."""
_THREADS_PER_MULTIPROCESSOR = 1024
"""These fill a GPU. More would only repeat the work that comes before a thread's first row."""
_LONGEST_UNROLLED = 8
_MOST_UNROLLED = 64
"""The loads for one row of a thread."""
_WIDEST_READ = 16
"""The bytes that a cell reads further on than its neighbour, over all its terms."""


class _Tile(NamedTuple):
    """A block has `across` by `down` threads, and each has `run` columns of `depth` rows."""

    across: int
    down: int
    run: int
    depth: int

    @classmethod
    def of(cls, rows: int, columns: int, run: int, filled: int) -> "_Tile":
        wanted = blocks(columns, run)
        across = wanted if wanted <= BLOCK // 2 else max(BLOCK // power_of_two(rows), 64)
        if wanted < 4 * across:  # a last tile that is nearly empty would be a large part
            across = blocks(wanted, blocks(wanted, across))
        down = min(BLOCK // across, rows)
        depth = min(round(rows * wanted / filled), _DEEPEST, _MOST_ROWS // down)
        return cls(across, down, run, min(max(depth, 1), blocks(rows, down)))


def by_tables(p: Pass, device: Device) -> Launch | None:
    """None if the sums are too long for it."""
    source, result = p.source, p.result
    if source.dtype not in dtypes.FLOATS:  # these are only moved
        source, result = as_bits(source), as_bits(result)
    order = [a for a in result.order if max(source.shape[a], result.shape[a]) > 1]
    resized = p.resized or [result.ndim - 1]
    counts = [p.terms[a - 2] for a in resized]
    along, index = resized[-1], index_type(source, result, reach=result.size)
    inside = order[order.index(along) + 1 :] if along in order else []
    outer = Walk.of([source, result], [a for a in order if a not in (*resized, *inside)])
    inner = Walk.of([source, result], inside)
    width = pack_width([source, result], *inner.axes[-1]) if inside else 1
    inner = inner.in_packs(width)
    rows = outer.size * math.prod(result.shape[a] for a in resized[:-1])
    columns = result.shape[along] * inner.size
    filled = _THREADS_PER_MULTIPROCESSOR * device.multiprocessors

    run = stored = 1
    if width == 1:
        line = Walk.of([result], [along, *inside])
        spread = source.shape[along] / result.shape[along] * source.dtype.itemsize
        # A thread with neighbouring columns puts the reads of a warp that much further apart.
        if line.rank == 1 and spread * math.prod(counts) <= _WIDEST_READ:
            stored = pack_width([result], *line.axes[0])
        run = _run(counts, stored, columns, rows * columns // filled)
        stored = min(stored, run)

    tile = _Tile.of(rows, columns, run, filled)
    tile_rows, tile_columns = tile.down * tile.depth, tile.across * run
    unrolled = _unrolled(counts, run)
    # In a small call a thread finds its own weights sooner, unless each has to be normalized.
    is_wide = p.weighting in (Weighting.WIDE_TENT, Weighting.WIDE_CUBIC)
    is_quick = rows * columns < filled and not is_wide
    shares = not unrolled[-1] or (tile.down * inner.size > 1 and not is_quick)
    axes, size = [], 0
    for place, (a, count) in enumerate(zip(resized, counts, strict=True)):
        within = math.prod(result.shape[b] for b in resized[place + 1 : -1])
        extent, within = (tile_columns, inner.size) if a == along else (tile_rows, within)
        slots = min(blocks(extent - 1, within) + 1, result.shape[a])
        pitch = unrolled[place] or count | 1  # an odd one spreads the slots over the banks
        sizes = divisor(result.shape[a]), divisor(count)
        axes.append((p.encoded(a), sizes, source.strides[a], result.strides[a], slots, pitch, size))
        size += blocks(slots * pitch, 4) * 4
    shared = size * p.weight_dtype.itemsize + tile_rows * _ROW_BYTES[index]
    if shared > _SHARED or max(counts) > SHORT:
        return None
    across = blocks(columns, tile_columns)
    tiles = rows, columns, tile_rows, size, divisor(across), divisor(inner.size)
    packs = width, run, stored, source.strides[along] == 1, shares
    types = source.dtype, result.dtype, result.blend
    return Launch(
        "gather/resize_tables.by_tables",
        (*types, *packs, index, outer.rank, inner.rank, p.stretch_type, *unrolled),
        (source, result),
        (axes, outer.encoded(), inner.encoded(), tiles),
        (across * blocks(rows, tile_rows),),
        (tile.across, tile.down),
        shared,
        starts_early=True,
    )


def _run(counts: list[int], stored: int, columns: int, waves: int) -> int:
    """The columns of a thread, which share the work on a row. One each would take `waves`."""
    run = 8 if stored >= 8 and counts[-1] == 1 else 4
    loads = max(2 * math.prod(counts[-2:]), 4 * counts[-1])  # a column's, with room for weights
    while run > max(min(waves, columns // 4, _MOST_UNROLLED // loads), 1):
        run //= 2
    return run


def _unrolled(counts: list[int], run: int) -> list[int]:
    """The counts of the loops that are unrolled, from the innermost out, and 0 for the others."""
    return [
        n
        if max(counts[a:]) <= _LONGEST_UNROLLED and run * math.prod(counts[a:]) <= _MOST_UNROLLED
        else 0
        for a, n in enumerate(counts)
    ]
