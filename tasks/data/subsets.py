"""Fixed, class-balanced subsets of a split, for the `limit` and `holdout` settings.

The subsets depend on the images' names and not on a seed, so every cell of a sweep gets the same images.
"""

import hashlib

import numpy as np

from tasks.data.file_listing import composed
from tasks.data.source import Index


def _class_ranks(index: Index, purpose: str) -> tuple[np.ndarray, np.ndarray]:
    """Return a repeatable pseudo-random number per image [N], and each image's rank [N] in its class by that number.

    The number is a hash of `purpose` and the image's name, so each purpose gives a different order.
    """
    names = (f"{purpose}/{composed(key)}" for key in index.keys)
    hashes = b"".join(hashlib.blake2b(name.encode(), digest_size=8).digest() for name in names)
    priorities = np.frombuffer(hashes, "<u8")
    order = np.lexsort((priorities, index.labels))
    ranks = np.empty(len(order), int)
    ranks[order] = np.arange(len(order)) - np.searchsorted(index.labels[order], index.labels[order])
    return priorities, ranks


def take(index: Index, rows: np.ndarray) -> Index:
    """Return a list of images and labels cut down to these rows, kept in their original order."""
    rows = np.sort(rows)
    return Index([index.keys[row] for row in rows], index.labels[rows])


def balanced_subset(index: Index, limit: int) -> Index:
    """Return `limit` of the listed images, taken from each class in turn so that the classes are balanced."""
    return take(index, np.lexsort(_class_ranks(index, "limit"))[:limit])


def _is_held(index: Index, share: float) -> np.ndarray:
    """Return flags [N] for the images to hold out, so that every class gives up the same share of its images."""
    priorities, ranks = _class_ranks(index, "holdout")
    class_sizes = np.bincount(index.labels + 1)[index.labels + 1]  # + 1, because unlabelled images have the label -1
    order = np.lexsort((priorities, (ranks + 0.5) / class_sizes))
    held = np.zeros(len(order), bool)
    held[order[: round(share * len(order))]] = True
    return held


def hold_out(index: Index, share: float, hashes: np.ndarray) -> tuple[Index, Index]:
    """Split a list of images into (training images, held-out images), holding out about `share` of each class.

    Identical images always end up on the same side. They are recognised by `hashes` [N], which are equal for identical
    images and 0 for unreadable ones.
    """
    held = _is_held(index, share)
    groups = np.where(hashes == 0, np.arange(len(hashes)), hashes)
    if np.isin(groups[held], groups[~held]).any():
        firsts = np.sort(np.unique(groups, return_index=True)[1])
        held = np.isin(groups, groups[firsts][_is_held(take(index, firsts), share)])
    return take(index, np.flatnonzero(~held)), take(index, np.flatnonzero(held))
