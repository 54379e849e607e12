"""torch.compile(backend="anydnn").

Most tests run the rewritten graph through the compiler's tracing stages only, in float64, with
every match taken and every image channels-last.
"""

import copy
import logging
import re
import tomllib
from pathlib import Path

import pytest

import anydnn as dnn
from tests.autograd import models
from tests.autograd.calls import F, ours, torch

from anydnn.arrays import torch_private  # isort: skip
from anydnn.torch import _calls  # isort: skip
from anydnn.torch._backend import orders, policy  # isort: skip

nn = torch.nn
ALL = {"anydnn.take": "all"}


@pytest.fixture(autouse=True)
def log(caplog):
    """Gives what the backend took, or the lines that start with another word."""
    torch.compiler.reset()
    torch.manual_seed(0)
    caplog.set_level(logging.INFO, "anydnn.torch")

    def lines(word=None):
        if word:
            return [line for line in caplog.messages if line.startswith(word)]
        return re.findall(r"^took \w+ \((.*?),", "\n".join(caplog.messages), re.MULTILINE)

    return lines


@pytest.fixture
def graphs(monkeypatch):
    """Puts a cheap compiler in Inductor's place, and has the options of each graph."""
    seen = []

    def inner(graph, inputs, options):
        seen.append(options)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    monkeypatch.setattr(torch_private, "inductor", inner)
    monkeypatch.setattr(orders, "for_convolution", lambda *_: True)
    return seen


def compiled(function, **keywords):
    keywords = {"backend": "anydnn", "fullgraph": True, "options": ALL} | keywords
    return torch.compile(function, **keywords)


def step(run, model, x, dtype=None):
    """The output and its strides, the gradients and the buffers."""
    torch.compiler.cudagraph_mark_step_begin()
    model.zero_grad()
    with torch.autocast(x.device.type, dtype, enabled=dtype is not None):
        y = run(x)
    if y.requires_grad:
        y.float().sin().sum().backward()
    gradients = [p.grad.clone() for p in model.parameters() if p.grad is not None]
    return y.detach().clone(), y.stride(), gradients, [b.clone() for b in model.buffers()]


def check_model(model, inputs, tolerance=None, **keywords):
    twin = copy.deepcopy(model)
    run = compiled(twin, **keywords)
    for x in inputs:
        expected = step(model, model, x)
        torch.testing.assert_close(step(run, twin, x), expected, rtol=tolerance, atol=tolerance)


def images(place, *shapes, dtype=torch.float64):
    return [torch.randn(shape, dtype=dtype, device=place) for shape in shapes or [(2, 3, 8, 8)] * 2]


def test_training_gives_eagers_outputs_gradients_and_buffers(place, graphs, log):
    check_model(models.ResNet().to(place, torch.float64), images(place))
    fused = ["batch_norm + relu", "max_pool", "conv", "batch_norm + relu", "conv", "conv"]
    assert log() == ["conv", *fused, "batch_norm", "batch_norm + residual + relu", "conv"]


@pytest.mark.parametrize("needs_gradients", [False, True])
def test_a_batch_norm_with_fixed_statistics_is_folded(place, graphs, log, needs_gradients):
    # On a GPU, PyTorch's hardswish has its factor in float32, so the reference runs on the CPU.
    model = models.MobileNet().double().eval()
    twin = copy.deepcopy(model).to(place)
    run = compiled(twin)
    with torch.set_grad_enabled(needs_gradients):
        for x in images(place):
            found, expected = step(run, twin, x), step(model, model, x.cpu())
            torch.testing.assert_close(found, expected, check_device=False)
    steps = ["batch_norm + clipped_relu", "batch_norm + swish", "batch_norm + hardswish"]
    assert log() == [f"conv + {s}" for s in [*steps, "batch_norm + residual"]] + ["conv"]


def test_a_cumulative_average_stays_right(place, graphs):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8, momentum=None), nn.ReLU())
    check_model(model.to(place, torch.float64), images(place), fullgraph=False)


def conv(x, w):
    return F.conv2d(x, w, padding=1)


