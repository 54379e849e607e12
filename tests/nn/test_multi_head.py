"""`MultiHeadAttention`, against PyTorch's module with the same weights."""

import numpy as np
import pytest

import anydnn as dnn
from anydnn import nn
from tests.captures import kinds
from tests.nn.models import assert_near
from tests.samples import assert_equal, on, random, values

torch = pytest.importorskip("torch")

_FUTURE = np.triu(np.ones((5, 5), bool), 1)
_PADDING = np.arange(7) >= np.array([[7], [2], [5]])
_BIAS = random((3, 4, 5, 7), np.float32)
_X, _MEMORY = (3, 5, 16), (3, 7, 16)

CASES = {
    "self": ({}, [_X], {}, {}),
    "causal": ({"bias": False}, [_X], {"causal": True}, {"attn_mask": _FUTURE}),
    "window": (
        {},
        [_X],
        {"causal": "end", "window": 2},
        {"attn_mask": _FUTURE | np.tri(5, k=-2, dtype=bool)},
    ),
    "mask": ({"batch_first": False}, [(5, 3, 16)], {"mask": ~_FUTURE}, {"attn_mask": _FUTURE}),
    "cross": ({}, [_X, _MEMORY], {"lengths": [7, 2, 5]}, {"key_padding_mask": _PADDING}),
    "bias": ({}, [_X, _MEMORY, _MEMORY], {"mask": _BIAS}, {"attn_mask": _BIAS.reshape(12, 5, 7)}),
    "widths": (
        {"kdim": 6, "vdim": 9, "batch_first": False},
        [(5, 3, 16), (7, 3, 6), (7, 3, 9)],
        {"mask": ~_PADDING[:, None, None]},
        {"key_padding_mask": _PADDING},
    ),
}


def _tensor(array):
    return torch.tensor(array if array.dtype == bool else values(array))


@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients_are_pytorchs(case, device):
    built, shapes, ours, theirs = CASES[case]
    module = torch.nn.MultiheadAttention(16, 4, **{"batch_first": True} | built).double()
    for parameter in module.parameters():
        parameter.data = _tensor(random(parameter.shape, scale=0.3))
    layer = nn.MultiHeadAttention(16, 4, **built).to(device)
    layer.load_state_dict(module.state_dict())
    assert list(layer.state_dict()) == list(module.state_dict())
    arrays, dy = [random(shape) for shape in shapes], random(shapes[0])
    tensors = [_tensor(a).requires_grad_() for a in arrays]
    masks = {name: _tensor(mask) for name, mask in theirs.items()}
    expected, _ = module(*(tensors + tensors[-1:] * 2)[:3], **masks)
    slopes = torch.autograd.grad(expected, [*module.parameters(), *tensors], _tensor(dy))
    ours = {name: on(device, a) if name == "mask" else a for name, a in ours.items()}
    arrays, dy = [on(device, a) for a in arrays], on(device, dy)
    assert_near(layer(*arrays, **ours), expected, 1e-5)
    gradient = dnn.grad(lambda layer, arrays: (layer(*arrays, **ours) * dy).sum(), (0, 1))
    for run in gradient, dnn.capture(gradient):
        of_layer, of_arrays = run(layer, arrays)
        for found, slope in zip([*of_layer.values(), *of_arrays], slopes, strict=True):
            assert_near(found, slope, 1e-5)


def test_self_attention_is_two_products_and_no_copy():
    step = dnn.capture(nn.MultiHeadAttention(16, 4), random(_X))
    assert kinds(step) == {"Conv": 2, "Attention": 1}


def test_it_takes_any_librarys_arrays(any_library):
    layer, x = nn.MultiHeadAttention(16, 4, rng=0), random(_X)
    expected = layer(x, x[:, :3])
    found = layer.to(any_library.device)(any_library.put(x), any_library.put(x[:, :3].copy()))
    assert_near(any_library.get(found), expected, 1e-5)


def test_the_callers_lengths_reach_it(device):
    layer, x = nn.MultiHeadAttention(16, 4, causal=True, window=3).to(device), random(_X)
    x[1, 2:] = np.nan
    step = dnn.capture(lambda x, lengths: nn.Sequential(layer)(x, lengths=lengths))
    for length in 2, 1:
        y = values(step(*on(device, x, np.int32([5, length, 4]))))
        alone = layer(on(device, x[1:2, :length]))
        assert_near(y[1:2, :length], values(alone), 1e-5)


def test_a_call_may_turn_off_causality_or_the_window():
    x, layer = random(_X), nn.MultiHeadAttention(16, 4, causal=True, window=2, rng=0)
    plain = nn.MultiHeadAttention(16, 4, rng=0)
    assert_equal(layer(x, causal=False), plain(x))
    assert_equal(layer(x, window=None), plain(x, causal=True))
    assert_equal(layer(x, causal="end"), plain(x, causal="end", window=2))


def test_dropout_is_for_training_and_differs_between_calls(device):
    layer, x = nn.MultiHeadAttention(16, 4, dropout=0.5, rng=1).to(device), on(device, random(_X))
    assert_equal(layer(x), values(nn.MultiHeadAttention(16, 4, rng=1).to(device)(x)))
    results = [layer(x), layer(x, training=True), layer(x, training=True)]
    assert len({values(y).tobytes() for y in results}) == 3


def test_its_first_values_are_spread_as_pytorchs():
    for built in {}, {"kdim": 300}:
        ours = nn.MultiHeadAttention(128, 4, **built).state_dict()
        for name, tensor in torch.nn.MultiheadAttention(128, 4, **built).state_dict().items():
            assert ours[name].std() == pytest.approx(tensor.std().item(), rel=0.05), name


@pytest.mark.parametrize(
    ("built", "called", "message"),
    [
        ({"num_heads": 3}, {}, "num_heads must divide embed_dim, 16"),
        ({"window": 3}, {}, "window=3 .* needs causal"),
        ({"kdim": 6}, {}, r"key must have shape \(batch, length, 6\)"),
        ({}, {"key": [1]}, "key must be an array"),
        ({}, {"key": random((2, 5, 16))}, r"one batch size.* \(3, 5, 16\), \(2, 5, 16\)"),
        ({}, {"key": random(_X), "value": random(_MEMORY)}, "the last two one length"),
        ({}, {"value": np.ones(_X)}, "value needs a key"),
        ({}, {"mask": np.ones((4, 5, 5), bool)}, "mask must have the axes"),
        ({}, {"attn_mask": _FUTURE}, "True where a query may see a key: ~attn_mask"),
        ({}, {"key_padding_mask": _PADDING}, "pass lengths="),
        ({}, {"masks": None}, "no keyword 'masks'"),
    ],
)
def test_bad_input_is_refused(built, called, message):
    with pytest.raises(
        (dnn.ArgumentError, dnn.DTypeError), match=f"MultiHeadAttention: .*{message}"
    ):
        nn.MultiHeadAttention(**{"embed_dim": 16, "num_heads": 4} | built)(random(_X), **called)
