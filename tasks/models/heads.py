"""Which of a head's outputs stands for which of a data set's classes."""

import re
from typing import NamedTuple

from timm.utils import natural_key

from tasks.core.errors import InputError, some
from tasks.core.settings import spelling
from tasks.data.classes import are_indices, imagenet_indices, imagenet_words
from tasks.data.selecting import DataInfo
from tasks.models.model import ModelInfo


class Matched(NamedTuple):
    outputs: list[int]
    """For each class."""
    note: str | None = None


def telling_names(model: ModelInfo) -> list[str]:
    """The names of the head's outputs, or none if they are only placeholders."""
    names = list(model.label_names)
    return [] if len(names) != model.outputs or all(re.fullmatch(r"LABEL_\d+", name) for name in names) else names


def output_names(data: DataInfo, model: ModelInfo, outputs: int, class_outputs: list[int] | None) -> dict[int, str]:
    """The data's own name for each output that has a class there, and else the head's, if that is known."""
    names = dict(enumerate(telling_names(model))) if outputs == model.outputs else {}
    if not data.labelled:
        return names
    places = class_outputs or range(len(data.classes))
    if outputs == 1000 and [imagenet_indices().get(name) for name in data.classes] == list(places):
        names = {place: synset for synset, place in imagenet_indices().items()}
    return names | dict(zip(places, data.classes, strict=True))  # of two on one output, the first has no image


def _places(classes: list[str], names: list[str]) -> list[int | None]:
    """Where each class is among the names: as it is spelled, in another case or, for a synset, by its words."""
    exact = {name: place for place, name in enumerate(names)} if len(set(names)) == len(names) else {}
    loose: dict[str, int | None] = {}
    for place, name in enumerate(names):
        loose[spelling(name)] = None if spelling(name) in loose else place

    def place_of(name: str) -> int | None:
        words = imagenet_words()[name] if re.fullmatch(r"n\d{8}", name) and name in imagenet_indices() else name
        forms = (
            loose.get(spelling(form)) for form in (name, words, words.partition(",")[0] if words != name else name)
        )
        return exact.get(name, next((place for place in forms if place is not None), None))

    return [place_of(name) for name in classes]


def by_name(data: DataInfo, model: ModelInfo) -> Matched | None:
    places = _places(data.classes, telling_names(model))
    if data.counts_from_one and places[0] is None and set(places[1:]) == set(range(model.outputs or 1)):
        return Matched([place or 0 for place in places])  # no image has the label 0
    found = [place for place in places if place is not None]
    return Matched(found) if len(set(found)) == len(places) else None


def in_timms_order(data: DataInfo) -> tuple[str, ...]:
    """The classes as timm's folder reader numbers them. None if the data has an order that is not from its names."""
    is_from_names = data.classes == sorted(data.classes) or data.numbered_folders
    return tuple(sorted(data.classes, key=natural_key)) if is_from_names else ()


def refuse_devkit_numbers(data: DataInfo, model: ModelInfo) -> None:
    """Labels from 1 to 1,000 for an ImageNet head are usually the devkit's, which no head is trained in."""
    if data.counts_from_one and model.outputs == 1000 and len(data.classes) == 1001:
        raise InputError(
            "the labels run from 1 to 1,000, as those of ImageNet's devkit do, and the devkit's order is not a head's: "
            "its 1 is output 278. Label the images by synset (n01440764), as Kaggle's LOC_val_solution.csv does. If "
            "label 1 really is the head's first output, say so with class_order: numeric on the dataset."
        )


def by_convention(data: DataInfo, model: ModelInfo) -> Matched | None:
    """For a head whose size is not the number of classes."""
    head, classes = model.outputs, data.classes
    background = "the head has 1,001 outputs, so its class 0 is taken to be background, as in TensorFlow's models"
    if head in (1000, 1001) and all(name in imagenet_indices() for name in classes):
        return Matched(
            [imagenet_indices()[name] + head - 1000 for name in classes], background if head == 1001 else None
        )
    if head == 1001 and len(classes) == 1000 and not data.counts_from_one:
        return Matched(list(range(1, 1001)), background)
    if data.counts_from_one and head == len(classes) - 1:
        return Matched(
            [0, *range(head)], f"the labels start at 1, so label 1 is taken to be the head's first of {head}"
        )
    return None


def refuse_other_places(data: DataInfo, model: ModelInfo, outputs: list[int]) -> None:
    """A convention does not count against the head's own names. Those that are numbers may be mere placeholders."""
    names = telling_names(model)
    pairs = zip(data.classes, _places(data.classes, names), outputs, strict=True)
    known = {name: place == output for name, place, output in pairs if place is not None and not name.isdecimal()}
    if 2 * sum(known.values()) < len(known):
        moved = [name for name, agrees in known.items() if not agrees]
        raise InputError(
            f"the head's names put {some(moved, 3)} elsewhere than ImageNet does, and do not name all of the data's "
            "classes. Rename the data's classes as the head names them."
        )


def refuse_other_names(data: DataInfo, model: ModelInfo) -> None:
    """For a head that is about to be taken in the classes' order. A few of many names may be worded otherwise."""
    names = telling_names(model)
    if not names or are_indices(names) or are_indices(data.classes):
        return
    if len(names) == 1000 and all(name in imagenet_indices() for name in data.classes):
        return refuse_other_places(data, model, list(range(1000)))
    # A Parquet file's repeated names carry their numbers.
    places = _places([re.sub(r" \(\d+\)$", "", name) for name in data.classes], names)
    agreeing = sum(place == number for number, place in enumerate(places))
    if agreeing + places.count(None) < len(names) or agreeing < 0.9 * len(names):
        strangers = [name for name, place in zip(data.classes, places, strict=True) if place is None]
        raise InputError(
            f"the head's classes ({some(names, 4)}) are not the data's: it has no {some(strangers, 4)}. Rename the "
            "data's classes. If the head's outputs are the data's classes in their order, say so with class_order: "
            "alphabetical on the dataset; if they are in another order, list them in it under class_order."
        )
