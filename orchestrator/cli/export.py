"""`masksweep export`"""

from pathlib import Path
from typing import Annotated

import typer

from orchestrator.cli.arguments import STORE, File, Overrides, StoreAt, open_sweep
from orchestrator.console.terminal import Terminal, count


def export(
    file: File,
    output: Annotated[Path, typer.Option("--output", "-o", help="A .parquet or .csv file.")],
    overrides: Overrides = None,
    evaluation: Annotated[
        str | None, typer.Option(help="The kind, such as certify. Needed if the sweep has several.")
    ] = None,
    store: StoreAt = STORE,
) -> None:
    """Write an evaluation's per-image rows."""
    from orchestrator.results.export import export_rows

    rows = export_rows(open_sweep(file, overrides, store).image_rows(evaluation), output)
    Terminal().say(f"Wrote {count(rows, 'row')} to {output}")