def _statement(x, w, v):
    y = conv(x, w)
    y.add_(x)
    y.relu_()
    return y


def _second_use(x, w, v):
    y = conv(x, w)
    return y.relu(), y


def _view_sees_the_write(x, w, v):
    y = conv(x, w)
    row = y[0]
    return y.relu_(), row * 1


def _input_written(x, w, v):
    x = x.detach() * 1
    y = conv(x, w.detach())
    x[0].mul_(2)
    return (y + x) * v


def _residual_written(x, w, v):
    other = x * 1
    y = conv(x, w) + other
    F.hardswish(other, True)
    return y.relu(), other


def _added_to_the_residual(x, w, v):
    other = x * 1
    row = other[0]
    other += conv(x, w)
    return row * 1


def _statistics_read(x, w, v):
    mean, variance = torch.zeros_like(v), torch.ones_like(v)
    y = F.batch_norm(x, mean, variance, training=True)
    return mean * 1, y.relu()


def _without_gradients(x, w, v):
    y = conv(x, w)
    with torch.no_grad():
        y = y.relu()
    return y * x


def _overwritten_later(x, w, v):
    other = x * 1
    y = F.silu(F.batch_norm(x, None, None, v, training=True) + other)
    return y.mul_(2), other.mul_(3)


def _written_through_a_reshape(x, w, v):
    y = conv(x, w)
    y.flatten(1).mul_(2)
    return y + 1


def _not_written_through_a_copy(x, w, v):
    y = conv(x, w)
    y.permute(0, 2, 3, 1).contiguous().mul_(2)
    return y + 1


def _results_alias(x, w, v):
    y = conv(x, w)
    return y, y[:1]


def _checkpointed(x, w, v):
    return torch.utils.checkpoint.checkpoint(lambda y: y.view(-1), conv(x, w), use_reentrant=False)


def _assigned_through_a_view(x, w, v):
    y = conv(x, w)
    y.view(2, -1)[:, 3] = 1
    return conv(y, w)


def _not_written_through_a_cast(x, w, v):
    y = conv(x, w)
    return y.double(memory_format=torch.channels_last).relu_(), y + 1


def _statistics_saved_elsewhere(x, w, v):
    mean, variance = torch.zeros_like(v), torch.ones_like(v)
    y = F.batch_norm(conv(x, w), mean, variance, v)
    return y, F.batch_norm(x, mean, variance, v, training=True), mean * 1


PROGRAMS = {
    _not_written_through_a_cast: ["conv"],
    _statistics_saved_elsewhere: ["batch_norm"],
    lambda x, w, v: conv(x, w)[:, :2]: ["conv"],
    lambda x, w, v: conv(x, w)[:1].expand(3, -1, -1, -1): ["conv"],
    lambda x, w, v: tuple(F.conv1d(x[0], w[0, :, :1], groups=4) for _ in "ab"): ["conv", "conv"],
    _checkpointed: ["conv"],
    _assigned_through_a_view: ["conv", "conv"],
    lambda x, w, v: torch.vmap(lambda item: conv(item[None], w))(conv(x, w)): ["conv"],
    _statement: ["conv + residual + relu"],
    _second_use: ["conv"],
    _view_sees_the_write: ["conv"],
    _input_written: ["conv"],
    _residual_written: ["conv + residual"],
    _added_to_the_residual: ["conv"],
    _statistics_read: ["batch_norm"],
    _without_gradients: ["conv"],
    _overwritten_later: ["batch_norm + residual + swish"],
    _written_through_a_reshape: ["conv"],
    _not_written_through_a_copy: ["conv"],
    _results_alias: ["conv"],
    lambda x, w, v: F.gelu(v.view(-1, 1, 1) + conv(x, w)): ["conv + bias + gelu"],
    lambda x, w, v: (conv(x, w) + v).tanh(): ["conv"],
    lambda x, w, v: torch.add(conv(x, w), x, alpha=2): ["conv"],
    lambda x, w, v: conv(x, w).relu() + x: ["conv + relu"],
    lambda x, w, v: F.hardtanh(conv(x, w)).view(2, -1): ["conv"],
    lambda x, w, v: conv(x, w).as_strided((5,), (3,)): [],
    lambda x, w, v: conv(x[0], w): [],
    lambda x, w, v: F.conv1d(x[0], w[..., 0], v, 2).sigmoid(): ["conv + sigmoid"],
    lambda x, w, v: F.conv2d(x, w[..., :2], padding="same"): ["conv"],
    lambda x, w, v: F.leaky_relu(F.conv_transpose2d(x, w, v, 2, 1, 1), 0.2, True): [
        "conv_transpose + leaky_relu"
    ],
    lambda x, w, v: F.silu(F.group_norm(conv(x, w), 2, v)): ["conv", "group_norm + swish"],
    lambda x, w, v: F.mish(conv(x, w), inplace=True): ["conv + mish"],
    lambda x, w, v: F.elu(F.instance_norm(x, None, None, v, v), 0.5): ["instance_norm + elu"],
    lambda x, w, v: F.layer_norm(x.mT, (4,), v).relu(): ["layer_norm"],
    lambda x, w, v: F.avg_pool2d(x, 3, 2, 1, True, False): ["avg_pool"],
    lambda x, w, v: F.avg_pool2d(x, 2, divisor_override=3): [],
    lambda x, w, v: F.max_pool2d(x, 2, return_indices=True)[0]: [],
}


