"""The `masksweep report` command, which writes a sweep's results as tables, figures and an HTML page."""

from pathlib import Path
from typing import Annotated

import typer

from orchestrator import DEFAULT_STORE
from orchestrator.cli.arguments import (
    DEFAULT_FIGURES,
    Figures,
    File,
    Intervals,
    Overrides,
    StoreLocation,
    TrackingUri,
    open_sweep,
)
from orchestrator.console.terminal import Terminal
from orchestrator.tracking.connection import Tracking


def report(
    file: File,
    overrides: Overrides = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="The folder to write. Default: sweeps/NAME/report/ in the store."),
    ] = None,
    intervals: Intervals = True,
    figures: Figures = DEFAULT_FIGURES,
    store: StoreLocation = DEFAULT_STORE,
    tracking_uri: TrackingUri = None,
) -> None:
    """Write a sweep's results as tables, figures and an HTML page.

    Only the store is read, so the data and weights are not needed, and the sweep need not have finished.
    """
    opened = open_sweep(file, overrides, store)
    terminal = Terminal()
    from orchestrator.report.page import ReportOptions, write_report
    from orchestrator.tracking.background import BackgroundMirror

    page = write_report({opened.sweep.name: opened}, ReportOptions(output, intervals, figures), terminal)
    terminal.say(f"Report: {page}")
    if not opened.store.files.read_only:
        # A report never uploads weights, since the run may have had --no-upload-weights.
        tracking = Tracking(tracking_uri, upload_weights=False)
        BackgroundMirror(opened.store, opened.sweep, tracking, terminal).finish(opened.states)
