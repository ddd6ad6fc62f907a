"""The Greedy Cutout paper's saliency baseline: two masks, each placed where Grad-CAM is strongest."""

from collections.abc import Sequence

import numpy as np
import torch

from tasks.core.devices import upload
from tasks.core.errors import InputError, NotApplicable
from tasks.core.registry import register
from tasks.defences.mask_sets import MaskSet
from tasks.models.anatomy import Anatomy
from tasks.training.base import Batch
from tasks.training.grad_cam import UNKNOWN_LAYOUT, grad_cam
from tasks.training.strategies import MaskSetStrategy


def _coverage(side: int, length: int, starts: Sequence[int], device: torch.device) -> torch.Tensor:
    """Return a 0/1 matrix [masks, side] of the pixels along one axis that masks of this length cover."""
    pixels = np.arange(side)
    first = np.array(starts)[:, None]
    return upload(((pixels >= first) & (pixels < first + length)).astype(np.float32), device)


def _most_salient_masks(maps: torch.Tensor, masks: MaskSet) -> np.ndarray:
    """Return, for each saliency map [N, H, W], the box [N, 1, 4] of the mask that covers the most saliency."""
    rows = _coverage(maps.shape[1], masks.mask[0], masks.tops, maps.device)
    columns = _coverage(maps.shape[2], masks.mask[1], masks.lefts, maps.device)
    covered = (rows @ maps @ columns.T).flatten(1).cpu().numpy()
    if not np.isfinite(covered).all():
        raise InputError("the model's Grad-CAM is NaN or infinite. If it is being trained, lower train.lr.")
    return masks.boxes[covered.argmax(axis=1), None]


@register
class Gutout(MaskSetStrategy):
    """Trains under two masks placed by Grad-CAM saliency, once from the 3x3 mask set and once from the 6x6 set.

    The first mask covers as much of the true class's Grad-CAM map as possible. The map is then computed again on the
    masked image, to place the second mask.
    """

    kind = "gutout"
    views = 2
    searches_with_gradients = True

    def check_anatomy(self, anatomy: Anatomy) -> None:
        if not anatomy.sites and not anatomy.windowed:
            raise NotApplicable(UNKNOWN_LAYOUT)

    def choose(self, batch: Batch) -> np.ndarray:
        def maps(boxes: np.ndarray) -> torch.Tensor:
            return grad_cam(batch.scorer, batch.images, batch.labels, boxes)

        unmasked = maps(np.zeros((len(batch.images), 0, 4), int))
        views = []
        for masks in map(batch.mask_set, self.sides):
            first = _most_salient_masks(unmasked, masks)
            second = _most_salient_masks(maps(first), masks)
            views.append(np.hstack([first, second]))
        return np.stack(views, axis=1)

    def search_cost(self, sets: list[MaskSet]) -> int:
        return 1 + len(sets)


@register
class Gutout3(Gutout):
    """Trains under two masks of the 3x3 mask set, placed in turn where Grad-CAM saliency is strongest."""

    kind = "gutout_3x3"
    views = 1
    sides = (3,)


@register
class Gutout6(Gutout):
    """Trains under two masks of the 6x6 mask set, placed in turn where Grad-CAM saliency is strongest."""

    kind = "gutout_6x6"
    views = 1
    sides = (6,)
