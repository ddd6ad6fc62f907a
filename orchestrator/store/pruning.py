"""Finding and deleting what no sweep in the store uses."""

import re
from collections import Counter
from collections.abc import Collection

from orchestrator.store import layout
from orchestrator.store.claims import PRUNING, Claim, live_claims
from orchestrator.store.errors import StoreFull
from orchestrator.store.keeping import all_kept
from orchestrator.store.steps import Store
from orchestrator.store.sweep_map import CellNames, SweepMap
from tasks.core.errors import InputError

_STEP_FOLDERS = (layout.STEPS, layout.WORK, layout.FAILURES)
_OURS = re.compile("[0-9a-f]{64}")  # a store may lie in a folder that holds the user's own files
_CACHES = (layout.INDEXES, layout.SHARED)


def unused(store: Store, own: str | None = None) -> dict[str, int]:
    """Bytes by step id, and by cache folder when no sweep is running. Caches are rebuilt when they are needed."""
    used = {key for holder in live_claims(store.files, own) for key in holder.keys}
    idle = not used
    sweeps = store.sweep_names()
    undecided: set[str] = set()
    for name in sweeps:
        sweep = SweepMap.load(store, name)
        used.update(sweep.step_ids)
        undecided.update(_names_in_label(cell.names) for cell in sweep.cells if cell.pending)
        used.update(step for cell in all_kept(store, name) for step in (*cell.steps, *cell.sources))
    sizes: Counter[str] = Counter()
    for folder in _STEP_FOLDERS + (_CACHES if idle else ()):
        for entry in store.files.entries(folder, recursive=True):
            name = entry.path[len(f"{store.files.root}/{folder}/") :].split("/")[0]
            if entry.is_file and _OURS.fullmatch(name) and name not in used:
                sizes[folder if folder in _CACHES else name] += entry.size
    if not sweeps and sizes.keys() - set(_CACHES):
        raise InputError(
            f"{store} holds steps but no sweep that names any, so all would be deleted. Run your sweeps again, which "
            "redoes no finished step. To be rid of everything, delete the store itself."
        )
    wanted_later = _possible_winners(store, sizes.keys() - set(_CACHES), undecided)
    return {key: size for key, size in sizes.items() if key not in wanted_later}


def _names_in_label(names: CellNames) -> str:
    return f"{names['dataset']} {names['model']} {names['strategy']} "


def _possible_winners(store: Store, steps: set[str], undecided: set[str]) -> set[str]:
    """The finished steps that a cell may turn out to have once its search is decided.

    Until then the cell has no step ids, so it is known only by how its label begins. A step without a label is kept.
    """
    if not undecided:
        return set()
    labels = {step: manifest.provenance.get("cell") for step, manifest in store.manifests(steps).items()}
    return {step for step, label in labels.items() if not label or f"{label} ".startswith(tuple(undecided))}


def describe(store: Store, keys: Collection[str]) -> dict[str, tuple[str, str]]:
    """For each of `unused`'s keys, the cell that made it and its kind."""
    described = {key: ("", "cache" if key in _CACHES else "unfinished") for key in keys}
    for key, manifest in store.manifests(set(keys) - set(_CACHES)).items():
        identity = manifest.identity
        older = [manifest.provenance.get("model", {}).get("arch"), identity.get("strategy", {}).get("kind")]
        older += [f"seed={identity['seed']}"] if "seed" in identity else []
        described[key] = manifest.provenance.get("cell") or " ".join(map(str, filter(None, older))), identity["kind"]
    return described


def _delete(store: Store, key: str) -> None:
    if key not in _CACHES:
        store.forget(key)
    for name in filter(_OURS.fullmatch, store.files.names(key) if key in _CACHES else ()):
        store.files.delete(f"{key}/{name}")


def delete_unused(store: Store, confirmed: set[str]) -> dict[str, int]:
    """Looks again under a claim that launchers wait for, since a sweep may have started while the user decided."""
    claim, deleted = Claim(store.files, [PRUNING]), dict[str, int]()

    def doomed() -> dict[str, int]:
        found = unused(store, claim.token)
        return {key: size for key, size in found.items() if key in confirmed and key not in deleted}

    while True:
        try:
            holder = claim.take_unless_alive(lambda holder: None)
            break
        except StoreFull:  # no launcher can start either, so it is safe to make room for the claim without it
            if not (rest := doomed()):
                return deleted
            _delete(store, largest := max(rest, key=rest.__getitem__))
            deleted[largest] = rest[largest]
    if holder:
        raise InputError(f"{holder} is pruning this store. Wait for that to end.")
    try:
        for key in (rest := doomed()):
            _delete(store, key)
        return deleted | rest
    finally:
        claim.release()
