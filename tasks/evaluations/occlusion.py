"""Evaluations of accuracy when part of the input is blanked or moved.

A tile is one square of a grid laid over the image.
"""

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
from tasks.evaluations.axes import DROP_AXIS
from tasks.evaluations.base import Evaluation, Outcome
from tasks.evaluations.declarations import PERCENT, Axis, Declarations
from tasks.evaluations.draws import TileDraw
from tasks.evaluations.loaded_model import Chunk
from tasks.models.setup import ModelSetup

TENTHS = [tenth / 10 for tenth in range(10)]
Corners = Literal["top_left", "top_right", "bottom_left", "bottom_right"]
HEAT_MAP_AXES = {"drop": Axis("Features dropped", PERCENT)}


def tile_of_each_pixel(pixels: int, tiles: int) -> np.ndarray:
    """Split an axis of `pixels` pixels into `tiles` tiles, and return the index of the tile that holds each pixel.

    If the split is uneven, the tiles' lengths differ by at most one pixel.
    """
    return np.arange(pixels) * tiles // pixels


def tiles_to_pixels(tiles: np.ndarray, size: Size) -> np.ndarray:
    """Enlarge an array with one value per tile [..., h, w] to one value per pixel [..., H, W]."""
    rows, columns = map(tile_of_each_pixel, size, tiles.shape[-2:])
    return tiles.take(rows, axis=-2).take(columns, axis=-1)


def blank_tiles(chunk: Chunk, tiles: torch.Tensor, fill: Fill, offset: int = 0) -> torch.Tensor:
    """Return a batch's images with the flagged grid tiles [N, h, w] blanked, shifted `offset` px down and right."""
    device = chunk.loaded.device
    height, width = chunk.size
    rows = upload(tile_of_each_pixel(height, tiles.shape[1]), device)
    columns = upload(tile_of_each_pixel(width, tiles.shape[2]), device)
    hidden = torch.zeros(len(chunk), 1, height, width, dtype=torch.bool, device=device)
    hidden[:, 0, offset:, offset:] = tiles[:, rows[: height - offset]][:, :, columns[: width - offset]]
    return torch.where(hidden, upload(chunk.preprocess.fill_value(fill), device), chunk.images)


def _check_grid(grid: str, image: Size) -> None:
    if any(tiles > side for tiles, side in zip(size_of(grid), image, strict=True)):
        raise InputError(f"the grid {grid} is finer than the image. Choose from 1x1 to {image[0]}x{image[1]}.")


class Occlusion(Evaluation):
    """Base class of evaluations that change the model's input and measure its accuracy.

    To write one, subclass this, set `kind` and write `occlude`. The results have one row per image and repeat.
    """

    repeats: Positive = 1
    """The number of random draws per image to average over."""

    def occlude(self, chunk: Chunk, repeat: int) -> tuple[torch.Tensor, Arrays]:
        """Make the model's changed input for a batch of images, leaving the tensors in `chunk` as they are.

        Args:
            chunk: The images, as `chunk.images` (normalised) and `chunk.pixels` (bytes).
            repeat: Which of the `repeats` this is, from 0. Pass it to `chunk.rngs`, so that random draws differ.

        Returns:
            The normalised input [N, 3, H, W], and a dictionary of any extra result columns [N] that describe it.
        """
        raise NotImplementedError

    def logits(self, chunk: Chunk, images: torch.Tensor, repeat: int) -> torch.Tensor:
        """Return the logits [N, classes] for the images from `occlude`. Override this to change how the model runs."""
        return chunk.loaded.scorer(precision=self.precision).logits(images)

    @classmethod
    def declarations(cls) -> Declarations:
        """Declare accuracy as the metric, and `prediction` as the result column that holds the predicted class."""
        return replace(super().declarations(), heat_map_axes=HEAT_MAP_AXES, answer="prediction")

    def needs_only_top_class(self) -> bool:
        """Tell whether the results depend only on predicted classes: True if built in, and False for a plug-in."""
        return self.is_built_in()

    def illustrate(self, chunk: Chunk) -> torch.Tensor | None:
        """Return the occluded input [N, 3, H, W] for a preview, or None if the input is unchanged."""
        images = self.occlude(chunk, 0)[0]
        return None if images is chunk.images else images

    def passes(self, setup: ModelSetup) -> float:
        """Return the forward passes per image: one for each repeat."""
        return self.repeats

    def run(self, chunk: Chunk, prepared: Arrays) -> Outcome:
        """Occlude and classify a batch of images `repeats` times, giving the columns `repeat` and `prediction`."""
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
    """Base class of occlusions that blank a given share of the image."""

    levels = {"drop": TENTHS}

    drop: Share
    """The share to blank: of the tiles, the pixels or, for salient_drop, the total attention."""
    fill: Fill = "black"
    """The colour of what is blanked."""

    @classmethod
    def declarations(cls) -> Declarations:
        return replace(super().declarations(), axes={"drop": DROP_AXIS})


