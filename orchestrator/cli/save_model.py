"""The `masksweep save-model` command, which copies one cell's model out of the store into a folder."""

from pathlib import Path
from typing import Annotated

import typer

from orchestrator import DEFAULT_STORE
from orchestrator.cli.arguments import File, Overrides, StoreLocation, open_sweep
from orchestrator.console.terminal import Terminal


def save_model(
    file: File,
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to write.")],
    overrides: Overrides = None,
    cell: Annotated[str, typer.Option(help="Words from the label of the cell to save, such as greedy,seed=1.")] = "",
    patch: Annotated[
        str | None,
        typer.Option(help="The patch size to defend against. Default: that of the cell's finest certificate."),
    ] = None,
    masks: Annotated[
        int | None, typer.Option(help="The number of masks per side. Default: that of the cell's finest certificate.")
    ] = None,
    evaluation: Annotated[
        str | None,
        typer.Option(help="Words from the title of the evaluation whose defence to save, such as smooth,band=19."),
    ] = None,
    store: StoreLocation = DEFAULT_STORE,
) -> None:
    """Save a cell's weights, preprocessing and defence to a folder.

    masksweep.load_model loads the folder. For most models, so does timm.
    """
    opened = open_sweep(file, overrides, store)
    from orchestrator.results.model_export import write_model

    Terminal().say(write_model(opened, cell, output, patch, masks, evaluation))
