"""The result of planning: a plan of cells, each with a training step and evaluation steps.

A step's `identity` is everything that bears on its result, and its `id` is the digest of that. Both are None while the
step's data or weights are not on this machine. `passes` is the most forward passes that the step can take.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from orchestrator.plan.columns import args_column_types, column_types
from orchestrator.plan.parent_images import inherited_by
from orchestrator.store.steps import Store
from orchestrator.store.studies import Candidate, StudyRecord
from orchestrator.store.sweep_map import CellNames, CellRecord, EvaluationRecord, ModelFacts, SavableModel, SweepMap
from orchestrator.sweep.grid import Grid
from orchestrator.sweep.parents import Parent
from orchestrator.sweep.source import source_of
from tasks.core.errors import MissingInput
from tasks.core.registry import DEFENCES
from tasks.core.saved_code import record_class
from tasks.core.sizes import PIXELS, MaskUnit, Size
from tasks.core.values import Columns, Identity
from tasks.data.classes import synset_words
from tasks.defences.claims import kind_of
from tasks.defences.saved_model import model_config
from tasks.evaluations.base import Evaluation
from tasks.evaluations.declarations import TitlePart
from tasks.evaluations.titles import joined
from tasks.evaluations.validation import Validator
from tasks.models.model import ModelInfo
from tasks.models.setup import ModelSetup
from tasks.training.base import Strategy
from tasks.training.recipe import Recipe


@dataclass(frozen=True)
class UnmaskedStep:
    """The first phase of a training, without masks. It is stored on its own, because every strategy can share it."""

    identity: Identity | None
    passes: float
    id: str | None = None


@dataclass(frozen=True)
class TrainingStep:
    """A cell's planned training: its masking strategy and hyperparameters with defaults filled in, id and cost."""

    strategy: Strategy
    recipe: Recipe
    patch: Size
    columns: Columns
    identity: Identity | None = None
    id: str | None = None
    passes: float | None = None
    unit: MaskUnit = PIXELS
    not_applicable: str | None = None
    unmasked: UnmaskedStep | None = None
    budget_epochs: float | None = None
    """With `train.passes`, the epochs with masks that it pays for."""


@dataclass(frozen=True)
class EvaluationStep:
    """One of a cell's planned evaluations: its settings with defaults filled in, its title, id and cost."""

    evaluation: Evaluation
    title: str
    columns: Columns
    auxiliary_models: dict[str, ModelInfo] = field(default_factory=dict)
    """Other models that the evaluation needs, such as one that finds the salient parts of an image."""
    not_applicable: str | None = None
    identity: Identity | None = None
    id: str | None = None
    passes: float | None = None
    parts: list[TitlePart] = field(default_factory=list)
    """The settings that its label shows."""
    dataset: str | None = None
    """The name of the dataset that it runs on, if that is not its cell's own."""

    @property
    def label(self) -> str:
        """The name that tables and figures show for this evaluation."""
        return joined(self.evaluation.kind, self.parts)

    def record(self) -> EvaluationRecord:
        """Return the plain values that describe this evaluation in the sweep's stored record."""
        evaluation = self.evaluation
        defence = evaluation.certified_defence() if self.id else None
        return EvaluationRecord(
            self.id,
            evaluation.kind,
            self.title,
            self.columns,
            self.not_applicable,
            self.label,
            self.parts,
            defence,
            evaluation.row_label(),
        )


