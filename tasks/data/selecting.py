"""The choice of a data set's training and evaluation images, and their fingerprints."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from tasks.core.errors import InputError, some, suggest
from tasks.data.choosing import Chooser
from tasks.data.choosing import Selection as Selection
from tasks.data.classes import are_indices
from tasks.data.copies import are_as_few_as_published, are_copies, hashes_in
from tasks.data.dataset import Dataset
from tasks.data.source import EVAL_NAMES, TRAIN_NAMES, WHOLE, Index, Source, short_hashes
from tasks.data.subsets import hold_out, take

_IMAGES_TRIED = 8  # read while planning, so that a folder of unreadable files is refused before any work starts


@dataclass(frozen=True)
class DataInfo:
    """What planning learns about a data set, once for all its cells."""

    classes: list[str]
    eval: Selection
    train: Selection | None
    labelled: bool
    tiny: bool
    """All the images are at most 32 px, and so are resized without a crop. The training split decides, if any."""
    numbered_folders: bool
    notes: list[str]
    """The conditions under which its numbers are measured, in words."""
    splits: list[str]
    counts_from_one: bool
    """Its classes are numbers, and no image has the 0."""
    tuned_on: Selection | None = None
    """The holdout, once a search has ended and `eval` has become the test split."""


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


def _without_copies(chooser: Chooser, test: Selection, seen: np.ndarray, what: str, own: bool = True) -> Selection:
    """Deal with evaluation images whose hashes are in `seen`: refuse, skip or count them.

    `what` describes the seen images, and `own` says that they are of the same data set.
    """
    dataset = chooser.dataset
    assert test.index is not None
    copies = are_copies(test.index, seen)
    if not copies.any():
        return test
    found = f"{copies.sum():,} of the {test.count:,} evaluation images are copies of {what}"
    if dataset.on_copies == "skip" and not copies.all():
        chooser.note(f"{found}, and are left out")
        rest = test.index.filter(~copies)
        index = Index(rest["image"].to_pylist(), rest["label"].to_numpy())
        return chooser.fingerprinted(test.split, index, "eval", test.only_class)
    is_published_test = dataset.is_published() and test.split.lower() not in TRAIN_NAMES
    if is_published_test and ((own and dataset.path is None) or are_as_few_as_published(copies.sum(), test.count)):
        chooser.note(f"{found}, and are kept, as in published results")
        return test
    remedy = "Remove them" if own else "Give both sweeps the same holdout:, or evaluate on other images"
    if not copies.all():
        remedy += ", or set on_copies: skip on the dataset to leave them out of the evaluation"
    examples = some(test.index["image"].filter(copies).to_pylist(), 2)
    place = f", in split '{test.split}'" if test.split else ""
    raise InputError(f"{found} ({examples}{place}), so a model would be scored on what it has seen. {remedy}.")


def without_seen(dataset: Dataset, data: DataInfo, seen: np.ndarray, what: str) -> DataInfo:
    """The data for weights that have been trained elsewhere, on images with the hashes `seen`."""
    chooser = Chooser(dataset, dataset.source(download=False))
    evaluation = _without_copies(chooser, data.eval, seen, what, own=False)
    return replace(data, eval=evaluation, notes=list(dict.fromkeys([*data.notes, *chooser.notes()])))


def recovered_hashes(dataset: Dataset, fingerprint: str, index: pa.Table | None) -> np.ndarray | None:
    """The hashes of an earlier training's images, from its fingerprint and its index, if that is still known.

    Returns None unless they are images of this data set, or the index has their files' digests.
    """
    chooser = Chooser(dataset, dataset.source(download=False))
    for split in _named(chooser.source.splits(), (*TRAIN_NAMES, WHOLE))[:1]:
        images = chooser.index(split)
        if index is not None:
            images = take(images, np.flatnonzero(np.isin(images.keys, index["image"].to_pylist())))
        if images.keys and (found := chooser.fingerprinted(split, images, "train", None)).fingerprint == fingerprint:
            return hashes_in(found.index)
    if index is not None and "digest" in index.column_names:
        return short_hashes(index["digest"].to_pylist())
    return None


def _check_evaluation(chooser: Chooser, evaluation: Selection) -> None:
    """Refuse images that cannot be read as they are meant."""
    assert evaluation.index is not None
    chooser.check_pixels()
    if chooser.dataset.on_corrupt == "error":
        for key in evaluation.index["image"][:_IMAGES_TRIED].to_pylist():
            chooser.source.read(evaluation.split, key, chooser.dataset.decoding())
    if evaluation.only_class is not None:
        chooser.note(f"all the evaluation images are of one class ({evaluation.only_class})")


def _is_tiny(chooser: Chooser, evaluated: str) -> bool:
    """Judged on the whole training split, so that it is the same for any holdout, limit and test split.

    A named data set's splits are alike, so its training split need not be loaded for this.
    """
    trains = [] if chooser.dataset.is_published() else _named(chooser.source.splits(), TRAIN_NAMES)[:1]
    verdicts = (chooser.is_tiny(split) for split in (*trains, evaluated))
    return next((verdict for verdict in verdicts if verdict is not None), False)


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
    """The data of a search's winners, which keep their training images and are evaluated on the test split."""
    chooser = Chooser(dataset, dataset.source(download))
    split = _test_split(dataset, chooser.source)
    test = chooser.select(split, chooser.index(split), "eval")
    seen = hashes_in(*(selection.index for selection in (searched.train, searched.eval) if selection))
    test = _without_copies(chooser, test, seen, "training or holdout images")
    _check_evaluation(chooser, test)
    if searched.tiny:
        chooser.note_larger_images()
    still_true = [note for note in searched.notes if "evaluation images" not in note]
    notes = list(dict.fromkeys([*still_true, *chooser.notes()]))
    return replace(searched, eval=test, tuned_on=searched.eval, notes=notes)


def inspect_dataset(dataset: Dataset, download: bool = False, with_training: bool = True) -> DataInfo:
    """Index and fingerprint the evaluation images and, if asked and there are any, the training images."""
    source = dataset.source(download)
    chooser, trains = Chooser(dataset, source), _named(source.splits(), TRAIN_NAMES)
    train = None
    if dataset.holdout is not None:
        if dataset.split is not None:
            raise InputError("split: and holdout: both choose the evaluation images. Keep one.")
        split = next(iter(trains), None) or _eval_split(dataset, source)
        whole = chooser.index(split)
        rest, held = hold_out(whole, dataset.holdout, chooser.traits(split, whole.keys)["pixel_hash"])
        evaluation = chooser.select(split, held, "eval")
        train = chooser.select(split, rest, "train") if with_training else None
    else:
        split = _eval_split(dataset, source)
        evaluation = chooser.select(split, whole := chooser.index(split), "eval")
        if with_training and trains:
            train = chooser.select(trains[0], chooser.index(trains[0]), "train")
            if train.split == split:
                chooser.note("the evaluation images are those of the training split, as split: asks")
            else:
                evaluation = _without_copies(chooser, evaluation, hashes_in(train.index), "training images")
    _check_evaluation(chooser, evaluation)
    if tiny := _is_tiny(chooser, split):
        chooser.note_larger_images()
    classes, notes, splits = chooser.classes, chooser.notes(), list(filter(None, source.splits()))
    from_one = are_indices(classes) and classes[0] == "0" and 0 not in whole.labels
    from_one = from_one and not any(0 in chooser.index(other).labels for other in trains[:1] if other != split)
    return DataInfo(classes, evaluation, train, source.labelled, tiny, source.numbered_folders, notes, splits, from_one)
