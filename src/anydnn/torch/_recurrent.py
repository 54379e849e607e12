"""PyTorch's recurrent modules, running on anydnn's `rnn`."""

from functools import lru_cache
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

import anydnn
from anydnn import settings
from anydnn.errors import ArgumentError
from anydnn.ops.rnn_weights import weights_over
from anydnn.problems.network import Network
from anydnn.torch import _autocast, _flags
from anydnn.torch._dispatch import differentiable

M = TypeVar("M", bound=nn.Module)

rnn = differentiable(anydnn.rnn, _autocast.lower)

_CELLS = {"LSTM": "lstm", "GRU": "gru", "RNN_TANH": "tanh", "RNN_RELU": "relu"}


@lru_cache
def _network(*sizes: Any) -> tuple[Network, list[str]]:
    """With the names of its parameters, in the order of the flat array."""
    network = Network.parse(*sizes)
    return network, [network.name(*place) for place in network.blocks]


class _OnAnydnn(nn.RNNBase):  # type: ignore[misc]
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, input: Any, hx: Any = None) -> Any:
        is_lstm = self.mode == "LSTM"
        if is_lstm and hx is not None and (isinstance(hx, Tensor) or len(hx) != 2):
            raise ArgumentError("an LSTM's hx must be a pair of tensors, (h_0, c_0)")
        states = [] if hx is None else list(hx) if is_lstm else [hx]
        if isinstance(input, PackedSequence):
            y, states = self._on_packed(input, states)
        elif input.ndim == 2:
            y, states = self._run(input[:, None], [state[:, None] for state in states])
            y, states = y[:, 0], [state[:, 0] for state in states]
        else:
            y, states = self._run(input, states, batch_first=self.batch_first)
        return y, tuple(states) if is_lstm else states[0]

    def _on_packed(self, x: PackedSequence, states: list[Tensor]) -> tuple[Any, list[Tensor]]:
        """The sequences stay sorted by length, and the states are sorted to match."""
        padded, lengths = pad_packed_sequence(PackedSequence(x.data, x.batch_sizes))
        states = [_taken(state, x.sorted_indices) for state in states]
        y, states = self._run(padded, states, lengths=lengths.tolist())
        y = PackedSequence(pack_padded_sequence(y, lengths).data, *x[1:])
        return y, [_taken(state, x.unsorted_indices) for state in states]

    def _run(self, x: Tensor, states: list[Tensor], **keywords: Any) -> tuple[Any, list[Tensor]]:
        sizes = self.input_size, self.hidden_size, self.num_layers
        kind = bool(self.bidirectional), bool(self.bias), self.proj_size
        network, names = _network(_CELLS[self.mode], *sizes, *kind, False)
        weights = weights_over(network, torch.cat([getattr(self, n).reshape(-1) for n in names]))
        dropout = self.dropout if self.training else 0.0
        with settings.under(_flags.options("rnn")):
            y, *last = rnn(x, weights, *states, dropout=dropout, **keywords)
        return y, [state for state in last if state is not None]


def _taken(state: Tensor, indices: Tensor | None) -> Tensor:
    return state if indices is None else state.index_select(1, indices)


class LSTM(_OnAnydnn, nn.LSTM):  # type: ignore[misc]
    pass


class GRU(_OnAnydnn, nn.GRU):  # type: ignore[misc]
    pass


class RNN(_OnAnydnn, nn.RNN):  # type: ignore[misc]
    pass


_SWAPS = {nn.LSTM: LSTM, nn.GRU: GRU, nn.RNN: RNN}


def swap_rnns(model: M) -> M:
    """Make each ``nn.LSTM``, ``nn.GRU`` and ``nn.RNN`` in `model` run on `rnn`, and return `model`.

    Only their ``forward`` changes. Parameters, checkpoints, optimizers and hooks stay as they are,
    and PyTorch's settings for TF32 and determinism still hold. Subclasses are left alone.
    """
    for module in model.modules():
        module.__class__ = _SWAPS.get(type(module), type(module))
    return model
