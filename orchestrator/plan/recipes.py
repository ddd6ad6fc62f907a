"""What can be said of a recipe only once its strategy, its model and its data are known."""

import math
from collections.abc import Iterator

from tasks.models.setup import ModelSetup
from tasks.training.base import Strategy
from tasks.training.freezing import freeze
from tasks.training.optimising import parameter_groups
from tasks.training.recipe import Recipe

_NEEDS = {"step_epochs": "schedule: step", "unmasked_lr": "unmasked_epochs"}


def check_fits_model(setup: ModelSetup, frozen: str, layer_decay: float) -> None:
    if frozen != "none" or layer_decay != 1:
        freeze(skeleton := setup.model.architecture.skeleton(setup.outputs or 2), frozen)
        parameter_groups(skeleton, 1.0, layer_decay)


def notes_on(recipe: Recipe, strategy: Strategy, setup: ModelSetup) -> Iterator[str]:
    used = recipe.columns(strategy, True)
    for key, needed in _NEEDS.items():
        if key in recipe.identity() and key not in used:
            yield f"train.{key} has no effect without {needed}"
    if recipe.ema and setup.data and setup.data.train:
        steps = recipe.epochs * math.ceil(setup.data.train.count / recipe.batch_size)
        if (left := recipe.ema**steps) > 0.5:
            yield f"with ema: {recipe.ema:g} and {steps:,} steps, {left:.0%} of the result is the starting weights"
