"""Training strategies: which views of each image a training step sees."""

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
    """Holes that are centred at random and clipped at the border."""

    kind = "cutout"
    uses_patch = searches = False

    holes: Annotated[Positive, Field(le=64)] = added_later(2, old=2, description="In each image.")
    size: Side | None = added_later(
        None, old=None, description="A hole's side, as a share of the image's side or in px. Default: 128/224 of it."
    )

    def _hole(self, image: Size) -> np.ndarray:
        if self.size is None:
            return np.rint(np.array(image) * 128 / 224).astype(int)
        return np.array([side_length(self.size, side) for side in image])

    def choose(self, batch: Batch) -> np.ndarray:
        sides, hole = np.array(batch.size), self._hole(batch.size)
        corners = np.stack([batch.draw(side, 1, self.holes) for side in batch.size], axis=-1) - hole // 2
        return np.concatenate([corners.clip(0, sides), (corners + hole).clip(0, sides)], axis=-1)

    def passes(self, image: Size, patch: Size) -> int:
        if (self._hole(image) > max(image)).any():
            raise InputError(f"a hole of {self.size} is larger than the model's input. Give a share, such as 25%.")
        return 0


@register
class Band(Strategy):
    """One random band of columns on black, for the smooth evaluation."""

    kind = "band"
    uses_patch = searches = False
    paints_black = True

    band: Pixels = 19
    """Its width."""

    def choose(self, batch: Batch) -> np.ndarray:
        check_band(batch.size, self.band)
        return band_boxes(batch.size, batch.draw(batch.size[1], 1), self.band)

    def passes(self, image: Size, patch: Size) -> int:
        check_band(image, self.band)
        return 0


class OnMaskSets(Strategy):
    """One whose masks come from the covering sets with so many `sides`."""

    sides: ClassVar[tuple[int, ...]] = (3, 6)

    def views_searched(self, image: Size, patch: Size, unit: MaskUnit) -> int:
        return self.views_among([set_for_pairs(image, patch, side, unit) for side in self.sides])

    def views_among(self, sets: list[MaskSet]) -> int:
        return 0


@register
class Rand(OnMaskSets):
    """Two views: two random masks of the 3x3 set, and two of the 6x6 set."""

    kind = "rand"
    searches = False
    views = 2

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
class Grid3(OnMaskSets):
    """The worst of all pairs of the 3x3 set."""

    kind, sides = "grid_3x3", (3,)

    def choose(self, batch: Batch) -> np.ndarray:
        masks = batch.mask_set(*self.sides)
        return batch.search(masks.boxes, lambda losses: grid_pair(losses, masks))[:, None]

    def views_among(self, sets: list[MaskSet]) -> int:
        return sets[0].pairs


@register
class Grid6(Grid3):
    """The worst of all pairs of the 6x6 set."""

    kind, sides = "grid_6x6", (6,)


@register
class Greedy3(OnMaskSets):
    """The worst mask of the 3x3 set, then the worst partner for it."""

    kind, sides = "greedy_3x3", (3,)

    def choose(self, batch: Batch) -> np.ndarray:
        masks = batch.mask_set(*self.sides)
        return batch.search(masks.boxes, lambda losses: greedy_pair(losses, masks))[:, None]

    def views_among(self, sets: list[MaskSet]) -> int:
        return 2 * len(sets[0]) - 1


@register
class Greedy6(Greedy3):
    """The worst mask of the 6x6 set, then the worst partner for it."""

    kind, sides = "greedy_6x6", (6,)


@register
class Greedy(OnMaskSets):
    """Multi-size Greedy Cutout: a coarse and a fine view, each of two greedily chosen masks."""

    kind = "greedy"
    views = 2

    def choose(self, batch: Batch) -> np.ndarray:
        coarse, fine, children = nested_sets(batch.size, batch.patch, batch.unit)
        return batch.search(np.vstack([coarse.boxes, fine.boxes]), lambda losses: multi_size_pairs(losses, children))

    def views_searched(self, image: Size, patch: Size, unit: MaskUnit) -> int:
        nested_sets(image, patch, unit)
        return super().views_searched(image, patch, unit)

    def views_among(self, sets: list[MaskSet]) -> int:
        return 26


@register
class WorstRandom(OnMaskSets):
    """Two views: for the 3x3 and the 6x6 set, the worst of a few fresh random pairs."""

    kind = "worst_random"
    views = 2

    pairs: Positive = 3
    """Pairs drawn for each mask set."""

    def choose(self, batch: Batch) -> np.ndarray:
        sets = batch.mask_set(3), batch.mask_set(6)
        return np.stack([m.boxes[_worst_of(batch, m, batch.draw(len(m), self.pairs, 2))] for m in sets], axis=1)

    def views_among(self, sets: list[MaskSet]) -> int:
        return 2 * self.pairs


@register
class Recall(OnMaskSets):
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

    def views_among(self, sets: list[MaskSet]) -> int:
        return 6


def _worst_of(batch: Batch, masks: MaskSet, candidates: np.ndarray) -> np.ndarray:
    """The worst pair [N, 2] of each image's candidates [N, K, 2]."""

    def pick(losses: Losses) -> np.ndarray:
        return losses.worst_pair(candidates[losses.members])

    return search(batch.scorer, batch.images, batch.labels, masks.boxes, pick, reuse=False)
