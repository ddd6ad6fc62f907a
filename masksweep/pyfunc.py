"""MLflow loads a logged model through this module. Every logged model names it, so it must keep its name."""

from pathlib import Path

from masksweep import _import_own


def _load_pyfunc(data_path: str) -> object:
    _import_own("tasks")
    _import_own("orchestrator")
    from orchestrator.results.tracking.loading import LoggedModel

    return LoggedModel(Path(data_path))
