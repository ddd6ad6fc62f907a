"""The `masksweep list` command, which shows every name and setting that a sweep file can use."""

import json
from typing import Annotated

import typer

from orchestrator.cli.arguments import read_sweep
from orchestrator.console.terminal import Terminal


def catalogue(
    file: Annotated[str | None, typer.Argument(metavar="[FILE]", help="Also list this sweep file's plug-ins.")] = None,
    schema: Annotated[bool, typer.Option("--schema", help="Print the sweep file's JSON Schema instead.")] = False,
) -> None:
    """List the names and settings that a sweep file can use.

    The list covers strategies, evaluations, datasets, models, training and the shipped sweeps.
    """
    from orchestrator.sweep.catalogue import show_catalogue
    from orchestrator.sweep.grid import expand
    from orchestrator.sweep.schema import json_schema

    if file:
        expand(read_sweep(file, None))  # loads the file's plug-ins, which register themselves
    if schema:
        print(json.dumps(json_schema(), indent=1))
    else:
        show_catalogue(Terminal())
