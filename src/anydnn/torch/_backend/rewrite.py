"""Replacing the chains that anydnn takes, and logging why it leaves the others."""

import logging
from typing import Any

import torch
from torch import Tensor, fx

from anydnn.arrays.torch_private import example, without_data
from anydnn.errors import LibraryError
from anydnn.graph.op import NAMED_ERRORS, Arguments
from anydnn.settings import Options
from anydnn.torch._backend import chains, layer, orders, policy
from anydnn.torch._backend.chains import Chain
from anydnn.torch._backend.effects import Effects, name_of, storages
from anydnn.torch._order import view_of

log = logging.getLogger("anydnn.torch")

_BY_STRIDES = "reaches memory by its strides, or changes a shape in place"
_OF_DERIVATIVES = "takes derivatives inside the graph"
_OBSTACLES = dict.fromkeys(
    [
        *("as_strided", "as_strided_", "as_strided_copy", "as_strided_scatter", "storage_offset"),
        *("resize_", "resize_as_", "set_", "squeeze_", "unsqueeze_"),
        *("t_", "transpose_", "swapaxes_", "swapdims_"),
    ],
    _BY_STRIDES,
) | dict.fromkeys(["grad", "enter_dual_level", "_make_dual"], _OF_DERIVATIVES)


def rewrite(module: fx.GraphModule, options: Options, takes_all: bool, setup: policy.Setup) -> int:
    """Change the graph in place, and return how many chains anydnn now runs."""
    graph = module.graph
    for node in graph.nodes:
        is_call = node.op in ("call_function", "call_method")
        if is_call and (reason := _OBSTACLES.get(name_of(node).partition(".")[0])):
            log.info("left the whole graph: %s %s", node.name, reason)
            return 0
    chains.follow_writes(graph)
    effects = Effects(graph)
    found, unmatched = chains.find(graph, effects)
    for node, reason in unmatched.items():
        log.info("left %s: %s", node.name, reason)
    last = orders.channels_last(graph, found, options)
    residuals = {chain.arguments["residual"] for chain in found if "residual" in chain.arguments}
    taken: dict[fx.Node, Chain] = {}
    for chain in found:
        reason = None if takes_all else policy.objection(chain, setup, taken, residuals)
        reason = reason or _unsettled(chain, effects)
        if reason := reason or _refusal(chain, _call(chain, chain in last, options)):
            log.info("left %s: %s", str(chain), reason)
        else:
            log.info("took %s", str(chain))
            taken[chain.members[-1]] = chain
    log.info("took %d of %d layers", len(taken), len(found) + len(unmatched))

    returned = storages(*graph.output_node().all_input_nodes)
    for end, chain in taken.items():
        # Two equal results of the graph must not become one tensor.
        label = end.name if storages(end) & returned else ""
        _replace(chain, (*_call(chain, chain in last, options), label))
    changed = set(taken)
    # Inductor would choose this order for its convolutions too, but unknown to our ops.
    for chain in found if last.intersection(taken.values()) else ():
        if chain in last and chain.convolves and chain.members[-1] not in taken:
            changed.add(conv := chain.members[0])
            orders.through(conv, chain.arguments["x"], layer.with_channels_last)
            orders.through(conv, chain.arguments["w"], layer.filters_with_channels_last)
    orders.restore(graph, changed, effects)
    for end, chain in taken.items():
        _shield(end, chain, effects)
    graph.lint()
    module.recompile()
    return len(taken)


def _call(chain: Chain, is_last: bool, options: Options) -> tuple[Any, ...]:
    """The arguments of `layer.fused`."""
    return chain.op, chain.arguments, chain.folded, chain.y.dtype, is_last, tuple(options)


def _statistics(arguments: Arguments) -> list[fx.Node]:
    return [arguments[name] for name in ("running_mean", "running_var") if arguments.get(name)]


def _unsettled(chain: Chain, effects: Effects) -> str | None:
    """PyTorch's backward pass reads fixed statistics as they are by then."""
    norm, end = chain.folded or chain.arguments, effects.position[chain.members[-1]]
    if norm.get("training") or not chain.y.requires_grad:
        return None
    is_changed = effects.is_written(storages(*_statistics(norm)), end)
    return "its running statistics change before the backward pass" if is_changed else None


def _refusal(chain: Chain, call: tuple[Any, ...]) -> str | None:
    """Plan the call now, while its nodes can still stay as they are."""

    def stand_in(node: fx.Node) -> Tensor:
        like = example(node)
        tensor = torch.empty_strided(
            like.shape, like.stride(), dtype=like.dtype, device=like.device
        )
        return tensor.requires_grad_(like.requires_grad)

    try:
        with without_data(chain.y), torch.set_grad_enabled(chain.y.requires_grad):
            y = layer.fused(*fx.node.map_arg(call, stand_in))
    except (*NAMED_ERRORS, LibraryError) as error:
        return f"anydnn refuses it: {error}"
    return None if view_of(y).shape == view_of(chain.y).shape else "its shape would differ"


def _replace(chain: Chain, call: tuple[Any, ...]) -> None:
    """The last node becomes the call, so that its users and other chains still know it."""
    *others, end = chain.members
    end.op, end.target, end.args, end.kwargs = "call_function", layer.fused, call, {}
    for node in reversed(others):
        end.graph.erase_node(node)


def _shield(end: fx.Node, chain: Chain, effects: Effects) -> None:
    """Keep autograd from refusing a write that it allows under PyTorch's own ops."""
    arguments, later = end.args[1], effects.position[end] + 1
    updated = _statistics(arguments) if arguments.get("training") else []
    inputs = [node for node in end.all_input_nodes if node not in updated]
    # PyTorch's update leaves their versions alone, and another layer may have saved them.
    for statistic in updated:
        if len(statistic.users) > 1:
            orders.through(end, statistic, getattr, "data")
    if not chain.y.requires_grad:
        return
    # Our backward pass may read what PyTorch's does not.
    for node in inputs:
        if effects.is_written(storages(node), later):
            orders.through(end, node, torch.clone)
    if effects.is_written(storages(end), later):
        orders.all_through(end, torch.clone)
