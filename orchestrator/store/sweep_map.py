"""The sweep map: the stored record of a sweep's cells and of the ids of their steps.

With the map, results can be read without the data, the weights or the plug-ins. The field names below are the keys of
sweep.json.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic import TypeAdapter
from typing_extensions import NotRequired, TypedDict  # noqa: UP035  # pydantic refuses typing's before Python 3.12

from orchestrator.store import layout, upgrade
from orchestrator.store.steps import Store
from orchestrator.store.studies import Candidate, Stop, StudyRecord
from tasks.core.errors import InputError, suggest
from tasks.core.values import CodeRecord, Columns, Identity
from tasks.evaluations.declarations import CertifiedDefence, Declarations, RowLabel, TitlePart
from tasks.models.weights import Origin

ARGS_PREFIX = "args."
"""What precedes the name of a model's argument in a cell's label."""
ARGS_COLUMN = "args_"
"""What precedes it in the results table."""
DATASET_COLUMN = "evaluation_dataset"
"""The column that names the dataset of an evaluation that runs on another one than its cell's."""


class CellNames(TypedDict):
    """The dataset, model, strategy and seed of a cell, as the sweep file names them."""

    dataset: str
    model: str
    strategy: str
    seed: int


def without_seed(names: CellNames) -> tuple[str, str, str]:
    """Return a cell's dataset, model and strategy, which all the cells of one tuning study share."""
    return names["dataset"], names["model"], names["strategy"]


class ModelFacts(TypedDict, total=False):
    """A summary of a cell's model and preprocessing, for display.

    It is empty until the configuration file that comes with the model's pretrained weights has been downloaded.
    """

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
    """The order of the colour channels, present only if it is not rgb."""
    split: str | None
    """The split whose images are evaluated."""
    parent: str
    """The earlier sweep and cell whose weights the model starts from."""
    parent_id: str
    """The id of the training step that made those weights."""


class SavableModel(TypedDict):
    """A model's configuration and the source of its initial weights, which `save-model` needs to rebuild it."""

    config: dict[str, Any]
    """The content of config.json, in timm's layout."""
    origin: Origin | None
    digest: str | None
    kept_outputs: NotRequired[list[int]]


@dataclass(frozen=True)
class EvaluationRecord:
    """The stored description of one planned evaluation of one cell: its id, kind, title and settings."""

    id: str | None
    """The step's id. There is none if the evaluation does not apply, or cannot be planned yet."""
    kind: str
    title: str
    columns: Columns
    not_applicable: str | None
    """Why the evaluation cannot run on this cell's model, if it cannot."""
    label: str = ""
    """The title, plus any default setting that the sweep also runs with other values."""
    parts: list[TitlePart] = field(default_factory=list)
    """The label, split into its settings."""
    defence: CertifiedDefence | None = None
    """The defence that the evaluation certifies, if any."""
    row: RowLabel | None = None
    """The settings that label its row in tables, if any do."""
    split: str | None = None
    """For an evaluation on another dataset than its cell's: the split that is evaluated."""
    notes: list[str] = field(default_factory=list)
    """For such an evaluation: what planning noted about that dataset."""

    @property
    def dataset(self) -> str | None:
        """The name of the dataset that the evaluation runs on, if that is not its cell's own."""
        return self.columns.get(DATASET_COLUMN)

    @property
    def shown(self) -> str:
        """The evaluation's name for display: its label, or else its title."""
        return self.label or self.title


