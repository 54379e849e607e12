"""anydnn.torch in graphs whose sizes are symbolic."""

import pytest

import anydnn as dnn
from tests.autograd.calls import CALLS, ours, torch
from tests.catalogue.sequences import LSTM

from anydnn.torch import _shapes, _symbolic  # isort: skip
from tests.autograd.calls import with_gradients


@pytest.fixture(autouse=True)
def _forget_graphs():
    torch.compiler.reset()


def check(function, all_inputs):
    """One graph serves them all, through the symbolic operators."""
    (counts := torch._dynamo.utils.counters["stats"]).clear()
    compiled, calls = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True), 0
    for inputs in all_inputs:
        _symbolic._sized.cache_clear()
        expected = with_gradients(function, inputs)
        torch.testing.assert_close(with_gradients(compiled, inputs), expected)
        calls += _symbolic._sized.cache_info().misses > 0
    assert (counts["unique_graphs"], calls) == (1, len(all_inputs))


def drawn(place, *shapes):
    return [torch.randn(s, dtype=torch.float64, device=place, requires_grad=True) for s in shapes]


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.brief_on_cpu
def test_every_op_takes_symbolic_sizes(name, place):
    inputs, function = CALLS[name].inputs(place), CALLS[name].ours
    if name == "rnn":
        weights = LSTM.with_flat(inputs[1])
        function = lambda x, _, h, c: ours.rnn(x, weights, h, c)  # noqa: E731
    check(function, [inputs])


IMAGES = {
    "conv": lambda x, w: ours.conv(x, w, stride=(2, 3), padding=[(1, 0), 2], activation="gelu"),
    "same": lambda x, w: ours.conv(x, w, stride=2, padding="same", dilation=2).relu_(),
    "transposed": lambda x, w: ours.conv_transpose(x, w, stride=2, output_padding=1),
    "adjoint": lambda x, w: ours.conv_backward_data(ours.conv(x, w), w, x.shape),
    "ceil": lambda x, w: ours.max_pool(x, 3, stride=2, padding=1, ceil_mode=True) * w.sum(),
    "indices": lambda x, w: torch.mul(*ours.max_pool(x, 2, return_indices=True)) * w.sum(),
    "places": lambda x, w: torch.mul(*ours.adaptive_max_pool(x, 3, return_indices=True)) * w.sum(),
    "value": lambda x, w: ours.pad(x, 1, value=-2.5) * w.sum(),
    "last": lambda x, w: ours.avg_pool(x.movedim(1, -1), 3, layout="channels_last") * w.sum(),
    "slice": lambda x, w: ours.pad(x[:, :, 1:], [(1, 2), 1]) * w.sum(),
    "resize": lambda x, w: ours.resize(x, (2 * x.shape[2], 5)) * w.sum(),
    "scale": lambda x, w: ours.resize(x, scale=(1.7, 2), mode="cubic") * w.sum(),
    "adaptive": lambda x, w: ours.adaptive_avg_pool(x, (None, 3)) * w.sum(),
    "dropout": lambda x, w: ours.dropout(x, 0.5) * w.sum(),
    "reduce": lambda x, w: ours.reduce(ours.concat([x, x], axis=2), "sum", axis=1) * w.sum(),
}


@pytest.mark.parametrize("name", IMAGES)
def test_one_graph_serves_other_batches_and_images(name, place):
    shapes = (5, 4, 9, 8), (2, 4, 12, 13), (6, 4, 7, 11)
    check(IMAGES[name], [drawn(place, shape, (4, 4, 3, 3)) for shape in shapes])


def test_one_graph_serves_a_cache_that_grows(place):
    def attend(q, k):
        lengths = torch.arange(len(q), device=place) + k.shape[2] - len(q)
        return ours.attention(q, k, k, causal="end", lengths=lengths, window=5)

    check(attend, [drawn(place, (b, 4, 3, 8), (b, 2, n, 8)) for b, n in [(5, 9), (5, 10), (6, 70)]])


def test_what_does_not_fit_the_block_is_computed_again(place, monkeypatch):
    monkeypatch.setattr(_symbolic, "room", lambda call, result: 0)
    weights = dnn.RNNWeights("gru", 4, 3, layers=2)
    flat = torch.tensor(weights.flat, dtype=torch.float64, device=place, requires_grad=True)
    weights = weights.with_flat(flat)
    inputs = [[*drawn(place, shape), flat] for shape in [(5, 2, 4), (3, 6, 4)]]
    check(lambda x, _: ours.rnn(x, weights, dropout=0.5), inputs)


def test_a_rule_that_is_wrong_for_a_later_size_gives_an_error(monkeypatch):
    monkeypatch.setitem(_shapes._RULES, "softmax", lambda a, y: y)
    compiled = torch.compile(ours.softmax, backend="aot_eager", dynamic=True)
    compiled(torch.ones(3))
    with pytest.raises(dnn.UnsupportedError, match=r"softmax: the graph expects .* \[3\]"):
        compiled(torch.ones(4))
