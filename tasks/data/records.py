"""Tables in this machine's cache that remember what a scan of a data set's files has found."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from tasks.core.cache import cache_folder
from tasks.core.hashing import digest_of


def _path(key: object) -> Path:
    return cache_folder() / "scans" / f"{digest_of(key)}.parquet"


def read_record(key: object) -> pa.Table | None:
    """The table that was written under this JSON value. None if there is none, or it is damaged."""
    with suppress(OSError, pa.ArrowException):
        return pq.read_table(_path(key), page_checksum_verification=True)
    return None


def write_record(key: object, table: pa.Table) -> None:
    """Save a table atomically. A read-only cache only costs time, so that is no error."""
    path = _path(key)
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            pq.write_table(table, file, write_page_checksum=True)
        os.replace(file.name, path)
