"""Migrates a store's own MLflow database to a new schema after MLflow has been upgraded."""

import os
import sqlite3
import subprocess
import sys
from contextlib import closing
from functools import cache
from pathlib import Path

from orchestrator.store.provenance import version
from orchestrator.tracking.connection import QUIET, import_mlflow
from tasks.core.errors import InputError


def connect(path: Path) -> closing[sqlite3.Connection]:
    """Open an SQLite database, as a context that closes the connection."""
    return closing(sqlite3.connect(path, timeout=60))


@cache
def known_schemas() -> list[str]:
    """Return the database schema revisions that the installed MLflow knows, newest first.

    MLflow can use a database only if it is at the newest revision.
    """
    from alembic.script import ScriptDirectory

    scripts = ScriptDirectory(str(Path(import_mlflow().__path__[0], "store", "db_migrations")))
    return [script.revision for script in scripts.walk_revisions()]


def _schema_of(path: Path) -> str | None:
    """Return the schema revision of an MLflow database, or None if the database has not been set up yet."""
    if not path.exists():
        return None
    with connect(path) as database:
        if not database.execute("SELECT 1 FROM sqlite_master WHERE name = 'alembic_version'").fetchone():
            return None
        row = database.execute("SELECT version_num FROM alembic_version").fetchone()
    return row[0] if row else None


def _copy(source: Path, target: Path) -> None:
    """Copy a database with SQLite's own backup, which is atomic and safe while others have either file open."""
    with connect(source) as original, connect(target) as copy:
        original.backup(copy)


def migrate(path: Path) -> None:
    """Bring an MLflow database up to the installed MLflow's schema, and keep a backup of it as it was.

    MLflow's migrations are not atomic, so they run on a copy, which replaces the database only if all succeed.
    """
    schema = _schema_of(path)
    if schema is None or schema == known_schemas()[0]:
        return
    if schema not in known_schemas():
        raise InputError(
            f"{path} was written by a newer MLflow than {version('mlflow')}. Upgrade MLflow: pip install -U mlflow."
        )
    backup = path.with_name(f"{path.name}.{schema}.backup")
    working = path.with_name(f"{path.name}.migrating")
    try:
        working.unlink(missing_ok=True)
        _copy(path, backup)
        _copy(path, working)
        command = [sys.executable, "-P", "-m", "mlflow", "db", "upgrade", f"sqlite:///{working}"]
        upgrade = subprocess.run(command, env=os.environ | QUIET, capture_output=True, text=True, errors="replace")
        if upgrade.returncode:
            raise InputError(
                f"MLflow {version('mlflow')} could not migrate {path}, which is unchanged. Install the MLflow that "
                f"wrote it, or see why this fails on a copy: mlflow db upgrade sqlite:///{backup}"
            )
        _copy(working, path)
    finally:
        working.unlink(missing_ok=True)
