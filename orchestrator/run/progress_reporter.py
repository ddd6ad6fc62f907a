"""Shows a run's progress in the terminal."""

import math
import time
from collections.abc import Callable

from orchestrator.console.progress import ProgressBars
from orchestrator.console.terminal import Terminal, count, duration
from orchestrator.execute.messages import Assignment, Stage, TrialProgress
from orchestrator.plan.packed_plan import PackedPlan
from orchestrator.scheduling.events import (
    CandidateStopped,
    CellFinished,
    Event,
    PlanChanged,
    TrialReported,
    TrialRestarted,
)


class ProgressReporter:
    """Listens to the trial queue, and shows a bar for each running cell, the time left, warnings and each cell's end.

    `on_outage` is called with the cause whenever a trial reports that it is waiting for the store.
    """

    def __init__(self, terminal: Terminal, on_outage: Callable[[str], None]) -> None:
        self.bars = ProgressBars(terminal)
        self.unsaved: dict[str, str] = {}
        """The labels of the cells whose latest work is not known to be in the store, by cell id."""
        self._terminal = terminal
        self._on_outage = on_outage
        self._already_shown: set[str] = set()
        self._stalled: set[str] = set()
        self._failed_steps: set[str] = set()
        self._start_times: dict[str, float] = {}
        self._work = _WorkCounter()

    def __call__(self, event: Event) -> None:
        match event:
            case PlanChanged(plan=plan, waiting=waiting):
                self.show_notes(plan)
                self._work.expect(plan, waiting)
            case TrialReported(assignment, progress, helpers):
                self._show_warnings(assignment, progress)
                if assignment.helps is None:
                    self._show_progress(assignment, progress, helpers)
            case TrialRestarted(assignment):
                remedy = "Resuming from the last checkpoint." if assignment.helps is None else "Its chunk is redone."
                self._terminal.warn(f"{_name(assignment)}: a process or node died or stopped answering. {remedy}")
            case CellFinished(assignment, error):
                self._show_finish(assignment, error)
            case CandidateStopped(assignment, epoch):
                reason = "as its loss diverged" if epoch is None else f"after epoch {epoch}"
                self._show_end(assignment, f"stopped {reason}", succeeded=False)

    def show_notes(self, plan: PackedPlan) -> None:
        """Print the messages that planning has for the user, except those that have been printed before."""
        for note in self._not_yet_shown(plan.notes):
            self._terminal.say(note)

    def _not_yet_shown(self, lines: list[str]) -> list[str]:
        new = [line for line in dict.fromkeys(lines) if line not in self._already_shown]
        self._already_shown.update(new)
        return new

    def _show_warnings(self, assignment: Assignment, progress: TrialProgress) -> None:
        if progress.outage:
            self._on_outage(progress.outage)
        name = _name(assignment)
        if not progress.stall:
            self._stalled.discard(name)
        elif name not in self._stalled:
            self._stalled.add(name)
            self._terminal.warn(f"{name} has stalled: {progress.stall}. The run keeps waiting; Ctrl-C stops it.")
        for device in self._not_yet_shown(sorted(progress.devices)):
            self._terminal.say(f"Running on {device}.")
        for note in self._not_yet_shown(sorted(progress.notes)):
            self._terminal.warn(note)

    def _show_progress(self, assignment: Assignment, progress: TrialProgress, helpers: int) -> None:
        record = assignment.record
        self._failed_steps.update(progress.failures)
        self._start_times.setdefault(record.id, time.monotonic())
        if progress.working or progress.unsaved:
            self.unsaved[record.id] = record.label
        elif progress.stage == Stage.STOPPED:
            self.unsaved.pop(record.id, None)

        done = _passes_done(assignment, progress)
        self.bars.update(record.label, _activity(progress, helpers), min(done / max(assignment.passes, 1), 1))
        self._work.update(record.id, passes_left=max(assignment.passes - done, 0))
        if self._work.cells > 1:
            self.bars.update_sweep(self._work.passes_done, self._work.passes_left, self._work.may_shrink)

    def _show_finish(self, assignment: Assignment, error: str | None) -> None:
        if error or not self._failed_steps.isdisjoint(assignment.steps):
            self._show_end(assignment, "failed", succeeded=False)
            return
        now = time.monotonic()
        seconds = now - self._start_times.get(assignment.record.id, now)
        self._show_end(assignment, f"done in {duration(seconds)}", succeeded=True)

    def _show_end(self, assignment: Assignment, outcome: str, succeeded: bool) -> None:
        record = assignment.record
        self.bars.remove(record.label)
        self.unsaved.pop(record.id, None)
        self._work.end(record.id, succeeded)
        self._terminal.say(f"[{self._work.cells_ended}/{self._work.cells}] {record.label}: {outcome}")


class _WorkCounter:
    """Counts the cells and the forward passes that a run has done and has left, to estimate its remaining time."""

    def __init__(self) -> None:
        self.passes_done = 0.0
        self.cells_ended = 0
        self.may_shrink = False
        """Whether some of the passes that are left belong to candidates that may be stopped early."""
        self._left_by_cell: dict[str, float] = {}
        self._advancing: set[str] = set()
        self._pending_cells = 0
        self._pending_passes = 0.0

    @property
    def cells(self) -> int:
        return self.cells_ended + len(self._left_by_cell) + self._pending_cells

    @property
    def passes_left(self) -> float:
        return sum(self._left_by_cell.values()) + self._pending_passes

    def expect(self, plan: PackedPlan, waiting: list[Assignment]) -> None:
        pending = plan.pending_cells
        self._left_by_cell |= {assignment.record.id: assignment.passes for assignment in waiting}
        self._pending_cells = len(pending)
        self._pending_passes = sum(cell.total_passes for cell in pending)
        self.may_shrink = bool(pending) and any(study.rungs for study in plan.sweep.studies.values())

    def update(self, cell_id: str, passes_left: float) -> None:
        advance = self._left_by_cell[cell_id] - passes_left
        if advance <= 0:
            return
        self._left_by_cell[cell_id] = passes_left
        # A cell's first advance may be a jump to its checkpoint, which says nothing about its speed.
        if cell_id in self._advancing:
            self.passes_done += advance
        self._advancing.add(cell_id)

    def end(self, cell_id: str, succeeded: bool) -> None:
        passes_left = self._left_by_cell.pop(cell_id, 0)
        if succeeded:
            self.passes_done += passes_left
        self.cells_ended += 1


def _name(assignment: Assignment) -> str:
    label = assignment.record.label
    return label if assignment.helps is None else f"a helper of {label}"


def _activity(progress: TrialProgress, helpers: int) -> str:
    """Say in a few words what a trial is doing, for its progress bar."""
    if progress.stall:
        return "stalled"
    if progress.stage == Stage.WAITING:
        return f"waiting for {progress.waiting_for}"
    if progress.stage == Stage.TRAINING and progress.curve:
        point = progress.curve[-1]
        text = f"training, epoch {math.ceil(point['epoch'])}"
        if point["loss"]:
            text += f", loss {point['loss']:.3g}"
        return text
    if helpers:
        return f"{progress.stage} with {count(helpers, 'helper')}"
    return progress.stage


def _passes_done(assignment: Assignment, progress: TrialProgress) -> float:
    if progress.stage == Stage.TRAINING:
        done = progress.share * assignment.training_passes
    elif progress.stage == Stage.EVALUATING:
        done = assignment.training_passes + progress.share * assignment.evaluation_passes
    else:
        return 0
    return max(done - assignment.inherited_passes, 0)
