"""The `masksweep run` command, which runs a sweep on this machine or on a Ray cluster."""

from typing import Annotated

import typer

from orchestrator import DEFAULT_STORE
from orchestrator.cli.arguments import (
    Address,
    File,
    Overrides,
    StoreLocation,
    TrackingUri,
    UploadWeights,
    parse_address,
    read_sweep,
)
from orchestrator.console.terminal import Terminal
from orchestrator.tracking.connection import Tracking
from tasks.core.errors import InputError


def run(
    file: File,
    overrides: Overrides = None,
    store: StoreLocation = DEFAULT_STORE,
    address: Address = None,
    detach: Annotated[
        bool, typer.Option("--detach", help="Submit the Ray job, and do not wait for it to end.")
    ] = False,
    redo: Annotated[
        list[str] | None,
        typer.Option(
            help="Finished steps to run again: all, training, a kind of evaluation (certify), words from a cell's "
            "label (greedy,lr=1e-3) or a step's id."
        ),
    ] = None,
    tracking_uri: TrackingUri = None,
    upload_weights: UploadWeights = True,
) -> None:
    """Run the steps of a sweep that have not finished yet.

    Repeat the command to resume a stopped sweep, to retry failed cells, or to run cells that you have added.
    """
    address, as_job = parse_address(address)
    document = read_sweep(file, overrides)
    if detach and not as_job:
        raise InputError("--detach needs a job: add --address http://HEAD:8265.")
    if address and as_job:
        from orchestrator.cluster.jobs import JobOrder, submit
        from orchestrator.store.files import absolute
        from orchestrator.sweep.grid import expand

        expand(document)  # checks the file, and gathers the user's code to send with the job
        order = JobOrder(document, redo or [], upload_weights)
        raise typer.Exit(submit(order, absolute(store), address, tracking_uri, detach, Terminal()))
    from orchestrator.run.launch import run_sweep

    raise typer.Exit(
        run_sweep(document, store, address, Tracking(tracking_uri, upload_weights), redo or [], Terminal())
    )
