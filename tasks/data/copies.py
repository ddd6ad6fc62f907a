"""Finding evaluation images that a model has seen before, by their content and whatever their names or layout."""

import numpy as np
import pyarrow as pa

HASH_COLUMNS = ("file_hash", "pixel_hash")
"""The columns of a selection's index by which images are compared. Both are 0 for an unreadable image."""


def hashes_in(*indexes: pa.Table) -> np.ndarray:
    """Every hash of these indexes' images, sorted and without repeats."""
    hashes = np.unique(np.concatenate([index[column].to_numpy() for index in indexes for column in HASH_COLUMNS]))
    return hashes[hashes != 0]


def are_copies(index: pa.Table, seen: np.ndarray) -> np.ndarray:
    """Which images [N] of an index have the file or the pixels of an image whose hashes are in `seen`."""
    return np.logical_or(*(np.isin(index[column].to_numpy(), seen) for column in HASH_COLUMNS))


def are_as_few_as_published(copies: int, images: int) -> bool:
    """Whether so many copies among so many test images could be a named data set's own, and not a user's mistake."""
    return copies <= max(3, 0.05 * images)
