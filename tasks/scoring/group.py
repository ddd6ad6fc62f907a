"""What a search or a certificate is handed by the scorer."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

Compute = Callable[[np.ndarray, np.ndarray, np.ndarray], torch.Tensor]


@dataclass
class Group:
    """Some of the images, ready to be scored under any one or two masks of a table."""

    members: slice
    score: Compute
    """Logits [V, classes] for `image` [V] (counted within the group) under masks `first` [V] and `second` [V]."""
    views_at_once: Callable[[], int]

    def __len__(self) -> int:
        return self.members.stop - self.members.start

    def summarise(
        self,
        image: np.ndarray,
        first: np.ndarray,
        second: np.ndarray,
        summary: Callable[[torch.Tensor, np.ndarray], torch.Tensor],
    ) -> np.ndarray:
        """`summary(logits, image)` [V, ...] of any number of views, without ever holding all their logits."""
        parts, done = [], 0
        while done < len(image):
            part = slice(done, done + self.views_at_once())
            parts.append(summary(self.score(image[part], first[part], second[part]), image[part]))
            done = part.stop
        return torch.cat(parts).cpu().numpy()
