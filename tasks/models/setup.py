"""A model set up for a data set: its head, its preprocessing and the patch."""

from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from tasks.core.errors import InputError, some
from tasks.core.hashing import digest_of
from tasks.core.sizes import Size
from tasks.core.values import Identity
from tasks.data.classes import are_indices, imagenet_indices
from tasks.data.dataset import Dataset
from tasks.data.loader import Images
from tasks.data.prefetch import Workers
from tasks.data.preprocess import Preprocess
from tasks.data.selecting import DataInfo, Selection
from tasks.data.source import Source, changed
from tasks.models import heads
from tasks.models.model import ModelInfo


@dataclass(frozen=True)
class ModelSetup:
    dataset: Dataset
    data: DataInfo | None
    """None while the data is not on this machine."""
    model: ModelInfo
    preprocess: Preprocess
    patch: str
    outputs: int = 0
    class_outputs: list[int] | None = None
    """The model's output for each class, where that is not the class's own number."""
    note: str | None = None
    order_is_guessed: bool = False
    """Nothing says which of the given head's outputs is which class, so they are taken in the classes' order."""

    @property
    def size(self) -> Size:
        return self.model.size

    @property
    def split(self) -> str | None:
        """What the evaluation images are: holdout, or their split's own name."""
        if self.data is None:
            return None
        return "holdout" if self.holdout == self.data.eval else self.data.eval.split or "all"

    @property
    def holdout(self) -> Selection | None:
        if self.data is None or self.dataset.holdout is None:
            return None
        return self.data.tuned_on or self.data.eval

    @property
    def separate_training(self) -> Selection | None:
        """The training images, if there are any apart from the evaluation's."""
        if self.data is None or self.data.train is None:
            return None
        shared = self.data.train.split == self.data.eval.split and self.dataset.holdout is None
        return None if shared else self.data.train

    @property
    def cannot_classify(self) -> str | None:
        """Why there is no accuracy to measure, if that is known."""
        if self.data is not None and not self.data.labelled:
            return "the dataset has no class labels"
        if self.data is not None and not self.model.missing and not self.outputs:
            if self.model.fixed_head:
                return (
                    f"the model has no head for these classes: it always gives {self.model.outputs:,} outputs, and the "
                    f"dataset has {len(self.data.classes):,} classes"
                )
            return self.model.unread_head or "the weights have no head"
        return None

    def output_names(self) -> dict[int, str]:
        return heads.output_names(self.data, self.model, self.outputs, self.class_outputs) if self.data else {}

    def local_paths(self) -> list[str]:
        """The files that a worker must be able to read."""
        origin = self.model.origin
        paths = [getattr(self.dataset, key) for key in self.dataset.paths]
        return [path for path in (*paths, origin and origin.kind == "path" and origin.location) if path]

    def input_identity(self) -> Identity:
        labels = {"class_outputs": digest_of(self.class_outputs)} if self.class_outputs else {}
        return {"preprocess": self.preprocess.identity(), "outputs": self.outputs} | labels

    def images(
        self, source: Source, selection: Selection, index: pa.Table, workers: Workers | None = None, keep: bool = False
    ) -> Images:
        """What is read is checked against the fingerprint: files one by one, and any other source here and whole."""
        if "digest" not in index.column_names and source.digest(selection.split, ()) != selection.content:
            raise changed(f"split '{selection.split}' of the dataset")
        return Images(
            self.dataset, source, selection.split, index, self.preprocess, self.size, self.class_outputs, workers, keep
        )

    def without_indexes(self) -> "ModelSetup":
        """Light enough to send to every replica."""
        assert self.data is not None
        train, tuned_on = (part and replace(part, index=None) for part in (self.data.train, self.data.tuned_on))
        data = replace(self.data, eval=replace(self.data.eval, index=None), train=train, tuned_on=tuned_on)
        return replace(self, data=data)


