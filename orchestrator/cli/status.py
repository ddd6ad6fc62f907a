"""The `masksweep status` command, which shows how far each cell of a sweep has got."""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator import DEFAULT_STORE
from orchestrator.cli.arguments import File, Overrides, StoreLocation, open_sweep, read_sweep
from orchestrator.console.terminal import Terminal, count
from orchestrator.sweep.document import Document, shipped_sweeps

if TYPE_CHECKING:
    from orchestrator.store.states import CellState
    from orchestrator.store.steps import Store


def status(file: File, overrides: Overrides = None, store: StoreLocation = DEFAULT_STORE) -> None:
    """Show how far each cell of a sweep has got.

    A cell is done, running, stalled, failed, stopped by tuning, waiting or not applicable. The cause of any problem is
    shown beside it.
    """
    from orchestrator.store.steps import Store
    from orchestrator.tuning.summary import study_summaries

    terminal = Terminal()
    stored_names = Store(store).sweep_names()
    is_shipped = file in shipped_sweeps() and (bool(overrides) or file not in stored_names)
    is_file = Path(file).expanduser().is_file() or is_shipped
    if is_file and Document.read(file, overrides or []).name not in stored_names:
        _show_sweep_never_run(terminal, read_sweep(file, overrides), Store(store))
        return
    opened = open_sweep(file, overrides, store)
    _show_cells(terminal, opened.states)
    for study in study_summaries(opened.sweep, opened.states):
        if study.failure:
            terminal.warn(study.failure)


def _show_sweep_never_run(terminal: Terminal, document: Document, store: "Store") -> None:
    """Plan a sweep that has not been run, and show its cells. Other sweeps may have done some of their work."""
    from orchestrator.planner import make_plan
    from orchestrator.store.states import read_states
    from orchestrator.sweep.grid import expand

    cells = make_plan(expand(document, store)).cells
    # A cell whose data or weights are not on this machine has no step ids yet.
    records = [replace(cell.record(), pending=not cell.record().step_ids and cell.has_work) for cell in cells]
    _show_cells(terminal, read_states(store, records))
    terminal.say(f"'{document.name}' has not been run in the store {store}. Run it, or pass --store.")


def _status_and_cause(state: "CellState") -> tuple[str, str]:
    from orchestrator.store.states import FAILED, NOT_APPLICABLE, STOPPED

    if state.record.not_applicable:
        return NOT_APPLICABLE, state.record.not_applicable
    if state.stall:
        return "stalled", state.stall
    if state.status in (FAILED, STOPPED):
        return state.status, state.cause
    return state.status, f"it {state.flaw}" if state.flaw else ""


def _show_cells(terminal: Terminal, states: list["CellState"]) -> None:
    rows = []
    totals = Counter[str]()
    for state in states:
        record = state.record
        status, cause = _status_and_cause(state)
        steps = "" if record.pending or record.stop else f"{len(state.manifests)}/{len(record.step_ids)}"
        rows.append([record.label, status, steps, cause])
        totals[status] += 1
    has_causes = any(cause for *_, cause in rows)
    terminal.table(["cell", "status", "steps", "cause" if has_causes else ""], rows)
    summary = ", ".join(f"{number:,} {status}" for status, number in totals.items())
    terminal.say(f"\n{count(len(states), 'cell')}: {summary}.")
