"""The `masksweep report` command, which writes a sweep's results as tables, figures and an HTML page."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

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
from tasks.core.errors import InputError, some

if TYPE_CHECKING:
    from orchestrator.results.opened_sweep import OpenedSweep


def _reference_ids(opened: "OpenedSweep", selector: str, is_part: bool) -> frozenset[str]:
    """Return the ids of the cells that `--reference` names, after checking that there are others to test."""
    from orchestrator.store.selection import select_cells

    cells = opened.tested_cells
    references = select_cells(cells, selector, "--reference, within --only" if is_part else "--reference")
    if len(references) == len(cells):
        raise InputError(f"--reference {selector} fits every cell, which leaves none to test. Name one strategy.")
    strategies = {cell.names["strategy"] for cell in references}
    if len(strategies) > 1:
        raise InputError(f"--reference {selector} fits the strategies {some(sorted(strategies))}. Name one.")
    return frozenset(cell.id for cell in references)


def report(
    file: File,
    overrides: Overrides = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="The folder to write. Default: sweeps/NAME/report/ in the store."),
    ] = None,
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="CELLS", help="Report only on these cells, such as digits,greedy,rand. May be repeated."),
    ] = None,
    reference: Annotated[
        str | None,
        typer.Option(metavar="STRATEGY", help="Test every other strategy against this one, such as greedy."),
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

    shown = opened.only(only) if only else opened
    references = frozenset() if reference is None else _reference_ids(shown, reference, bool(only))
    options = ReportOptions(output, intervals, figures, references, "; ".join(only or ()))
    page = write_report({opened.sweep.name: shown}, options, terminal)
    terminal.say(f"Report: {page}")
    if not opened.store.files.read_only:
        # A report never uploads weights, since the run may have had --no-upload-weights.
        tracking = Tracking(tracking_uri, upload_weights=False)
        BackgroundMirror(opened.store, opened.sweep, tracking, terminal).finish(opened.states)
