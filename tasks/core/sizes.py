"""Sizes in pixels, as (height, width). Plain arithmetic, so that settings can be read without PyTorch."""

import math
import re
from fractions import Fraction
from typing import Any, NamedTuple

from tasks.core.errors import InputError

Size = tuple[int, int]
MAX_MASKS_A_SIDE = 32
SIZE_PATTERN = r"(\d+)(?:[x\u00d7](\d+))?"


class MaskUnit(NamedTuple):
    """What masks are made of: pixels, or the tokens or windows that a model drops."""

    size: Size = (1, 1)
    one_must_remain: bool = False
    """The model has no answer for a view that hides every unit."""


PIXELS = MaskUnit()


def compact(value: object) -> str:
    return re.sub(r"\s+", "", str(value).lower())


def size_of(text: object) -> Size:
    """(height, width) from `14`, `7x14` or `39px`."""
    match = re.fullmatch(f"{SIZE_PATTERN}(?:px)?", compact(text))
    if not match or not int(match[1]) or not int(match[2] or 1):
        raise ValueError(f"{text} is not a size. Write one number above 0, or height x width like 16x64.")
    return int(match[1]), int(match[2] or match[1])


def image_size(images: Any) -> Size:
    """Of images [N, C, H, W]."""
    return images.shape[2], images.shape[3]


def patch_side(share: float, image: Size) -> int:
    """The side of the smallest square patch that covers `share` of the image."""
    area = math.ceil(Fraction(str(share)) * image[0] * image[1])
    return math.isqrt(area - 1) + 1


def check_patch(image: Size, patch: Size) -> None:
    if not all(1 <= p <= side for p, side in zip(patch, image, strict=True)):
        raise InputError(
            f"a {patch[0]}x{patch[1]} px patch does not fit the model's {image[0]}x{image[1]} px input. "
            "Choose a smaller patch, or give it as a share such as 3%."
        )


def cover_axis(side: int, patch: int, count: int) -> tuple[int, int, tuple[int, ...]]:
    """The length, stride and starts of at most `count` intervals, one of which holds the patch wherever it is."""
    stride = -(-(side - patch + 1) // count)
    mask = min(patch + stride - 1, side)
    return mask, stride, tuple(sorted({*range(0, side - mask + 1, stride), side - mask}))
