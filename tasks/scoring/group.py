"""What a search or a certificate is handed by the scorer."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch


class Compute(Protocol):
    def __call__(self, image: np.ndarray, *masks: np.ndarray) -> torch.Tensor:
        """Logits [V, classes] for `image` [V], counted within the group, under two or more `masks` [V]."""


@dataclass
class Group:
    """Some of the images, ready to be scored under masks of a table."""

    members: slice
    score: Compute
    views_at_once: Callable[[], int]

    def __len__(self) -> int:
        return self.members.stop - self.members.start

    def summarise(
        self,
        image: np.ndarray,
        masks: np.ndarray,
        summary: Callable[[torch.Tensor, np.ndarray], torch.Tensor],
    ) -> np.ndarray:
        """`summary(logits, image)` [V, ...] of views with masks [V, K], never holding all their logits."""
        parts, done = [], 0
        while done < len(image):
            part = slice(done, done + self.views_at_once())
            parts.append(summary(self.score(image[part], *masks[part].T), image[part]))
            done = part.stop
        return torch.cat(parts).cpu().numpy()
