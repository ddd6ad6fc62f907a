"""A data set's settings, and the choice of its training and evaluation images."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
import pyarrow as pa
from pydantic import BeforeValidator, field_validator

from tasks.core.errors import InputError, MissingInput, suggest
from tasks.core.hashing import digest_of
from tasks.core.registry import DATASETS, Component
from tasks.core.settings import Positive, Settings, Share
from tasks.data.folders import FolderSource, VocSource, composed, entries, files_under
from tasks.data.parquet import ParquetSource
from tasks.data.source import EVAL_NAMES, TRAIN_NAMES, WHOLE, CorruptImage, Index, Source


class Limit(Settings):
    train: Positive | None = None
    eval: Positive | None = None


def _both(value: Any) -> Any:
    return value if isinstance(value, dict | Limit) else {"train": value, "eval": value}


class Dataset(Component):
    """Images at `path`: class folders, a flat folder with a labels CSV, Parquet files, or the PASCAL VOC layout."""

    registry = DATASETS
    kind = "files"
    default_patch: ClassVar[str] = "3%"
    paths: ClassVar[tuple[str, ...]] = ("path", "labels")
    """The settings that are paths, and so relative to the sweep file."""

    path: str | None = None
    """Where the data is."""
    split: str | None = None
    """The split to evaluate on. Default: val, else test."""
    labels: str | None = None
    """A CSV of image,label rows, for a folder without class folders."""
    limit: Annotated[Limit, BeforeValidator(_both, json_schema_input_type=Limit | int)] = Limit()
    """A fixed, class-balanced subset: one number, or {train: N, eval: N}."""
    holdout: Share | None = None
    """Evaluate on this share of the training split, and train on the rest."""
    on_corrupt: Literal["error", "skip"] = "error"
    """skip leaves out unreadable images and counts them."""
    exif: bool = False
    """Apply EXIF rotations. Published results do not."""
    class_order: Literal["alphabetical", "numeric"] | None = None
    """For class folders named by numbers: whether 10 comes before 2."""

    @field_validator("holdout")
    @classmethod
    def _leaves_both(cls, share: float | None) -> float | None:
        if share in (0, 1):
            raise ValueError("it must be above 0% and below 100%.")
        return share

    def source(self, download: bool) -> Source:
        """Where the images come from. Raises `MissingInput` if they are not here and `download` is false."""
        root = self.existing_path()
        if root.is_file():
            return ParquetSource(root)
        for folder in (root, root / "VOC2012", root / "VOCdevkit" / "VOC2012"):
            if VocSource.holds(folder):
                return VocSource(folder)
        if _holds_parquet(root):
            return ParquetSource(root)
        return FolderSource(root, Path(self.labels) if self.labels else None, self.class_order)

    def existing_path(self) -> Path:
        if self.path is None:
            raise MissingInput("it needs path:, the folder that holds its images.")
        if not Path(self.path).exists():
            raise MissingInput(f"the path {self.path} does not exist. Paths are relative to the sweep file.")
        return Path(self.path)


def _holds_parquet(root: Path) -> bool:
    """Looks only where a hub download puts its files, so as not to walk a million images."""
    folders = [Path(entry.path) for entry in entries(root) if entry.is_dir()]
    if any(entry.name.lower().endswith(".parquet") for place in (root, *folders[:8]) for entry in entries(place)):
        return True
    return len(folders) == 1 and next(files_under(root, (".parquet", ".jpg", ".jpeg", ".png")), "").endswith(".parquet")


@dataclass(frozen=True)
class Selection:
    """The images of one role. `index` has the columns `image` and `label`, and for files their `digest`."""

    split: str
    fingerprint: str
    count: int
    index: pa.Table | None = field(compare=False, repr=False)
    content: str = ""
    """The source's part of the fingerprint."""


@dataclass(frozen=True)
class DataInfo:
    """What planning learns about a data set, once for all its cells."""

    classes: list[str]
    eval: Selection
    train: Selection | None
    labelled: bool
    tiny: bool
    """The images are at most 32 px, and so are resized without a crop."""
    numbered_folders: bool
    notes: list[str]
    tuned_on: Selection | None = None
    """The holdout, once a search has ended and `eval` has become the test split."""


def _class_ranks(index: Index, purpose: str) -> tuple[np.ndarray, np.ndarray]:
    """A fixed random number for each image, and its rank by that within its class."""
    hashes = b"".join(hashlib.blake2b(f"{purpose}/{composed(k)}".encode(), digest_size=8).digest() for k in index.keys)
    luck = np.frombuffer(hashes, "<u8")
    order = np.lexsort((luck, index.labels))
    ranks = np.empty(len(order), int)
    ranks[order] = np.arange(len(order)) - np.searchsorted(index.labels[order], index.labels[order])
    return luck, ranks


def _take(index: Index, rows: np.ndarray) -> Index:
    rows = np.sort(rows)
    return Index([index.keys[row] for row in rows], index.labels[rows])