@dataclass(frozen=True)
class CellRecord:
    """The stored description of one cell (a dataset, model, strategy and seed), its training and its evaluations."""

    id: str
    label: str
    names: CellNames
    facts: ModelFacts
    training: str | None
    """The id of the training step, if the cell trains."""
    train: Columns
    """The training settings."""
    evaluations: list[EvaluationRecord]
    model_key: str
    """The key of the cell's entries in the map's `models`, `classes`, `notes` and `inherited`."""
    not_applicable: str | None = None
    """Why the strategy cannot train the model, if it cannot. The cell then has no steps."""
    unmasked: str | None = None
    """The id of the training's unmasked phase. Other trainings can continue from that step, but none requires it."""
    candidate: Candidate | None = None
    """The cell's place in a tuning study, if it is a candidate."""
    selected: bool | None = None
    """In a tuned sweep, whether the cell's hyperparameters have won."""
    pending: bool = False
    """Whether the cell still waits for a tuning study to choose its hyperparameters, and so has no steps yet."""
    args: Columns = field(default_factory=dict)
    """The values of the model's arguments that are written as `{grid: [...]}`."""
    budget_epochs: float | None = None
    """With `train.passes`, the epochs with masks that it pays for."""

    @property
    def settings(self) -> Columns:
        """The model's swept arguments and the training settings, by the names that labels give them."""
        return {ARGS_PREFIX + key: value for key, value in self.args.items()} | self.train

    @property
    def epochs(self) -> float:
        """The epochs with masks of the whole training, or 0 if there is none."""
        return self.budget_epochs or self.train.get("epochs", 0)

    def dataset_of(self, step: EvaluationRecord) -> str:
        """Return the name of the dataset that one of the cell's evaluations runs on."""
        return step.dataset or self.names["dataset"]

    def split_of(self, step: EvaluationRecord) -> str | None:
        """Return the split that one of the cell's evaluations runs on, if that is known."""
        return step.split if step.dataset else self.facts.get("split")

    @property
    def stop(self) -> Stop | None:
        """The record of how a tuning study stopped this cell early, if it did."""
        return self.candidate.stop if self.candidate else None

    @property
    def sources(self) -> list[str]:
        """The ids of the stored trainings that the cell continues from.

        These can be its own first epochs without masks, and an earlier sweep's training that gave its initial weights.
        """
        return [step for step in (self.unmasked, self.facts.get("parent_id")) if step]

    @property
    def step_ids(self) -> list[str]:
        """The ids of the cell's training and evaluations. A tuning candidate that was stopped early has none."""
        if self.stop:
            return []
        steps = [self.training, *(evaluation.id for evaluation in self.evaluations)]
        return [step for step in steps if step]

    @property
    def columns(self) -> Columns:
        """The cell's names, swept model arguments and training settings, as columns of the results table."""
        args = {ARGS_COLUMN + key: value for key, value in self.args.items()}
        return {**self.names, **args, **{f"train_{key}": value for key, value in self.train.items()}}


@dataclass(frozen=True)
class SweepSource:
    """The sweep file that a stored run came from, with digests of its settings and code by which to notice edits."""

    origin: str
    """The file's real path, or a shipped sweep's name."""
    from_store: str
    """The file's path relative to the store, which stays valid when the two are moved together."""
    written: dict[str, str]
    """A digest of each setting as the file has it."""
    ran: dict[str, str]
    """A digest of each setting after the run's overrides."""
    plugins: dict[str, str]
    modules: dict[str, str]
    user: str | None = None
    """Who ran the sweep."""

    @property
    def is_known(self) -> bool:
        """Whether the run recorded its sweep file. If not, `origin` is the sweep's name and all else is empty."""
        return bool(self.from_store)

    @property
    def overridden(self) -> list[str]:
        """The top-level keys of the sweep file that the run's overrides changed."""
        return sorted(key for key in self.ran if self.ran[key] != self.written.get(key))


