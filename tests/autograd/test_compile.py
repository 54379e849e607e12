"""anydnn.torch inside torch.compile.

Most tests stop after the compiler's tracing stages, as generating code takes seconds.
"""

import json

import pytest

import anydnn as dnn
from anydnn.engines import onednn
from anydnn.graph.op import of
from anydnn.settings import Options
from tests.autograd.calls import CALLS, F, ours, torch
from tests.catalogue.sequences import LSTM

from anydnn.torch import _calls  # isort: skip
from tests.autograd.calls import with_gradients


@pytest.fixture(autouse=True)
def _forget_graphs():
    torch.compiler.reset()


def traced(function, **keywords):
    return torch.compile(function, **{"backend": "aot_eager", "fullgraph": True} | keywords)


@pytest.mark.parametrize("name", CALLS)
def test_an_op_traces_into_one_graph_whose_description_of_it_is_true(name, place):
    call = CALLS[name]
    inputs, function = call.inputs(place), call.ours
    if name == "rnn":
        weights = LSTM.with_flat(inputs[1])
        function = lambda x, _, h, c: ours.rnn(x, weights, h, c)  # noqa: E731
    # This back end compares each custom operator's fake results with its real ones.
    compiled = traced(function, backend="aot_eager_decomp_partition_crossref")
    expected = with_gradients(call.ours, inputs)
    torch.testing.assert_close(with_gradients(compiled, inputs), expected)


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = torch.nn.Conv2d(4, 8, 3, bias=False), torch.nn.BatchNorm2d(8)

    def forward(self, x):
        norm = self.norm
        y = ours.batch_norm(
            ours.conv(x, self.conv.weight),
            norm.weight,
            norm.bias,
            running_mean=norm.running_mean,
            running_var=norm.running_var,
            training=self.training,
            activation="relu",
        )
        return ours.max_pool(y, 2).sin()


def _steps(model, x, dtype=None):
    """Three steps of training, then a prediction."""
    for _ in range(3):
        with torch.autocast(x.device.type, dtype, enabled=dtype is not None):
            loss = model(x).float().square().mean()
        model.zero_grad()
        loss.backward()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= 0.1 * parameter.grad
    with torch.no_grad():
        return model.eval()(x).clone(), list(model.state_dict().values())


def _block(place):
    torch.manual_seed(0)
    return Block().to(place)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16], ids=str)
def test_a_compiled_model_trains_as_it_does_eagerly(place, dtype):
    x = torch.randn(2, 4, 8, 8, device=place).contiguous(memory_format=torch.channels_last)
    expected = _steps(_block(place), x, dtype)
    torch.testing.assert_close(_steps(traced(_block(place)), x, dtype), expected)


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_inductor_trains_it_too(gpu, mode):
    x = torch.randn(2, 4, 8, 8, device=gpu).contiguous(memory_format=torch.channels_last)
    compiled = torch.compile(_block(gpu), fullgraph=True, mode=mode)
    torch.testing.assert_close(_steps(compiled, x), _steps(_block(gpu), x))


def _check_masks(compiled, place):
    x, seen = torch.ones(200, device=place, requires_grad=True), set()
    for _ in range(4):
        x.grad = None
        first, second = compiled(x)
        (first + 2 * second).sum().backward()
        torch.testing.assert_close(x.grad, first + 2 * second)
        seen |= {tuple(first.tolist()), tuple(second.tolist())}
    assert len(seen) == 8


def _drop_twice(x):
    return ours.dropout(x, 0.5), ours.dropout(x, 0.5)


def test_each_dropout_draws_its_own_mask_and_the_backward_pass_has_it(place):
    _check_masks(traced(_drop_twice), place)


def test_inductor_draws_the_masks_of_eager_mode(place):
    x = torch.ones(200, device=place)
    torch.manual_seed(0)
    expected = _drop_twice(x)
    torch.manual_seed(0)
    torch.testing.assert_close(torch.compile(_drop_twice, fullgraph=True)(x), expected)


def test_cuda_graphs_do_not_freeze_masks(gpu):
    _check_masks(torch.compile(_drop_twice, fullgraph=True, mode="reduce-overhead"), gpu)


