"""Finding each layer, with the steps after it that one op of anydnn can also do."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, fx

import anydnn
from anydnn.arrays.torch_private import example, has_hints, is_plain
from anydnn.graph.op import Arguments, of
from anydnn.torch._backend import patterns
from anydnn.torch._backend.effects import Effects
from anydnn.torch._backend.patterns import Unmatched
from anydnn.torch._order import view_of


@dataclass(eq=False)
class Chain:
    """Nodes of which each is the only user of the one before. Nodes stand for the tensors."""

    op: str
    arguments: Arguments
    members: list[fx.Node]
    steps: list[str] = field(default_factory=list)
    """What follows the head, in words."""
    folded: Arguments | None = None
    """The arguments of a batch norm with fixed statistics, which goes into the filters."""

    @property
    def x(self) -> Tensor:
        return example(self.arguments["x"])

    @property
    def w(self) -> Tensor:
        return example(self.arguments["w"])

    @property
    def y(self) -> Tensor:
        return example(self.members[-1])

    @property
    def convolves(self) -> bool:
        return self.op in ("conv", "conv_transpose")

    def __str__(self) -> str:
        dtype = str(self.y.dtype).removeprefix("torch.")
        layers = " + ".join([self.op, *self.steps])
        return f"{self.members[0].name} ({layers}, {dtype} {tuple(self.x.shape)})"


def follow_writes(graph: fx.Graph) -> None:
    """After ``y.relu_()``, have later nodes read that node and not ``y``. They are one tensor."""
    position = {node: index for index, node in enumerate(graph.nodes)}
    for node in graph.nodes:
        target = node.args[0] if patterns.is_step(node) and node.args else None
        is_made = isinstance(target, fx.Node) and target.op not in ("placeholder", "get_attr")
        if is_made and isinstance(example(node), Tensor) and example(node) is example(target):
            for user in [u for u in target.users if position[u] > position[node]]:  # type: ignore[union-attr]
                user.replace_input_with(target, node)


def find(graph: fx.Graph, effects: Effects) -> tuple[list[Chain], dict[fx.Node, str]]:
    """The chains in the order of their ends, and why each other layer starts none."""
    chains, unmatched, claimed = [], {}, set()
    for node in graph.nodes:
        if node.op != "call_function" or node.target not in patterns.HEADS or node in claimed:
            continue
        try:
            chain = Chain(*_head(node), [node])
        except Unmatched as reason:
            unmatched[node] = str(reason)
            continue
        while len(users := list(chain.members[-1].users)) == 1 and users[0] not in claimed:
            if not (effects.may_wait(chain.members, users[0]) and _extend(chain, users[0])):
                break
            chain.members.append(users[0])
        chains.append(chain)
        claimed.update(chain.members)
    return sorted(chains, key=lambda chain: effects.position[chain.members[-1]]), unmatched


def _is_usable(value: Any) -> bool:
    return is_plain(value) and value.is_floating_point() and has_hints(value)


def _head(node: fx.Node) -> patterns.Head:
    values = [example(other) for other in (node, *node.all_input_nodes)]
    if not all(_is_usable(v) for v in values if v is None or isinstance(v, Tensor)):
        raise Unmatched("its tensors are not plain floating-point ones of known sizes")
    if not isinstance(values[0], Tensor):
        raise Unmatched("it has several results")
    return patterns.head(node)


def _extend(chain: Chain, node: fx.Node) -> bool:
    """Add what `node` does to the chain's arguments, if its op can do that next."""
    arguments, y, result = chain.arguments, chain.y, example(node)
    takes = of("anydnn.torch", getattr(anydnn, chain.op)).defaults
    if "activation" in arguments or not _is_usable(result) or result.dtype != y.dtype:
        return False
    if "activation" in takes and (fused := patterns.activation(node)):
        arguments |= fused
        chain.steps.append(fused["activation"])
        return True
    if "residual" in arguments:
        return False
    if chain.op == "conv" and not chain.folded and (norm := _fixed_norm(node, chain.members[-1])):
        chain.folded = norm
        chain.steps.append("batch_norm")
        return True
    other = patterns.addend(node, chain.members[-1])
    if other is None or not _is_usable(value := example(other)):
        return False
    if (value.dtype, value.device) != (y.dtype, y.device):
        return False
    # Comparing symbolic sizes adds a guard, so only those that are equal now are compared.
    shape, wanted = view_of(value).shape, view_of(y).shape
    if "residual" in takes and shape == wanted and value.shape == y.shape:
        name = "residual"
    elif chain.convolves and arguments["bias"] is None and not chain.folded:
        per_channel = (1, wanted[1], *[1] * (y.ndim - 2))
        if shape not in (per_channel, per_channel[1:]) or value.numel() != y.shape[1]:
            return False
        name = "bias"
    else:
        return False
    arguments[name] = other
    chain.steps.append(name)
    return True


def _fixed_norm(node: fx.Node, x: fx.Node) -> Arguments | None:
    try:
        op, arguments = _head(node) if node.target in patterns.HEADS else ("", {})
    except Unmatched:
        return None
    if op != "batch_norm" or arguments["training"] or arguments["x"] is not x:
        return None
    names = ("scale", "bias", "running_mean", "running_var", "eps")
    return {name: arguments[name] for name in names} if arguments["running_var"] else None
