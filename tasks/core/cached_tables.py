"""Parquet tables in this machine's cache, which save reading a data set's files a second time."""

from contextlib import suppress

import pyarrow as pa
import pyarrow.parquet as pq

from tasks.core.atomic_files import replacing
from tasks.core.cache import cache_folder


class CachedTable:
    """One table in the cache folder, kept at `<folder>/<name>.parquet`.

    The content can always be computed again, so a missing, damaged or read-only cache costs time but is no error.
    """

    def __init__(self, folder: str, name: str) -> None:
        self._path = cache_folder() / folder / f"{name}.parquet"

    def read(self) -> pa.Table | None:
        """Return the cached table, or None if there is none or it is damaged."""
        with suppress(OSError, pa.ArrowException):
            return pq.read_table(self._path, page_checksum_verification=True)
        return None

    def write(self, table: pa.Table) -> None:
        """Replace the cached table atomically, or do nothing if the cache cannot be written."""
        with suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(self._path) as temporary, temporary.open("wb") as file:
                pq.write_table(table, file, write_page_checksum=True)
