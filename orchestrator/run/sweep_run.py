"""The stages of a run: plan the sweep, prepare the store, execute what it lacks, and report the outcome."""

from contextlib import ExitStack, closing, suppress
from functools import partial

from orchestrator.cluster.ray_executor import RayExecutor
from orchestrator.console.interruption import Interruption
from orchestrator.console.terminal import count
from orchestrator.execute.executor import Executor, ExecutorFactory
from orchestrator.plan.packed_plan import InputsElsewhere, MakePlan, PackedPlan
from orchestrator.results.table import write_results
from orchestrator.run.coordinator import Coordinator
from orchestrator.run.mlflow_listener import MlflowListener
from orchestrator.run.planner_process import PlannerProcess
from orchestrator.run.progress_reporter import ProgressReporter
from orchestrator.run.results_writer import ResultsWriter
from orchestrator.run.store_setup import claim_sweep, looks_finished, prepare_store, save_indexes, save_seen
from orchestrator.run.summary import show_next, show_results
from orchestrator.scheduling.assignments import demand_of
from orchestrator.scheduling.events import Listener
from orchestrator.scheduling.trial_queue import TrialQueue
from orchestrator.store.claims import Claim
from orchestrator.store.errors import StoreError
from orchestrator.store.outages import OutageNotice, Patience
from orchestrator.store.selection import steps_to_redo
from orchestrator.store.states import CellState
from orchestrator.store.steps import Store
from orchestrator.sweep.document import Document
from orchestrator.sweep.resources import resources_of
from orchestrator.tracking.background import BackgroundMirror
from orchestrator.tracking.connection import Tracking, import_ahead
from orchestrator.tuning.study import Study


