"""Accuracy when part of the input is dropped or moved."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Literal, Self

import numpy as np
import torch
import torch.nn.functional as F

from tasks.core.arrays import Arrays
from tasks.core.devices import upload
from tasks.core.errors import InputError
from tasks.core.registry import register
from tasks.core.settings import Count, Fill, Positive, Share, Sides
from tasks.core.sizes import Size, size_of
from tasks.defences.answers import predictions
from tasks.evaluations.base import Evaluation, Outcome
from tasks.evaluations.declarations import Declarations
from tasks.evaluations.draws import CellDraw
from tasks.evaluations.loaded import Chunk
from tasks.models.setup import ModelSetup

TENTHS = [tenth / 10 for tenth in range(10)]
Corners = Literal["top_left", "top_right", "bottom_left", "bottom_right"]


def cell_of_each_pixel(pixels: int, cells: int) -> np.ndarray:
    """Along one axis. Where a grid does not divide the image, its cells differ by one pixel."""
    return np.arange(pixels) * cells // pixels


def cells_to_pixels(cells: np.ndarray, size: Size) -> np.ndarray:
    """[..., h, w] to [..., H, W], on the host."""
    rows, columns = map(cell_of_each_pixel, size, cells.shape[-2:])
    return cells.take(rows, axis=-2).take(columns, axis=-1)


def hide(chunk: Chunk, cells: torch.Tensor, fill: Fill, offset: int = 0) -> torch.Tensor:
    """The images with cells [N, h, w] blanked, `offset` pixels down and right. They become pixels on the device."""
    device, (height, width) = chunk.loaded.device, chunk.size
    rows, columns = (upload(axis, device) for axis in map(cell_of_each_pixel, chunk.size, cells.shape[1:]))
    hidden = torch.zeros(len(chunk), 1, height, width, dtype=torch.bool, device=device)
    hidden[:, 0, offset:, offset:] = cells[:, rows[: height - offset]][:, :, columns[: width - offset]]
    return torch.where(hidden, upload(chunk.preprocess.fill_value(fill), device), chunk.images)


def _check_grid(grid: str, image: Size) -> None:
    if any(cells > side for cells, side in zip(size_of(grid), image, strict=True)):
        raise InputError(f"the grid {grid} is finer than the image. Choose from 1x1 to {image[0]}x{image[1]}.")


class Occlusion(Evaluation):
    """Subclass this and write `occlude` for a study that changes the input."""

    repeats: Positive = 1
    """Draws to average over."""

    @classmethod
    def declarations(cls) -> Declarations:
        return replace(super().declarations(), answer="prediction")

    def needs_only_top_class(self) -> bool:
        return self.is_built_in()

    def occlude(self, chunk: Chunk, repeat: int) -> tuple[torch.Tensor, Arrays]:
        """The model's input [N, 3, H, W] under this condition, and any columns that describe it."""
        raise NotImplementedError

    def logits(self, chunk: Chunk, images: torch.Tensor, repeat: int) -> torch.Tensor:
        return chunk.loaded.scorer(precision=self.precision).logits(images)

    def illustrate(self, chunk: Chunk) -> torch.Tensor | None:
        images = self.occlude(chunk, 0)[0]
        return None if images is chunk.images else images

    def passes(self, subject: ModelSetup) -> float:
        return self.repeats

    def run(self, chunk: Chunk, prepared: Arrays) -> Outcome:
        parts: list[Arrays] = []
        examples: Arrays = {}
        for repeat in range(self.repeats):
            images, columns = self.occlude(chunk, repeat)
            predicted = predictions(self.logits(chunk, images, repeat))
            parts.append({"repeat": np.full(len(chunk), repeat), "prediction": predicted, **columns})
            examples = examples or chunk.examples(images)
        rows = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        return Outcome(rows, examples, images=np.tile(np.arange(len(chunk)), self.repeats))


class Drop(Occlusion):
    levels = {"drop": TENTHS}

    drop: Share
    """The share of the cells to blank."""
    fill: Fill = "black"
    """The colour of a blanked cell."""


@register
class PatchDrop(Drop):
    """Blank random cells of a grid."""

    kind = "patch_drop"

    grid: Sides = "14x14"
    offset: Count = 0
    """Pixels to shift the mask down and right. The border that this uncovers stays intact."""

    def resolve(self, setup: ModelSetup) -> list[Self]:
        _check_grid(self.grid, setup.size)
        if self.offset >= min(setup.size):
            raise InputError(
                f"offset {self.offset} moves the mask off the image. Choose from 0 to {min(setup.size) - 1}."
            )
        return [self]

    def cell_draws_ahead(self, size: Size) -> Iterable[CellDraw]:
        return (CellDraw(size_of(self.grid), self.drop, repeat) for repeat in range(self.repeats))

    def occlude(self, chunk: Chunk, repeat: int) -> tuple[torch.Tensor, Arrays]:
        return hide(chunk, chunk.cells(CellDraw(size_of(self.grid), self.drop, repeat)), self.fill, self.offset), {}


@register
class PixelDrop(Drop):
    """Blank random pixels."""

    kind = "pixel_drop"

    def cell_draws_ahead(self, size: Size) -> Iterable[CellDraw]:
        return (CellDraw(size, self.drop, repeat) for repeat in range(self.repeats))

    def occlude(self, chunk: Chunk, repeat: int) -> tuple[torch.Tensor, Arrays]:
        return hide(chunk, chunk.cells(CellDraw(chunk.size, self.drop, repeat)), self.fill), {}


@register
class Shuffle(Occlusion):
    """Permute the cells of a grid. Rows and columns left over by a grid that does not divide the image stay."""

    kind = "shuffle"
    levels = {"grid": ["1x1", "2x2", "2x4", "4x4", "4x8", "8x8", "14x14"]}

    grid: Sides

    def resolve(self, setup: ModelSetup) -> list[Self]:
        _check_grid(self.grid, setup.size)
        return [self]

    def occlude(self, chunk: Chunk, repeat: int) -> tuple[torch.Tensor, Arrays]:
        rows, columns = size_of(self.grid)
        height, width = chunk.size[0] // rows, chunk.size[1] // columns
        images = chunk.images.clone()
        for image, rng in zip(images, chunk.rngs(self.kind, self.grid, repeat), strict=True):
            area = image[:, : rows * height, : columns * width]
            cells = area.reshape(3, rows, height, columns, width).transpose(2, 3).flatten(1, 2)
            moved = cells[:, upload(rng.permutation(rows * columns), image.device)]
            area.copy_(moved.unflatten(1, (rows, columns)).transpose(2, 3).reshape(area.shape))
        return images, {}


@register
class Corner(Occlusion):
    """Shrink the input to 128/224 of its side, and put it in a corner of a blank canvas."""

    kind = "corner"
    levels = {"corner": ["top_left", "top_right", "bottom_left", "bottom_right"]}

    corner: Corners
    fill: Fill = "black"
    """The colour of the canvas."""

    def is_random(self) -> bool:
        return False

    def occlude(self, chunk: Chunk, repeat: int) -> tuple[torch.Tensor, Arrays]:
        height, width = (max(round(side * 128 / 224), 1) for side in chunk.size)
        top = 0 if self.corner.startswith("top") else chunk.size[0] - height
        left = 0 if self.corner.endswith("left") else chunk.size[1] - width
        canvas = hide(chunk, torch.ones(len(chunk), 1, 1, dtype=torch.bool, device=chunk.loaded.device), self.fill)
        small = F.interpolate(chunk.images, (height, width), mode="bilinear", antialias=True)
        canvas[:, :, top : top + height, left : left + width] = small
        return canvas, {}
