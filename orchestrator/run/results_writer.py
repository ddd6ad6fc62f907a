"""Keeps a running sweep's results.parquet, and its record of failures, up to date."""

import time
from contextlib import suppress

from orchestrator.execute.messages import Assignment
from orchestrator.results.table import write_results
from orchestrator.scheduling.events import CellFinished, Event, PlanChanged, TrialReported
from orchestrator.store.claims import Claim
from orchestrator.store.errors import StoreError
from orchestrator.store.states import CellState, read_states
from orchestrator.store.steps import Store

REWRITE_SECONDS = 60  # results.parquet is rewritten at most this often during a run


class ResultsWriter:
    """Listens to the trial queue, rewrites results.parquet as cells finish, and records the trials that were abandoned.

    `claim` is this run's lock on the sweep. Once it has expired, the results belong to another run.
    """

    def __init__(self, store: Store, claim: Claim) -> None:
        self._store = store
        self._claim = claim
        self._failures: dict[str, str] = {}
        self._last_written = time.monotonic()

    def __call__(self, event: Event) -> None:
        match event:
            case PlanChanged(plan=plan):
                self._sweep = plan.sweep
            case TrialReported(assignment, progress) if assignment.helps is None:
                self._failures |= progress.failures
            case CellFinished(assignment, error):
                with suppress(StoreError):  # the end of the run writes the results again, and reports what fails then
                    if error:
                        self._record_abandoned(assignment, error)
                    self._rewrite_if_due()

    def final_states(self) -> list[CellState]:
        """Return every cell's state from the store, adding failures that trials reported but could not save there."""
        states = read_states(self._store, self._sweep.cells)
        for state in states:
            reported = {step: self._failures[step] for step in state.missing if step in self._failures}
            state.failures = reported | state.failures
        return states

    def _record_abandoned(self, assignment: Assignment, error: str) -> None:
        self._failures |= dict.fromkeys(assignment.steps, error)
        (state,) = read_states(self._store, [assignment.record])
        for step in state.missing:
            if step in assignment.steps:
                self._store.fail(step, error, {})

    def _rewrite_if_due(self) -> None:
        if time.monotonic() - self._last_written > REWRITE_SECONDS and not self._claim.lapsed:
            write_results(self._store, self._sweep, read_states(self._store, self._sweep.cells))
            self._last_written = time.monotonic()
