"""Searches for the masks that hurt a model most. The worst view has the highest loss; ties go to the lowest index."""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F

from tasks.core.boxes import lies_inside
from tasks.core.devices import upload
from tasks.core.errors import InputError
from tasks.defences.mask_sets import MaskSet
from tasks.scoring.group import Group
from tasks.scoring.scorer import ViewScorer


class Losses:
    """The cross-entropy of each image's true label under pairs of masks. No view is scored twice."""

    def __init__(self, group: Group, labels: np.ndarray, boxes: np.ndarray) -> None:
        self.members = group.members
        self._group, self._labels, self._masks = group, labels, len(boxes)
        self._inside = lies_inside(boxes)
        self._known: dict[int, float] = {}

    def __len__(self) -> int:
        return len(self._group)

    def of(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Losses [G, K] under masks `first` and `second`, each of which broadcasts to [G, K]."""
        image, first, second = np.broadcast_arrays(np.arange(len(self))[:, None], first, second)
        first = np.where(self._inside[first, second], second, first)  # a mask inside the other adds nothing
        second = np.where(self._inside[second, first], first, second)
        shape = (len(self), self._masks, self._masks)
        keys = np.ravel_multi_index((image, np.minimum(first, second), np.maximum(first, second)), shape)
        if new := sorted(set(keys.ravel().tolist()) - self._known.keys()):
            images, lower, upper = np.unravel_index(new, shape)
            losses = self._group.summarise(images, np.stack([lower, upper], axis=1), self._cross_entropy)
            if np.isnan(losses).any():  # it would pass for the worst view
                raise InputError(
                    "the model gave NaN or infinite logits in a search, in float32. If it is being trained, lower "
                    "train.lr; otherwise check its weights and its preprocessing."
                )
            self._known.update(zip(new, losses.tolist(), strict=True))
        return np.array([self._known[key] for key in keys.ravel().tolist()]).reshape(keys.shape)

    def _cross_entropy(self, logits: torch.Tensor, image: np.ndarray) -> torch.Tensor:
        return F.cross_entropy(logits, upload(self._labels[image], logits.device), reduction="none")

    def worst(self, candidates: np.ndarray, on_top_of: np.ndarray | None = None) -> np.ndarray:
        """The worst [G] of candidates [K] or [G, K], alone or on top of a mask [G]."""
        losses = self.of(candidates, candidates if on_top_of is None else on_top_of[:, None])
        return np.broadcast_to(candidates, losses.shape)[np.arange(len(self)), losses.argmax(axis=1)]

    def worst_pair(self, pairs: np.ndarray) -> np.ndarray:
        """The worst [G, 2] of pairs [K, 2] or [G, K, 2]."""
        losses = self.of(pairs[..., 0], pairs[..., 1])
        return np.broadcast_to(pairs, (*losses.shape, 2))[np.arange(len(self)), losses.argmax(axis=1)]


def search(
    scorer: ViewScorer,
    images: torch.Tensor,
    labels: np.ndarray,
    boxes: np.ndarray,
    pick: Callable[[Losses], np.ndarray],
    reuse: bool = True,
) -> np.ndarray:
    """Apply `pick` to every group of images [N, C, H, W], with masks from the table boxes [M, 4]."""
    groups = scorer.groups(images, boxes, reuse)
    return np.concatenate([pick(Losses(group, labels[group.members], boxes)) for group in groups])


def grid_pair(losses: Losses, masks: MaskSet) -> np.ndarray:
    """The worst of all unordered pairs [G, 2]."""
    losses.worst(np.arange(len(masks)))  # one-mask views first, so that the pairs can reuse them
    return losses.worst_pair(np.transpose(np.triu_indices(len(masks))))


def greedy_pair(losses: Losses, masks: MaskSet) -> np.ndarray:
    """The worst mask and the worst partner for it [G, 2]."""
    everyone = np.arange(len(masks))
    first = losses.worst(everyone)
    return np.stack([first, losses.worst(everyone, on_top_of=first)], axis=1)


def multi_size_pairs(losses: Losses, children: np.ndarray) -> np.ndarray:
    """Multi-size Greedy Cutout: a coarse and a fine pair [G, 2, 2], in a table of 9 coarse then 36 fine masks."""
    coarse = np.arange(len(children))
    fine = children + len(children)
    coarse_1 = losses.worst(coarse)
    fine_1 = losses.worst(fine[coarse_1])
    coarse_2 = losses.worst(coarse, on_top_of=fine_1)
    fine_2 = losses.worst(fine[coarse_2], on_top_of=fine_1)
    return np.stack([coarse_1, coarse_2, fine_1, fine_2], axis=1).reshape(-1, 2, 2)
