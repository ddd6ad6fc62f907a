"""Sizes in pixels, as (height, width). Plain arithmetic, so that settings can be read without PyTorch."""

import math
from fractions import Fraction

from tasks.core.errors import InputError

Size = tuple[int, int]
MAX_MASKS_A_SIDE = 32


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
