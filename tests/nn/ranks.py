"""What each of two MPI ranks runs for test_parallel.py: ``ranks.py DEVICE FOLDER``.

Starting ranks is slow, so one run goes through every scenario.
"""

import sys
import time
from pathlib import Path

import numpy as np
import pytest
from mpi4py import MPI
from safetensors.numpy import load_file

import anydnn as dnn
from anydnn import nn
from anydnn.nn import parallel

COMM = MPI.COMM_WORLD
RANK = COMM.rank
DEVICE, FOLDER = sys.argv[1], Path(sys.argv[2])

_data = np.random.default_rng(0)
IMAGES, LABELS = _data.normal(size=(6, 8, 2, 4, 4)), _data.integers(3, size=(6, 8))
OWN = slice(4 * RANK, 4 * RANK + 4)
SCENARIOS = []


def network(seed):
    rng = dnn.Generator(seed)
    return nn.Sequential(
        nn.Conv(2, 4, (3, 3), padding=1, rng=rng),
        nn.GroupNorm(4, groups=2, activation="relu"),
        nn.Flatten(),
        nn.Dense(64, 3, rng=rng),
    ).to(DEVICE, dtype="float64")


def train(model, optimizer, steps, part, wrt=None, weight=1):
    for step in steps:
        x, labels = (dnn.to_device(a[step, part], DEVICE) for a in (IMAGES, LABELS))
        logits, backward = dnn.vjp(model, x, training=True, wrt=wrt)
        _, loss_backward = dnn.vjp(dnn.cross_entropy, logits, labels)
        optimizer.step(backward(loss_backward(weight)["logits"]))


def state(model):
    return {name: np.array(dnn.to_numpy(a), float) for name, a in model.state_dict().items()}


def assert_same(model, expected, bound=0):
    for name, array in state(model).items():
        np.testing.assert_allclose(array, expected[name], rtol=0, atol=bound, err_msg=name)


def on_device(**arrays):
    return {name: dnn.to_device(array, DEVICE) for name, array in arrays.items()}


@SCENARIOS.append
def follows_one_process_on_the_joined_batch():
    for make in (
        lambda model: nn.SGD(model, 0.1, momentum=0.9, clip_norm=0.5),
        lambda model: nn.AdamW(model, 0.01, eps=1e-3),
    ):
        alone, model = network(0), network(RANK)
        optimizers = make(alone), nn.DataParallel(make(model), COMM)
        for steps, wrt in (range(4), None), (range(4, 6), ["3.weight", "1.bias"]):
            train(alone, optimizers[0], steps, slice(None), wrt)
            train(model, optimizers[1], steps, OWN, wrt)
            for optimizer in optimizers:
                optimizer.lr /= 2
        assert_same(model, state(alone), 1e-12)
        assert_same(model, COMM.bcast(state(model)))
        assert abs(state(model)["0.weight"] - state(network(0))["0.weight"]).max() > 0.01


@SCENARIOS.append
def accumulates_with_groups_and_follows_unfreezing():
    alone, model = network(0), network(RANK)
    keywords = {"accumulate": 2, "clip_norm": 0.5, "groups": {"3.*": {"lr": 0.2}}, "momentum": 0.5}
    for each in alone, *[model] * (RANK == 0):
        each[0].freeze()
    if RANK:
        model[3].freeze()
    shared = nn.DataParallel(nn.SGD(model, 0.1, **keywords), COMM)
    own = nn.SGD(alone, 0.1, **keywords)
    for steps in range(3), range(3, 6):
        train(alone, own, steps, slice(None))
        train(model, shared, steps, OWN)
        alone.unfreeze(), model.unfreeze()
    assert_same(model, state(alone), 1e-12)


@SCENARIOS.append
def an_overflow_on_one_rank_is_skipped_on_both():
    model = nn.Dense(1, 1, bias=False).to(DEVICE, dtype="float16")
    dnn.fill(model.weight, 0)
    optimizer = nn.DataParallel(nn.SGD(model, 1, loss_scale="dynamic"), COMM)
    gradients = optimizer.value_and_grad(lambda model, x: model(x).astype("float32").sum() / 1024)
    for x, weight, scale in (1 + 2000 * RANK, 0, 2**15), (1 + 2 * RANK, -2 / 1024, 2**15):
        optimizer.step(gradients(model, dnn.to_device(np.float16([[x]]), DEVICE))[1])
        assert (state(model)["weight"], optimizer.loss_scale) == (weight, scale)


