"""Finds and deletes the steps and caches that no sweep in the store uses, for `masksweep prune`."""

import re
from collections import Counter
from collections.abc import Collection

from orchestrator.store import layout
from orchestrator.store.claims import PRUNING, Claim, live_claims
from orchestrator.store.errors import StoreFull
from orchestrator.store.kept_cells import all_kept
from orchestrator.store.steps import Store
from orchestrator.store.sweep_map import CellNames, SweepMap
from orchestrator.store.upgrade import guess_cell_label
from tasks.core.errors import InputError

_STEP_FOLDERS = (layout.STEPS, layout.WORK, layout.FAILURES)
_CACHES = (layout.INDEXES, layout.SHARED)
_DIGEST = re.compile("[0-9a-f]{64}")  # only such names are deleted, since a store's folder may hold the user's files


def unused(store: Store, own: str | None = None) -> dict[str, int]:
    """Find the trainings, evaluations and caches that can be pruned, and return the size of each in bytes.

    The result's keys are the ids of trainings and evaluations, and the folder names of caches. Caches are included only
    when no sweep is running. `own` is the token of the caller's lock, which does not count as a running sweep.
    """
    used = {key for holder in live_claims(store.files, own) for key in holder.keys}
    folders = _STEP_FOLDERS if used else _STEP_FOLDERS + _CACHES
    sweeps = store.sweep_names()
    undecided: set[str] = set()
    for name in sweeps:
        sweep = SweepMap.load(store, name)
        used.update(sweep.step_ids)
        used.update(step for cell in all_kept(store, name) for step in (*cell.steps, *cell.sources))
        undecided.update(_label_prefix(cell.names) for cell in sweep.cells if cell.pending)
    sizes = _sizes(store, folders, used)
    steps = sizes.keys() - set(_CACHES)
    if steps and not sweeps:
        raise InputError(
            f"{store} holds steps but no sweep that names any, so all would be deleted. Run your sweeps again, which "
            "redoes no finished step. To be rid of everything, delete the store itself."
        )
    wanted_later = _possible_winners(store, steps, undecided)
    return {key: size for key, size in sizes.items() if key not in wanted_later}


def _sizes(store: Store, folders: tuple[str, ...], used: set[str]) -> Counter[str]:
    """Add up the bytes in these store folders by training, evaluation or cache, leaving out the ids in `used`."""
    sizes: Counter[str] = Counter()
    for folder in folders:
        prefix = f"{store.files.root}/{folder}/"
        for entry in store.files.entries(folder, recursive=True):
            name = entry.path[len(prefix) :].split("/")[0]
            if entry.is_file and _DIGEST.fullmatch(name) and name not in used:
                sizes[folder if folder in _CACHES else name] += entry.size
    return sizes


def _label_prefix(names: CellNames) -> str:
    return f"{names['dataset']} {names['model']} {names['strategy']} "


def _possible_winners(store: Store, steps: set[str], undecided: set[str]) -> set[str]:
    """Return the ids among `steps` that must not be pruned, because an unfinished tuning study may yet need them.

    The cells that will test a study's winner have no ids until it is chosen, so stored results are matched by their
    cell's label instead. `undecided` holds the "dataset model strategy " that begins the labels of each such study.
    While there is one, results that have no label are kept too.
    """
    if not undecided:
        return set()
    labels = {step: manifest.provenance["cell"] for step, manifest in store.manifests(steps).items()}
    return {step for step, label in labels.items() if not label or f"{label} ".startswith(tuple(undecided))}


def describe(store: Store, keys: Collection[str]) -> dict[str, tuple[str, str]]:
    """Return the cell's label and the kind of work for each training, evaluation or cache that is to be pruned."""
    described = {key: ("", "cache" if key in _CACHES else "unfinished") for key in keys}
    for step, manifest in store.manifests(set(keys) - set(_CACHES)).items():
        provenance = manifest.provenance
        label = provenance["cell"] or guess_cell_label(manifest.identity, provenance.get("model", {}))
        described[step] = (label, manifest.identity["kind"])
    return described


def delete_unused(store: Store, confirmed: set[str]) -> dict[str, int]:
    """Delete the trainings, evaluations and caches that the user has `confirmed`, and return each one's size in bytes.

    Anything that a sweep has begun to use while the user was deciding is kept. To ensure that, the store is examined
    again under a lock that new runs wait for.
    """
    claim = Claim(store.files, [PRUNING])
    deleted: dict[str, int] = {}

    def still_to_delete() -> dict[str, int]:
        found = unused(store, claim.token)
        return {key: size for key, size in found.items() if key in confirmed and key not in deleted}

    while True:
        try:
            holder = claim.acquire_unless_held(lambda holder: None)
            break
        except StoreFull:  # no launcher can start either, so it is safe to make room for the claim without it
            remaining = still_to_delete()
            if not remaining:
                return deleted
            largest = max(remaining, key=remaining.__getitem__)
            _delete(store, largest)
            deleted[largest] = remaining[largest]
    if holder:
        raise InputError(f"{holder} is pruning this store. Wait for that to end.")
    try:
        remaining = still_to_delete()
        for key in remaining:
            _delete(store, key)
        return deleted | remaining
    finally:
        claim.release()


def _delete(store: Store, key: str) -> None:
    """Delete a stored training or evaluation by its id, or empty the cache folder with this name."""
    if key not in _CACHES:
        store.forget(key)
        return
    for name in store.files.names(key):
        if _DIGEST.fullmatch(name):
            store.files.delete(f"{key}/{name}")
