"""From a grid's cells to steps with content-addressed ids.

An id hashes all that bears on a result and nothing else, so equal work is found again under any name or path.
"""

import json
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from orchestrator.columns import column_types
from orchestrator.store.steps import Store
from orchestrator.sweep.grid import Entry, Grid, GridCell, located
from orchestrator.sweep_map import CellRecord, EvaluationRecord, SweepMap
from orchestrator.sweep_source import SweepSource
from tasks.cache import digest_of
from tasks.data.dataset import DataInfo, Dataset, inspect_dataset
from tasks.errors import InputError, MissingInput, NotApplicable
from tasks.evaluations.base import Evaluation
from tasks.masks import Size
from tasks.models.model import Model, ModelInfo, inspect_model
from tasks.saved_model import model_config
from tasks.settings import patch_size, pixels
from tasks.strategies import Strategy
from tasks.subject import Subject, make_subject
from tasks.training.loop import phases
from tasks.training.recipe import Recipe

TRAINING_VERSION = 1
RESCORED = {"scoring": 2}  # joins the id of a step that scores a model whose views were once scored wrongly


@dataclass(frozen=True)
class TrainingStep:
    strategy: Strategy
    recipe: Recipe
    patch: Size
    columns: dict[str, Any]
    identity: dict[str, Any] | None = None
    """None, like the id, while an input is not here."""
    id: str | None = None
    passes: float | None = None


@dataclass(frozen=True)
class EvaluationStep:
    evaluation: Evaluation
    title: str
    columns: dict[str, Any]
    helpers: dict[str, ModelInfo] = field(default_factory=dict)
    not_applicable: str | None = None
    identity: dict[str, Any] | None = None
    id: str | None = None
    passes: float | None = None
    label: str = ""


@dataclass(frozen=True)
class Cell:
    label: str
    names: dict[str, Any]
    subject: Subject | None
    training: TrainingStep | None
    evaluations: list[EvaluationStep]
    id: str = ""

    @property
    def seed(self) -> int:
        return self.names["seed"]

    @property
    def model_key(self) -> str:
        return json.dumps([self.names["dataset"], self.names["model"], self.training is not None])

    def record(self) -> CellRecord:
        facts: dict[str, Any] = {}
        if (subject := self.subject) is not None:
            model = subject.model
            facts = {"arch": model.architecture.name, "tag": model.tag, "weights": str(model.origin or "random")}
            facts |= {"image_size": "{}x{}".format(*subject.size), **subject.preprocess.model_dump(mode="json")}
            facts["split"] = subject.split
        evaluations = [
            EvaluationRecord(s.id, s.evaluation.kind, s.title, s.columns, s.not_applicable, s.label)
            for s in self.evaluations
        ]
        training, key = self.training, self.model_key
        return CellRecord(
            self.id,
            self.label,
            self.names,
            facts,
            training.id if training else None,
            training.columns if training else {},
            evaluations,
            key,
        )


@dataclass(frozen=True)
class Plan:
    grid: Grid
    cells: list[Cell]
    notes: list[str]
    missing: list[MissingInput]

    def sweep_map(self, store: Store) -> SweepMap:
        records = [cell.record() for cell in self.cells]
        subjects = {cell.model_key: cell.subject for cell in self.cells if cell.subject}
        models = {key: _for_saving(subject) for key, subject in subjects.items()}
        grid, source = self.grid, SweepSource.of(self.grid.document, store)
        return SweepMap(grid.name, records, grid.excluded, column_types(), grid.published, models, source)


def _for_saving(subject: Subject) -> dict[str, Any]:
    origin = subject.model.origin
    weights = origin and {"kind": origin.kind, "location": str(origin), "file": origin.file}
    return {"config": model_config(subject), "origin": weights, "digest": subject.model.digest}


