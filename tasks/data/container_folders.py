"""Detecting a data set path that is one level too high, so that folders such as `images` would become classes."""

import re
from collections.abc import Sequence
from pathlib import Path

from tasks.core.errors import InputError, some
from tasks.data.source import EVAL_NAMES, TRAIN_NAMES

_CONTAINER_NAMES = r"(jpeg|all|raw)?[ _-]?(images?|imgs?|pictures|photos)|data(set)?|files|annotations?|labels|masks"
_SPLIT_WORDS = {*TRAIN_NAMES, *EVAL_NAMES, "trainset", "testset", "valset", "trainval", "eval", "dev", "pred"}


def _has_a_containers_name(name: str) -> bool:
    """Return whether a folder's name, such as `images` or `seg_train`, suggests that it is not a class."""
    words = re.split(r"[^a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    return bool(re.fullmatch(_CONTAINER_NAMES, name.lower()) or _SPLIT_WORDS & set(words))


def _inner_folders(keys: Sequence[str]) -> dict[str, set[str]]:
    """Return the names of the subfolders of each top-level folder in these image paths.

    A folder that holds an image directly also gets the empty string among its names.
    """
    inner: dict[str, set[str]] = {}
    for key in keys:
        outer, second, *rest = key.split("/", 2)
        inner.setdefault(outer, set()).add(second if rest else "")
    return inner


def refuse_containers(folder: Path, keys: Sequence[str]) -> None:
    """Raise `InputError` if the subfolders of `folder` seem not to be classes, as when the path is too high up.

    The signs are that they all have names such as `images`, or that they all hold the same inner folders. `keys` are
    the images' paths under `folder`. The message suggests a remedy, such as the path that was probably meant.
    """
    inner = _inner_folders(keys)
    if not inner:
        return
    nested = {outer: names for outer, names in inner.items() if "" not in names and len(names) > 1}
    shared = set.intersection(*nested.values()) if len(nested) == len(inner) else set()
    have_the_same_folders = len(shared) > 1 and 2 * len(shared) >= min(map(len, nested.values()))
    if not have_the_same_folders and not all(map(_has_a_containers_name, inner)):
        return
    if not nested:
        remedy = "Sort their images into class folders, or give labels: a CSV of image,label rows."
    else:
        meant = max(nested, key=lambda name: bool(re.search("test|val", name.lower())))
        remedy = f"The classes seem to be a level down ({some(sorted(nested[meant]), 3)}): try path: {folder / meant}"
        remedy += ", or name the split folders train and test." if len(inner) > 1 else "."
    raise InputError(
        f"the folders in {folder} ({some(sorted(inner))}) look like containers, not classes. {remedy} If they are the "
        "classes, say so with class_order: alphabetical."
    )
