"""The entry point of a submitted Ray job, which runs `masksweep run` or `masksweep doctor` on the cluster's head."""

import gc
import os
import sys

from orchestrator.cluster.jobs import STORE_VARIABLE, TRACKING_VARIABLE, JobOrder
from orchestrator.console.terminal import Terminal
from orchestrator.run.doctor import examine
from orchestrator.run.launch import run_sweep
from orchestrator.tracking.connection import Tracking
from tasks.core.errors import MasksweepError


def main() -> int:
    """Run the sweep or the doctor's checks that this Ray job was submitted for, and return the exit code."""
    gc.set_threshold(100_000)  # as the command does
    order = JobOrder.read()
    store = os.environ[STORE_VARIABLE]
    terminal = Terminal()
    try:
        if order.document is None:
            return examine(store, "auto", terminal)
        tracking = Tracking(os.environ.get(TRACKING_VARIABLE), order.upload_weights)
        return run_sweep(order.document, store, "auto", tracking, order.redo, terminal)
    except MasksweepError as error:
        terminal.error(error)
        return 2


if __name__ == "__main__":
    sys.exit(main())
