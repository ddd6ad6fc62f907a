"""Reads `weights: {sweep: ..., cell: ...}`, which starts models from the weights that an earlier sweep trained."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

from orchestrator.store import layout
from orchestrator.store.selection import select_cell
from orchestrator.store.states import CellState, read_states
from orchestrator.store.steps import Store
from orchestrator.store.sweep_map import CellNames, CellRecord, ModelFacts, SweepMap
from orchestrator.sweep.validation import located, validated
from orchestrator.sweep.values import Value
from tasks.core.errors import InputError, some
from tasks.core.settings import Settings
from tasks.models.weights import Origin


class ParentCell(Settings):
    """The settings that name a cell of an earlier sweep, whose trained weights a model starts from."""

    sweep: str
    """The name of another sweep in the same store."""
    cell: str = ""
    """Words from the cell's label, joined by commas, such as greedy,seed=0. Default: every tested model."""


@dataclass(frozen=True)
class Parent:
    """A finished training from an earlier sweep, whose weights a model starts from."""

    label: str
    training: str
    """The id of the training step."""
    origin: Origin
    config: dict[str, Any]
    """The model's architecture and preprocessing, as `save-model` would write them."""
    trained_on: tuple[str, ...]
    """The fingerprints of the images used by this training, and by any earlier ones that it started from."""
    names: CellNames
    words: tuple[str, ...] = ()
    """The names and settings that tell it from the sweep's other models, apart from the seed."""
    other_datasets: frozenset[str] = frozenset()
    """The datasets for which the sweep has other models, and to which this one is therefore not applied."""
    note: str | None = None
    """Which of the sweep's cells were left out, if any were."""


def _earlier_training_data(store: Store, sweep: SweepMap, cell: CellRecord) -> list[str]:
    """Return fingerprints of the datasets that a cell's starting weights had already been trained on."""
    if cell.model_key in sweep.inherited:
        return sweep.inherited[cell.model_key]
    fingerprints = []
    ancestor = cell.facts.get("parent_id")  # an older sweep map names only the parent's step
    while ancestor:
        manifest = store.manifest(ancestor)
        if manifest is None:
            raise InputError(f"'{sweep.name}' starts from weights whose record is gone. Run that sweep again first.")
        fingerprints.append(manifest.identity["data"])
        ancestor = cast(ModelFacts, manifest.provenance.get("model", {})).get("parent_id")
    return fingerprints


def _parent(store: Store, sweep: SweepMap, state: CellState) -> Parent:
    record = state.record
    label = f"{sweep.name}: {record.label}"
    trained = state.training
    if trained is None:
        if record.train:
            raise InputError(f"'{label}' has not finished training. Run that sweep first.")
        raise InputError(f"'{label}' trains nothing. Give its own weights: instead.")
    trained_on = (trained.identity["data"], *_earlier_training_data(store, sweep, record))
    weights_file = layout.step_file(trained.id, layout.WEIGHTS)
    if store.files.local:
        origin = Origin("path", str(Path(store.files.root, weights_file)))
    else:
        origin = Origin("store", store.files.location, weights_file, trained.weights)
    return Parent(label, trained.id, origin, sweep.models[record.model_key]["config"], trained_on, record.names)


def _telling_words(cell: CellRecord, cells: list[CellRecord]) -> tuple[str, ...]:
    """Return those of a cell's names and settings that are needed to tell it from the others, apart from its seed."""

    def names(record: CellRecord) -> tuple[str, ...]:
        return record.names["dataset"], record.names["model"], record.names["strategy"]

    def settings(record: CellRecord) -> list[str]:
        words = record.label.removeprefix(" ".join(names(record))).split()
        return [word for word in words if not word.startswith("seed=")]

    words = [name for axis, name in enumerate(names(cell)) if any(names(other)[axis] != name for other in cells)]
    if any(names(other) == names(cell) and settings(other) != settings(cell) for other in cells):
        words += settings(cell)
    return tuple(words)


def _tested_models(store: Store, sweep: SweepMap) -> list[Parent]:
    """Return every model that a sweep trained and tested. Of a tuned sweep, those are the winners with each seed."""
    tested = [cell for cell in sweep.cells if not cell.candidate and not cell.not_applicable]
    cells = [cell for cell in tested if cell.train]
    if not cells:
        raise InputError(f"'{sweep.name}' trains nothing. Give its models' own weights: instead.")
    untrained = [f"'{cell.label}'" for cell in tested if not cell.train]
    note = None
    if untrained:
        note = f"{sweep.name} has no weights of its own for {some(untrained)}. To include that, list it under models"
    datasets = frozenset(cell.names["dataset"] for cell in cells)
    return [
        replace(
            _parent(store, sweep, state),
            words=_telling_words(state.record, cells),
            other_datasets=datasets - {state.record.names["dataset"]},
            note=note,
        )
        for state in read_states(store, cells)
    ]


def read_parents(at: Value, own_sweep: str, store: Store | None) -> list[Parent]:
    """Find the finished trainings that a model's `weights: {sweep: ..., cell: ...}` refers to.

    Without a store, check only that the setting is well formed, and return none.
    """
    wanted = validated(ParentCell, at.mapping(), at)
    if wanted.sweep == own_sweep:
        at.refuse("a model cannot start from a cell of its own sweep. Move it to a sweep of another name.")
    if not wanted.sweep.isprintable():
        at.refuse("a sweep's name must be one line of text.")
    if store is None:
        return []
    with located(at, "weights"):
        sweep = SweepMap.load(store, wanted.sweep)
        if not wanted.cell:
            return _tested_models(store, sweep)
        return [_parent(store, sweep, select_cell(read_states(store, sweep.cells), wanted.cell))]
