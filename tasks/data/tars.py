"""Reading WebDataset shards: tar files in which each image, NAME.jpg, lies beside its label, NAME.cls.

The shards are not unpacked. Each image is read straight from its offset in the tar file.
"""

import json
import tarfile
import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tasks.core.activity import mark_activity
from tasks.core.errors import InputError, some
from tasks.data.classes import ordered_classes
from tasks.data.exclusion import Exclusion
from tasks.data.file_listing import IMAGE_ENDINGS
from tasks.data.label_values import class_name
from tasks.data.shards import ShardedSource
from tasks.data.source import Index, short_hash
from tasks.data.unread_files import is_unsupported_image_name, unread_images_error

_LABEL_ENDINGS = ("cls", "cls.txt", "class", "label")
_LABEL_KEYS = ("label", "cls", "class")
_LONGEST_LABEL_FILE = 1 << 20
_SCAN = pa.schema({"image": pa.string(), "start": pa.int64(), "size": pa.int64(), "label": pa.string()})


def _label_in(ending: str, content: bytes, shard: Path) -> str | None:
    """Return the class name in a tar member that is a label file or a JSON file, or None if it gives none."""
    if ending != "json":
        return class_name(content.decode().strip(), shard)
    record = json.loads(content)
    given = [record[key] for key in _LABEL_KEYS if isinstance(record, dict) and record.get(key) is not None]
    return class_name(given[0], shard) if given else None


def _check_end(path: Path, offset: int) -> None:
    """Raise `tarfile.ReadError` unless a tar file really ends at `offset`, where `tarfile` stopped reading.

    `tarfile` stops without an error at a cut between members, at a damaged header, and at the seam of two joined files.
    """
    if path.stat().st_size < offset + tarfile.BLOCKSIZE:
        raise tarfile.ReadError("it is cut off")
    with path.open("rb") as file:
        file.seek(offset)
        if any(block.strip(b"\0") for block in iter(lambda: file.read(1 << 20), b"")):
            raise tarfile.ReadError(f"it is damaged, or another file is joined to it, after byte {offset:,}")


def _scan(path: Path, exclusion: Exclusion) -> pa.Table:
    """List a tar shard's images with their offsets, sizes and labels, without reading the images themselves.

    The files of one sample share their path up to the first dot in their name.
    """
    images: dict[str, tuple[str, int, int]] = {}  # by sample: the image's name, offset and size
    file_labels: dict[str, str] = {}
    json_labels: dict[str, str] = {}
    excluded: set[str] = set()
    unsupported: list[str] = []
    with tarfile.open(path, "r:") as tar:
        for member in tar:
            folder, _, name = member.name.removeprefix("./").rpartition("/")
            stem, _, ending = name.partition(".")
            sample = f"{folder}/{stem}"
            ending = ending.lower()
            if not member.isfile() or not stem:
                continue
            if exclusion.matches(member.name):
                excluded.add(sample)
            elif is_unsupported_image_name(name):
                unsupported.append(member.name)
            elif f".{ending}".endswith(IMAGE_ENDINGS):
                if sample in images:
                    raise InputError(
                        f"{path} has two images in one sample ({images[sample][0]}, {name}). Keep one, or use exclude:."
                    )
                images[sample] = member.name.removeprefix("./"), member.offset_data, member.size
            elif ending in (*_LABEL_ENDINGS, "json") and member.size <= _LONGEST_LABEL_FILE:
                content = tar.extractfile(member)
                label = _label_in(ending, content.read(), path) if content else None
                if label and ending == "json":
                    json_labels[sample] = label
                elif label:
                    file_labels[sample] = label
        _check_end(path, tar.offset)
    mark_activity()
    if unsupported:
        raise unread_images_error(path, unsupported)
    labels = json_labels | file_labels  # a label file takes precedence over JSON
    orphans = sorted(sample.lstrip("/") for sample in labels.keys() - images.keys() - excluded)
    if orphans:
        raise InputError(f"{path} has labels without an image ({some(orphans, 3)}). Write the shard again.")
    rows = [dict(zip(_SCAN.names, (*place, labels.get(sample)), strict=True)) for sample, place in images.items()]
    return pa.Table.from_pylist(rows, _SCAN)


@dataclass(frozen=True)
class _ImageLocations:
    """Where each image of a split is stored: its key, shard number, byte offset and size, as arrays sorted by key."""

    keys: np.ndarray
    shards: np.ndarray
    starts: np.ndarray
    sizes: np.ndarray


