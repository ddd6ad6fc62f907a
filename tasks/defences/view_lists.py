"""Numbers every view (an image with masks applied) that a defence may ask for, so that each is scored only once."""

import itertools
import math
from collections.abc import Hashable
from functools import cached_property

import numpy as np

from tasks.core.boxes import NO_MASK, band_boxes, boxes_of_views, remaining_units
from tasks.core.errors import InputError
from tasks.core.sizes import MaskUnit, Size

UNMASKED = 0
"""The number of the view without any mask."""
MOST_VIEWS = 600_000
"""The limit on views per image. Double masking with 32x32 masks has 524,800."""


class NothingRemains(InputError):
    """Raised when masks could hide the whole image from a model that needs at least one token or window."""


class ViewList:
    """A numbered list of the ways in which a defence masks an image. Each is a view, and view 0 has no mask."""

    boxes: np.ndarray
    """The boxes [M, 4] that the views are made of."""
    count: int
    """The number of views, including the unmasked image."""
    members: np.ndarray
    """The indices [count, K] of each view's boxes, in rising order. The last is repeated to fill the row."""
    overlap = False
    """Whether the views have most of their pixels in common, so that a CNN can reuse activations between them."""

    @property
    def parts(self) -> list[tuple["ViewList", slice]]:
        """The lists that this one is joined from, each with the numbers that its views have here."""
        return [(self, slice(0, self.count))]

    @property
    def key(self) -> Hashable:
        """A cache key. Two lists of masked views with equal keys give the same number to the same masks."""
        return type(self).__name__, self.boxes.tobytes()

    def masks_of(self, views: np.ndarray) -> np.ndarray:
        """Return the indices [V, K] of the boxes that each masked view hides, given the views' numbers [V].

        K is as small as those views allow, but at least two.
        """
        members = self.members[views]
        most_boxes = 1 + int((np.diff(members, axis=1) != 0).sum(axis=1).max(initial=0))
        return members[:, : max(most_boxes, 2)]

    def boxes_of(self, views: np.ndarray) -> np.ndarray:
        """Return the boxes [V, K, 4] that each masked view of an image hides, given the views' numbers [V]."""
        return boxes_of_views(self.boxes, *self.masks_of(views).T)


class MaskUnions(ViewList):
    """A numbered list of an image's masked views, with one view for every possible set of at most `most` boxes.

    Smaller sets get lower numbers, so a view has the same number whatever `most` is.
    """

    overlap = True

    def __init__(self, boxes: np.ndarray, most: int) -> None:
        self.boxes = boxes
        self.singles = len(boxes)
        """Views 1 to `singles` hide one box each."""
        self.most = most
        sizes = range(most + 1)
        starts = list(itertools.accumulate((math.comb(len(boxes), size) for size in sizes), initial=0))
        self.count = starts[-1]
        if self.count - 1 > MOST_VIEWS:
            raise InputError(
                f"{len(boxes):,} masks, up to {most} at a time, make {self.count - 1:,} views of each image, over the "
                f"limit of {MOST_VIEWS:,}. Use fewer masks or patches."
            )
        self._first_number_by_size = np.array(starts)
        self._binomials = np.array([[math.comb(mask, size) for size in sizes] for mask in range(len(boxes))])

    def numbers(self, masks: np.ndarray) -> np.ndarray:
        """Return the number [...] of the masked view that hides each set of boxes, given as indices [..., K].

        The indices may be unordered and repeated. Sets of one size are numbered by the combinatorial number system.
        """
        masks = np.sort(masks, axis=-1)
        is_new = np.diff(masks, axis=-1, prepend=NO_MASK) != 0
        place = is_new.cumsum(axis=-1)
        size = place[..., -1]
        rank_within_size = (is_new * self._binomials[masks, place]).sum(axis=-1)
        return self._first_number_by_size[size] + rank_within_size

    def sets(self, most: int) -> np.ndarray:
        """Return the box indices [sets, most] of every set of 1 to `most` boxes, in lexicographic order.

        A smaller set repeats its last index to fill its row.
        """
        by_size = (itertools.combinations(range(self.singles), size) for size in range(1, most + 1))
        ordered = sorted(itertools.chain.from_iterable(by_size))
        return np.array([indices + indices[-1:] * (most - len(indices)) for indices in ordered], np.int32)

    @cached_property
    def members(self) -> np.ndarray:  # type: ignore[override]
        sets = self.sets(self.most)
        members = np.full((self.count, max(self.most, 2)), NO_MASK, np.int32)
        members[self.numbers(sets)] = sets
        return members

    @cached_property
    def in_box_order(self) -> np.ndarray:
        """The numbers of all the masked views, in the lexicographic order of their boxes."""
        return (1 + np.lexsort(self.members[1:].T[::-1])).astype(np.int32)

    def check_something_remains(self, image: Size, unit: MaskUnit) -> None:
        """Raise `NothingRemains` if the model needs a token or window to remain, and masks could hide them all."""
        largest_area = int((self.boxes[:, 2:] - self.boxes[:, :2]).prod(axis=1).max())
        if not unit.one_must_remain or self.most * largest_area < image[0] * image[1]:
            return
        kept_by_box = np.packbits(remaining_units(self.boxes[:, None], image, MaskUnit(unit.size))[0], axis=1)
        kept_by_view = np.bitwise_and.reduce(kept_by_box[self.members[1:]], axis=1)
        if not kept_by_view.any(axis=1).all():
            raise NothingRemains(
                f"{self.most} of these masks can hide the whole image, and the model needs a token or window to "
                "remain. Use more masks per side, a smaller patch, or smaller windows."
            )


class Bands(ViewList):
    """A numbered list of an image's masked views that each keep one band of columns and hide the rest.

    View 1 + s keeps the band that starts at column s.
    """

    def __init__(self, image: Size, band: int) -> None:
        width = image[1]
        self.count = width + 1
        self.boxes = band_boxes(image, np.arange(width), band).reshape(-1, 4)
        self.members = np.vstack([[NO_MASK] * 2, np.arange(len(self.boxes)).reshape(-1, 2)])
