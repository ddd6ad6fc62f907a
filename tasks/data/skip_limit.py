"""The limit on how many unreadable images `on_corrupt: skip` may leave out."""

import math

from tasks.core.errors import InputError
from tasks.core.settings import percent
from tasks.data.dataset import Dataset


def check_skipped(dataset: Dataset, skipped: int, total: int, role: str) -> None:
    """Raise `InputError` if more than the data set's `max_skipped` share of its images were unreadable.

    A single unreadable image is always allowed.
    """
    if skipped > max(math.floor(dataset.max_skipped * total), 1):
        raise InputError(
            f"{skipped:,} of the {total:,} {role} images cannot be read, which is over the "
            f"{percent(dataset.max_skipped)} that on_corrupt: skip may leave out, so the rest may not stand for the "
            "data set. Without on_corrupt: skip, the error names a file. Repair the files, or raise max_skipped: on "
            "the dataset."
        )