class SweepRun:
    """One run of a sweep in the main process, from planning to results. `run_sweep` describes the arguments."""

    def __init__(
        self,
        document: Document,
        store: str,
        address: str | None,
        tracking: Tracking | None,
        redo: list[str],
        interruption: Interruption,
    ) -> None:
        self._document = document
        self._address = address
        self._tracking = tracking
        self._redo = redo
        self._interruption = interruption
        self._terminal = interruption.terminal
        self._resources = resources_of(document)
        seconds = self._resources.store_wait_seconds
        self._patience = Patience(seconds, OutageNotice(self._terminal, seconds), in_a_hurry=self._is_ending)
        self._store_location = store
        self._store = Store(store, self._patience)
        self._reporter = ProgressReporter(self._terminal, on_outage=self._patience.on_wait)
        self._mirror: BackgroundMirror | None = None

    def run(self, planner_process: PlannerProcess | None, make_executor: ExecutorFactory | None) -> int:
        """Plan the sweep, run its unfinished cells, write and print the results, and return the command's exit code."""
        make_executor = make_executor or partial(RayExecutor, self._address, self._document.name, self._interruption)
        with ExitStack() as held_to_the_end:
            with closing(make_executor(self._store)) as executor:
                planner, plan = self._plan(planner_process, executor)
                redone = {step for selector in self._redo for step in steps_to_redo(plan.sweep, selector)}
                self._reporter.show_notes(plan)
                claim = held_to_the_end.enter_context(claim_sweep(self._store, plan.sweep.name, self._terminal))
                plan, states = self._prepare_store(planner, plan, redone)

                results = ResultsWriter(self._store, claim)
                queue = TrialQueue(self._listeners(results, plan))
                coordinator = Coordinator(queue, self._store, planner, plan, states)
                if not coordinator.is_over():
                    self._execute(executor, coordinator, states, claim)

            if claim.lapsed:
                name = plan.sweep.name
                self._terminal.error(
                    f"another launcher took over '{name}' while this one was frozen. See masksweep status."
                )
                return 1
            states = results.final_states()
            is_complete = self._report_outcome(coordinator, states)

        interrupted = self._interruption.requested()
        unsaved = list(self._reporter.unsaved.values())
        show_next(self._terminal, self._document, self._store, queue.plan.sweep, states, interrupted, unsaved)
        return self._interruption.exit_code or (0 if is_complete else 1)

    def _plan(self, planner_process: PlannerProcess | None, executor: Executor) -> tuple[MakePlan, PackedPlan]:
        """Plan the sweep, and return a function that plans it again after a tuning decision, and the plan itself.

        If the data or weights are not on this machine, planning is done on one of the cluster's workers.
        """
        planner: MakePlan
        if planner_process is not None:
            self._warm_up(executor)
            planner = partial(planner_process.plan, self._patience)
        else:
            from orchestrator.planner import SweepPlanner  # this imports PyTorch

            store = Store(self._store_location, self._patience)
            planner = SweepPlanner(self._document, store, self._terminal.say, self._address is not None).plan
        try:
            return planner, planner()
        except InputsElsewhere as elsewhere:
            planner = executor.remote_planner(elsewhere.document)
        return planner, planner()

    def _warm_up(self, executor: Executor) -> None:
        """Have the executor start its worker processes early, while another process plans the sweep.

        If the sweep seems to have nothing left to run, the time is used to import MLflow instead, if tracking is on.
        """
        if self._redo or not looks_finished(self._document, self._store):
            executor.warm_up(self._resources)
        elif self._tracking is not None:
            with suppress(Exception):  # if MLflow cannot be imported, the mirror says so later
                import_ahead()

    def _prepare_store(
        self, planner: MakePlan, plan: PackedPlan, redone: set[str]
    ) -> tuple[PackedPlan, list[CellState]]:
        """Delete stored results that are to be redone or are damaged, and return the plan and its cells' states."""
        states = prepare_store(self._store, plan.sweep, redone, self._terminal)
        if plan.sweep.studies:
            for record in plan.sweep.cells:
                if record.candidate and record.training in redone:
                    Study.of(record.candidate, plan.sweep, self._store).forget(record.candidate.number)
            new_plan = planner()  # a step that is gone may have decided a winner
            if new_plan.sweep != plan.sweep:
                plan = new_plan
                states = prepare_store(self._store, plan.sweep, set(), self._terminal)
        save_seen(self._store, plan)
        self._announce_work(states)
        return plan, states

    def _announce_work(self, states: list[CellState]) -> None:
        missing = {step for state in states for step in state.missing}
        pending = sum(state.record.pending for state in states)
        text = f"{self._document.name}: {count(len(states), 'cell')}, {count(len(missing), 'step')} to run"
        if pending:
            text += f" now, and those of {count(pending, 'cell')} as tuning proceeds"
        self._terminal.say(f"{text}.")

    def _listeners(self, results: ResultsWriter, plan: PackedPlan) -> list[Listener]:
        """Return the trial queue's listeners, which write results, copy them to MLflow if asked, and show progress.

        The results writer must come first, because the MLflow listener reads the failures that it records.
        """
        if self._tracking is None:
            return [results, self._reporter]
        self._mirror = BackgroundMirror(self._store, plan.sweep, self._tracking, self._terminal)
        return [results, MlflowListener(self._mirror, self._store), self._reporter]

    def _execute(self, executor: Executor, coordinator: Coordinator, states: list[CellState], claim: Claim) -> None:
        """Have the executor run the sweep's trials, and show progress bars until all have ended.

        It stops early after a signal, if the store stays unreachable, or if this run's lock on the sweep expires.
        """
        plan = coordinator.queue.plan
        save_indexes(self._store, plan)
        write_results(self._store, plan.sweep, states)
        self._interruption.defer()
        executor.prepare(plan, demand_of(coordinator.queue.waiting, plan), probe=claim.name)
        if self._mirror is not None:
            self._mirror.start()
        with self._reporter.bars:
            executor.run(coordinator, should_stop=lambda: claim.lapsed or self._is_ending())

    def _report_outcome(self, coordinator: Coordinator, states: list[CellState]) -> bool:
        """Write and print the results, copy them to MLflow, and return whether the sweep is complete."""
        sweep = coordinator.queue.plan.sweep
        is_complete = all(state.is_over for state in states)
        try:
            write_results(self._store, sweep, states)
        except StoreError as error:
            self._terminal.error(error)
            is_complete = False
        show_results(self._terminal, sweep, states)
        if coordinator.problem is not None:
            self._terminal.error(coordinator.problem)
        elif not is_complete and self._patience.gave_up is not None:
            self._terminal.error(self._patience.gave_up)
        if self._mirror is not None:
            self._mirror.finish(states)
        return is_complete

    def _is_ending(self) -> bool:
        """Return whether the run must end: a signal asked it to stop, or the store stayed unreachable for too long."""
        return self._interruption.requested() or self._patience.gave_up is not None
