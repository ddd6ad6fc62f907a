"""What the sources that keep many images in each file have in common."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import pyarrow as pa

from tasks.core.errors import InputError, some
from tasks.core.hashing import digest_of, file_digests, stamp_of
from tasks.data.excluding import Exclusion
from tasks.data.leftovers import count_beside_shards
from tasks.data.listing import files_under
from tasks.data.records import read_record, write_record
from tasks.data.source import WHOLE, Source, changed
from tasks.data.split_names import check_shards, is_of_a_series, splits_of


class ShardedSource(Source):
    """A file's split is in its name or its folder's. One file that is given by itself has none."""

    ending: str

    def __init__(self, path: Path, exclusion: Exclusion) -> None:
        super().__init__()
        self._is_one_file, self._exclusion = not path.is_dir(), exclusion
        self.root = path.parent if self._is_one_file else path
        self._files: dict[str, list[str]] = {}
        self._excluded: dict[str, list[str]] = {}
        for name, split in ({path.name: WHOLE} if self._is_one_file else self._splits_of_files()).items():
            (self._excluded if exclusion.matches(name) else self._files).setdefault(split, []).append(name)
        self._stamps: dict[str, str] = {}  # of the files, when they were first fingerprinted

    def _splits_of_files(self) -> dict[str, str]:
        found = sorted(files_under(self.root, (self.ending,), others=True))
        names = [name for name in found if name.lower().endswith(self.ending)]
        self._check_others([name for name in found if not name.lower().endswith(self.ending)], set(names))
        # datasets.map() leaves its cache files beside the data.
        return splits_of([name for name in names if not re.search(r"(^|/)cache-\w+\.arrow$", name)])

    def _check_others(self, others: list[str], shards: set[str]) -> None:
        """Refuse a shard that cannot be read under its present name, such as test-2.tar.part, and count the rest."""
        others = [name for name in others if not self._exclusion.matches(name)]
        for name in others if shards else ():
            meant = re.sub(rf"(?i)({re.escape(self.ending)})\.[^/]+$", r"\1", re.sub(r"\.tgz$", ".tar.gz", name))
            if meant.lower().endswith(self.ending) and meant not in shards and is_of_a_series(meant, shards):
                raise InputError(
                    f"{self.root / name} looks like a shard that is compressed or unfinished, and would be left out. "
                    f"Unpack it or fetch it again, or name it in exclude: on the dataset."
                )
        if counted := count_beside_shards(others):
            self.notes.append(f"files beside the shards that are not read: {counted}")

    def splits(self) -> list[str]:
        return list(self._files)

    def _whole_split(self, split: str) -> list[str]:
        """A split's files. Raises InputError if they are not one whole series of shards."""
        names, excluded = self._files[split], self._excluded.get(split, [])
        if self._is_one_file:
            if (shard := re.search(r"\d-of-(\d+)", names[0])) and int(shard[1]) > 1:
                self.notes.append(f"the images are those of {names[0]} alone, one of {int(shard[1])} shards")
            return names
        check_shards(self.root, split, self._files, excluded)
        if not all(is_of_a_series(name, names[:1]) for name in names):
            self.notes.append(f"these files are read as one split, since they share a folder: {some(names, 4)}")
        if excluded:
            self.notes.append(f"exclude leaves out {len(excluded):,} files of split '{split}' ({some(excluded, 2)})")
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

    def _remembered(self, name: str, what: object, scan: Callable[[str], pa.Table]) -> pa.Table:
        """What `scan` finds in a file, which is gone through again only if it has changed. `what` names the scan."""
        path = self.root / name
        try:
            record = [what, str(path.resolve()), stamp_of(path)]
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}. Restore or remove it.") from error
        if (table := read_record(record)) is None:
            write_record(record, table := scan(name))
        return table
