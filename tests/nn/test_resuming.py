"""Checkpoints of format 2: all that fine-tuning adds to the state."""

import copy
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import anydnn as dnn
from anydnn import nn
from anydnn.arrays.dtypes import BFLOAT16
from anydnn.nn import files
from tests.nn.models import assert_near, assert_same_bits, snapshot

FORMAT_2 = Path(__file__).parents[1] / "data" / "checkpoint-format-2.safetensors"
"""Written once, by `_Run` after 7 calls. It is never to be written again."""

pytestmark = pytest.mark.filterwarnings("ignore:load. to go on as the saved run did")


class _Run:
    """A stem that is unfrozen late, a middle that is frozen late, and an overflow at call 2."""

    def __init__(self, device="cpu", seed=0, captured=False, **keywords):
        rng = dnn.Generator(seed)
        self.model = model = nn.Sequential(
            stem=nn.Dense(3, 4, rng=rng).freeze(),
            middle=nn.Residual(nn.Sequential(nn.Dense(4, 4, rng=rng), nn.BatchNorm(4))),
            drop=nn.Dropout(0.25, rng=rng),
            head=nn.Dense(4, 2, rng=rng),
        ).to(device, dtype="float16")
        settings = {"accumulate": 2, "loss_scale": "dynamic", "clip_norm": 1.0}
        settings["groups"] = {"head.*": {"lr": 0.125 * (1 + seed)}, "*.bias": {"weight_decay": 0}}
        self.optimizer = optimizer = nn.AdamW(model, 2**-6, **settings | keywords)
        self.ema, self.device = nn.EMA(model, 0.75 - seed / 8, optimizer=optimizer), device

        def step(x):
            loss = lambda model: (model(x, training=True).astype("float32") ** 2).mean() / 64  # noqa: E731
            optimizer.step(optimizer.value_and_grad(loss)(model)[1])
            self.ema.update()

        self.step = dnn.capture(step) if captured else step

    def train(self, start, stop):
        for call in range(start, stop):
            if call == 6:
                self.model.middle.body.freeze()
            if call == 9:
                self.model.unfreeze()
            x = np.random.default_rng(call).normal(size=(4, 3)) * (500 if call == 2 else 1)
            self.step(dnn.to_device(x.astype(np.float16), self.device))
        return self

    def save(self, path, **extra):
        nn.save(path, self.model, self.optimizer, ema=self.ema, extra=extra)
        tensors, metadata = files.read(path)
        return dict(sorted(tensors.items())), metadata

    def load(self, path):
        return nn.load(path, self.model, self.optimizer, ema=self.ema)


def _assert_same_file(found, expected):
    assert_same_bits(found[0], expected[0])
    assert found[1] == expected[1]


@pytest.mark.parametrize("captured", [False, True])
@dnn.options(deterministic=True)
def test_training_resumes_to_the_same_bits_from_any_call(device, captured, tmp_path):
    straight, resumed = _Run(device, 0, captured), _Run(device, 1, captured)
    stops = [0, 3, 7, 10, 12]
    for start, stop in zip([0, *stops], stops, strict=False):
        expected = straight.train(start, stop).save(tmp_path / str(stop), call=stop)
    assert (straight.optimizer.steps, straight.optimizer.loss_scale) == (5, 2**15)
    for stop in stops[-2::-1]:  # first into a new run, and then into one that has gone further
        assert resumed.load(tmp_path / str(stop)) == {"call": stop}
        _assert_same_file(resumed.train(stop, 12).save(tmp_path / "end", call=12), expected)


def test_format_2_is_read_and_written_as_ever(device, tmp_path):
    run = _Run(device, seed=1)
    assert run.load(FORMAT_2) == {"call": 7}
    assert list(run.model.parameters()) == ["head.weight", "head.bias"]
    assert (run.optimizer.steps, run.optimizer.loss_scale, run.ema.decay) == (2, 2**15, 0.75)
    tensors, metadata = files.read(FORMAT_2)
    _assert_same_file(
        run.save(tmp_path / "again", call=7), (dict(sorted(tensors.items())), metadata)
    )
    assert_near(run.train(7, 12).model.head.weight, _Run().train(0, 12).model.head.weight, 1e-2)


def test_a_model_alone_takes_the_weights_or_the_averages_and_stays_unfrozen():
    model, stored = _Run(seed=1).model.unfreeze().to(dtype="float32"), files.read(FORMAT_2)[0]
    ema = nn.EMA(model, 0.5)
    nn.load(FORMAT_2, model, ema=ema)
    assert len(model.parameters()) == 8
    assert_near(model.head.weight, stored["head.weight"], 0)
    assert_near(ema.state_dict()["head.weight"], stored["ema/average/head.weight"], 0)


@pytest.mark.parametrize(
    ("keywords", "version"),
    [
        ({}, "1"),
        ({"accumulate": 2}, "2"),
        ({"loss_scale": "dynamic"}, "2"),
        ({"groups": {"bias": {"lr": 1}}}, "2"),
    ],
)
def test_a_file_has_format_1_unless_its_readers_would_miss_something(keywords, version, tmp_path):
    model = nn.Dense(2, 2)
    optimizer = nn.Adam(model, **keywords)
    for expected in version, "2":
        nn.save(tmp_path / "file", model, optimizer)
        assert files.read(tmp_path / "file")[1]["anydnn.format"] == expected
        model.freeze()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("earlier", [[], ["stem"]])
