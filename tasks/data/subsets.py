"""Fixed, class-balanced subsets of a split: `limit` and `holdout`. They depend on the images' names, not on a seed."""

import hashlib

import numpy as np

from tasks.data.listing import composed
from tasks.data.source import Index


def _class_ranks(index: Index, purpose: str) -> tuple[np.ndarray, np.ndarray]:
    """A fixed random number for each image, and its rank by that within its class."""
    hashes = b"".join(hashlib.blake2b(f"{purpose}/{composed(k)}".encode(), digest_size=8).digest() for k in index.keys)
    luck = np.frombuffer(hashes, "<u8")
    order = np.lexsort((luck, index.labels))
    ranks = np.empty(len(order), int)
    ranks[order] = np.arange(len(order)) - np.searchsorted(index.labels[order], index.labels[order])
    return luck, ranks


def take(index: Index, rows: np.ndarray) -> Index:
    """These rows of an index, in the index's own order."""
    rows = np.sort(rows)
    return Index([index.keys[row] for row in rows], index.labels[rows])


def limited(index: Index, limit: int) -> Index:
    """`limit` images, taken from each class in turn."""
    return take(index, np.lexsort(_class_ranks(index, "limit"))[:limit])


def _is_held(index: Index, share: float) -> np.ndarray:
    """Which images [N] are held out when each class is split in the same proportion."""
    luck, ranks = _class_ranks(index, "holdout")
    order = np.lexsort((luck, (ranks + 0.5) / np.bincount(index.labels + 1)[index.labels + 1]))
    held = np.zeros(len(order), bool)
    held[order[: round(share * len(order))]] = True
    return held


def hold_out(index: Index, share: float, hashes: np.ndarray) -> tuple[Index, Index]:
    """Split an index into (the rest, the held-out share), with identical images on one side.

    `hashes` [N] are equal for identical images, and 0 for unreadable ones. If the plain split parts any copies, the
    distinct images are split instead, and each takes its copies along.
    """
    held = _is_held(index, share)
    groups = np.where(hashes == 0, np.arange(len(hashes)), hashes)
    if np.isin(groups[held], groups[~held]).any():
        firsts = np.sort(np.unique(groups, return_index=True)[1])
        held = np.isin(groups, groups[firsts][_is_held(take(index, firsts), share)])
    return take(index, np.flatnonzero(~held)), take(index, np.flatnonzero(held))
