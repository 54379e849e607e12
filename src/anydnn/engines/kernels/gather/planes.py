"""Threads that take several planes of an image, for kernels that work hard to find their terms."""

from collections.abc import Sequence

from anydnn.engines.kernels.images import Cells
from anydnn.engines.kernels.indexing import index_type, pack_width
from anydnn.engines.kernels.launches import blocks
from anydnn.problems.problem import Tensor

_PLANES = 4


def stacked(written: Tensor, images: Sequence[Tensor], reach: int) -> tuple[int, Cells]:
    """The planes to a thread, and the threads. Channels that lie together go in packs instead."""
    batch, channels, *spatial = written.shape
    channels_last = channels > 1 and [a for a in written.order if written.shape[a] > 1][-1] == 1
    planes = width = 1
    if channels_last:
        width = pack_width(images, channels, [image.strides[1] for image in images])
    if width == 1 and channels > 1 and (not channels_last or channels <= _PLANES):
        planes = _PLANES
    shape = (batch, blocks(channels, planes), *spatial)
    return planes, Cells.of(shape, channels_last, width, index_type(*images, reach=reach))
