"""Inspecting a data set for a plan: choosing its training and evaluation images, checking and fingerprinting them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from tasks.core.errors import InputError, some, suggest
from tasks.data.classes import are_indices
from tasks.data.copies import are_copies, hashes_in, is_usual_copy_count
from tasks.data.dataset import Dataset
from tasks.data.selector import ImageSelector
from tasks.data.selector import Selection as Selection
from tasks.data.source import EVAL_NAMES, TRAIN_NAMES, WHOLE, Index, Source, short_hashes
from tasks.data.subsets import hold_out, take

_IMAGES_TRIED = 8  # read while planning, so that a folder of unreadable files is refused before any work starts


@dataclass(frozen=True)
class DataInfo:
    """What planning learns about a data set: its classes, training and evaluation images, and remarks for the user."""

    classes: list[str]
    eval: Selection
    train: Selection | None
    labelled: bool
    tiny: bool
    """Whether all the images are at most 32 px, and so are resized without a crop. The training split decides."""
    numbered_folders: bool
    """Whether the class folders are numbers whose alphabetical and numeric orders differ."""
    notes: list[str]
    """Remarks to show with the results, such as how many images were left out."""
    splits: list[str]
    counts_from_one: bool
    """Whether the classes are numbers and no image has the label 0."""
    tuned_on: Selection | None = None
    """The held-out images, once hyperparameter tuning has ended and `eval` has become the test split."""


def _splits_called(splits: Sequence[str], names: Sequence[str]) -> list[str]:
    """Return the splits that have one of these names, in any letter case, in the order of `names`."""
    return [split for name in names for split in splits if split.lower() == name.lower()]


def _eval_split(dataset: Dataset, source: Source) -> str:
    """Return the split to evaluate on: `dataset.split` if it is set, or else the validation or else the test split."""
    splits = source.splits()
    if dataset.split is not None:
        chosen = _splits_called(splits, [dataset.split])
        if chosen:
            return chosen[0]
        raise InputError(f"it has no split '{dataset.split}'. {suggest(dataset.split, filter(None, splits))}")
    found = _splits_called(splits, (*EVAL_NAMES, WHOLE))
    if not found:
        remedy = "Set holdout: 10% to evaluate on a part of the training split"
        if not _splits_called(splits, TRAIN_NAMES):
            remedy = f"Choose one of {some(splits)} with split:, or call them train and test"
        raise InputError(f"it has no val or test split. {remedy}.")
    if len(found) > 1:
        source.notes.append(f"evaluating on '{found[0]}', not '{found[1]}'; split: chooses")
    return found[0]


def _handle_copies(
    selector: ImageSelector,
    test: Selection,
    seen: np.ndarray,
    what: str,
    same_dataset: bool = True,
    remedy: str = "Remove them",
) -> Selection:
    """Look for evaluation images that are copies of images the model has seen, and return the images to evaluate on.

    With `on_copies: skip`, the copies are left out. Otherwise they raise `InputError`, except in a published data set's
    own test split, where they are kept and reported to the user.

    `seen` holds the hashes of the images that the model has seen, and `what` describes them for messages.
    `same_dataset` says whether they come from this data set.
    """
    dataset = selector.dataset
    assert test.index is not None
    copies = are_copies(test.index, seen)
    if not copies.any():
        return test
    found = f"{copies.sum():,} of the {test.count:,} evaluation images are copies of {what}"
    if dataset.on_copies == "skip" and not copies.all():
        selector.note(f"{found}, and are left out")
        rest = test.index.filter(~copies)
        index = Index(rest["image"].to_pylist(), rest["label"].to_numpy())
        return selector.fingerprinted(test.split, index, "eval", test.only_class)
    is_published_test = dataset.is_published() and test.split.lower() not in TRAIN_NAMES
    is_official_copy = same_dataset and dataset.path is None
    if is_published_test and (is_official_copy or is_usual_copy_count(copies.sum(), test.count)):
        selector.note(f"{found}, and are kept, as in published results")
        return test
    if not copies.all():
        remedy += ", or set on_copies: skip on the dataset to leave them out of the evaluation"
    examples = some(test.index["image"].filter(copies).to_pylist(), 2)
    place = f", in split '{test.split}'" if test.split else ""
    raise InputError(f"{found} ({examples}{place}), so a model would be scored on what it has seen. {remedy}.")


def without_seen_images(dataset: Dataset, data: DataInfo, seen: np.ndarray, what: str, remedy: str) -> DataInfo:
    """Check `data` for evaluation images that a model has seen in another data set or sweep, and return it updated.

    Such images are left out if the data set has `on_copies: skip`, and otherwise usually raise `InputError`. `seen`
    holds the hashes of the images that the model has seen. `what` describes them, and `remedy` ends the error.
    """
    selector = ImageSelector(dataset, dataset.source(download=False))
    evaluation = _handle_copies(selector, data.eval, seen, what, same_dataset=False, remedy=remedy)
    return replace(data, eval=evaluation, notes=list(dict.fromkeys([*data.notes, *selector.notes()])))


def recovered_hashes(dataset: Dataset, fingerprint: str, index: pa.Table | None) -> np.ndarray | None:
    """Work out the hashes of the images that an earlier training used, for a training that did not store them.

    `fingerprint` is one digest of all the images that it used. `index` is a table that lists them, or None if they are
    no longer known.

    The training images of `dataset` are hashed first, and are the answer if they have the same fingerprint. Failing
    that, the hashes are derived from the file digests in `index`. Returns None if neither way works.
    """
    selector = ImageSelector(dataset, dataset.source(download=False))
    splits = _splits_called(selector.source.splits(), (*TRAIN_NAMES, WHOLE))
    if splits:
        images = selector.index(splits[0])
        if index is not None:
            images = take(images, np.flatnonzero(np.isin(images.keys, index["image"].to_pylist())))
        if images.keys:
            selection = selector.fingerprinted(splits[0], images, "train", None)
            if selection.fingerprint == fingerprint:
                return hashes_in(selection.index)
    if index is not None and "digest" in index.column_names:
        return short_hashes(index["digest"].to_pylist())
    return None


def _check_evaluation(selector: ImageSelector, evaluation: Selection) -> None:
    """Check that the selected images would be decoded correctly, and try reading the first few evaluation images."""
    assert evaluation.index is not None
    selector.check_pixels()
    if selector.dataset.on_corrupt == "error":
        for key in evaluation.index["image"][:_IMAGES_TRIED].to_pylist():
            selector.source.read(evaluation.split, key, selector.dataset.decoding())
    if evaluation.only_class is not None:
        selector.note(f"all the evaluation images are of one class ({evaluation.only_class})")


def _is_tiny(selector: ImageSelector, evaluated: str) -> bool:
    """Return whether a data set's images are all at most 32 px.

    The whole training split is examined, so that the answer does not depend on the holdout, limit or test split. The
    split `evaluated` is examined instead if there are no readable training images, or if the data set is a published
    one, whose splits are alike.
    """
    trains = [] if selector.dataset.is_published() else _splits_called(selector.source.splits(), TRAIN_NAMES)[:1]
    verdicts = (selector.is_tiny(split) for split in (*trains, evaluated))
    return next((verdict for verdict in verdicts if verdict is not None), False)


def _test_split(dataset: Dataset, source: Source) -> str:
    """Return the name of the split on which the winners of hyperparameter tuning will be tested.

    Only the splits' names are used, so a study without a test split is refused at once, and no test image is read.
    """
    splits = source.splits()
    trains = _splits_called(splits, TRAIN_NAMES)
    if not trains or (dataset.split is None and not _splits_called(splits, EVAL_NAMES)):
        raise InputError(
            "tune needs a train split for its candidates, and a val or test split for the winners. Add what is "
            "missing, or remove tune and compare the recipes on the holdout."
        )
    split = _eval_split(dataset, source)
    if split == trains[0]:
        raise InputError(f"the winners would be tested on '{split}', which they are trained on. Choose another split:.")
    return split


def inspect_for_tuning(dataset: Dataset, download: bool) -> DataInfo:
    """Select, check and hash the images for hyperparameter tuning, and return a `DataInfo` that describes them.

    Its evaluation images are held out from the training images. The data set must also have a test split, on which the
    winners are tested later, but no test image is read here.
    """
    _test_split(dataset, dataset.source(download))
    return inspect_dataset(dataset.model_copy(update={"split": None}), download)


def with_test_split(dataset: Dataset, tuning_data: DataInfo, download: bool) -> DataInfo:
    """Return a copy of `tuning_data` that evaluates on the test split, for testing the winners of tuning.

    `tuning_data` describes the training images and the held-out images on which tuning compared its candidates. The
    result has the same training images, and keeps the held-out ones as `tuned_on`.
    """
    selector = ImageSelector(dataset, dataset.source(download))
    split = _test_split(dataset, selector.source)
    test = selector.select(split, selector.index(split), "eval")
    seen = hashes_in(*(selection.index for selection in (tuning_data.train, tuning_data.eval) if selection))
    test = _handle_copies(selector, test, seen, "training or holdout images")
    _check_evaluation(selector, test)
    if tuning_data.tiny:
        selector.note_larger_images()
    still_true = [note for note in tuning_data.notes if "evaluation images" not in note]
    notes = list(dict.fromkeys([*still_true, *selector.notes()]))
    return replace(tuning_data, eval=test, tuned_on=tuning_data.eval, notes=notes)


def inspect_dataset(dataset: Dataset, download: bool = False, with_training: bool = True) -> DataInfo:
    """Select, check and hash a data set's evaluation images, and return a `DataInfo` that describes them.

    If `with_training` is true, the same is done for its training images, if it has any.
    """
    source = dataset.source(download)
    selector = ImageSelector(dataset, source)
    training_splits = _splits_called(source.splits(), TRAIN_NAMES)
    train = None
    if dataset.holdout is not None:
        if dataset.split is not None:
            raise InputError("split: and holdout: both choose the evaluation images. Keep one.")
        split = training_splits[0] if training_splits else _eval_split(dataset, source)
        whole = selector.index(split)
        rest, held = hold_out(whole, dataset.holdout, selector.traits(split, whole.keys)["pixel_hash"])
        evaluation = selector.select(split, held, "eval")
        train = selector.select(split, rest, "train") if with_training else None
    else:
        split = _eval_split(dataset, source)
        whole = selector.index(split)
        evaluation = selector.select(split, whole, "eval")
        if with_training and training_splits:
            train = selector.select(training_splits[0], selector.index(training_splits[0]), "train")
            if train.split == split:
                selector.note("the evaluation images are those of the training split, as split: asks")
            else:
                evaluation = _handle_copies(selector, evaluation, hashes_in(train.index), "training images")
    _check_evaluation(selector, evaluation)
    tiny = _is_tiny(selector, split)
    if tiny:
        selector.note_larger_images()

    classes = selector.classes
    notes = selector.notes()  # taken before the training split is listed below, which may add notes about it
    counts_from_one = are_indices(classes) and classes[0] == "0" and 0 not in whole.labels
    if counts_from_one and training_splits and training_splits[0] != split:
        counts_from_one = 0 not in selector.index(training_splits[0]).labels
    return DataInfo(
        classes=classes,
        eval=evaluation,
        train=train,
        labelled=source.labelled,
        tiny=tiny,
        numbered_folders=source.numbered_folders,
        notes=notes,
        splits=list(filter(None, source.splits())),
        counts_from_one=counts_from_one,
    )