def _outcome(program, inputs):
    found = program(*inputs)
    found = found if isinstance(found, tuple) else (found,)
    loss = sum(y.sin().sum() for y in found)
    memories = {y.untyped_storage().data_ptr() for y in found}
    gradients = torch.autograd.grad(loss, inputs, allow_unused=True, materialize_grads=True)
    return found, [y.stride() for y in found], len(memories), gradients


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.__name__.strip("_<>"))
@pytest.mark.brief_on_cpu
def test_only_what_cannot_change_a_result_is_merged(place, graphs, log, program):
    inputs = [t.requires_grad_() for t in images(place, (2, 4, 4, 4), (4, 4, 3, 3), (4,))]
    torch.testing.assert_close(_outcome(compiled(program), inputs), _outcome(program, inputs))
    assert log() == PROGRAMS[program]


def test_the_input_of_frozen_filters_may_be_overwritten(place, graphs, log):
    unit = models.unit(3, 8, 3).to(place, torch.float64).eval()
    unit[0].requires_grad_(False)

    def program(x):
        x = x.clone(memory_format=torch.channels_last)
        return unit(x).sum() + x.mul_(2).sum()

    x, _ = images(place)
    torch.testing.assert_close(step(compiled(program), unit, x), step(program, unit, x))
    assert log() == ["conv + batch_norm"]


def test_a_norm_may_be_left_at_one_size_and_taken_at_another(place, graphs, log, monkeypatch):
    monkeypatch.setattr(policy, "objection", lambda chain, *_: "small" * (len(chain.x) == 1))

    class Twice(nn.BatchNorm2d):
        def forward(self, x):
            return nn.BatchNorm2d.forward(self, x[:1]) * nn.BatchNorm2d.forward(self, x)

    check_model(Twice(3).to(place, torch.float64), images(place), options=None)
    assert log() == ["batch_norm"]


def test_autocast_gives_eagers_dtypes(place, graphs, log):
    model, (x, _) = models.MobileNet().to(place), images(place, dtype=torch.float32)
    twin = copy.deepcopy(model)
    exact = step(copy.deepcopy(model), model, x)[0]
    expected, found = (
        step(model, model, x, torch.bfloat16),
        step(compiled(twin), twin, x, torch.bfloat16),
    )
    assert (found[0].dtype, len(log())) == (torch.bfloat16, 9)
    assert (found[0] - exact).norm() <= 2 * (expected[0] - exact).norm()
    assert [g.dtype for g in found[2]] == [g.dtype for g in expected[2]]


