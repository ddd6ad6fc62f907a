"""The built-in training strategies, each of which chooses the masks that a training image is seen under.

The first line of each class's docstring is its description in the command line's list of strategies.
"""

from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field

from tasks.core.boxes import band_boxes, check_band
from tasks.core.errors import InputError
from tasks.core.registry import register
from tasks.core.settings import Pixels, Positive, Side, added_later, side_length
from tasks.core.sizes import MaskUnit, Size
from tasks.defences.mask_sets import MaskSet, nested_sets
from tasks.training.base import Batch, Strategy, set_for_pairs
from tasks.training.search import Losses, greedy_pair, grid_pair, multi_size_pairs, search


@register
class Plain(Strategy):
    """Trains on the images as they are, without masks."""

    kind = "plain"
    masks_images = False
    uses_patch = False
    searches = False

    def choose(self, batch: Batch) -> np.ndarray:
        return np.zeros((len(batch.images), 1, 0, 4), int)


@register
class Pretrained(Plain):
    """Skips training, and evaluates the weights as they are given."""

    kind = "pretrained"
    trains = False


@register
class Cutout(Strategy):
    """Trains under square holes that are centred at random and clipped at the image's border."""

    kind = "cutout"
    uses_patch = False
    searches = False

    holes: Annotated[Positive, Field(le=64)] = added_later(2, old=2, description="The number of holes per image.")
    size: Side | None = added_later(
        None, old=None, description="A hole's side, as a share of the image's side or in px. Default: 128/224 of it."
    )

    def _hole_size(self, image: Size) -> np.ndarray:
        if self.size is None:
            return np.rint(np.array(image) * 128 / 224).astype(int)
        return np.array([side_length(self.size, side) for side in image])

    def choose(self, batch: Batch) -> np.ndarray:
        sides = np.array(batch.size)
        hole = self._hole_size(batch.size)
        corners = np.stack([batch.draw(side, 1, self.holes) for side in batch.size], axis=-1) - hole // 2
        return np.concatenate([corners.clip(0, sides), (corners + hole).clip(0, sides)], axis=-1)

    def passes(self, image: Size, patch: Size) -> int:
        if (self._hole_size(image) > max(image)).any():
            raise InputError(f"a hole of {self.size} is larger than the model's input. Give a share, such as 25%.")
        return 0


@register
class Band(Strategy):
    """Trains on one random band of columns, with the rest of the image black, for the smooth evaluation."""

    kind = "band"
    uses_patch = False
    searches = False
    paints_black = True

    band: Pixels = 19
    """The band's width in pixels."""

    def choose(self, batch: Batch) -> np.ndarray:
        check_band(batch.size, self.band)
        return band_boxes(batch.size, batch.draw(batch.size[1], 1), self.band)

    def passes(self, image: Size, patch: Size) -> int:
        check_band(image, self.band)
        return 0


class MaskSetStrategy(Strategy):
    """Base class for strategies that pick their masks from the covering mask sets which certification uses."""

    sides: ClassVar[tuple[int, ...]] = (3, 6)
    """The number of masks per side in each mask set that the strategy uses."""

    def views_searched(self, image: Size, patch: Size, unit: MaskUnit) -> int:
        return self.search_cost([set_for_pairs(image, patch, side, unit) for side in self.sides])

    def search_cost(self, sets: list[MaskSet]) -> int:
        """Return the most forward passes per image that choosing masks from these mask sets needs."""
        return 0


@register
class Rand(MaskSetStrategy):
    """Trains under two random masks, once from the 3x3 mask set and once from the 6x6 set."""

    kind = "rand"
    searches = False
    views = 2

    def choose(self, batch: Batch) -> np.ndarray:
        sets = [batch.mask_set(side) for side in self.sides]
        return np.stack([masks.boxes[batch.draw(len(masks), 2)] for masks in sets], axis=1)


@register
class Rand3(Rand):
    """Trains under two random masks of the 3x3 mask set."""

    kind = "rand_3x3"
    views = 1
    sides = (3,)


@register
class Rand6(Rand):
    """Trains under two random masks of the 6x6 mask set."""

    kind = "rand_6x6"
    views = 1
    sides = (6,)


