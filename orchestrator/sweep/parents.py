"""Reads `weights: {sweep: ..., cell: ...}`, which starts a model from the weights that an earlier sweep trained."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from orchestrator.store import layout
from orchestrator.store.selection import select_cell
from orchestrator.store.states import read_states
from orchestrator.store.steps import Store
from orchestrator.store.sweep_map import CellRecord, ModelFacts, SweepMap
from orchestrator.sweep.validation import located, validated
from orchestrator.sweep.values import Value
from tasks.core.errors import InputError
from tasks.core.settings import Settings
from tasks.models.weights import Origin


class ParentCell(Settings):
    """The settings that name a cell of an earlier sweep, whose trained weights a model starts from."""

    sweep: str
    """The name of another sweep in the same store."""
    cell: str = ""
    """Words from the cell's label, joined by commas, such as greedy,seed=0."""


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


def read_parent(at: Value, own_sweep: str, store: Store | None) -> Parent | None:
    """Find the finished training that a model's `weights: {sweep: ..., cell: ...}` refers to.

    Without a store, check only that the setting is well formed, and return None.
    """
    wanted = validated(ParentCell, at.mapping(), at)
    if wanted.sweep == own_sweep:
        at.refuse("a model cannot start from a cell of its own sweep. Move it to a sweep of another name.")
    if not wanted.sweep.isprintable():
        at.refuse("a sweep's name must be one line of text.")
    if store is None:
        return None
    with located(at, "weights"):
        sweep = SweepMap.load(store, wanted.sweep)
        state = select_cell(read_states(store, sweep.cells), wanted.cell)
        label = f"{sweep.name}: {state.record.label}"
        trained = state.training
        if trained is None:
            if state.record.train:
                raise InputError(f"'{label}' has not finished training. Run that sweep first.")
            raise InputError(f"'{label}' trains nothing. Give its own weights: instead.")
        trained_on = (trained.identity["data"], *_earlier_training_data(store, sweep, state.record))
    weights_file = layout.step_file(trained.id, layout.WEIGHTS)
    if store.files.local:
        origin = Origin("path", str(Path(store.files.root, weights_file)))
    else:
        origin = Origin("store", store.files.location, weights_file, trained.weights)
    return Parent(label, trained.id, origin, sweep.models[state.record.model_key]["config"], trained_on)
