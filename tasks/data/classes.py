"""Class names: their order, which is the same for every layout, and ImageNet's."""

import re
from collections.abc import Collection
from functools import cache
from typing import Literal

from timm.data import ImageNetInfo
from timm.utils import natural_key

from tasks.data.source import EVAL_NAMES, TRAIN_NAMES, WHOLE

ClassOrder = Literal["alphabetical", "numeric", "natural"] | tuple[str, ...] | None


def are_indices(labels: Collection[str]) -> bool:
    return bool(labels) and all(re.fullmatch(r"0|[1-9]\d{0,5}", label) for label in labels)


def in_order(labels: Collection[str]) -> list[str]:
    """Whole numbers are indices from 0. Names are sorted as they are spelled, capitals first, as by ImageFolder."""
    return [str(number) for number in range(max(map(int, labels)) + 1)] if are_indices(labels) else sorted(labels)


def natural_order(names: Collection[str]) -> list[str]:
    """The order of timm's folder reader: letter case is ignored, and digits count as numbers (sign2 before sign10)."""
    return sorted(sorted(names), key=natural_key)


def split_named_in(path: str) -> str:
    """The last word of a file's path that is a split's name."""
    words = [word for word in re.split(r"[^a-z]+", path.lower()) if word in (*TRAIN_NAMES, *EVAL_NAMES, "extra")]
    return words[-1] if words else WHOLE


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
