"""Keeping images channels-last between layers, where the program cannot tell.

It can tell by ``view``, by a write that does or does not reach an alias, inside an operator that
PyTorch does not know, and in the graph's results. There a tensor gets eager PyTorch's order back.
"""

from collections import Counter
from collections.abc import Callable, Collection, Hashable
from typing import Any

from torch import Tensor, fx

from anydnn.arrays import dtypes
from anydnn.arrays.torch_private import example, has_hints, is_plain, set_example
from anydnn.arrays.view import View
from anydnn.cuda.device import parse
from anydnn.engines.engine import Target
from anydnn.select.orders import for_convolution
from anydnn.settings import Options
from anydnn.torch._backend.chains import Chain
from anydnn.torch._backend.effects import Effects, is_known, name_of, storages
from anydnn.torch._order import in_order, view_of

_SEE_STRIDES = {"view", "view_as", "view_as_complex", "stride", "is_contiguous", "dim_order"}
_MAY_ALIAS = {"reshape", "reshape_as", "flatten", "ravel", "contiguous", "to"}
_REARRANGE = _SEE_STRIDES | {"permute", "transpose", "movedim", "reshape", "contiguous"}


def channels_last(graph: fx.Graph, chains: list[Chain], options: Options) -> set[Chain]:
    """The convolutions that are faster so, and the layers that get their images."""
    last = {chain for chain in chains if chain.convolves and _is_faster_last(chain, options)}
    images = {chain.members[0] for chain in last}
    for node in graph.nodes:
        is_image = isinstance(value := example(node), Tensor) and value.ndim > 3
        if is_image and name_of(node) not in _REARRANGE and images & set(node.all_input_nodes):
            images.add(node)
    others = [chain for chain in chains if not chain.convolves and chain.op != "layer_norm"]
    return last | {chain for chain in others if chain.arguments["x"] in images}


def _is_faster_last(chain: Chain, options: Options) -> bool:
    if chain.y.device.type not in ("cpu", "cuda") or chain.y.ndim < 4:
        return False
    dtype = dtypes.parse(chain.y.dtype)
    x, y = (View(view.shape, view.strides, dtype) for view in map(view_of, (chain.x, chain.y)))
    return bool(for_convolution(x, y, False, Target(parse(str(chain.y.device)), options)))


def through(user: fx.Node, value: fx.Node, function: Callable[..., Any], *args: Any) -> None:
    """Have `user` read ``function(value, *args)`` in the place of `value`."""
    with user.graph.inserting_before(user):
        node = user.graph.call_function(function, (value, *args))
    set_example(node, example(value))
    user.replace_input_with(value, node)


def all_through(value: fx.Node, function: Callable[..., Any], *args: Any) -> None:
    """As `through`, with one call for all the users of `value`."""
    users = list(value.users)
    with value.graph.inserting_after(value):
        node = value.graph.call_function(function, (value, *args))
    set_example(node, example(value))
    for user in users:
        user.replace_input_with(value, node)


def restore(graph: fx.Graph, changed: Collection[fx.Node], effects: Effects) -> None:
    """Give what follows from the `changed` nodes its old order, wherever that could be seen."""
    moved, origins = set(changed), dict[Hashable, fx.Node]()
    for node in graph.nodes:
        if moved.intersection(node.all_input_nodes):
            moved.add(node)
        if isinstance(example(node), Tensor):
            origins.setdefault(storages(node).pop(), node)

    pinned, uses = set(), []
    for user in [node for node in graph.nodes if node in effects.position]:
        sees = user not in changed and (not is_known(user) or name_of(user) in _SEE_STRIDES)
        if not (sees or name_of(user) in _MAY_ALIAS or "memory_format" in user.kwargs):
            continue
        shares = Counter(storage for value in user.all_input_nodes for storage in storages(value))
        for value in filter(moved.__contains__, user.all_input_nodes):
            memory = storages(value)
            is_written = effects.is_written(memory | storages(user), effects.position[user])
            is_shared = any(shares[storage] > 1 for storage in memory)
            # A copy for this user alone would cut it off from the tensor's other names. It would
            # also lack a slice's gaps, and Dynamo has put the slice's strides in as constants.
            if is_written or is_shared or (sees and _has_gaps(value)):
                pinned |= {origins[storage] for storage in memory & origins.keys()} & moved
            elif sees:
                uses.append((user, value))

    for user, value in uses:
        if _has_order(value):
            through(user, value, in_order, view_of(example(value)).order)
    for origin in filter(_has_order, [node for node in graph.nodes if node in pinned]):
        all_through(origin, in_order, view_of(example(origin)).order)


def _has_gaps(node: fx.Node) -> bool:
    """Or repeats, as an expanded tensor has."""
    return _has_order(node) and not view_of(example(node)).is_packed()


def _has_order(node: fx.Node) -> bool:
    value = example(node)
    return is_plain(value) and value.ndim > 1 and has_hints(value)
