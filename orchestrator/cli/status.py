"""`masksweep status`"""

from collections import Counter
from typing import TYPE_CHECKING

from orchestrator.cli.arguments import STORE, File, Overrides, StoreAt, open_sweep
from orchestrator.console.terminal import Terminal, count

if TYPE_CHECKING:
    from orchestrator.store.states import CellState


def status(file: File, overrides: Overrides = None, store: StoreAt = STORE) -> None:
    """Show each cell as done, running, failed (with the cause) or waiting."""
    _show(Terminal(), open_sweep(file, overrides, store).states)


def _show(terminal: Terminal, states: list["CellState"]) -> None:
    from orchestrator.store.states import FAILED, NOT_APPLICABLE

    rows = []
    for state in states:
        steps = f"{len(state.manifests)}/{len(state.record.step_ids)}"
        status, cause = ("stalled", state.stall) if state.stall else (state.status, state.cause)
        if state.record.not_applicable:
            status, cause = NOT_APPLICABLE, state.record.not_applicable
        rows.append([state.record.label, status, steps, cause if status in (FAILED, NOT_APPLICABLE, "stalled") else ""])
    terminal.table(["cell", "status", "steps", "cause" if any(row[3] for row in rows) else ""], rows)
    totals = Counter(row[1] for row in rows)
    terminal.say(
        f"\n{count(len(states), 'cell')}: {', '.join(f'{number:,} {status}' for status, number in totals.items())}."
    )
