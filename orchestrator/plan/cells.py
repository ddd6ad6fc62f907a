"""Resolves each cell's training and evaluations for its model and data set."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any, TypeVar

from orchestrator.plan.identities import (
    cell_id,
    evaluation_identity,
    patch_columns,
    training_identity,
    unmasked_identity,
    weights_identity,
    with_seed,
    with_weights,
)
from orchestrator.plan.inputs import Inputs
from orchestrator.plan.recipes import check_fits_model, notes_on
from orchestrator.plan.steps import Cell, EvaluationStep, TrainingStep, UnmaskedStep
from orchestrator.plan.titles import told_apart
from orchestrator.store import layout
from orchestrator.store.states import CellState
from orchestrator.store.steps import Store
from orchestrator.sweep.document import Value
from orchestrator.sweep.grid import Entry, Grid, GridCell
from orchestrator.sweep.validating import located
from tasks.core.errors import InputError, NotApplicable
from tasks.core.settings import patch_size, pixels
from tasks.core.values import Columns, Merit
from tasks.evaluations.base import Evaluation
from tasks.evaluations.criteria import Criterion
from tasks.evaluations.declarations import check_declarations
from tasks.evaluations.merit import merit_of
from tasks.evaluations.validation import Validator, cheap_certificate
from tasks.models.setup import ModelSetup
from tasks.training.loop import UNMASKED, phases

T = TypeVar("T")


class CellPlanner:
    """Cells that differ only in their seed or their strategy share what is worked out here."""

    def __init__(self, grid: Grid, inputs: Inputs) -> None:
        self.grid, self.inputs = grid, inputs
        self._known: dict[Hashable, Any] = {}
        self.several_seeds = {cell.seed for cell in grid.cells} != {0}

    def _once(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._known:
            self._known[key] = make()
        return self._known[key]

    def evaluations(
        self, cell: GridCell, setup: ModelSetup | None, wanted: list[tuple[Evaluation, Value]]
    ) -> list[EvaluationStep]:
        """Resolved for this model and data set; an identity here still lacks the weights and the seed."""
        steps: dict[str, EvaluationStep] = {}
        for evaluation, at in wanted:
            with located(at, f"{evaluation.kind} of {cell.model.name} on {cell.dataset.name}"):
                check_declarations(type(evaluation).declarations())
                try:
                    if setup and evaluation.needs_labels and setup.cannot_classify:
                        if all(e.needs_labels for e, _ in wanted):
                            raise InputError(
                                f"{setup.cannot_classify}. Train the model, or ask for attention or segment."
                            )
                        raise NotApplicable(setup.cannot_classify)
                    settled, reason = evaluation.resolve(setup) if setup else [evaluation], None
                except NotApplicable as error:
                    settled, reason = [evaluation], str(error)
            for one in settled:
                step = EvaluationStep(one, one.title(), one.columns(), not_applicable=reason)
                steps[one.kind + one.model_dump_json()] = (
                    self._with_inputs(step, setup, at) if setup and not reason else step
                )
        kinds = [step.evaluation.kind for step in steps.values()]
        named = told_apart(list(steps.values()))
        return sorted(named, key=lambda step: (kinds.index(step.evaluation.kind), step.evaluation.position()))

    def _with_inputs(self, step: EvaluationStep, setup: ModelSetup, at: Value) -> EvaluationStep:
        evaluation, helpers = step.evaluation, {}
        wanted = evaluation.helpers(setup)
        for name, model in wanted.items():
            if info := self.inputs.model(Entry(name, model, at)):
                with located(at):
                    evaluation.check_helper(info)
                if not info.missing:
                    helpers[name] = info
        if (data := setup.data) is None:
            return step
        step = replace(step, helpers=helpers, passes=evaluation.passes(setup) * data.eval.count)
        if setup.model.missing or len(helpers) < len(wanted):
            return step
        return replace(step, identity=evaluation_identity(step, setup, data.eval))

    def training(self, cell: GridCell, setup: ModelSetup | None) -> TrainingStep:
        """An identity here still lacks the seed."""
        strategy = cell.strategy.settings
        with located(cell.strategy.at, cell.strategy.name):
            cell.recipe.check(strategy)
        if setup is None:
            return TrainingStep(strategy, cell.recipe, (1, 1), cell.recipe.columns(strategy, True))
        anatomy = setup.model.anatomy
        recipe = cell.recipe.for_architecture(setup.model.architecture.name).with_fill_for(strategy, anatomy.windowed)
        with located(cell.strategy.at, f"{cell.strategy.name} with {cell.model.name}"):
            patch = patch_size(cell.training_patch or setup.patch, setup.size) if strategy.uses_patch else (1, 1)
            fit = recipe.freeze, recipe.layer_decay
            self._once((cell.model, *fit), lambda: check_fits_model(setup, *fit))
            self.inputs.notes |= dict.fromkeys(notes_on(recipe, strategy, setup))
            columns = recipe.columns(strategy, anatomy.batch_norm)
            columns |= patch_columns(strategy, patch)
            columns |= strategy.model_dump(mode="json")
            try:
                strategy.check_anatomy(anatomy)
                unit = anatomy.mask_unit("drop" if recipe.drops(strategy) else "mean")
            except NotApplicable as reason:
                return TrainingStep(strategy, recipe, patch, columns, not_applicable=str(reason))
            costs = {each.name: each.epochs * each.cost for each in phases(recipe, strategy, setup.size, patch, unit)}
        step = TrainingStep(strategy, recipe, patch, columns, unit=unit)
        if setup.data is None or setup.data.train is None:
            return step
        step = replace(step, passes=sum(costs.values()) * setup.data.train.count)
        if setup.model.missing:
            return step
        if UNMASKED in costs:
            identity = unmasked_identity(step, setup, setup.data.train)
            step = replace(step, unmasked=UnmaskedStep(identity, costs[UNMASKED] * setup.data.train.count))
        return replace(step, identity=training_identity(step, setup, setup.data.train))

    def setup(self, cell: GridCell, on_test_split: bool = False) -> ModelSetup | None:
        return self._once(_pairing(cell, on_test_split), lambda: self.inputs.setup(cell, on_test_split))

    def merit(self, store: Store, state: CellState, criterion: Criterion) -> Merit:
        """Of a finished candidate, from its stored rows. They are read once, however often the plan is made again."""
        step = state.manifests[state.record.evaluations[0].id or ""]

        def read() -> Merit:
            curve = store.table(state.training, layout.CURVES).to_pylist() if state.training else []
            clean_accuracy = curve[-1].get("clean_accuracy") if curve else None
            return merit_of(criterion.evaluation, criterion.metric, store.table(step, layout.ROWS), clean_accuracy)

        return self._once((step.id, step.weights, criterion.metric), read)

    def _validator(self, cell: GridCell, setup: ModelSetup | None) -> Validator | None:
        if setup is None or setup.holdout is None:
            return None
        by = [self.grid.tuning.criteria[0].evaluation] if self.grid.tuning else []
        if (certificate := cheap_certificate(by + [one for one, _ in self.grid.evaluations], setup)) is None:
            self.inputs.notes[f"{cell.model.name} cannot be certified between epochs, so that is not logged"] = None
        return Validator(certificate)

    def cell(self, cell: GridCell, on_test_split: bool = False, by: tuple[Evaluation, Value] | None = None) -> Cell:
        """A search's candidate has `by` in place of the sweep's evaluations, and its winners are `on_test_split`."""
        pairing, setup = _pairing(cell, on_test_split), self.setup(cell, on_test_split)
        training = validator = None
        if cell.strategy.settings.trains:
            key = (*pairing, cell.strategy, cell.recipe, cell.training_patch)
            training = with_seed(self._once(key, lambda: self.training(cell, setup)), cell.seed)
            validator = self._once((*pairing, "validator"), lambda: self._validator(cell, setup))
        weights = weights_identity(setup, training, cell.seed)
        wanted = [by] if by else self.grid.evaluations
        resolved = self._once((*pairing, "by" if by else "evaluations"), lambda: self.evaluations(cell, setup, wanted))
        evaluations = [with_weights(step, weights, cell.seed) for step in resolved]
        if training is not None and (reason := training.not_applicable):
            evaluations = [replace(step, not_applicable=reason, identity=None, passes=None) for step in resolved]
        parts = [cell.dataset.name, cell.model.name, cell.strategy.name]
        if training is not None:
            parts += [f"{key}={value}" for key, value in _varying_settings(cell, training).items()]
        parts += [f"seed={cell.seed}"] if self.several_seeds and not by else []
        names = cell.names()
        own_id = cell_id(names, setup, training, weights)
        return Cell(" ".join(parts), names, setup, training, evaluations, own_id, validator, cell.model.parent)


def _pairing(cell: GridCell, on_test_split: bool) -> tuple[Hashable, ...]:
    """Cells with the same pairing have the same model set up for the same images."""
    return cell.dataset, cell.model, cell.strategy.settings.trains, on_test_split


def _varying_settings(cell: GridCell, training: TrainingStep) -> Columns:
    """Of the lists and ranges under `train`, the values that this training uses."""
    shown = training.columns | ({"patch": pixels(training.patch)} if "patch_h" in training.columns else {})
    axes = list(cell.space.dimensions)
    return {key: shown[key] for key in axes if key in shown}
