"""Getting the store ready for a run, and finding what there is to do."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from orchestrator.console.terminal import Terminal
from orchestrator.plan.packed import PackedPlan
from orchestrator.store import layout
from orchestrator.store.claims import PRUNING, Claim, live_claims
from orchestrator.store.errors import Damaged
from orchestrator.store.states import CellState, read_states
from orchestrator.store.steps import Store
from orchestrator.store.succession import take_over
from orchestrator.store.sweep_map import SweepMap
from orchestrator.sweep.document import Document
from orchestrator.sweep.source import settings_of
from tasks.core.errors import InputError


@contextmanager
def sole_launcher(store: Store, name: str, terminal: Terminal) -> Iterator[Claim]:
    store.create()
    claim = Claim(store.files, [f"sweep {name}"])
    holder = claim.take_unless_alive(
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


def ready_store(store: Store, sweep: SweepMap, redo: set[str], terminal: Terminal) -> list[CellState]:
    for note in take_over(store, sweep):
        terminal.say(f"Note: {note}")
    while any(PRUNING in holder.keys for holder in live_claims(store.files)):
        time.sleep(1)
    if redo:
        claim = Claim(store.files, redo)
        if holder := claim.take_unless_alive(lambda holder: None):
            raise InputError(f"--redo names a step that {holder} is using. Wait for that to end.")
        try:
            for step in redo:
                store.forget(step)
        finally:
            claim.release()
    steps = sweep.step_ids
    for problem in store.verify(steps):
        terminal.warn(problem)
    forget_failures(store, steps)
    return read_states(store, sweep.cells)


def forget_failures(store: Store, steps: set[str]) -> None:
    for step in steps.intersection(store.files.names(layout.FAILURES)):
        store.files.delete(layout.failure_folder(step))


def looks_finished(document: Document, store: Store) -> bool:
    """A guess before planning, which decides only whether Ray is started early."""
    with suppress(InputError):
        sweep = SweepMap.load(store, document.name)
        unchanged = sweep.source is not None and sweep.source.ran == settings_of(document)
        return (
            unchanged
            and not any(cell.pending for cell in sweep.cells)
            and sweep.step_ids <= set(store.files.names(layout.STEPS))
        )
    return False


def save_seen(store: Store, plan: PackedPlan) -> None:
    """Record which images the sweep's models are trained on, for later sweeps that start from their weights."""
    for fingerprint, data in plan.seen.items():
        if not store.files.is_file(layout.seen(fingerprint)):
            store.files.write_sealed(layout.seen(fingerprint), data)


def save_indexes(store: Store, plan: PackedPlan, but: PackedPlan | None = None) -> None:
    """Each data set is indexed once, by planning, and replicas read that index from the store."""
    store.create()
    for fingerprint, data in plan.indexes.items():
        if but is not None and fingerprint in but.indexes:
            continue
        saved = None
        with suppress(Damaged):
            saved = store.files.read_sealed(layout.index(fingerprint))
        # Two copies of one data set share a fingerprint even if macOS has respelled the accents in one's names.
        if saved != data:
            store.files.write_sealed(layout.index(fingerprint), data)
