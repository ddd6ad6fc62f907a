"""`masksweep save-model`"""

from pathlib import Path
from typing import Annotated

import typer

from orchestrator.cli.arguments import STORE, File, Overrides, StoreAt, open_sweep
from orchestrator.console.terminal import Terminal


def save_model(
    file: File,
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to write.")],
    overrides: Overrides = None,
    cell: Annotated[str, typer.Option(help="Words of the cell's label, such as greedy,seed=1.")] = "",
    patch: Annotated[str | None, typer.Option(help="Default: that of the cell's finest certificate.")] = None,
    masks: Annotated[int | None, typer.Option(help="Masks a side. Default: as for --patch.")] = None,
    evaluation: Annotated[
        str | None, typer.Option(help="Whose defence to save, by words of its title, such as smooth,band=19.")
    ] = None,
    store: StoreAt = STORE,
) -> None:
    """Write a cell's weights, preprocessing and mask settings as a folder that timm loads."""
    opened = open_sweep(file, overrides, store)
    from orchestrator.results.saving import write_model

    Terminal().say(write_model(opened, cell, output, patch, masks, evaluation))
