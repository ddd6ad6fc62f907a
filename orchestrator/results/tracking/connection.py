"""Where MLflow is, and importing it so that it calls nobody else."""

import importlib
import logging
import os
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING

from orchestrator.store import layout

if TYPE_CHECKING:  # every command imports this module, and the store imports Arrow
    from orchestrator.store.steps import Store

QUIET = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
}
IMPATIENT = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", "MLFLOW_HTTP_REQUEST_TIMEOUT": "15"}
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
    os.environ.update(IMPATIENT | dict(os.environ) | QUIET)
    import mlflow

    for name in ("mlflow", "alembic", "urllib3"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    return mlflow


def import_ahead() -> None:
    """All that a mirror will import, for a process that has time to spare. It opens nothing."""
    import_mlflow()
    importlib.import_module("mlflow.store.tracking.sqlalchemy_store")
