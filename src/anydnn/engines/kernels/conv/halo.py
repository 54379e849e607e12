"""16-bit convolutions with a stride of 1 between a few dozen channels, on halo.cu."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from anydnn.arrays import dtypes
from anydnn.arrays.view import Shape, channels_last, stacked
from anydnn.cuda.device import Device
from anydnn.engines.engine import Candidate, Kernel, Rank, Target, offers
from anydnn.engines.kernels.conv.implicit_gemm_products import Product, products
from anydnn.engines.kernels.expression import kind
from anydnn.engines.kernels.indexing import divisor, index_type
from anydnn.engines.kernels.launches import Launch, assemble, blocks, instance, ints
from anydnn.engines.kernels.reduction.reduce import adding_parts
from anydnn.errors import UnsupportedError
from anydnn.problems.conv import Conv, ConvBackwardData, ConvBackwardFilter, ConvPass
from anydnn.problems.problem import Tensor

_SIDE, _UNIT = 8, 16
"""The cells along a slab, and the bytes of 8 channels."""
_SHARED = 227 << 10
_STAGES = 5
_TAPS = range(4, 50)
_WIDEST = 128
_LEAST_PRODUCTS, _LEAST_USED = 1 << 31, 0.75


class _Tiling(NamedTuple):
    depth: int
    """The input channels of a patch."""
    columns: int
    slabs: tuple[int, int]
    """Along y and z."""
    groups: int

    @property
    def tile(self) -> Shape:
        return _SIDE, _SIDE * self.slabs[0], self.slabs[1]

    def patch(self, product: Product) -> Shape:
        return tuple(n + taps - 1 for n, taps in zip(self.tile, product.w.shape[1:4], strict=True))

    def shared(self, product: Product) -> int:
        inputs, *taps, _ = product.w.shape
        filters = (2 * blocks(inputs, self.depth) * self.depth * math.prod(taps) + 4) * self.columns
        return filters + self.groups * _patch_bytes(self.depth, *self.patch(product))

    def cycles(self, product: Product, device: Device) -> float:
        """Roughly. A product of 32 columns waits for shared memory: it takes 3/4 of one of 64."""
        inputs, *taps, outputs = product.w.shape
        each = max(device.multiprocessors // blocks(outputs, self.columns), 1)
        tiles = blocks(_count(product.y, self.tile), each)
        steps = math.prod(taps) * math.prod(self.slabs) * self.depth // 16
        busy = steps * (16 + self.columns // 4) + math.prod(self.patch(product)) * self.depth / 64
        return tiles * blocks(inputs, self.depth) * max(busy, (busy + 2500) / self.groups)


def _patch_bytes(depth: int, x: int, y: int, z: int) -> int:
    """As ``Patch`` pads its lines."""
    packs = depth // 8
    return _UNIT * z * y * packs * (x + (8 // packs - x) % (16 // packs))


def _count(image: Tensor, tile: Shape) -> int:
    return math.prod(map(blocks, image.shape[1:], (*tile, 1)))


def _product(problem: ConvPass) -> Product:
    """With the taps in rising order. The planes of a flat batch are taken for a volume."""
    x, w, y = problem.roles
    if isinstance(problem, ConvBackwardFilter):
        w = Tensor.empty(w.shape, x.dtype, channels_last(w.ndim))
        problem = Conv(x, w, None, None, y, problem.geometry)
    elif problem.bias and problem.bias.strides[1] != 1:
        raise UnsupportedError("needs a packed bias")
    (product,) = products(problem)
    if isinstance(problem, ConvBackwardData):
        origin = tuple(
            at - n + 1 for at, n in zip(product.origin, product.w.shape[1:4], strict=True)
        )
        product = replace(product, w=product.w.flip((1, 2, 3)), origin=origin)
    if x.ndim > 4:
        return product
    images = {"x": product.x, "residual": product.residual, "y": product.y}
    swapped = {name: t.permute((0, 1, 2, 4, 3)) for name, t in images.items() if t}
    return replace(product, **swapped)  # type: ignore[arg-type]


def _tilings(product: Product, device: Device) -> list[_Tiling]:
    """Those that fit, the likeliest to be fastest first. Registers bound a warpgroup's sums."""
    stacks = (1, 4), (4, 1), (1, 2), (2, 1)
    every = itertools.starmap(_Tiling, itertools.product((64, 32, 16), (64, 32), stacks, (4, 3)))
    fitting = [
        tiling
        for tiling in every
        if tiling.shared(product) <= _SHARED and tiling.columns * math.prod(tiling.slabs) <= 128
    ]
    return sorted(fitting, key=lambda tiling: tiling.cycles(product, device))


@offers(Conv, ConvBackwardData, rank=Rank.FIRST, leads=True)
def _image_passes(problem: Conv | ConvBackwardData, target: Target) -> Iterator[Candidate]:
    yield Candidate("halo", partial(_forward, problem, target), _rank(problem, target.device))


