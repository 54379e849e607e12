"""What the nodes of Dynamo's graph do besides giving a value. In doubt, they write."""

import operator
from collections.abc import Collection, Hashable
from typing import Any

import torch
from torch import Tensor, fx

from anydnn.arrays import torch_private
from anydnn.arrays.torch_private import example

_HOMES = ("torch", "torch.functional", "torch.nn.functional", "torch._C._nn", "_operator", "math")
_ASSIGNMENTS = {
    getattr(operator, f"i{name}")
    for name in "add and floordiv lshift matmul mod mul or pow rshift sub truediv xor".split()  # noqa: SIM905
} | {operator.setitem}
_MAY_DO_NOTHING = {
    "contiguous",
    "to",
    "type",
    "type_as",
    "float",
    "half",
    "bfloat16",
    "flatten",
}


def name_of(node: fx.Node) -> str:
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")


def is_known(node: fx.Node) -> bool:
    """Whether it is PyTorch's or Python's own, so that its name and arguments say what it does."""
    if node.op != "call_function":
        return node.op in ("call_method", "placeholder", "get_attr")
    home = getattr(node.target, "__module__", None)
    is_own = home in _HOMES or node.target is getattr or name_of(node).startswith("max_pool")
    return is_own and not torch_private.is_operator(node.target)


def tensors(value: Any) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors(item)]
    return [value] if isinstance(value, Tensor) else []


def storages(*nodes: fx.Node) -> set[Hashable]:
    return {torch_private.storage(tensor) for node in nodes for tensor in tensors(example(node))}


def _nodes(value: Any) -> list[fx.Node]:
    found: list[fx.Node] = []
    fx.node.map_arg(value, found.append)
    return found


def _written(node: fx.Node) -> list[fx.Node]:
    if node.op not in ("call_function", "call_method", "call_module"):
        return []
    name, inputs = name_of(node), list(node.all_input_nodes)
    if not is_known(node):
        return inputs
    if node.target is torch.nn.functional.batch_norm:
        is_fixed = (node.args[5:6] or [node.kwargs.get("training", False)])[0] is False
        if is_fixed:
            return []
    if "batch_norm" in name or "instance_norm" in name:
        return [other for other in inputs if _is_statistic(other)]
    if name == "embedding":  # max_norm rescales the rows
        return inputs
    if name.endswith("_") or node.target in _ASSIGNMENTS:
        return _nodes(node.args[:1]) or inputs
    if "out" in node.kwargs:
        return _nodes(node.kwargs["out"])
    is_idle = name in _MAY_DO_NOTHING or ("dropout" in name and node.args[2:3] == (False,))
    return [] if is_idle else [other for other in inputs if example(other) is example(node)]


def _is_statistic(node: fx.Node) -> bool:
    value = example(node)
    return isinstance(value, Tensor) and value.ndim == 1 and not value.requires_grad


def _is_barrier(node: fx.Node) -> bool:
    """As the nodes that switch autocast, gradients or streams are."""
    kinds = (Tensor, list, tuple, int, float, torch.SymInt, torch.SymFloat, torch.SymBool)
    is_input = node.op in ("placeholder", "get_attr")
    return not (is_input or (is_known(node) and isinstance(example(node), kinds)))


class Effects:
    """Of a graph as it was when this was made."""

    def __init__(self, graph: fx.Graph) -> None:
        self._nodes = list(graph.nodes)
        self.position = {node: index for index, node in enumerate(self._nodes)}
        self._writes = [storages(*_written(node)) for node in self._nodes]
        self._last_write = {s: index for index, some in enumerate(self._writes) for s in some}

    def is_written(self, memory: Collection[Hashable], start: int) -> bool:
        """Whether a node at position `start` or later may write to any of these storages."""
        return any(self._last_write.get(storage, -1) >= start for storage in memory)

    def may_wait(self, members: list[fx.Node], until: fx.Node) -> bool:
        """Whether these nodes give the same, and do the same, if they run only just before that."""
        operands = [other for node in members for other in node.all_input_nodes]
        read = storages(*(other for other in operands if other not in members))
        written = read & set().union(*(self._writes[self.position[node]] for node in members))
        for index in range(self.position[members[-1]] + 1, self.position[until]):
            node = self._nodes[index]
            if _is_barrier(node) or self._writes[index] & read:
                return False
            if written & storages(*node.all_input_nodes):
                return False
        return True
