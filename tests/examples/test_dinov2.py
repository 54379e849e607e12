"""The model of examples/dinov2.py and its training, against the transformers library."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import anydnn as dnn
from anydnn import nn
from examples import classify, finetune
from examples.dinov2 import Classifier
from examples.photos import read_photo
from tests.nn.models import assert_near
from tests.samples import random

transformers = pytest.importorskip("transformers")


def normalized(pixels):
    mean, deviation = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
    return ((pixels / 255 - mean) / deviation).transpose(0, 3, 1, 2)


@pytest.mark.cpu
def test_the_pretrained_features_are_those_of_transformers():
    name = finetune.parse([]).model
    try:
        model = finetune.load_pretrained(name, 0.1, dnn.Generator(0))
    except finetune.ModelError as error:
        if not isinstance(error.__cause__, ConnectionError):
            raise
        pytest.skip(str(error))
    theirs = transformers.Dinov2Model.from_pretrained(name, dtype=torch.float32)
    for size, path in zip([(224, 224), (238, 126)], classify.sample_photos(), strict=True):
        x = normalized(np.asarray(read_photo(path).resize(size))[None]).astype(np.float32)
        with torch.no_grad():
            found, expected = model(x), theirs(torch.from_numpy(x))
        np.testing.assert_allclose(found[:, 0], expected.pooler_output, rtol=0, atol=1e-4)
        # The patches' features reach 15, and float32 alone moves theirs by more than 1e-4.
        assert_near(found, expected.last_hidden_state, 3e-5)


def test_a_folder_gives_the_features_that_transformers_does(tiny_dinov2, device):
    model = finetune.load_pretrained(str(tiny_dinov2), 0.1, dnn.Generator(0)).to(device)
    theirs, x = transformers.Dinov2Model.from_pretrained(tiny_dinov2), random((8, 3, 23, 56))
    found = dnn.capture(model)(dnn.to_device(x, device))
    assert_near(found, theirs(torch.from_numpy(x)).last_hidden_state, 1e-5)


def pytorchs_optimizer(model, blocks, lr):
    model.dinov2.embeddings.requires_grad_(False)
    model.dinov2.encoder.layer[:-blocks].requires_grad_(False)
    groups = [
        {
            "params": [parameter],
            "lr": 20 * lr if name.startswith("classifier") else lr,
            "weight_decay": 0.05 if parameter.ndim > 1 else 0,
        }
        for name, parameter in model.named_parameters()
        if parameter.requires_grad
    ]
    return torch.optim.AdamW(groups)


def test_twenty_steps_with_groups_freezing_and_accumulation_follow_pytorchs(
    tiny_dinov2, device, tmp_path
):
    load = transformers.Dinov2ForImageClassification.from_pretrained
    theirs, start = load(tiny_dinov2).double().train(), load(tiny_dinov2).state_dict()
    their_optimizer = pytorchs_optimizer(theirs, 2, 1e-3)
    schedule = torch.optim.lr_scheduler.LambdaLR(their_optimizer, lambda step: 1 - step / 20)
    rng = dnn.Generator(0)
    model = Classifier(finetune.load_pretrained(str(tiny_dinov2), 0, rng), 3, rng)
    model.load_state_dict(load_file(tiny_dinov2 / "model.safetensors"), strict=False)
    optimizer = finetune.optimizer_for(model.to(device), 2, 1e-3)
    step, draw = finetune.captured_step(model, optimizer, device), np.random.default_rng(0)

    for index in range(20):
        optimizer.lr = 1e-3 * (1 - index / 20)
        for _ in range(finetune.ACCUMULATE):
            pixels, labels = draw.integers(256, size=(8, 21, 21, 3)), draw.integers(3, size=8)
            batch = (dnn.to_device(a, device) for a in (pixels.astype(np.uint8), labels))
            with dnn.options(deterministic=True):  # as the example runs it
                loss = step(*batch)
            expected = theirs(torch.tensor(normalized(pixels)), labels=torch.tensor(labels)).loss
            assert float(loss) == pytest.approx(expected.item(), abs=1e-4)
            (expected / finetune.ACCUMULATE).backward()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1)
        their_optimizer.step()
        their_optimizer.zero_grad()
        schedule.step()

    # Our checkpoint is a file of weights for transformers too.
    shutil.copy(tiny_dinov2 / "config.json", tmp_path)
    nn.save(tmp_path / "model.safetensors", model, optimizer)
    ours = load(tmp_path).state_dict()
    for name, expected in theirs.state_dict().items():
        # Nothing depends on the keys' bias, so Adam moves it by rounding errors alone.
        if not name.endswith(("mask_token", "key.bias", "k_proj.bias")):
            assert_near(ours[name] - start[name], expected - start[name], 1e-3, name)
