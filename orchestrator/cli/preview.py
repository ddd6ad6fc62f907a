"""The `masksweep preview` command, which draws a sweep's masks and occlusions on a few images."""

from pathlib import Path
from typing import Annotated

import typer

from orchestrator import DEFAULT_STORE
from orchestrator.cli.arguments import File, Overrides, StoreLocation, read_sweep
from orchestrator.console.terminal import Terminal


def preview(
    file: File,
    overrides: Overrides = None,
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to write the pictures to.")] = Path(
        "preview"
    ),
    store: StoreLocation = DEFAULT_STORE,
) -> None:
    """Draw each strategy's masks and each occlusion on a few images.

    Nothing is trained, and Ray is not started.
    """
    document = read_sweep(file, overrides)
    from orchestrator.report.preview import write_previews
    from orchestrator.store.steps import Store

    write_previews(document, Store(store), output, Terminal())
