"""Puts one patch on many images, each time at a random position, angle and scale."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from tasks.core.devices import upload
from tasks.core.sizes import Size


def _offsets(length: int) -> np.ndarray:
    """Return the distance of each of a line's pixels from its centre, negative before it."""
    return np.arange(length) - (length - 1) / 2


def disc(shape: Size) -> np.ndarray:
    """Return the opacity [h, w], 0 or 1, of the largest disc that fits in a patch of this shape."""
    return (np.hypot(_offsets(shape[0])[:, None], _offsets(shape[1])) <= min(shape) / 2).astype(np.float32)


class Placement(NamedTuple):
    """Where one use of a patch lands. The three arrays have an entry for each pixel of the image that it covers."""

    rows: np.ndarray
    columns: np.ndarray
    sources: np.ndarray
    """The flat index of the patch's pixel that is shown there."""
    corner: Size
    """The (top, left) of the smallest rectangle around those pixels."""
    size: Size
    """That rectangle's (height, width)."""


@dataclass(frozen=True)
class Placer:
    """Draws random placements of a patch and applies them. Each covered pixel takes the nearest pixel of the patch."""

    opacity: np.ndarray
    """The patch's outline [h, w]: 1 where it hides the image, and 0 where the image shows through."""
    image: Size
    rotate: float = 0
    """The largest angle, in degrees either way."""
    scale: float = 1
    """The smallest scale. The largest is 1."""

    @cached_property
    def _radius(self) -> float:
        """The distance from the patch's centre to its furthest visible pixel."""
        height, width = self.opacity.shape
        return float(np.hypot(_offsets(height)[:, None], _offsets(width))[self.opacity > 0].max())

    @property
    def stays_in_its_box(self) -> bool:
        """Whether every placement fits in a rectangle of the patch's own size, as a rotated square does not."""
        return not self.rotate or 2 * self._radius < min(self.opacity.shape) + 1

    def _turned(self, angle: float, scale: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the rows and columns, from 0, that the patch covers at this angle and scale, and their sources."""
        height, width = self.opacity.shape
        border = math.ceil(self._radius) if angle else 0
        down = _offsets(height + 2 * border)[:, None]
        across = _offsets(width + 2 * border)
        cos, sin = math.cos(angle) / scale, math.sin(angle) / scale
        source_rows = np.rint(cos * down - sin * across + (height - 1) / 2).astype(int)
        source_columns = np.rint(sin * down + cos * across + (width - 1) / 2).astype(int)
        is_inside = (source_rows >= 0) & (source_rows < height) & (source_columns >= 0) & (source_columns < width)
        # Rounding must not carry a pixel beyond the radius, or a rotated disc could stick out of its box.
        is_inside &= np.hypot(down, across) <= self._radius
        sources = np.where(is_inside, source_rows * width + source_columns, 0)
        rows, columns = np.nonzero(is_inside & (self.opacity.ravel()[sources] > 0))
        return rows - rows.min(initial=2**30), columns - columns.min(initial=2**30), sources[rows, columns]

    def draw(self, rng: np.random.Generator) -> Placement:
        """Draw an angle, a scale, and a position at which the patch lies wholly in the image, if there is one."""
        angle = math.radians(rng.uniform(-self.rotate, self.rotate)) if self.rotate else 0.0
        scale = rng.uniform(self.scale, 1) if self.scale < 1 else 1.0
        rows, columns, sources = self._turned(angle, scale)
        if not len(rows):  # it has shrunk to less than a pixel
            rows, columns, sources = np.zeros(1, int), np.zeros(1, int), np.array([self.opacity.argmax()])
        is_visible = (rows < self.image[0]) & (columns < self.image[1])
        rows, columns, sources = rows[is_visible], columns[is_visible], sources[is_visible]
        size = int(rows.max(initial=0)) + 1, int(columns.max(initial=0)) + 1
        top, left = rng.integers(np.subtract(self.image, size) + 1).tolist()
        return Placement(rows + top, columns + left, sources, (top, left), size)

    def apply(
        self, images: torch.Tensor, patch: torch.Tensor, placements: Sequence[Placement]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Paste a patch [3, h, w] on images [N, 3, H, W], with one placement each. Gradients reach the patch.

        Returns:
            The patched images, and flags [N, 1, H, W] for the pixels that were covered.
        """
        indices = np.hstack(
            [
                [np.full(len(placed.rows), number), placed.rows, placed.columns, placed.sources]
                for number, placed in enumerate(placements)
            ]
        )
        image, rows, columns, sources = upload(indices, images.device)
        opacity = upload(self.opacity.ravel()[indices[3], None], images.device)
        patched = images.clone()
        colours = patch.flatten(1).T[sources]
        patched[image, :, rows, columns] = opacity * colours + (1 - opacity) * images[image, :, rows, columns]
        covered = torch.zeros_like(images[:, :1])
        covered[image, :, rows, columns] = opacity
        return patched, covered > 0