class _Planner:
    """Inspects each data set, model and pairing of the two once, however many cells use it."""

    def __init__(self, grid: Grid, download: bool, announce: Callable[[str], None]) -> None:
        self.grid, self.download, self.announce = grid, download, announce
        self.notes: dict[str, None] = {}
        self.missing: list[MissingInput] = []
        self._known: dict[Any, Any] = {}
        learns = any(evaluation.learns for evaluation, _ in grid.evaluations)
        self._training_sets = {cell.dataset for cell in grid.cells if learns or cell.strategy.settings.trains}
        self._several_seeds = {cell.seed for cell in grid.cells} != {0}

    def _once(self, key: Any, make: Callable[[], Any]) -> Any:
        if key not in self._known:
            self._known[key] = make()
        return self._known[key]

    def _inspect(self, noun: str, entry: Entry[Any], inspect: Callable[[], Any]) -> Any:
        subject, info = f"{noun} {entry.name}", None
        self.announce(f"Checking {subject}")
        with located(entry.at, subject):
            try:
                info = inspect()
                missing = getattr(info, "missing", None)
                self.notes |= dict.fromkeys(f"{subject}: {note}" for note in info.notes)
            except MissingInput as error:
                missing = error
        if missing:
            self.missing.append(MissingInput(f"{entry.at.where}: {subject}: {missing}", missing.fetchable))
        return info

    def data(self, entry: Entry[Dataset]) -> DataInfo | None:
        def inspect() -> DataInfo:
            return inspect_dataset(entry.settings, self.download, with_training=entry in self._training_sets)

        return self._once(entry, lambda: self._inspect("dataset", entry, inspect))

    def model(self, entry: Entry[Model]) -> ModelInfo | None:
        def inspect() -> ModelInfo:
            return inspect_model(entry.settings, Path(self.grid.document.base), self.download)

        return self._once(entry.settings.model_dump_json(), lambda: self._inspect("model", entry, inspect))

    def subject(self, cell: GridCell) -> Subject | None:
        data, model = self.data(cell.dataset), self.model(cell.model)
        if model is None:
            return None
        pairing = f"{cell.model.name} on {cell.dataset.name}"
        with located(cell.model.at, pairing):
            overrides = cell.dataset.preprocess | cell.model.preprocess
            subject = make_subject(
                cell.dataset.settings, data, model, overrides, cell.patch, cell.strategy.settings.trains
            )
        if subject.note:
            self.notes[f"{pairing}: {subject.note}"] = None
        return subject

    def evaluations(self, cell: GridCell, subject: Subject | None) -> list[EvaluationStep]:
        """Resolved for this model and data set; an identity here still lacks the weights and the seed."""
        steps: dict[str, EvaluationStep] = {}
        for evaluation, at in self.grid.evaluations:
            with located(at, f"{evaluation.kind} of {cell.model.name} on {cell.dataset.name}"):
                try:
                    if subject and evaluation.needs_labels and subject.cannot_classify:
                        if all(e.needs_labels for e, _ in self.grid.evaluations):
                            raise InputError(
                                f"{subject.cannot_classify}. Train the model, or ask for attention or segment."
                            )
                        raise NotApplicable(subject.cannot_classify)
                    settled, reason = evaluation.resolve(subject) if subject else [evaluation], None
                except NotApplicable as error:
                    settled, reason = [evaluation], str(error)
            for one in settled:
                step = EvaluationStep(one, one.title(), one.columns(), not_applicable=reason)
                steps[one.kind + one.model_dump_json()] = (
                    self._with_inputs(step, subject, at) if subject and not reason else step
                )
        kinds = [step.evaluation.kind for step in steps.values()]
        named = _told_apart(list(steps.values()))
        return sorted(named, key=lambda step: (kinds.index(step.evaluation.kind), step.evaluation.position()))

    def _with_inputs(self, step: EvaluationStep, subject: Subject, at: Any) -> EvaluationStep:
        evaluation, helpers = step.evaluation, {}
        wanted = evaluation.helpers(subject)
        for name, model in wanted.items():
            if info := self.model(Entry(name, model, at)):
                with located(at):
                    evaluation.check_helper(info)
                if not info.missing:
                    helpers[name] = info
        if (data := subject.data) is None:
            return step
        step = replace(step, helpers=helpers, passes=evaluation.passes(subject) * data.eval.count)
        if subject.model.missing or len(helpers) < len(wanted):
            return step
        # A helper enters by its content, in place of its name.
        settings = {
            k: helpers[v].identity_with_input() if isinstance(v, str) and v in helpers else v
            for k, v in evaluation.identity().items()
        }
        identity = evaluation.code() | {"settings": settings, "data": data.eval.fingerprint} | subject.input_identity()
        if evaluation.learns and subject.separate_training:
            identity["training_data"] = subject.separate_training.fingerprint
        return replace(step, identity=identity | (RESCORED if subject.model.mistraced else {}))

    def training(self, cell: GridCell, subject: Subject | None) -> TrainingStep:
        """An identity here still lacks the seed."""
        strategy = cell.strategy.settings
        if subject is None:
            return TrainingStep(strategy, cell.recipe, (1, 1), cell.recipe.columns(strategy, True))
        recipe = cell.recipe.for_architecture(subject.model.architecture.name)
        used = recipe.columns(strategy, subject.model.anatomy.batch_norm)
        with located(cell.strategy.at, f"{cell.strategy.name} with {cell.model.name}"):
            patch = patch_size(cell.training_patch or subject.patch, subject.size) if strategy.uses_patch else (1, 1)
            cost = sum(phase.epochs * phase.cost for phase in phases(recipe, strategy, subject.size, patch))
        sizes = {"patch_h": patch[0], "patch_w": patch[1]} if strategy.uses_patch else {}
        step = TrainingStep(strategy, recipe, patch, used | sizes | strategy.model_dump(mode="json"))
        if subject.data is None or subject.data.train is None:
            return step
        step = replace(step, passes=cost * subject.data.train.count)
        if subject.model.missing:
            return step
        identity = {
            "kind": "training",
            "version": TRAINING_VERSION,
            "strategy": strategy.code() | {"settings": strategy.identity()},
            "settings": {key: value for key, value in recipe.identity().items() if key in used} | sizes,
            "model": subject.model.identity(),
            "data": subject.data.train.fingerprint,
        }
        identity |= RESCORED if subject.model.mistraced and strategy.searches else {}
        return replace(step, identity=identity | subject.input_identity())

    def cell(self, cell: GridCell) -> Cell:
        pairing = (cell.dataset, cell.model, cell.strategy.settings.trains)
        subject = self._once(pairing, lambda: self.subject(cell))
        training, weights = None, None
        if cell.strategy.settings.trains:
            key = (*pairing, cell.strategy, cell.recipe, cell.training_patch)
            training = self._once(key, lambda: self.training(cell, subject))
            if training.identity is not None:
                training = _identified(training, {"seed": cell.seed})
                weights = {"training": training.id}
        elif subject is not None:
            weights = subject.model.identity() | ({} if subject.model.origin else {"seed": cell.seed})
        evaluations = [
            _identified(step, {"model": weights} | ({"seed": cell.seed} if step.evaluation.is_random() else {}))
            if step.identity and weights
            else step
            for step in self._once((*pairing, "evaluations"), lambda: self.evaluations(cell, subject))
        ]
        parts = [cell.dataset.name, cell.model.name, cell.strategy.name]
        if training is not None:
            shown = training.columns | ({"patch": pixels(training.patch)} if "patch_h" in training.columns else {})
            parts += [f"{key}={shown[key]}" for key in cell.axes if key in shown]
        parts += [f"seed={cell.seed}"] if self._several_seeds else []
        inputs = subject and subject.data and [subject.data.eval.fingerprint, subject.input_identity()]
        cell_id = digest_of([cell.names(), training and training.columns, weights, inputs])
        return Cell(" ".join(parts), cell.names(), subject, training, evaluations, cell_id)


