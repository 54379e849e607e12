"""The sizes of a recurrent network, and where each of its weights lies in the one flat array."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from anydnn.arrays.view import Shape, packed_strides
from anydnn.errors import ArgumentError
from anydnn.lazy import lazy
from anydnn.problems import checks
from anydnn.problems.problem import Tensor

GATES = {"relu": 1, "tanh": 1, "lstm": 4, "gru": 3}


class Block(NamedTuple):
    """A row-major part of the flat array. `start` counts elements."""

    start: int
    shape: Shape

    @property
    def stop(self) -> int:
        return self.start + math.prod(self.shape)


@dataclass(frozen=True)
class Network:
    """A *sweep* is one layer in one direction. Its number is ``layer * directions + direction``."""

    cell: str
    input_size: int
    hidden_size: int
    layers: int
    bidirectional: bool
    bias: bool
    projection: int
    skip_input: bool

    @classmethod
    def parse(
        cls,
        cell: Any,
        input_size: Any,
        hidden_size: Any,
        layers: Any,
        bidirectional: Any,
        bias: Any,
        projection: Any,
        skip_input: Any,
    ) -> "Network":
        network = cls(
            checks.choice("cell", cell, GATES),
            checks.integer("input_size", input_size, 1),
            checks.integer("hidden_size", hidden_size, 1),
            checks.integer("layers", layers, 1),
            checks.flag("bidirectional", bidirectional),
            checks.flag("bias", bias),
            checks.integer("projection", projection, 0),
            checks.flag("skip_input", skip_input),
        )
        if network.projection and (cell != "lstm" or network.projection >= hidden_size):
            raise ArgumentError(
                f"projection is for an LSTM, and must be below hidden_size; got "
                f"{network.projection} for {cell!r} with hidden_size={hidden_size}"
            )
        if network.skip_input and input_size != hidden_size:
            raise ArgumentError(
                f"skip_input needs input_size to equal hidden_size; got {input_size} and "
                f"{hidden_size}"
            )
        return network

    @property
    def gates(self) -> int:
        return GATES[self.cell]

    @property
    def directions(self) -> int:
        return 1 + self.bidirectional

    @property
    def sweeps(self) -> int:
        return self.layers * self.directions

    @property
    def state_size(self) -> int:
        return self.projection or self.hidden_size

    @property
    def output_size(self) -> int:
        return self.directions * self.state_size

    @lazy
    def blocks(self) -> dict[tuple[str, int], Block]:
        """By PyTorch's name and the sweep, in the order of the flat array, which is cuDNN's."""
        rows = self.gates * self.hidden_size
        shapes: dict[tuple[str, int], Shape] = {}
        for sweep in range(self.sweeps):
            if sweep >= self.directions:
                shapes["weight_ih", sweep] = (rows, self.output_size)
            elif not self.skip_input:
                shapes["weight_ih", sweep] = (rows, self.input_size)
            shapes["weight_hh", sweep] = (rows, self.state_size)
            if self.projection:
                shapes["weight_hr", sweep] = (self.projection, self.hidden_size)
        for sweep in range(self.sweeps if self.bias else 0):
            shapes["bias_ih", sweep] = shapes["bias_hh", sweep] = (rows,)
        blocks, start = {}, 0
        for key, shape in shapes.items():
            blocks[key] = Block(start, shape)
            start = blocks[key].stop
        return blocks

    @lazy
    def size(self) -> int:
        if self.layers == 1:
            return max(block.stop for block in self.blocks.values())
        return self.layer(0).size + (self.layers - 1) * self.layer(1).size

    def name(self, kind: str, sweep: int) -> str:
        """What PyTorch's modules call one of the `blocks`."""
        layer, direction = divmod(sweep, self.directions)
        return f"{kind}_l{layer}{'_reverse' * direction}"

    def gate(self, kind: str, sweep: int, index: int) -> Block | None:
        """One gate's "weight" or "bias": those on the input, those on the state, the projection."""
        side, gate = divmod(index, self.gates)
        block = self.blocks.get((f"{kind}_{('ih', 'hh', 'hr')[side]}", sweep))
        if block is None or side == 2:
            return block
        shape = (self.hidden_size, *block.shape[1:])
        return Block(block.start + gate * math.prod(shape), shape)

    def layer(self, index: int) -> "Network":
        """That layer as a network of its own."""
        if not index:
            return replace(self, layers=1)
        return replace(self, layers=1, input_size=self.output_size, skip_input=False)

    def views(self, flat: Tensor, layer: int) -> dict[str, Tensor]:
        """The layer's blocks by name, each with a first axis for the direction."""
        first, views = layer * self.directions, {}
        for (name, sweep), block in self.blocks.items():
            if sweep == first:
                gap = self.blocks[name, first + self.bidirectional].start - block.start
                strides = (gap, *packed_strides(block.shape))
                views[name] = replace(
                    flat.slice(0, block.start, None),
                    shape=(self.directions, *block.shape),
                    strides=tuple(stride * flat.strides[0] for stride in strides),
                )
        return views
