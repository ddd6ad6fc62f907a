"""The Greedy Cutout paper's saliency baseline: two masks, each placed where Grad-CAM is strongest."""

import numpy as np
import torch

from tasks.core.devices import upload
from tasks.core.errors import InputError, NotApplicable
from tasks.core.registry import register
from tasks.defences.mask_sets import MaskSet
from tasks.models.anatomy import Anatomy
from tasks.training.base import Batch
from tasks.training.grad_cam import UNKNOWN_LAYOUT, grad_cam
from tasks.training.strategies import OnMaskSets


def _fullest(maps: torch.Tensor, masks: MaskSet) -> np.ndarray:
    """The boxes [N, 1, 4] of the masks that hold most of maps [N, H, W]."""
    rows, columns = (
        upload(((places >= starts) & (places < starts + length)).astype(np.float32), maps.device)
        for side, length, own in zip(maps.shape[1:], masks.mask, (masks.tops, masks.lefts), strict=True)
        for places, starts in [(np.arange(side), np.array(own)[:, None])]
    )
    held = (rows @ maps @ columns.T).flatten(1).cpu().numpy()
    if not np.isfinite(held).all():
        raise InputError("the model's Grad-CAM is NaN or infinite. If it is being trained, lower train.lr.")
    return masks.boxes[held.argmax(axis=1), None]


@register
class Gutout(OnMaskSets):
    """Two views: for the 3x3 and the 6x6 set, the mask that holds most of Grad-CAM, and again on the masked image."""

    kind = "gutout"
    views = 2

    def check_anatomy(self, anatomy: Anatomy) -> None:
        if not anatomy.sites and not anatomy.windowed:
            raise NotApplicable(UNKNOWN_LAYOUT)

    def choose(self, batch: Batch) -> np.ndarray:
        def maps(boxes: np.ndarray) -> torch.Tensor:
            return grad_cam(batch.scorer, batch.images, batch.labels, boxes)

        unmasked, views = maps(np.zeros((len(batch.images), 0, 4), int)), []
        for masks in map(batch.mask_set, self.sides):
            first = _fullest(unmasked, masks)
            views.append(np.hstack([first, _fullest(maps(first), masks)]))
        return np.stack(views, axis=1)

    def views_among(self, sets: list[MaskSet]) -> int:
        return 1 + len(sets)


@register
class Gutout3(Gutout):
    """The mask of the 3x3 set that holds most of Grad-CAM, and again on the masked image."""

    kind, views, sides = "gutout_3x3", 1, (3,)


@register
class Gutout6(Gutout):
    """The mask of the 6x6 set that holds most of Grad-CAM, and again on the masked image."""

    kind, views, sides = "gutout_6x6", 1, (6,)
