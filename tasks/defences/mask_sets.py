"""The covering sets of masks that certificates rest on."""

from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from tasks.core.boxes import grid_boxes
from tasks.core.errors import InputError
from tasks.core.sizes import MAX_MASKS_A_SIDE, Size, check_patch, cover_axis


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


@cache
def covering_set(image: Size, patch: Size, masks_a_side: int) -> MaskSet:
    """The set in which every position of the patch lies wholly inside some mask."""
    check_patch(image, patch)
    if not 1 <= masks_a_side <= MAX_MASKS_A_SIDE:
        raise InputError(f"masks must be from 1 to {MAX_MASKS_A_SIDE} a side, not {masks_a_side}.")
    height, down, tops = cover_axis(image[0], patch[0], masks_a_side)
    width, across, lefts = cover_axis(image[1], patch[1], masks_a_side)
    return MaskSet((height, width), (down, across), tops, lefts)


def nested_sets(image: Size, patch: Size) -> tuple[MaskSet, MaskSet, np.ndarray]:
    """The 3x3 set, the 6x6 set, and each coarse mask's four children [9, 4].

    Children go by index, not by containment: at some patch sizes they miss a few pixels of their parent.
    """
    coarse, fine = covering_set(image, patch, 3), covering_set(image, patch, 6)
    if coarse.shape != (3, 3) or fine.shape != (6, 6):
        raise InputError(
            f"greedy needs mask sets of exactly 3 and 6 a side, but a {patch[0]}x{patch[1]} px patch on a "
            f"{image[0]}x{image[1]} px input gives {coarse.shape[0]}x{coarse.shape[1]} and "
            f"{fine.shape[0]}x{fine.shape[1]}. Change the patch or image_size, or use greedy_3x3."
        )
    return coarse, fine, np.arange(36).reshape(3, 2, 3, 2).transpose(0, 2, 1, 3).reshape(9, 4)