@register
class Grid3(MaskSetStrategy):
    """Trains under the pair of masks with the highest loss, found by trying all pairs of the 3x3 mask set."""

    kind = "grid_3x3"
    sides = (3,)

    def choose(self, batch: Batch) -> np.ndarray:
        masks = batch.mask_set(*self.sides)
        return batch.search(masks.boxes, lambda losses: grid_pair(losses, masks))[:, None]

    def search_cost(self, sets: list[MaskSet]) -> int:
        return sets[0].pairs


@register
class Grid6(Grid3):
    """Trains under the pair of masks with the highest loss, found by trying all pairs of the 6x6 mask set."""

    kind = "grid_6x6"
    sides = (6,)


@register
class Greedy3(MaskSetStrategy):
    """Trains under the mask of the 3x3 set with the highest loss, and the second mask that raises it most."""

    kind = "greedy_3x3"
    sides = (3,)

    def choose(self, batch: Batch) -> np.ndarray:
        masks = batch.mask_set(*self.sides)
        return batch.search(masks.boxes, lambda losses: greedy_pair(losses, masks))[:, None]

    def search_cost(self, sets: list[MaskSet]) -> int:
        return 2 * len(sets[0]) - 1


@register
class Greedy6(Greedy3):
    """Trains under the mask of the 6x6 set with the highest loss, and the second mask that raises it most."""

    kind = "greedy_6x6"
    sides = (6,)


@register
class Greedy(MaskSetStrategy):
    """Multi-size Greedy Cutout: trains under a coarse and a fine pair of masks, chosen greedily for high loss."""

    kind = "greedy"
    views = 2

    def choose(self, batch: Batch) -> np.ndarray:
        coarse, fine, children = nested_sets(batch.size, batch.patch, batch.unit)
        return batch.search(np.vstack([coarse.boxes, fine.boxes]), lambda losses: multi_size_pairs(losses, children))

    def views_searched(self, image: Size, patch: Size, unit: MaskUnit) -> int:
        nested_sets(image, patch, unit)  # raises unless each coarse mask has four fine ones
        return super().views_searched(image, patch, unit)

    def search_cost(self, sets: list[MaskSet]) -> int:
        return 26  # two rounds, each of 9 coarse masks and 4 fine ones


@register
class WorstRandom(MaskSetStrategy):
    """Trains under the highest-loss of a few random mask pairs, once from the 3x3 set and once from the 6x6 set."""

    kind = "worst_random"
    views = 2

    pairs: Positive = 3
    """How many random pairs are tried from each mask set."""

    def choose(self, batch: Batch) -> np.ndarray:
        views = []
        for masks in (batch.mask_set(3), batch.mask_set(6)):
            pairs = batch.draw(len(masks), self.pairs, 2)
            views.append(masks.boxes[_worst_pairs(batch, masks, pairs)])
        return np.stack(views, axis=1)

    def search_cost(self, sets: list[MaskSet]) -> int:
        return 2 * self.pairs


@register
class Recall(MaskSetStrategy):
    """Trains under each image's highest-loss mask pairs, which are remembered and improved from epoch to epoch.

    For each of the 3x3 and 6x6 mask sets, three pairs are tried: the remembered one, and that pair with either mask
    drawn again at random.
    """

    kind = "recall"
    views = 2
    memory_size = 4

    def choose(self, batch: Batch) -> np.ndarray:
        views = []
        for masks, remembered in zip((batch.mask_set(3), batch.mask_set(6)), np.hsplit(batch.memory, 2), strict=True):
            first_visit, redrawn = batch.draw(len(masks), 2, 2).transpose(1, 0, 2)
            previous = np.where(remembered < 0, first_visit, remembered)
            pairs = np.repeat(previous[:, None], 3, axis=1)
            pairs[:, 1, 0] = redrawn[:, 0]
            pairs[:, 2, 1] = redrawn[:, 1]
            remembered[:] = _worst_pairs(batch, masks, pairs)  # this writes to batch.memory
            views.append(masks.boxes[remembered])
        return np.stack(views, axis=1)

    def search_cost(self, sets: list[MaskSet]) -> int:
        return 6


def _worst_pairs(batch: Batch, masks: MaskSet, pairs: np.ndarray) -> np.ndarray:
    """Return the pair of mask indices [N, 2] with the highest loss among each image's own pairs [N, K, 2]."""

    def pick(losses: Losses) -> np.ndarray:
        return losses.worst_pair(pairs[losses.members])

    return search(batch.scorer, batch.images, batch.labels, masks.boxes, pick, reuse=False)
