"""Prepares the store for a run: claims the sweep, clears what must be redone, and saves what replicas will read."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from orchestrator.console.terminal import Terminal
from orchestrator.plan.packed_plan import PackedPlan
from orchestrator.store import layout
from orchestrator.store.claims import PRUNING, Claim, live_claims
from orchestrator.store.errors import Damaged
from orchestrator.store.map_replacement import replace_sweep_map
from orchestrator.store.states import CellState, read_states
from orchestrator.store.steps import Store
from orchestrator.store.sweep_map import SweepMap
from orchestrator.sweep.document import Document
from orchestrator.sweep.source import setting_digests
from tasks.core.errors import InputError


@contextmanager
def claim_sweep(store: Store, name: str, terminal: Terminal) -> Iterator[Claim]:
    """Hold a lock on a sweep for the length of the block, so that no other process can run it meanwhile."""
    store.create()
    claim = Claim(store.files, [f"sweep {name}"])
    holder = claim.acquire_unless_held(
        lambda holder: terminal.say(f"Checking whether {holder} is still running this sweep")
    )
    if holder:
        raise InputError(
            f"the sweep '{name}' is being run by {holder}. Follow it with masksweep status, or stop it first."
        )
    store.files.claim = claim.name
    try:
        yield claim
    finally:
        store.files.claim = None
        claim.release()


def prepare_store(store: Store, sweep: SweepMap, redo: set[str], terminal: Terminal) -> list[CellState]:
    """Save a planned sweep's record to the store, delete the work that must run again, and return the cells' states.

    The trainings and evaluations that must run again are those whose ids are in `redo`, and any that are damaged.
    Failures that earlier runs recorded are deleted too.
    """
    for note in replace_sweep_map(store, sweep):
        terminal.say(f"Note: {note}")
    while any(PRUNING in holder.keys for holder in live_claims(store.files)):
        time.sleep(1)
    if redo:
        _delete_steps(store, redo)
    steps = sweep.step_ids
    for problem in store.verify(steps):
        terminal.warn(problem)
    forget_failures(store, steps)
    return read_states(store, sweep.cells)


def _delete_steps(store: Store, steps: set[str]) -> None:
    claim = Claim(store.files, steps)
    holder = claim.acquire_unless_held(lambda holder: None)
    if holder:
        raise InputError(f"--redo names a step that {holder} is using. Wait for that to end.")
    try:
        for step in steps:
            store.forget(step)
    finally:
        claim.release()


def forget_failures(store: Store, steps: set[str]) -> None:
    """Delete the recorded failures of these trainings and evaluations, because they are about to be tried again."""
    for step in steps.intersection(store.files.names(layout.FAILURES)):
        store.files.delete(layout.failure_folder(step))


def looks_finished(document: Document, store: Store) -> bool:
    """Guess, before planning, whether a sweep has nothing left to run, in which case Ray need not be started early."""
    try:
        sweep = SweepMap.load(store, document.name)
        is_unchanged = sweep.source.is_known and sweep.source.ran == setting_digests(document)
    except InputError:
        return False
    if not is_unchanged or any(cell.pending for cell in sweep.cells):
        return False
    return sweep.step_ids <= set(store.files.names(layout.STEPS))


def save_seen(store: Store, plan: PackedPlan) -> None:
    """Record which images the sweep's models are trained on, for later sweeps that start from their weights."""
    for fingerprint, data in plan.seen.items():
        if not store.files.is_file(layout.seen(fingerprint)):
            store.files.write_sealed(layout.seen(fingerprint), data)


def save_indexes(store: Store, plan: PackedPlan, already_saved: PackedPlan | None = None) -> None:
    """Save the plan's lists of images to the store, so that replicas need not scan each data set again."""
    store.create()
    for fingerprint, data in plan.indexes.items():
        if already_saved is not None and fingerprint in already_saved.indexes:
            continue
        saved = None
        with suppress(Damaged):
            saved = store.files.read_sealed(layout.index(fingerprint))
        # Two copies of one data set share a fingerprint even if macOS has respelled the accents in one's names.
        if saved != data:
            store.files.write_sealed(layout.index(fingerprint), data)
