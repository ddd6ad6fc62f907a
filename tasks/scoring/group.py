"""`Group`, the handle through which a mask search or a certification scores masked views of some images."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch


class Compute(Protocol):
    """A function that scores masked views of a group's images, with masks given by their rows in a table of boxes."""

    def __call__(self, image_index: np.ndarray, /, *masks: np.ndarray) -> torch.Tensor:
        """Return logits [V, classes] for images [V], counted within the group, under two or more `masks` [V] each."""


@dataclass
class Group:
    """A run of consecutive images that fits in memory, ready to be scored under the masks of one table."""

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
        """Score masked views and reduce their logits as they come, so that all the logits are never held at once.

        View v is image `image[v]` under the masks `masks[v]`. The result [V, ...] joins `summary(logits, image)` of
        each part.
        """
        parts = []
        done = 0
        while done < len(image):
            part = slice(done, done + self.views_at_once())
            parts.append(summary(self.score(image[part], *masks[part].T), image[part]))
            done = part.stop
        return torch.cat(parts).cpu().numpy()