def _hold_out(index: Index, share: float) -> tuple[Index, Index]:
    """(the rest, the held-out share), with each class split in the same proportion."""
    luck, ranks = _class_ranks(index, "holdout")
    order = np.lexsort((luck, (ranks + 0.5) / np.bincount(index.labels + 1)[index.labels + 1]))
    held = round(share * len(order))
    return _take(index, order[held:]), _take(index, order[:held])


def _named(splits: Sequence[str], names: Sequence[str]) -> list[str]:
    return [split for name in names for split in splits if split.lower() == name.lower()]


def _eval_split(dataset: Dataset, source: Source) -> str:
    splits = source.splits()
    if dataset.split is not None:
        if chosen := _named(splits, [dataset.split]):
            return chosen[0]
        raise InputError(f"it has no split '{dataset.split}'. {suggest(dataset.split, filter(None, splits))}")
    found = _named(splits, (*EVAL_NAMES, WHOLE))
    if not found:
        raise InputError("it has no val or test split. Set holdout: 10% to evaluate on a part of the training split.")
    if len(found) > 1:
        source.notes.append(f"evaluating on '{found[0]}', not '{found[1]}'; split: chooses")
    return found[0]


def _select(dataset: Dataset, source: Source, split: str, index: Index, limit: int | None) -> Selection:
    if not len(index.keys):
        raise InputError(
            f"no images are left in {f'split {split!r}' if split else dataset.path}. Check path: and holdout:."
        )
    if source.labelled and not 0 <= index.labels.min() <= index.labels.max() < len(source.classes()):
        raise InputError(f"split '{split}' has labels outside 0 to {len(source.classes()) - 1}, its classes.")
    if limit is not None and limit < len(index.keys):
        index = _take(index, np.lexsort(_class_ranks(index, "limit"))[:limit])
    listing = hashlib.sha256("\n".join(map(composed, index.keys)).encode() + index.labels.astype("<i8").tobytes())
    digests = source.image_digests(split, index.keys)
    content = source.digest(split, index.keys) if digests is None else hashlib.sha256(b"".join(digests)).hexdigest()
    parts = [source.classes(), listing.hexdigest(), content, dataset.exif]
    if "plugin" in dataset.code():
        parts.append(dataset.code())
    table = pa.table({"image": pa.array(index.keys, pa.string()), "label": index.labels})
    if digests is not None:
        table = table.append_column("digest", pa.array(digests, pa.binary()))
    return Selection(split, digest_of(parts), len(index.keys), table, content)


def _test_split(dataset: Dataset, source: Source) -> str:
    """Known by its name alone, so that a search can be refused at once without reading it."""
    splits = source.splits()
    trains = _named(splits, TRAIN_NAMES)
    if not trains or (dataset.split is None and not _named(splits, EVAL_NAMES)):
        raise InputError(
            "tune needs a train split for its candidates, and a val or test split for the winners. Add what is "
            "missing, or remove tune and compare the recipes on the holdout."
        )
    if (split := _eval_split(dataset, source)) == trains[0]:
        raise InputError(f"the winners would be tested on '{split}', which they are trained on. Choose another split:.")
    return split


def inspect_for_search(dataset: Dataset, download: bool) -> DataInfo:
    """The holdout and the rest of the training split."""
    _test_split(dataset, dataset.source(download))
    return inspect_dataset(dataset.model_copy(update={"split": None}), download)


def with_test_split(dataset: Dataset, searched: DataInfo, download: bool) -> DataInfo:
    """For a search's winners, which keep their training images."""
    split = _test_split(dataset, source := dataset.source(download))
    test = _select(dataset, source, split, source.index(split), dataset.limit.eval)
    return replace(searched, eval=test, tuned_on=searched.eval, notes=source.notes)


def inspect_dataset(dataset: Dataset, download: bool = False, with_training: bool = True) -> DataInfo:
    """Index and fingerprint the evaluation images and, if asked and there are any, the training images."""
    source = dataset.source(download)
    trains = _named(source.splits(), TRAIN_NAMES)
    train = None
    if dataset.holdout is not None:
        if dataset.split is not None:
            raise InputError("split: and holdout: both choose the evaluation images. Keep one.")
        split = next(iter(trains), None) or _eval_split(dataset, source)
        rest, held = _hold_out(source.index(split), dataset.holdout)
        evaluation = _select(dataset, source, split, held, dataset.limit.eval)
        train = _select(dataset, source, split, rest, dataset.limit.train) if with_training else None
    else:
        split = _eval_split(dataset, source)
        evaluation = _select(dataset, source, split, source.index(split), dataset.limit.eval)
        if with_training and trains:
            train = _select(dataset, source, trains[0], source.index(trains[0]), dataset.limit.train)
    sides = []
    assert evaluation.index is not None
    for key in evaluation.index["image"][:8].to_pylist():
        try:
            sides.append(max(source.read(split, key).size))
        except CorruptImage:
            if dataset.on_corrupt == "error":
                raise
    tiny = bool(sides) and max(sides) <= 32
    return DataInfo(source.classes(), evaluation, train, source.labelled, tiny, source.numbered_folders, source.notes)
