"""Parquet and Arrow files in the Hugging Face layout: an image column of encoded bytes and a label column."""

import json
import threading
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tasks.core.errors import InputError, some
from tasks.core.hashing import digest_of
from tasks.data.classes import in_order
from tasks.data.excluding import Exclusion
from tasks.data.label_values import class_name
from tasks.data.shards import ShardedSource
from tasks.data.source import Index, short_hash

WINDOW_BYTES = 128 << 20  # training shuffles within this many bytes of row groups; twice that stays in memory
_IMAGE_COLUMNS = ("image", "img", "images", "image_bytes", "jpg", "jpeg", "png", "webp")
_LABEL_COLUMNS = ("label", "fine_label", "labels", "class", "target", "category", "cls", "class_id", "label_id")


@dataclass(frozen=True)
class _RowGroup:
    file: str
    number: int
    first_row: int
    size: int


class _ParquetFile:
    form = "Parquet"

    def __init__(self, path: Path) -> None:
        self._file = pq.ParquetFile(path)
        self.schema: pa.Schema = self._file.schema_arrow

    def column(self, name: str) -> pa.ChunkedArray:
        return self._file.read([name])[name]

    def groups(self) -> list[tuple[int, int]]:
        """Each one's rows and bytes."""
        groups = map(self._file.metadata.row_group, range(self._file.num_row_groups))
        return [(group.num_rows, group.total_byte_size) for group in groups]

    def group(self, number: int, column: str) -> pa.ChunkedArray:
        return self._file.read_row_group(number, [column])[column]


class _ArrowFile(_ParquetFile):
    """It is mapped and not read, and is one group, in which any row is as near as any other."""

    form = "Arrow"

    def __init__(self, path: Path) -> None:
        mapped = pa.memory_map(str(path))
        self._table = (pa.ipc.open_file if mapped.read_at(6, 0) == b"ARROW1" else pa.ipc.open_stream)(mapped).read_all()
        self.schema = self._table.schema

    def column(self, name: str) -> pa.ChunkedArray:
        return self._table[name]

    def groups(self) -> list[tuple[int, int]]:
        return [(len(self._table), 0)]

    def group(self, number: int, column: str) -> pa.ChunkedArray:
        return self._table[column]


def _bytes_of(cell: pa.Scalar, file: Path) -> bytes:
    """The encoded image in a cell of `file`."""
    value = cell.as_py()
    if not isinstance(value, dict):
        return value or b""
    if value["bytes"] is None and value.get("path"):
        raise InputError(
            f"{file} holds the paths of its images ({value['path']}), not the images. Embed them, as the datasets "
            "library's save_to_disk does, or point path: at a folder of the images, with a labels: file."
        )
    return value["bytes"] or b""


def _byte_columns(schema: pa.Schema) -> list[str]:
    """The columns that could hold encoded images."""

    def holds_bytes(kind: pa.DataType) -> bool:
        if pa.types.is_struct(kind):
            return kind.get_field_index("bytes") >= 0
        return pa.types.is_binary(kind) or pa.types.is_large_binary(kind)

    return [field.name for field in schema if holds_bytes(field.type)]


def _image_column(path: Path, candidates: list[str]) -> str:
    """The only column of bytes, or else the one that is named like an image."""
    called_image = [name for name in candidates if name.lower() == "image"]
    for names in (candidates, called_image, [name for name in candidates if name.lower() in _IMAGE_COLUMNS]):
        if len(names) == 1:
            return names[0]
    raise InputError(f"cannot tell which column of {path} holds the images: {some(candidates)}. Name it 'image'.")


def _label_column(path: Path, file: _ParquetFile, candidates: list[str]) -> str:
    """The first of the candidates, if it is called label or all of them sort the images into the same classes."""
    if len(candidates) > 1 and candidates[0].lower() not in ("label", "fine_label"):
        columns = [list(map(str, file.column(name).to_pylist())) for name in candidates]
        if {len(set(column)) for column in columns} != {len(set(zip(*columns, strict=True)))}:
            raise InputError(
                f"cannot tell which column of {path} holds the labels: {some(candidates)}. Name it 'label'."
            )
    return candidates[0]


