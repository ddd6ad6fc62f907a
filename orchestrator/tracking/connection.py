"""Connects to MLflow: its address, its timeouts and retries, and an import that turns its telemetry off."""

import importlib
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING, Any

from orchestrator.console.environment import environment
from orchestrator.console.redaction import redact
from orchestrator.store import layout
from tasks.core.errors import InputError, MasksweepError, one_line

if TYPE_CHECKING:  # every command imports this module, and the store imports Arrow
    from orchestrator.store.steps import Store

QUIET = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
}
TIMEOUT_VARIABLE = "MLFLOW_HTTP_REQUEST_TIMEOUT"
REQUEST_SECONDS = 30
# The user's own settings come first. MLflow's defaults would hold up a run for four minutes when its server is down.
RETRYING = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "4",
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "1",
    TIMEOUT_VARIABLE: str(REQUEST_SECONDS),
}
UPLOAD_SECONDS = 120  # every upload gets this long, plus the time that its size takes at the slowest speed
SLOWEST_UPLOAD = 100_000  # bytes per second
EXPERIMENT_VARIABLE = "MLFLOW_EXPERIMENT_NAME"  # names an experiment that several sweeps may share


@dataclass(frozen=True)
class Tracking:
    """The user's choice of MLflow server, and of whether to upload model weights to it."""

    uri: str | None = None
    """The tracking URI. The default is the store's own database."""
    upload_weights: bool = True
    """Whether a server gets models with their weights, or only with a note of where those are."""


def default_uri(store: "Store") -> str:
    """Return the tracking URI of the store's own SQLite database for MLflow."""
    return f"sqlite:///{store.files.local_folder() / layout.MLFLOW_DATABASE}"


def import_mlflow() -> ModuleType:
    """Import MLflow with its telemetry and logging off and its retries bounded, and return the module.

    The import takes seconds, so it is put off until it is needed. MLflow reads its settings during the import.
    """
    os.environ.update(RETRYING | dict(os.environ) | QUIET)
    import mlflow

    for name in ("mlflow", "alembic", "urllib3"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    return mlflow


def time_to_upload(size: int) -> AbstractContextManager[None]:
    """Return a context in which MLflow's request timeout is long enough to upload this many bytes."""
    seconds = max(UPLOAD_SECONDS + size // SLOWEST_UPLOAD, int(os.environ[TIMEOUT_VARIABLE]))
    return environment({TIMEOUT_VARIABLE: str(seconds)})


@contextmanager
def failures_explained(store: "Store", uri: str | None) -> Iterator[None]:
    """Turn whatever MLflow raises into an `InputError` with a remedy. `uri` is None for the store's own database."""
    try:
        yield
    except MasksweepError:
        raise
    except Exception as error:
        remedy = "Check the server, then try again."
        if uri is None:
            remedy = "If it is damaged, move it aside and run masksweep sync, which rebuilds all but the registry."
        cause = f"{one_line(redact(error)):.200}"
        raise InputError(f"cannot update MLflow at {redact(uri or default_uri(store))}: {cause}. {remedy}") from error


def all_pages(query: Callable[..., Any], **arguments: Any) -> Iterator[Any]:
    """Yield every result of a paginated MLflow query, such as `client.search_runs`."""
    page = query(**arguments)
    yield from page
    while page.token:
        page = query(**arguments, page_token=page.token)
        yield from page


def import_ahead() -> None:
    """Import MLflow and its database code in advance, while the process has time to spare. Nothing is opened."""
    import_mlflow()
    importlib.import_module("mlflow.store.tracking.sqlalchemy_store")