@SCENARIOS.append
def a_parameter_may_be_called_x():
    model = nn.Dense(1, 1)
    model.x = np.zeros(1, np.float32)
    optimizer = nn.DataParallel(nn.SGD(model.to(DEVICE), 1), COMM)
    gradient = np.float32([1 + 2 * RANK])
    optimizer.step(on_device(x=gradient, bias=gradient))
    assert state(model)["x"] == -2


@SCENARIOS.append
def weighted_losses_make_up_for_uneven_batches():
    alone, model = network(0), network(RANK)
    part, own = [(slice(3), 3), (slice(3, 8), 5)][RANK]
    train(alone, nn.SGD(alone, 0.1), range(2), slice(None))
    train(model, nn.DataParallel(nn.SGD(model, 0.1), COMM), range(2), part, weight=2 * own / 8)
    assert_same(model, state(alone), 1e-12)


@SCENARIOS.append
def starts_from_the_weights_statistics_and_optimizer_of_rank_0():
    model = nn.Sequential(nn.BatchNorm(2), network(RANK)).to(DEVICE, dtype="float64")
    optimizer = nn.Adam(model, 0.1 + RANK)
    train(model, optimizer, range(1 + RANK), OWN)
    nn.save(FOLDER / f"before-{RANK}", model, optimizer)
    nn.save(FOLDER / f"after-{RANK}", model, nn.DataParallel(optimizer, COMM))
    COMM.Barrier()
    np.testing.assert_equal(load_file(FOLDER / f"after-{RANK}"), load_file(FOLDER / "before-0"))


@SCENARIOS.append
def resumes_from_a_checkpoint():
    model, resumed = network(RANK), network(7)
    optimizers = [nn.DataParallel(nn.Adam(m, 0.01), COMM) for m in (model, resumed)]
    with dnn.options(deterministic=True):
        train(model, optimizers[0], range(3), OWN)
        if RANK == 0:
            nn.save(FOLDER / "checkpoint", model, optimizers[0])
        COMM.Barrier()
        nn.load(FOLDER / "checkpoint", resumed, optimizers[1])
        train(model, optimizers[0], range(3, 6), OWN)
        train(resumed, optimizers[1], range(3, 6), OWN)
    assert_same(resumed, state(model))


@SCENARIOS.append
def sums_16_bit_gradients_in_float32():
    """In float16, the first pair's sum overflows, and half of each of the second is zero."""
    model = nn.Dense(1, 2, bias=False).to(DEVICE, dtype="float16")
    dnn.fill(model.weight, 0)
    gradient = np.float16([[60000], [2**-24]])
    nn.DataParallel(nn.SGD(model, 1), COMM).step(on_device(weight=gradient))
    np.testing.assert_array_equal(dnn.to_numpy(model.weight), -gradient)


@SCENARIOS.append
def pairs_up_elements_whatever_the_device_and_memory_order():
    device = ["cpu", DEVICE][RANK]
    model = nn.Conv(2, 3, (2, 2), bias=False).to(device, dtype="float16")
    dnn.fill(model.weight, 0)
    gradient = np.arange(24, dtype=np.float16).reshape(3, 2, 2, 2)
    own = dnn.to_device(np.asarray(gradient * (1 + 2 * RANK), order="CF"[RANK]), device)
    nn.DataParallel(nn.SGD(model, 1), COMM).step({"weight": own})
    np.testing.assert_array_equal(dnn.to_numpy(model.weight), -2 * gradient)


@SCENARIOS.append
def sends_what_is_too_large_for_one_call_in_pieces():
    sizes = []

    class Measured(MPI.Intracomm):
        def Bcast(self, array):
            sizes.append(array.nbytes)
            super().Bcast(array)

        def Allreduce(self, source, array):
            sizes.append(array.nbytes)
            super().Allreduce(source, array)

    alone, model = network(0), network(RANK)
    train(alone, nn.SGD(alone, 0.1), range(2), slice(None))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parallel, "_PIECE", 104)
        train(model, nn.DataParallel(nn.SGD(model, 0.1), Measured(COMM)), range(2), OWN)
    assert_same(model, state(alone), 1e-12)
    assert max(sizes) == 104


@SCENARIOS.append
def a_checkpoint_takes_no_other_models_optimizer():
    optimizer = nn.DataParallel(nn.SGD(network(0), 1), COMM)
    for function in nn.save, nn.load:
        with pytest.raises(dnn.ArgumentError, match="made for another model"):
            function(FOLDER / "foreign", network(0), optimizer)


