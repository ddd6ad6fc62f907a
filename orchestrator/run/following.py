"""Follows a run's trials, for the terminal, for results.parquet and for MLflow."""

import time
from contextlib import suppress
from dataclasses import replace

from orchestrator.console.progress import CellProgress
from orchestrator.console.terminal import Terminal, duration
from orchestrator.execute.messages import Stage, TrialProgress
from orchestrator.results.background import BackgroundMirror
from orchestrator.results.table import write_results
from orchestrator.run.preparing import CellToRun
from orchestrator.store.claims import Claim
from orchestrator.store.files import StoreError
from orchestrator.store.states import CellState, read_states
from orchestrator.store.steps import Store
from orchestrator.store.sweep_map import SweepMap

RESULTS_SECONDS = 60  # results.parquet follows a running sweep, at most this often


class Follower:
    """A `Listener`."""

    def __init__(
        self,
        cells: list[CellToRun],
        sweep: SweepMap,
        store: Store,
        claim: Claim,
        mirror: BackgroundMirror,
        terminal: Terminal,
    ) -> None:
        self.cells, self.sweep, self.store, self.claim = cells, sweep, store, claim
        self.mirror, self.terminal, self.bars = mirror, terminal, CellProgress(terminal)
        self.unsaved: dict[int, str] = {}
        """The labels of the cells whose latest work is not known to be in the store."""
        self._failures: dict[str, str] = {}
        self._started: dict[int, float] = {}
        self._points: dict[int, int] = {}
        self._stalls: dict[int, str | None] = {}
        self._said: set[str] = set()
        self._finished, self._results_written = 0, time.monotonic()

    def progress(self, number: int, progress: TrialProgress) -> None:
        cell, label = self.cells[number], self.cells[number].state.record.label
        self._started.setdefault(number, time.monotonic())
        self._failures |= progress.failures
        if progress.working or progress.unsaved:
            self.unsaved[number] = label
        elif progress.stage == Stage.STOPPED:
            self.unsaved.pop(number, None)
        if progress.stall and not self._stalls.get(number):
            self.terminal.warn(f"{label} has stalled: {progress.stall}. It goes on waiting; Ctrl-C stops the run.")
        self._stalls[number] = progress.stall
        stage = f"waiting for {progress.waiting_for}" if progress.stage == Stage.WAITING else progress.stage
        self.bars.update(label, "stalled" if progress.stall else stage, _share_done(cell, progress))
        for device in sorted(set(progress.devices) - self._said):
            self.terminal.say(f"Running on {device}.")
        for note in sorted(set(progress.notes) - self._said):
            self.terminal.warn(note)
        self._said.update(progress.devices, progress.notes)
        if self._points.get(number) != len(progress.curve):
            self._points[number] = len(progress.curve)
            self.mirror.update(replace(cell.state, claimed=True, started=True), progress.curve)

    def retrying(self, number: int) -> None:
        label = self.cells[number].state.record.label
        self.terminal.warn(f"{label}: a process or node died or stopped answering. Resuming from the last checkpoint.")

    def finished(self, number: int, given_up: str | None) -> None:
        record, own = self.cells[number].state.record, self.cells[number].assignment.steps
        self.bars.remove(record.label)
        self._finished += 1
        self.unsaved.pop(number, None)
        self._failures |= dict.fromkeys(own, given_up) if given_up else {}
        with suppress(StoreError):
            for step in set(own).intersection(read_states(self.store, [record])[0].missing) if given_up else ():
                self.store.fail(step, given_up or "", {})
            self.mirror.update(read_states(self.store, [record])[0])
            if time.monotonic() - self._results_written > RESULTS_SECONDS and not self.claim.lapsed:
                write_results(self.store, self.sweep, read_states(self.store, self.sweep.cells))
                self._results_written = time.monotonic()
        seconds = time.monotonic() - self._started.get(number, time.monotonic())
        outcome = f"done in {duration(seconds)}" if self._failures.keys().isdisjoint(own) else "failed"
        self.terminal.say(f"[{self._finished}/{len(self.cells)}] {record.label}: {outcome}")

    def final_states(self) -> list[CellState]:
        """With the failures that were heard of but that the store could not take."""
        states = read_states(self.store, self.sweep.cells)
        for state in states:
            heard = {step: self._failures[step] for step in state.missing if step in self._failures}
            state.failures = heard | state.failures
        return states


def _share_done(cell: CellToRun, progress: TrialProgress) -> float:
    training, evaluation = cell.training_passes, cell.evaluation_passes
    done = {Stage.TRAINING: progress.share * training, Stage.EVALUATING: training + progress.share * evaluation}
    return min(done.get(progress.stage, 0) / max(training + evaluation, 1), 1)
