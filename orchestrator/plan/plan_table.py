"""Prints the output of `masksweep plan`: a table of every step, and what the sweep will cost."""

from collections import Counter
from dataclasses import replace

from orchestrator.console.terminal import Terminal, amount, count, duration, size
from orchestrator.plan.cost_estimates import Stopwatch, disk_bytes
from orchestrator.plan.steps import Cell, EvaluationStep, Plan, TrainingStep
from orchestrator.store.states import DONE, NOT_APPLICABLE, STOPPED, CellState, read_states
from orchestrator.store.steps import Store
from orchestrator.store.sweep_map import CellNames, ModelFacts

TO_DO = "to do"
LATER = "later"  # it waits for a hyperparameter study
UNRESOLVED = "unresolved"  # its data or weights are not here yet
_STATUSES = (DONE, TO_DO, LATER, STOPPED, UNRESOLVED, NOT_APPLICABLE)


def show_plan(terminal: Terminal, plan: Plan, store: Store, stopwatch: Stopwatch | None = None) -> None:
    """Print the status and cost of each training and evaluation, the data and models, and the totals.

    With a `Stopwatch`, measured times are shown too.
    """
    states = read_states(store, plan.sweep_map(store).cells)
    stored_unmasked = set(store.manifests({state.record.unmasked for state in states if state.record.unmasked}))
    table = _StepTable(plan, stored_unmasked, stopwatch)
    for cell, state in zip(plan.cells, states, strict=True):
        table.add_cell(cell, state)
    terminal.table(["cell", "step", "status", "id", "forward passes", "time" if stopwatch else ""], table.rows)
    terminal.say()

    for line in plan.data_lines:
        terminal.say(line)
    for note in plan.notes:
        terminal.say(f"Note: {note}")
    records = [state.record for state in states if state.record.facts]
    for line in dict.fromkeys(_model_line(record.names, record.facts) for record in records):
        terminal.say(line)
    _show_totals(terminal, plan, table)
    if stopwatch:
        _show_time(terminal, stopwatch, table.seconds)
    for missing in plan.missing:
        if missing.fetchable:
            terminal.say(missing)
        else:
            terminal.error(missing)


class _StepTable:
    """The rows that `masksweep plan` prints, one per training or evaluation, with totals that count each only once."""

    def __init__(self, plan: Plan, stored_unmasked: set[str], stopwatch: Stopwatch | None) -> None:
        self.rows: list[list[str]] = []
        self.statuses = Counter[str]()
        self.passes = 0.0
        self.disk_bytes = 0.0
        self.seconds = 0.0
        self._stopwatch = stopwatch
        self._inputs_are_here = not plan.missing
        self._counted_steps: set[str] = set()
        self._counted_unmasked = set(stored_unmasked)

    def add_cell(self, cell: Cell, state: CellState) -> None:
        if cell.training:
            self._add_training(cell, cell.training, state)
        for step in cell.evaluations:
            self._add_step(cell, step.label, step, state)

    def _add_training(self, cell: Cell, step: TrainingStep, state: CellState) -> None:
        """Add a training's row to the table.

        Trainings can share their first phase, without masks. Its cost is counted only in the first of their rows.
        """
        title = "training"
        will_run = step.id in state.missing and step.id not in self._counted_steps
        unmasked = step.unmasked
        if will_run and unmasked and unmasked.id and step.passes is not None:
            if unmasked.id in self._counted_unmasked:
                title = "training, from a shared unmasked phase"
                step = replace(step, passes=step.passes - unmasked.passes)
            else:
                self._counted_unmasked.add(unmasked.id)
                self.disk_bytes += disk_bytes(cell, step)  # the phase's weights are stored too
        self._add_step(cell, title, step, state)

    def _add_step(self, cell: Cell, title: str, step: TrainingStep | EvaluationStep, state: CellState) -> None:
        status = _status(step, state)
        time = ""
        if step.id not in self._counted_steps:
            time = self._count(cell, step, status)
        cost = amount(step.passes) if step.passes is not None else ""
        self.rows.append([cell.label, title, status, (step.id or "")[:10], step.not_applicable or cost, time])

    def _count(self, cell: Cell, step: TrainingStep | EvaluationStep, status: str) -> str:
        """Add a training or an evaluation to the totals, and return its time as text if times are being measured."""
        if step.id is not None:
            self._counted_steps.add(step.id)
        self.statuses[status] += 1
        if status in (TO_DO, UNRESOLVED, LATER) and step.passes is not None:
            self.passes += step.passes
            self.disk_bytes += disk_bytes(cell, step)
        can_be_timed = status == TO_DO or (status == LATER and self._inputs_are_here)
        if not (self._stopwatch and can_be_timed):
            return ""
        seconds = self._stopwatch.seconds(cell, step)
        self.seconds += seconds
        return duration(seconds)


def _status(step: TrainingStep | EvaluationStep, state: CellState) -> str:
    if step.not_applicable:
        return NOT_APPLICABLE
    if state.record.pending:
        return LATER
    if state.record.stop:
        return STOPPED
    if step.id is None:
        return UNRESOLVED
    return DONE if step.id in state.manifests else TO_DO


def _show_totals(terminal: Terminal, plan: Plan, table: _StepTable) -> None:
    trainings = {
        cell.training.id or cell.id for cell in plan.cells if cell.training and not cell.training.not_applicable
    }
    steps = ", ".join(f"{table.statuses[status]:,} {status}" for status in _STATUSES if table.statuses[status])
    terminal.say(
        f"{plan.grid.name}: {count(len(plan.cells), 'cell')}, {count(len(trainings), 'training')}. Steps: {steps}."
    )
    if not table.passes:
        return
    heading = "Cost for the steps whose data is here" if table.statuses[UNRESOLVED] else "Cost"
    terminal.say(
        f"{heading}: at most {amount(table.passes)} forward passes (a backward pass counts as two), about "
        f"{size(table.disk_bytes)} of disk."
    )
    if any(study.rungs for study in plan.studies.values()):
        terminal.say("That is with every candidate trained to the end. ASHA stops most of them early.")


def _show_time(terminal: Terminal, stopwatch: Stopwatch, seconds: float) -> None:
    terminal.say(
        f"Measured: about {duration(seconds)} ({seconds / 3600:.3g} hours) of compute on {stopwatch}, if "
        "half of the images are certified."
    )
    rate = stopwatch.slowest_decoding()
    if not rate:
        return
    text = f"That includes decoding, at {rate:,.0f} images per second or more on {stopwatch.workers}."
    if stopwatch.waits_for_decoding:
        text += " That is slower than the model: raise resources.cpus_per_replica, or store smaller images."
    terminal.say(text)


def _model_line(names: CellNames, facts: ModelFacts) -> str:
    """Describe a model's architecture and preprocessing in one line."""
    mean = "/".join(f"{value:g}" for value in facts["mean"])
    std = "/".join(f"{value:g}" for value in facts["std"])
    arch = f"{facts['arch']}.{facts['tag']}" if facts["tag"] else facts["arch"]
    geometry = f"{facts['image_size']}, crop {facts['crop']:.3g}, {facts['interpolation']}"
    if facts["resize"] == "squash":
        geometry += ", squashed"
    if "channels" in facts:
        geometry += f", {facts['channels']}"
    return f"Model {names['model']}: {arch}, {geometry}, mean {mean}, std {std}"
