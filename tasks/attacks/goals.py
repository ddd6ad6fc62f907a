"""What an attack tries to achieve on each image, and the margin that it lowers to get there."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch

from tasks.core.devices import upload
from tasks.defences.certifier import ALERT

ANY_WRONG_LABEL = -1
"""Stands in for the target class of an untargeted attack."""


@dataclass(frozen=True)
class Goals:
    """The goal of an attack on each of N images: a target class, or any label but the true one."""

    labels: np.ndarray
    """The true classes [N]."""
    targets: np.ndarray
    """The class [N] to aim at, or `ANY_WRONG_LABEL`."""
    enough: np.ndarray | float = np.inf
    """The lead of the wrong class, in logits, beyond which a view needs no more work. One number, or one per image."""
    against_all: bool = False
    """Whether a class's logit is compared with the log-sum-exp of all the others, instead of the largest of them."""

    def only(self, rows: np.ndarray) -> Self:
        """Return the goals of the images at these indices, which may be repeated."""
        enough = np.broadcast_to(self.enough, len(self.labels))[rows]
        return replace(self, labels=self.labels[rows], targets=self.targets[rows], enough=enough)

    def reached_by(self, answers: np.ndarray) -> np.ndarray:
        """Flag the answers [N] that reach their goal. An alert never does."""
        is_wrong = (answers != self.labels) & (answers != ALERT)
        return np.asarray(is_wrong & ((self.targets == ANY_WRONG_LABEL) | (answers == self.targets)))

    def margins(self, logits: torch.Tensor) -> torch.Tensor:
        """Return how far logits [N, classes] are from each goal: positive before it is reached, and negative after.

        A margin is used instead of the cross-entropy, which has almost no gradient on an image that the model is sure
        of. It goes no lower than `-enough`.
        """
        is_targeted = self.targets != ANY_WRONG_LABEL
        classes = upload(np.where(is_targeted, self.targets, self.labels)[:, None], logits.device)
        others = logits.scatter(1, classes, -torch.inf)
        lead = logits.gather(1, classes)[:, 0] - (others.logsumexp(dim=1) if self.against_all else others.amax(dim=1))
        signs_and_floors = np.broadcast_arrays(np.where(is_targeted, -1, 1), -self.enough)
        signs, floors = upload(np.array(signs_and_floors, np.float32), logits.device)
        return (signs * lead).clamp(min=floors)
