"""Covering sets: grids of masks in which some mask hides the whole patch, wherever the patch is.

Every certificate from masking rests on that property.
"""

import bisect
import math
from dataclasses import dataclass
from functools import cache

import numpy as np

from tasks.core.boxes import grid_boxes, lies_inside
from tasks.core.errors import InputError
from tasks.core.sizes import MAX_MASKS_PER_SIDE, PIXELS, MaskUnit, Size, check_patch, cover_axis

MOST_SHAPES = 6


@dataclass(frozen=True)
class MaskSet:
    """Masks of equal size on a grid, numbered row by row. `len()` gives their number.

    Attributes:
        mask: The height and width of each mask, in pixels.
        stride: The step between neighbouring masks, down and across. The last step may be shorter.
        tops: The top edge of each row of masks.
        lefts: The left edge of each column of masks.
    """

    mask: Size
    stride: Size
    tops: tuple[int, ...]
    lefts: tuple[int, ...]

    def __len__(self) -> int:
        return len(self.tops) * len(self.lefts)

    @property
    def shape(self) -> Size:
        """The number of rows and of columns of masks."""
        return len(self.tops), len(self.lefts)

    @property
    def pairs(self) -> int:
        """The number of unordered pairs of masks, counting each mask paired with itself."""
        return len(self) * (len(self) + 1) // 2

    @property
    def boxes(self) -> np.ndarray:
        """The masks as boxes [masks, 4], each (top, left, bottom, right) with the last two exclusive.

        Each use makes a new array. Mask sets are cached, so a plug-in that changed a shared one would change them all.
        """
        return grid_boxes(self.mask, self.tops, self.lefts)


def _cover_in_units(side: int, patch: int, count: int, unit: int) -> tuple[int, int, tuple[int, ...]]:
    """Cover one axis with masks made of whole units, such as tokens. Return their length, stride and starts in px."""
    units = side // unit
    most_touched = min(math.ceil((patch + unit - 1) / unit), units)
    mask, stride, starts = cover_axis(units, most_touched, count)
    return mask * unit, stride * unit, tuple(start * unit for start in starts)


def _covering_grid(image: Size, patch: Size, masks_per_side: int, unit: MaskUnit) -> MaskSet:
    height, down, tops = _cover_in_units(image[0], patch[0], masks_per_side, unit.size[0])
    width, across, lefts = _cover_in_units(image[1], patch[1], masks_per_side, unit.size[1])
    return MaskSet((height, width), (down, across), tops, lefts)


@cache
def covering_set(image: Size, patch: Size, masks_per_side: int, unit: MaskUnit = PIXELS) -> MaskSet:
    """Return a grid of masks in which every position of the patch lies wholly inside some mask.

    A small image can yield fewer than `masks_per_side`. The masks are made of whole `unit`s: pixels, tokens or windows.
    """
    check_patch(image, patch)
    if not 1 <= masks_per_side <= MAX_MASKS_PER_SIDE:
        raise InputError(f"masks must be from 1 to {MAX_MASKS_PER_SIDE} per side, not {masks_per_side}.")
    return _covering_grid(image, patch, masks_per_side, unit)


def _set_for_shape(image: Size, shape: Size, masks_per_side: int, unit: MaskUnit) -> MaskSet:
    """Return the covering set for one patch shape, as part of a defence against patches of any shape.

    A strip from edge to edge can move along one axis only, so it gets twice as many masks along that axis.
    """
    is_strip = shape[0] == image[0] or shape[1] == image[1]
    return _covering_grid(image, shape, 2 * masks_per_side if is_strip else masks_per_side, unit)


@cache
def bounding_shapes(image: Size, area: int, masks_per_side: int, unit: MaskUnit = PIXELS) -> tuple[Size, ...]:
    """Return at most six shapes, from wide to tall, such that every rectangle of at most `area` pixels fits in one.

    Each shape will get its own grid of covering masks. Large masks make certification fail most often, so the shapes
    are chosen to make the largest of those masks as small as possible.
    """
    tallest = min(image[0], area)

    @cache
    def mask_area(shape: Size) -> int:
        return math.prod(_set_for_shape(image, shape, masks_per_side, unit).mask)

    def shapes_within(limit: int) -> tuple[Size, ...]:
        """Choose shapes whose masks have at most `limit` pixels, or return () if too many would be needed."""
        shapes: list[Size] = []
        covered_height = 0
        while covered_height < tallest and len(shapes) < MOST_SHAPES:
            # Make the next shape as wide as any rectangle that is still uncovered, and as tall as the limit allows.
            width = min(area // (covered_height + 1), image[1])
            heights = range(covered_height + 1, tallest + 1)
            allowed = [height for height in heights if mask_area((height, width)) <= limit]
            covered_height = max(allowed, default=covered_height)
            shapes.append((covered_height, width))
        return tuple(shapes) if covered_height == tallest else ()

    limits = range(image[0] * image[1])
    smallest_limit = bisect.bisect_left(limits, True, key=lambda limit: bool(shapes_within(limit)))
    return shapes_within(smallest_limit)


def boxes_for_any_shape(image: Size, area: int, masks_per_side: int, unit: MaskUnit = PIXELS) -> np.ndarray:
    """Return boxes [masks, 4] that cover every rectangular patch of at most `area` pixels, at every position.

    They are the covering sets of all the `bounding_shapes`, without any box that lies inside another.
    """
    shapes = bounding_shapes(image, area, masks_per_side, unit)
    sets = [_set_for_shape(image, shape, masks_per_side, unit).boxes for shape in shapes]
    boxes = np.unique(np.vstack(sets), axis=0)
    inside_only_itself = lies_inside(boxes).sum(axis=1) == 1
    return boxes[inside_only_itself]


def nested_sets(image: Size, patch: Size, unit: MaskUnit = PIXELS) -> tuple[MaskSet, MaskSet, np.ndarray]:
    """Return a coarse (3x3) and a fine (6x6) grid of masks that cover the patch, and a table that links the two.

    Row i of the table [9, 4] holds the indices of the 2x2 block of fine masks that lies at the place of coarse mask i.
    At some patch sizes, that block leaves a few pixels of the coarse mask uncovered.
    """
    coarse = covering_set(image, patch, 3, unit)
    fine = covering_set(image, patch, 6, unit)
    if coarse.shape != (3, 3) or fine.shape != (6, 6):
        units = "" if unit == PIXELS else ", in whole tokens or windows of {}x{} px,".format(*unit.size)
        raise InputError(
            f"greedy needs mask sets of exactly 3 and 6 per side, but a {patch[0]}x{patch[1]} px patch on a "
            f"{image[0]}x{image[1]} px input{units} gives {coarse.shape[0]}x{coarse.shape[1]} and "
            f"{fine.shape[0]}x{fine.shape[1]}. Change the patch or image_size, or use greedy_3x3."
        )
    children = np.arange(36).reshape(3, 2, 3, 2).transpose(0, 2, 1, 3).reshape(9, 4)
    return coarse, fine, children
