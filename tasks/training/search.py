"""Searches for the masks that hurt a model most, which are those that give the true label the highest loss.

Ties go to the lowest index.
"""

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
    """The model's losses for a group of G images under one or two masks each, computed on demand during a search.

    `Batch.search` hands one of these to a strategy for each group of a batch's images. Masks are named by their index
    into the boxes given to `Batch.search`. Asking about K masks or pairs gives losses [G, K], and `len(losses)` is G.
    A loss is the cross-entropy of the image's true label, in evaluation mode and without gradients. Results are
    cached, so asking again for the same masks costs nothing.

    Attributes:
        members: The slice of the batch that holds this group's images. Use it to index data that you keep per image.
    """

    def __init__(self, group: Group, labels: np.ndarray, boxes: np.ndarray) -> None:
        self.members = group.members
        self._group = group
        self._labels = labels
        self._mask_count = len(boxes)
        self._inside = lies_inside(boxes)
        self._known: dict[int, float] = {}

    def __len__(self) -> int:
        return len(self._group)

    def of(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Return each image's losses under K pairs of masks.

        Args:
            first: The index of each pair's first mask, in a shape that broadcasts to [G, K].
            second: The index of each pair's second mask, likewise. Repeat `first` to apply a single mask.

        Returns:
            The losses [G, K].

        Raises:
            InputError: If the model gives NaN or infinite logits.
        """
        image, first, second = np.broadcast_arrays(np.arange(len(self))[:, None], first, second)
        first = np.where(self._inside[first, second], second, first)  # a mask inside the other adds nothing
        second = np.where(self._inside[second, first], first, second)
        shape = (len(self), self._mask_count, self._mask_count)
        keys = np.ravel_multi_index((image, np.minimum(first, second), np.maximum(first, second)), shape)
        new = sorted(set(keys.ravel().tolist()) - self._known.keys())
        if new:
            images, lower, upper = np.unravel_index(new, shape)
            losses = self._group.summarise(images, np.stack([lower, upper], axis=1), self._cross_entropy)
            if np.isnan(losses).any():  # argmax would take a NaN for the highest loss
                raise InputError(
                    "the model gave NaN or infinite logits in a search, in float32. If it is being trained, lower "
                    "train.lr; otherwise check its weights and its preprocessing."
                )
            self._known.update(zip(new, losses.tolist(), strict=True))
        return np.array([self._known[key] for key in keys.ravel().tolist()]).reshape(keys.shape)

    def _cross_entropy(self, logits: torch.Tensor, image: np.ndarray) -> torch.Tensor:
        return F.cross_entropy(logits, upload(self._labels[image], logits.device), reduction="none")

    def worst(self, candidates: np.ndarray, on_top_of: np.ndarray | None = None) -> np.ndarray:
        """Return the mask with the highest loss for each image. Ties go to the earliest in `candidates`.

        Args:
            candidates: The indices of the masks to try: [K] for all the images, or [G, K] for each.
            on_top_of: The index [G] of a mask that each image already has. By default, each mask is tried alone.

        Returns:
            Mask indices [G].
        """
        losses = self.of(candidates, candidates if on_top_of is None else on_top_of[:, None])
        return np.broadcast_to(candidates, losses.shape)[np.arange(len(self)), losses.argmax(axis=1)]

    def worst_pair(self, pairs: np.ndarray) -> np.ndarray:
        """Return the pair of masks with the highest loss for each image. Ties go to the earliest in `pairs`.

        Args:
            pairs: The pairs of mask indices to try: [K, 2] for all the images, or [G, K, 2] for each.

        Returns:
            Mask indices [G, 2].
        """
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
    """Split images [N, C, H, W] into groups, let `pick` choose masks for each group, and return all its picks [N, ...].

    `pick` returns indices into boxes [M, 4]. With `reuse`, work may be shared between the masked copies of an image,
    which pays only if each image is scored under many masks.
    """
    groups = scorer.groups(images, boxes, reuse)
    return np.concatenate([pick(Losses(group, labels[group.members], boxes)) for group in groups])


def grid_pair(losses: Losses, masks: MaskSet) -> np.ndarray:
    """Return each image's pair of mask indices [G, 2] with the highest loss, by trying every unordered pair."""
    losses.worst(np.arange(len(masks)))  # one-mask views first, so that the pairs can reuse them
    return losses.worst_pair(np.transpose(np.triu_indices(len(masks))))


def greedy_pair(losses: Losses, masks: MaskSet) -> np.ndarray:
    """Greedily choose two masks that give each image a high loss, and return their indices [G, 2].

    The first is the mask with the highest loss on its own. The second has the highest loss together with the first.
    """
    all_masks = np.arange(len(masks))
    first = losses.worst(all_masks)
    return np.stack([first, losses.worst(all_masks, on_top_of=first)], axis=1)


def multi_size_pairs(losses: Losses, children: np.ndarray) -> np.ndarray:
    """Run Multi-size Greedy Cutout's search, and return each image's coarse and fine pair of masks [G, 2, 2].

    The search finds the coarse mask with the highest loss, and then the worst fine mask within it. With that fine mask
    applied, it repeats both steps to find the second coarse and the second fine mask.

    In the result, the indices 0 to 8 are the coarse masks and 9 to 44 the fine ones. `children` [9, 4] lists the fine
    masks that make up each coarse one, numbered from 0 to 35.
    """
    coarse = np.arange(len(children))
    fine = children + len(children)
    coarse_1 = losses.worst(coarse)
    fine_1 = losses.worst(fine[coarse_1])
    coarse_2 = losses.worst(coarse, on_top_of=fine_1)
    fine_2 = losses.worst(fine[coarse_2], on_top_of=fine_1)
    return np.stack([coarse_1, coarse_2, fine_1, fine_2], axis=1).reshape(-1, 2, 2)