def set_up_model(
    dataset: Dataset,
    data: DataInfo | None,
    model: ModelInfo,
    overrides: dict[str, Any],
    patch: str | None,
    trains: bool,
) -> ModelSetup:
    """Fit the head to the data. `overrides` are the sweep file's validated `preprocess` settings."""
    if model.preprocess is None and model.origin is not None and not {"mean", "std"} <= overrides.keys():
        raise InputError("the model does not say how to normalise its input. Give preprocess: {mean: ..., std: ...}.")
    preprocess = _preprocessing(data, model, overrides)
    model = _checked_against_its_wrapper(model, preprocess, overrides)
    for key, cause in model.unusable_preprocessing.items():
        if key not in overrides:
            raise InputError(f"{cause} Give preprocess: {{{key}: ...}} in its place.")
    setup = ModelSetup(dataset, data, model, preprocess, patch or dataset.default_patch)
    if data is None or (model.missing and model.outputs is None):
        return setup
    if trains and (data.train is None or not data.labelled):
        raise InputError(
            "the dataset has no labelled train split. Add one, or set holdout: 20% to split what is there."
        )
    if not data.labelled or (model.origin and model.outputs is None and not trains):
        return replace(setup, outputs=0 if model.fixed_head else model.outputs or 0)
    if trains and data.train and data.train.only_class is not None:
        raise _one_class([data.train.only_class])
    setup = _with_head(setup, data, trains)
    if setup.outputs < 2 and not setup.cannot_classify:
        raise _one_class(data.classes)
    return setup


def _preprocessing(data: DataInfo | None, model: ModelInfo, overrides: dict[str, Any]) -> Preprocess:
    """The weights' own, adapted to the data where the weights leave that open, and then the sweep file's."""
    adapted: dict[str, Any] = {}
    if data and not data.labelled:
        adapted = {"crop": 1.0, "resize": "squash"}
    elif data and data.tiny and not model.has_own_crop:
        adapted = {"crop": 1.0}
    preprocess = (model.preprocess or Preprocess()).model_copy(update=adapted | overrides)
    if not model.takes_grey:
        return preprocess
    for_grey: dict[str, Any] = {"channels": "rgb"}
    for key in ("mean", "std"):
        values = getattr(preprocess, key)
        if len(set(values)) > 1:
            if key in overrides:
                raise InputError(f"the model has one input channel, so preprocess.{key} takes one number.")
            for_grey[key] = (round(sum(values) / 3, 6),) * 3  # as timm's loader does
    return preprocess.model_copy(update=for_grey)


def _checked_against_its_wrapper(model: ModelInfo, preprocess: Preprocess, overrides: dict[str, Any]) -> ModelInfo:
    """The wrapper is left out of the model, so the preprocessing must do its work."""
    for key, own in model.wrapper_statistics.items():
        if list(getattr(preprocess, key)) in (own, own * 3):
            continue
        if key not in overrides:
            raise InputError(
                f"the checkpoint normalises its input with a {key} of {own}, which is not for pixels from 0 to 1. "
                "Give preprocess: {mean: ..., std: ...} on that scale."
            )
        note = f"preprocess.{key} takes the place of the checkpoint's own normalising layer's {own}"
        model = replace(model, notes=(*model.notes, note))
    return model


def _one_class(classes: list[str]) -> InputError:
    return InputError(
        f"the dataset has only one class ({some(classes)}), so every prediction would be right. path: should be "
        "the folder that holds the class folders, or train and val; or else give labels:."
    )


def _with_outputs(setup: ModelSetup, data: DataInfo, matched: heads.Matched) -> ModelSetup:
    model, outputs = setup.model, matched.outputs
    head = model.outputs or 0
    if outputs == list(range(head)):
        return replace(setup, outputs=head)
    if len(outputs) >= head or len(set(outputs)) < len(outputs):
        return replace(setup, outputs=head, class_outputs=outputs, note=matched.note)
    if setup.dataset.only_own_classes:
        if model.fixed_head:
            raise InputError("only_own_classes needs a model whose head follows num_classes, and this one's does not.")
        cut = replace(model, outputs=len(outputs), kept_outputs=tuple(outputs), label_names=tuple(data.classes))
        return replace(setup, model=cut, outputs=len(outputs), note=matched.note)
    rivals = f"all the head's {head:,} outputs can win"
    if not model.fixed_head:
        rivals += f"; only_own_classes: true leaves only the data's {len(outputs):,}"
    note = "; ".join(filter(None, [matched.note, rivals if head - len(outputs) > 1 else None]))
    return replace(setup, outputs=head, class_outputs=outputs, note=note or None)


def _with_names_that_count(setup: ModelSetup, data: DataInfo) -> ModelSetup:
    """Settles the names of a head that has an output for each class. A stated order comes before an inferred one."""
    model, order = setup.model, setup.dataset.class_order
    if model.outputs != len(data.classes):
        return setup
    if order is None:
        names = heads.in_timms_order(data) if model.sorts_naturally and not heads.telling_names(model) else ()
        if not names:
            return setup
        note = f"timm's train.py wrote the weights, so the classes are in its order: {some(names, 3)}"
        return replace(setup, model=replace(model, label_names=names), note=note)
    # These two words also settle other doubts about a data set, so they do not overrule a config.json.
    if order in ("alphabetical", "numeric") and not model.names_are_inferred:
        return setup
    matched = heads.by_name(data, model)
    if matched is None or matched.outputs == list(range(len(data.classes))):
        return setup
    note = f"class_order takes the place of the order that the weights record ({some(model.label_names, 3)})"
    return replace(setup, model=replace(model, label_names=tuple(data.classes)), note=note)


