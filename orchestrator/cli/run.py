"""`masksweep run`"""

from typing import Annotated

import typer

from orchestrator.cli.arguments import (
    STORE,
    Address,
    File,
    Overrides,
    StoreAt,
    TrackingUri,
    UploadWeights,
    cluster_at,
    read_sweep,
)
from orchestrator.console.terminal import Terminal
from orchestrator.results.tracking.connection import Tracking
from tasks.core.errors import InputError


def run(
    file: File,
    overrides: Overrides = None,
    store: StoreAt = STORE,
    address: Address = None,
    detach: Annotated[bool, typer.Option("--detach", help="Submit the job and return.")] = False,
    redo: Annotated[
        list[str] | None,
        typer.Option(help="Run finished steps again: all, training, certify, greedy,lr=1e-3 or a step's id."),
    ] = None,
    tracking_uri: TrackingUri = None,
    upload_weights: UploadWeights = True,
) -> None:
    """Run the steps that the store lacks. Run it again to resume, retry or extend."""
    address, as_job = cluster_at(address)
    document = read_sweep(file, overrides)
    if detach and not as_job:
        raise InputError("--detach needs a job: add --address http://HEAD:8265.")
    if address and as_job:
        from orchestrator.cluster.jobs import JobOrder, submit
        from orchestrator.store.files import absolute
        from orchestrator.sweep.grid import expand

        expand(document)
        order = JobOrder(document, redo or [], upload_weights)
        raise typer.Exit(submit(order, absolute(store), address, tracking_uri, detach, Terminal()))
    from orchestrator.run.launch import run_sweep

    raise typer.Exit(
        run_sweep(document, store, address, Tracking(tracking_uri, upload_weights), redo or [], Terminal())
    )
