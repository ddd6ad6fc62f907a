"""Where MLflow is, and importing it so that it calls nobody else."""

import importlib
import logging
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING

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
TIMEOUT_VARIABLE, REQUEST_SECONDS = "MLFLOW_HTTP_REQUEST_TIMEOUT", 30
# The user's own settings come first. MLflow's defaults would hold up a run for four minutes when its server is down.
RETRYING = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "4",
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "1",
    TIMEOUT_VARIABLE: str(REQUEST_SECONDS),
}
UPLOAD_SECONDS, SLOWEST_UPLOAD = 120, 100_000  # an upload gets this long, plus its size at this many bytes per second
EXPERIMENT_VARIABLE = "MLFLOW_EXPERIMENT_NAME"  # sweeps may share that experiment


@dataclass(frozen=True)
class Tracking:
    uri: str | None = None
    """Default: the store's own database."""
    upload_weights: bool = True
    """Whether a server gets models with their weights, or only with a note of where those are."""


def default_uri(store: "Store") -> str:
    return f"sqlite:///{store.files.local_folder() / layout.MLFLOW_DATABASE}"


def import_mlflow() -> ModuleType:
    """That takes seconds, and MLflow reads its settings meanwhile."""
    os.environ.update(RETRYING | dict(os.environ) | QUIET)
    import mlflow

    for name in ("mlflow", "alembic", "urllib3"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    return mlflow


def time_to_upload(size: int) -> AbstractContextManager[None]:
    """Raise MLflow's timeout, which covers uploads too, for an upload of this many bytes."""
    seconds = max(UPLOAD_SECONDS + size // SLOWEST_UPLOAD, int(os.environ[TIMEOUT_VARIABLE]))
    return environment({TIMEOUT_VARIABLE: str(seconds)})


@contextmanager
def failures_explained(store: "Store", uri: str | None) -> Iterator[None]:
    """Turn whatever MLflow raises into an error with a remedy. `uri` is a server's, or None for the store's own."""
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


def import_ahead() -> None:
    """All that a mirror will import, for a process that has time to spare. It opens nothing."""
    import_mlflow()
    importlib.import_module("mlflow.store.tracking.sqlalchemy_store")
