"""`run`: plan, claim the sweep, have Ray do what the store lacks, and take the outcome from the store."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from orchestrator import listings
from orchestrator.cluster.session import ray_session
from orchestrator.interruption import Interruption
from orchestrator.planning import ready_plan
from orchestrator.results import write_results
from orchestrator.store.claims import PRUNING, Claim, live_claims
from orchestrator.store.files import StoreError
from orchestrator.store.steps import Store
from orchestrator.succession import take_over
from orchestrator.sweep.document import Document
from orchestrator.sweep.grid import expand
from orchestrator.sweep_map import DONE, CellState, SweepMap, read_states
from orchestrator.terminal import Terminal, count
from orchestrator.tracking import BackgroundMirror
from orchestrator.work import save_indexes
from tasks.errors import InputError, suggest
from tasks.settings import spelling


def _chosen_for_redo(sweep: SweepMap, selectors: list[str]) -> set[str]:
    """Each selector is words joined by commas, all of which must fit. Redoing a training redoes its evaluations."""
    steps = []
    for cell in sweep.cells:
        names = {
            "all",
            f"seed={cell.names['seed']}",
            *(str(cell.names[key]) for key in ("dataset", "model", "strategy")),
        }
        steps += [(cell.training, names | {"training"}, cell.step_ids)] if cell.training else []
        steps += [(step.id, names | {step.kind, step.title}, [step.id]) for step in cell.evaluations if step.id]
    chosen: set[str] = set()
    for selector in selectors:
        words = [spelling(word) for word in selector.split(",")]
        hits = [
            ids
            for step, names, ids in steps
            if all(word in map(spelling, names) or (len(word) >= 8 and step.startswith(word)) for word in words)
        ]
        if not hits:
            raise InputError(
                f"--redo {selector} matches no step. {suggest(selector, set().union(*(s[1] for s in steps)))}"
            )
        chosen.update(step for ids in hits for step in ids)
    return chosen


@contextmanager
def _sole_launcher(store: Store, name: str, terminal: Terminal) -> Iterator[Claim]:
    store.create()
    claim = Claim(store.files, [f"sweep {name}"])
    holder = claim.take_unless_alive(
        lambda holder: terminal.say(f"Checking whether {holder} is still running this sweep")
    )
    if holder:
        raise InputError(
            f"the sweep '{name}' is being run by {holder}. Follow it with masksweep status, or stop it first."
        )
    try:
        yield claim
    finally:
        claim.release()


def _ready_store(store: Store, sweep: SweepMap, redo: set[str], terminal: Terminal) -> list[CellState]:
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
    steps = {step for cell in sweep.cells for step in cell.step_ids}
    for problem in store.verify(steps):
        terminal.warn(problem)
    for step in steps.intersection(store.files.names("failures")):
        store.files.delete(f"failures/{step}")
    return read_states(store, sweep.cells)


def run_sweep(
    document: Document,
    location: str,
    address: str | None,
    tracking_uri: str | None,
    redo: list[str],
    terminal: Terminal,
) -> int:
    """Returns the exit code."""
    with Interruption(terminal) as interruption, ExitStack() as ending:
        store, plan = Store(location), ready_plan(expand(document), terminal.say, may_be_elsewhere=address is not None)
        name, scratch = plan.grid.name, None
        log = store.files.local_folder() / "sweeps" / name / "ray.log"

        with ExitStack() as session:

            def connect() -> Path:
                session.enter_context(terminal.others_to(log))
                folder = session.enter_context(ray_session(address))
                interruption.install()  # Ray has put in handlers of its own
                return folder

            if plan.missing:
                scratch = connect()
                from orchestrator.cluster.checks import plan_on_a_worker

                plan = plan_on_a_worker(document)
            sweep = plan.sweep_map(store)
            to_redo = _chosen_for_redo(sweep, redo) if redo else set()
            for note in plan.notes:
                terminal.say(f"Note: {note}")
            claim = ending.enter_context(_sole_launcher(store, name, terminal))
            states = _ready_store(store, sweep, to_redo, terminal)
            missing = {step for state in states for step in state.missing}
            terminal.say(f"{name}: {count(len(states), 'cell')}, {count(len(missing), 'step')} to run.")
            mirror, heard, unsaved = BackgroundMirror(store, sweep, tracking_uri, terminal), {}, []
            if missing:
                save_indexes(store, plan)
                write_results(store, sweep, states)
                interruption.defer()
                scratch = scratch or connect()
                from orchestrator.launching import Launcher

                launcher = Launcher(plan, sweep, store, states, mirror, terminal)
                launcher.run(
                    address is None, scratch, claim.name, log, lambda: interruption.requested() or claim.lapsed
                )
                heard, unsaved = launcher.failures, list(launcher.unsaved.values())

        if claim.lapsed:
            terminal.error(f"another launcher took over '{name}' while this one was frozen. See masksweep status.")
            return 1
        states = read_states(store, sweep.cells)
        for state in states:
            state.failures = {step: heard[step] for step in state.missing if step in heard} | state.failures
        try:
            write_results(store, sweep, states)
            complete = all(state.status == DONE for state in states)
        except StoreError as error:
            terminal.error(error)
            complete = False
        mirror.finish(states)
    listings.show_results(terminal, states)
    listings.show_next(terminal, document, store, states, interruption.requested(), unsaved)
    return interruption.exit_code or (0 if complete else 1)
