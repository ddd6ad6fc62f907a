"""Updates a store's own MLflow database and artifacts after the store is moved, copied or pruned.

MLflow records artifact locations as absolute paths, and has no API that changes them. So they are changed in SQL, and
only in the database schemas that the tests have covered.
"""

from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock

from orchestrator.store.layout import MLFLOW_ARTIFACTS, MLFLOW_DATABASE, MLFLOW_LOCK
from orchestrator.store.provenance import version
from orchestrator.store.steps import Store
from orchestrator.tracking.connection import all_pages, default_uri, failures_explained, import_mlflow
from orchestrator.tracking.database import connect, known_schemas, migrate
from orchestrator.tracking.model_files import DATA_FOLDER, NOTE_FILE, tidy_weights
from tasks.core.errors import InputError

if TYPE_CHECKING:
    from mlflow import MlflowClient

NEWEST_TESTED_SCHEMA = "a8f7c2d654e9"
NEWEST_TESTED_MLFLOW = "3.19"  # pyproject.toml allows no newer MLflow
# The table and column of every artifact location in MLflow's database.
_LOCATIONS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)


def open_own_database(store: Store) -> "MlflowClient":
    """Open the store's own MLflow database, migrate it if need be, and correct its paths if the store has moved.

    The caller must hold MLflow's lock file.
    """
    mlflow = import_mlflow()
    folder = store.files.local_folder()
    migrate(folder / MLFLOW_DATABASE)
    client = mlflow.MlflowClient(default_uri(store), default_uri(store))
    current = (folder / MLFLOW_ARTIFACTS).as_uri()
    experiments = all_pages(client.search_experiments, view_type=mlflow.entities.ViewType.ALL)
    others = {experiment.artifact_location or "" for experiment in experiments} - {current}
    outdated = [uri for uri in others if uri.startswith("file:") and uri.endswith(f"/{MLFLOW_ARTIFACTS}")]
    if not outdated:
        return client
    is_untested_schema = NEWEST_TESTED_SCHEMA in known_schemas()[1:]
    if is_untested_schema:
        raise InputError(
            f"the store has moved, and its MLflow database still points at {outdated[0]}. masksweep can correct that "
            f"up to MLflow {NEWEST_TESTED_MLFLOW}, and this is {version('mlflow')}. Upgrade masksweep, or "
            "move the store back."
        )
    for uri in outdated:
        replace_location(folder / MLFLOW_DATABASE, uri, current)
    tidy_models(store, client)
    return client


def replace_location(path: Path, old: str, new: str) -> None:
    """Rewrite every artifact location in an MLflow database from under `old` to under `new`, in one transaction."""
    with connect(path) as database, database:
        for table, column in _LOCATIONS:
            database.execute(
                f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                f"WHERE substr({column} || '/', 1, length(:old) + 1) = :old || '/'",
                {"old": old, "new": new},
            )


def _model_notes(store: Store) -> list[Path]:
    """List, for each model in the store's own MLflow artifacts, the file that says where its weights are."""
    return list((store.files.local_folder() / MLFLOW_ARTIFACTS).glob(f"models/*/artifacts/{DATA_FOLDER}/{NOTE_FILE}"))


def tidy_models(store: Store, client: "MlflowClient") -> int:
    """Update the weights files of the models logged in the store's own MLflow database, to match the store.

    If a model's trained weights are still in the store, they are hard-linked into the model's folder. If not, the
    folder's copy is deleted, unless the model is in MLflow's registry.

    Returns:
        The bytes of weights that are kept only because their models are in MLflow's registry.
    """
    registered_uris = " ".join(
        f"{entry.source} {client.get_model_version_download_uri(entry.name, entry.version)}"
        for entry in all_pages(client.search_model_versions)
    )
    kept_bytes = 0
    for note in _model_notes(store):
        model_id = note.parents[2].name
        kept_bytes += tidy_weights(note.parent, store, registered=model_id in registered_uris)
    return kept_bytes


def free_pruned_weights(store: Store) -> int:
    """Delete the hard links by which MLflow's models still hold the weights of pruned trainings.

    Returns:
        The bytes of weights that are kept because their models are in MLflow's registry.
    """
    if not _model_notes(store):
        return 0
    with failures_explained(store, None), FileLock(store.files.local_folder() / MLFLOW_LOCK):
        return tidy_models(store, open_own_database(store))
