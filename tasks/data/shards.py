"""What the sources that keep many images in each file have in common."""

import os
import re
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from tasks.core.cache import cache_folder
from tasks.core.errors import InputError, some
from tasks.core.hashing import digest_of, file_digests, stamp_of
from tasks.data.classes import split_named_in
from tasks.data.listing import files_under
from tasks.data.source import WHOLE, Source, changed


class ShardedSource(Source):
    """A file's split is in its name or its folder's. One file that is given by itself has none."""

    ending: str

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.root = path if path.is_dir() else path.parent
        self._files: dict[str, list[str]] = {}
        for name in sorted(files_under(path, (self.ending,))) if path.is_dir() else [path.name]:
            if not re.search(r"(^|/)cache-\w+\.arrow$", name):  # what datasets.map() leaves beside the data
                self._files.setdefault(split_named_in(name) if path.is_dir() else WHOLE, []).append(name)
        self._stamps: dict[str, str] = {}  # of the files, when they were first fingerprinted

    def splits(self) -> list[str]:
        return list(self._files)

    def _whole_split(self, split: str) -> list[str]:
        """Its files, once they have been looked over."""
        names = self._files[split]
        shards = [match for name in names if (match := re.search(r"-\d+-of-(\d+)", name))]
        if len({Path(name).parent for name in names}) > 1:
            raise InputError(f"{self.root} has '{split}' files in several folders ({some(names, 3)}). Point at one.")
        if shards and len(shards) != int(shards[0][1]):
            self.notes.append(f"split '{split}' has {len(shards)} of its {int(shards[0][1])} shards")
        return names

    def _unlabelled(self, split: str, count: int) -> InputError:
        return InputError(
            f"{self.root / self._files[split][0]}: {count} rows of split '{split}' are labelled -1 or not at "
            "all, as in an unlabelled test split. Choose a labelled one with split:, or use holdout:."
        )

    def digest(self, split: str, keys: Sequence[str]) -> str:
        with suppress(OSError):  # reading them gives the message
            self._stamps = {name: stamp_of(self.root / name) for name in self._files[split]} | self._stamps
        return digest_of([digest.hex() for digest in file_digests(self.root, self._files[split])])

    def _check_unchanged(self, name: str) -> None:
        path = self.root / name
        if name in self._stamps and (not path.exists() or stamp_of(path) != self._stamps[name]):
            raise changed(path)

    def _remembered(self, name: str, what: str, scan: Callable[[str], pa.Table]) -> pa.Table:
        """What `scan` finds in a file, which is gone through again only if it has changed."""
        path = self.root / name
        try:
            record = cache_folder() / "scans" / f"{digest_of([what, str(path.resolve()), stamp_of(path)])}.parquet"
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}. Restore or remove it.") from error
        with suppress(OSError, pa.ArrowException):
            return pq.read_table(record, page_checksum_verification=True)
        table = scan(name)
        with suppress(OSError):  # a read-only cache only costs time
            record.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=record.parent, delete=False) as file:
                pq.write_table(table, file, write_page_checksum=True)
            os.replace(file.name, record)
        return table
