"""Finding evaluation images that are copies of training images, by their content and whatever their file names."""

import numpy as np
import pyarrow as pa

HASH_COLUMNS = ("file_hash", "pixel_hash")
"""The columns of `Selection.index` by which images are compared. Both are 0 for an unreadable image."""


def hashes_in(*indexes: pa.Table) -> np.ndarray:
    """Return the file and pixel hashes of all the images that these tables list, sorted and without repeats."""
    hashes = np.unique(np.concatenate([index[column].to_numpy() for index in indexes for column in HASH_COLUMNS]))
    return hashes[hashes != 0]


def are_copies(index: pa.Table, seen: np.ndarray) -> np.ndarray:
    """Return flags [N] for the images listed in a table whose file hash or pixel hash is among the hashes `seen`."""
    return np.logical_or(*(np.isin(index[column].to_numpy(), seen) for column in HASH_COLUMNS))


def is_usual_copy_count(copies: int, images: int) -> bool:
    """Return whether at most 5% of the test images (or 3, if that is more) are copies of training images.

    Published data sets have a few such copies. More than that suggests a mistake in the user's data.
    """
    return copies <= max(3, 0.05 * images)
