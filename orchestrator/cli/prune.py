"""The `masksweep prune` command, which frees disk space by deleting the stored steps that no sweep uses."""

import sys
from typing import Annotated

import typer

from orchestrator import DEFAULT_STORE
from orchestrator.cli.arguments import StoreLocation
from orchestrator.console.terminal import Terminal, size


def prune(
    file: Annotated[
        str | None, typer.Argument(metavar="[FILE]", help="Ignored: the steps of every sweep in the store are kept.")
    ] = None,
    store: StoreLocation = DEFAULT_STORE,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Delete without asking for confirmation.")] = False,
) -> None:
    """Delete the stored steps that no sweep uses.

    The steps are listed first, and are deleted only once you confirm.
    """
    from orchestrator.results.opened_sweep import existing_store
    from orchestrator.store.pruning import delete_unused, describe, unused
    from orchestrator.tracking.relocation import free_pruned_weights

    opened = existing_store(store)
    terminal = Terminal()
    step_bytes = unused(opened)
    if not step_bytes:
        terminal.say("Nothing to prune.")
        return
    descriptions = describe(opened, step_bytes)
    rows = [[step[:10], *descriptions[step], size(total)] for step, total in step_bytes.items()]
    terminal.table(["unused step", "cell", "kind", "size"], sorted(rows, key=lambda row: row[1:3]))
    question = f"Delete these steps ({size(sum(step_bytes.values()))})?"
    confirmed = yes or (sys.stdin.isatty() and typer.confirm(question))
    if not confirmed:
        terminal.say("Nothing was deleted. Add --yes to delete them.")
        return
    deleted = delete_unused(opened, set(step_bytes))
    terminal.say(f"Freed {size(sum(deleted.values()))}.")
    kept_bytes = free_pruned_weights(opened)
    if kept_bytes:
        terminal.say(f"MLflow's registered models still hold {size(kept_bytes)} of weights from deleted steps.")
