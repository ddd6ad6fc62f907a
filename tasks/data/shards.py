"""The base class of the readers for data sets that pack many images into each file (Parquet, Arrow and tar)."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import pyarrow as pa

from tasks.core.cached_tables import CachedTable
from tasks.core.errors import InputError, some
from tasks.core.hashing import digest_of, file_digests, stamp_of
from tasks.data.exclusion import Exclusion
from tasks.data.file_listing import files_under
from tasks.data.source import WHOLE, Source, changed
from tasks.data.split_names import check_shards, is_in_same_series, splits_from_names
from tasks.data.unread_files import count_beside_shards


class ShardedSource(Source):
    """The base class of readers for a folder of shards, which are files that each hold many images.

    A shard's split comes from its own name or its folder's. If the path is a single file, it is read without splits.
    """

    ending: str

    def __init__(self, path: Path, exclusion: Exclusion) -> None:
        super().__init__()
        self._is_one_file = not path.is_dir()
        self._exclusion = exclusion
        self.root = path.parent if self._is_one_file else path
        self._files: dict[str, list[str]] = {}  # by split
        self._excluded: dict[str, list[str]] = {}  # by split
        splits = {path.name: WHOLE} if self._is_one_file else self._splits_of_files()
        for name, split in splits.items():
            if exclusion.matches(name):
                self._excluded.setdefault(split, []).append(name)
            else:
                self._files.setdefault(split, []).append(name)
        self._stamps: dict[str, str] = {}  # each file's size, times and inode when it was first fingerprinted

    def _splits_of_files(self) -> dict[str, str]:
        """Find the shards under the data set's folder, and return the split of each."""
        found = sorted(files_under(self.root, (self.ending,), others=True))
        names = [name for name in found if name.lower().endswith(self.ending)]
        self._check_others([name for name in found if not name.lower().endswith(self.ending)], set(names))
        # datasets.map() leaves its cache files beside the data.
        return splits_from_names([name for name in names if not re.search(r"(^|/)cache-\w+\.arrow$", name)])

    def _check_others(self, others: list[str], shards: set[str]) -> None:
        """Refuse any file that looks like a compressed or unfinished shard (test-2.tar.part).

        Other files beside the shards are counted in a message for the user.
        """
        others = [name for name in others if not self._exclusion.matches(name)]
        for name in others:
            # The name that this file would have as a finished shard.
            meant = re.sub(r"\.tgz$", ".tar.gz", name)
            meant = re.sub(rf"(?i)({re.escape(self.ending)})\.[^/]+$", r"\1", meant)
            if meant.lower().endswith(self.ending) and meant not in shards and is_in_same_series(meant, shards):
                raise InputError(
                    f"{self.root / name} looks like a shard that is compressed or unfinished, and would be left out. "
                    f"Unpack it or fetch it again, or name it in exclude: on the dataset."
                )
        counted = count_beside_shards(others)
        if counted:
            self.notes.append(f"files beside the shards that are not read: {counted}")

    def splits(self) -> list[str]:
        return list(self._files)

    def _checked_files(self, split: str) -> list[str]:
        """Return a split's files, after checking that they form one complete series of shards."""
        names = self._files[split]
        excluded = self._excluded.get(split, [])
        if self._is_one_file:
            shard = re.search(r"\d-of-(\d+)", names[0])
            if shard and int(shard[1]) > 1:
                self.notes.append(f"the images are those of {names[0]} alone, one of {int(shard[1])} shards")
            return names
        check_shards(self.root, split, self._files, excluded)
        if not all(is_in_same_series(name, names[:1]) for name in names):
            self.notes.append(f"these files are read as one split, since they share a folder: {some(names, 4)}")
        if excluded:
            self.notes.append(f"exclude leaves out {len(excluded):,} files of split '{split}' ({some(excluded, 2)})")
        return names

    def _unlabelled_error(self, split: str, count: int) -> InputError:
        return InputError(
            f"{self.root / self._files[split][0]}: {count} rows of split '{split}' are labelled -1 or not at "
            "all, as in an unlabelled test split. Choose a labelled one with split:, or use holdout:."
        )

    def digest(self, split: str, keys: Sequence[str]) -> str:
        with suppress(OSError):  # file_digests, below, reports a file that cannot be read
            self._stamps = {name: stamp_of(self.root / name) for name in self._files[split]} | self._stamps
        return digest_of([digest.hex() for digest in file_digests(self.root, self._files[split])])

    def _check_unchanged(self, name: str) -> None:
        """Raise `InputError` if a shard has been changed or removed since it was fingerprinted."""
        path = self.root / name
        if name in self._stamps and (not path.exists() or stamp_of(path) != self._stamps[name]):
            raise changed(path)

    def _cached_scan(self, name: str, scan_key: object, scan: Callable[[str], pa.Table]) -> pa.Table:
        """Return the table that the function `scan` makes from the shard file `name`, such as a list of its images.

        The table is cached on this machine until the file changes. `scan_key` is a JSON value that tells this table
        from other tables made from the same file.
        """
        path = self.root / name
        try:
            cache = CachedTable("scans", digest_of([scan_key, str(path.resolve()), stamp_of(path)]))
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}. Restore or remove it.") from error
        table = cache.read()
        if table is None:
            table = scan(name)
            cache.write(table)
        return table
