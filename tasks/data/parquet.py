"""Parquet files in the Hugging Face layout: an image column of encoded bytes and a label column."""

import json
import re
import threading
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tasks.core.errors import InputError, some
from tasks.core.hashing import digest_of, file_digests, stamp_of
from tasks.data.folders import files_under
from tasks.data.source import EVAL_NAMES, TRAIN_NAMES, WHOLE, Index, Source, changed

WINDOW_BYTES = 128 << 20  # training shuffles within this many bytes of row groups; twice that stays in memory
_LABEL_COLUMNS = ("label", "fine_label", "labels", "class", "target")


@dataclass(frozen=True)
class _RowGroup:
    file: str
    number: int
    first_row: int
    size: int


class ParquetSource(Source):
    def __init__(self, path: Path) -> None:
        super().__init__()
        self.root = path if path.is_dir() else path.parent
        self._files: dict[str, list[str]] = {}
        for name in sorted(files_under(path, (".parquet",))) if path.is_dir() else [path.name]:
            words = [
                word for word in re.split(r"[^a-z]+", name.lower()) if word in (*TRAIN_NAMES, *EVAL_NAMES, "extra")
            ]
            self._files.setdefault(words[-1] if words and path.is_dir() else WHOLE, []).append(name)
        self._groups: dict[str, tuple[list[_RowGroup], np.ndarray]] = {}
        self._held: OrderedDict[_RowGroup, pa.ChunkedArray] = OrderedDict()
        self._stamps: dict[str, str] = {}  # of the files, when they were first fingerprinted
        self._lock = threading.RLock()

    def _file(self, name: str) -> pq.ParquetFile:
        try:
            return pq.ParquetFile(self.root / name)
        except (OSError, pa.ArrowException) as error:
            raise InputError(f"cannot read {self.root / name} as Parquet: {error}. Fetch the file again.") from error

    @cached_property
    def _columns(self) -> tuple[str, str]:
        """The image column and the label column."""
        name = next(iter(self._files.values()))[0]
        schema = self._file(name).schema_arrow

        def holds_bytes(kind: pa.DataType) -> bool:
            if pa.types.is_struct(kind):
                return kind.get_field_index("bytes") >= 0
            return pa.types.is_binary(kind) or pa.types.is_large_binary(kind)

        images = [field.name for field in schema if holds_bytes(field.type)]
        labels = [column for wanted in _LABEL_COLUMNS for column in schema.names if column.lower() == wanted]
        if not images or not labels:
            raise InputError(
                f"{self.root / name} needs a column of image bytes and one named 'label'. It has "
                f"{some(schema.names, 10)}."
            )
        return images[0], labels[0]

    def _class_names(self, file: pq.ParquetFile) -> list[str]:
        described = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", b"{}"))
        feature = described.get("info", {}).get("features", {}).get(self._columns[1], {})
        names = [str(name) for name in feature.get("names") or ()]
        if len(set(names)) < len(names):  # ImageNet has two classes called crane
            return [f"{name} ({number})" for number, name in enumerate(names)]
        return names

    def _labels(self, name: str) -> list[str | None]:
        """Each row's class by name, since files that were built apart may number their classes differently."""
        file, column = self._file(name), self._columns[1]
        if column not in file.schema_arrow.names:
            raise InputError(f"{self.root / name} has no '{column}' column, unlike the other files. Move it away.")
        names = dict(enumerate(self._class_names(file) or self._recorded_classes))
        return [
            names.get(label) if names and isinstance(label, int) else None if label in (None, -1, "-1") else str(label)
            for label in file.read([column])[column].to_pylist()
        ]

    @cached_property
    def _recorded_classes(self) -> list[str]:
        lists = [self._class_names(self._file(names[0])) for names in self._files.values()]
        longest = max(lists, key=len)
        return list(dict.fromkeys(name for names in (longest, *lists) for name in names))

    @cached_property
    def _classes(self) -> list[str]:
        if self._recorded_classes:
            return self._recorded_classes
        seen = {label for names in self._files.values() for name in names for label in self._labels(name) if label}
        if seen and all(re.fullmatch(r"0|[1-9]\d{0,5}", label) for label in seen):
            return [str(number) for number in range(max(map(int, seen)) + 1)]
        return sorted(seen)

    def splits(self) -> list[str]:
        return list(self._files)

    def classes(self) -> list[str]:
        return self._classes

    def index(self, split: str) -> Index:
        names = self._files[split]
        shards = [match for name in names if (match := re.search(r"-\d+-of-(\d+)", name))]
        if len({Path(name).parent for name in names}) > 1:
            raise InputError(f"{self.root} has '{split}' files in several folders ({some(names, 3)}). Point at one.")
        if shards and len(shards) != int(shards[0][1]):
            self.notes.append(f"split '{split}' has {len(shards)} of its {int(shards[0][1])} shards")
        numbers = {name: number for number, name in enumerate(self._classes)}
        labels = np.array([numbers.get(label or "", -1) for name in names for label in self._labels(name)], np.int64)
        if (labels < 0).any():
            raise InputError(
                f"{self.root / names[0]}: {int((labels < 0).sum())} rows of split '{split}' are labelled -1 or not at "
                "all, as in an unlabelled test split. Choose a labelled one with split:, or use holdout:."
            )
        return Index([str(row) for row in range(len(labels))], labels)

    def digest(self, split: str, keys: Sequence[str]) -> str:
        with suppress(OSError):  # reading them gives the message
            self._stamps = {name: stamp_of(self.root / name) for name in self._files[split]} | self._stamps
        return digest_of([digest.hex() for digest in file_digests(self.root, self._files[split])])

    def _row_groups(self, split: str) -> tuple[list[_RowGroup], np.ndarray]:
        with self._lock:
            if split not in self._groups:
                groups, rows = [], 0
                for name in self._files[split]:
                    metadata = self._file(name).metadata
                    self._check_unchanged(name)
                    for number in range(metadata.num_row_groups):
                        groups.append(_RowGroup(name, number, rows, metadata.row_group(number).total_byte_size))
                        rows += metadata.row_group(number).num_rows
                self._groups[split] = groups, np.array([group.first_row for group in groups])
            return self._groups[split]

    def _group_of(self, split: str, key: str) -> _RowGroup:
        groups, starts = self._row_groups(split)
        return groups[np.searchsorted(starts, int(key), side="right") - 1]

    def open(self, split: str, key: str) -> bytes:
        group, column = self._group_of(split, key), self._columns[0]
        with self._lock:
            if group not in self._held:
                while self._held and sum(held.size for held in self._held) + group.size > 2 * WINDOW_BYTES:
                    self._held.popitem(last=False)
                try:
                    rows = self._file(group.file).read_row_group(group.number, [column])[column]
                finally:
                    self._check_unchanged(group.file)
                self._held[group] = rows
            self._held.move_to_end(group)
            cell = self._held[group][int(key) - group.first_row].as_py()
        return (cell["bytes"] if isinstance(cell, dict) else cell) or b""

    def _check_unchanged(self, name: str) -> None:
        path = self.root / name
        if name in self._stamps and (not path.exists() or stamp_of(path) != self._stamps[name]):
            raise changed(path)

    def where(self, split: str, key: str) -> str:
        return f"row {key} of the split, in {self.root / self._group_of(split, key).file}"

    def neighbourhoods(self, split: str, keys: Sequence[str], rng: np.random.Generator) -> np.ndarray:
        groups, starts = self._row_groups(split)
        order = rng.permutation(len(groups))
        windows = np.empty(len(groups), int)
        windows[order] = np.cumsum([groups[number].size for number in order]) // WINDOW_BYTES
        return windows[np.searchsorted(starts, np.array(keys, int), side="right") - 1]
