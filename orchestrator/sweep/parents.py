"""`weights: {sweep: ..., cell: ...}`: a model that starts from an earlier cell's trained weights."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from orchestrator.store import layout
from orchestrator.store.selecting import one_cell
from orchestrator.store.states import read_states
from orchestrator.store.steps import Store
from orchestrator.store.sweep_map import CellRecord, ModelFacts, SweepMap
from orchestrator.sweep.document import Value
from orchestrator.sweep.validating import located, validated
from tasks.core.errors import InputError
from tasks.core.settings import Settings
from tasks.models.weights import Origin


class ParentCell(Settings):
    sweep: str
    """The name of another sweep in the same store."""
    cell: str = ""
    """Words of its cell's label, joined by commas, like greedy,seed=0."""


@dataclass(frozen=True)
class Parent:
    label: str
    training: str
    """Its step's id."""
    origin: Origin
    config: dict[str, Any]
    """Its architecture and preprocessing, as `save-model` would write them."""
    trained_on: tuple[str, ...]
    """The fingerprints of its training images, and of its own ancestors'."""


def _inherited(store: Store, sweep: SweepMap, cell: CellRecord) -> list[str]:
    """The fingerprints of the images that a cell's ancestors were trained on."""
    if cell.model_key in sweep.inherited:
        return sweep.inherited[cell.model_key]
    fingerprints, ancestor = [], cell.facts.get("parent_id")  # an older map names only the parent's step
    while ancestor:
        if (manifest := store.manifest(ancestor)) is None:
            raise InputError(f"'{sweep.name}' starts from weights whose record is gone. Run that sweep again first.")
        fingerprints.append(manifest.identity["data"])
        ancestor = cast(ModelFacts, manifest.provenance.get("model", {})).get("parent_id")
    return fingerprints


def read_parent(at: Value, own_sweep: str, store: Store | None) -> Parent | None:
    """Without a store, only the form is checked."""
    wanted = validated(ParentCell, at.mapping(), at)
    if wanted.sweep == own_sweep:
        at.refuse("a model cannot start from a cell of its own sweep. Move it to a sweep of another name.")
    if not wanted.sweep.isprintable():
        at.refuse("a sweep's name is one line of text.")
    if store is None:
        return None
    with located(at, "weights"):
        sweep = SweepMap.load(store, wanted.sweep)
        state = one_cell(read_states(store, sweep.cells), wanted.cell)
        label = f"{sweep.name}: {state.record.label}"
        if (trained := state.training) is None:
            if state.record.train:
                raise InputError(f"'{label}' has not finished training. Run that sweep first.")
            raise InputError(f"'{label}' trains nothing. Give its own weights: instead.")
        trained_on = (trained.identity["data"], *_inherited(store, sweep, state.record))
    name, files = layout.step_file(trained.id, layout.WEIGHTS), store.files
    origin = Origin("store", files.location, name, trained.weights)
    if files.local:
        origin = Origin("path", str(Path(files.root, name)))
    return Parent(label, trained.id, origin, sweep.models[state.record.model_key]["config"], trained_on)
