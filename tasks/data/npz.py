"""Arrays in one .npz file, named as in MedMNIST (train_images), in Keras (x_train), or without splits (images)."""

import re
import zipfile
import zlib
from functools import partial
from pathlib import Path

import numpy as np

from tasks.core.errors import InputError, some
from tasks.data.classes import in_order
from tasks.data.source import ArraySource
from tasks.data.split_names import splits_of

_ROLES = {"images": {"images", "image", "imgs", "x", "data"}, "labels": {"labels", "label", "y", "targets", "target"}}


def _array(path: Path, key: str | None = None) -> np.ndarray:
    """Without a key, the keys."""
    try:
        with np.load(path, allow_pickle=False) as file:
            return np.array(file.files) if key is None else file[key]
    except (OSError, ValueError, EOFError, TypeError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"cannot read {path} as npz: {error}. Save arrays of numbers or text with numpy.savez; objects are never "
            "unpickled."
        ) from error


def _images(path: Path, key: str) -> np.ndarray:
    images = _array(path, key)
    if images.ndim == 4 and images.shape[3] not in (1, 3) and images.shape[1] in (1, 3):
        images = images.transpose(0, 2, 3, 1)
    return images[..., 0] if images.shape[3:] == (1,) else images


def _labels(path: Path, key: str) -> np.ndarray:
    """As text."""
    labels = _array(path, key)
    if labels.ndim == 2 and labels.shape[1] > 1:
        if not (np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all()):
            raise InputError(
                f"{path}: {key} has {labels.shape[1]} columns, and is not one-hot. Give each image one class."
            )
        labels = labels.argmax(axis=1)
    if labels.dtype.kind not in "US":
        if not (np.isfinite(labels).all() and (labels >= 0).all() and (labels % 1 == 0).all()):
            raise InputError(f"{path}: {key} must be class names or whole numbers from 0. Leave unlabelled images out.")
        labels = labels.astype(np.int64)
    return labels.reshape(-1).astype(str)


def _by_split_and_role(keys: list[str]) -> dict[str, dict[str, list[str]]]:
    """Sort the arrays' names. Without the word for its role, a name gives the split: x_test_ood is of test_ood."""
    named = []
    for key in keys:
        words = re.findall(r"[a-z]+|\d+", key.lower())
        for role, role_words in _ROLES.items():
            if role_words.intersection(words):
                named.append((key, role, "_".join(word for word in words if word not in role_words)))
    splits, found = splits_of([rest for _, _, rest in named]), dict[str, dict[str, list[str]]]()
    for key, role, rest in named:
        found.setdefault(splits[rest], {}).setdefault(role, []).append(key)
    return found


def npz_source(path: Path) -> ArraySource:
    """The splits of an npz file that have both images and labels."""
    found = _by_split_and_role(keys := _array(path).tolist())
    pairs = {split: (*own["images"], *own["labels"]) for split, own in found.items() if len(own) == 2}
    if not pairs or any(len(pair) != 2 for pair in pairs.values()):
        raise InputError(
            f"cannot tell the images and labels in {path}, which has {some(keys, 8)}. Name its arrays train_images, "
            "train_labels, test_images and test_labels."
        )
    labels = {split: _labels(path, pair[1]) for split, pair in pairs.items()}
    classes = in_order({name for own in labels.values() for name in np.unique(own).tolist()})
    numbers = {name: number for number, name in enumerate(classes)}

    def load(split: str) -> tuple[np.ndarray, np.ndarray]:
        return _images(path, pairs[split][0]), np.array([numbers[name] for name in labels[split].tolist()])

    return ArraySource(classes, {split: partial(load, split) for split in pairs})
