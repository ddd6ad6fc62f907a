"""The bookkeeping for reused CNN activations: where each position of each masked view's feature map is stored.

A pool is a matrix with one row of channels per stored position. See reuse.py for the method.
"""

from dataclasses import dataclass

import numpy as np

from tasks.core.boxes import NO_MASK
from tasks.scoring.locality import Reach

# The first two rows of every pool hold the padding values of convolutions and of max pooling.
ZEROS_ROW = 0
MINUS_INFINITY_ROW = 1
FIRST_FREE_ROW = 2
ROW_MULTIPLE = 64  # oneDNN compiles a kernel for each new shape, so row counts are rounded up


@dataclass
class Placement:
    """Where a feature map's activations are stored for a batch of masked images, and which must still be computed."""

    rows: np.ndarray
    """The pool row at each position [V, h, w]."""
    changed: np.ndarray
    """The flat positions to compute, with the last one repeated up to a round count."""
    start: int
    """The pool row at which the computed positions are written."""


class PoolIndex:
    """A lookup table for a CNN's cached activations: the row that stores each feature-map position of each image.

    One table serves all feature maps with the same receptive fields. Each image is cached under each mask alone and, in
    the last slot (`NO_MASK`), unmasked.
    """

    def __init__(self, reach: Reach, boxes: np.ndarray, images: int) -> None:
        self.rows, self.columns = reach.touched(np.vstack([boxes, np.zeros(4, int)]))
        self.area = reach.size[0] * reach.size[1]
        self.rows_per_image = self.area + int(self.rows.sum(1) @ self.columns.sum(1))
        self.kept = np.empty((images, len(boxes) + 1, *reach.size), np.int32)
        self.used = FIRST_FREE_ROW

    def place(self, image: np.ndarray, first: np.ndarray, second: np.ndarray, known: np.ndarray) -> Placement:
        """Find the cache row for each feature-map position of a batch of masked images, and list those to compute.

        Entry v of the batch is image `image[v]` under the masks `first[v]` and `second[v]`. Positions that are not
        cached get free rows. `known` [images, masks + 1] flags the single masks under which each image is cached.
        """
        if not known[image, NO_MASK].all():
            rows = np.empty((len(image), *self.kept.shape[2:]), np.int32)
            changed = np.ones(rows.shape, bool)
        else:
            in_first = self.rows[first][:, :, None] & self.columns[first][:, None, :]
            in_second = self.rows[second][:, :, None] & self.columns[second][:, None, :]
            has_first = known[image, first]
            has_second = known[image, second]
            rows = self.kept[image, np.where(has_first, first, NO_MASK)]
            np.copyto(rows, self.kept[image, np.where(has_second, second, NO_MASK)], where=in_second)
            # A position is computed if both masks reach it, or if one does whose one-mask view is not kept.
            changed = (in_first & (in_second | ~has_first[:, None, None])) | (in_second & ~has_second[:, None, None])
        positions = np.flatnonzero(changed)
        rows.reshape(-1)[positions] = np.arange(self.used, self.used + len(positions), dtype=np.int32)
        count = max(-(-len(positions) // ROW_MULTIPLE), 1) * ROW_MULTIPLE
        filler = np.full(count - len(positions), positions[-1] if len(positions) else 0)
        return Placement(rows, np.concatenate([positions, filler]), self.used)

    def keep(self, image: np.ndarray, mask: np.ndarray, placement: Placement) -> None:
        """Record where the activations of images under one mask each are stored, so that later batches reuse them."""
        self.kept[image, mask] = placement.rows
        self.used = max(self.used, int(placement.rows.max()) + 1)
