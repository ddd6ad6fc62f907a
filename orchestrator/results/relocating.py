"""MLflow keeps absolute artifact locations for good, so a store that has moved must correct its own database."""

import sqlite3
from contextlib import closing
from pathlib import Path

from orchestrator.store.layout import MLFLOW_ARTIFACTS, MLFLOW_DATABASE


def follow_the_store(folder: Path) -> None:
    """Point every experiment and run that kept its artifacts in a store at the one in `folder`."""
    here = (folder / MLFLOW_ARTIFACTS).as_uri()
    with closing(sqlite3.connect(folder / MLFLOW_DATABASE, timeout=60)) as database, database:
        for (there,) in database.execute("SELECT DISTINCT artifact_location FROM experiments").fetchall():
            if there != here and (there or "").startswith("file:") and there.endswith(f"/{MLFLOW_ARTIFACTS}"):
                places = {"here": here, "there": there}
                database.execute(
                    "UPDATE experiments SET artifact_location = :here WHERE artifact_location = :there", places
                )
                database.execute(
                    "UPDATE runs SET artifact_uri = :here || substr(artifact_uri, length(:there) + 1) "
                    "WHERE substr(artifact_uri, 1, length(:there) + 1) = :there || '/'",
                    places,
                )
