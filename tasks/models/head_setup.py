"""Decides whether a model's head is kept, cut down or replaced for a data set, and which output is which class."""

from dataclasses import dataclass, replace

from tasks.core.errors import InputError, some
from tasks.data.classes import are_indices, imagenet_indices
from tasks.data.data_info import DataInfo
from tasks.data.dataset import Dataset
from tasks.models import heads
from tasks.models.model import ModelInfo


@dataclass(frozen=True)
class HeadSetup:
    """The result of matching a model's classification head to a data set's classes.

    `outputs` is the number of logits, and `class_outputs` gives each class's output unless class k is output k. The
    fields are copied into `ModelSetup`, which documents them all.
    """

    dataset: Dataset
    data: DataInfo
    model: ModelInfo
    outputs: int = 0
    class_outputs: list[int] | None = None
    note: str | None = None
    order_is_guessed: bool = False


def one_class_error(classes: list[str]) -> InputError:
    """Return the error for a data set with a single class, which usually means that its path is one level off."""
    return InputError(
        f"the dataset has only one class ({some(classes)}), so every prediction would be correct. path: should be "
        "the folder that holds the class folders, or train and val; or else give labels:."
    )


def set_up_head(dataset: Dataset, data: DataInfo, model: ModelInfo, trains: bool) -> HeadSetup:
    """Decide which of a model's outputs stands for each class of a data set, and return that as a `HeadSetup`.

    Classes are matched by name if possible, else in order if there is one output per class, else by a convention such
    as ImageNet's class order. If nothing matches, the model gets a new head if it will be trained (`trains`), and
    otherwise this raises `InputError`. The exception is a user's own model with a fixed number of outputs, which may be
    features: it is returned with `outputs` 0.
    """
    setup = _settle_class_names(HeadSetup(dataset, data, model))
    model = setup.model
    class_count = len(data.classes)
    head_size = model.outputs
    may_keep_larger_head = not trains or dataset.only_own_classes
    if head_size == class_count or may_keep_larger_head:
        match = heads.match_by_name(data, model)
        if match:
            return _apply_match(setup, match._replace(note=setup.note))
    if head_size == class_count or (model.origin is None and head_size is None):
        return _match_in_order(setup, trains)
    if may_keep_larger_head:
        match = heads.match_by_convention(data, model)
        if match:
            if dataset.class_order != "numeric":
                heads.refuse_devkit_numbers(data, model)
            heads.refuse_conflicting_positions(data, model, match.outputs)
            return _apply_match(setup, match)
    if trains:
        return _with_new_head(setup)
    if class_count < 2:
        raise one_class_error(data.classes)
    if _labels_are_outputs(setup):
        note = (
            f"the labels, which go up to {class_count - 1}, are taken to count the head's {head_size:,} outputs from 0"
        )
        return replace(setup, outputs=head_size or 0, class_outputs=list(range(class_count)), note=note)
    if model.fixed_head and head_size != 2:  # the outputs may be features, which some evaluations can use
        return setup
    found = "one logit, which tells two classes apart" if model.one_logit else f"a head of {head_size} outputs"
    raise InputError(
        f"the weights have {found}, but the dataset has {class_count} classes "
        f"({some(data.classes, 3)}). Train it with a strategy other than pretrained, give weights made for these "
        "classes, or, for an ImageNet head, name the class folders by synset (n01440764)."
    )


def _apply_match(setup: HeadSetup, match: heads.ClassMatch) -> HeadSetup:
    """Return `setup` with the assignment of classes to head outputs that `match` gives.

    If the data set sets `only_own_classes`, a larger head is also cut down to the outputs of the data's classes.
    """
    model = setup.model
    outputs = match.outputs
    head_size = model.outputs or 0
    if outputs == list(range(head_size)):
        return replace(setup, outputs=head_size)
    if len(outputs) >= head_size or len(set(outputs)) < len(outputs):
        return replace(setup, outputs=head_size, class_outputs=outputs, note=match.note)
    if setup.dataset.only_own_classes:
        if model.fixed_head:
            raise InputError("only_own_classes needs a model whose head follows num_classes, and this one's does not.")
        cut = replace(model, outputs=len(outputs), kept_outputs=tuple(outputs), label_names=tuple(setup.data.classes))
        return replace(setup, model=cut, outputs=len(outputs), note=match.note)
    notes = [match.note] if match.note else []
    if head_size - len(outputs) > 1:
        notes.append(f"all the head's {head_size:,} outputs can win")
        if not model.fixed_head:
            notes.append(f"only_own_classes: true leaves only the data's {len(outputs):,}")
    return replace(setup, outputs=head_size, class_outputs=outputs, note="; ".join(notes) or None)


