"""Sets a model up for a data set: matches its head to the classes, and settles its preprocessing and the patch."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa

from tasks.core.errors import InputError, some
from tasks.core.hashing import digest_of
from tasks.core.sizes import Size
from tasks.core.values import Identity
from tasks.data.data_info import DataInfo, Selection
from tasks.data.dataset import Dataset
from tasks.data.loader import Images
from tasks.data.prefetch import Workers
from tasks.data.preprocess import Preprocess
from tasks.data.source import Source, changed
from tasks.models import heads
from tasks.models.head_setup import one_class_error, set_up_head
from tasks.models.model import ModelInfo


@dataclass(frozen=True)
class ModelSetup:
    """A model paired with a data set: its input size, its preprocessing, and which output stands for each class.

    It is made while the sweep is planned, and holds no weights and no pixels. A plug-in evaluation receives one in
    `resolve`, and finds it again as `LoadedModel.setup`. Most need only `size`, `patch`, `outputs` and `preprocess`.
    """

    dataset: Dataset
    """The data set's settings."""
    data: DataInfo | None
    """The data set's classes and its training and evaluation images. None while the data is not on this machine."""
    model: ModelInfo
    """The model's architecture, the source of its weights, and facts about its structure."""
    preprocess: Preprocess
    """How an image is resized, cropped and normalised for the model."""
    patch: str
    """The size of the adversarial patch as the sweep gives it, like "3%" or "39px"."""
    outputs: int = 0
    """The number of logits per image. 0 if the model has no head for this data set, or if that is not yet known."""
    class_outputs: list[int] | None = None
    """The model's output for each class. None if class k is output k."""
    note: str | None = None
    """What the user is told about how the head was matched to the classes."""
    order_is_guessed: bool = False
    """Whether the head's outputs are taken in the classes' order only because nothing says which is which."""
    elsewhere: "dict[str, ModelSetup]" = field(default_factory=dict)
    """The same model's setup for each other data set that an evaluation names, by that data set's name."""
    fixed_names: dict[int, str] | None = None
    """In such a setup: the class name of each output, as the model's own data set gives it."""

    @property
    def size(self) -> Size:
        """The (height, width) of the model's input, in pixels."""
        return self.model.size

    @property
    def split(self) -> str | None:
        """The name of the split that is evaluated: its own name, "holdout", or "all" if the data has no splits.

        None while the data is not on this machine.
        """
        if self.data is None:
            return None
        if self.holdout == self.data.eval:
            return "holdout"
        return self.data.eval.split or "all"

    @property
    def holdout(self) -> Selection | None:
        """The images that are held out from training for validation and tuning, or None if the data set has none."""
        if self.data is None or self.dataset.holdout is None:
            return None
        return self.data.tuned_on or self.data.eval

    @property
    def separate_training(self) -> Selection | None:
        """The training images, or None if there are none apart from the images that are evaluated."""
        if self.data is None or self.data.train is None:
            return None
        shared = self.data.train.split == self.data.eval.split and self.dataset.holdout is None
        return None if shared else self.data.train

    @property
    def cannot_classify(self) -> str | None:
        """The reason why no accuracy can be measured, such as a missing head or labels. None if none is known."""
        if self.data is not None and not self.data.labelled:
            return "the dataset has no class labels"
        if self.data is not None and not self.model.missing and not self.outputs:
            if self.model.fixed_head:
                return (
                    f"the model has no head for these classes: it always gives {self.model.outputs:,} outputs, and the "
                    f"dataset has {len(self.data.classes):,} classes"
                )
            if self.model.unread_head:
                return self.model.unread_head
            if self.model.architecture.args.get("text_config"):
                return 'the weights have no head, unless you add zero_shot: "a photo of a {}."'
            return "the weights have no head"
        return None

    def on(self, dataset: str | None) -> "ModelSetup":
        """Return the setup for the other data set of this name or, given None, this one."""
        return self if dataset is None else self.elsewhere[dataset]

    @property
    def on_every_dataset(self) -> "list[ModelSetup]":
        """This setup, followed by those for the other data sets."""
        return [self, *self.elsewhere.values()]

    def output_names(self) -> dict[int, str]:
        """Return the class name of each model output whose name is known, keyed by the output's index."""
        if self.fixed_names is not None:
            return self.fixed_names
        return heads.output_names(self.data, self.model, self.outputs, self.class_outputs) if self.data else {}

    def local_paths(self) -> list[str]:
        """Return the paths of the data and the weights that every worker must be able to read."""
        paths = [getattr(self.dataset, key) for key in self.dataset.paths]
        origin = self.model.origin
        paths += [part.location for part in (origin, origin and origin.adapter) if part and part.kind == "path"]
        paths += [path for other in self.elsewhere.values() for path in other.local_paths()]
        return [path for path in paths if path]

    def input_identity(self) -> Identity:
        """Return the preprocessing and the mapping of classes to outputs, as they enter the id of a stored result."""
        identity: Identity = {"preprocess": self.preprocess.identity(), "outputs": self.outputs}
        if self.class_outputs:
            identity["class_outputs"] = digest_of(self.class_outputs)
        return identity

    def images(
        self, source: Source, selection: Selection, index: pa.Table, workers: Workers | None = None, keep: bool = False
    ) -> Images:
        """Return an `Images` reader that decodes some of the data set's images and resizes them for this model.

        Args:
            source: The data set's reader, from `Dataset.source`.
            selection: The images' split, with the fingerprint that its content had when the sweep was planned.
            index: A table with one row per image to read.
            workers: The threads or processes that decode the images.
            keep: Whether decoded images may be kept for another pass over them.

        Returns:
            The reader. Each of its labels is the index of the model's output for the image's class.

        Raises:
            InputError: If the data has changed since the sweep was planned. A source of separate files is checked
                later instead, as each file is read.
        """
        if "digest" not in index.column_names and source.digest(selection.split, ()) != selection.content:
            raise changed(f"split '{selection.split}' of the dataset")
        return Images(
            self.dataset, source, selection.split, index, self.preprocess, self.size, self.class_outputs, workers, keep
        )

    def without_indexes(self) -> "ModelSetup":
        """Return a copy without the tables that list every image, which is small enough to send to each worker."""
        data = self.data
        assert data is not None
        light = replace(
            data,
            eval=replace(data.eval, index=None),
            train=data.train and replace(data.train, index=None),
            tuned_on=data.tuned_on and replace(data.tuned_on, index=None),
        )
        elsewhere = {name: other.without_indexes() for name, other in self.elsewhere.items()}
        return replace(self, data=light, elsewhere=elsewhere)


