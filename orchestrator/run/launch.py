"""The entry point of a run. It starts planning in another process before it imports the rest, which takes seconds."""

import sys
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING

from orchestrator.console.interruption import Interruption
from orchestrator.console.terminal import Terminal
from orchestrator.run.planner_process import PlannerProcess
from orchestrator.store.errors import StoreError
from orchestrator.sweep.document import Document
from orchestrator.tracking.connection import Tracking

if TYPE_CHECKING:
    from orchestrator.execute.executor import ExecutorFactory


def run_sweep(
    document: Document,
    store: str,
    address: str | None,
    tracking: Tracking | None,
    redo: list[str],
    terminal: Terminal,
    make_executor: "ExecutorFactory | None" = None,
) -> int:
    """Run the trainings and evaluations of a sweep that the store lacks, and return the command's exit code.

    Args:
        document: The sweep file.
        store: The store's folder or URI.
        address: The Ray cluster to join, or None to start Ray on this machine.
        tracking: Where in MLflow to copy the results, or None not to.
        redo: The values of `--redo`, which select finished trainings and evaluations to run again.
        terminal: Where to show progress and results.
        make_executor: Makes what runs the trials. By default they run on Ray.
    """
    with Interruption(terminal) as interruption, ExitStack() as stack:
        planner_process = None
        if "timm" not in sys.modules:  # otherwise planning is quick, and there is nothing to overlap it with
            planner_process = PlannerProcess(document, store, may_be_elsewhere=address is not None)
            stack.enter_context(closing(planner_process))
        from orchestrator.run.sweep_run import SweepRun

        try:
            return SweepRun(document, store, address, tracking, redo, interruption).run(planner_process, make_executor)
        except StoreError as error:
            if not interruption.requested():
                raise
            terminal.error(error)
            return interruption.exit_code
