"""`masksweep prune`"""

import sys
from typing import Annotated

import typer

from orchestrator.cli.arguments import STORE, StoreAt
from orchestrator.console.terminal import Terminal, size


def prune(
    file: Annotated[
        str | None, typer.Argument(metavar="[FILE]", help="Not needed: all the store's sweeps are kept.")
    ] = None,
    store: StoreAt = STORE,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
) -> None:
    """List the steps that no sweep uses, and delete them once confirmed."""
    from orchestrator.results.opened import existing_store
    from orchestrator.results.tracking.relocating import free_pruned_weights
    from orchestrator.store.pruning import delete_unused, describe, unused

    opened, terminal = existing_store(store), Terminal()
    if not (found := unused(opened)):
        terminal.say("Nothing to prune.")
        return
    described = describe(opened, found)
    rows = [[key[:10], *described[key], size(total)] for key, total in found.items()]
    terminal.table(["unused", "cell", "kind", "size"], sorted(rows, key=lambda row: row[1:3]))
    if yes or (sys.stdin.isatty() and typer.confirm(f"Delete these {size(sum(found.values()))}?")):
        terminal.say(f"Freed {size(sum(delete_unused(opened, set(found)).values()))}.")
        if kept := free_pruned_weights(opened):
            terminal.say(f"MLflow's registered models still hold {size(kept)} of weights that no step has.")
    else:
        terminal.say("Nothing was deleted. Add --yes to delete them.")
