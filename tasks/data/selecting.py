"""The choice of a data set's training and evaluation images, and their fingerprints."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from tasks.core.errors import InputError, some, suggest
from tasks.core.hashing import digest_of
from tasks.data.classes import are_indices
from tasks.data.dataset import Dataset
from tasks.data.listing import composed
from tasks.data.source import EVAL_NAMES, TRAIN_NAMES, WHOLE, CorruptImage, Index, Source


@dataclass(frozen=True)
class Selection:
    """The images of one role. `index` has the columns `image` and `label`, and for files their `digest`."""

    split: str
    fingerprint: str
    count: int
    index: pa.Table | None = field(compare=False, repr=False)
    content: str = ""
    """The source's part of the fingerprint."""
    only_class: str | None = None
    """If all the images that it was chosen from have the same."""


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
    splits: list[str]
    counts_from_one: bool
    """Its classes are numbers, and no image has the 0."""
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
        remedy = "Set holdout: 10% to evaluate on a part of the training split"
        if not _named(splits, TRAIN_NAMES):
            remedy = f"Choose one of {some(splits)} with split:, or call them train and test"
        raise InputError(f"it has no val or test split. {remedy}.")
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
    only_class = source.classes()[index.labels[0]] if source.labelled and not np.ptp(index.labels) else None
    if limit is not None and limit < len(index.keys):
        index = _take(index, np.lexsort(_class_ranks(index, "limit"))[:limit])
    listing = hashlib.sha256("\n".join(map(composed, index.keys)).encode() + index.labels.astype("<i8").tobytes())
    digests = source.image_digests(split, index.keys)
    content = source.digest(split, index.keys) if digests is None else hashlib.sha256(b"".join(digests)).hexdigest()
    parts = [source.classes_in_fingerprint(), listing.hexdigest(), content, bool(dataset.exif)]
    if "plugin" in dataset.code():
        parts.append(dataset.code())
    table = pa.table({"image": pa.array(index.keys, pa.string()), "label": index.labels})
    if digests is not None:
        table = table.append_column("digest", pa.array(digests, pa.binary()))
    return Selection(split, digest_of(parts), len(index.keys), table, content, only_class)


def _hashes(source: Source, selection: Selection) -> np.ndarray | None:
    assert selection.index is not None
    if "digest" in selection.index.column_names:
        return np.frombuffer(b"".join(digest[:8] for digest in selection.index["digest"].to_pylist()), np.int64)
    return source.image_hashes(selection.split, selection.index["image"].to_pylist())


def _doubts(dataset: Dataset, source: Source, evaluation: Selection, train: Selection | None) -> Iterator[str]:
    classes, limits = len(source.classes()), {"eval": dataset.limit.eval, "train": train and dataset.limit.train}
    for role, limit in limits.items():
        if isinstance(limit, int) and limit < classes:
            yield f"limit.{role} is {limit}, so some of the {classes:,} classes have no image"
    if evaluation.only_class is not None:
        yield f"all the evaluation images are of one class ({evaluation.only_class})"
    if train is None or (train.split == evaluation.split and dataset.holdout is None):
        return
    trained, evaluated = _hashes(source, train), _hashes(source, evaluation)
    if trained is not None and evaluated is not None and (twins := np.flatnonzero(np.isin(evaluated, trained))).size:
        assert evaluation.index is not None
        examples = some(evaluation.index["image"].take(twins).to_pylist(), 2)
        yield f"{len(twins):,} of {evaluation.count:,} evaluation images are identical to training images ({examples})"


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
    notes = [*source.notes, *_doubts(dataset, source, test, searched.train)]
    return replace(searched, eval=test, tuned_on=searched.eval, notes=notes)


def inspect_dataset(dataset: Dataset, download: bool = False, with_training: bool = True) -> DataInfo:
    """Index and fingerprint the evaluation images and, if asked and there are any, the training images."""
    source = dataset.source(download)
    trains = _named(source.splits(), TRAIN_NAMES)
    train = None
    if dataset.holdout is not None:
        if dataset.split is not None:
            raise InputError("split: and holdout: both choose the evaluation images. Keep one.")
        split = next(iter(trains), None) or _eval_split(dataset, source)
        rest, held = _hold_out(whole := source.index(split), dataset.holdout)
        evaluation = _select(dataset, source, split, held, dataset.limit.eval)
        train = _select(dataset, source, split, rest, dataset.limit.train) if with_training else None
    else:
        split = _eval_split(dataset, source)
        evaluation = _select(dataset, source, split, whole := source.index(split), dataset.limit.eval)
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
    classes, notes = source.classes(), [*source.notes, *_doubts(dataset, source, evaluation, train)]
    splits = list(filter(None, source.splits()))
    from_one = are_indices(classes) and classes[0] == "0" and 0 not in whole.labels
    from_one = from_one and not any(0 in source.index(other).labels for other in trains[:1] if other != split)
    return DataInfo(classes, evaluation, train, source.labelled, tiny, source.numbered_folders, notes, splits, from_one)
