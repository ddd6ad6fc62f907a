"""Training strategies: which views of each image a training step sees."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch

from tasks.core.errors import InputError
from tasks.core.registry import STRATEGIES, Component, register
from tasks.core.settings import Positive
from tasks.core.sizes import Size
from tasks.defences.mask_sets import MaskSet, covering_set, nested_sets
from tasks.scoring.scorer import ViewScorer
from tasks.training.search import Losses, greedy_pair, grid_pair, multi_size_pairs, search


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

    def mask_set(self, masks_a_side: int) -> MaskSet:
        return covering_set(self.size, self.patch, masks_a_side)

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

    def choose(self, batch: Batch) -> np.ndarray:
        """Boxes [N, views, masks, 4]: for each image, the views to train on."""
        raise NotImplementedError

    def passes(self, image: Size, patch: Size) -> int:
        """The most views that a search scores for an image. Raises `InputError` for sizes that cannot work."""
        return 0

    def checked_choice(self, batch: Batch) -> np.ndarray:
        boxes = np.asarray(self.choose(batch))
        if boxes.ndim != 4 or (*boxes.shape[:2], boxes.shape[3]) != (len(batch.images), self.views, 4):
            raise InputError(
                f"strategy {self.kind}: choose() must return boxes [{len(batch.images)} images, {self.views} views, "
                f"masks, 4], not {list(boxes.shape)}. Set `views` on the class to train on more views."
            )
        return boxes.astype(np.int64)


@register
class Plain(Strategy):
    """The unmasked image."""

    kind = "plain"
    masks_images = uses_patch = searches = False

    def choose(self, batch: Batch) -> np.ndarray:
        return np.zeros((len(batch.images), 1, 0, 4), int)


@register
class Pretrained(Plain):
    """No training: the weights as given."""

    kind = "pretrained"
    trains = False


@register
class Cutout(Strategy):
    """Two holes of 128/224 of the side, centred at random and clipped at the border."""

    kind = "cutout"
    uses_patch = searches = False

    def choose(self, batch: Batch) -> np.ndarray:
        sides = np.array(batch.size)
        hole = np.rint(sides * 128 / 224).astype(int)
        corners = np.stack([batch.draw(side, 1, 2) for side in batch.size], axis=-1) - hole // 2
        return np.concatenate([corners.clip(0, sides), (corners + hole).clip(0, sides)], axis=-1)


@register
class Rand(Strategy):
    """Two views: two random masks of the 3x3 set, and two of the 6x6 set."""

    kind = "rand"
    searches = False
    views = 2
    sides: ClassVar[tuple[int, ...]] = (3, 6)

    def choose(self, batch: Batch) -> np.ndarray:
        sets = [batch.mask_set(side) for side in self.sides]
        return np.stack([masks.boxes[batch.draw(len(masks), 2)] for masks in sets], axis=1)


@register
class Rand3(Rand):
    """Two random masks of the 3x3 set."""

    kind, views, sides = "rand_3x3", 1, (3,)


@register
class Rand6(Rand):
    """Two random masks of the 6x6 set."""

    kind, views, sides = "rand_6x6", 1, (6,)


@register
class Grid3(Strategy):
    """The worst of all pairs of the 3x3 set."""

    kind = "grid_3x3"
    side: ClassVar[int] = 3

    def choose(self, batch: Batch) -> np.ndarray:
        masks = batch.mask_set(self.side)
        return batch.search(masks.boxes, lambda losses: grid_pair(losses, masks))[:, None]

    def passes(self, image: Size, patch: Size) -> int:
        return covering_set(image, patch, self.side).pairs


@register
class Grid6(Grid3):
    """The worst of all pairs of the 6x6 set."""

    kind, side = "grid_6x6", 6


@register
class Greedy3(Strategy):
    """The worst mask of the 3x3 set, then the worst partner for it."""

    kind = "greedy_3x3"
    side: ClassVar[int] = 3

    def choose(self, batch: Batch) -> np.ndarray:
        masks = batch.mask_set(self.side)
        return batch.search(masks.boxes, lambda losses: greedy_pair(losses, masks))[:, None]

    def passes(self, image: Size, patch: Size) -> int:
        return 2 * len(covering_set(image, patch, self.side)) - 1


@register
class Greedy6(Greedy3):
    """The worst mask of the 6x6 set, then the worst partner for it."""

    kind, side = "greedy_6x6", 6


@register
class Greedy(Strategy):
    """Multi-size Greedy Cutout: a coarse and a fine view, each of two greedily chosen masks."""

    kind = "greedy"
    views = 2

    def choose(self, batch: Batch) -> np.ndarray:
        coarse, fine, children = nested_sets(batch.size, batch.patch)
        return batch.search(np.vstack([coarse.boxes, fine.boxes]), lambda losses: multi_size_pairs(losses, children))

    def passes(self, image: Size, patch: Size) -> int:
        nested_sets(image, patch)
        return 26


@register
class WorstRandom(Strategy):
    """Two views: for the 3x3 and the 6x6 set, the worst of a few fresh random pairs."""

    kind = "worst_random"
    views = 2

    pairs: Positive = 3
    """Pairs drawn for each mask set."""

    def choose(self, batch: Batch) -> np.ndarray:
        sets = batch.mask_set(3), batch.mask_set(6)
        return np.stack([m.boxes[_worst_of(batch, m, batch.draw(len(m), self.pairs, 2))] for m in sets], axis=1)

    def passes(self, image: Size, patch: Size) -> int:
        return 2 * self.pairs


@register
class Recall(Strategy):
    """Two views: for each mask set, the worst of last visit's pair and that pair with either mask redrawn."""

    kind = "recall"
    views = 2
    memory_size = 4

    def choose(self, batch: Batch) -> np.ndarray:
        views = []
        for masks, remembered in zip((batch.mask_set(3), batch.mask_set(6)), np.hsplit(batch.memory, 2), strict=True):
            first_visit, redrawn = batch.draw(len(masks), 2, 2).transpose(1, 0, 2)
            candidates = np.repeat(np.where(remembered < 0, first_visit, remembered)[:, None], 3, axis=1)
            candidates[:, 1, 0], candidates[:, 2, 1] = redrawn.T
            remembered[:] = _worst_of(batch, masks, candidates)
            views.append(masks.boxes[remembered])
        return np.stack(views, axis=1)

    def passes(self, image: Size, patch: Size) -> int:
        return 6


def _worst_of(batch: Batch, masks: MaskSet, candidates: np.ndarray) -> np.ndarray:
    """The worst pair [N, 2] of each image's candidates [N, K, 2]."""

    def pick(losses: Losses) -> np.ndarray:
        return losses.worst_pair(candidates[losses.members])

    return search(batch.scorer, batch.images, batch.labels, masks.boxes, pick, reuse=False)