def set_up_model(
    dataset: Dataset,
    data: DataInfo | None,
    model: ModelInfo,
    overrides: dict[str, Any],
    patch: str | None,
    trains: bool,
) -> ModelSetup:
    """Choose a model's preprocessing for a data set, match its outputs to the classes, and return a `ModelSetup`.

    `overrides` are the sweep file's validated `preprocess` settings, and `trains` says whether the model will be
    trained. `data` is None while the data is not on this machine. Raises `InputError` if the model and the data set do
    not go together.
    """
    if trains and model.for_training:
        model = model.for_training
    if model.preprocess is None and model.origin is not None and not {"mean", "std"} <= overrides.keys():
        raise InputError("the model does not say how to normalise its input. Give preprocess: {mean: ..., std: ...}.")
    preprocess = _preprocessing(data, model, overrides)
    model = _check_wrapper_normalisation(model, preprocess, overrides)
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
    if model.zero_shot and data.labelled:
        return _with_zero_shot_head(setup, data)
    if not data.labelled or (model.origin and model.outputs is None and not trains):
        return replace(setup, outputs=0 if model.fixed_head else model.outputs or 0)
    if trains and data.train and data.train.only_class is not None:
        raise one_class_error([data.train.only_class])
    head = set_up_head(dataset, data, model, trains)
    setup = replace(
        setup,
        model=head.model,
        outputs=head.outputs,
        class_outputs=head.class_outputs,
        note=head.note,
        order_is_guessed=head.order_is_guessed,
    )
    if setup.outputs < 2 and not setup.cannot_classify:
        raise one_class_error(data.classes)
    return setup


def _with_zero_shot_head(setup: ModelSetup, data: DataInfo) -> ModelSetup:
    """Return `setup` with a head that will be made from the data set's class names, with an output for each."""
    assert setup.model.zero_shot is not None
    if len(data.classes) < 2:
        raise one_class_error(data.classes)
    zero_shot = setup.model.zero_shot.for_classes(data.classes)
    model = replace(setup.model, zero_shot=zero_shot, outputs=len(data.classes), label_names=tuple(data.classes))
    repeated = sorted(name for name, count in Counter(zero_shot.names).items() if count > 1)
    note = f"several classes are called {some(repeated, 3)}, so zero_shot cannot tell them apart" if repeated else None
    return replace(setup, model=model, outputs=len(data.classes), note=note)


def _preprocessing(data: DataInfo | None, model: ModelInfo, overrides: dict[str, Any]) -> Preprocess:
    """Return the preprocessing for a model on a data set: that of its weights, with the sweep file's `overrides`.

    By default, images without class labels are resized whole, and images of at most 32 px are not cropped unless the
    weights were trained with a crop of their own. A greyscale model gets the same mean and std in all channels.
    """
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


def _check_wrapper_normalisation(model: ModelInfo, preprocess: Preprocess, overrides: dict[str, Any]) -> ModelInfo:
    """Check that `preprocess` has the mean and std of the checkpoint's input normalisation layer, if it has one.

    That layer is not loaded, so the preprocessing must do its work. A difference raises `InputError`, unless the sweep
    file's `overrides` asked for it. Returns `model`, with a message for the user about any such override.
    """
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
