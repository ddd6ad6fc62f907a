"""What enters a step's id: all that bears on its result and nothing else, so that equal work is found under any name.

Changing anything here makes every store redo its steps. tests/test_pinned.py pins an id of each kind.
"""

from dataclasses import replace
from typing import TypeVar

from orchestrator.plan.steps import EvaluationStep, TrainingStep, UnmaskedStep
from orchestrator.store.sweep_map import CellNames
from tasks.core.hashing import digest_of
from tasks.core.sizes import Size
from tasks.core.values import Columns, Identity
from tasks.data.selecting import Selection
from tasks.models.setup import ModelSetup
from tasks.scoring.examining import RESCORED
from tasks.training.base import Strategy
from tasks.training.loop import TRAINING_VERSION

Step = TypeVar("Step", TrainingStep, UnmaskedStep, EvaluationStep)


def training_identity(step: TrainingStep, setup: ModelSetup, images: Selection) -> Identity:
    """It still lacks the seed."""
    strategy, settings = step.strategy, step.recipe.used_identity(step.strategy, setup.model.anatomy.batch_norm)
    identity = {
        "kind": "training",
        "version": TRAINING_VERSION,
        "strategy": strategy.code() | {"settings": strategy.identity()},
        "settings": settings | patch_columns(strategy, step.patch),
        "model": setup.model.identity(),
        "data": images.fingerprint,
    }
    identity |= RESCORED if setup.model.mistraced and strategy.searches else {}
    return identity | _as_logits(setup) | _unshared_windows(setup) | setup.input_identity()


def unmasked_identity(step: TrainingStep, setup: ModelSetup, images: Selection) -> Identity:
    """It still lacks the seed. It is no part of a training's id, which names all that it does."""
    identity = {
        "kind": "unmasked",
        "version": TRAINING_VERSION,
        "settings": step.recipe.unmasked_identity(step.strategy, setup.model.anatomy.batch_norm),
        "model": setup.model.identity(),
        "data": images.fingerprint,
    }
    return identity | _as_logits(setup) | setup.input_identity()


def _as_logits(setup: ModelSetup, needs_only_top_class: bool = False) -> Identity:
    """Marks a step whose result depends on the model's outputs being turned into logits. A softmax keeps the order."""
    returns = setup.model.returns
    return {} if returns == "logits" or (returns == "softmax" and needs_only_top_class) else {"returns": returns}


def _unshared_windows(setup: ModelSetup) -> Identity:
    """Marks the steps of a windowed model whose views must not share their windows."""
    return {"shared_windows": False} if setup.model.anatomy.mixes_windows else {}


def patch_columns(strategy: Strategy, patch: Size) -> Columns:
    return {"patch_h": patch[0], "patch_w": patch[1]} if strategy.uses_patch else {}


def evaluation_identity(step: EvaluationStep, setup: ModelSetup, images: Selection) -> Identity:
    """It still lacks the weights and the seed. A helper model enters by its content, in place of its name."""
    evaluation, helpers = step.evaluation, step.helpers
    settings = {
        key: helpers[value].identity_with_input() if isinstance(value, str) and value in helpers else value
        for key, value in evaluation.identity().items()
    }
    identity = evaluation.code() | {"settings": settings, "data": images.fingerprint} | setup.input_identity()
    if evaluation.learns and setup.separate_training:
        identity["training_data"] = setup.separate_training.fingerprint
    identity |= RESCORED if setup.model.mistraced else {}
    return identity | _as_logits(setup, evaluation.needs_only_top_class()) | _unshared_windows(setup)


def _completed(step: Step, rest: Identity) -> Step:
    if step.identity is None:
        return step
    return replace(step, identity=(identity := step.identity | rest), id=digest_of(identity))


def with_seed(step: TrainingStep, seed: int) -> TrainingStep:
    unmasked = step.unmasked and _completed(step.unmasked, {"seed": seed})
    return _completed(replace(step, unmasked=unmasked), {"seed": seed})


def weights_identity(setup: ModelSetup | None, training: TrainingStep | None, seed: int) -> Identity | None:
    """Of the weights that a cell evaluates. None while an input is not here."""
    if training is not None:
        return {"training": training.id} if training.id else None
    return None if setup is None else setup.model.identity() | ({} if setup.model.origin else {"seed": seed})


def with_weights(step: EvaluationStep, weights: Identity | None, seed: int) -> EvaluationStep:
    if weights is None:
        return step
    return _completed(step, {"model": weights} | ({"seed": seed} if step.evaluation.is_random() else {}))


def cell_id(names: CellNames, setup: ModelSetup | None, training: TrainingStep | None, weights: Identity | None) -> str:
    """MLflow has a run for each. It has the names, unlike a step's id, and does not change with the evaluations."""
    inputs = setup and setup.data and [setup.data.eval.fingerprint, setup.input_identity()]
    columns = None
    if training is not None:
        as_before = {
            column
            for part in (training.strategy, training.recipe)
            for column in part.later_settings().keys() - part.identity().keys()
        }
        columns = {key: value for key, value in training.columns.items() if key not in as_before}
    return digest_of([names, columns, weights, inputs])
