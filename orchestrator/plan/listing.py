"""What `masksweep plan` prints."""

from dataclasses import replace
from typing import Any

from orchestrator.console.terminal import Terminal, amount, count, duration, size
from orchestrator.plan.estimating import Stopwatch, disk_bytes
from orchestrator.plan.steps import EvaluationStep, Plan, TrainingStep
from orchestrator.store.states import STOPPED, CellState, read_states
from orchestrator.store.steps import Store
from orchestrator.store.sweep_map import CellNames, ModelFacts

LATER = "later"  # it waits for a search


def _status(step: TrainingStep | EvaluationStep, state: CellState) -> str:
    if step.not_applicable:
        return "not applicable"
    if state.record.stop or state.record.pending:
        return LATER if state.record.pending else STOPPED
    return "done" if step.id in state.manifests else "to do" if step.id else "unresolved"


def show_plan(terminal: Terminal, plan: Plan, store: Store, stopwatch: Stopwatch | None = None) -> None:
    states = read_states(store, plan.sweep_map(store).cells)
    rows, seen = [], set[str | None]()
    shared = set(store.manifests({state.record.unmasked for state in states if state.record.unmasked}))
    passes = disk = seconds = 0.0
    counts = dict.fromkeys(("done", "to do", LATER, STOPPED, "unresolved", "not applicable"), 0)
    for cell, state in zip(plan.cells, states, strict=True):
        steps: list[tuple[str, Any]] = [("training", cell.training)] if cell.training else []
        unmasked = (
            cell.training.unmasked if cell.training and state.record.training in set(state.missing) - seen else None
        )
        inherited = unmasked.passes if unmasked and unmasked.id in shared else 0
        if unmasked and not inherited:
            disk += disk_bytes(cell, steps[0][1])
            shared.add(unmasked.id or "")
        for title, step in steps + [(step.label, step) for step in cell.evaluations]:
            reason, status = step.not_applicable, _status(step, state)
            if inherited and step is steps[0][1]:
                title, step = "training, from a shared unmasked phase", replace(step, passes=step.passes - inherited)
            cost = reason or (amount(step.passes) if step.passes is not None else "")
            time = ""
            if step.id is None or step.id not in seen:
                seen.add(step.id)
                counts[status] += 1
                if status in ("to do", "unresolved", LATER) and step.passes is not None:
                    passes, disk = passes + step.passes, disk + disk_bytes(cell, step)
                if stopwatch and (status == "to do" or (status == LATER and not plan.missing)):
                    seconds += (estimate := stopwatch.seconds(cell, step))
                    time = duration(estimate)
            rows.append([cell.label, title, status, (step.id or "")[:10], cost, time])
    terminal.table(["cell", "step", "status", "id", "passes", "time" if stopwatch else ""], rows)
    terminal.say()
    for line in plan.data_lines:
        terminal.say(line)
    for note in plan.notes:
        terminal.say(f"Note: {note}")
    for line in dict.fromkeys(_model_line(s.record.names, s.record.facts) for s in states if s.record.facts):
        terminal.say(line)
    trainings = len(
        {cell.training.id or cell.id for cell in plan.cells if cell.training and not cell.training.not_applicable}
    )
    tally = ", ".join(f"{number:,} {status}" for status, number in counts.items() if number)
    terminal.say(f"{plan.grid.name}: {count(len(plan.cells), 'cell')}, {count(trainings, 'training')}. Steps: {tally}.")
    if passes:
        partial = " for the steps whose data is here" if counts["unresolved"] else ""
        terminal.say(
            f"Cost{partial}: at most {amount(passes)} forward passes (a backward pass counts as two), about "
            f"{size(disk)} of disk."
        )
    if passes and any(search.rungs for search in plan.searches.values()):
        terminal.say("That is with every candidate trained to the end. ASHA stops most of them early.")
    if stopwatch:
        terminal.say(
            f"Measured: about {duration(seconds)} ({seconds / 3600:.3g} hours) of compute on {stopwatch}, if "
            "half of the images certify."
        )
        if rate := stopwatch.slowest_decoding():
            limit = " That is slower than the model: raise resources.cpus_per_replica, or store smaller images."
            terminal.say(
                f"That includes decoding, at {rate:,.0f} images a second or more on {stopwatch.workers}."
                + limit * stopwatch.waits_for_decoding
            )
    for missing in plan.missing:
        (terminal.say if missing.fetchable else terminal.error)(missing)


def _model_line(names: CellNames, facts: ModelFacts) -> str:
    mean, std = ("/".join(f"{value:g}" for value in values) for values in (facts["mean"], facts["std"]))
    arch = f"{facts['arch']}.{facts['tag']}" if facts["tag"] else facts["arch"]
    geometry = f"{facts['image_size']}, crop {facts['crop']:.3g}, {facts['interpolation']}"
    if facts["resize"] == "squash":
        geometry += ", squashed"
    if "channels" in facts:
        geometry += f", {facts['channels']}"
    return f"Model {names['model']}: {arch}, {geometry}, mean {mean}, std {std}"
