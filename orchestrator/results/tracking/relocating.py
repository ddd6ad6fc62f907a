"""Keeping a store's own MLflow database and artifacts in step with the store. None of this imports MLflow."""

import sqlite3
from contextlib import closing
from pathlib import Path

from orchestrator.results.tracking.model_files import DATA_FOLDER, NOTE_FILE, tidy_weights
from orchestrator.store.layout import MLFLOW_ARTIFACTS, MLFLOW_DATABASE
from orchestrator.store.steps import Store

_LOCATIONS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)


def _connect(folder: Path) -> closing[sqlite3.Connection]:
    return closing(sqlite3.connect(folder / MLFLOW_DATABASE, timeout=60))


def follow_the_store(store: Store) -> None:
    """MLflow keeps absolute artifact locations for good, so a store that has moved must correct them."""
    folder = store.files.local_folder()
    here = (folder / MLFLOW_ARTIFACTS).as_uri()
    with _connect(folder) as database, database:
        known = {there or "" for (there,) in database.execute("SELECT artifact_location FROM experiments")} - {here}
        left = [there for there in known if there.startswith("file:") and there.endswith(f"/{MLFLOW_ARTIFACTS}")]
        for there in left:
            for table, column in _LOCATIONS:
                database.execute(
                    f"UPDATE {table} SET {column} = :here || substr({column}, length(:there) + 1) "
                    f"WHERE substr({column} || '/', 1, length(:there) + 1) = :there || '/'",
                    {"here": here, "there": there},
                )
    if left:
        tidy_models(store)


def tidy_models(store: Store) -> int:
    """Have each logged model share the store's weights, or let go of them. Returns the bytes kept for the registry."""
    folder = store.files.local_folder()
    notes = list((folder / MLFLOW_ARTIFACTS).glob(f"models/*/artifacts/{DATA_FOLDER}/{NOTE_FILE}"))
    if not notes:
        return 0
    registered = ""
    if (folder / MLFLOW_DATABASE).exists():
        with _connect(folder) as database:
            query = "SELECT source, storage_location FROM model_versions WHERE current_stage != 'Deleted_Internal'"
            registered = str(database.execute(query).fetchall())
    return sum(tidy_weights(note.parent, store, note.parents[2].name in registered) for note in notes)