def test_a_generator_breaks_the_graph_and_still_advances():
    rng = dnn.Generator(0)

    def drop_twice(x):
        return ours.dropout(x, 0.5, rng=rng), ours.dropout(x, 0.5, rng=rng)

    _check_masks(traced(drop_twice, fullgraph=False), "cpu")
    assert rng.state[1] == 8
    torch.compiler.reset()
    with pytest.raises(Exception, match=r"a graph cannot hold an anydnn\.Generator"):
        traced(drop_twice)(torch.ones(2))


def test_new_shapes_numbers_and_alignments_give_right_results(place):
    compiled = traced(lambda x, slope: ours.activation(x, "leaky_relu", coef=slope))
    memory = torch.randn(9, dtype=torch.float64, device=place)
    for x, slope in (memory[:4], 0.1), (memory[1:5], 0.1), (memory, 0.2), (memory[:6], 0.3):
        inputs = [x.detach().requires_grad_()]
        torch.testing.assert_close(
            with_gradients(lambda x: compiled(x, slope), inputs),  # noqa: B023
            with_gradients(lambda x: F.leaky_relu(x, slope), inputs),  # noqa: B023
        )


def test_lengths_on_the_host_may_change_between_calls(place):
    weights = dnn.RNNWeights("gru", 2, 3)
    flat = torch.tensor(weights.flat, device=place, requires_grad=True)
    weights, x = weights.with_flat(flat), torch.randn(3, 2, 2, device=place)

    def run(lengths):
        return ours.rnn(x, weights, lengths=lengths)

    compiled = traced(run)
    for lengths in torch.tensor([[3, 1], [2, 3]]):
        torch.testing.assert_close(
            with_gradients(lambda _: compiled(lengths), [flat]),  # noqa: B023
            with_gradients(lambda _: run(lengths), [flat]),  # noqa: B023
        )
    with pytest.raises(dnn.ArgumentError, match="rnn: lengths"):
        compiled(torch.tensor([4, 1]))


def test_the_compilers_cache_on_disk_tells_ops_and_options_apart(place):
    x = torch.randn(4, device=place)
    for name in "softmax", "log_softmax":
        torch.compiler.reset()
        compiled = torch.compile(getattr(ours, name), fullgraph=True)
        torch.testing.assert_close(compiled(x), getattr(x, name)(0))
    torch.compiler.reset()
    absent = "cudnn" if place == "cpu" else "numpy"
    with dnn.options(engine=absent), pytest.raises(Exception, match="nothing can run Softmax"):
        compiled(x)


@pytest.mark.skipif(onednn.version() == "missing", reason="needs oneDNN")
def test_the_compilers_cache_on_disk_tells_engines_that_save_otherwise_apart(monkeypatch):
    """As two processes would choose, with one cuDNN and another, or before tuning and after."""
    op, x = of("test", dnn.rnn), torch.randn(5, 2, 3)
    weights = dnn.RNNWeights("lstm", 3, 4)
    arguments = op.bind((x, weights.with_flat(torch.from_numpy(weights.flat))), {})
    planned, texts = _calls.planned.__wrapped__, set()
    for engine in "numpy", "onednn":
        given, chosen = json.dumps(Options()), json.dumps(Options(engine=engine))
        monkeypatch.setattr(
            _calls, "planned", lambda t, c=chosen, g=given: planned(t.replace(g, c))
        )
        texts.add(_calls.encode(op, arguments, ("x",), Options(), ""))
    assert len(texts) == 2


def test_an_exported_graph_takes_other_strides_and_refuses_another_dtype():
    class Pool(torch.nn.Module):
        def forward(self, x):
            return ours.max_pool(x, 2)

    x = torch.randn(1, 4, 4)
    exported = torch.export.export(Pool(), (x,)).module()
    torch.testing.assert_close(exported(x.mT), F.max_pool1d(x.mT, 2))
    with pytest.raises(dnn.ArgumentError, match=r"in this graph x is float32 .* got float16"):
        exported(x.half())
    with pytest.raises(dnn.ArgumentError, match="max_pool: an exported graph has no backward"):
        exported(x.requires_grad_())


def test_bad_input_is_reported_in_the_ops_words():
    with pytest.raises(Exception, match="max_pool: window"):
        traced(lambda x: ours.max_pool(x, 0))(torch.ones(1, 1, 3))