def _settle_class_names(setup: HeadSetup) -> HeadSetup:
    """Return `setup` with the class name of each of the head's outputs filled in or replaced, in two special cases.

    In the first, timm's train.py trained the weights but recorded no names. The outputs then get the data set's class
    names, in the order in which timm numbers them. In the second, the data set's `class_order` setting contradicts the
    names that came with the weights, and usually overrules them. Both cases need a head with one output per class.
    """
    model = setup.model
    data = setup.data
    order = setup.dataset.class_order
    if model.outputs != len(data.classes):
        return setup
    if order is None:
        if not model.sorts_naturally or heads.head_class_names(model):
            return setup
        names = heads.classes_in_timm_order(data)
        if not names:
            return setup
        note = f"timm's train.py wrote the weights, so the classes are in its order: {some(names, 3)}"
        return replace(setup, model=replace(model, label_names=names), note=note)
    # Users also write these two words to settle other doubts about a data set, so they do not overrule a config.json.
    if order in ("alphabetical", "numeric") and not model.names_are_inferred:
        return setup
    match = heads.match_by_name(data, model)
    if match is None or match.outputs == list(range(len(data.classes))):
        return setup
    note = f"class_order takes the place of the order that the weights record ({some(model.label_names, 3)})"
    return replace(setup, model=replace(model, label_names=tuple(data.classes)), note=note)


def _match_in_order(setup: HeadSetup, trains: bool) -> HeadSetup:
    """Return `setup` with output k assigned to class k, for a head that could not be matched by class names.

    For saved weights that will be evaluated without training, this order is only a guess. The result then has a message
    for the user, and `InputError` is raised if there are signs that the order may be wrong.
    """
    model = setup.model
    data = setup.data
    order_is_stated = setup.dataset.class_order is not None
    note = None
    if model.origin is not None and not trains:
        if not order_is_stated and model.missing_class_map:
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
        if not order_is_stated:
            heads.refuse_conflicting_names(data, model)
        if data.classes[0] not in imagenet_indices():
            note = f"the head's outputs are taken to be the classes in this order: {some(data.classes, 3)}"
            if data.counts_from_one:
                note += ". No image has the label 0"
    is_guessed = note is not None and not order_is_stated
    return replace(setup, outputs=len(data.classes), note=note, order_is_guessed=is_guessed)


def _labels_are_outputs(setup: HeadSetup) -> bool:
    """Return whether a data set's numeric labels can be used directly as output indices of a head with more outputs.

    The user must have supplied the numbers, through a labels file or `class_order: numeric`. The answer is False for a
    head of 1,001 outputs, since the labels might not count its background class. It is also False with the setting
    `only_own_classes`, which needs class names.
    """
    dataset = setup.dataset
    classes = setup.data.classes
    head_size = setup.model.outputs or 0
    are_given = are_indices(classes) and (dataset.labels is not None or dataset.class_order == "numeric")
    return are_given and len(classes) < head_size and head_size != 1001 and not dataset.only_own_classes


def _with_new_head(setup: HeadSetup) -> HeadSetup:
    """Give a model that will be trained a new head for the data set's classes, with a message that tells the user."""
    model = setup.model
    class_count = len(setup.data.classes)
    head_size = model.outputs
    if model.fixed_head and head_size:
        if head_size > class_count:
            return _apply_match(setup, heads.ClassMatch(list(range(class_count))))
        raise InputError(
            f"{model.architecture.name} has outputs for {head_size} classes whatever num_classes is, and the dataset "
            f"has {class_count}. Make its head follow num_classes."
        )
    if not head_size:
        change = f"{model.unread_head or 'the weights have no head'}, so one is added"
    elif model.one_logit:
        change = "the head of one output is replaced"
    else:
        change = f"the head of {head_size} outputs is replaced"
    note = f"{change} for training on {class_count} classes"
    return replace(setup, model=replace(model, one_logit=False), outputs=class_count, note=note)
