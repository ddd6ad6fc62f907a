"""Each of the recipe's settings against plain PyTorch, and the combinations that are refused."""

import copy
import math
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tasks.core.errors import InputError
from tasks.data.augmentation import Augmentation
from tasks.data.prefetch import Workers
from tasks.data.preprocess import Preprocess
from tasks.training.optimiser import Optimiser
from tasks.training.phases import phases
from tasks.training.recipe import Recipe
from tasks.training.strategies import Plain
from tests.helpers import CNN, WINDOWED, command, on_host, plan_of, training_of, write_sweep

AUGMENTS = ["flip", "crop_flip", "rand-m9-mstd0.5", "augmix-m5", "original", "3a"]


def rates(steps_per_epoch=2, masked=True, **recipe):
    recipe = Recipe(**{"lr": 1, "batch_size": 1} | recipe)
    phase = phases(recipe, Plain(), steps_per_epoch, (32, 32), (5, 5))[-1 if masked else 0]
    optimiser = Optimiser(torch.nn.Linear(1, 1), recipe, phase, steps_per_epoch)
    return [(optimiser.rate, optimiser.step())[0] for _ in range(optimiser.steps)]


def test_the_default_recipe():
    defaults = [Recipe().for_architecture(arch).lr for arch in ("vit_base_patch16_224", "resnetv2_50x1_bit")]
    assert defaults == [0.001, 0.01]
    assert Recipe().momentum == 0.9
    assert rates() == pytest.approx([1] * 10 + [0.1] * 10)


@pytest.mark.parametrize("steps", range(1, 12))
def test_one_cycle_takes_any_number_of_steps(steps):
    assert all(0 <= rate <= 1 for rate in rates(steps, epochs=1, schedule="one_cycle"))


def test_schedules():
    assert rates(epochs=3, step_epochs=1) == pytest.approx([1, 1, 0.1, 0.1, 0.01, 0.01])
    assert rates(epochs=4, warmup_epochs=2, step_epochs=3) == pytest.approx([0.25, 0.5, 0.75, 1, 1, 1, 0.1, 0.1])
    cosine = [(1 + math.cos(math.pi * step / 4)) / 2 for step in range(4)]
    assert rates(epochs=3, warmup_epochs=1, schedule="cosine") == pytest.approx([0.5, 1, *cosine])
    short = rates(masked=False, unmasked_epochs=1, unmasked_lr=4, warmup_epochs=3, schedule="cosine")
    assert short == pytest.approx([2, 4])


def test_smoothing_clipping_layer_decay_and_the_average_match_a_plain_loop(here):
    recipe = {"label_smoothing": 0.1, "clip_grad": 0.5, "layer_decay": 0.5, "ema": 0.6, "weight_decay": 0.01}
    ours = training_of("plain", images=8, epochs=3, lr=0.3, **recipe)
    model, average = copy.deepcopy(ours.model), copy.deepcopy(ours.model.state_dict())
    depths = {"blocks.0": 2, "blocks.1": 1, "norm": 1, "head": 0}  # timm counts the last norm with the last block
    groups = [
        {"params": [parameter], "lr": 0.3 * 0.5 ** next((d for key, d in depths.items() if name.startswith(key)), 3)}
        for name, parameter in model.named_parameters()
    ]
    optimizer, decoded = torch.optim.SGD(groups, 0.3, 0.9, weight_decay=0.01), ours.images.decode(np.arange(8))
    for _ in range(3):
        optimizer.zero_grad()
        logits = model(ours.images.preprocess.normalise(decoded.pixels))
        F.cross_entropy(logits, torch.tensor(decoded.labels), label_smoothing=0.1).backward()
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5) > 0.5
        optimizer.step()
        average = {key: 0.6 * average[key] + 0.4 * value for key, value in model.state_dict().items()}
    assert ours.run()
    torch.testing.assert_close(ours.model.state_dict(), average, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    ("model", "freeze", "learning"),
    [
        (CNN, "backbone", ("fc",)),
        (CNN, "layer1, conv1,bn1,layer2,layer3", ("layer4", "fc")),
        (WINDOWED, "backbone", ("head",)),
        (WINDOWED, "patch_embed,blocks.0", ("blocks.1", "norm", "head", "cls_token", "pos_embed")),
    ],
)
def test_what_is_frozen_stays_as_it_was_with_its_statistics(here, model, freeze, learning):
    training = training_of(
        "grid_6x6" if model is WINDOWED else "rand", model, images=8, freeze=freeze, weight_decay=0.1, ema=0.5
    )
    before = copy.deepcopy(training.model.state_dict())
    training.run()
    changed = [key for key, value in on_host(training.model).items() if not torch.equal(value, before[key])]
    assert {start for start in learning for key in changed if key.startswith(start)} == set(learning)
    assert all(key.startswith(learning) for key in changed)


