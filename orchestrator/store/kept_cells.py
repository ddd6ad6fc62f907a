"""The lists of cells whose steps `prune` must keep, one for each sweep file.

A sweep's map shows only its latest run. That run may have had overrides, or come from another file with the same sweep
name, so the map alone would not protect everything that a file names.
"""

import json
from dataclasses import dataclass, field

from orchestrator.store import layout
from orchestrator.store.steps import Store
from tasks.core.errors import InputError
from tasks.core.hashing import digest_of


@dataclass(frozen=True)
class KeptCell:
    """A cell whose stored training and evaluations `masksweep prune` must not delete."""

    id: str
    label: str
    names: str
    """The cell's dataset, model, strategy and seed, as one string."""
    steps: list[str]
    sources: list[str] = field(default_factory=list)
    """The steps that the cell's training starts from."""


@dataclass(frozen=True)
class KeptList:
    """The cells of one sweep file whose results `masksweep prune` must not delete."""

    cells: list[KeptCell]
    whole_of: str | None = None
    """A digest of the file's settings, if the list holds all cells that the file names without overrides."""


def key_of_file(path: str) -> str:
    """Return a short hash of a sweep file's path, under which its list of cells protected from pruning is stored.

    `path` is relative to the store.
    """
    return digest_of(path)[:16]


def read_kept(store: Store, sweep: str, key: str) -> KeptList:
    """Read one sweep file's list of the cells protected from pruning. A list that was never written is empty."""
    name = layout.kept_file(sweep, key)
    data = store.files.read(name)
    try:
        saved = json.loads(data or b'{"cells": []}')
        return KeptList([KeptCell(**cell) for cell in saved["cells"]], saved.get("whole_of"))
    except (ValueError, TypeError, KeyError) as error:
        raise InputError(f"{store}/{name} is damaged. Delete it, and run the sweep again without overrides.") from error


def write_kept(store: Store, sweep: str, key: str, kept: KeptList) -> None:
    """Replace one sweep file's stored list of the cells that are protected from pruning."""
    store.files.write(layout.kept_file(sweep, key), json.dumps(kept, default=vars).encode())


def all_kept(store: Store, sweep: str) -> list[KeptCell]:
    """Return the cells that are protected from pruning, for every file that has run under this sweep name."""
    names = store.files.names(layout.kept_folder(sweep))
    keys = [name.removesuffix(".json") for name in names if name.endswith(".json")]
    return [cell for key in keys for cell in read_kept(store, sweep, key).cells]
