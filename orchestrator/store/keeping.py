"""What each sweep file names, which `prune` keeps even while the sweep's map shows another run."""

import json
from dataclasses import dataclass, field

from orchestrator.store import layout
from orchestrator.store.steps import Store
from tasks.core.errors import InputError
from tasks.core.hashing import digest_of

EARLIER = "earlier"  # the key for a map whose release did not record its file


@dataclass(frozen=True)
class KeptCell:
    id: str
    label: str
    names: str
    """Its dataset, model, strategy and seed."""
    steps: list[str]
    sources: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Kept:
    cells: list[KeptCell]
    whole_of: str | None = None
    """A digest of the file's settings, if these are the cells that it names without overrides."""


def key_of(file: str) -> str:
    return digest_of(file)[:16]


def read_kept(store: Store, sweep: str, key: str) -> Kept:
    name = layout.kept_file(sweep, key)
    data = store.files.read(name)
    try:
        saved = json.loads(data or b'{"cells": []}')
        return Kept([KeptCell(**cell) for cell in saved["cells"]], saved.get("whole_of"))
    except (ValueError, TypeError, KeyError) as error:
        raise InputError(f"{store}/{name} is damaged. Delete it, and run the sweep again without overrides.") from error


def write_kept(store: Store, sweep: str, key: str, kept: Kept) -> None:
    store.files.write(layout.kept_file(sweep, key), json.dumps(kept, default=vars).encode())


def all_kept(store: Store, sweep: str) -> list[KeptCell]:
    keys = [
        name.removesuffix(".json") for name in store.files.names(layout.kept_folder(sweep)) if name.endswith(".json")
    ]
    return [cell for key in keys for cell in read_kept(store, sweep, key).cells]
