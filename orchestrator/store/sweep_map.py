"""A sweep's map from cells to step ids. With it, results are read without the data, the weights or the plug-ins."""

import json
from dataclasses import dataclass, field
from typing import Any

from pydantic import TypeAdapter
from typing_extensions import NotRequired, TypedDict  # noqa: UP035  # pydantic refuses typing's before Python 3.12

from orchestrator.store import layout
from orchestrator.store.searches import Candidate, SearchRecord, Stop
from orchestrator.store.steps import Store
from tasks.core.errors import InputError, suggest
from tasks.core.values import Columns
from tasks.evaluations.declarations import CertifiedDefence, Declarations, TitlePart
from tasks.models.weights import Origin

YIELDED = "_builtin"
"""Ends the name of a built-in setting's column, where a plug-in has that name."""


class CellNames(TypedDict):
    dataset: str
    model: str
    strategy: str
    seed: int


class ModelFacts(TypedDict, total=False):
    """Empty while the weights' configuration is not here."""

    arch: str
    tag: str | None
    weights: str
    image_size: str
    mean: list[float]
    std: list[float]
    crop: float
    resize: str
    interpolation: str
    channels: str
    """Only where it is not rgb."""
    split: str | None
    """Of the images that are evaluated."""
    parent: str
    """The earlier sweep and cell whose weights it starts from."""
    parent_id: str


class SavableModel(TypedDict):
    """What `save-model` needs."""

    config: dict[str, Any]
    """config.json, in timm's layout."""
    origin: Origin | None
    digest: str | None
    kept_outputs: NotRequired[list[int]]


@dataclass(frozen=True)
class EvaluationRecord:
    id: str | None
    kind: str
    title: str
    columns: Columns
    not_applicable: str | None
    label: str = ""
    """For people: the title, with any default that is a level of an axis. Older maps have none."""
    parts: list[TitlePart] = field(default_factory=list)
    """The label's settings."""
    defence: CertifiedDefence | None = None

    @property
    def shown(self) -> str:
        return self.label or self.title


@dataclass(frozen=True)
class CellRecord:
    id: str
    label: str
    names: CellNames
    facts: ModelFacts
    training: str | None
    train: Columns
    evaluations: list[EvaluationRecord]
    model_key: str
    not_applicable: str | None = None
    """Why its strategy cannot train its model. It then has no steps."""
    unmasked: str | None = None
    """The id of its training's unmasked phase. Other trainings can go on from that step, but none needs it."""
    candidate: Candidate | None = None
    selected: bool | None = None
    """With `tune`: whether its recipe has won."""
    pending: bool = False
    """A search has yet to give it a recipe, and so it has no steps yet."""

    @property
    def stop(self) -> Stop | None:
        return self.candidate.stop if self.candidate else None

    @property
    def sources(self) -> list[str]:
        """The steps that its weights come from, apart from its own."""
        return [step for step in (self.unmasked, self.facts.get("parent_id")) if step]

    @property
    def step_ids(self) -> list[str]:
        steps = () if self.stop else (self.training, *(evaluation.id for evaluation in self.evaluations))
        return [step for step in steps if step]

    @property
    def columns(self) -> Columns:
        return {**self.names, **{f"train_{key}": value for key, value in self.train.items()}}


@dataclass(frozen=True)
class SweepSource:
    """Which file a map came from. Settings and code are held as digests."""

    origin: str
    """The file's real path, or a shipped sweep's name."""
    from_store: str
    """The same, seen from the store, which stays true when the two are moved together."""
    written: dict[str, str]
    """The file's own settings."""
    ran: dict[str, str]
    """The settings with the run's overrides."""
    plugins: dict[str, str]
    modules: dict[str, str]
    user: str | None = None
    """Who ran it. Older maps have none."""

    @property
    def overridden(self) -> list[str]:
        return sorted(key for key in self.ran if self.ran[key] != self.written.get(key))


@dataclass(frozen=True)
class SweepMap:
    name: str
    cells: list[CellRecord]
    excluded: list[CellNames]
    column_types: dict[str, str]
    published: str | None
    models: dict[str, SavableModel]
    """By the key that cells name."""
    source: SweepSource | None = None
    """Older maps have none."""
    declarations: dict[str, Declarations] | None = None
    """By kind of evaluation. Older maps have none."""
    searches: dict[str, SearchRecord] = field(default_factory=dict)
    classes: dict[str, dict[int, str]] = field(default_factory=dict)
    """By the same key as `models`: the name of each output that has one."""
    synsets: dict[str, str] = field(default_factory=dict)
    """Words for those names that are ImageNet's synsets."""
    notes: dict[str, list[str]] = field(default_factory=dict)
    """By the same key as `models`: what planning noted about the data and the model. Older maps have none."""
    inherited: dict[str, list[str]] = field(default_factory=dict)
    """By the same key: the fingerprints of all that its given weights are known to have been trained on."""

    def notes_on(self, cell: CellRecord) -> list[str]:
        """What a reader of the cell's results should know about its data, its model and its search, in sentences."""
        return [*self.notes.get(cell.model_key, ()), *self._notes_on_search(cell)]

    def _notes_on_search(self, cell: CellRecord) -> list[str]:
        """Of a candidate, or of a cell that has a winner's recipe."""
        candidate = cell.candidate
        if candidate is None and cell.selected:
            winners = (one for one in self.cells if one.selected and one.candidate)
            candidate = next(
                (one.candidate for one in winners if one.names | {"seed": 0} == cell.names | {"seed": 0}), None
            )
        if candidate is None:
            return []
        search = self.searches[candidate.search].label
        if cell.selected and candidate.merit is None:
            return [
                f"Search {search}: an earlier release chose the winner, which may always answer one class. Run the "
                "sweep again to choose afresh; no finished step is redone."
            ]
        who = "the winner" if cell.selected else cell.label.removeprefix(search).strip()
        return [f"Search {search}: {who} {candidate.flaw}."] if candidate.flaw else []

    def class_names(self, cell: CellRecord) -> dict[int, str]:
        """By output. An older map has only the names that `save-model` writes."""
        if cell.model_key in self.classes or cell.model_key not in self.models:
            return self.classes.get(cell.model_key, {})
        return dict(enumerate(self.models[cell.model_key]["config"].get("label_names", ())))

    @property
    def step_ids(self) -> set[str]:
        return {step for cell in self.cells for step in cell.step_ids}

    def save(self, store: Store) -> None:
        store.files.write(layout.sweep_map(self.name), json.dumps(self, default=vars).encode())

    @classmethod
    def load(cls, store: Store, name: str) -> "SweepMap":
        if (data := store.files.read(path := layout.sweep_map(name))) is None:
            known = store.sweep_names()
            others = f" It holds other sweeps. {suggest(name, known)}" if known else ""
            raise InputError(
                f"the sweep '{name}' has not been run in the store {store}. Run it, or pass --store.{others}"
            )
        try:
            return TypeAdapter(cls).validate_python(json.loads(data))
        except ValueError as error:
            raise InputError(
                f"{store}/{path} is damaged. Run the sweep again to rebuild it; no step is redone."
            ) from error
