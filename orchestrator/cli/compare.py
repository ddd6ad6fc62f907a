"""The `masksweep compare` command, which writes one report that covers several sweeps."""

import os
from pathlib import Path
from typing import Annotated

import typer

from orchestrator import DEFAULT_STORE, STORE_VARIABLE
from orchestrator.cli.arguments import DEFAULT_FIGURES, Figures, Intervals, open_sweep
from orchestrator.console.terminal import Terminal, count
from tasks.core.errors import InputError


def compare(
    files: Annotated[
        list[str], typer.Argument(metavar="FILE FILE...", help="Sweep files, or the names of sweeps in the store.")
    ],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The folder to write. Default: comparisons/ in the store.")
    ] = None,
    intervals: Intervals = True,
    figures: Figures = DEFAULT_FIGURES,
    store: Annotated[
        list[str] | None,
        typer.Option(help="Where results are kept: a folder, or an s3:// or gs:// URI. Give one, or one per sweep."),
    ] = None,
) -> None:
    """Write one report that compares several sweeps.

    Results that were measured on the same images are compared by paired tests.
    """
    stores = store or [os.environ.get(STORE_VARIABLE) or DEFAULT_STORE]
    overrides = [file for file in files if "=" in file and not Path(file).exists()]
    if overrides:
        raise InputError(f"compare takes no overrides, such as {overrides[0]}. It uses each sweep's latest run.")
    if len(files) < 2:
        raise InputError("compare needs two sweeps or more. For one, use masksweep report.")
    if len(stores) not in (1, len(files)):
        raise InputError(
            f"{count(len(stores), 'store')} were given for {len(files)} sweeps. Give --store once, or once per sweep."
        )
    sweeps = [open_sweep(file, None, stores[number % len(stores)]) for number, file in enumerate(files)]
    if len({(str(opened.store), opened.sweep.name) for opened in sweeps}) < len(sweeps):
        raise InputError("a sweep is named twice. List each sweep once, and give each file its own name: key.")
    # Sweeps from different stores may have the same name, and are then numbered.
    names = [opened.sweep.name for opened in sweeps]
    titles = [name if names.count(name) == 1 else f"{name} {number}" for number, name in enumerate(names, 1)]
    from orchestrator.report.page import ReportOptions, write_report

    terminal = Terminal()
    page = write_report(dict(zip(titles, sweeps, strict=True)), ReportOptions(output, intervals, figures), terminal)
    terminal.say(f"Report: {page}")
