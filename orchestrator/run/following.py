"""Follows a run's trials, for the terminal, for results.parquet and for MLflow."""

import time
from contextlib import suppress
from dataclasses import replace

from orchestrator.console.progress import CellProgress
from orchestrator.console.terminal import Terminal, count, duration
from orchestrator.execute.messages import Stage, TrialProgress
from orchestrator.plan.packed import PackedPlan
from orchestrator.results.table import write_results
from orchestrator.results.tracking.background import BackgroundMirror
from orchestrator.run.work import CellToRun, pending_cells
from orchestrator.store.claims import Claim
from orchestrator.store.errors import StoreError
from orchestrator.store.states import CellState, read_states
from orchestrator.store.steps import Store

RESULTS_SECONDS = 60  # results.parquet follows a running sweep, at most this often


class Follower:
    """It goes by the cells' ids."""

    def __init__(self, store: Store, claim: Claim, mirror: BackgroundMirror, terminal: Terminal) -> None:
        self.store, self.claim = store, claim
        self.mirror, self.terminal, self.bars = mirror, terminal, CellProgress(terminal)
        self.unsaved: dict[str, str] = {}
        """The labels of the cells whose latest work is not known to be in the store."""
        self._failures: dict[str, str] = {}
        self._started: dict[str, float] = {}
        self._points: dict[str, int] = {}
        self._stalls: dict[tuple[str, bool], str | None] = {}
        self._said: set[str] = set()
        self._passes_left: dict[str, float] = {}
        self._passes_done, self._moving = 0.0, set[str]()
        self._finished, self._results_written = 0, time.monotonic()

    def expect(self, plan: PackedPlan, waiting: list[CellToRun]) -> None:
        """At the start, and whenever a search has changed the plan."""
        self.sweep, pending = plan.sweep, pending_cells(plan)
        self._passes_left |= {cell.record.id: cell.passes for cell in waiting}
        self._pending_cells = len(pending)
        self._pending_passes = sum(sum(cell.passes.values()) for cell in pending)

    def progress(self, cell: CellToRun, progress: TrialProgress, helpers: int) -> None:
        key, label = cell.record.id, cell.record.label
        self._failures |= progress.failures
        if progress.working or progress.unsaved:
            self.unsaved[key] = label
        elif progress.stage == Stage.STOPPED:
            self.unsaved.pop(key, None)
        self._started.setdefault(key, time.monotonic())
        self._tell(cell, progress, of_a_helper=False)
        done = _passes_done(cell, progress)
        self.bars.update(label, _doing(progress, helpers), min(done / max(cell.passes, 1), 1))
        self._count(key, max(cell.passes - done, 0))
        if self._points.get(key) != len(progress.curve):
            self._points[key] = len(progress.curve)
            self.mirror.update(replace(cell.state, claimed=True, started=True), progress.curve)

    def helper_progress(self, cell: CellToRun, progress: TrialProgress) -> None:
        self._tell(cell, progress, of_a_helper=True)

    def _tell(self, cell: CellToRun, progress: TrialProgress, of_a_helper: bool) -> None:
        if progress.outage:
            self.store.files.patience.on_wait(progress.outage)
        if progress.stall and not self._stalls.get((cell.record.id, of_a_helper)):
            who = f"{'a helper of ' * of_a_helper}{cell.record.label}"
            self.terminal.warn(f"{who} has stalled: {progress.stall}. It goes on waiting; Ctrl-C stops the run.")
        self._stalls[cell.record.id, of_a_helper] = progress.stall
        for device in sorted(set(progress.devices) - self._said):
            self.terminal.say(f"Running on {device}.")
        for note in sorted(set(progress.notes) - self._said):
            self.terminal.warn(note)
        self._said.update(progress.devices, progress.notes)

    def _count(self, key: str, left: float) -> None:
        """A cell's first sign of work may be a jump to its checkpoint, which is no measure of speed."""
        before = self._passes_left[key]
        self._passes_left[key] = left = min(left, before)
        if key in self._moving:
            self._passes_done += before - left
        elif left < before:
            self._moving.add(key)
        if len(self._passes_left) + self._finished + self._pending_cells > 1:
            passes_left = sum(self._passes_left.values()) + self._pending_passes
            may_shrink = any(search.rungs for search in self.sweep.searches.values()) and self._pending_cells > 0
            self.bars.update_sweep(self._passes_done, passes_left, may_shrink)

    def retrying(self, cell: CellToRun, of_a_helper: bool) -> None:
        remedy = "Its chunk is done again." if of_a_helper else "Resuming from the last checkpoint."
        who = f"{'a helper of ' * of_a_helper}{cell.record.label}"
        self.terminal.warn(f"{who}: a process or node died or stopped answering. {remedy}")

    def finished(self, cell: CellToRun, given_up: str | None) -> None:
        record, own = cell.record, cell.assignment.steps
        self._failures |= dict.fromkeys(own, given_up) if given_up else {}
        with suppress(StoreError):
            for step in set(own).intersection(read_states(self.store, [record])[0].missing) if given_up else ():
                self.store.fail(step, given_up or "", {})
            self.mirror.update(read_states(self.store, [record])[0])
            if time.monotonic() - self._results_written > RESULTS_SECONDS and not self.claim.lapsed:
                write_results(self.store, self.sweep, read_states(self.store, self.sweep.cells))
                self._results_written = time.monotonic()
        seconds = time.monotonic() - self._started.get(record.id, time.monotonic())
        if succeeded := self._failures.keys().isdisjoint(own):
            self._passes_done += self._passes_left[record.id]
        self._ended(cell, f"done in {duration(seconds)}" if succeeded else "failed")

    def stopped(self, cell: CellToRun, why: str) -> None:
        """Of a candidate, once the plan has its stop."""
        with suppress(StoreError):
            for state in read_states(self.store, [one for one in self.sweep.cells if one.id == cell.record.id]):
                self.mirror.update(state)
        self._ended(cell, f"stopped {why}")

    def _ended(self, cell: CellToRun, outcome: str) -> None:
        self.bars.remove(cell.record.label)
        self.unsaved.pop(cell.record.id, None)
        self._passes_left.pop(cell.record.id, None)
        self._finished += 1
        cells = self._finished + len(self._passes_left) + self._pending_cells
        self.terminal.say(f"[{self._finished}/{cells}] {cell.record.label}: {outcome}")

    def final_states(self) -> list[CellState]:
        """With the failures that were heard of but that the store could not take."""
        states = read_states(self.store, self.sweep.cells)
        for state in states:
            heard = {step: self._failures[step] for step in state.missing if step in self._failures}
            state.failures = heard | state.failures
        return states


def _doing(progress: TrialProgress, helpers: int) -> str:
    if progress.stall:
        return "stalled"
    if progress.stage == Stage.WAITING:
        return f"waiting for {progress.waiting_for}"
    if progress.stage == Stage.TRAINING and progress.curve:
        point = progress.curve[-1]
        return f"training, epoch {int(point['epoch']) + 1}" + (f", loss {point['loss']:.3g}" if point["loss"] else "")
    return progress.stage + (f" with {count(helpers, 'helper')}" if helpers else "")


def _passes_done(cell: CellToRun, progress: TrialProgress) -> float:
    training, evaluation = cell.training_passes, cell.evaluation_passes
    done = {Stage.TRAINING: progress.share * training, Stage.EVALUATING: training + progress.share * evaluation}
    return max(done.get(progress.stage, 0) - cell.inherited_passes, 0)