class ParquetSource(ShardedSource):
    ending = ".parquet"
    _reader = _ParquetFile

    def __init__(self, path: Path, exclusion: Exclusion) -> None:
        super().__init__(path, exclusion)
        self._groups: dict[str, tuple[list[_RowGroup], np.ndarray]] = {}
        self._held: OrderedDict[_RowGroup, pa.ChunkedArray] = OrderedDict()
        self._lock = threading.RLock()

    def _file(self, name: str) -> _ParquetFile:
        try:
            return self._reader(self.root / name)
        except (OSError, pa.ArrowException) as error:
            raise InputError(
                f"cannot read {self.root / name} as {self._reader.form}: {error}. Fetch the file again."
            ) from error

    @property
    def _first_file(self) -> tuple[Path, _ParquetFile]:
        name = next(iter(self._files.values()))[0]
        return self.root / name, self._file(name)

    @cached_property
    def _columns(self) -> tuple[str, str]:
        """The image column and the label column."""
        path, file = self._first_file
        images, names = _byte_columns(file.schema), file.schema.names
        labels = [column for wanted in _LABEL_COLUMNS for column in names if column.lower() == wanted]
        if not images or not labels:
            raise InputError(f"{path} needs a column of image bytes and one named 'label'. It has {some(names, 10)}.")
        return _image_column(path, images), _label_column(path, file, labels)

    def _class_names(self, file: _ParquetFile) -> list[str]:
        described = json.loads((file.schema.metadata or {}).get(b"huggingface", b"{}"))
        feature = described.get("info", {}).get("features", {}).get(self._columns[1], {})
        names = [str(name) for name in feature.get("names") or ()]
        if len(set(names)) < len(names):  # ImageNet has two classes called crane
            return [f"{name} ({number})" for number, name in enumerate(names)]
        return names

    def _labels(self, name: str) -> list[str | None]:
        """Each row's class by name, since files that were built apart may number their classes differently."""
        file, column = self._file(name), self._columns[1]
        if column not in file.schema.names:
            raise InputError(f"{self.root / name} has no '{column}' column, unlike the other files. Move it away.")
        names = {str(number): own for number, own in enumerate(self._class_names(file) or self._recorded_classes)}
        path, labels = self.root / name, []
        for value in file.column(column).to_pylist():
            label = class_name(value, path)
            labels.append(names.get(label or "") if names and not isinstance(value, str) else label)
        return labels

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
        return in_order(seen)

    def classes(self) -> list[str]:
        return self._classes

    def index(self, split: str) -> Index:
        names = self._whole_split(split)
        numbers = {name: number for number, name in enumerate(self._classes)}
        labels = np.array([numbers.get(label or "", -1) for name in names for label in self._labels(name)], np.int64)
        if (labels < 0).any():
            raise self._unlabelled(split, int((labels < 0).sum()))
        return Index([str(row) for row in range(len(labels))], labels)

    def keys(self, split: str) -> Iterable[str]:
        return map(str, range(sum(rows for name in self._files[split] for rows, _ in self._file(name).groups())))

    def digest(self, split: str, keys: Sequence[str]) -> str:
        """The files' digest. It names the image column too, unless that is the first column of bytes."""
        digest, column = super().digest(split, keys), self._columns[0]
        return digest if column == _byte_columns(self._first_file[1].schema)[0] else digest_of([digest, column])

    def _hashes_in(self, name: str) -> pa.Table:
        file, path = self._file(name), self.root / name
        cells = (cell for number in range(len(file.groups())) for cell in self._images_in(name, file, number))
        return pa.table({"hash": pa.array([short_hash(_bytes_of(cell, path)) for cell in cells], pa.int64())})

    def _images_in(self, name: str, file: _ParquetFile, group: int) -> pa.ChunkedArray:
        try:
            return file.group(group, self._columns[0])
        except (OSError, KeyError, pa.ArrowException) as error:
            raise InputError(
                f"cannot read the column '{self._columns[0]}' of {self.root / name}: {error}. Fetch the file again."
            ) from error

    def image_hashes(self, split: str, keys: Sequence[str]) -> np.ndarray:
        tables = [self._remembered(name, ["hashes", self._columns[0]], self._hashes_in) for name in self._files[split]]
        return pa.concat_tables(tables)["hash"].to_numpy()[np.array(keys, int)]

    def _row_groups(self, split: str) -> tuple[list[_RowGroup], np.ndarray]:
        with self._lock:
            if split not in self._groups:
                groups, rows = [], 0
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
            if group not in self._held:
                while self._held and sum(held.size for held in self._held) + group.size > 2 * WINDOW_BYTES:
                    self._held.popitem(last=False)
                try:
                    rows = self._images_in(group.file, self._file(group.file), group.number)
                finally:
                    self._check_unchanged(group.file)
                self._held[group] = rows
            self._held.move_to_end(group)
            return _bytes_of(self._held[group][int(key) - group.first_row], self.root / group.file)

    def where(self, split: str, key: str) -> str:
        return f"row {key} of the split, in {self.root / self._group_of(split, key).file}"

    def neighbourhoods(self, split: str, keys: Sequence[str], rng: np.random.Generator) -> np.ndarray:
        groups, starts = self._row_groups(split)
        order = rng.permutation(len(groups))
        windows = np.empty(len(groups), int)
        windows[order] = np.cumsum([groups[number].size for number in order]) // WINDOW_BYTES
        return windows[np.searchsorted(starts, np.array(keys, int), side="right") - 1]


class ArrowSource(ParquetSource):
    """What the datasets library's `save_to_disk` writes."""

    ending = ".arrow"
    _reader = _ArrowFile

    def open(self, split: str, key: str) -> bytes:
        self._check_unchanged(self._group_of(split, key).file)  # a mapping follows its file
        return super().open(split, key)
