"""`masksweep status`"""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator.cli.arguments import STORE, File, Overrides, StoreAt, open_sweep, read_sweep
from orchestrator.console.terminal import Terminal, count
from orchestrator.sweep.document import Document, shipped_sweeps

if TYPE_CHECKING:
    from orchestrator.store.states import CellState
    from orchestrator.store.steps import Store


def status(file: File, overrides: Overrides = None, store: StoreAt = STORE) -> None:
    """Show each cell as done, running, failed (with the cause), stopped or waiting."""
    from orchestrator.results.searches import search_results
    from orchestrator.store.steps import Store

    known = Store(store).sweep_names()
    is_file = Path(file).expanduser().is_file() or (file in shipped_sweeps() and (overrides or file not in known))
    if is_file and Document.read(file, overrides or []).name not in known:
        _show_planned(Terminal(), read_sweep(file, overrides), Store(store))
    else:
        opened, terminal = open_sweep(file, overrides, store), Terminal()
        _show(terminal, opened.states)
        for search in search_results(opened.sweep, opened.states):
            if search.failure:
                terminal.warn(search.failure)


def _show_planned(terminal: Terminal, document: Document, store: "Store") -> None:
    from orchestrator.plan.planner import make_plan
    from orchestrator.store.states import read_states
    from orchestrator.sweep.grid import expand

    cells = make_plan(expand(document, store)).cells
    # A cell whose inputs are not here has no step ids yet.
    records = [replace(cell.record(), pending=not cell.record().step_ids and cell.has_work) for cell in cells]
    _show(terminal, read_states(store, records))
    terminal.say(f"'{document.name}' has not been run in the store {store}. Run it, or pass --store.")


def _show(terminal: Terminal, states: list["CellState"]) -> None:
    from orchestrator.store.states import FAILED, NOT_APPLICABLE, STOPPED

    rows = []
    for state in states:
        steps = f"{len(state.manifests)}/{len(state.record.step_ids)}" * (
            not state.record.pending and not state.record.stop
        )
        status, cause = ("stalled", state.stall) if state.stall else (state.status, state.cause)
        if state.record.not_applicable:
            status, cause = NOT_APPLICABLE, state.record.not_applicable
        if status not in (FAILED, NOT_APPLICABLE, STOPPED, "stalled"):
            cause = f"it {state.flaw}" if state.flaw else ""
        rows.append([state.record.label, status, steps, cause or ""])
    terminal.table(["cell", "status", "steps", "cause" if any(row[3] for row in rows) else ""], rows)
    totals = Counter(row[1] for row in rows)
    terminal.say(
        f"\n{count(len(states), 'cell')}: {', '.join(f'{number:,} {status}' for status, number in totals.items())}."
    )