@offers(ConvBackwardFilter, rank=Rank.FIRST, blends=True, mixes=True)
def _gradient(problem: ConvBackwardFilter, target: Target) -> Iterator[Candidate]:
    yield Candidate("halo", partial(_backward, problem, target), _rank(problem, target.device))


def _rank(problem: ConvPass, device: Device) -> Rank:
    (x, w, _), window = problem.roles, problem.geometry.window
    is_plain = max(*window.stride, *window.dilation) == 1 and math.prod(window.size) in _TAPS
    if not is_plain or x.ndim < 4 or max(w.shape[:2]) > _WIDEST:
        raise UnsupportedError("is for small filters between few channels, without gaps")
    index = index_type(*problem.tensors.values())
    if device.capability != 90 or x.dtype.itemsize != 2 or index != "int":
        raise UnsupportedError("needs 16-bit data, 32-bit indices and compute capability 9.0")
    return Rank.FIRST if _beats_cudnn(problem) else Rank.SECOND


def _beats_cudnn(problem: ConvPass) -> bool:
    """Where its tiles would be half empty, and ours are not."""
    source, *_, result = problem.tensors.values()
    if isinstance(problem, ConvBackwardFilter):
        is_narrow, image = min(problem.dw.shape[:2]) < 64, problem.dy
    else:
        is_uneven = source.shape[1] % 32 > 0 and source.shape[1] < 96
        is_narrow, image = result.shape[1] <= 32 or is_uneven, result
    used = math.prod(n / (n + -n % _SIDE) for n in image.shape[-2:])
    return is_narrow and used >= _LEAST_USED and problem.products >= _LEAST_PRODUCTS


def _image(image: Tensor) -> bytes:
    return ints(*image.shape, *image.broadcast_strides[1:], 0)


def _tiles(product: Product, tile: Shape) -> list[object]:
    across = map(divisor, map(blocks, product.y.shape[1:], tile))
    return [*across, ints(*product.origin, _count(product.y, tile))]


def _forward(problem: Conv | ConvBackwardData, target: Target) -> Kernel:
    product = _product(problem)
    tiling = next(iter(_tilings(product, target.device)), None)
    if tiling is None:
        raise UnsupportedError("has no room in shared memory for these filters")
    x, w, residual, y = product.x, product.w, product.residual, product.y
    panels = blocks(y.shape[0], tiling.columns)
    count = min(_count(y, tiling.tile), max(target.device.multiprocessors // panels, 1))
    shape = instance("Shape", tiling.depth, tiling.columns, *w.shape[1:4], *tiling.slabs)
    images = map(_image, (x, residual or y, y))
    launch = Launch(
        "conv/halo.halo",
        (y.dtype, shape, tiling.groups, bool(residual), kind(problem.activation)),
        (x, w, problem.bias, residual, y),
        (
            problem.activation.coef,
            _tiles(product, tiling.tile),
            *images,
            ints(*w.broadcast_strides, 0),
        ),
        (panels, count),
        (128 * tiling.groups,),
        tiling.shared(product),
        starts_early=True,
    )
    return assemble(problem, target, launch)


def _backward(problem: ConvBackwardFilter, target: Target) -> Kernel:
    product = _product(problem)
    x, dy, dw, (*plane, depth) = product.x, product.y, problem.dw, product.w.shape[1:4]
    # The channels of a block.
    outputs = 32 if blocks(dy.shape[0], 32) % 2 else 64
    inputs = 32 if blocks(x.shape[0], 32) % 2 else outputs
    # Zeros beyond dy would turn an infinity in x into NaN for a tap that never meets it.
    if plane != [3, 3] or dy.shape[1] % _SIDE or dy.shape[2] % (128 // outputs):
        raise UnsupportedError("needs 3 x 3 taps in a plane, and whole steps over the result")
    height = 32 if outputs == 32 else 16
    tile, across = (_SIDE, height, 1), blocks(x.shape[0], inputs)
    panels = across * depth * blocks(dy.shape[0], outputs)
    count = min(_count(dy, tile), max(target.device.multiprocessors // panels, 1))
    order = stacked(channels_last(dw.ndim))
    parts = Tensor.empty((count * 64 // outputs, *dw.shape), dtypes.FLOAT32, order)
    stage = _patch_bytes(inputs, _SIDE + 2, height + 2, 1) + _patch_bytes(outputs, *tile)
    launch = Launch(
        "conv/halo.halo_backward_filter",
        (x.dtype, inputs, outputs, height),
        (dy, x, parts),
        (_tiles(product, tile), _image(x), _image(dy), divisor(across), divisor(depth)),
        (panels, count),
        (3 * 128,),
        _STAGES * stage,
        starts_early=True,
    )
    return assemble(problem, target, launch, adding_parts(parts, dw, target.device))
