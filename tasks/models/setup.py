"""A model set up for a data set: its head, its preprocessing and the patch."""

from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from tasks.core.errors import InputError, some
from tasks.core.hashing import digest_of
from tasks.core.sizes import Size
from tasks.core.values import Identity
from tasks.data.classes import imagenet_indices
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
            return "the weights have no head"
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
    whole: dict[str, Any] = {"crop": 1.0} if data and data.tiny else {}
    if data and not data.labelled:
        whole = {"crop": 1.0, "resize": "squash"}
    preprocess = (model.preprocess or Preprocess()).model_copy(update=whole | overrides)
    model = _checked_against_its_wrapper(model, preprocess, overrides)
    setup = ModelSetup(dataset, data, model, preprocess, patch or dataset.default_patch)
    if data is None or (model.missing and model.outputs is None):
        return setup
    if trains and (data.train is None or not data.labelled):
        raise InputError(
            "the dataset has no labelled train split. Add one, or set holdout: 20% to split what is there."
        )
    if not data.labelled or (model.origin and model.outputs is None and not trains):
        return replace(setup, outputs=model.outputs or 0)
    if trains and data.train and data.train.only_class is not None:
        raise _one_class([data.train.only_class])
    if (setup := _with_head(setup, data, trains)).outputs < 2:
        raise _one_class(data.classes)
    return setup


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
        cut = replace(model, outputs=len(outputs), kept_outputs=tuple(outputs), label_names=tuple(data.classes))
        return replace(setup, model=cut, outputs=len(outputs), note=matched.note)
    rivals = f"all the head's {head:,} outputs can win; only_own_classes: true leaves only the data's {len(outputs):,}"
    note = "; ".join(filter(None, [matched.note, rivals if head - len(outputs) > 1 else None]))
    return replace(setup, outputs=head, class_outputs=outputs, note=note or None)


def _with_head(setup: ModelSetup, data: DataInfo, trains: bool) -> ModelSetup:
    model, classes, head = setup.model, len(data.classes), setup.model.outputs
    given = model.origin is not None and not trains
    keeps_a_larger_head = not trains or setup.dataset.only_own_classes
    if (head == classes or keeps_a_larger_head) and (matched := heads.by_name(data, model)):
        return _with_outputs(setup, data, matched)
    if head == classes or (model.origin is None and head is None):
        if given and data.numbered_folders:
            raise InputError(
                "the class folders are numbers, and the weights may count them either way. Set class_order: numeric "
                "on the dataset if folder 10 is output 10, or alphabetical if they were trained with ImageFolder."
            )
        if given and setup.dataset.class_order is None:
            heads.refuse_other_names(data, model)
        note = f"the head's outputs are taken to be the classes in this order: {some(data.classes, 3)}"
        note += ". No image has the label 0: if the labels start at 1, that is wrong" * data.counts_from_one
        return replace(
            setup, outputs=classes, note=note if given and data.classes[0] not in imagenet_indices() else None
        )
    if keeps_a_larger_head and (matched := heads.by_convention(data, model)):
        heads.refuse_other_places(data, model, matched.outputs)
        return _with_outputs(setup, data, matched)
    if trains:
        replaced = f"the head of {head} outputs is replaced" if head else "the weights have no head, so one is added"
        return replace(setup, outputs=classes, note=f"{replaced} for training on {classes} classes")
    if classes < 2:
        raise _one_class(data.classes)
    raise InputError(
        f"the weights have a head of {head} outputs, but the dataset has {classes} classes "
        f"({some(data.classes, 3)}). Train it with a strategy other than pretrained, give weights made for these "
        "classes, or, for an ImageNet head, name the class folders by synset (n01440764)."
    )
