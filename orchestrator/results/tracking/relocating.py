"""Keeping a store's own MLflow database and artifacts in step with the store, when it is moved, copied or pruned.

MLflow keeps absolute artifact locations for good, and has no API that changes them. So they are changed in SQL, and
only in the schemas that the tests have tried it on.
"""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock

from orchestrator.results.tracking.connection import default_uri, failures_explained, import_mlflow
from orchestrator.results.tracking.database import connect, known_schemas, migrate
from orchestrator.results.tracking.model_files import DATA_FOLDER, NOTE_FILE, tidy_weights
from orchestrator.store.layout import MLFLOW_ARTIFACTS, MLFLOW_DATABASE, MLFLOW_LOCK
from orchestrator.store.provenance import version
from orchestrator.store.steps import Store
from tasks.core.errors import InputError

if TYPE_CHECKING:
    from mlflow import MlflowClient

NEWEST_TESTED_SCHEMA, NEWEST_TESTED_MLFLOW = "a8f7c2d654e9", "3.19"  # pyproject.toml allows no newer MLflow
_LOCATIONS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)


def all_pages(search: Callable[..., Any], **arguments: Any) -> Iterator[Any]:
    """Everything that one of MLflow's searches finds."""
    page = search(**arguments)
    yield from page
    while page.token:
        page = search(**arguments, page_token=page.token)
        yield from page


def open_own_database(store: Store) -> "MlflowClient":
    """Open the store's database, migrated and following the store if need be. The caller holds MLflow's lock file."""
    mlflow, folder = import_mlflow(), store.files.local_folder()
    migrate(folder / MLFLOW_DATABASE)
    client = mlflow.MlflowClient(default_uri(store), default_uri(store))
    here = (folder / MLFLOW_ARTIFACTS).as_uri()
    experiments = all_pages(client.search_experiments, view_type=mlflow.entities.ViewType.ALL)
    known = {experiment.artifact_location or "" for experiment in experiments} - {here}
    left = [there for there in known if there.startswith("file:") and there.endswith(f"/{MLFLOW_ARTIFACTS}")]
    if left and NEWEST_TESTED_SCHEMA in known_schemas()[1:]:
        raise InputError(
            f"the store has moved, and its MLflow database still points at {left[0]}. masksweep can correct that up to "
            f"MLflow {NEWEST_TESTED_MLFLOW}, and this is {version('mlflow')}. Upgrade masksweep, or "
            "move the store back."
        )
    for there in left:
        replace_location(folder / MLFLOW_DATABASE, there, here)
    if left:
        tidy_models(store, client)
    return client


def replace_location(path: Path, there: str, here: str) -> None:
    """In one transaction, make every artifact location at or under `there` point under `here`."""
    with connect(path) as database, database:
        for table, column in _LOCATIONS:
            database.execute(
                f"UPDATE {table} SET {column} = :here || substr({column}, length(:there) + 1) "
                f"WHERE substr({column} || '/', 1, length(:there) + 1) = :there || '/'",
                {"here": here, "there": there},
            )


def _model_notes(store: Store) -> list[Path]:
    return list((store.files.local_folder() / MLFLOW_ARTIFACTS).glob(f"models/*/artifacts/{DATA_FOLDER}/{NOTE_FILE}"))


def tidy_models(store: Store, client: "MlflowClient") -> int:
    """Have each logged model share the store's weights, or let go of them. Returns the bytes kept for the registry."""
    registered = " ".join(
        f"{entry.source} {client.get_model_version_download_uri(entry.name, entry.version)}"
        for entry in all_pages(client.search_model_versions)
    )
    return sum(tidy_weights(note.parent, store, note.parents[2].name in registered) for note in _model_notes(store))


def free_pruned_weights(store: Store) -> int:
    """Let go of the logged models' links to weights that were pruned. Returns the bytes kept for the registry."""
    if not _model_notes(store):
        return 0
    with failures_explained(store, None), FileLock(store.files.local_folder() / MLFLOW_LOCK):
        return tidy_models(store, open_own_database(store))
