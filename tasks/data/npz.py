"""Reading a data set from one .npz file.

The arrays may be named as in MedMNIST (`train_images`), as in Keras (`x_train`), or without a split (`images`).
"""

import re
import zipfile
import zlib
from functools import partial
from pathlib import Path

import numpy as np

from tasks.core.errors import InputError, some
from tasks.data.classes import ordered_classes
from tasks.data.source import ArraySource
from tasks.data.split_names import splits_from_names

_ROLES = {"images": {"images", "image", "imgs", "x", "data"}, "labels": {"labels", "label", "y", "targets", "target"}}


def _array(path: Path, key: str | None = None) -> np.ndarray:
    """Load one array from an npz file or, if no `key` is given, the names of all its arrays."""
    try:
        with np.load(path, allow_pickle=False) as file:
            return np.array(file.files) if key is None else file[key]
    except (OSError, ValueError, EOFError, TypeError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"cannot read {path} as npz: {error}. Save arrays of numbers or text with numpy.savez; objects are never "
            "unpickled."
        ) from error


def _images(path: Path, key: str) -> np.ndarray:
    """Load an array of images as [N, H, W] or [N, H, W, 3], moving the channels to the end if they come first."""
    images = _array(path, key)
    if images.ndim == 4 and images.shape[3] not in (1, 3) and images.shape[1] in (1, 3):
        images = images.transpose(0, 2, 3, 1)
    return images[..., 0] if images.shape[3:] == (1,) else images


def _labels(path: Path, key: str) -> np.ndarray:
    """Load an array of labels (names, whole numbers or one-hot rows) as strings [N]."""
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
    """Group the names of an npz file's arrays by split, and then by role ("images" or "labels").

    The split is what remains of a name without the word for its role: `x_test_ood` belongs to the split `test_ood`.
    """
    named = []
    for key in keys:
        words = re.findall(r"[a-z]+|\d+", key.lower())
        for role, role_words in _ROLES.items():
            if role_words.intersection(words):
                named.append((key, role, "_".join(word for word in words if word not in role_words)))
    splits = splits_from_names([rest for _, _, rest in named])
    found: dict[str, dict[str, list[str]]] = {}
    for key, role, rest in named:
        found.setdefault(splits[rest], {}).setdefault(role, []).append(key)
    return found


def npz_source(path: Path) -> ArraySource:
    """Return a source for those splits of an npz file that have both an array of images and an array of labels."""
    keys = _array(path).tolist()
    found = _by_split_and_role(keys)
    pairs = {split: (*roles["images"], *roles["labels"]) for split, roles in found.items() if len(roles) == 2}
    if not pairs or any(len(pair) != 2 for pair in pairs.values()):
        raise InputError(
            f"cannot tell the images and labels in {path}, which has {some(keys, 8)}. Name its arrays train_images, "
            "train_labels, test_images and test_labels."
        )
    labels = {split: _labels(path, pair[1]) for split, pair in pairs.items()}
    classes = ordered_classes({name for names in labels.values() for name in np.unique(names).tolist()})
    numbers = {name: number for number, name in enumerate(classes)}

    def load(split: str) -> tuple[np.ndarray, np.ndarray]:
        return _images(path, pairs[split][0]), np.array([numbers[name] for name in labels[split].tolist()])

    return ArraySource(classes, {split: partial(load, split) for split in pairs})
