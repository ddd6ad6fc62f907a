"""The `masksweep export` command, which writes per-image results to a Parquet or CSV file."""

from pathlib import Path
from typing import Annotated

import typer

from orchestrator import DEFAULT_STORE
from orchestrator.cli.arguments import File, Overrides, StoreLocation, open_sweep
from orchestrator.console.terminal import Terminal, count


def export(
    file: File,
    output: Annotated[Path, typer.Option("--output", "-o", help="The .parquet or .csv file to write.")],
    overrides: Overrides = None,
    evaluation: Annotated[
        str | None, typer.Option(help="The kind of evaluation, such as certify. Required if the sweep has several.")
    ] = None,
    store: StoreLocation = DEFAULT_STORE,
) -> None:
    """Write an evaluation's per-image results to a file."""
    from orchestrator.results.export import export_rows

    rows = export_rows(open_sweep(file, overrides, store).image_rows(evaluation), output)
    Terminal().say(f"Wrote {count(rows, 'row')} to {output}")
