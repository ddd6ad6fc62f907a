"""The covering sets of masks that certificates rest on."""

import bisect
import math
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from tasks.core.boxes import grid_boxes, lies_inside
from tasks.core.errors import InputError
from tasks.core.sizes import MAX_MASKS_A_SIDE, PIXELS, MaskUnit, Size, check_patch, cover_axis

MOST_SHAPES = 6


@dataclass(frozen=True)
class MaskSet:
    """Equal masks on a grid, numbered row by row."""

    mask: Size
    stride: Size
    tops: tuple[int, ...]
    lefts: tuple[int, ...]

    def __len__(self) -> int:
        return len(self.tops) * len(self.lefts)

    @property
    def shape(self) -> Size:
        return len(self.tops), len(self.lefts)

    @property
    def pairs(self) -> int:
        """The number of unordered pairs, a mask with itself included."""
        return len(self) * (len(self) + 1) // 2

    @cached_property
    def boxes(self) -> np.ndarray:
        """[masks, 4]"""
        return grid_boxes(self.mask, self.tops, self.lefts)


def _cover_units(side: int, patch: int, count: int, unit: int) -> tuple[int, int, tuple[int, ...]]:
    """`cover_axis` in whole units, for the most of them that the patch can touch."""
    units = side // unit
    mask, stride, starts = cover_axis(units, min(-(-(patch + unit - 1) // unit), units), count)
    return mask * unit, stride * unit, tuple(start * unit for start in starts)


def _grid(image: Size, patch: Size, counts: Size, unit: MaskUnit) -> MaskSet:
    (height, down, tops), (width, across, lefts) = map(_cover_units, image, patch, counts, unit.size)
    return MaskSet((height, width), (down, across), tops, lefts)


@cache
def covering_set(image: Size, patch: Size, masks_a_side: int, unit: MaskUnit = PIXELS) -> MaskSet:
    """The set in which every position of the patch lies wholly inside some mask."""
    check_patch(image, patch)
    if not 1 <= masks_a_side <= MAX_MASKS_A_SIDE:
        raise InputError(f"masks must be from 1 to {MAX_MASKS_A_SIDE} a side, not {masks_a_side}.")
    return _grid(image, patch, (masks_a_side, masks_a_side), unit)


def _set_for_shape(image: Size, shape: Size, masks_a_side: int, unit: MaskUnit) -> MaskSet:
    """A strip from edge to edge moves along one axis only, and gets twice the masks there."""
    count = masks_a_side * (2 if shape[0] == image[0] or shape[1] == image[1] else 1)
    return _grid(image, shape, (count, count), unit)


@cache
def bounding_shapes(image: Size, area: int, masks_a_side: int, unit: MaskUnit = PIXELS) -> tuple[Size, ...]:
    """At most six shapes, from wide to tall, one of which holds any rectangle of at most `area` pixels.

    A certificate fails on its largest masks first, so the shapes are those whose largest mask is smallest.
    """
    tallest = min(image[0], area)

    @cache
    def mask_area(shape: Size) -> int:
        return math.prod(_set_for_shape(image, shape, masks_a_side, unit).mask)

    def shapes_within(limit: int) -> tuple[Size, ...]:
        """Each takes the rectangles that are taller than the last, up to the height that the limit allows."""
        shapes, covered = list[Size](), 0
        while covered < tallest and len(shapes) < MOST_SHAPES:
            width = min(area // (covered + 1), image[1])
            heights = [height for height in range(covered + 1, tallest + 1) if mask_area((height, width)) <= limit]
            shapes.append((covered := max(heights, default=covered), width))
        return tuple(shapes) if covered == tallest else ()

    return shapes_within(bisect.bisect_left(range(image[0] * image[1]), True, key=lambda n: bool(shapes_within(n))))


def boxes_for_any_shape(image: Size, area: int, masks_a_side: int, unit: MaskUnit = PIXELS) -> np.ndarray:
    """The covering sets [M, 4] of the `bounding_shapes`, less any mask that lies inside another."""
    shapes = bounding_shapes(image, area, masks_a_side, unit)
    boxes = np.unique(np.vstack([_set_for_shape(image, shape, masks_a_side, unit).boxes for shape in shapes]), axis=0)
    return boxes[lies_inside(boxes).sum(axis=1) == 1]


def nested_sets(image: Size, patch: Size, unit: MaskUnit = PIXELS) -> tuple[MaskSet, MaskSet, np.ndarray]:
    """The 3x3 set, the 6x6 set, and each coarse mask's four children [9, 4].

    Children go by index, not by containment: at some patch sizes they miss a few pixels of their parent.
    """
    coarse, fine = covering_set(image, patch, 3, unit), covering_set(image, patch, 6, unit)
    if coarse.shape != (3, 3) or fine.shape != (6, 6):
        units = "" if unit == PIXELS else ", in whole tokens or windows of {}x{} px,".format(*unit.size)
        raise InputError(
            f"greedy needs mask sets of exactly 3 and 6 a side, but a {patch[0]}x{patch[1]} px patch on a "
            f"{image[0]}x{image[1]} px input{units} gives {coarse.shape[0]}x{coarse.shape[1]} and "
            f"{fine.shape[0]}x{fine.shape[1]}. Change the patch or image_size, or use greedy_3x3."
        )
    return coarse, fine, np.arange(36).reshape(3, 2, 3, 2).transpose(0, 2, 1, 3).reshape(9, 4)