def _told_apart(steps: list[EvaluationStep]) -> list[EvaluationStep]:
    """Each with a title of its own, even if a plug-in's titles leave settings out, and with its label."""
    levels: dict[str, dict[str, set[str]]] = {}
    for step in steps:
        for key, value in step.evaluation.model_dump(mode="json").items():
            levels.setdefault(step.evaluation.kind, {}).setdefault(key, set()).add(repr(value))
    named, taken = [], Counter(step.title for step in steps)
    for step in steps:
        varying = [key for key, values in levels[step.evaluation.kind].items() if len(values) > 1]
        if taken[step.title] > 1:
            settings = step.evaluation.model_dump(mode="json")
            title = "/".join([step.title, *(f"{key} {settings[key]!r}".replace("/", ":") for key in varying)])
            named.append(replace(step, title=title, label=title))
        else:
            named.append(replace(step, label=step.evaluation.title_among(varying)))
    return named


def _identified(step: Any, more: dict[str, Any]) -> Any:
    identity = step.identity | more
    return replace(step, identity=identity, id=digest_of(identity))


def make_plan(grid: Grid, download: bool = False, announce: Callable[[str], None] = lambda message: None) -> Plan:
    """Cells that differ only in settings which they do not use become one."""
    planner = _Planner(grid, download, announce)
    cells = {cell.id: cell for cell in map(planner.cell, grid.cells)}
    return Plan(grid, list(cells.values()), list(planner.notes), planner.missing)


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
