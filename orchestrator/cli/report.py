"""`masksweep report`"""

from pathlib import Path
from typing import Annotated

import typer

from orchestrator.cli.arguments import STORE, File, Overrides, StoreAt, Tracking, open_sweep
from orchestrator.console.terminal import Terminal


def report(
    file: File,
    overrides: Overrides = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A folder. Default: beside results.parquet.")
    ] = None,
    store: StoreAt = STORE,
    tracking_uri: Tracking = None,
) -> None:
    """Write tables, figures and one HTML page, from the store alone."""
    opened, terminal = open_sweep(file, overrides, store), Terminal()
    from orchestrator.report.page import write_report
    from orchestrator.results.background import BackgroundMirror

    terminal.say(f"Report: {write_report(opened, output)}")
    if not opened.store.files.read_only:
        BackgroundMirror(opened.store, opened.sweep, tracking_uri, terminal).finish(opened.states)