@dataclass(frozen=True)
class SweepMap:
    """The stored record of a sweep's latest run: its cells, the ids of their results, and how to show those."""

    name: str
    cells: list[CellRecord]
    excluded: list[CellNames]
    column_types: dict[str, str]
    """Arrow's name for the type of each setting's column."""
    published: str | None
    """The paper whose figures a report shows beside the results."""
    models: dict[str, SavableModel]
    """Each model, by its cells' `model_key`."""
    source: SweepSource
    declarations: Mapping[str, Declarations]
    """How to present the results of each kind of evaluation in the sweep."""
    studies: dict[str, StudyRecord] = field(default_factory=dict)
    """The tuning studies, by key."""
    classes: dict[str, dict[int, str]] = field(default_factory=dict)
    """For each model key, the class name of each output that has one."""
    synsets: dict[str, str] = field(default_factory=dict)
    """Readable words for the class names that are ImageNet synsets."""
    notes: dict[str, list[str]] = field(default_factory=dict)
    """For each model key, what planning noted about the data and the model."""
    inherited: dict[str, list[str]] = field(default_factory=dict)
    """For each model key, the fingerprints of all data that the initial weights are known to have been trained on."""
    defence_code: dict[str, CodeRecord] = field(default_factory=dict)
    """The code of each plug-in defence that the sweep uses, by its kind, for saved models to carry."""

    @property
    def step_ids(self) -> set[str]:
        """The ids of all trainings and evaluations in the sweep."""
        return {step for cell in self.cells for step in cell.step_ids}

    def class_names(self, cell: CellRecord) -> dict[int, str]:
        """Return the class names of a cell's model, by output index. An output without a name is left out."""
        return self.classes.get(cell.model_key, {})

    @property
    def doubts(self) -> list[str]:
        """A list with one warning if the sweep last ran in a masksweep release that could give wrong results, or []."""
        if any(upgrade.is_earlier_config(model["config"]) for model in self.models.values()):
            return [upgrade.RESULTS_MAY_BE_WRONG]
        return []

    def may_be_falsely_certified(self, cell: CellRecord) -> bool:
        """Return whether a bug in the masksweep release that ran a cell may have given it false certificates."""
        if cell.model_key not in self.models or not self.doubts:
            return False
        return upgrade.could_be_falsely_certified(self.models[cell.model_key]["config"])

    def notes_on(self, cell: CellRecord) -> list[str]:
        """Return the sentences that a reader of a cell's results should see about its data, model and tuning."""
        return [*self.notes.get(cell.model_key, ()), *self._notes_on_tuning(cell)]

    def _notes_on_tuning(self, cell: CellRecord) -> list[str]:
        """Return a warning if a cell is a tuning candidate with a problem, such as nearly always predicting one class.

        A cell that uses the hyperparameters of a study's winner gets any warning about that winner.
        """
        candidate = cell.candidate
        if candidate is None and cell.selected:
            winner = self.winner_behind(cell)
            candidate = winner.candidate if winner else None
        if candidate is None:
            return []
        study = self.studies[candidate.study].label
        if cell.selected and candidate.merit is None:
            return [f"Tuning of {study}: {upgrade.WINNER_MAY_BE_CONSTANT}"]
        who = "the winner" if cell.selected else cell.label.removeprefix(study).strip()
        return [f"Tuning of {study}: {who} {candidate.flaw}."] if candidate.flaw else []

    def winner_behind(self, cell: CellRecord) -> CellRecord | None:
        """Find the winning tuning candidate that has a cell's dataset, model and strategy."""
        for other in self.cells:
            if other.selected and other.candidate and without_seed(other.names) == without_seed(cell.names):
                return other
        return None

    def save(self, store: Store) -> None:
        """Write this record of the sweep to the store, replacing the previous one of the same sweep name."""
        store.files.write(layout.sweep_map(self.name), json.dumps(self, default=vars).encode())

    @classmethod
    def load(cls, store: Store, name: str) -> "SweepMap":
        """Read the record of the named sweep's latest run, and upgrade it if an earlier release wrote it.

        Raises:
            InputError: The store has no such sweep, or its record is damaged.
        """
        path = layout.sweep_map(name)
        data = store.files.read(path)
        if data is None:
            known = store.sweep_names()
            others = f" It holds other sweeps. {suggest(name, known)}" if known else ""
            raise InputError(
                f"the sweep '{name}' has not been run in the store {store}. Run it, or pass --store.{others}"
            )

        def read_identities(steps: set[str]) -> dict[str, Identity]:
            return {step: manifest.identity for step, manifest in store.manifests(steps).items()}

        try:
            saved = json.loads(data)
            upgrade.upgrade_map(saved, read_identities)
            sweep = TypeAdapter(cls).validate_python(saved)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(
                f"{store}/{path} is damaged. Run the sweep again to rebuild it; no step is redone."
            ) from error
        if sweep.declarations:
            return sweep
        kinds = {step.kind for cell in sweep.cells for step in cell.evaluations}
        return replace(sweep, declarations=upgrade.InstalledDeclarations(kinds))
