"""Numbers and ids that stored results rest on. A change to one needs a higher `version`, not a new pin.

`python -m tests.test_pinned` adds the pins of a new strategy or evaluation to the file, and leaves the others alone.
"""

import contextlib
import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import timm
import torch

from tasks.core.registry import EVALUATIONS, STRATEGIES
from tests.helpers import CNN, ROOT, TINY, VIT_ARGS, WINDOWED, plan_of, training_of

FILE = ROOT / "tests/fixtures/pinned.json"
PINNED = json.loads(FILE.read_text())
MODELS = {"vit": TINY, "cnn": CNN | {"image_size": 64}}
SETTINGS = {
    "certify": {"masks": [3, 6], "precision": ["fp32", "mixed"]},
    "detect": {"rule": "hicert", "threshold": 0.8},
    "patch_drop": {"drop": 0.5},
    "pixel_drop": {"drop": 0.5},
    "salient_drop": {"drop": 0.5, "saliency": "./eyes"},
    "feature_drop": {"drop": 0.5},
    "shuffle": {"grid": 4},
    "attention": {"under": "corner", "corner": "top_left"},
}


def trained_strategies():
    return [kind for kind, cls in STRATEGIES.all().items() if cls.trains]


def with_fixed_weights(model):
    """Give the model weights drawn by NumPy, whose draws do not change with PyTorch's version."""
    rng = np.random.default_rng(0)
    for tensor in model.parameters():
        if tensor.ndim > 1:
            tensor.data.copy_(torch.from_numpy(rng.normal(0, tensor[0].numel() ** -0.5, tensor.shape)))
        else:
            tensor.data.copy_(torch.from_numpy(rng.uniform(0.2, 0.8, tensor.shape)))
    return model


@contextlib.contextmanager
def one_thread():
    """Run PyTorch on one thread. More would add up in another order, which can change a search's close calls."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@one_thread()
def numerics(strategy, model):
    """Return the losses of one unmasked and two masked optimiser steps, and the boxes then picked for two images."""
    images = 2 if strategy == "grid_6x6" else 4
    training = training_of(strategy, MODELS[model], images, unmasked_epochs=1, lr=1e-3)
    with_fixed_weights(training.model)
    training.run()
    picks = " ".join(map(str, training.example_picks(2)[1].ravel()))
    return {"losses": [round(point["loss"], 6) for point in training.state.curve], "picks": picks}


def ids():
    """Return the ids of every strategy's training, and of every evaluation with given and with trained weights."""
    Path("eyes").mkdir()
    eyes = with_fixed_weights(timm.create_model(TINY["arch"], img_size=32, num_classes=10, **VIT_ARGS))
    safetensors.torch.save_file(eyes.state_dict(), "eyes/model.safetensors")
    Path("eyes/config.json").write_text(json.dumps({"architecture": TINY["arch"], "model_args": VIT_ARGS}))
    trainings = plan_of(models=[TINY, CNN], strategies=trained_strategies(), seeds=1).cells
    evaluated = plan_of(
        models=[TINY, TINY | {"name": "given", "weights": "eyes"}],
        strategies=["pretrained", "greedy"],
        evaluations=[{"kind": kind} | SETTINGS.get(kind, {}) for kind in EVALUATIONS.all()],
    ).cells
    found = {cell.label: cell.id for cell in evaluated} | {cell.label: cell.training.id for cell in trainings}
    found |= {f"{cell.label} {step.title}": step.id for cell in evaluated for step in cell.evaluations}
    found |= {f"{cell.label} cell": cell.id for cell in trainings[:4]}
    dropping = plan_of(
        models=[TINY, WINDOWED | {"local_blocks": 1}],
        strategies=[{"name": "holes", "kind": "cutout", "holes": 1, "size": "25%"}],
        train={"fill": "drop"},
        evaluations=[{"kind": "certify", "fill": "drop", "inference": "challenger"}],
    ).cells
    found |= {f"{cell.label} {cell.evaluations[0].title}": cell.evaluations[0].id for cell in dropping}
    (shared,) = plan_of(strategies=["rand"], train={"unmasked_epochs": 2}).cells
    found |= {"unmasked phase": shared.training.unmasked.id, "after an unmasked phase": shared.training.id}
    return {name: step[:16] for name, step in found.items() if step}


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("strategy", trained_strategies())
def test_losses_and_picks(here, strategy, model):
    pinned, ours = PINNED["numerics"][f"{strategy} {model}"], numerics(strategy, model)
    assert ours["losses"] == pytest.approx(pinned["losses"], rel=1e-4)
    assert ours["picks"] == pinned["picks"]


def test_the_ids_of_every_kind_of_step(here):
    assert ids() == PINNED["ids"]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        now = {f"{kind} {model}": numerics(kind, model) for kind in trained_strategies() for model in MODELS}
        pins = {"numerics": now | PINNED["numerics"], "ids": ids() | PINNED["ids"]}
    FILE.write_text(json.dumps(pins, indent=1) + "\n")
