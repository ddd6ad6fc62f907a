"""What planning makes of a grid: cells, each with a training and evaluations."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from orchestrator.plan.columns import column_types
from orchestrator.plan.inheritance import inherited_by
from orchestrator.store.searches import Candidate, SearchRecord
from orchestrator.store.steps import Store
from orchestrator.store.sweep_map import CellNames, CellRecord, EvaluationRecord, ModelFacts, SavableModel, SweepMap
from orchestrator.sweep.grid import Grid
from orchestrator.sweep.parents import Parent
from orchestrator.sweep.source import source_of
from tasks.core.errors import MissingInput
from tasks.core.sizes import PIXELS, MaskUnit, Size
from tasks.core.values import Columns, Identity
from tasks.data.classes import synset_words
from tasks.defences.saved_model import model_config
from tasks.evaluations.base import Evaluation
from tasks.evaluations.declarations import TitlePart
from tasks.evaluations.titles import joined
from tasks.evaluations.validation import Validator
from tasks.models.model import ModelInfo
from tasks.models.setup import ModelSetup
from tasks.models.weights import Origin
from tasks.training.base import Strategy
from tasks.training.recipe import Recipe


@dataclass(frozen=True)
class UnmaskedStep:
    """A training's unmasked phase, which is the same whatever the strategy."""

    identity: Identity | None
    passes: float
    id: str | None = None


@dataclass(frozen=True)
class TrainingStep:
    strategy: Strategy
    recipe: Recipe
    patch: Size
    columns: Columns
    identity: Identity | None = None
    """None, like the id, while an input is not here."""
    id: str | None = None
    passes: float | None = None
    unit: MaskUnit = PIXELS
    not_applicable: str | None = None
    unmasked: UnmaskedStep | None = None


@dataclass(frozen=True)
class EvaluationStep:
    evaluation: Evaluation
    title: str
    columns: Columns
    helpers: dict[str, ModelInfo] = field(default_factory=dict)
    not_applicable: str | None = None
    identity: Identity | None = None
    id: str | None = None
    passes: float | None = None
    parts: list[TitlePart] = field(default_factory=list)
    """Its settings in words, for people."""

    @property
    def label(self) -> str:
        return joined(self.evaluation.kind, self.parts)

    def record(self) -> EvaluationRecord:
        evaluation = self.evaluation
        defence = evaluation.certified_defence() if self.id else None
        return EvaluationRecord(
            self.id, evaluation.kind, self.title, self.columns, self.not_applicable, self.label, self.parts, defence
        )


@dataclass(frozen=True)
class Cell:
    label: str
    names: CellNames
    setup: ModelSetup | None
    training: TrainingStep | None
    evaluations: list[EvaluationStep]
    id: str = ""
    validator: Validator | None = None
    parent: Parent | None = None
    candidate: Candidate | None = None
    selected: bool | None = None
    pending: bool = False

    @property
    def seed(self) -> int:
        return self.names["seed"]

    @property
    def model_key(self) -> str:
        key = [self.names["dataset"], self.names["model"], self.training is not None]
        return json.dumps(key + ["holdout"] * (self.candidate is not None))

    @property
    def has_work(self) -> bool:
        return any(step and not step.not_applicable for step in (self.training, *self.evaluations))

    def facts(self) -> ModelFacts:
        if (setup := self.setup) is None:
            return {}
        model, preprocess = setup.model, setup.preprocess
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
        return facts | ModelFacts(parent=self.parent.label, parent_id=self.parent.training) if self.parent else facts

    def notes(self) -> list[str]:
        """The notes on its data, its model and the model's head, as sentences that name what they are about."""
        if (setup := self.setup) is None:
            return []
        dataset, model = self.names["dataset"], self.names["model"]
        by_subject = {
            f"Dataset {dataset}": setup.data.notes if setup.data else [],
            f"Model {model}": list(setup.model.notes),
            f"Model {model} on {dataset}": [setup.note] if setup.note else [],
        }
        sentences = (f"{subject}: {note.rstrip('.')}." for subject, notes in by_subject.items() for note in notes)
        return list(dict.fromkeys(sentences))

    def record(self) -> CellRecord:
        training, columns = (self.training.id, self.training.columns) if self.training else (None, {})
        evaluations = [step.record() for step in self.evaluations]
        reason = self.training.not_applicable if self.training else None
        return CellRecord(
            self.id,
            self.label,
            self.names,
            self.facts(),
            training,
            columns,
            evaluations,
            self.model_key,
            reason,
            self.training.unmasked.id if self.training and self.training.unmasked else None,
            self.candidate,
            self.selected,
            self.pending,
        )


@dataclass(frozen=True)
class Plan:
    grid: Grid
    cells: list[Cell]
    notes: list[str]
    missing: list[MissingInput]
    data_lines: list[str]
    """What was found in each data set, in words."""
    searches: dict[str, SearchRecord]
    again: Callable[[], "Plan"]
    """The plan once the searches have moved on. It reads no input twice."""
    inherited: dict[str, np.ndarray]
    """The hashes of the images that the models' parents were trained on, by their fingerprint."""

    def sweep_map(self, store: Store) -> SweepMap:
        grid, setups = self.grid, {cell.model_key: cell.setup for cell in self.cells if cell.setup}
        kinds = dict.fromkeys(type(step.evaluation) for cell in self.cells for step in cell.evaluations)
        classes = {key: setup.output_names() for key, setup in setups.items()}
        parents = {cell.model_key: cell.parent for cell in self.cells}
        inherited = {key: inherited_by(setup.model, parents[key]) for key, setup in setups.items()}
        return SweepMap(
            grid.name,
            [cell.record() for cell in self.cells],
            grid.excluded,
            column_types(),
            grid.published,
            {
                key: SavableModel(
                    config=model_config(setup),
                    origin=_public(setup.model.origin),
                    digest=setup.model.digest,
                    kept_outputs=list(setup.model.kept_outputs),
                )
                for key, setup in setups.items()
            },
            source_of(grid.document, store),
            {kind.kind: kind.declarations() for kind in kinds},
            self.searches,
            classes,
            synset_words({name for names in classes.values() for name in names.values()}),
            {cell.model_key: cell.notes() for cell in self.cells},
            {key: fingerprints for key, fingerprints in inherited.items() if fingerprints},
        )


def _public(origin: Origin | None) -> Origin | None:
    """Without the credentials that a URL may carry."""
    return origin and replace(origin, location=str(origin))
