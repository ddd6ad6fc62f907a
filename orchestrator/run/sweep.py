"""The rest of `run`: claim the sweep, have Ray do what the store lacks, and take the outcome from the store."""

from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from functools import partial

from orchestrator.cluster.scheduler import RayScheduler
from orchestrator.console.interruption import Interruption
from orchestrator.console.terminal import count
from orchestrator.plan.packed import PackedPlan
from orchestrator.results.table import write_results
from orchestrator.results.tracking.background import BackgroundMirror
from orchestrator.results.tracking.connection import Tracking, import_ahead
from orchestrator.run.agenda import Agenda
from orchestrator.run.following import Follower
from orchestrator.run.planning import Planning
from orchestrator.run.preparing import looks_finished, ready_store, save_indexes, save_seen, sole_launcher
from orchestrator.run.searching import forget_decisions
from orchestrator.run.summary import show_next, show_results
from orchestrator.run.work import demand_of
from orchestrator.store import layout
from orchestrator.store.errors import StoreError
from orchestrator.store.outages import OutageNotice, Patience
from orchestrator.store.selecting import steps_to_redo
from orchestrator.store.steps import Store
from orchestrator.sweep.document import Document
from orchestrator.sweep.resources import resources_of


def carry_out(
    planning: Planning, address: str | None, tracking: Tracking, redo: list[str], interruption: Interruption
) -> int:
    """Returns the exit code."""
    document, terminal = planning.document, interruption.terminal
    name, patience = document.name, _patience_of_a_run(document, interruption)
    store = Store(planning.store, patience)
    with ExitStack() as ending:
        log = store.files.local_folder() / layout.ray_log(name)
        with closing(RayScheduler(address, store, log, interruption)) as scheduler:
            if planning.apart:
                _start_what_is_likely_needed(document, store, bool(redo), scheduler)
            replan: Callable[[], PackedPlan] = partial(planning.again, patience)
            if isinstance(plan := planning.result(patience), Document):
                plan = (replan := scheduler.planner_on_a_worker(plan))()
            to_redo = {step for selector in redo for step in steps_to_redo(plan.sweep, selector)}
            for note in plan.notes:
                terminal.say(note)
            claim = ending.enter_context(sole_launcher(store, name, terminal))
            states = ready_store(store, plan.sweep, to_redo, terminal)
            if plan.sweep.searches:  # what was redone, or found damaged, may have undone a decision
                forget_decisions(store, plan.sweep, to_redo)
                if (now := replan()).sweep != plan.sweep:
                    plan, states = now, ready_store(store, now.sweep, set(), terminal)
            save_seen(store, plan)
            missing = {step for state in states for step in state.missing}
            pending = sum(state.record.pending for state in states)
            later = f" now, and those of {count(pending, 'cell')} as the search goes on" if pending else ""
            terminal.say(f"{name}: {count(len(states), 'cell')}, {count(len(missing), 'step')} to run{later}.")
            mirror = BackgroundMirror(store, plan.sweep, tracking, terminal)
            agenda = Agenda(plan, states, replan, store, follower := Follower(store, claim, mirror, terminal))
            if not agenda.is_over():
                save_indexes(store, plan)
                write_results(store, plan.sweep, states)
                interruption.defer()
                scheduler.get_ready(plan, demand_of(agenda.waiting, plan), claim.name)
                mirror.start()
                with follower.bars:
                    scheduler.run(plan.resources, agenda, claim)

        if claim.lapsed:
            terminal.error(f"another launcher took over '{name}' while this one was frozen. See masksweep status.")
            return 1
        states = follower.final_states()
        try:
            write_results(store, agenda.plan.sweep, states)
            complete = all(state.is_over for state in states)
        except StoreError as error:
            terminal.error(error)
            complete = False
        show_results(terminal, agenda.plan.sweep, states)
        problem = agenda.problem or (None if complete else patience.gave_up)
        if problem is not None:
            terminal.error(problem)
        mirror.finish(states)
    unsaved = list(follower.unsaved.values())
    show_next(terminal, document, store, agenda.plan.sweep, states, interruption.requested(), unsaved)
    return interruption.exit_code or (0 if complete else 1)


def _patience_of_a_run(document: Document, interruption: Interruption) -> Patience:
    """A run that has been interrupted, or that has given up on the store once, is ending and waits no more."""
    seconds = resources_of(document).store_wait_seconds
    patience = Patience(seconds, OutageNotice(interruption.terminal, seconds))
    patience.in_a_hurry = lambda: interruption.requested() or patience.gave_up is not None
    return patience


def _start_what_is_likely_needed(document: Document, store: Store, redo: bool, scheduler: RayScheduler) -> None:
    """While planning goes on. A wrong guess costs time and nothing else."""
    if not redo and looks_finished(document, store):
        with suppress(Exception):  # the mirror says what is wrong with it
            import_ahead()
        return
    scheduler.start_early(resources_of(document))
