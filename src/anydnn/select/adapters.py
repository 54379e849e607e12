"""Other forms of a problem, for when no engine takes it as it stands."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from anydnn.arrays import dtypes
from anydnn.arrays.operands import ALIGNMENT
from anydnn.arrays.view import Order, channels_last, row_major, stacked
from anydnn.cuda.device import Device
from anydnn.engines.engine import Rank
from anydnn.problems.attention import AttentionPass
from anydnn.problems.conv import ConvPass
from anydnn.problems.conv_norm import ConvAndNormalize
from anydnn.problems.elementwise import Copies, Copy, Fill, Upload
from anydnn.problems.norm_product import NormProduct
from anydnn.problems.problem import Problem, Tensor
from anydnn.problems.reduce import Reduce
from anydnn.select import channels, conv_forms, padding
from anydnn.select.form import Form

_INDEX_LIMIT = 1 << 31
_COPY_LIMIT = 1 << 28
"""The elements of a float32 or padded copy, where the batch can be cut."""


def forms(problem: Problem, device: Device) -> Iterator[Form]:
    """The problem as it stands and its adapted forms, those that take the least time first."""
    if isinstance(problem, ConvPass) and (faster := _aligned(problem, device)):
        yield from map(faster.then, forms(faster.main, device))
    yield Form.of("", problem, [problem])
    if isinstance(problem, Copy | Copies | Upload):  # the other forms are made of copies
        return
    if isinstance(problem, ConvAndNormalize | NormProduct):  # they save less than a copy takes
        return
    own, other = sorted((row_major, channels_last), key=lambda o: _misplaced(problem, o))
    packed, reordered = _packed(problem, own), _packed(problem, other)
    if len(packed) > 1:
        yield Form.of("+packed", problem, packed)
    if any(_lies_only(t, own, other) for t in problem.tensors.values()):
        yield Form.of("+reordered", problem, reordered)._replace(rank=Rank.SECOND)
    if outer := _restated(problem, device):
        yield from map(outer.then, forms(outer.main, device))


def without_empty(problem: Problem) -> list[Problem] | None:
    """What is left to do if a tensor is empty: nothing, or to write a sum of no terms."""
    if all(tensor.size for tensor in problem.tensors.values()):
        return None
    written = {name: tensor for name, tensor in problem.written.items() if tensor.size}
    kept = problem.among(problem.updated)
    zeros: list[Problem] = [Fill(tensor) for name, tensor in written.items() if name not in kept]
    return (problem.when_empty() or zeros) if written else []


def _aligned(problem: ConvPass, device: Device) -> Form | None:
    if not device.is_gpu or _needs_float32(problem, device) or not channels.padding_pays(problem):
        return None
    if pieces := _split(problem, _COPY_LIMIT):
        return Form.of("+split", problem, pieces)
    return Form.of("+padded", problem, channels.padded(problem))


def _restated(problem: Problem, device: Device) -> Form | None:
    """In simpler problems, which may be restated in their turn."""
    widens = _needs_float32(problem, device)
    if pieces := _split(problem, _COPY_LIMIT if widens else _INDEX_LIMIT):
        return Form.of("+split", problem, pieces)
    if isinstance(problem, ConvPass) and (form := conv_forms.within_limits(problem, device)):
        return form
    if widens:
        # NumPy's engines widen a tile at a time, so they need no copies.
        rank = Rank.FIRST if device.is_gpu else Rank.SECOND
        return Form.of("+widened", problem, _widened(problem))._replace(rank=rank, fits_tf32=True)
    if isinstance(problem, ConvPass):
        return conv_forms.unfused(problem, device)
    if isinstance(problem, AttentionPass) and device.is_gpu and (wider := _whole_packs(problem)):
        return Form.of("+padded", problem, padding.padded(problem, wider))
    simpler = problem.unfused()
    return Form.of("+unfused", problem, simpler) if simpler else None


def _whole_packs(problem: AttentionPass) -> dict[str, Tensor]:
    """Stand-ins for the tensors whose rows are not multiples of 16 bytes."""
    pack = ALIGNMENT // problem.q.dtype.itemsize
    return {
        name: Tensor.empty((*t.shape[:3], t.shape[3] + -t.shape[3] % pack), t.op_dtype)
        for name, t in problem.matrices.items()
        if t.shape[3] % pack
    }


def _needs_float32(problem: Problem, device: Device) -> bool:
    """Whether an engine that keeps to 16 bits would round too soon, or have no tensor cores."""
    if problem.among(problem.private):
        return False
    is_slow = problem.products > 0 and device.is_gpu and not device.multiplies_bfloat16
    return any(
        t.needs_range or (is_slow and dtypes.is_bfloat16(t.op_dtype))
        for t in problem.tensors.values()
    )


def _is_plain(tensor: Tensor, order: Order) -> bool:
    return tensor.is_packed(order) and tensor.alignment == ALIGNMENT and not tensor.blend


def _misplaced(problem: Problem, order_of: Callable[[int], Order]) -> int:
    """The bytes that lie in another memory order."""
    tensors = problem.tensors.values()
    return sum(t.nbytes for t in tensors if not t.packed(t.order).is_packed(order_of(t.ndim)))


def _lies_only(tensor: Tensor, one: Callable[[int], Order], other: Callable[[int], Order]) -> bool:
    """Whether a copy of it would lie in `one` order, and not in the `other`."""
    copy = tensor.packed(tensor.order)
    return copy.is_packed(one(copy.ndim)) and not copy.is_packed(other(copy.ndim))


def _packed(problem: Problem, order_of: Callable[[int], Order]) -> list[Problem]:
    """With packed, aligned stand-ins in one memory order. Copying an output back blends it."""
    keeps_range = not problem.among(problem.private)  # or else no engine could widen it
    stand_ins = {}
    for name, tensor in problem.tensors.items():
        order = order_of(tensor.ndim)
        is_wide = keeps_range and tensor.needs_range
        dtype = dtypes.FLOAT32 if is_wide else tensor.op_dtype
        if not (tensor.on_host or (_is_plain(tensor, order) and tensor.dtype == dtype)):
            stand_in = Tensor.empty(tensor.shape, tensor.op_dtype, order)
            stand_ins[name] = stand_in.widened() if is_wide else stand_in
    return _through(problem, stand_ins) if stand_ins else [problem]


def _widened(problem: Problem) -> list[Problem]:
    """Wholly in float32."""
    tensors = problem.tensors.items()
    wide = problem.replacing({name: replace(t, widens=None) for name, t in tensors})
    narrow = {name: t for name, t in tensors if t.dtype in dtypes.FLOATS and t.dtype.itemsize == 2}
    return _through(wide, {name: t.like(dtype=dtypes.FLOAT32) for name, t in narrow.items()})


def _through(problem: Problem, stand_ins: Mapping[str, Tensor]) -> list[Problem]:
    """On `stand_ins` for some of its tensors, with the copies to them and from them."""
    tensors, written, updated = problem.tensors, problem.written, problem.among(problem.updated)
    read = [name for name in stand_ins if name not in written or name in updated]
    return [
        *(Copy(tensors[name], stand_ins[name]) for name in read),
        problem.replacing(stand_ins),
        *(Copy(stand_in, tensors[name]) for name, stand_in in stand_ins.items() if name in written),
    ]


def _split(problem: Problem, limit: int) -> list[Problem] | None:
    """Cut along the batch, into pieces whose indices stay below `limit`."""
    cut = problem.among(problem.batched)
    if not cut or max(map(_reach, cut.values())) < limit:
        return None
    batch = next(iter(cut.values())).shape[0]
    if batch == 1:
        return None
    per_item = max(-(-_reach(t) // batch) for t in cut.values())
    count = -(-batch // max((limit - 1) // per_item, 1))
    size = -(-batch // count)
    starts = range(0, batch, size)
    sums = {name: t for name, t in problem.written.items() if name not in cut}
    parts = {name: _stack(tensor, len(starts)) for name, tensor in sums.items()}
    pieces: list[Problem] = []
    for index, start in enumerate(starts):
        fields = {name: t.slice(0, start, start + size) for name, t in cut.items()}
        fields |= {name: stack.select(0, index) for name, stack in parts.items()}
        pieces.append(problem.replacing(fields))
    return pieces + [Reduce(parts[name], total.unsqueeze(0)) for name, total in sums.items()]


def _reach(tensor: Tensor) -> int:
    """What its indices must hold. Items that interleave are counted as a copy would pack them."""
    step, item = abs(tensor.strides[0]), tensor.slice(0, 0, 1).span
    return max(step * tensor.shape[0], tensor.size) if step >= item else tensor.size


def _stack(tensor: Tensor, count: int) -> Tensor:
    """For the parts of a sum, which may be larger than the sum."""
    return Tensor.empty((count, *tensor.shape), tensor.op_dtype, stacked(tensor.order)).widened()
