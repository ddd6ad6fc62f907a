"""`masksweep report`"""

from pathlib import Path
from typing import Annotated

import typer

from orchestrator.cli.arguments import (
    FIGURES,
    STORE,
    Figures,
    File,
    Intervals,
    Overrides,
    StoreAt,
    TrackingUri,
    open_sweep,
)
from orchestrator.console.terminal import Terminal
from orchestrator.results.tracking.connection import Tracking


def report(
    file: File,
    overrides: Overrides = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A folder. Default: beside results.parquet.")
    ] = None,
    intervals: Intervals = True,
    figures: Figures = FIGURES,
    store: StoreAt = STORE,
    tracking_uri: TrackingUri = None,
) -> None:
    """Write tables, figures and one HTML page, from the store alone."""
    opened, terminal = open_sweep(file, overrides, store), Terminal()
    from orchestrator.report.page import ReportOptions, write_report
    from orchestrator.results.tracking.background import BackgroundMirror

    page = write_report({opened.sweep.name: opened}, ReportOptions(output, intervals, figures), terminal)
    terminal.say(f"Report: {page}")
    if not opened.store.files.read_only:
        tracking = Tracking(tracking_uri, upload_weights=False)  # or a report would undo run's --no-upload-weights
        BackgroundMirror(opened.store, opened.sweep, tracking, terminal).finish(opened.states)
