"""Resolves each cell's training and evaluations for its model and data set."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any, TypeVar

from orchestrator.plan.columns import own_columns
from orchestrator.plan.identities import (
    cell_id,
    evaluation_identity,
    patch_columns,
    training_identity,
    weights_identity,
    with_seed,
    with_weights,
)
from orchestrator.plan.inputs import Inputs
from orchestrator.plan.recipes import check_fits_model, notes_on
from orchestrator.plan.steps import Cell, EvaluationStep, Plan, TrainingStep
from orchestrator.plan.titles import told_apart
from orchestrator.sweep.document import Value
from orchestrator.sweep.grid import Entry, Grid, GridCell, located
from tasks.core.errors import InputError, NotApplicable
from tasks.core.settings import patch_size, pixels
from tasks.evaluations.declarations import check_declarations
from tasks.models.setup import ModelSetup
from tasks.training.loop import phases

T = TypeVar("T")


class _Planner:
    """Cells that differ only in their seed or their strategy share what is worked out here."""

    def __init__(self, grid: Grid, inputs: Inputs) -> None:
        self.grid, self.inputs = grid, inputs
        self._known: dict[Hashable, Any] = {}
        self._several_seeds = {cell.seed for cell in grid.cells} != {0}

    def _once(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._known:
            self._known[key] = make()
        return self._known[key]

    def evaluations(self, cell: GridCell, setup: ModelSetup | None) -> list[EvaluationStep]:
        """Resolved for this model and data set; an identity here still lacks the weights and the seed."""
        steps: dict[str, EvaluationStep] = {}
        for evaluation, at in self.grid.evaluations:
            with located(at, f"{evaluation.kind} of {cell.model.name} on {cell.dataset.name}"):
                check_declarations(type(evaluation).declarations())
                try:
                    if setup and evaluation.needs_labels and setup.cannot_classify:
                        if all(e.needs_labels for e, _ in self.grid.evaluations):
                            raise InputError(
                                f"{setup.cannot_classify}. Train the model, or ask for attention or segment."
                            )
                        raise NotApplicable(setup.cannot_classify)
                    settled, reason = evaluation.resolve(setup) if setup else [evaluation], None
                except NotApplicable as error:
                    settled, reason = [evaluation], str(error)
            for one in settled:
                step = EvaluationStep(one, one.title(), own_columns(one, one.columns()), not_applicable=reason)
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
            cell.recipe.check_strategy(strategy)
        if setup is None:
            return TrainingStep(strategy, cell.recipe, (1, 1), cell.recipe.columns(strategy, True))
        anatomy = setup.model.anatomy
        recipe = cell.recipe.for_architecture(setup.model.architecture.name).with_fill_for(strategy, anatomy.windowed)
        with located(cell.strategy.at, f"{cell.strategy.name} with {cell.model.name}"):
            patch = patch_size(cell.training_patch or setup.patch, setup.size) if strategy.uses_patch else (1, 1)
            fit = recipe.freeze, recipe.layer_decay
            self._once((cell.model, *fit), lambda: check_fits_model(setup, *fit))
            self.inputs.notes |= dict.fromkeys(notes_on(recipe, strategy, setup))
            columns = own_columns(recipe, recipe.columns(strategy, anatomy.batch_norm), "train_")
            columns |= patch_columns(strategy, patch)
            columns |= own_columns(strategy, strategy.model_dump(mode="json"), "train_")
            try:
                strategy.check_anatomy(anatomy)
                unit = anatomy.mask_unit("drop" if recipe.drops(strategy) else "mean")
            except NotApplicable as reason:
                return TrainingStep(strategy, recipe, patch, columns, not_applicable=str(reason))
            cost = sum(phase.epochs * phase.cost for phase in phases(recipe, strategy, setup.size, patch, unit))
        step = TrainingStep(strategy, recipe, patch, columns, unit=unit)
        if setup.data is None or setup.data.train is None:
            return step
        step = replace(step, passes=cost * setup.data.train.count)
        if setup.model.missing:
            return step
        return replace(step, identity=training_identity(step, setup, setup.data.train))

    def cell(self, cell: GridCell) -> Cell:
        pairing = (cell.dataset, cell.model, cell.strategy.settings.trains)
        setup = self._once(pairing, lambda: self.inputs.setup(cell))
        training = None
        if cell.strategy.settings.trains:
            key = (*pairing, cell.strategy, cell.recipe, cell.training_patch)
            training = with_seed(self._once(key, lambda: self.training(cell, setup)), cell.seed)
        weights = weights_identity(setup, training, cell.seed)
        resolved = self._once((*pairing, "evaluations"), lambda: self.evaluations(cell, setup))
        evaluations = [with_weights(step, weights, cell.seed) for step in resolved]
        if training is not None and (reason := training.not_applicable):
            evaluations = [replace(step, not_applicable=reason, identity=None, passes=None) for step in resolved]
        parts = [cell.dataset.name, cell.model.name, cell.strategy.name]
        if training is not None:
            shown = training.columns | ({"patch": pixels(training.patch)} if "patch_h" in training.columns else {})
            axes = own_columns(training.recipe, dict.fromkeys(cell.axes), "train_")
            parts += [f"{key}={shown[key]}" for key in axes if key in shown]
        parts += [f"seed={cell.seed}"] if self._several_seeds else []
        names = cell.names()
        return Cell(" ".join(parts), names, setup, training, evaluations, cell_id(names, setup, training, weights))


def make_plan(grid: Grid, download: bool = False, announce: Callable[[str], None] = lambda message: None) -> Plan:
    """Cells that differ only in settings which they do not use become one."""
    planner = _Planner(grid, inputs := Inputs(grid, download, announce))
    cells = {cell.id: cell for cell in map(planner.cell, grid.cells)}
    return Plan(grid, list(cells.values()), list(inputs.notes), inputs.missing)


def ready_plan(grid: Grid, announce: Callable[[str], None], may_be_elsewhere: bool = False) -> Plan:
    """A plan with its inputs fetched. Nothing is downloaded until all that can be checked without it has passed."""
    plan = make_plan(grid)
    if absent := [missing for missing in plan.missing if not missing.fetchable]:
        if may_be_elsewhere:
            return plan
        raise InputError("\n".join(map(str, absent)))
    if plan.missing:
        plan = make_plan(grid, download=True, announce=announce)
    if plan.missing:
        raise plan.missing[0]
    return plan