def _in_the_classes_order(setup: ModelSetup, data: DataInfo, trains: bool) -> ModelSetup:
    """For a head that has an output for each class, and no names that match theirs."""
    model, note = setup.model, None
    if model.origin is not None and not trains:
        if setup.dataset.class_order is None and model.missing_class_map:
            raise InputError(
                f"the weights were trained with the class map {model.missing_class_map}, and no text file of that name "
                f"with their {model.outputs} classes lies beside them. Put it there, or list the classes in its order "
                "under class_order on the dataset."
            )
        if data.numbered_folders:
            raise InputError(
                "the class folders are numbers, and the weights may count them either way. Set class_order: numeric "
                "on the dataset if folder 10 is output 10, or alphabetical if they were trained with ImageFolder."
            )
        if setup.dataset.class_order is None:
            heads.refuse_other_names(data, model)
        if data.classes[0] not in imagenet_indices():
            note = f"the head's outputs are taken to be the classes in this order: {some(data.classes, 3)}"
            if data.counts_from_one:
                note += ". No image has the label 0"
    is_guessed = note is not None and setup.dataset.class_order is None
    return replace(setup, outputs=len(data.classes), note=note, order_is_guessed=is_guessed)


def _labels_are_outputs(setup: ModelSetup, data: DataInfo) -> bool:
    """Whether the labels are numbers that the user gave, for some of a larger head's outputs.

    With 1,001 outputs they might not count the background. And cutting the head down needs all the classes' names.
    """
    dataset, head = setup.dataset, setup.model.outputs or 0
    are_given = are_indices(data.classes) and (dataset.labels is not None or dataset.class_order == "numeric")
    return are_given and len(data.classes) < head != 1001 and not dataset.only_own_classes


def _with_new_head(setup: ModelSetup, data: DataInfo) -> ModelSetup:
    """For training a model whose head is not for these classes."""
    model, classes, head = setup.model, len(data.classes), setup.model.outputs
    if model.fixed_head and head:
        if head > classes:
            return _with_outputs(setup, data, heads.Matched(list(range(classes))))
        raise InputError(
            f"{model.architecture.name} has outputs for {head} classes whatever num_classes is, and the dataset has "
            f"{classes}. Make its head follow num_classes."
        )
    if head:
        change = "the head of one output is replaced" if model.one_logit else f"the head of {head} outputs is replaced"
    else:
        change = f"{model.unread_head or 'the weights have no head'}, so one is added"
    note = f"{change} for training on {classes} classes"
    return replace(setup, model=replace(model, one_logit=False), outputs=classes, note=note)


def _with_head(setup: ModelSetup, data: DataInfo, trains: bool) -> ModelSetup:
    """Matches the head's outputs to the classes: by name, by their count or by a convention. Else it is replaced."""
    setup = _with_names_that_count(setup, data)
    model, classes, head = setup.model, len(data.classes), setup.model.outputs
    keeps_a_larger_head = not trains or setup.dataset.only_own_classes
    if (head == classes or keeps_a_larger_head) and (matched := heads.by_name(data, model)):
        return _with_outputs(setup, data, matched._replace(note=setup.note))
    if head == classes or (model.origin is None and head is None):
        return _in_the_classes_order(setup, data, trains)
    if keeps_a_larger_head and (matched := heads.by_convention(data, model)):
        if setup.dataset.class_order != "numeric":
            heads.refuse_devkit_numbers(data, model)
        heads.refuse_other_places(data, model, matched.outputs)
        return _with_outputs(setup, data, matched)
    if trains:
        return _with_new_head(setup, data)
    if classes < 2:
        raise _one_class(data.classes)
    if _labels_are_outputs(setup, data):
        note = f"the labels, which go up to {classes - 1}, are taken to count the head's {head:,} outputs from 0"
        return replace(setup, outputs=head or 0, class_outputs=list(range(classes)), note=note)
    if model.fixed_head and head != 2:  # they may be features, which some studies can use
        return setup
    found = "one logit, which tells two classes apart" if model.one_logit else f"a head of {head} outputs"
    raise InputError(
        f"the weights have {found}, but the dataset has {classes} classes "
        f"({some(data.classes, 3)}). Train it with a strategy other than pretrained, give weights made for these "
        "classes, or, for an ImageNet head, name the class folders by synset (n01440764)."
    )
