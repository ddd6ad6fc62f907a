"""`masksweep preview`"""

from pathlib import Path
from typing import Annotated

import typer

from orchestrator.cli.arguments import STORE, File, Overrides, StoreAt, read_sweep
from orchestrator.console.terminal import Terminal


def preview(
    file: File,
    overrides: Overrides = None,
    output: Annotated[Path, typer.Option("--output", "-o", help="A folder for the pictures.")] = Path("preview"),
    store: StoreAt = STORE,
) -> None:
    """Draw what each strategy and occlusion does to a few images. Starts no Ray."""
    document = read_sweep(file, overrides)
    from orchestrator.report.preview import write_previews
    from orchestrator.store.steps import Store

    write_previews(document, Store(store), output, Terminal())
