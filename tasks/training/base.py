"""What a training strategy is, and what it is handed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import ClassVar

import numpy as np
import torch

from tasks.core.errors import InputError
from tasks.core.registry import STRATEGIES, Component
from tasks.core.sizes import MaskUnit, Size
from tasks.defences.mask_sets import MaskSet, covering_set
from tasks.defences.views import MaskUnions
from tasks.models.anatomy import Anatomy
from tasks.scoring.scorer import ViewScorer
from tasks.training.search import Losses, search


@cache
def set_for_pairs(image: Size, patch: Size, masks_a_side: int, unit: MaskUnit) -> MaskSet:
    masks = covering_set(image, patch, masks_a_side, unit)
    MaskUnions(masks.boxes, 2).require_a_remainder(image, unit)
    return masks


@dataclass
class Batch:
    """What a strategy chooses masks for."""

    images: torch.Tensor
    """Normalised, [N, C, H, W]."""
    labels: np.ndarray
    patch: Size
    scorer: ViewScorer
    rngs: Sequence[np.random.Generator]
    """One for each image, seeded by the seed, the epoch and the image alone."""
    memory: np.ndarray
    """[N, memory_size] integers, -1 at an image's first visit. What is written here is there at the next."""

    @property
    def size(self) -> Size:
        return self.images.shape[2], self.images.shape[3]

    @property
    def unit(self) -> MaskUnit:
        return self.scorer.unit(self.size)

    def mask_set(self, masks_a_side: int) -> MaskSet:
        """In whole tokens or windows, if masks drop those."""
        return set_for_pairs(self.size, self.patch, masks_a_side, self.unit)

    def draw(self, high: int, *shape: int) -> np.ndarray:
        """Random integers [N, *shape] below `high`."""
        return np.array([rng.integers(high, size=shape) for rng in self.rngs])

    def search(self, boxes: np.ndarray, pick: Callable[[Losses], np.ndarray]) -> np.ndarray:
        """The boxes, out of the table boxes [M, 4], whose indices `pick` returns."""
        return boxes[search(self.scorer, self.images, self.labels, boxes, pick)]


class Strategy(Component):
    """Subclass this, set `kind`, and write `choose`. Annotated attributes become its settings."""

    registry = STRATEGIES
    trains: ClassVar[bool] = True
    masks_images: ClassVar[bool] = True
    uses_patch: ClassVar[bool] = True
    searches: ClassVar[bool] = True
    views: ClassVar[int] = 1
    memory_size: ClassVar[int] = 0
    paints_black: ClassVar[bool] = False
    """Whatever colour `fill` names."""

    def choose(self, batch: Batch) -> np.ndarray:
        """Boxes [N, views, masks, 4]: for each image, the views to train on."""
        raise NotImplementedError

    def passes(self, image: Size, patch: Size) -> int:
        """The most views that a search scores for an image. Raises `InputError` for sizes that cannot work."""
        return 0

    def views_searched(self, image: Size, patch: Size, unit: MaskUnit) -> int:
        """`passes`, for a strategy whose count depends on what masks are made of."""
        return self.passes(image, patch)

    def check_anatomy(self, anatomy: Anatomy) -> None:
        """Raise `NotApplicable` for a model that this strategy cannot train."""

    def checked_choice(self, batch: Batch) -> np.ndarray:
        boxes = np.asarray(self.choose(batch))
        if boxes.ndim != 4 or (*boxes.shape[:2], boxes.shape[3]) != (len(batch.images), self.views, 4):
            raise InputError(
                f"strategy {self.kind}: choose() must return boxes [{len(batch.images)} images, {self.views} views, "
                f"masks, 4], not {list(boxes.shape)}. Set `views` on the class to train on more views."
            )
        return boxes.astype(np.int64)
