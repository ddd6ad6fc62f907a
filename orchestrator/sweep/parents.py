"""Reads `weights: {sweep: ..., cell: ...}`, which starts models from the weights that an earlier sweep trained."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

from orchestrator.store import layout
from orchestrator.store.selection import select_cell
from orchestrator.store.states import CellState, read_states
from orchestrator.store.steps import Store
from orchestrator.store.sweep_map import ARGS_PREFIX, CellNames, CellRecord, ModelFacts, SweepMap, without_seed
from orchestrator.sweep.validation import located, validated
from orchestrator.sweep.values import Value
from tasks.core.errors import InputError, some
from tasks.core.settings import Settings, spelling
from tasks.core.values import setting_word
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
    chosen_on: str | None = None
    """For the winner of a tuning study: the fingerprint of the held-out images on which it won."""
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


def _chosen_on(store: Store, sweep: SweepMap, cell: CellRecord) -> str | None:
    """Return the fingerprint of the holdout on which tuning chose a cell's settings, or None if it did not."""
    winner = sweep.winner_behind(cell) if cell.selected else None
    scored = winner.evaluations[0].id if winner else None
    manifest = store.manifest(scored) if scored else None
    return manifest.identity["data"] if manifest else None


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
    config = sweep.models[record.model_key]["config"]
    return Parent(label, trained.id, origin, config, trained_on, record.names, _chosen_on(store, sweep, record))


def _telling_words(cell: CellRecord, cells: list[CellRecord], with_dataset: bool) -> tuple[str, ...]:
    """Return those of a cell's names and settings that are needed to tell it from the others, apart from its seed."""
    axes = ("dataset", "model", "strategy")
    varying = [axis for axis in axes if any(other.names.get(axis) != cell.names.get(axis) for other in cells)]
    words = [str(cell.names.get(axis)) for axis in varying if with_dataset or axis != "dataset"]
    namesakes = [other.settings for other in cells if without_seed(other.names) == without_seed(cell.names)]
    for key, value in cell.settings.items():
        if any(settings.get(key) != value for settings in namesakes):
            words.append(setting_word(key.removeprefix(ARGS_PREFIX), value))
    return tuple(words)


def _tested_models(store: Store, sweep: SweepMap, own_datasets: Collection[str]) -> list[Parent]:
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
    # If each dataset gets only its own models, their names need not say which that is.
    is_paired = set(map(spelling, own_datasets)) <= set(map(spelling, datasets))
    return [
        replace(
            _parent(store, sweep, state),
            words=_telling_words(state.record, cells, with_dataset=not is_paired),
            other_datasets=datasets - {state.record.names["dataset"]},
            note=note,
        )
        for state in read_states(store, cells)
    ]


def read_parents(at: Value, own_sweep: str, own_datasets: Collection[str], store: Store | None) -> list[Parent]:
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
            return _tested_models(store, sweep, own_datasets)
        return [_parent(store, sweep, select_cell(read_states(store, sweep.cells), wanted.cell))]
