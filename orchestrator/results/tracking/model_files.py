"""A logged model's data folder: `save-model`'s config.json, a note of where the weights are, and perhaps the weights.

In a store's own artifacts those are a hard link. So there is one copy, and a registered model outlives its step.
"""

import json
import os
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from pydantic import TypeAdapter

from orchestrator.store import layout
from orchestrator.store.files import Files
from orchestrator.store.steps import Store
from orchestrator.store.sweep_map import SavableModel, SweepMap
from tasks.models.weights import Origin

DATA_FOLDER, NOTE_FILE = "data", "weights.json"


@dataclass(frozen=True)
class TrainedWeights:
    store: str
    step: str
    sha256: str


@dataclass(frozen=True)
class GivenWeights:
    origin: Origin | None
    digest: str | None
    seed: int
    kept_outputs: tuple[int, ...]

    @classmethod
    def of(cls, saved: SavableModel, seed: int) -> "GivenWeights":
        return cls(saved["origin"], saved["digest"], seed, tuple(saved.get("kept_outputs", ())))

    def found_in(self, store: str) -> "GivenWeights":
        """Weights that an earlier sweep trained move with their store."""
        if self.origin is None or self.origin.kind != "path":
            return self
        named = Path(self.origin.location)
        name = layout.step_file(named.parent.name, layout.WEIGHTS)
        if named.match(name) and (there := Path(store, name)).is_file():
            return replace(self, origin=replace(self.origin, location=str(there.absolute())))
        return self


Weights = TrainedWeights | GivenWeights


def sweep_folders(store: Store, sweep: SweepMap) -> tuple[Path, ...]:
    """Where the sweep file was when it ran, and where it is if it has moved with the store. Its modules lie there."""
    if sweep.source is None:
        return ()
    return Path(sweep.source.origin).parent, Path(store.files.root, sweep.source.from_store).parent


def write_note(data: Path, weights: Weights) -> None:
    Files(str(data)).write(NOTE_FILE, json.dumps(asdict(weights), indent=1).encode())


def read_note(data: Path) -> Weights:
    return TypeAdapter(Weights).validate_json((data / NOTE_FILE).read_bytes())


def link_weights(data: Path, store: Store, weights: TrainedWeights) -> None:
    """Where a file system has no hard links, or the store is on another, the note has to do."""
    original, link = Path(store.files.root, layout.step_file(weights.step, layout.WEIGHTS)), data / layout.WEIGHTS
    with suppress(OSError):
        if store.files.local and not (link.exists() and link.samefile(original)):
            os.link(original, fresh := link.with_suffix(".tmp"))
            fresh.replace(link)


def tidy_weights(data: Path, store: Store, registered: bool) -> int:
    """After a move, a copy, a new training or a pruning. Returns the bytes that only the registry keeps."""
    if isinstance(weights := read_note(data), GivenWeights):
        if (found := weights.found_in(str(store))) != weights:
            write_note(data, found)
        return 0
    manifest, held = store.manifest(weights.step), data / layout.WEIGHTS
    if manifest and manifest.weights == weights.sha256:
        if weights.store != str(store):
            write_note(data, replace(weights, store=str(store)))
        link_weights(data, store, weights)
        return 0
    if not registered:
        held.unlink(missing_ok=True)
    return held.stat().st_size if held.exists() else 0
