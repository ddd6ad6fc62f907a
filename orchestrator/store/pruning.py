"""Finding and deleting what no sweep in the store uses."""

import re
from collections import Counter

from orchestrator.store.claims import PRUNING, Claim, live_claims
from orchestrator.store.files import StoreError
from orchestrator.store.steps import Store
from orchestrator.sweep_map import SweepMap

_STEP_FOLDERS = ("steps", "work", "failures")
_OURS = re.compile("[0-9a-f]{64}")  # a store may lie in a folder that holds the user's own files
_CACHES = ("indexes", "shared")


def unused(store: Store, own: str | None = None) -> dict[str, int]:
    """Bytes by step id, and by cache folder when no sweep is running. Caches are rebuilt when they are needed."""
    used = {key for holder in live_claims(store.files, own) for key in holder.keys}
    idle = not used
    for name in store.sweep_names():
        used.update(step for cell in SweepMap.load(store, name).cells for step in cell.step_ids)
    sizes: Counter[str] = Counter()
    for folder in _STEP_FOLDERS + (_CACHES if idle else ()):
        for entry in store.files.entries(folder, recursive=True):
            name = entry.path[len(f"{store.files.root}/{folder}/") :].split("/")[0]
            if entry.is_file and _OURS.fullmatch(name) and name not in used:
                sizes[folder if folder in _CACHES else name] += entry.size
    return dict(sizes)


def delete_unused(store: Store, confirmed: set[str]) -> dict[str, int]:
    """Looks again under a claim that launchers wait for, since a sweep may have started while the user decided."""
    claim = Claim(store.files, [PRUNING])
    if holder := claim.take_unless_alive(lambda holder: None):
        raise StoreError(f"{holder} is pruning this store. Wait for that to end.")
    try:
        doomed = {key: size for key, size in unused(store, claim.token).items() if key in confirmed}
        for key in doomed:
            if key not in _CACHES:
                store.forget(key)
            for name in filter(_OURS.fullmatch, store.files.names(key) if key in _CACHES else ()):
                store.files.delete(f"{key}/{name}")
        return doomed
    finally:
        claim.release()
