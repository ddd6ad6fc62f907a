"""Class names: their order, which is the same for every layout, and ImageNet's."""

import re
from collections.abc import Collection
from functools import cache
from typing import Literal

from timm.data import ImageNetInfo
from timm.utils import natural_key

from tasks.core.errors import InputError, some
from tasks.data.listing import composed

ClassOrder = Literal["alphabetical", "numeric", "natural"] | tuple[str, ...] | None


def are_indices(labels: Collection[str]) -> bool:
    return bool(labels) and all(re.fullmatch(r"0|[1-9]\d{0,5}", label) for label in labels)


def in_order(labels: Collection[str]) -> list[str]:
    """Whole numbers are indices from 0. Names are sorted as they are spelled, capitals first, as by ImageFolder."""
    return [str(number) for number in range(max(map(int, labels)) + 1)] if are_indices(labels) else sorted(labels)


def natural_order(names: Collection[str]) -> list[str]:
    """The order of timm's folder reader: letter case is ignored, and digits count as numbers (sign2 before sign10)."""
    return sorted(sorted(names), key=natural_key)


def reordered(classes: list[str], order: ClassOrder) -> tuple[list[str], list[int]]:
    """The classes in the order that `class_order` gives, and the new place of each. A source applies the other orders.

    A list may name more classes than the data has. It may also leave out numbers, such as the 0 of labels that start at
    1, whose place is then -1.
    """
    if order == "natural":
        order = tuple(natural_order(classes))
    if not isinstance(order, tuple):
        return classes, list(range(len(classes)))
    exact = {composed(name): place for place, name in enumerate(order)}
    in_any_case = {name.casefold(): place for name, place in exact.items()}
    places = [exact.get(composed(name), in_any_case.get(composed(name).casefold(), -1)) for name in classes]
    names = dict(zip(places, classes, strict=True))
    lacking = [name for name, place in zip(classes, places, strict=True) if place < 0 or names[place] != name]
    if lacking and (not are_indices(classes) or len(lacking) == len(classes)):
        raise InputError(f"class_order lacks the data's classes {some(lacking)}. List every class by its name.")
    return [names.get(place, name) for place, name in enumerate(order)], places


@cache
def imagenet_indices() -> dict[str, int]:
    return {synset: index for index, synset in enumerate(ImageNetInfo("imagenet-1k").label_names())}


@cache
def imagenet_words() -> dict[str, str]:
    """For each synset, a description such as 'tench, Tinca tinca'."""
    info = ImageNetInfo("imagenet-1k")
    return {synset: info.label_name_to_description(synset) for synset in info.label_names()}


def synset_words(names: Collection[str]) -> dict[str, str]:
    """A short name for each of these that is one of ImageNet's synsets."""
    synsets = [name for name in names if re.fullmatch(r"n\d{8}", name) and name in imagenet_indices()]
    return {synset: imagenet_words()[synset].partition(",")[0] for synset in synsets}
