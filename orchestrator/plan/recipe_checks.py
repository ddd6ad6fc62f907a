"""The checks of a training recipe that are possible only once its strategy, its model and its data are known."""

from collections.abc import Iterator

from tasks.models.setup import ModelSetup
from tasks.training.base import Strategy
from tasks.training.drop_path import check_drop_path
from tasks.training.frozen_layers import freeze
from tasks.training.optimiser import parameter_groups
from tasks.training.recipe import Recipe

_NEEDS = {"step_epochs": "schedule: step", "unmasked_lr": "unmasked_epochs"}


def check_fits_model(setup: ModelSetup, frozen: str, layer_decay: float, drop_path: float | None) -> None:
    """Raise `InputError` if `freeze`, `layer_decay` or `drop_path` cannot be applied to this architecture."""
    check_drop_path(setup.model, drop_path)
    if frozen != "none" or layer_decay != 1:
        skeleton = setup.model.architecture.skeleton(setup.outputs or 2)
        freeze(skeleton, frozen)
        parameter_groups(skeleton, 1.0, layer_decay)


def notes_on(recipe: Recipe, strategy: Strategy) -> Iterator[str]:
    """Yield a message for each training setting that will have no effect, or not the one that the user expects."""
    used = recipe.columns(strategy, True)
    for key, needed in _NEEDS.items():
        if recipe.identity().get(key) is not None and key not in used:
            yield f"train.{key} has no effect without {needed}"


def note_on_ema(recipe: Recipe, steps: int) -> Iterator[str]:
    """Yield a message if a moving average of the weights would hardly move in this many optimiser steps."""
    left = recipe.ema**steps
    if left > 0.5:
        yield f"with ema: {recipe.ema:g} and {steps:,} steps, {left:.0%} of the result is the starting weights"
