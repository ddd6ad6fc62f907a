"""Numbers for the views that a defence may ask for, so that each distinct one is scored once."""

import itertools
import math
from collections.abc import Hashable
from functools import cached_property

import numpy as np

from tasks.core.boxes import NO_MASK, band_boxes, boxes_of_views, remaining_units
from tasks.core.errors import InputError
from tasks.core.sizes import MaskUnit, Size

UNMASKED = 0
MOST_VIEWS = 600_000  # an image; 32x32 masks have 524,800


class NothingRemains(InputError):
    """Masks that are too large for this model."""


class Views:
    """Views made of the boxes [M, 4]. View 0 is the unmasked image, and views 1 to `singles` hide least."""

    boxes: np.ndarray
    singles: int
    count: int
    members: np.ndarray
    """[count, K]: each view's boxes by their index, in rising order. The last is repeated to fill the row."""
    overlap = False
    """Views have most of their pixels in common, so that a CNN can reuse activations."""

    @property
    def key(self) -> Hashable:
        """Under equal keys, a number means the same view."""
        return type(self).__name__, self.boxes.tobytes()

    def masks_of(self, views: np.ndarray) -> np.ndarray:
        """[V, K], in as few columns as these views need, and at least two."""
        members = self.members[views]
        return members[:, : max(int((np.diff(members, axis=1) != 0).sum(axis=1).max(initial=0)) + 1, 2)]

    def boxes_of(self, views: np.ndarray) -> np.ndarray:
        """[V, K, 4]"""
        return boxes_of_views(self.boxes, *self.masks_of(views).T)


class MaskUnions(Views):
    """Every set of at most `most` masks, the small sets first. So with a higher `most`, the numbers stay."""

    overlap = True

    def __init__(self, boxes: np.ndarray, most: int) -> None:
        self.boxes, self.singles, self.most = boxes, len(boxes), most
        starts = list(itertools.accumulate((math.comb(len(boxes), size) for size in range(most + 1)), initial=0))
        self.count = starts[-1]
        if self.count - 1 > MOST_VIEWS:
            raise InputError(
                f"{len(boxes):,} masks, up to {most} at a time, make {self.count - 1:,} views of each image, over the "
                f"limit of {MOST_VIEWS:,}. Use fewer masks or patches."
            )
        self._starts = np.array(starts)
        self._choices = np.array([[math.comb(mask, size) for size in range(most + 1)] for mask in range(len(boxes))])

    def numbers(self, masks: np.ndarray) -> np.ndarray:
        """Of the views [...] with masks [..., K], in any order and with any repeats."""
        masks = np.sort(masks, axis=-1)
        new = np.diff(masks, axis=-1, prepend=NO_MASK) != 0
        place = new.cumsum(axis=-1)
        return self._starts[place[..., -1]] + (new * self._choices[masks, place]).sum(axis=-1)

    def sets(self, most: int) -> np.ndarray:
        """The masks [U, most] of every set of one to `most`, in lexicographic order."""
        sizes, masks = range(1, most + 1), range(self.singles)
        found = sorted(itertools.chain.from_iterable(itertools.combinations(masks, size) for size in sizes))
        return np.array([own + own[-1:] * (most - len(own)) for own in found], np.int32)

    @cached_property
    def members(self) -> np.ndarray:  # type: ignore[override]
        sets = self.sets(self.most)
        members = np.full((self.count, max(self.most, 2)), NO_MASK, np.int32)
        members[self.numbers(sets)] = sets
        return members

    def require_a_remainder(self, image: Size, unit: MaskUnit) -> None:
        """For a model that has no answer without a token or window."""
        largest = int((self.boxes[:, 2:] - self.boxes[:, :2]).prod(axis=1).max())
        if not unit.one_must_remain or self.most * largest < image[0] * image[1]:
            return
        kept = np.packbits(remaining_units(self.boxes[:, None], image, MaskUnit(unit.size))[0], axis=1)
        if not np.bitwise_and.reduce(kept[self.members[1:]], axis=1).any(axis=1).all():
            raise NothingRemains(
                f"{self.most} of these masks can hide the whole image, and the model needs a token or window to "
                "remain. Use more masks a side, a smaller patch, or smaller windows."
            )


class Bands(Views):
    """View 1 + s keeps the band that starts at column s."""

    def __init__(self, image: Size, band: int) -> None:
        self.singles, self.count = image[1], image[1] + 1
        self.boxes = band_boxes(image, np.arange(image[1]), band).reshape(-1, 4)
        self.members = np.vstack([[NO_MASK] * 2, np.arange(len(self.boxes)).reshape(-1, 2)])
