"""Builds each step's identity, the values whose digest is its id.

An identity holds all that bears on the step's result and nothing else, so that equal work is found under any name.
Changing anything here makes every store redo its steps. tests/test_pinned.py pins an id of each kind.
"""

from dataclasses import replace
from typing import TypeVar

from orchestrator.plan.steps import EvaluationStep, TrainingStep, UnmaskedStep
from orchestrator.store.sweep_map import CellNames
from tasks.core.hashing import digest_of
from tasks.core.sizes import Size
from tasks.core.values import Columns, Identity
from tasks.data.data_info import Selection
from tasks.models.setup import ModelSetup
from tasks.scoring.model_examination import RESCORED
from tasks.training.base import Strategy
from tasks.training.loop import TRAINING_VERSION

Step = TypeVar("Step", TrainingStep, UnmaskedStep, EvaluationStep)


def training_identity(step: TrainingStep, setup: ModelSetup, images: Selection) -> Identity:
    """Return the values that determine a training's result, apart from the seed, which `with_seed` adds."""
    strategy = step.strategy
    settings = step.recipe.used_identity(strategy, setup.model.anatomy.batch_norm)
    identity = {
        "kind": "training",
        "version": TRAINING_VERSION,
        "strategy": strategy.code() | {"settings": strategy.identity()},
        "settings": settings | patch_columns(strategy, step.patch),
        "model": setup.model.identity(),
        "data": images.fingerprint,
    }
    if setup.model.mistraced and strategy.searches:
        identity |= RESCORED
    return identity | _as_logits(setup) | _unshared_windows(setup) | setup.input_identity()


def unmasked_identity(step: TrainingStep, setup: ModelSetup, images: Selection) -> Identity:
    """Return the values, apart from the seed, that determine the result of a training's first phase, without masks."""
    identity = {
        "kind": "unmasked",
        "version": TRAINING_VERSION,
        "settings": step.recipe.unmasked_identity(step.strategy, setup.model.anatomy.batch_norm),
        "model": setup.model.identity(),
        "data": images.fingerprint,
    }
    return identity | _as_logits(setup) | setup.input_identity()


def _as_logits(setup: ModelSetup, needs_only_top_class: bool = False) -> Identity:
    """Return an extra entry to hash into a training's or evaluation's id if the model's outputs are not logits.

    Such outputs are converted to logits, which can affect the result. The dict is empty where it cannot.
    """
    returns = setup.model.returns
    if returns == "logits" or (returns == "softmax" and needs_only_top_class):  # a softmax keeps the top class
        return {}
    return {"returns": returns}


def _unshared_windows(setup: ModelSetup) -> Identity:
    """Return an extra entry to hash into an id if the model is a ViT that mixes tokens before it forms windows.

    Other windowed ViTs reuse a window's result across masked copies of an image, but these cannot. For any other model
    the dict is empty.
    """
    return {"shared_windows": False} if setup.model.anatomy.mixes_windows else {}


def patch_columns(strategy: Strategy, patch: Size) -> Columns:
    """Return the patch's height and width as result columns, if the strategy trains for a patch."""
    return {"patch_h": patch[0], "patch_w": patch[1]} if strategy.uses_patch else {}


def evaluation_identity(step: EvaluationStep, setup: ModelSetup, images: Selection) -> Identity:
    """Return the values that determine an evaluation's result, apart from the evaluated weights and the seed.

    `with_weights` adds those two. Where a setting names an auxiliary model, the name is replaced by the values that
    identify that model and its preprocessing.
    """
    evaluation = step.evaluation
    auxiliary = step.auxiliary_models
    settings = {
        key: auxiliary[value].identity_with_preprocessing() if isinstance(value, str) and value in auxiliary else value
        for key, value in evaluation.identity().items()
    }
    identity = evaluation.code() | {"settings": settings, "data": images.fingerprint} | setup.input_identity()
    if evaluation.learns and setup.separate_training:
        identity["training_data"] = setup.separate_training.fingerprint
    if setup.model.mistraced:
        identity |= RESCORED
    return identity | _as_logits(setup, evaluation.needs_only_top_class()) | _unshared_windows(setup)


def _completed(step: Step, rest: Identity) -> Step:
    if step.identity is None:
        return step
    identity = step.identity | rest
    return replace(step, identity=identity, id=digest_of(identity))


def with_seed(step: TrainingStep, seed: int) -> TrainingStep:
    """Give a training, and its first phase without masks, their ids: hashes of their settings and this seed."""
    unmasked = step.unmasked and _completed(step.unmasked, {"seed": seed})
    return _completed(replace(step, unmasked=unmasked), {"seed": seed})


def weights_identity(setup: ModelSetup | None, training: TrainingStep | None, seed: int) -> Identity | None:
    """Return the values that stand for a cell's evaluated weights in the hash that gives an evaluation its id.

    For a cell that trains, that is the training's id. Otherwise the values identify the given model, and include the
    seed if its weights are random. Returns None if data or weights that are needed are not on this machine.
    """
    if training is not None:
        return {"training": training.id} if training.id else None
    if setup is None:
        return None
    if setup.model.origin is None:  # random weights
        return setup.model.identity() | {"seed": seed}
    return setup.model.identity()


def with_weights(step: EvaluationStep, weights: Identity | None, seed: int) -> EvaluationStep:
    """Give an evaluation its id: a hash of its settings, the weights, and the seed if that bears on the result."""
    if weights is None:
        return step
    rest: Identity = {"model": weights}
    if step.evaluation.is_random():
        rest["seed"] = seed
    return _completed(step, rest)


def cell_id(
    names: CellNames, args: Columns, setup: ModelSetup | None, training: TrainingStep | None, weights: Identity | None
) -> str:
    """Return a cell's id, by which its MLflow run is found.

    Unlike the id of a training or an evaluation, it depends on the names in the sweep file. It does not change when
    evaluations are added.
    """
    inputs = setup and setup.data and [setup.data.eval.fingerprint, setup.input_identity()]
    columns = None
    if training is not None:
        # Settings that were added after the first release are left out at their defaults, which keeps old ids.
        left_out = {
            column
            for part in (training.strategy, training.recipe)
            for column in part.later_settings().keys() - part.identity().keys()
        }
        columns = {key: value for key, value in training.columns.items() if key not in left_out}
    return digest_of([names, columns, weights, inputs, *([args] if args else [])])