def test_a_layer_that_the_saved_run_never_froze_stays_frozen(earlier, tmp_path):
    model = nn.Sequential(stem=nn.Dense(2, 2), body=nn.BatchNorm(2), head=nn.Dense(2, 2))
    fresh = copy.deepcopy(model)
    for name in earlier:
        model[name].freeze()
    nn.save(tmp_path / "file", model, nn.Adam(model))
    fresh[:2].freeze()
    nn.load(tmp_path / "file", fresh, nn.Adam(fresh))
    assert list(fresh.parameters()) == ["head.weight", "head.bias"]


def test_loading_names_the_layers_that_it_freezes_and_unfreezes(tmp_path):
    def network():
        return nn.Sequential(body=nn.Sequential(nn.Dense(2, 2)), head=nn.Dense(2, 2))

    model, fresh = network(), network()
    model.body.freeze().unfreeze(), model.head.freeze()
    nn.save(tmp_path / "file", model, nn.Adam(model))
    with pytest.warns(UserWarning, match=r"this freezes head\.") as caught:
        nn.load(tmp_path / "file", fresh, optimizer := nn.Adam(fresh))
    assert caught[0].filename == __file__
    nn.save(tmp_path / "file", fresh, optimizer)
    fresh.freeze()
    with pytest.warns(UserWarning, match=r"this unfreezes body\."):
        nn.load(tmp_path / "file", fresh, optimizer)
    assert list(fresh.body.parameters()) == ["0.weight", "0.bias"]


def test_between_accumulations_the_length_and_the_scaling_may_change(tmp_path):
    _Run().train(0, 6).save(tmp_path / "file")
    run = _Run(accumulate=1, loss_scale=None)
    run.load(tmp_path / "file")
    run.train(6, 7).save(tmp_path / "file")
    run = _Run(accumulate=3)
    run.load(tmp_path / "file")
    assert (run.optimizer.steps, run.optimizer.loss_scale) == (3, 2**16)


def test_an_optimizer_that_took_other_groups_still_refuses_a_model_that_has_moved():
    run = _Run(seed=1)
    run.load(FORMAT_2)
    run.model.to(dtype="float64")
    with pytest.raises(dnn.ArgumentError, match="has other arrays"):
        run.optimizer.step({})


def _without(name):
    def spoil(path):
        tensors, metadata = files.read(FORMAT_2)
        del tensors[name]
        files.write(path, tensors, metadata)

    return spoil


def _replacing(old, new):
    return lambda path: path.write_bytes(FORMAT_2.read_bytes().replace(old, new))


@pytest.mark.parametrize(
    ("keywords", "spoil", "message"),
    [
        ({"accumulate": 3}, _replacing(b"", b""), "needs accumulate=2 and loss_scale='dynamic'"),
        ({"loss_scale": None}, _replacing(b"", b""), "in the middle of an accumulation"),
        ({}, _without("ema/decay"), "it holds no EMA"),
        ({}, _without("ema/average/head.bias"), "missing: ema/average/head.bias"),
        ({}, _without("optimizer/exp_avg/head.bias"), "missing: optimizer/exp_avg/head.bias"),
        ({}, _replacing(b'call\\": 7', b'call\\": 8'), "do not match its checksum"),
    ],
)
def test_a_file_that_does_not_fit_changes_nothing(keywords, spoil, message, tmp_path):
    run = _Run(seed=1, **keywords).train(0, 1)
    before = run.save(tmp_path / "before")
    spoil(tmp_path / "file")
    with pytest.raises(dnn.ArgumentError, match=message):
        run.load(tmp_path / "file")
    _assert_same_file(run.save(tmp_path / "after"), before)


def test_extra_comes_back_as_json_holds_it(tmp_path):
    model, path = nn.Dense(2, 2), tmp_path / "file"
    extra = {"best": np.inf, "epoch": np.int64(3), "shape": (1, 2), "é": None}
    extra["rng"] = np.random.default_rng(0).bit_generator.state
    nn.save(path, model, extra=extra)
    assert nn.load(path, model) == extra | {"shape": [1, 2]}
    safetensors.numpy.save_file(snapshot(model.state_dict()), path)
    assert nn.load(path, model) == {}


def test_a_loss_in_extra_comes_back_as_a_number(device, tmp_path):
    model, loss = nn.Dense(2, 2), dnn.to_device(np.array(0.25, BFLOAT16), device)
    nn.save(tmp_path / "file", model, extra={"losses": [loss]})
    assert nn.load(tmp_path / "file", model) == {"losses": [0.25]}


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (3, "extra must be a dict"),
        ({"names": {0: "cat"}}, r"keys of extra\['names'\] must be strings"),
        ({"losses": [np.ones(2)]}, r"extra\['losses'\]\[0\] must be a number"),
    ],
)
def test_extra_that_would_not_come_back_is_refused(extra, message, tmp_path):
    with pytest.raises(dnn.DTypeError, match=message):
        nn.save(tmp_path / "file", nn.Dense(2, 2), extra=extra)
    assert not list(tmp_path.iterdir())
