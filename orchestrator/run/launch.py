"""The start of `run`: planning begins in its own process before this one has imported what else it needs."""

from contextlib import closing

from orchestrator.console.interruption import Interruption
from orchestrator.console.terminal import Terminal
from orchestrator.results.tracking.connection import Tracking
from orchestrator.run.planning import Planning
from orchestrator.store.errors import StoreError
from orchestrator.sweep.document import Document


def run_sweep(
    document: Document, store: str, address: str | None, tracking: Tracking, redo: list[str], terminal: Terminal
) -> int:
    """Returns the exit code."""
    with (
        Interruption(terminal) as interruption,
        closing(Planning(document, store, may_be_elsewhere=address is not None)) as planning,
    ):
        from orchestrator.run.sweep import carry_out

        try:
            return carry_out(planning, address, tracking, redo, interruption)
        except StoreError as error:
            if not interruption.requested():
                raise
            terminal.error(error)
            return interruption.exit_code
