"""`masksweep compare`"""

import os
from pathlib import Path
from typing import Annotated

import typer

from orchestrator.cli.arguments import FIGURES, STORE, Figures, Intervals, open_sweep
from orchestrator.console.terminal import Terminal, count
from tasks.core.errors import InputError


def compare(
    files: Annotated[list[str], typer.Argument(metavar="FILE FILE...", help="Sweep files, or names in the store.")],
    output: Annotated[Path | None, typer.Option("--output", "-o", help="A folder. Default: in the store.")] = None,
    intervals: Intervals = True,
    figures: Figures = FIGURES,
    store: Annotated[
        list[str] | None, typer.Option(help="A path, s3:// or gs://: once, or once for each sweep.")
    ] = None,
) -> None:
    """Write one report of several sweeps, with paired tests where they share their images."""
    stores = store or [os.environ.get("MASKSWEEP_STORE") or STORE]
    if overrides := [file for file in files if "=" in file and not Path(file).exists()]:
        raise InputError(f"compare takes no overrides, such as {overrides[0]}. Name each sweep as it last ran.")
    if len(files) < 2:
        raise InputError("compare needs two sweeps or more. For one, use masksweep report.")
    if len(stores) not in (1, len(files)):
        raise InputError(f"{count(len(stores), 'store')} do not fit {len(files)} sweeps. Give one, or one for each.")
    opened = [open_sweep(file, None, stores[number % len(stores)]) for number, file in enumerate(files)]
    names = [one.sweep.name for one in opened]
    if len({(str(one.store), one.sweep.name) for one in opened}) < len(opened):
        raise InputError("a sweep is named twice. Name each once, and give each file a name: of its own.")
    called = [name if names.count(name) == 1 else f"{name} {number}" for number, name in enumerate(names, 1)]
    from orchestrator.report.page import ReportOptions, write_report

    terminal, sweeps = Terminal(), dict(zip(called, opened, strict=True))
    terminal.say(f"Report: {write_report(sweeps, ReportOptions(output, intervals, figures), terminal)}")
