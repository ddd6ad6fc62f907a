"""Plans one cell: settles every default of its training and evaluations, and gives each step its id and its cost."""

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
from orchestrator.plan.recipe_checks import check_fits_model, note_on_ema, notes_on
from orchestrator.plan.steps import Cell, EvaluationStep, TrainingStep, UnmaskedStep
from orchestrator.plan.titles import on_other_dataset, with_distinct_titles
from orchestrator.store.sweep_map import ARGS_PREFIX
from orchestrator.sweep.document import Value
from orchestrator.sweep.evaluation_entries import WrittenEvaluation
from orchestrator.sweep.grid import Entry, Grid, GridCell
from orchestrator.sweep.validation import located
from tasks.core.errors import InputError, NotApplicable
from tasks.core.settings import patch_size, pixels
from tasks.core.values import Columns, setting_word
from tasks.evaluations.base import Evaluation
from tasks.evaluations.declarations import check_declarations
from tasks.evaluations.validation import Validator, cheap_certificate
from tasks.models.setup import ModelSetup
from tasks.training.phases import UNMASKED, phases
from tasks.training.recipe import Recipe

T = TypeVar("T")


class CellPlanner:
    """Works out the training and evaluations of each cell (a data set, model, strategy and seed) of a sweep.

    What cells have in common, such as all but the seed, is planned once.
    """

    def __init__(self, grid: Grid, inputs: Inputs) -> None:
        self.grid = grid
        self.inputs = inputs
        self.several_seeds = {cell.seed for cell in grid.cells} != {0}
        """Whether the cells' labels must give their seed."""
        self._known: dict[Hashable, Any] = {}

    def cell(self, cell: GridCell, on_test_split: bool = False, by: WrittenEvaluation | None = None) -> Cell:
        """Plan a cell's training and its evaluations.

        Args:
            cell: The cell, as the sweep file gives it.
            on_test_split: For a tuned sweep, evaluate on the test split and not on the holdout.
            by: For a tuning candidate, the one evaluation that scores it, in place of the sweep's own.
        """
        pairing = _pairing(cell, on_test_split)
        setup = self.setup(cell, on_test_split)
        training = None
        validator = None
        if cell.strategy.settings.trains:
            strategy = cell.strategy.name, cell.strategy.settings.model_dump_json()
            key = (*pairing, strategy, cell.recipe, cell.training_patch)
            training = with_seed(self._once(key, lambda: self._training(cell, setup)), cell.seed)
            validator = self._once((*pairing, "validator"), lambda: self._validator(cell, setup))

        weights = weights_identity(setup, training, cell.seed)
        wanted = [by] if by else self.grid.evaluations
        resolved = self._once((*pairing, "by" if by else "evaluations"), lambda: self._evaluations(cell, setup, wanted))
        if training is not None and training.not_applicable:
            reason = training.not_applicable
            evaluations = [replace(step, not_applicable=reason, identity=None, passes=None) for step in resolved]
        else:
            evaluations = [with_weights(step, weights, cell.seed) for step in resolved]

        names = cell.names()
        return Cell(
            label=_label(cell, training, shows_seed=self.several_seeds and not by),
            names=names,
            setup=setup,
            training=training,
            evaluations=evaluations,
            id=cell_id(names, cell.model.grid_args, setup, training, weights),
            validator=validator,
            parent=cell.model.parent,
            args=cell.model.grid_args,
        )

    def setup(self, cell: GridCell, on_test_split: bool = False) -> ModelSetup | None:
        """Return the cell's `ModelSetup`: its model, its images, and the preprocessing and head chosen for the two.

        The result is cached. It is None if the model's configuration has not been downloaded or cannot be found.
        """
        return self._once(_pairing(cell, on_test_split), lambda: self.inputs.setup(cell, on_test_split))

    def _once(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._known:
            self._known[key] = make()
        return self._known[key]

    def _training(self, cell: GridCell, setup: ModelSetup | None) -> TrainingStep:
        """Return a cell's `TrainingStep`: its hyperparameters with defaults filled in, its patch size and its cost.

        Anything that needs data or weights which are not on this machine is left unset. The id is added later.
        """
        strategy = cell.strategy.settings
        with located(cell.strategy.at, cell.strategy.name):
            cell.recipe.check(strategy)
        own_columns = {
            Recipe.column_for_strategy(key): value for key, value in strategy.model_dump(mode="json").items()
        }
        if setup is None:
            return TrainingStep(strategy, cell.recipe, (1, 1), cell.recipe.columns(strategy, True) | own_columns)

        anatomy = setup.model.anatomy
        recipe = cell.recipe.for_architecture(setup.model.architecture.name).with_fill_for(strategy, anatomy.windowed)
        with located(cell.strategy.at, f"{cell.strategy.name} with {cell.model.name}"):
            patch = patch_size(cell.training_patch or setup.patch, setup.size) if strategy.uses_patch else (1, 1)
            fit = recipe.freeze, recipe.layer_decay, recipe.drop_path
            self._once((cell.model, *fit), lambda: check_fits_model(setup, *fit))
            objective = recipe.objective(strategy)
            loss_key = cell.strategy.name, repr(own_columns), objective.margin, objective.smoothing, setup.outputs
            self._once(loss_key, lambda: objective.check(setup.outputs) if setup.outputs else None)
            self.inputs.add_notes(notes_on(recipe, strategy))
            columns = recipe.columns(strategy, anatomy.batch_norm) | patch_columns(strategy, patch) | own_columns
            try:
                strategy.check_anatomy(anatomy)
                unit = anatomy.mask_unit("drop" if recipe.drops(strategy) else "mean")
            except NotApplicable as reason:
                return TrainingStep(strategy, recipe, patch, columns, not_applicable=str(reason))
            step = TrainingStep(strategy, recipe, patch, columns, unit=unit)
            if setup.data is None or setup.data.train is None:
                strategy.views_searched(setup.size, patch, unit)  # it refuses sizes that it cannot work with
                return step
            images = setup.data.train
            all_phases = phases(recipe, strategy, images.count, setup.size, patch, unit)

        masked = all_phases[-1]
        self.inputs.add_notes(note_on_ema(recipe, masked.steps))
        passes = {phase.name: phase.epochs * phase.cost * images.count for phase in all_phases}
        step = replace(step, passes=sum(passes.values()), budget_epochs=masked.epochs if recipe.passes else None)
        if setup.model.missing:
            return step
        if UNMASKED in passes:
            step = replace(step, unmasked=UnmaskedStep(unmasked_identity(step, setup, images), passes[UNMASKED]))
        return replace(step, identity=training_identity(step, setup, images))

    def _validator(self, cell: GridCell, setup: ModelSetup | None) -> Validator | None:
        """Choose what is measured on the holdout between epochs, or return None if there is no holdout."""
        if setup is None or setup.holdout is None:
            return None
        evaluations = [written.evaluation for written in self.grid.evaluations]
        if self.grid.tuning:
            evaluations.insert(0, self.grid.tuning.criteria[0].evaluation)
        certificate = cheap_certificate(evaluations, setup)
        if certificate is None:
            self.inputs.add_notes([f"{cell.model.name} cannot be certified between epochs, so that is not logged"])
        return Validator(certificate)

    def _evaluations(
        self, cell: GridCell, setup: ModelSetup | None, wanted: list[WrittenEvaluation]
    ) -> list[EvaluationStep]:
        """Return an `EvaluationStep`, with defaults filled in, for each evaluation that `wanted` asks of a model.

        They are in the order in which they will run. Their ids, which depend on the weights and seed, are added later.
        """
        steps = []
        for dataset in dict.fromkeys([None, *(written.dataset for written in wanted)]):
            on_it = [written for written in wanted if written.dataset is dataset]
            other = dataset.name if dataset else None
            about = f"{cell.model.name} on {other or cell.dataset.name}"
            planned = self._evaluations_on(setup and setup.on(other), on_it, about)
            steps += [on_other_dataset(step, other) for step in planned] if other else planned
        return steps

    def _evaluations_on(
        self, setup: ModelSetup | None, wanted: list[WrittenEvaluation], about: str
    ) -> list[EvaluationStep]:
        """Plan the evaluations of one model on one data set, which `about` names for error messages."""
        steps: dict[str, EvaluationStep] = {}
        all_need_labels = all(written.evaluation.needs_labels for written in wanted)
        for written, at, _ in wanted:
            reason = None
            with located(at, f"{written.kind} of {about}"):
                try:
                    resolved = _resolve(written, setup, all_need_labels)
                except NotApplicable as error:
                    resolved = [written]
                    reason = str(error)
            for evaluation in resolved:
                step = EvaluationStep(evaluation, evaluation.title(), evaluation.columns(), not_applicable=reason)
                if setup and not reason:
                    step = self._with_inputs(step, setup, at)
                steps[evaluation.kind + evaluation.model_dump_json()] = step
        kinds = [step.evaluation.kind for step in steps.values()]
        titled = with_distinct_titles(list(steps.values()))
        return sorted(titled, key=lambda step: (kinds.index(step.evaluation.kind), step.evaluation.position()))

    def _with_inputs(self, step: EvaluationStep, setup: ModelSetup, at: Value) -> EvaluationStep:
        """Return a planned evaluation with its auxiliary models, its cost and the values that are hashed into its id.

        Any of these is left unset if it needs data or weights that are not on this machine.
        """
        evaluation = step.evaluation
        wanted = evaluation.auxiliary_models(setup)
        found = {}
        for name, model in wanted.items():
            info = self.inputs.model(Entry(name, model, at))
            if info is None:
                continue
            info = info.for_training or info  # no evaluation uses such a model's head
            with located(at):
                evaluation.check_auxiliary_model(info)
            if not info.missing:
                found[name] = info
        if setup.data is None:
            return step
        step = replace(step, auxiliary_models=found, passes=evaluation.passes(setup) * setup.data.eval.count)
        if setup.model.missing or len(found) < len(wanted):
            return step
        return replace(step, identity=evaluation_identity(step, setup, setup.data.eval))


def _resolve(evaluation: Evaluation, setup: ModelSetup | None, all_need_labels: bool) -> list[Evaluation]:
    """Fill in an evaluation's defaults for a model, and return the one or more evaluations that result.

    Raise `NotApplicable` if the evaluation makes no sense for the model. If the model cannot classify the data set and
    every evaluation of the sweep needs labels (`all_need_labels`), raise `InputError` instead.
    """
    check_declarations(type(evaluation).declarations())
    if setup is None:
        return [evaluation]
    if evaluation.needs_labels and setup.cannot_classify:
        if all_need_labels:
            raise InputError(f"{setup.cannot_classify}. Train the model, or ask for attention or segment.")
        raise NotApplicable(setup.cannot_classify)
    return evaluation.resolve(setup)


def _pairing(cell: GridCell, on_test_split: bool) -> tuple[Hashable, ...]:
    """Return the key under which a cell's `ModelSetup` (its model, images and preprocessing) is cached.

    Cells have the same key if they agree in data set, model, evaluated split, and whether they train.
    """
    return cell.dataset, cell.model, cell.strategy.settings.trains, on_test_split


def _label(cell: GridCell, training: TrainingStep | None, shows_seed: bool) -> str:
    """Name a cell for the user, as in "digits vit greedy lr=0.01 seed=1"."""
    words = [cell.dataset.name, cell.model.name, cell.strategy.name]
    values: Columns = {ARGS_PREFIX + key: value for key, value in cell.model.grid_args.items()}
    if training is not None:
        values |= training.columns
        if "patch_h" in values:
            values["patch"] = pixels(training.patch)
    words += [setting_word(key, values[key]) for key in cell.space.dimensions if key in values]
    if shows_seed:
        words.append(f"seed={cell.seed}")
    return " ".join(words)