@register
class PatchDrop(Drop):
    """Measure accuracy with random tiles of a grid blanked."""

    kind = "patch_drop"

    grid: Sides = "14x14"
    """The number of tiles, down and across."""
    offset: Count = 0
    """How many pixels to shift the blanked tiles down and right. The border that this uncovers stays intact."""

    def resolve(self, setup: ModelSetup) -> list[Self]:
        _check_grid(self.grid, setup.size)
        if self.offset >= min(setup.size):
            raise InputError(
                f"offset {self.offset} moves the mask off the image. Choose from 0 to {min(setup.size) - 1}."
            )
        return [self]

    def cell_draws_ahead(self, size: Size) -> Iterable[TileDraw]:
        return (TileDraw(size_of(self.grid), self.drop, repeat) for repeat in range(self.repeats))

    def occlude(self, chunk: Chunk, repeat: int) -> tuple[torch.Tensor, Arrays]:
        tiles = chunk.cells(TileDraw(size_of(self.grid), self.drop, repeat))
        return blank_tiles(chunk, tiles, self.fill, self.offset), {}


@register
class PixelDrop(Drop):
    """Measure accuracy with random pixels blanked."""

    kind = "pixel_drop"

    def cell_draws_ahead(self, size: Size) -> Iterable[TileDraw]:
        return (TileDraw(size, self.drop, repeat) for repeat in range(self.repeats))

    def occlude(self, chunk: Chunk, repeat: int) -> tuple[torch.Tensor, Arrays]:
        return blank_tiles(chunk, chunk.cells(TileDraw(chunk.size, self.drop, repeat)), self.fill), {}


@register
class Shuffle(Occlusion):
    """Measure accuracy with the tiles of a grid shuffled.

    If the grid does not divide the image, the rows and columns of pixels that are left over stay in place.
    """

    kind = "shuffle"
    levels = {"grid": ["1x1", "2x2", "2x4", "4x4", "4x8", "8x8", "14x14"]}

    grid: Sides
    """The number of tiles, down and across."""

    def resolve(self, setup: ModelSetup) -> list[Self]:
        _check_grid(self.grid, setup.size)
        return [self]

    def occlude(self, chunk: Chunk, repeat: int) -> tuple[torch.Tensor, Arrays]:
        rows, columns = size_of(self.grid)
        height, width = chunk.size[0] // rows, chunk.size[1] // columns
        images = chunk.images.clone()
        for image, rng in zip(images, chunk.rngs(self.kind, self.grid, repeat), strict=True):
            area = image[:, : rows * height, : columns * width]
            tiles = area.reshape(3, rows, height, columns, width).transpose(2, 3).flatten(1, 2)
            moved = tiles[:, upload(rng.permutation(rows * columns), image.device)]
            area.copy_(moved.unflatten(1, (rows, columns)).transpose(2, 3).reshape(area.shape))
        return images, {}


@register
class Corner(Occlusion):
    """Measure accuracy with the image shrunk to 128/224 of its side, in a corner of a blank canvas."""

    kind = "corner"
    levels = {"corner": ["top_left", "top_right", "bottom_left", "bottom_right"]}

    corner: Corners
    """The corner in which the shrunken image is placed."""
    fill: Fill = "black"
    """The colour of the canvas."""

    def is_random(self) -> bool:
        return False

    def occlude(self, chunk: Chunk, repeat: int) -> tuple[torch.Tensor, Arrays]:
        height, width = (max(round(side * 128 / 224), 1) for side in chunk.size)
        top = 0 if self.corner.startswith("top") else chunk.size[0] - height
        left = 0 if self.corner.endswith("left") else chunk.size[1] - width
        whole_image = torch.ones(len(chunk), 1, 1, dtype=torch.bool, device=chunk.loaded.device)
        canvas = blank_tiles(chunk, whole_image, self.fill)
        small = F.interpolate(chunk.images, (height, width), mode="bilinear", antialias=True)
        canvas[:, :, top : top + height, left : left + width] = small
        return canvas, {}
