"""Sizes in pixels, as (height, width), and the arithmetic of patches and masks.

This module does not import PyTorch, so that settings can be read quickly.
"""

import math
import re
from fractions import Fraction
from typing import Any, NamedTuple

from tasks.core.errors import InputError

Size = tuple[int, int]
"""A (height, width) in pixels."""
MAX_MASKS_PER_SIDE = 32
SIZE_PATTERN = r"(\d+)(?:[x\u00d7](\d+))?"


class MaskUnit(NamedTuple):
    """The smallest piece of an image that a mask can hide: a pixel, or a token or window that the model drops whole."""

    size: Size = (1, 1)
    one_must_remain: bool = False
    """Whether the model needs at least one unit in order to give an answer."""


PIXELS = MaskUnit()


def compact(value: object) -> str:
    """Return a value as text in lower case and without white space, ready for parsing."""
    return re.sub(r"\s+", "", str(value).lower())


def size_of(text: object) -> Size:
    """Parse a size such as `14`, `7x14` or `39px` into (height, width). Raises ValueError if it is malformed."""
    match = re.fullmatch(f"{SIZE_PATTERN}(?:px)?", compact(text))
    if not match or not int(match[1]) or not int(match[2] or 1):
        raise ValueError(f"{text} is not a size. Write one number above 0, or height x width like 16x64.")
    return int(match[1]), int(match[2] or match[1])


def image_size(images: Any) -> Size:
    """Return the (height, width) of a batch of images [N, C, H, W]."""
    return images.shape[2], images.shape[3]


def patch_side(share: float, image: Size) -> int:
    """Return the side, in pixels, of the smallest square patch that covers `share` of the image's area."""
    area = math.ceil(Fraction(str(share)) * image[0] * image[1])
    return math.isqrt(area - 1) + 1


def check_patch(image: Size, patch: Size) -> None:
    """Raise `InputError` unless a patch of this size fits inside the model's input."""
    if not all(1 <= p <= side for p, side in zip(patch, image, strict=True)):
        raise InputError(
            f"a {patch[0]}x{patch[1]} px patch does not fit the model's {image[0]}x{image[1]} px input. "
            "Choose a smaller patch, or give it as a share such as 3%."
        )


def cover_axis(side: int, patch: int, count: int) -> tuple[int, int, tuple[int, ...]]:
    """Place at most `count` masks along one image axis, so that a patch at any position lies wholly inside one of them.

    `side` and `patch` are lengths in pixels. Returns the masks' length, their stride and their start positions.
    """
    stride = -(-(side - patch + 1) // count)
    mask = min(patch + stride - 1, side)
    return mask, stride, tuple(sorted({*range(0, side - mask + 1, stride), side - mask}))
