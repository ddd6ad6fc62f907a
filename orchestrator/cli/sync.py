"""`masksweep sync`"""

from orchestrator.cli.arguments import STORE, File, Overrides, StoreAt, Tracking, open_sweep
from orchestrator.console.terminal import Terminal, count


def sync(file: File, overrides: Overrides = None, store: StoreAt = STORE, tracking_uri: Tracking = None) -> None:
    """Rebuild MLflow's copy of a sweep from the store, with no duplicates."""
    opened = open_sweep(file, overrides, store)
    opened.sync(tracking_uri)
    Terminal().say(f"MLflow has {count(sum(state.started for state in opened.states), 'run')} of {opened.sweep.name}.")
