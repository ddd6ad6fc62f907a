"""The `masksweep plan` command, which checks a sweep and lists the work that a run would do."""

from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator import DEFAULT_STORE
from orchestrator.cli.arguments import File, Overrides, StoreLocation, read_sweep
from orchestrator.console.terminal import Terminal

if TYPE_CHECKING:
    from orchestrator.plan.cost_estimates import Stopwatch
    from orchestrator.plan.steps import Plan


def plan(
    file: File,
    overrides: Overrides = None,
    store: StoreLocation = DEFAULT_STORE,
    measure: Annotated[
        bool, typer.Option("--measure", help="Time a little of the work here, and estimate the hours for all of it.")
    ] = False,
    address: Annotated[
        str | None,
        typer.Option(help="The cluster that will run the sweep. Paths missing on this machine are then no error."),
    ] = None,
) -> None:
    """Check a sweep, and list its steps and their cost.

    Nothing is downloaded, and Ray is not started.
    """
    document = read_sweep(file, overrides)
    from orchestrator.plan.plan_table import show_plan
    from orchestrator.planner import make_plan
    from orchestrator.store.steps import Store
    from orchestrator.sweep.grid import expand

    planned = make_plan(expand(document, Store(store)))
    show_plan(Terminal(), planned, Store(store), _stopwatch(planned) if measure else None)
    if address is None and not all(missing.fetchable for missing in planned.missing):
        raise typer.Exit(2)


def _stopwatch(planned: "Plan") -> "Stopwatch":
    """Return a timer for the planned work that uses the device and threads that a run would use on this machine."""
    import torch

    from orchestrator.cluster.trial_shape import Demand, Node, choose_shape
    from orchestrator.plan.cost_estimates import Stopwatch
    from tasks.core.devices import best_device, take_gpu
    from tasks.core.resource_limits import allotted_cpus

    here = Node("here", allotted_cpus(), torch.cuda.device_count())
    wanted = planned.grid.resources
    batches = [cell.training.recipe.batch_size for cell in planned.cells if cell.training]
    shape = choose_shape(wanted, [here], Demand(len(planned.cells), min(batches, default=None)))
    if wanted.gpus_per_replica == 0:
        return Stopwatch(torch.device("cpu"), shape.cpus)
    return Stopwatch(take_gpu(0, shape.gpus) if here.gpus else best_device(), shape.cpus)
