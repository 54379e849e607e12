"""anydnn.torch under autograd."""

import gc
import inspect
import pickle
import threading
import weakref

import numpy as np
import pytest

import anydnn as dnn
from anydnn.cuda import threads
from anydnn.cuda.replays import Replays
from anydnn.graph import op
from tests import catalogue
from tests.autograd.calls import CALLS, F, ours, results, torch
from tests.catalogue.sequences import LSTM

each_op = pytest.mark.parametrize("name", CALLS)


def leaf(*shape, device="cpu"):
    return torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True)


def test_every_op_with_a_gradient_is_there_with_its_signature_and_docstring():
    ops = [name for name in dnn.__all__ if getattr(dnn, name) in op.BY_FUNCTION]
    gradient_free = {"argmax", "fill", "ones_like", "put", "zeros_like"}
    assert ours.__all__ == [n for n in ops if n not in gradient_free]
    assert list(CALLS) == [n for n in ours.__all__ if n in catalogue.OPS], "a record needs its peer"
    for name in ours.__all__:
        twin, function = getattr(ours, name), getattr(dnn, name)
        assert inspect.signature(twin) == inspect.signature(function)
        assert twin.__doc__ == function.__doc__
        assert pickle.loads(pickle.dumps(twin)) is twin


@each_op
def test_values_are_pytorchs_and_gradcheck_passes(name, place):
    call = CALLS[name]
    inputs = call.inputs(place)
    torch.testing.assert_close(results(call.ours(*inputs)), results(call.theirs(*inputs)))
    with dnn.options(deterministic=True):  # gradcheck wants the same bits twice
        assert torch.autograd.gradcheck(call.ours, inputs)


def test_gradcheck_passes_with_lengths_dropout_and_a_result_that_is_none(place):
    gru = dnn.RNNWeights("gru", 2, 2, layers=2)

    def run(x, flat):
        y, h, c = ours.rnn(x, gru.with_flat(flat), lengths=[3, 1], dropout=0.4, rng=1)
        assert c is None
        return y, h

    assert torch.autograd.gradcheck(
        run, [leaf(3, 2, 2, device=place), leaf(*gru.flat.shape, device=place)]
    )


def test_a_tensor_that_is_passed_twice_gets_both_gradients():
    x = leaf(2, 3)
    ours.concat([ours.multiply(x, x), x, x.detach(), x]).sum().backward()
    torch.testing.assert_close(x.grad, 2 * x + 2)


@pytest.mark.parametrize("learnt", [0, 1])
def test_only_what_the_wanted_gradient_reads_is_saved(learnt):
    inputs = [torch.randn(1, 2, 5), torch.randn(3, 2, 2)]
    inputs[learnt].requires_grad_()
    y = ours.conv(*inputs)
    assert [t.data_ptr() for t in y.grad_fn.saved_tensors] == [inputs[1 - learnt].data_ptr()]


def test_nothing_is_recorded_when_no_gradient_is_wanted():
    x, out = leaf(3), torch.empty(3, dtype=torch.float64)
    assert not ours.softmax(x.detach()).requires_grad
    for mode in torch.no_grad, torch.inference_mode:
        with mode():
            assert ours.softmax(x, out=out.zero_()) is out
        torch.testing.assert_close(out, x.softmax(0))


@pytest.mark.parametrize("changed", ["input", "result", "result, by anydnn"])
def test_changing_what_the_backward_pass_reads_is_an_error(changed):
    x = torch.randn(2, 3)
    y = ours.softmax(ours.dense(x, torch.randn(4, 3, requires_grad=True)))
    with torch.no_grad():
        {"input": x.neg_, "result": y.neg_}.get(changed, lambda: dnn.fill(y, 0))()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_swapping_a_saved_tensors_data_for_another_shape_is_an_error():
    w = leaf(4, 3)
    y = ours.dense(leaf(2, 3), w)
    w.data = w.data[:1]
    with pytest.raises(dnn.ArgumentError, match="dense backward: w has changed its shape"):
        y.sum().backward()


def test_a_result_that_the_backward_pass_does_not_read_may_be_changed():
    x, w = leaf(2, 3), leaf(4, 3)
    (actual,) = torch.autograd.grad(ours.dense(x, w).relu_().sum(), x)
    torch.testing.assert_close(actual, torch.autograd.grad(F.linear(x, w).relu().sum(), x)[0])


@each_op
def test_results_and_inputs_are_freed_without_the_collector(name):
    call = CALLS[name]
    call.ours(*call.inputs("cpu"))  # planning makes cycles of its own
    gc.disable()
    try:
        inputs = [2 * tensor for tensor in call.inputs("cpu")]
        outputs = results(call.ours(*inputs))
        memory = [weakref.ref(tensor.untyped_storage()) for tensor in inputs + outputs]
        del inputs, outputs
        assert not any(storage() is not None for storage in memory)
    finally:
        gc.enable()


