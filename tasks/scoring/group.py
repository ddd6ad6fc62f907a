"""`Group`, the handle through which a mask search or a certification scores masked views of some images."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch


class Compute(Protocol):
    """A function that computes the logits of some fixed images under masks, given as indices into a list of boxes."""

    def __call__(self, image_index: np.ndarray, /, *masks: np.ndarray) -> torch.Tensor:
        """Return logits [V, classes] for the images at `image_index` [V], each under two or more `masks` [V]."""


@dataclass
class Group:
    """Some consecutive images that fit in memory together, with a function that gives their logits under masks."""

    members: slice
    """Which of the images given to the scorer are in this group."""
    score: Compute
    views_at_once: Callable[[], int]
    """Returns how many views' logits may be held in memory together."""

    def __len__(self) -> int:
        return self.members.stop - self.members.start

    def summarise(
        self,
        image: np.ndarray,
        masks: np.ndarray,
        summary: Callable[[torch.Tensor, np.ndarray], torch.Tensor],
    ) -> np.ndarray:
        """Compute masked images' logits in batches, and return the concatenated results [V, ...] of `summary` on each.

        Row v is for image `image[v]` under the masks `masks[v]`. `summary` takes one batch's logits and image indices,
        so all the logits are never in memory at once.
        """
        parts = []
        done = 0
        while done < len(image):
            part = slice(done, done + self.views_at_once())
            parts.append(summary(self.score(image[part], *masks[part].T), image[part]))
            done = part.stop
        return torch.cat(parts).cpu().numpy()