@dataclass(frozen=True)
class Cell:
    """One planned dataset x model x strategy x seed of a sweep, with its training, if any, and its evaluations."""

    label: str
    names: CellNames
    setup: ModelSetup | None
    training: TrainingStep | None
    evaluations: list[EvaluationStep]
    id: str = ""
    validator: Validator | None = None
    """What is measured on the holdout between epochs."""
    parent: Parent | None = None
    """The cell of an earlier sweep whose weights this one starts from."""
    candidate: Candidate | None = None
    selected: bool | None = None
    """In a tuned sweep: whether its recipe is its study's winner."""
    pending: bool = False
    """Whether it is waiting for a study to give it a recipe, and so has no step ids yet."""
    args: Columns = field(default_factory=dict)
    """The values of the model's arguments that are written as `{grid: [...]}`."""

    @property
    def seed(self) -> int:
        return self.names["seed"]

    @property
    def model_key(self) -> str:
        """The key under which the sweep's stored record keeps the configuration and classes of this cell's model.

        Cells have the same key if they agree in data set, model, its swept arguments and its starting weights, whether
        they train, and whether they are tuning candidates.
        """
        key: list[object] = [self.names["dataset"], self.names["model"], self.training is not None]
        if self.candidate is not None:
            key.append("holdout")
        if self.args:
            key.append(self.args)
        if self.parent:
            key.append(self.parent.training)
        return json.dumps(key)

    @property
    def auxiliary_models(self) -> dict[str, ModelInfo]:
        """The other models that any of the cell's evaluations needs, by name."""
        return {name: info for step in self.evaluations for name, info in step.auxiliary_models.items()}

    @property
    def has_work(self) -> bool:
        """Whether the cell has a training or any evaluation that applies to its model and data set."""
        return any(step and not step.not_applicable for step in (self.training, *self.evaluations))

    def facts(self) -> ModelFacts:
        """Describe the cell's architecture, weights and preprocessing, to be stored with its results."""
        setup = self.setup
        if setup is None:
            return {}
        model = setup.model
        preprocess = setup.preprocess
        facts = ModelFacts(
            arch=model.architecture.name,
            tag=model.tag,
            weights=str(model.origin or "random"),
            image_size="{}x{}".format(*setup.size),
            mean=list(preprocess.mean),
            std=list(preprocess.std),
            crop=preprocess.crop,
            resize=preprocess.resize,
            interpolation=preprocess.interpolation,
            split=None if self.pending and not self.candidate else setup.split,
        )
        if preprocess.channels != "rgb":
            facts["channels"] = preprocess.channels
        if self.parent:
            facts["parent"] = self.parent.label
            facts["parent_id"] = self.parent.training
        return facts

    def notes(self) -> list[str]:
        """Return remarks for the user on the cell's data set and model, such as how many images were left out.

        Each is a sentence that begins with what it is about, as in "Dataset digits: ...".
        """
        setup = self.setup
        if setup is None:
            return []
        dataset = self.names["dataset"]
        model = self.names["model"]
        by_subject = {
            f"Dataset {dataset}": setup.data.notes if setup.data else [],
            f"Model {model}": list(setup.model.notes),
            f"Model {model} on {dataset}": [setup.note] if setup.note else [],
        }
        sentences = (f"{subject}: {note.rstrip('.')}." for subject, notes in by_subject.items() for note in notes)
        return list(dict.fromkeys(sentences))

    def setup_of(self, step: EvaluationStep) -> ModelSetup:
        """Return the model and the data set of one of the cell's evaluations."""
        assert self.setup is not None
        return self.setup.on(step.dataset)

    def _evaluation_record(self, step: EvaluationStep) -> EvaluationRecord:
        if step.dataset is None or self.setup is None:
            return step.record()
        other = self.setup_of(step)
        notes = [*(other.data.notes if other.data else []), *([other.note] if other.note else [])]
        sentences = [f"Dataset {step.dataset}: {note.rstrip('.')}." for note in notes]
        return replace(step.record(), split=other.split, notes=sentences)

    def record(self) -> CellRecord:
        """Return the plain values that describe this cell in the sweep's stored record."""
        training = self.training
        return CellRecord(
            id=self.id,
            label=self.label,
            names=self.names,
            facts=self.facts(),
            training=training.id if training else None,
            train=training.columns if training else {},
            evaluations=[self._evaluation_record(step) for step in self.evaluations],
            model_key=self.model_key,
            not_applicable=training.not_applicable if training else None,
            unmasked=training.unmasked.id if training and training.unmasked else None,
            candidate=self.candidate,
            selected=self.selected,
            pending=self.pending,
            args=self.args,
            budget_epochs=training.budget_epochs if training else None,
        )


@dataclass(frozen=True)
class Plan:
    """A whole sweep once it has been planned: its cells, the inputs that it lacks, and notes for the user."""

    grid: Grid
    cells: list[Cell]
    notes: list[str]
    missing: list[MissingInput]
    data_lines: list[str]
    """What was found in each data set, in words."""
    studies: dict[str, StudyRecord]
    again: Callable[[], "Plan"]
    """Makes the plan again after a study's decision, without inspecting any data set or model a second time."""
    inherited: dict[str, np.ndarray]
    """The hashes of the images that the models' parents were trained on, by their fingerprint."""

    def sweep_map(self, store: Store) -> SweepMap:
        """Return the record of this plan that is saved in the store, and from which results are later read."""
        grid = self.grid
        setups = {cell.model_key: cell.setup for cell in self.cells if cell.setup}
        kinds = dict.fromkeys(type(step.evaluation) for cell in self.cells for step in cell.evaluations)
        classes = {key: setup.output_names() for key, setup in setups.items()}
        parents = {cell.model_key: cell.parent for cell in self.cells}
        inherited = {key: inherited_by(setup.model, parents[key]) for key, setup in setups.items()}
        records = [cell.record() for cell in self.cells]
        certified = (step.defence for record in records for step in record.evaluations)
        defences = map(DEFENCES.find, sorted({kind_of(defence.settings) for defence in certified if defence}))
        return SweepMap(
            name=grid.name,
            cells=records,
            excluded=grid.excluded,
            column_types=column_types() | args_column_types(records),
            published=grid.published,
            models={key: _savable(setup) for key, setup in setups.items()},
            source=source_of(grid.document, store),
            declarations={kind.kind: kind.declarations() for kind in kinds},
            studies=self.studies,
            classes=classes,
            synsets=synset_words({name for names in classes.values() for name in names.values()}),
            notes={cell.model_key: cell.notes() for cell in self.cells},
            inherited={key: fingerprints for key, fingerprints in inherited.items() if fingerprints},
            defence_code={cls.kind: record_class(cls) for cls in defences if not cls.is_built_in()},
        )


def _savable(setup: ModelSetup) -> SavableModel:
    """Return what `save-model` needs to know about a model, without any credentials in the URL of its weights."""
    origin = setup.model.origin
    return SavableModel(
        config=model_config(setup),
        origin=origin and origin.without_secrets(),
        digest=setup.model.digest,
        kept_outputs=list(setup.model.kept_outputs),
    )