def test_the_backward_pass_frees_what_was_saved_though_the_loss_lives_on():
    hidden = 2 * leaf(2, 3)
    memory = weakref.ref(hidden.untyped_storage())
    loss = ours.dense(hidden, leaf(4, 3)).sum()
    del hidden
    loss.backward(retain_graph=True)
    assert memory() is not None
    loss.backward()
    assert memory() is None


def test_a_second_derivative_is_refused_even_when_dy_is_a_constant():
    x = leaf(3)
    with pytest.raises(dnn.UnsupportedError, match=r"activation backward: .*create_graph=True"):
        torch.autograd.grad(ours.activation(x, "tanh").sum(), x, create_graph=True)


def _shifted(t):
    return torch.cat([t.new_zeros(1), t.flatten()])[1:].view(t.shape)


@pytest.mark.parametrize(
    "change",
    [lambda t: t.mT.contiguous().mT, _shifted, torch.Tensor.float, torch.Tensor.detach],
    ids=["strides", "alignment", "dtype", "constant"],
)
def test_a_warm_call_notices_other_tensors_of_the_same_shapes(place, change):
    x, w, bias = (leaf(*shape, device=place) for shape in [(2, 2, 4, 4), (2, 2, 3, 3), (2,)])
    for f in [torch.clone, torch.clone, change] * 2:
        inputs = [f(x), f(w), bias.to(f(x).dtype)]
        wanted = [t for t in inputs if t.requires_grad]
        exact = F.conv2d(*(t.double() for t in inputs), padding=2).to(inputs[0].dtype)
        ys = ours.conv(*inputs, padding=(2, 2)), exact
        dy = f(torch.randn_like(ys[0]))
        found, expected = ((y, torch.autograd.grad(y, wanted, dy)) for y in ys)
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_a_warm_call_reads_no_tensor_but_refuses_what_the_first_would(monkeypatch):
    # The heap may lie at addresses so low that they are always read, in case they are offsets.
    monkeypatch.setattr("anydnn.torch._alike._LOW", 1)
    x = leaf(4)
    coef = torch.tensor(0.5)
    for slope in 0.5, 0.25:
        y = ours.activation(x, "leaky_relu", coef=coef.fill_(slope))
        torch.testing.assert_close(y, F.leaky_relu(x, slope))
    ours.softmax(x, axis=0).backward(x.detach())
    with monkeypatch.context() as patch:
        patch.setattr("anydnn.arrays.torch.Torch.read", None)
        ours.softmax(x, axis=0).backward(x.detach())

    hollow = leaf(4)
    hollow.untyped_storage().resize_(0)
    with pytest.raises(dnn.DTypeError, match="has no memory"):
        ours.softmax(hollow, axis=0)
    torch.testing.assert_close(ours.softmax(x._neg_view(), axis=0), (-x).softmax(0))
    with pytest.raises((dnn.ArgumentError, dnn.DTypeError), match="axis"):
        ours.softmax(x, axis=0.0)
    forward_ad = torch.autograd.forward_ad
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        ours.softmax(forward_ad.make_dual(x, x.detach()), axis=0)


def test_transforms_and_forward_mode_are_refused():
    x = torch.ones(2, 3)
    with pytest.raises(dnn.UnsupportedError, match=r"softmax: cannot run under torch\.func"):
        torch.func.grad(lambda x: ours.softmax(x).sum())(x)
    with pytest.raises(dnn.DTypeError, match="x must be a plain strided tensor"):
        torch.vmap(ours.softmax)(x)
    with pytest.raises(dnn.ArgumentError, match="x has a tangent"):
        torch.func.jvp(ours.softmax, (x,), (x,))


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace.* deprecated")
def test_a_tracer_that_would_record_only_the_allocation_is_refused():
    from torch.fx.experimental.proxy_tensor import make_fx

    for trace in torch.jit.trace, lambda function, x: make_fx(function)(x):
        with pytest.raises(dnn.UnsupportedError, match=r"softmax: .* would not record it"):
            trace(lambda x: ours.softmax(x), torch.ones(3))


