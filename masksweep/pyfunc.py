"""The entry point through which MLflow loads a logged model. Each logged model names this module: never rename it."""

from pathlib import Path

from masksweep import _import_own


def _load_pyfunc(data_path: str) -> object:
    """Load the logged model in a folder. MLflow calls this function by its name."""
    _import_own("tasks")
    _import_own("orchestrator")
    from orchestrator.tracking.pyfunc_model import LoggedModel

    return LoggedModel(Path(data_path))