@SCENARIOS.append
def refuses_different_models_and_optimizers():
    with pytest.raises(dnn.ArgumentError, match=r"bias: float32 \(2,\) on rank 0, float32 \(3,\)"):
        nn.DataParallel(nn.SGD(nn.Dense(2, 2 + RANK).to(DEVICE), 1), COMM)
    with pytest.raises(dnn.ArgumentError, match=r"the optimizer: .*momentum=0.5.* on rank 1"):
        nn.DataParallel(nn.SGD(network(0), 1, momentum=RANK / 2), COMM)
    with pytest.raises(dnn.Error, match=r"optimizer must be nn.SGD.* got Sequential"):
        nn.DataParallel(network(0) if RANK else nn.SGD(network(0), 1), COMM)


@SCENARIOS.append
def a_step_that_goes_wrong_on_one_rank_is_refused_on_both():
    model = nn.LayerNorm(2).to(DEVICE)
    optimizer, before = nn.DataParallel(nn.SGD(model, 1), COMM), state(model)
    good = on_device(weight=np.float32([1, 1]), bias=np.float32([2, 2]))
    for bad, message in [
        ({"weight": good["weight"]}, "the gradient of bias: given on rank 0, none on rank 1"),
        (good | {"other": good["bias"]}, "the gradient of other: none on rank 0, given on rank 1"),
        (good | on_device(bias=np.float32([1])), r"the gradient of bias must have shape \(2,\)"),
        (good | on_device(bias=np.float64([1, 1])), "must have the parameter's float32"),
        (None, "gradients must be a dict"),
    ]:
        with pytest.raises(dnn.Error, match=message):
            optimizer.step(bad if RANK else good)
    for bad, message in [({}, "of no parameter"), ({"w": good["bias"]}, r"no parameter \['w'\]")]:
        with pytest.raises(dnn.ArgumentError, match=message):
            optimizer.step(bad)
    with pytest.raises(dnn.ArgumentError, match="MPI cannot be captured"):
        dnn.capture(optimizer.step, good)
    optimizer.lr = 1 + RANK
    with pytest.raises(dnn.ArgumentError, match=r"lr: 1.0 on rank 0, 2.0 on rank 1"):
        optimizer.step(good)
    assert_same(model, before)
    optimizer.lr = 1
    optimizer.step(good)
    assert_same(model, {"weight": [0, 0], "bias": [-2, -2]})


@SCENARIOS.append
def weights_that_one_rank_alone_loads_are_refused_at_the_next_step():
    for writer in range(2):
        model = network(0)
        optimizer = nn.DataParallel(nn.SGD(model, 0.1), COMM)
        train(model, optimizer, range(3), OWN)
        if writer == RANK:
            model.load_state_dict(network(1).state_dict())
        before = state(model)
        with pytest.raises(dnn.Error, match="the weights on rank 1 are not those of rank 0"):
            train(model, optimizer, range(1), OWN)
        assert_same(model, before)
        model.load_state_dict(network(2).state_dict())
        train(model, optimizer, range(6), OWN)


@SCENARIOS.append
def one_weight_that_differs_is_found_at_the_first_step_or_within_32():
    for earlier, steps in (0, 1), (1, 32):
        model = nn.Sequential(*[nn.LayerNorm(2) for _ in range(20)]).to(DEVICE)
        optimizer = nn.DataParallel(nn.SGD(model, 0.01), COMM)
        gradients = on_device(**dict.fromkeys(model.parameters(), np.float32([1, 2])))
        for _ in range(earlier):
            optimizer.step(gradients)
        dnn.fill(model[0].bias[1:], RANK)
        with pytest.raises(dnn.Error, match=r"as in 0\.bias"):  # noqa: PT012
            for _ in range(steps):
                optimizer.step(gradients)


@SCENARIOS.append
def weights_may_differ_by_rounding_and_be_nan():
    for dtype, ulp in ("float32", 2**-23), ("float16", 2**-10), ("bfloat16", 2**-7):
        model = nn.Dense(3, 1, bias=False).to(DEVICE, dtype=dtype)
        optimizer = nn.DataParallel(nn.SGD(model, 1), COMM)
        model.load_state_dict({"weight": np.array([[1 + RANK * ulp, np.nan, np.inf]])})
        optimizer.step(on_device(weight=np.ones((1, 3), dtype)))
        assert state(model)["weight"][0, 0] == RANK * ulp


@SCENARIOS.append
def gives_up_on_a_rank_that_does_not_come():
    model, comm = nn.LayerNorm(2).to(DEVICE), COMM.Dup()
    COMM.Barrier()
    optimizer = nn.DataParallel(nn.SGD(model, 1), comm, timeout=2)
    if RANK == 0:
        start = time.monotonic()
        with pytest.raises(dnn.Error, match="not every rank has come after 2 s"):
            optimizer.step(on_device(bias=np.float32([1, 1])))
        assert time.monotonic() - start >= 2


if __name__ == "__main__":
    for scenario in SCENARIOS:
        scenario()
    print("passed")