@pytest.mark.parametrize(
    "loss",
    [
        lambda y: F.embedding(torch.tensor([1]), y, sparse=True).square().sum(),
        lambda y: (torch.complex(y.detach(), y).conj() * torch.tensor(1 + 2j)).abs().sum(),
        lambda y: y.sgn().sum(),
    ],
    ids=["sparse", "negated", "zeros"],
)
def test_dy_may_be_any_tensor_that_pytorchs_own_gradients_give(loss):
    x = leaf(3, 2)
    y = x.softmax(1)
    (dy,) = torch.autograd.grad(loss(y), y)
    assert dy.is_sparse or dy.is_neg() or dy._is_zerotensor()
    expected = torch.autograd.grad(y, x, dy.to_dense())
    torch.testing.assert_close(torch.autograd.grad(loss(ours.softmax(x)), x), expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ours.softmax(x, out=torch.empty_like(x)), "softmax: x .* out would cut off"),
        (lambda x: ours.activation(x, "swish", coef=leaf()), "activation: coef requires a grad"),
        (lambda x: ours.softmax(x.detach(), alpha=leaf()), "softmax: alpha requires a gradient"),
        (
            lambda x: ours.batch_norm(x, running_mean=leaf(2), running_var=leaf(2).detach()),
            "batch_norm: running_mean requires a gradient",
        ),
        (lambda x: ours.dense(x, np.ones((1, 2))), "dense: w must be a PyTorch tensor"),
        (lambda x: ours.dense(np.ones((1, 2)), x), "dense: x must be a PyTorch tensor"),
        (lambda x: ours.rnn(x[None].float(), LSTM), "rnn: weights must be a PyTorch tensor"),
        (lambda x: ours.dense(x, leaf(2, 5)), "dense: .*shape"),
        (lambda x: ours.dense(x, x, stride=2), "dense: .*unexpected keyword argument 'stride'"),
    ],
)
def test_a_call_that_would_lose_a_gradient_or_is_wrong_names_the_cause(call, message):
    with pytest.raises(dnn.Error, match=message):
        call(leaf(3, 2))


def test_running_statistics_move_once(place):
    x = leaf(4, 3, 5, device=place)
    mean, var, expected_mean, expected_var = x.new_ones(4, 3).unbind()
    ours.batch_norm(x, running_mean=mean, running_var=var, training=True).square().sum().backward()
    F.batch_norm(x, expected_mean, expected_var, training=True)
    torch.testing.assert_close((mean, var), (expected_mean, expected_var))


def test_manual_seed_sets_the_masks(place):
    x = torch.ones(200, device=place)
    torch.manual_seed(1)
    first, second = ours.dropout(x, 0.5), ours.dropout(x, 0.5)
    torch.manual_seed(1)
    assert torch.equal(ours.dropout(x, 0.5), first)
    assert not torch.equal(first, second)


def test_an_op_that_drops_nothing_leaves_pytorchs_generator_alone():
    q, state = leaf(1, 1, 2, 2), torch.get_rng_state()
    ours.attention(q, q, q)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_the_mask(place, reentrant):
    from torch.utils.checkpoint import checkpoint

    x = leaf(200, device=place)
    y = checkpoint(lambda x: ours.dropout(x, 0.5).square(), x, use_reentrant=reentrant)
    y.sum().backward()
    torch.testing.assert_close(x.grad, 2 * y / x)


@pytest.mark.parametrize(
    "view", [lambda x: x.T, lambda x: x[1:, 1:], lambda x: x[:1].expand(4, 5)], ids=range(3)
)
def test_a_hook_may_repack_what_is_saved(place, view):
    x = leaf(5, 5, device=place)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: t.detach().to("cpu", copy=True, memory_format=torch.contiguous_format),
        lambda t: t.to(place),
    ):
        y = ours.activation(view(x), "gelu")
    (actual,) = torch.autograd.grad(y.sum(), x)
    torch.testing.assert_close(actual, torch.autograd.grad(F.gelu(view(x)).sum(), x)[0])


def test_both_passes_run_on_the_current_stream(gpu):
    x, w = leaf(64, 64, device=gpu), leaf(64, 64, device=gpu)
    expected = torch.autograd.grad(F.linear(2 * x, w).square().sum(), w)
    torch.autograd.grad(ours.dense(2 * x, w).square().sum(), w)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        late = torch.zeros_like(x)
        torch.cuda._sleep(10**8)
        loss = ours.dense(late.add_(2 * x.detach()), w).square().sum()
        torch.cuda._sleep(10**8)
        torch.testing.assert_close(torch.autograd.grad(loss, w), expected)


def test_a_backward_pass_that_repeats_gets_a_graph_and_reads_new_values(place, monkeypatch):
    tester, made, add = threading.current_thread(), [], Replays._add
    monkeypatch.setattr(threads, "is_alone", lambda: threading.current_thread() is tester)
    monkeypatch.setattr(Replays, "_add", lambda *args: made.append(add(*args)) or made[-1])
    shapes = (2, 16, 6, 6), (16, 16, 3, 3), (16,)
    inputs = [torch.randn(shape, device=place, requires_grad=True) for shape in shapes]
    on_host = [tensor.detach().double().cpu().requires_grad_() for tensor in inputs]
    for _ in range(130):
        with torch.no_grad():
            inputs[0].copy_(on_host[0].normal_())
        y = ours.conv(*inputs, activation="tanh")
        found = [gradient.cpu() for gradient in torch.autograd.grad(y.sum(), inputs)]
        expected = torch.autograd.grad(F.conv2d(*on_host).tanh().sum(), on_host)
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3, check_dtype=False)
    assert any(made) == (place != "cpu")
