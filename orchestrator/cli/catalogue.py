"""`masksweep list`"""

import json
from typing import Annotated

import typer

from orchestrator.cli.arguments import read_sweep
from orchestrator.console.terminal import Terminal


def catalogue(
    file: Annotated[str | None, typer.Argument(metavar="[FILE]", help="Include this sweep's plug-ins.")] = None,
    schema: Annotated[bool, typer.Option("--schema", help="Print the sweep file's JSON Schema instead.")] = False,
) -> None:
    """List strategies, evaluations, datasets and shipped sweeps, with their settings."""
    from orchestrator.sweep.catalogue import show_catalogue
    from orchestrator.sweep.grid import expand
    from orchestrator.sweep.schema import json_schema

    if file:
        expand(read_sweep(file, None))
    print(json.dumps(json_schema(), indent=1)) if schema else show_catalogue(Terminal())
