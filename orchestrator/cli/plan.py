"""`masksweep plan`"""

from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator.cli.arguments import STORE, File, Overrides, StoreAt, read_sweep
from orchestrator.console.terminal import Terminal

if TYPE_CHECKING:
    from orchestrator.plan.estimating import Stopwatch
    from orchestrator.plan.steps import Plan


def plan(
    file: File,
    overrides: Overrides = None,
    store: StoreAt = STORE,
    measure: Annotated[
        bool, typer.Option("--measure", help="Time a short probe, and estimate hours on this device.")
    ] = False,
    address: Annotated[
        str | None, typer.Option(help="The sweep is bound for a cluster, so paths may be missing here.")
    ] = None,
) -> None:
    """Check a sweep, and list its steps and their cost. Downloads nothing and starts no Ray."""

    document = read_sweep(file, overrides)
    from orchestrator.plan.listing import show_plan
    from orchestrator.plan.planner import make_plan
    from orchestrator.store.steps import Store
    from orchestrator.sweep.grid import expand

    planned = make_plan(expand(document, Store(store)))
    show_plan(Terminal(), planned, Store(store), _stopwatch(planned) if measure else None)
    if address is None and not all(missing.fetchable for missing in planned.missing):
        raise typer.Exit(2)


def _stopwatch(planned: "Plan") -> "Stopwatch":
    """With the device and the threads that a replica would get on this machine."""
    import torch

    from orchestrator.cluster.sizing import Demand, Node, choose_shape
    from orchestrator.plan.estimating import Stopwatch
    from tasks.core.allotment import allotted_cpus
    from tasks.core.devices import best_device, take_gpu

    here, wanted = Node("here", allotted_cpus(), torch.cuda.device_count()), planned.grid.resources
    batches = [cell.training.recipe.batch_size for cell in planned.cells if cell.training]
    shape = choose_shape(wanted, [here], Demand(len(planned.cells), min(batches, default=None)))
    if wanted.gpus_per_replica == 0:
        return Stopwatch(torch.device("cpu"), shape.cpus)
    return Stopwatch(take_gpu(0, shape.gpus) if here.gpus else best_device(), shape.cpus)
