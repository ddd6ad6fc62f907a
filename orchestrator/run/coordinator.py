"""Connects the trial queue, which is pure logic, to the store, the hyperparameter studies and the planner."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from orchestrator.execute.messages import Assignment, TrialProgress
from orchestrator.plan.packed_plan import MakePlan, PackedPlan
from orchestrator.run.store_setup import forget_failures, save_indexes
from orchestrator.scheduling.trial_queue import TrialQueue
from orchestrator.scheduling.work_sharing import RunningTrial
from orchestrator.store import layout
from orchestrator.store.errors import StoreError
from orchestrator.store.map_replacement import replace_sweep_map
from orchestrator.store.states import CellState, read_states
from orchestrator.store.steps import Store
from orchestrator.store.studies import Candidate
from orchestrator.tuning.study import Study
from tasks.core.errors import MasksweepError


class Coordinator:
    """Gives an executor its work, and acts on what the trials report. This is the run's `WorkSource`.

    The queue decides what runs next. The coordinator does all that needs the store: it has hyperparameter studies
    sample and stop their candidates, and after each such decision it plans the sweep again and gives the queue the new
    plan.
    """

    def __init__(
        self, queue: TrialQueue, store: Store, planner: MakePlan, plan: PackedPlan, states: list[CellState]
    ) -> None:
        self.queue = queue
        self.problem: Exception | None = None
        """The error that has halted tuning, if any. The cells that were running are left to finish."""
        self._store = store
        self._planner = planner
        self._steps_seen: set[str] = set()
        self._adopt(plan, states)

    def is_over(self) -> bool:
        return self.queue.is_over()

    def take(self, slot_is_free: bool) -> Assignment | None:
        while candidate := self.queue.candidate_to_draw(slot_is_free):
            self._replan(after=partial(self._draw, candidate))
        return self.queue.take(slot_is_free)

    def report(self, number: int, progress: TrialProgress) -> bool:
        self.queue.report(number, progress)
        trial = self.queue.running.get(number)
        if trial is None:  # a helper, which has nothing to be decided
            return True
        self._look_for_unmasked(trial)
        candidate = trial.assignment.record.candidate
        if candidate and progress.rung is not None and self.problem is None:
            try:
                if not self._study(candidate).report_rung(candidate.number, progress.rung):
                    trial.is_stopped = True
            except MasksweepError as error:
                self._halt(error)
        return not trial.is_stopped

    def restarted(self, number: int) -> None:
        self.queue.restarted(number)

    def finished(self, number: int, error: str | None) -> None:
        trial = self.queue.running.get(number)
        if trial is None:  # a helper
            self.queue.finish(number, error)
            return
        self._look_for_unmasked(trial)
        if trial.ended_early:
            # The listeners are told of the stop only once the plan has it.
            self._replan(after=partial(self._record_early_end, trial))
            self.queue.finish(number, error)
            return
        self.queue.finish(number, error)
        if trial.assignment.record.candidate and self.queue.needs_scores():
            self._replan()  # the next draw, or the choice of a winner, needs this candidate's score

    def _study(self, candidate: Candidate) -> Study:
        return Study.of(candidate, self.queue.plan.sweep, self._store)

    def _draw(self, candidate: Candidate) -> None:
        self._study(candidate).draw(self.queue.plan.sweep)

    def _record_early_end(self, trial: RunningTrial) -> None:
        """Delete the checkpoint of a tuning candidate that ended early. If its loss diverged, tell its study so."""
        record = trial.assignment.record
        assert record.candidate is not None and record.training is not None
        if trial.progress.diverged is not None:
            study = self._study(record.candidate)
            study.report_divergence(record.candidate.number, trial.progress.diverged, trial.progress.curve)
        self._store.files.delete(layout.work_folder(record.training))

    def _replan(self, after: Callable[[], None] | None = None) -> None:
        """Plan the sweep again, and give the trial queue the new plan.

        `after`, if given, is called before planning. It saves the tuning decision that the new plan must reflect.
        """
        if self.problem is not None:
            return
        try:
            if after:
                after()
            plan = self._planner()
            save_indexes(self._store, plan, already_saved=self.queue.plan)
            replace_sweep_map(self._store, plan.sweep)
            forget_failures(self._store, plan.sweep.step_ids - self._steps_seen)
            self._adopt(plan, read_states(self._store, plan.sweep.cells))
        except (MasksweepError, OSError) as error:
            self._halt(error)

    def _adopt(self, plan: PackedPlan, states: list[CellState]) -> None:
        self._steps_seen |= plan.sweep.step_ids
        unmasked_phases = {cell.unmasked for cell in plan.sweep.cells if cell.unmasked}
        self.queue.adopt(plan, states, set(self._store.manifests(unmasked_phases)))

    def _halt(self, problem: Exception) -> None:
        self.problem = problem
        self.queue.drain()

    def _look_for_unmasked(self, trial: RunningTrial) -> None:
        """Check whether a trial has stored its first epochs, trained without masks, and tell the queue if it has.

        The store is read only if other cells are waiting to continue from those epochs.
        """
        phase = self.queue.awaited_unmasked(trial)
        if phase is None:
            return
        with suppress(StoreError):  # it is looked for again at the trial's next report
            if self._store.manifest(phase):
                self.queue.mark_stored(phase)
