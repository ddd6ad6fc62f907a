"""The queue of a run's work, which decides what to start whenever there is room for another trial."""

import itertools
from dataclasses import replace

from orchestrator.execute.messages import Assignment, TrialProgress
from orchestrator.plan.packed_plan import PackedPlan
from orchestrator.scheduling.assignments import assignments_for
from orchestrator.scheduling.events import (
    CandidateStopped,
    CellFinished,
    Event,
    Listener,
    PlanChanged,
    TrialReported,
    TrialRestarted,
)
from orchestrator.scheduling.work_sharing import RunningTrial, most_in_need
from orchestrator.store.states import CellState
from orchestrator.store.studies import Candidate


class TrialQueue:
    """Decides what runs next: a cell that is ready, else a new tuning candidate, else a share of a running evaluation.

    No trial is given a cell that would only wait for another cell's result.

    The queue reads and writes nothing. Whoever drives it supplies what the store holds, and samples the candidates that
    it asks for. Each event goes to all the listeners, in the order of their list.
    """

    def __init__(self, listeners: list[Listener]) -> None:
        self.waiting: list[Assignment] = []
        """The assignments that have not been handed out, in the order in which they should start."""
        self.running: dict[int, RunningTrial] = {}
        """The trials that each run a cell, by their assignment's number."""
        self._helpers: dict[int, tuple[Assignment, RunningTrial]] = {}
        self._listeners = listeners
        self._numbers = itertools.count()
        self._planned: list[Assignment] = []
        self._begun_cells: set[str] = set()
        self._stored_unmasked: set[str] = set()
        self._undrawn: Candidate | None = None
        self._replicas_are_warm = False

    def adopt(self, plan: PackedPlan, states: list[CellState], stored_unmasked: set[str]) -> None:
        """Replace the queue's plan, and work out which cells are now waiting to run.

        `states` says what the store holds for each cell. Cells can share their first phase of training, without masks,
        and `stored_unmasked` has the ids of the phases of that kind that are already stored.
        """
        self.plan = plan
        self._states = states
        self._stored_unmasked = set(stored_unmasked)
        self._planned = assignments_for(plan, states, stored_unmasked)
        # The studies take turns to draw, so that each has as many scores as possible when it does.
        undrawn = [cell.record.candidate for cell in plan.pending_cells if cell.record.candidate]
        self._undrawn = min(undrawn, key=lambda candidate: candidate.number, default=None)
        self._refresh_waiting()

    def drain(self) -> None:
        """Start no more cells, and let the running ones finish."""
        self._planned = []
        self.waiting = []
        self._undrawn = None

    def is_over(self) -> bool:
        """Return whether every cell has ended. Trials that only shared another's evaluation may still be running."""
        return not (self.waiting or self.running or self._undrawn)

    def candidate_to_draw(self, slot_is_free: bool) -> Candidate | None:
        """Return the tuning candidate whose hyperparameters should be sampled before the next `take`, if any.

        Sampling is left until no other cell is ready, so that as many scores as possible can guide it. A candidate may
        be returned even if no slot is free, because a queued trial is what makes an autoscaling cluster grow.
        """
        if self._undrawn is None or self._first_ready() is not None:
            return None
        all_have_started = all(trial.progress.devices for trial in self.running.values())
        most_waiting = len(self.plan.sweep.studies) * (len(self.running) + 1)
        if (slot_is_free or all_have_started) and len(self.waiting) < most_waiting:
            return self._undrawn
        return None

    def needs_scores(self) -> bool:
        """Return whether tuning needs the newest scores now, to sample another candidate or to choose a winner."""
        return self._undrawn is not None or not self.waiting

    def take(self, slot_is_free: bool) -> Assignment | None:
        """Hand out the work for the next trial, or return None if there is nothing to start now.

        The work is the first waiting cell that is ready. If there is none, it may be a share of a running evaluation,
        but only if `slot_is_free`, which means that a trial could start at once.
        """
        ready = self._first_ready()
        if ready is not None:
            return self._begin_cell(ready)
        if slot_is_free:
            owner = most_in_need(self.running.values(), self._replicas_are_warm)
            if owner is not None:
                return self._begin_helper(owner)
        return None

    def report(self, number: int, progress: TrialProgress) -> None:
        """Record the latest progress of the trial with this number, and pass it on to the listeners."""
        helpers = 0
        if number in self.running:
            self.running[number].update(progress)
            helpers = len(self.running[number].helpers)
        self._emit(TrialReported(self._assignment(number), progress, helpers))

    def restarted(self, number: int) -> None:
        """Note that a trial lost a process, and is starting again from what the store holds."""
        self._emit(TrialRestarted(self._assignment(number)))

    def finish(self, number: int, error: str | None) -> None:
        """Note that a trial has ended. `error` says why, if it was abandoned because its processes kept dying."""
        self._replicas_are_warm = error is None
        if number in self._helpers:
            _, owner = self._helpers.pop(number)
            owner.helpers.discard(number)
            owner.wants_help = False
            return
        trial = self.running.pop(number)
        if not trial.ended_early:
            self._emit(CellFinished(trial.assignment, error))
            return
        rung = trial.progress.rung
        self._emit(CandidateStopped(trial.assignment, rung.epoch if rung else None))
        # A stopped candidate returns to the plan if all the rivals that beat it diverge, so it may begin again.
        self._begun_cells.discard(trial.assignment.record.id)
        self._refresh_waiting()

    def awaited_unmasked(self, trial: RunningTrial) -> str | None:
        """Return the id under which a trial will store its first epochs, trained without masks, for others to reuse.

        Returns None if the trial has no such epochs, if they are stored already, or if no waiting cell needs them.
        """
        phase = trial.assignment.unmasked
        if phase is None or phase in self._stored_unmasked:
            return None
        return phase if any(assignment.unmasked == phase for assignment in self.waiting) else None

    def mark_stored(self, unmasked: str) -> None:
        """Note that a first training phase, without masks, is stored, so that the cells which share it can start."""
        self._stored_unmasked.add(unmasked)

    def _refresh_waiting(self) -> None:
        self.waiting = [assignment for assignment in self._planned if assignment.record.id not in self._begun_cells]
        self._emit(PlanChanged(self.plan, self._states, list(self.waiting)))

    def _first_ready(self) -> Assignment | None:
        for assignment in self.waiting:
            if not any(self._must_wait_for(assignment, trial) for trial in self.running.values()):
                return assignment
        return None

    def _must_wait_for(self, assignment: Assignment, trial: RunningTrial) -> bool:
        """Return whether `assignment` must wait for a running trial, because it would repeat some of that trial's work.

        That work may be a training, an evaluation, or a shared first phase of training, without masks.
        """
        if not set(assignment.steps).isdisjoint(trial.assignment.steps):
            return True
        phase = assignment.unmasked
        if phase is None or phase in self._stored_unmasked:
            return False
        return phase == trial.assignment.unmasked and not trial.is_past_unmasked

    def _begin_cell(self, ready: Assignment) -> Assignment:
        self.waiting = [assignment for assignment in self.waiting if assignment is not ready]
        self._begun_cells.add(ready.record.id)
        self._replicas_are_warm = False
        assignment = replace(ready, number=next(self._numbers))
        self.running[assignment.number] = RunningTrial(assignment)
        return assignment

    def _begin_helper(self, owner: RunningTrial) -> Assignment:
        self._replicas_are_warm = False
        own = owner.assignment
        assignment = replace(own, steps=owner.progress.open_steps, number=next(self._numbers), helps=own.number)
        owner.helpers.add(assignment.number)
        self._helpers[assignment.number] = assignment, owner
        return assignment

    def _assignment(self, number: int) -> Assignment:
        if number in self._helpers:
            return self._helpers[number][0]
        return self.running[number].assignment

    def _emit(self, event: Event) -> None:
        for listener in self._listeners:
            listener(event)
