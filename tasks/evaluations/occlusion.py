"""Accuracy when part of the input is dropped or moved."""

from fractions import Fraction
from typing import Literal, Self

import numpy as np
import torch
import torch.nn.functional as F

from tasks.certification import predictions
from tasks.devices import upload
from tasks.errors import InputError
from tasks.evaluations.base import Arrays, Chunk, Evaluation, Outcome
from tasks.masks import Size
from tasks.registry import register
from tasks.settings import Count, Fill, Positive, Share, Sides, size_of
from tasks.subject import Subject

TENTHS = [tenth / 10 for tenth in range(10)]
Corners = Literal["top_left", "top_right", "bottom_left", "bottom_right"]


def random_cells(rngs: list[np.random.Generator], grid: Size, share: float) -> np.ndarray:
    """Flags [N, h, w] with exactly round(share of the cells) set for each generator."""
    cells = grid[0] * grid[1]
    flags = np.zeros((len(rngs), cells), bool)
    for row, rng in zip(flags, rngs, strict=True):
        row[rng.permutation(cells)[: round(Fraction(str(share)) * cells)]] = True
    return flags.reshape(-1, *grid)


def cells_to_pixels(cells: np.ndarray, size: Size) -> np.ndarray:
    """[..., h, w] to [..., H, W]. Where a grid does not divide the image, its cells differ by one pixel."""
    rows, columns = (np.arange(side) * count // side for side, count in zip(size, cells.shape[-2:], strict=True))
    return cells.take(rows, axis=-2).take(columns, axis=-1)


def hide(chunk: Chunk, hidden: np.ndarray, fill: Fill) -> torch.Tensor:
    device = chunk.bench.device
    return torch.where(upload(hidden, device)[:, None], chunk.preprocess.fill_value(fill).to(device), chunk.images)


def _check_grid(grid: str, image: Size) -> None:
    if any(cells > side for cells, side in zip(size_of(grid), image, strict=True)):
        raise InputError(f"the grid {grid} is finer than the image. Choose from 1x1 to {image[0]}x{image[1]}.")


class Occlusion(Evaluation):
    """Subclass this and write `occlude` for a study that changes the input."""

    repeats: Positive = 1
    """Draws to average over."""

    def occlude(self, chunk: Chunk, repeat: int) -> tuple[torch.Tensor, Arrays]:
        """The model's input [N, 3, H, W] under this condition, and any columns that describe it."""
        raise NotImplementedError

    def logits(self, chunk: Chunk, images: torch.Tensor, repeat: int) -> torch.Tensor:
        return chunk.bench.scorer(precision=self.precision).logits(images)

    def illustrate(self, chunk: Chunk) -> torch.Tensor | None:
        images = self.occlude(chunk, 0)[0]
        return None if images is chunk.images else images

    def passes(self, subject: Subject) -> float:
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

    def resolve(self, subject: Subject) -> list[Self]:
        _check_grid(self.grid, subject.size)
        if self.offset >= min(subject.size):
            raise InputError(
                f"offset {self.offset} moves the mask off the image. Choose from 0 to {min(subject.size) - 1}."
            )
        return [self]

    def occlude(self, chunk: Chunk, repeat: int) -> tuple[torch.Tensor, Arrays]:
        cells = random_cells(chunk.rngs("drop", self.grid, self.drop, repeat), size_of(self.grid), self.drop)
        shifted = np.pad(cells_to_pixels(cells, chunk.size), ((0, 0), (self.offset, 0), (self.offset, 0)))
        return hide(chunk, shifted[:, : chunk.size[0], : chunk.size[1]], self.fill), {}


@register
class PixelDrop(Drop):
    """Blank random pixels."""

    kind = "pixel_drop"

    def occlude(self, chunk: Chunk, repeat: int) -> tuple[torch.Tensor, Arrays]:
        return PatchDrop(drop=self.drop, fill=self.fill, grid="{}x{}".format(*chunk.size)).occlude(chunk, repeat)


@register
class Shuffle(Occlusion):
    """Permute the cells of a grid. Rows and columns left over by a grid that does not divide the image stay."""

    kind = "shuffle"
    levels = {"grid": ["1x1", "2x2", "2x4", "4x4", "4x8", "8x8", "14x14"]}

    grid: Sides

    def resolve(self, subject: Subject) -> list[Self]:
        _check_grid(self.grid, subject.size)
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
        canvas = hide(chunk, np.ones((len(chunk), *chunk.size), bool), self.fill)
        small = F.interpolate(chunk.images, (height, width), mode="bilinear", antialias=True)
        canvas[:, :, top : top + height, left : left + width] = small
        return canvas, {}
