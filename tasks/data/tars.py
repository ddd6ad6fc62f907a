"""WebDataset shards: tar files in which NAME.jpg lies beside NAME.cls. Images are read in place, one at a time."""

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
from tasks.data.classes import in_order
from tasks.data.excluding import Exclusion
from tasks.data.label_values import class_name
from tasks.data.leftovers import has_an_unread_images_ending, unread_images
from tasks.data.listing import IMAGE_ENDINGS
from tasks.data.shards import ShardedSource
from tasks.data.source import Index, short_hash

_LABEL_ENDINGS = ("cls", "cls.txt", "class", "label")
_LABEL_KEYS = ("label", "cls", "class")
_LONGEST_LABEL_FILE = 1 << 20
_SCAN = pa.schema({"image": pa.string(), "start": pa.int64(), "size": pa.int64(), "label": pa.string()})


def _label_in(ending: str, content: bytes, shard: Path) -> str | None:
    """The class that a sample's label file or JSON file names, if any."""
    if ending != "json":
        return class_name(content.decode().strip(), shard)
    record = json.loads(content)
    given = [record[key] for key in _LABEL_KEYS if isinstance(record, dict) and record.get(key) is not None]
    return class_name(given[0], shard) if given else None


def _check_end(path: Path, offset: int) -> None:
    """tarfile takes a cut between members, a damaged header or the seam of two joined files for the end."""
    if path.stat().st_size < offset + tarfile.BLOCKSIZE:
        raise tarfile.ReadError("it is cut off")
    with path.open("rb") as file:
        file.seek(offset)
        if any(block.strip(b"\0") for block in iter(lambda: file.read(1 << 20), b"")):
            raise tarfile.ReadError(f"it is damaged, or another file is joined to it, after byte {offset:,}")


def _scan(path: Path, exclusion: Exclusion) -> pa.Table:
    """Headers and labels only. A sample's files share their path up to the first dot of their name."""
    images, labels = dict[str, tuple[str, int, int]](), dict[str, dict[bool, str]]()
    unread, spared = list[str](), set[str]()
    with tarfile.open(path, "r:") as tar:
        for member in tar:
            folder, _, name = member.name.removeprefix("./").rpartition("/")
            stem, _, ending = name.partition(".")
            sample, ending = f"{folder}/{stem}", ending.lower()
            if not member.isfile() or not stem:
                continue
            if exclusion.matches(member.name):
                spared.add(sample)
            elif has_an_unread_images_ending(name):
                unread.append(member.name)
            elif f".{ending}".endswith(IMAGE_ENDINGS):
                if sample in images:
                    raise InputError(
                        f"{path} has two images in one sample ({images[sample][0]}, {name}). Keep one, or use exclude:."
                    )
                images[sample] = member.name.removeprefix("./"), member.offset_data, member.size
            elif ending in (*_LABEL_ENDINGS, "json") and member.size <= _LONGEST_LABEL_FILE:
                content = tar.extractfile(member)
                if content and (label := _label_in(ending, content.read(), path)):
                    labels.setdefault(sample, {})[ending != "json"] = label
        _check_end(path, tar.offset)
    mark_activity()
    if unread:
        raise unread_images(path, unread)
    if orphans := sorted(sample.lstrip("/") for sample in labels.keys() - images.keys() - spared):
        raise InputError(f"{path} has labels without an image ({some(orphans, 3)}). Write the shard again.")
    chosen = {sample: found[max(found)] for sample, found in labels.items()}
    rows = [dict(zip(_SCAN.names, (*place, chosen.get(sample)), strict=True)) for sample, place in images.items()]
    return pa.Table.from_pylist(rows, _SCAN)


@dataclass(frozen=True)
class _Split:
    """Arrays with a row an image, sorted by key."""

    keys: np.ndarray
    shards: np.ndarray
    starts: np.ndarray
    sizes: np.ndarray


class TarSource(ShardedSource):
    ending = ".tar"

    def __init__(self, path: Path, exclusion: Exclusion) -> None:
        super().__init__(path, exclusion)
        self._splits: dict[str, _Split] = {}
        self._lock = threading.Lock()

    def _samples(self, name: str) -> pa.Table:
        try:
            scan = ["samples", self._exclusion.patterns]
            return self._remembered(name, scan, lambda name: _scan(self.root / name, self._exclusion))
        except InputError:
            raise
        except (OSError, tarfile.TarError, ValueError) as error:
            raise InputError(
                f"cannot read {self.root / name} as a WebDataset shard: {error}. Fetch it again or, if it is "
                "compressed, decompress it."
            ) from error

    def _table(self, split: str) -> pa.Table:
        """An image's key is its name in the shard, after the shard's own where shards repeat names."""
        names = self._files[split]
        tables = [self._samples(name) for name in names]
        shards = np.repeat(np.arange(len(names)), list(map(len, tables)))
        table = pa.concat_tables(tables).append_column("shard", pa.array(shards))
        if pc.count_distinct(table["image"]).as_py() < len(table):
            table = table.set_column(
                0, "image", pc.binary_join_element_wise(pa.array(names).take(shards), table["image"], "/")
            )
        return table.sort_by("image")

    @cached_property
    def _classes(self) -> list[str]:
        columns = (self._samples(name)["label"] for names in self._files.values() for name in names)
        if not (seen := {label for column in columns for label in column.unique().to_pylist()} - {None}):
            raise InputError(
                f"the tar files in {self.root} hold no labels (NAME.cls beside NAME.jpg), so they are not WebDataset "
                "shards. If they are archives of folders, unpack them."
            )
        return in_order(seen)

    def classes(self) -> list[str]:
        return self._classes

    def index(self, split: str) -> Index:
        self._whole_split(split)
        labels = pc.index_in((table := self._table(split))["label"], pa.array(self._classes))
        if labels.null_count:
            raise self._unlabelled(split, labels.null_count)
        return Index(table["image"].to_pylist(), labels.to_numpy().astype(np.int64))

    def keys(self, split: str) -> Iterable[str]:
        return (key.decode() for key in self._split(split).keys)

    def _split(self, split: str) -> _Split:
        with self._lock:
            if split not in self._splits:
                table = self._table(split)
                keys = np.array(table["image"].cast(pa.binary()).to_pylist(), np.bytes_)
                self._splits[split] = _Split(keys, *(table[name].to_numpy() for name in ("shard", "start", "size")))
            return self._splits[split]

    def ready_to_fork(self, split: str) -> bool:
        self._split(split)
        return True

    def _place(self, split: str, key: str) -> tuple[str, int, int]:
        found = self._split(split)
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
        starts, sizes = (self._samples(name)[column].to_pylist() for column in ("start", "size"))
        hashes = [short_hash(self._read(name, start, size)) for start, size in zip(starts, sizes, strict=True)]
        return pa.table({"hash": pa.array(hashes, pa.int64())})

    def image_hashes(self, split: str, keys: Sequence[str]) -> np.ndarray:
        scan = ["hashes", self._exclusion.patterns]
        found, tables = self._split(split), [self._remembered(n, scan, self._hashes_in) for n in self._files[split]]
        hashes = np.empty(len(found.keys), np.int64)
        hashes[np.lexsort((found.starts, found.shards))] = pa.concat_tables(tables)["hash"].to_numpy()
        return hashes[np.searchsorted(found.keys, np.array([key.encode() for key in keys], np.bytes_))]

    def where(self, split: str, key: str) -> str:
        return f"{key}, in {self.root / self._place(split, key)[0]}"
