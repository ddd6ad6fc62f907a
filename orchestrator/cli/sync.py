"""The `masksweep sync` command, which copies a sweep's results from the store to MLflow."""

from orchestrator import DEFAULT_STORE
from orchestrator.cli.arguments import File, Overrides, StoreLocation, TrackingUri, UploadWeights, open_sweep
from orchestrator.console.terminal import Terminal, count
from orchestrator.tracking.connection import Tracking


def sync(
    file: File,
    overrides: Overrides = None,
    store: StoreLocation = DEFAULT_STORE,
    tracking_uri: TrackingUri = None,
    upload_weights: UploadWeights = True,
) -> None:
    """Copy a sweep's results from the store to MLflow.

    Runs that MLflow already has are updated, not duplicated.
    """
    from orchestrator.tracking.mirror import sync_sweep

    opened = open_sweep(file, overrides, store)
    sync_sweep(opened, Tracking(tracking_uri, upload_weights))
    runs = sum(state.started for state in opened.states)
    Terminal().say(f"MLflow has {count(runs, 'run')} of {opened.sweep.name}.")