@given(st.sampled_from(AUGMENTS), st.sampled_from([8, 32, 90]), st.integers(0, 99), st.integers(0, 99))
def test_augmenting_depends_on_the_seed_the_epoch_and_the_image_alone(name, side, seed, index):
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(side, side + 3, 3), dtype=np.uint8))
    first, second = (Augmentation(name, Preprocess(), (24, 16), seed) for _ in range(2))
    shared = random.getstate(), np.random.get_state()[2]
    epochs = [first(image, epoch, index)[0] for epoch in range(24)]
    assert (random.getstate(), np.random.get_state()[2]) == shared
    assert second(image, 5, index)[0].tobytes() == epochs[5].tobytes()
    assert len({augmented.tobytes() for augmented in epochs}) > 1
    assert epochs[0].size == ((16, 24) if side == 90 and name != "flip" else image.size)


def test_any_workers_augment_alike_and_the_search_sees_the_result(here):
    training = training_of("greedy_3x3", images=8, augment="rand-m9-n2")
    searched, choose = [], training._choose
    training._choose = lambda *args: searched.append(args[1]) or choose(*args)
    training.run()
    visits = [decoded.indices + 8 * epoch for epoch, decoded in enumerate(searched)]
    assert not torch.equal(*(decoded.pixels[np.argsort(decoded.indices)] for decoded in searched))
    for training.images.workers in (Workers(3), Workers(2, processes=True)):
        augment = Augmentation("rand-m9-n2", training.images.preprocess, (32, 32), seed=0)
        again = training.images.stream(visits, 8, augment=augment)
        assert all(torch.equal(seen.pixels, remade.pixels) for seen, remade in zip(searched, again, strict=True))


@pytest.mark.parametrize(
    ("train", "strategy", "message"),
    [
        ({"augment": "crop_flip", "search": "frozen"}, "greedy", "search: frozen reuses its masks"),
        ({"augment": "flip"}, "recall", "recall remembers each image's masks"),
        ({"augment": "rand-m9-x3"}, "rand", "not an augmentation"),
        ({"augment": "rand-strong"}, "rand", "not an augmentation"),
        ({"augment": True}, "rand", "Choose from: none, flip, crop_flip"),
        ({"warmup_epochs": 1, "schedule": "one_cycle"}, "rand", "a warm-up of its own"),
        ({"warmup_epochs": 2, "epochs": 2}, "rand", "must be below epochs"),
        ({"freeze": "backbone", "layer_decay": 0.7}, "rand", "only the head learns"),
        ({"freeze": "block.0"}, "rand", "Did you mean 'blocks.0'"),
        ({"freeze": True}, "rand", "write none, backbone"),
        ({"ema": 1}, "rand", "less than 1"),
    ],
)
def test_what_makes_no_sense_is_refused(here, train, strategy, message):
    with pytest.raises(InputError, match=rf"s.yaml:\d+: .*{message}"):
        plan_of(train=train, strategies=[strategy])


def test_a_setting_without_effect_stays_out_of_the_id_and_is_noted(here):
    plain = plan_of(train={"schedule": "cosine"})
    idle = plan_of(train={"schedule": "cosine", "step_epochs": 2, "unmasked_lr": 0.5, "augment": "None"})
    assert (plain.cells[0].id, plain.cells[0].training.id) == (idle.cells[0].id, idle.cells[0].training.id)
    assert sum("has no effect" in note for note in idle.notes) == 2
    assert "of the result is the starting weights" in command("plan", write_sweep(train={"ema": 0.999})).text
