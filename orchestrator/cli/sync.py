"""`masksweep sync`"""

from orchestrator.cli.arguments import STORE, File, Overrides, StoreAt, TrackingUri, UploadWeights, open_sweep
from orchestrator.console.terminal import Terminal, count
from orchestrator.results.tracking.connection import Tracking


def sync(
    file: File,
    overrides: Overrides = None,
    store: StoreAt = STORE,
    tracking_uri: TrackingUri = None,
    upload_weights: UploadWeights = True,
) -> None:
    """Rebuild MLflow's copy of a sweep from the store, with no duplicates."""
    opened = open_sweep(file, overrides, store)
    opened.sync(Tracking(tracking_uri, upload_weights))
    Terminal().say(f"MLflow has {count(sum(state.started for state in opened.states), 'run')} of {opened.sweep.name}.")