class TarSource(ShardedSource):
    """A reader for WebDataset tar shards, with random access to any image."""

    ending = ".tar"

    def __init__(self, path: Path, exclusion: Exclusion) -> None:
        super().__init__(path, exclusion)
        self._locations_by_split: dict[str, _ImageLocations] = {}
        self._lock = threading.Lock()

    def _samples(self, name: str) -> pa.Table:
        """Return the table of one shard's images (name, offset, size and label), from the cache if possible."""
        try:
            scan = ["samples", self._exclusion.patterns]
            return self._cached_scan(name, scan, lambda name: _scan(self.root / name, self._exclusion))
        except InputError:
            raise
        except (OSError, tarfile.TarError, ValueError) as error:
            raise InputError(
                f"cannot read {self.root / name} as a WebDataset shard: {error}. Fetch it again or, if it is "
                "compressed, decompress it."
            ) from error

    def _table(self, split: str) -> pa.Table:
        """Return the table of all the images in a split's shards, sorted by key.

        An image's key is its name in the shard. If names repeat among the shards, the shard's name is put in front.
        """
        names = self._files[split]
        tables = [self._samples(name) for name in names]
        shards = np.repeat(np.arange(len(names)), list(map(len, tables)))
        table = pa.concat_tables(tables).append_column("shard", pa.array(shards))
        if pc.count_distinct(table["image"]).as_py() < len(table):
            prefixed = pc.binary_join_element_wise(pa.array(names).take(shards), table["image"], "/")
            table = table.set_column(0, "image", prefixed)
        return table.sort_by("image")

    @cached_property
    def _classes(self) -> list[str]:
        columns = (self._samples(name)["label"] for names in self._files.values() for name in names)
        seen = {label for column in columns for label in column.unique().to_pylist()} - {None}
        if not seen:
            raise InputError(
                f"the tar files in {self.root} hold no labels (NAME.cls beside NAME.jpg), so they are not WebDataset "
                "shards. If they are archives of folders, unpack them."
            )
        return ordered_classes(seen)

    def classes(self) -> list[str]:
        return self._classes

    def index(self, split: str) -> Index:
        self._checked_files(split)
        table = self._table(split)
        labels = pc.index_in(table["label"], pa.array(self._classes))
        if labels.null_count:
            raise self._unlabelled_error(split, labels.null_count)
        return Index(table["image"].to_pylist(), labels.to_numpy().astype(np.int64))

    def keys(self, split: str) -> Iterable[str]:
        return (key.decode() for key in self._locations(split).keys)

    def _locations(self, split: str) -> _ImageLocations:
        with self._lock:
            if split not in self._locations_by_split:
                table = self._table(split)
                keys = np.array(table["image"].cast(pa.binary()).to_pylist(), np.bytes_)
                columns = (table[name].to_numpy() for name in ("shard", "start", "size"))
                self._locations_by_split[split] = _ImageLocations(keys, *columns)
            return self._locations_by_split[split]

    def ready_to_fork(self, split: str) -> bool:
        self._locations(split)
        return True

    def _place(self, split: str, key: str) -> tuple[str, int, int]:
        """Return the name of the shard that holds an image, and the image's byte offset and size in it."""
        found = self._locations(split)
        row = min(int(np.searchsorted(found.keys, key.encode())), len(found.keys) - 1)
        return self._files[split][found.shards[row]], int(found.starts[row]), int(found.sizes[row])

    def _read(self, name: str, start: int, size: int) -> bytes:
        try:
            with open(self.root / name, "rb", buffering=0) as file:
                file.seek(start)
                return file.read(size)
        finally:
            self._check_unchanged(name)

    def open(self, split: str, key: str) -> bytes:
        return self._read(*self._place(split, key))

    def _hashes_in(self, name: str) -> pa.Table:
        """Read every image in one shard, and return a table of their hashes in the order in which they are stored."""
        starts, sizes = (self._samples(name)[column].to_pylist() for column in ("start", "size"))
        hashes = [short_hash(self._read(name, start, size)) for start, size in zip(starts, sizes, strict=True)]
        return pa.table({"hash": pa.array(hashes, pa.int64())})

    def image_hashes(self, split: str, keys: Sequence[str]) -> np.ndarray:
        scan = ["hashes", self._exclusion.patterns]
        found = self._locations(split)
        tables = [self._cached_scan(name, scan, self._hashes_in) for name in self._files[split]]
        # The tables are in storage order, and `found` is in key order.
        hashes = np.empty(len(found.keys), np.int64)
        hashes[np.lexsort((found.starts, found.shards))] = pa.concat_tables(tables)["hash"].to_numpy()
        return hashes[np.searchsorted(found.keys, np.array([key.encode() for key in keys], np.bytes_))]

    def where(self, split: str, key: str) -> str:
        return f"{key}, in {self.root / self._place(split, key)[0]}"
