"""Makes MLflow's new SQLite databases by copying one, since running all of its migrations takes seconds each time."""

import functools
import os
import sqlite3
from contextlib import closing
from pathlib import Path

FILE_VARIABLE = "MASKSWEEP_TEST_DATABASE"


def _copy(source, target):
    with closing(sqlite3.connect(source)) as original, closing(sqlite3.connect(target)) as copy:
        original.backup(copy)


@functools.cache
def install():
    """Patch MLflow in this process. The first database of a test run is made by MLflow, and the rest are its copies."""
    from mlflow.store.db import utils

    ready, initialise = Path(os.environ[FILE_VARIABLE]), utils._initialize_tables

    def initialise_by_copying(engine):
        path = engine.url.database
        if not utils._is_empty_database(engine):
            initialise(engine)
        elif ready.exists():
            _copy(ready, path)
        else:
            initialise(engine)
            partial = ready.with_suffix(f".{os.getpid()}")
            _copy(path, partial)
            partial.replace(ready)

    utils._initialize_tables = initialise_by_copying
    utils._get_latest_schema_revision = functools.cache(utils._get_latest_schema_revision)  # it reads every migration
