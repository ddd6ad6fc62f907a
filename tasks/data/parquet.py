"""Reading Parquet and Arrow files in the Hugging Face layout: a column of encoded images and a column of labels."""

import json
import threading
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa

from tasks.core.errors import InputError, some
from tasks.core.hashing import digest_of
from tasks.data.classes import ordered_classes
from tasks.data.exclusion import Exclusion
from tasks.data.label_values import class_name
from tasks.data.shards import ShardedSource
from tasks.data.source import Index, short_hash
from tasks.data.table_files import (
    ArrowFile,
    ParquetFile,
    byte_columns,
    choose_image_column,
    choose_label_column,
    image_bytes,
)

WINDOW_BYTES = 128 << 20  # training shuffles within this many bytes of row groups; twice that stays in memory
_LABEL_COLUMNS = ("label", "fine_label", "labels", "class", "target", "category", "cls", "class_id", "label_id")


@dataclass(frozen=True)
class _RowGroup:
    """The location and size in bytes of one Parquet row group.

    `number` is its position in `file`, and `first_row` is the index of its first row within the whole split.
    """

    file: str
    number: int
    first_row: int
    size: int


class ParquetSource(ShardedSource):
    """A reader for Parquet shards, which loads one row group at a time and keeps the most recent ones in memory."""

    ending = ".parquet"
    _reader = ParquetFile

    def __init__(self, path: Path, exclusion: Exclusion) -> None:
        super().__init__(path, exclusion)
        self._groups: dict[str, tuple[list[_RowGroup], np.ndarray]] = {}
        self._loaded_groups: OrderedDict[_RowGroup, pa.ChunkedArray] = OrderedDict()
        self._lock = threading.RLock()

    def _file(self, name: str) -> ParquetFile:
        try:
            return self._reader(self.root / name)
        except (OSError, pa.ArrowException) as error:
            raise InputError(
                f"cannot read {self.root / name} as {self._reader.form}: {error}. Fetch the file again."
            ) from error

    @property
    def _first_file(self) -> tuple[Path, ParquetFile]:
        name = next(iter(self._files.values()))[0]
        return self.root / name, self._file(name)

    @cached_property
    def _columns(self) -> tuple[str, str]:
        """The names of the image column and of the label column."""
        path, file = self._first_file
        images = byte_columns(file.schema)
        names = file.schema.names
        labels = [column for wanted in _LABEL_COLUMNS for column in names if column.lower() == wanted]
        if not images or not labels:
            raise InputError(f"{path} needs a column of image bytes and one named 'label'. It has {some(names, 10)}.")
        return choose_image_column(path, images), choose_label_column(path, file, labels)

    def _class_names(self, file: ParquetFile) -> list[str]:
        """Return the class names in a file's Hugging Face metadata, or an empty list if it records none."""
        described = json.loads((file.schema.metadata or {}).get(b"huggingface", b"{}"))
        feature = described.get("info", {}).get("features", {}).get(self._columns[1], {})
        names = [str(name) for name in feature.get("names") or ()]
        if len(set(names)) < len(names):  # ImageNet has two classes called crane
            return [f"{name} ({number})" for number, name in enumerate(names)]
        return names

    def _labels(self, name: str) -> list[str | None]:
        """Return the class name of each row in a file, or None for a row without a label.

        Names are used because files that were written separately may number their classes differently.
        """
        file = self._file(name)
        path = self.root / name
        column = self._columns[1]
        if column not in file.schema.names:
            raise InputError(f"{path} has no '{column}' column, unlike the other files. Move it away.")
        classes = self._class_names(file) or self._recorded_classes
        name_of_number = {str(number): recorded for number, recorded in enumerate(classes)}
        labels = []
        for value in file.column(column).to_pylist():
            label = class_name(value, path)
            if classes and not isinstance(value, str):
                label = name_of_number.get(label or "")
            labels.append(label)
        return labels

    @cached_property
    def _recorded_classes(self) -> list[str]:
        """All the class names that the splits' Hugging Face metadata lists, in the order of the longest such list."""
        lists = [self._class_names(self._file(names[0])) for names in self._files.values()]
        longest = max(lists, key=len)
        return list(dict.fromkeys(name for names in (longest, *lists) for name in names))

    @cached_property
    def _classes(self) -> list[str]:
        if self._recorded_classes:
            return self._recorded_classes
        seen = {label for names in self._files.values() for name in names for label in self._labels(name) if label}
        return ordered_classes(seen)

    def classes(self) -> list[str]:
        return self._classes

    def index(self, split: str) -> Index:
        names = self._checked_files(split)
        numbers = {name: number for number, name in enumerate(self._classes)}
        labels = np.array([numbers.get(label or "", -1) for name in names for label in self._labels(name)], np.int64)
        if (labels < 0).any():
            raise self._unlabelled_error(split, int((labels < 0).sum()))
        return Index([str(row) for row in range(len(labels))], labels)

    def keys(self, split: str) -> Iterable[str]:
        return map(str, range(sum(rows for name in self._files[split] for rows, _ in self._file(name).groups())))

    def digest(self, split: str, keys: Sequence[str]) -> str:
        """Return a digest of a split's files.

        If the images are not in the first column that holds bytes, the digest also covers their column's name.
        """
        digest = super().digest(split, keys)
        column = self._columns[0]
        return digest if column == byte_columns(self._first_file[1].schema)[0] else digest_of([digest, column])

    def _hashes_in(self, name: str) -> pa.Table:
        """Read every image in one file, and return a table of their hashes in row order."""
        file = self._file(name)
        path = self.root / name
        entries = (entry for number in range(len(file.groups())) for entry in self._images_in(name, file, number))
        return pa.table({"hash": pa.array([short_hash(image_bytes(entry, path)) for entry in entries], pa.int64())})

    def _images_in(self, name: str, file: ParquetFile, group: int) -> pa.ChunkedArray:
        try:
            return file.group(group, self._columns[0])
        except (OSError, KeyError, pa.ArrowException) as error:
            raise InputError(
                f"cannot read the column '{self._columns[0]}' of {self.root / name}: {error}. Fetch the file again."
            ) from error

    def image_hashes(self, split: str, keys: Sequence[str]) -> np.ndarray:
        tables = [self._cached_scan(name, ["hashes", self._columns[0]], self._hashes_in) for name in self._files[split]]
        return pa.concat_tables(tables)["hash"].to_numpy()[np.array(keys, int)]

    def _row_groups(self, split: str) -> tuple[list[_RowGroup], np.ndarray]:
        """Return the row groups of all of a split's files, and the row of the split at which each group starts."""
        with self._lock:
            if split not in self._groups:
                groups = []
                rows = 0
                for name in self._files[split]:
                    sizes = self._file(name).groups()
                    self._check_unchanged(name)
                    for number, (count, size) in enumerate(sizes):
                        groups.append(_RowGroup(name, number, rows, size))
                        rows += count
                self._groups[split] = groups, np.array([group.first_row for group in groups])
            return self._groups[split]

    def _group_of(self, split: str, key: str) -> _RowGroup:
        groups, starts = self._row_groups(split)
        return groups[np.searchsorted(starts, int(key), side="right") - 1]

    def open(self, split: str, key: str) -> bytes:
        group = self._group_of(split, key)
        with self._lock:
            if group not in self._loaded_groups:
                self._make_room_for(group)
                try:
                    rows = self._images_in(group.file, self._file(group.file), group.number)
                finally:
                    self._check_unchanged(group.file)
                self._loaded_groups[group] = rows
            self._loaded_groups.move_to_end(group)
            return image_bytes(self._loaded_groups[group][int(key) - group.first_row], self.root / group.file)

    def _make_room_for(self, group: _RowGroup) -> None:
        """Drop the least recently used row groups from memory, until this one fits beside the rest."""
        loaded = self._loaded_groups
        while loaded and sum(other.size for other in loaded) + group.size > 2 * WINDOW_BYTES:
            loaded.popitem(last=False)

    def where(self, split: str, key: str) -> str:
        return f"row {key} of the split, in {self.root / self._group_of(split, key).file}"

    def neighbourhoods(self, split: str, keys: Sequence[str], rng: np.random.Generator) -> np.ndarray:
        """Return a group number per image [N], such that the images of one group are cheap to read together.

        Each group is a random set of Parquet row groups that take about `WINDOW_BYTES` in all.
        """
        groups, starts = self._row_groups(split)
        order = rng.permutation(len(groups))
        windows = np.empty(len(groups), int)
        windows[order] = np.cumsum([groups[number].size for number in order]) // WINDOW_BYTES
        return windows[np.searchsorted(starts, np.array(keys, int), side="right") - 1]


class ArrowSource(ParquetSource):
    """A reader for the Arrow files that `save_to_disk` writes in Hugging Face's datasets library."""

    ending = ".arrow"
    _reader = ArrowFile

    def open(self, split: str, key: str) -> bytes:
        self._check_unchanged(self._group_of(split, key).file)  # a memory map shows any later change to its file
        return super().open(split, key)
