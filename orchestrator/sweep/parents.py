"""`weights: {sweep: ..., cell: ...}`: a model that starts from an earlier cell's trained weights."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orchestrator.store import layout
from orchestrator.store.selecting import one_cell
from orchestrator.store.states import read_states
from orchestrator.store.steps import Store
from orchestrator.store.sweep_map import SweepMap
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
    name, files = layout.step_file(trained.id, layout.WEIGHTS), store.files
    origin = Origin("store", files.location, name, trained.weights)
    if files.local:
        origin = Origin("path", str(Path(files.root, name)))
    return Parent(label, trained.id, origin, sweep.models[state.record.model_key]["config"])
