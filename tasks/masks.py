"""Masks as boxes, and the covering sets that certificates rest on.

A box is four integers (top, left, bottom, right), with bottom and right exclusive. An empty box blanks nothing.
"""

import math
from dataclasses import dataclass
from fractions import Fraction
from functools import cache, cached_property

import numpy as np
import torch

from tasks.errors import InputError

Size = tuple[int, int]
NO_MASK = -1
MAX_MASKS_A_SIDE = 32


def patch_side(share: float, image: Size) -> int:
    """The side of the smallest square patch that covers `share` of the image."""
    area = math.ceil(Fraction(str(share)) * image[0] * image[1])
    return math.isqrt(area - 1) + 1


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
        height, width = self.mask
        return np.array([(top, left, top + height, left + width) for top in self.tops for left in self.lefts])


def _cover_axis(side: int, patch: int, count: int) -> tuple[int, int, tuple[int, ...]]:
    stride = -(-(side - patch + 1) // count)
    mask = min(patch + stride - 1, side)
    return mask, stride, tuple(sorted({*range(0, side - mask + 1, stride), side - mask}))


def check_patch(image: Size, patch: Size) -> None:
    if not all(1 <= p <= side for p, side in zip(patch, image, strict=True)):
        raise InputError(
            f"a {patch[0]}x{patch[1]} px patch does not fit the model's {image[0]}x{image[1]} px input. "
            "Choose a smaller patch, or give it as a share such as 3%."
        )


@cache
def covering_set(image: Size, patch: Size, masks_a_side: int) -> MaskSet:
    """The set in which every position of the patch lies wholly inside some mask."""
    check_patch(image, patch)
    if not 1 <= masks_a_side <= MAX_MASKS_A_SIDE:
        raise InputError(f"masks must be from 1 to {MAX_MASKS_A_SIDE} a side, not {masks_a_side}.")
    height, down, tops = _cover_axis(image[0], patch[0], masks_a_side)
    width, across, lefts = _cover_axis(image[1], patch[1], masks_a_side)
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


def blank(images: torch.Tensor, boxes: torch.Tensor, fill: torch.Tensor | float = 0.0) -> torch.Tensor:
    """Views [V, C, H, W] of images [V, C, H, W] with boxes [V, K, 4] set to `fill` (a number, or [C, 1, 1])."""
    ys = torch.arange(images.shape[2], device=images.device)
    xs = torch.arange(images.shape[3], device=images.device)
    rows = (ys >= boxes[..., 0:1]) & (ys < boxes[..., 2:3])
    columns = (xs >= boxes[..., 1:2]) & (xs < boxes[..., 3:4])
    hidden = torch.zeros((len(images), *images.shape[2:]), dtype=torch.bool, device=images.device)
    for box in range(boxes.shape[1]):
        hidden |= rows[:, box, :, None] & columns[:, box, None, :]
    return torch.where(hidden[:, None], fill, images)


def make_views(images: torch.Tensor, boxes: torch.Tensor, fill: torch.Tensor | float) -> torch.Tensor:
    """Views [N * views, C, H, W], image by image, from boxes [N, views, masks, 4]."""
    return blank(images.repeat_interleave(boxes.shape[1], dim=0), boxes.flatten(0, 1), fill)