@pytest.mark.parametrize("dynamic", [None, True])
def test_new_batch_and_image_sizes_keep_the_ops_and_one_graph(place, graphs, log, dynamic):
    shapes = (2, 3, 9, 10), (4, 3, 12, 11), (5, 3, 17, 9), (7, 3, 10, 21)
    model = nn.Sequential(models.unit(3, 8, 3, 2, activation=nn.SiLU()), nn.MaxPool2d(3, 2, 1))
    counts, made = torch._dynamo.utils.counters["stats"], []
    # PyTorch's own ops guard on sizes too, so the measure is what it compiles without us.
    for keywords in {"backend": "aot_eager", "options": None}, {}:
        torch.compiler.reset()
        counts.clear()
        check_model(
            model.to(place, torch.float64), images(place, *shapes), dynamic=dynamic, **keywords
        )
        made.append(counts["unique_graphs"])
    assert made[1] <= made[0] < len(shapes)
    assert log()[-3:] == ["conv", "batch_norm + swish", "max_pool"]


def test_mode_and_options_reach_inductor(graphs):
    x, w = images("cpu", (1, 2, 3, 3), (2, 2, 3, 3))
    compiled(conv, mode="reduce-overhead", options=None)(x, w)
    compiled(conv, backend=ours.backend, options=ALL | {"max-autotune": True})(x, w)
    assert graphs == [{"triton.cudagraphs": True}, {"max_autotune": True}]
    with pytest.raises(Exception, match="must be 'faster' or 'all'; got 'most'"):
        compiled(conv, options={"anydnn.take": "most"})(x, w)


def test_pytorchs_flags_hold_even_when_they_change_later(place, graphs, monkeypatch):
    seen, run = [], _calls.Call.run
    monkeypatch.setattr(_calls.Call, "run", lambda c, *a: seen.append(c.options) or run(c, *a))
    x, w = images(place, (1, 2, 3, 3), (2, 2, 3, 3))
    function, flags = compiled(conv), [(True, False), (False, False), (False, True), (True, False)]
    for tf32, deterministic in flags:
        with torch.backends.cudnn.flags(True, deterministic=deterministic, allow_tf32=tf32):
            torch.testing.assert_close(function(x, w), conv(x, w))
    with torch.backends.cudnn.flags(False, allow_tf32=True):
        function(x, w)
    torch.use_deterministic_algorithms(True)
    try:
        function(x, w)
    finally:
        torch.use_deterministic_algorithms(False)
    assert [(o.tf32, o.deterministic) for o in seen] == [*flags, (False, False), (True, True)]


def test_what_anydnn_refuses_stays_with_pytorch(place, graphs, log):
    x, w = images(place, (1, 2, 3, 3), (2, 2, 3, 3))
    with dnn.options(engine="cudnn" if place == "cpu" else "numpy"):
        torch.testing.assert_close(compiled(conv)(x, w), conv(x, w))
    assert "anydnn refuses it: nothing can run" in log("left")[0]


def test_on_a_cpu_it_takes_nothing_unasked(graphs, log):
    check_model(models.pool(), images("cpu", dtype=torch.float32), options=None)
    assert [line.split(": ")[1] for line in log("left")] == [
        "anydnn is not known to be faster on this device"
    ] * 2


_FOLDED = "conv + batch_norm"


@pytest.mark.parametrize(
    ("model", "trains", "mode", "expected"),
    [
        (
            models.ResNet,
            False,
            "reduce-overhead",
            [*[f"{_FOLDED} + relu"] * 2, _FOLDED, f"{_FOLDED} + residual + relu"],
        ),
        (
            models.ResNet,
            True,
            "reduce-overhead",
            [
                *("conv", "batch_norm + relu", "max_pool", "batch_norm + relu"),
                *("batch_norm", "batch_norm + residual + relu"),
            ],
        ),
        (
            models.MobileNet,
            False,
            "reduce-overhead",
            [f"{_FOLDED} + {step}" for step in ("clipped_relu", "swish", "hardswish", "residual")],
        ),
        (models.Transformer, True, "reduce-overhead", []),
        (models.ResNet, False, "default", []),
    ],
)
def test_the_policy_for_a_gpu(graphs, log, monkeypatch, model, trains, mode, expected):
    monkeypatch.setattr(policy, "is_measured", lambda device: True)
    monkeypatch.setattr(policy, "_SMALL_NORM", 0)
    model, (x, _) = model().bfloat16().train(trains), images("cpu", dtype=torch.bfloat16)
    with torch.set_grad_enabled(trains), torch._inductor.config.patch(freezing=not trains):
        y = compiled(model, mode=mode, options=None)(x)
        assert (y - model(x)).norm() < 0.05 * y.norm()
    assert log() == expected


