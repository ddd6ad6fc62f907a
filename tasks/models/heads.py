"""Works out which output of a model's head stands for which class of a data set, by name or by convention."""

import re
from typing import NamedTuple

from timm.utils import natural_key

from tasks.core.errors import InputError, some
from tasks.core.settings import spelling
from tasks.data.classes import are_indices, imagenet_indices, imagenet_words
from tasks.data.data_info import DataInfo
from tasks.models.model import ModelInfo


class ClassMatch(NamedTuple):
    """An assignment of a data set's classes to the outputs of a model's head."""

    outputs: list[int]
    """The head's output for each class."""
    note: str | None = None
    """What the user should be told about how the classes were matched."""


def head_class_names(model: ModelInfo) -> list[str]:
    """Return the class name of each of the head's outputs, or an empty list if they are unknown or placeholders."""
    names = list(model.label_names)
    if len(names) != model.outputs or all(re.fullmatch(r"LABEL_\d+", name) for name in names):
        return []
    return names


def output_names(data: DataInfo, model: ModelInfo, outputs: int, class_outputs: list[int] | None) -> dict[int, str]:
    """Return the class name for each model output that has one, preferring the data set's name to the head's."""
    names = dict(enumerate(head_class_names(model))) if outputs == model.outputs else {}
    if not data.labelled:
        return names
    places = class_outputs or range(len(data.classes))
    if outputs == 1000 and [imagenet_indices().get(name) for name in data.classes] == list(places):
        names = {place: synset for synset, place in imagenet_indices().items()}
    # If two classes share an output, the first of them has no images, so the second one's name is kept.
    return names | dict(zip(places, data.classes, strict=True))


def positions_among(classes: list[str], names: list[str]) -> list[int | None]:
    """Return each class's position among `names`, or None for a class that is absent or ambiguous.

    An exact match is tried first, and then one that ignores letter case and separators. An ImageNet synset id, such as
    n01440764, also matches its English name, such as "tench".
    """
    exact = {name: place for place, name in enumerate(names)} if len(set(names)) == len(names) else {}
    loose: dict[str, int | None] = {}
    for place, name in enumerate(names):
        loose[spelling(name)] = None if spelling(name) in loose else place

    def position_of(name: str) -> int | None:
        if name in exact:
            return exact[name]
        forms = [name]
        if re.fullmatch(r"n\d{8}", name) and name in imagenet_indices():
            words = imagenet_words()[name]
            forms += [words, words.partition(",")[0]]
        places = (loose.get(spelling(form)) for form in forms)
        return next((place for place in places if place is not None), None)

    return [position_of(name) for name in classes]


def match_by_name(data: DataInfo, model: ModelInfo) -> ClassMatch | None:
    """Match a data set's classes to the head's outputs by name. Return None unless each class finds its own output."""
    places = positions_among(data.classes, head_class_names(model))
    if data.counts_from_one and places[0] is None and set(places[1:]) == set(range(model.outputs or 1)):
        return ClassMatch([place or 0 for place in places])  # no image has the label 0
    found = [place for place in places if place is not None]
    return ClassMatch(found) if len(set(found)) == len(places) else None


def classes_in_timm_order(data: DataInfo) -> tuple[str, ...]:
    """Return a data set's classes in the order in which timm's folder reader would number them.

    The result is empty if the data set defines its own class order, instead of sorting the classes by name or number.
    """
    is_from_names = data.classes == sorted(data.classes) or data.numbered_folders
    return tuple(sorted(data.classes, key=natural_key)) if is_from_names else ()


def refuse_devkit_numbers(data: DataInfo, model: ModelInfo) -> None:
    """Refuse labels from 1 to 1,000 for an ImageNet head.

    Such labels usually come from ImageNet's devkit, whose class order no head is trained in.
    """
    if data.counts_from_one and model.outputs == 1000 and len(data.classes) == 1001:
        raise InputError(
            "the labels run from 1 to 1,000, as those of ImageNet's devkit do. The devkit's order is not a model's: "
            "its 1 is output 278. Label the images by synset (n01440764), as Kaggle's LOC_val_solution.csv does. If "
            "label 1 really is the head's first output, say so with class_order: numeric on the dataset."
        )


def match_by_convention(data: DataInfo, model: ModelInfo) -> ClassMatch | None:
    """Match a data set's classes to a head of another size by a common convention, or return None if none applies.

    The conventions are ImageNet's order of synsets, a background class at output 0, and labels that count from 1.
    """
    head_size = model.outputs
    background = "the head has 1,001 outputs, so its class 0 is taken to be background, as in TensorFlow's models"
    if head_size in (1000, 1001) and all(name in imagenet_indices() for name in data.classes):
        outputs = [imagenet_indices()[name] + head_size - 1000 for name in data.classes]
        return ClassMatch(outputs, background if head_size == 1001 else None)
    if head_size == 1001 and len(data.classes) == 1000 and not data.counts_from_one:
        return ClassMatch(list(range(1, 1001)), background)
    if data.counts_from_one and head_size == len(data.classes) - 1:
        note = f"the labels start at 1, so label 1 is taken to be the head's first of {head_size}"
        return ClassMatch([0, *range(head_size)], note)
    return None


def refuse_conflicting_positions(data: DataInfo, model: ModelInfo, outputs: list[int]) -> None:
    """Raise `InputError` if the head's own class names put most classes at other outputs than `outputs` does.

    `outputs` gives the proposed output for each of the data set's classes. Only classes that the head names are
    compared, and names that are numbers are ignored, since they may be placeholders.
    """
    names = head_class_names(model)
    pairs = zip(data.classes, positions_among(data.classes, names), outputs, strict=True)
    known = {name: place == output for name, place, output in pairs if place is not None and not name.isdecimal()}
    if 2 * sum(known.values()) < len(known):
        moved = [name for name, agrees in known.items() if not agrees]
        raise InputError(
            f"the head's names put {some(moved, 3)} elsewhere than ImageNet does, and do not name all of the data's "
            "classes. Rename the data's classes as the head names them."
        )


def refuse_conflicting_names(data: DataInfo, model: ModelInfo) -> None:
    """Raise `InputError` if the head's own class names show that output k is not the data set's class k.

    Up to a tenth of the data set's class names may be missing from the head, but none may be at another position.
    """
    names = head_class_names(model)
    if not names or are_indices(names) or are_indices(data.classes):
        return
    if len(names) == 1000 and all(name in imagenet_indices() for name in data.classes):
        return refuse_conflicting_positions(data, model, list(range(1000)))
    # A Parquet file's repeated names carry their numbers.
    places = positions_among([re.sub(r" \(\d+\)$", "", name) for name in data.classes], names)
    agreeing = sum(place == number for number, place in enumerate(places))
    if agreeing + places.count(None) < len(names) or agreeing < 0.9 * len(names):
        missing = [name for name, place in zip(data.classes, places, strict=True) if place is None]
        raise InputError(
            f"the head's classes ({some(names, 4)}) are not the data's: it has no {some(missing, 4)}. Rename the "
            "data's classes. If the head's outputs are the data's classes in their order, say so with class_order: "
            "alphabetical on the dataset; if they are in another order, list them in it under class_order."
        )
