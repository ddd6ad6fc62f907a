"""The order of a data set's classes, which is the same in every file layout, and the names of ImageNet's classes."""

import re
from collections.abc import Collection
from functools import cache
from typing import Literal

from timm.data import ImageNetInfo
from timm.utils import natural_key

from tasks.core.errors import InputError, some
from tasks.data.file_listing import composed

ClassOrder = Literal["alphabetical", "numeric", "natural"] | tuple[str, ...] | None


def are_indices(labels: Collection[str]) -> bool:
    """Return whether all the labels are whole numbers without leading zeros, which can serve as class indices."""
    return bool(labels) and all(re.fullmatch(r"0|[1-9]\d{0,5}", label) for label in labels)


def ordered_classes(labels: Collection[str]) -> list[str]:
    """Return the list of classes for the distinct labels of a data set.

    Whole numbers are indices, so the classes run from 0 to the largest. Names are sorted with capitals first, as
    torchvision's ImageFolder sorts them.
    """
    if are_indices(labels):
        return [str(number) for number in range(max(map(int, labels)) + 1)]
    return sorted(labels)


def natural_order(names: Collection[str]) -> list[str]:
    """Sort class names as timm's folder reader does: ignoring letter case, and with sign2 before sign10."""
    return sorted(sorted(names), key=natural_key)


def apply_class_order(classes: list[str], order: ClassOrder) -> tuple[list[str], list[int]]:
    """Reorder class names by the `class_order` setting, and return the new list and each old class's position in it.

    `order` is "natural" (ignoring case, with 2 before 10) or a tuple of names. Any other value changes nothing here,
    because the data set's reader has already applied it. A tuple may name more classes than the data has. If the
    classes are numbers it may also leave some out, and those get the position -1.
    """
    if order == "natural":
        order = tuple(natural_order(classes))
    if not isinstance(order, tuple):
        return classes, list(range(len(classes)))
    exact = {composed(name): place for place, name in enumerate(order)}
    in_any_case = {name.casefold(): place for name, place in exact.items()}
    places = [exact.get(name, in_any_case.get(name.casefold(), -1)) for name in map(composed, classes)]
    names = dict(zip(places, classes, strict=True))
    lacking = [name for name, place in zip(classes, places, strict=True) if place < 0 or names[place] != name]
    if lacking and (not are_indices(classes) or len(lacking) == len(classes)):
        raise InputError(f"class_order lacks the data's classes {some(lacking)}. List every class by its name.")
    return [names.get(place, name) for place, name in enumerate(order)], places


@cache
def imagenet_indices() -> dict[str, int]:
    """Return the index of each of ImageNet's 1,000 classes, by its synset id (such as n01440764)."""
    return {synset: index for index, synset in enumerate(ImageNetInfo("imagenet-1k").label_names())}


@cache
def imagenet_words() -> dict[str, str]:
    """Return a description of each ImageNet class, such as "tench, Tinca tinca", by its synset id."""
    info = ImageNetInfo("imagenet-1k")
    return {synset: info.label_name_to_description(synset) for synset in info.label_names()}


def synset_words(names: Collection[str]) -> dict[str, str]:
    """Return a short English name, such as "tench", for each of these class names that is an ImageNet synset id."""
    synsets = [name for name in names if re.fullmatch(r"n\d{8}", name) and name in imagenet_indices()]
    return {synset: imagenet_words()[synset].partition(",")[0] for synset in synsets}
