"""The data folder of a model in MLflow: its config.json, a note of where its weights are, and perhaps the weights.

In a store's own MLflow artifacts, trained weights are a hard link to the step's file. They thus take no extra space,
and a registered model keeps working after its step is pruned.
"""

import json
import os
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from pydantic import TypeAdapter

from orchestrator.results.model_sources import GivenWeights
from orchestrator.results.model_sources import sweep_folders as sweep_folders  # until api.py imports it from there
from orchestrator.store import layout
from orchestrator.store.files import Files
from orchestrator.store.steps import Store
from tasks.core.atomic_files import replacing

DATA_FOLDER = "data"
NOTE_FILE = "weights.json"
DETAILS = "details"
"""The parameter of a logged model that asks for class names, alerts and certificates besides the labels."""


@dataclass(frozen=True)
class TrainedWeights:
    """A reference to weights that a sweep trained: their store, the id of their training, and their checksum."""

    store: str
    step: str
    sha256: str


Weights = TrainedWeights | GivenWeights


def write_note(data: Path, weights: Weights) -> None:
    """Write weights.json, which says where the weights can be found, into an MLflow model's data folder."""
    Files(str(data)).write(NOTE_FILE, json.dumps(asdict(weights), indent=1).encode())


def read_note(data: Path) -> Weights:
    """Read weights.json, which says where the weights can be found, from an MLflow model's data folder."""
    return TypeAdapter(Weights).validate_json((data / NOTE_FILE).read_bytes())


def link_weights(data: Path, store: Store, weights: TrainedWeights) -> None:
    """Hard-link a training's stored weights into an MLflow model's data folder.

    If that is impossible, as across file systems, the model loads them from the store instead, at the location that the
    folder's weights.json gives.
    """
    if not store.files.local:
        return
    original = Path(store.files.root, layout.step_file(weights.step, layout.WEIGHTS))
    link = data / layout.WEIGHTS
    with suppress(OSError):
        if not (link.exists() and link.samefile(original)):
            with replacing(link) as temporary:
                os.link(original, temporary)


def tidy_weights(data: Path, store: Store, registered: bool) -> int:
    """Bring the weights in an MLflow model's folder `data` into line with what the store now holds.

    This is needed after the store was moved, copied or pruned, or a cell was trained again. If the store still has the
    weights, they are hard-linked into the folder. If not, the folder's copy is deleted, unless `registered` says that
    the model is in MLflow's registry.

    Returns:
        The bytes of weights that are kept only because the model is registered.
    """
    weights = read_note(data)
    if isinstance(weights, GivenWeights):
        found = weights.found_in(str(store))
        if found != weights:
            write_note(data, found)
        return 0
    manifest = store.manifest(weights.step)
    if manifest and manifest.weights == weights.sha256:
        if weights.store != str(store):
            write_note(data, replace(weights, store=str(store)))
        link_weights(data, store, weights)
        return 0
    own_copy = data / layout.WEIGHTS
    if not registered:
        own_copy.unlink(missing_ok=True)
    return own_copy.stat().st_size if own_copy.exists() else 0