@pytest.mark.parametrize(("size", "expected"), [(2, []), (16, [_FOLDED])])
def test_without_freezing_only_filters_smaller_than_their_result_are_folded(
    graphs, log, monkeypatch, size, expected
):
    monkeypatch.setattr(policy, "is_measured", lambda device: True)
    run = compiled(models.unit(8, 8, 3).bfloat16().eval(), mode="reduce-overhead", options=None)
    with torch.no_grad():
        run(*images("cpu", (1, 8, size, size), dtype=torch.bfloat16))
    assert log() == expected


@pytest.fixture
def exact():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def test_inductor_trains_it_at_any_size(place, exact, log):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(inplace=True), nn.MaxPool2d(2)).to(place)
    shapes = (2, 3, 8, 10), (4, 3, 12, 7)
    check_model(model, images(place, *shapes, dtype=torch.float32), 1e-4, dynamic=True)
    assert set(log()) == {"conv + relu", "max_pool"}


def test_freezing_folds_the_norm_once(place, exact, log):
    model = nn.Sequential(models.unit(8, 16, 3, activation=nn.ReLU())).to(place).eval()
    model.to(memory_format=torch.channels_last)
    x = torch.randn(2, 8, 6, 6, device=place).contiguous(memory_format=torch.channels_last)
    with torch._inductor.config.patch(freezing=True), torch.no_grad():
        y, (code,) = torch._inductor.utils.run_and_get_code(compiled(model), x)
        torch.testing.assert_close(y, model(x), rtol=1e-4, atol=1e-4)
    assert log() == [f"{_FOLDED} + relu"]
    assert "anydnn.forward" in code
    assert "sqrt" not in code.partition("def call")[2]
    assert "async_compile.triton(" not in code
    assert "cpp_pybinding" not in code


@pytest.mark.parametrize("trains", [False, True])
def test_cuda_graphs_replay_it(gpu, exact, trains):
    model, counters = models.ResNet().to(gpu).train(trains), torch._dynamo.utils.counters
    counters.clear()
    inputs = images(gpu, *[(2, 3, 8, 8)] * 4, dtype=torch.float32)
    with torch.set_grad_enabled(trains):
        check_model(model, inputs, 1e-3, options=ALL | {"triton.cudagraphs": True})
    assert not counters["inductor"]["cudagraph_skips"]


def test_an_installed_entry_point_needs_no_import(python, tmp_path):
    root = Path(__file__).parents[2]
    points = tomllib.loads((root / "pyproject.toml").read_text())["project"]["entry-points"]
    (folder := tmp_path / "anydnn_entry-0.dist-info").mkdir()
    (folder / "METADATA").write_text("Name: anydnn-entry\nVersion: 0\n")
    target = points["torch_dynamo_backends"]["anydnn"]
    (folder / "entry_points.txt").write_text(f"[torch_dynamo_backends]\nanydnn = {target}\n")
    code = f"""
        import sys, torch
        sys.path.append({str(tmp_path)!r})
        torch.compile(abs, backend="anydnn")
        print("anydnn.torch" in sys.modules)
    """
    assert python(code, PYTHONWARNINGS="ignore") == "True"


def test_a_missing_private_interface_names_the_tested_versions(monkeypatch):
    monkeypatch.delattr(torch._inductor, "list_mode_options")
    with pytest.raises(Exception, match=r"list_mode_options, .* with PyTorch 2\.11 and 2\.13"):
        compiled(torch.neg, mode="reduce-overhead", options=None)(torch.ones(1))
