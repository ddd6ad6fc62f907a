"""Benchmark of `adversarial_patch` against the Adversarial Robustness Toolbox's `AdversarialPatchPyTorch`.

Both fit an untargeted patch to the same images of a bare ResNet-18, with the same number of passes. Each then pastes
its own patch on the other images, at several placements. ART is tried at several learning rates, so that its best one
counts. Install it first: pip install adversarial-robustness-toolbox
"""

import argparse
import json
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from art.attacks.evasion import AdversarialPatchPyTorch
from art.estimators.classification import PyTorchClassifier

from benchmarks.model import PHOTOGRAPHS
from orchestrator.plan.loaded_cells import load_untrained
from orchestrator.planner import ready_plan
from orchestrator.sweep.document import Document
from orchestrator.sweep.grid import expand
from tasks.attacks.universal import BATCH
from tasks.core.devices import device_name
from tasks.evaluations.base import Evaluation
from tasks.evaluations.loaded_model import Chunk, LoadedModel

FIT_IMAGES = 6 * BATCH
PLACEMENTS = 5
CPU = torch.device("cpu")


@dataclass(frozen=True)
class Threat:
    """The patch that both attacks make."""

    side: int
    rotate: float = 0
    scale: float = 1
    outline: str = "square"


THREATS = {"square": Threat(50), "disc": Threat(64, 22.5, 0.8, "circle")}


class Result(NamedTuple):
    """The accuracy that an attack's patch leaves, and how long the patch took to fit."""

    accuracy: float
    seconds: float


def planned(threat: Threat, steps: int) -> tuple[Evaluation, LoadedModel]:
    """Plan masksweep's attack on the sample images, and load the model."""
    evaluation = {"kind": "adversarial_patch", "defence": "none", "steps": steps, "fit_images": FIT_IMAGES}
    evaluation |= {"rotate": threat.rotate, "scale": threat.scale, "outline": threat.outline}
    sweep = {
        "datasets": [{"name": "imagenet", "path": str(PHOTOGRAPHS)}],
        "models": ["resnet18.a1_in1k"],
        "patch": f"{threat.side}px",
        "evaluations": [evaluation],
    }
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "patch.yaml")
        file.write_text(json.dumps(sweep))
        (cell,) = ready_plan(expand(Document.read(file)), print).cells
    return cell.evaluations[0].evaluation, load_untrained(cell, CPU)


def ours(evaluation: Evaluation, loaded: LoadedModel) -> tuple[Result, np.ndarray]:
    """Run masksweep's attack, and return its result and the indices of the images that it was fitted on."""
    start = time.perf_counter()
    prepared = evaluation.prepare(loaded)
    seconds = time.perf_counter() - start
    others = loaded.images.decode(np.setdiff1d(np.arange(len(loaded.images)), prepared["set_aside"]))
    outcomes = (evaluation.run(Chunk(replace(loaded, seed=seed), others), prepared) for seed in range(PLACEMENTS))
    accuracy = np.mean([outcome.rows["prediction"] == others.labels for outcome in outcomes])
    return Result(float(accuracy), seconds), prepared["set_aside"]


def theirs(loaded: LoadedModel, fitted_on: np.ndarray, threat: Threat, steps: int, rate: float) -> Result:
    """Run ART's attack with one learning rate. The model's weights get no gradients, as in masksweep."""
    preprocess = loaded.setup.preprocess
    side = loaded.setup.size[0]
    classifier = PyTorchClassifier(
        loaded.model,
        torch.nn.CrossEntropyLoss(),
        (3, side, side),
        loaded.setup.outputs,
        clip_values=(0, 1),
        preprocessing=(np.array(preprocess.mean, np.float32), np.array(preprocess.std, np.float32)),
        device_type="cpu",
    )
    attack = AdversarialPatchPyTorch(
        classifier,
        rotation_max=threat.rotate,
        scale_min=min(threat.scale, 0.9999) * threat.side / side,  # ART wants it below scale_max
        scale_max=threat.side / side,
        learning_rate=rate,
        max_iter=steps * BATCH // FIT_IMAGES,
        batch_size=BATCH,
        patch_shape=(3, threat.side, threat.side),
        patch_type=threat.outline,
        targeted=False,
        verbose=False,
    )
    np.random.seed(0)
    torch.manual_seed(0)
    fitting = loaded.images.decode(np.sort(fitted_on))
    start = time.perf_counter()
    attack.generate((fitting.pixels / 255).numpy(), fitting.labels)
    seconds = time.perf_counter() - start
    others = loaded.images.decode(np.setdiff1d(np.arange(len(loaded.images)), fitted_on))
    patched = (attack.apply_patch((others.pixels / 255).numpy(), scale=None) for _ in range(PLACEMENTS))
    accuracy = np.mean([classifier.predict(images, BATCH).argmax(axis=1) == others.labels for images in patched])
    return Result(float(accuracy), seconds)


def main() -> None:
    """Run both attacks on one threat, and print their accuracies and times."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("threat", choices=THREATS)
    parser.add_argument("--epochs", type=int, default=25, help="passes over the fitting images")
    parser.add_argument("--rates", type=float, nargs="+", default=[0.03, 0.1, 0.3, 5], help="ART's learning rates")
    options = parser.parse_args()
    threat = THREATS[options.threat]
    steps = options.epochs * FIT_IMAGES // BATCH
    evaluation, loaded = planned(threat, steps)
    print(f"{threat}, {steps} steps of {BATCH} images, on {device_name(CPU)} with {torch.get_num_threads()} threads")
    result, fitted_on = ours(evaluation, loaded)
    print(f"masksweep: {result.accuracy:.1%} left, in {result.seconds:.0f} s", flush=True)
    for rate in options.rates:
        other = theirs(loaded, fitted_on, threat, steps, rate)
        ratio = other.seconds / result.seconds
        print(f"ART at {rate}: {other.accuracy:.1%} left, in {other.seconds:.0f} s ({ratio:.2f}x)", flush=True)


if __name__ == "__main__":
    main()
