"""The attack method `gradient`, which optimises each image's patch by signed gradient steps at a few positions."""

import numpy as np
import torch

from tasks.attacks.base import DEFAULT_METHOD, AttackMethod
from tasks.attacks.batch import AttackBatch
from tasks.attacks.random_search import DEFAULT_QUERIES, RandomSearch
from tasks.core.devices import upload
from tasks.core.registry import register
from tasks.core.settings import Positive, added_later
from tasks.core.sizes import Size

FIRST_STEP_SIZE = 0.3


def step_against(patches: torch.Tensor, gradient: torch.Tensor, step: int, steps: int) -> torch.Tensor:
    """Move each pixel of the patches against the sign of its gradient. The step size falls to zero over `steps`."""
    return (patches - FIRST_STEP_SIZE * (1 - step / steps) * gradient.sign()).clamp(0, 1)


@register
class Gradient(AttackMethod):
    """Follows the gradient of the margin, through the defence, at the positions where that is weakest."""

    kind = DEFAULT_METHOD

    steps: Positive = 40
    """The number of optimiser steps at each position that is tried."""
    tries: Positive = 4
    """The number of patch positions to try on an uncertified image. A certified image gets half as many."""
    queries: Positive = added_later(
        DEFAULT_QUERIES,
        old=2000,
        description="The queries per image for random search. With the method gradient, it runs only for lack of one.",
    )

    def passes(self) -> float:
        return 3 * self.steps * self.tries

    def run(self, batch: AttackBatch) -> np.ndarray:
        lacks_gradient = np.zeros(len(batch.rngs), bool)
        for attempt in range(self.tries):
            rows = batch.standing
            if 2 * attempt >= self.tries:
                rows = rows[~batch.certified[rows]]
            if not len(rows):
                break
            shape = batch.shapes[attempt % len(batch.shapes)]
            saliency = batch.saliency(shape)
            corners = np.array([_place(batch, row, shape, saliency[row], attempt) for row in rows])
            noise = np.array([batch.rngs[row].random((batch.patch_count, 3, *shape), np.float32) for row in rows])
            lacks_gradient[self._optimise(batch, rows, upload(noise, batch.device), corners)] = True
        handed_over = np.intersect1d(batch.standing, np.flatnonzero(lacks_gradient))
        RandomSearch(queries=self.queries).search(batch, handed_over)
        return handed_over

    def _optimise(self, batch: AttackBatch, rows: np.ndarray, patches: torch.Tensor, corners: np.ndarray) -> list[int]:
        """Improve the patches at fixed corners and submit them. Return the images whose gradient gave out."""
        without_gradient: list[int] = []
        for step in range(self.steps):
            gradient, is_missing = batch.gradients(rows, patches, corners)
            without_gradient += rows[is_missing].tolist()
            going_on = np.flatnonzero(np.isin(rows, batch.standing) & ~is_missing)
            patches = step_against(patches, gradient, step, self.steps)[upload(going_on, batch.device)]
            rows = rows[going_on]
            corners = corners[going_on]
            if not len(rows):
                break
        batch.submit(rows, patches, corners)
        return without_gradient


def _place(batch: AttackBatch, row: int, shape: Size, saliency: np.ndarray, attempt: int) -> list[tuple[int, int]]:
    """Choose the (top, left) corner of each patch for one attempt on an image, where its defence is weakest.

    The first one or two attempts take the corner with the highest `saliency`, and later ones choose at random.
    """
    salient_attempts = 1 if batch.certified[row] else 2
    preference = saliency.copy() if attempt < salient_attempts else batch.rngs[row].random(saliency.shape)
    height, width = shape
    corners = []
    for patch_index in range(batch.patch_count):
        among_best = np.where(batch.best_positions(row, shape, attempt, patch_index), preference, -1)
        top, left = np.unravel_index(among_best.argmax(), saliency.shape)
        # Steer the next patches away from positions that overlap this one.
        preference[max(top - height + 1, 0) : top + height, max(left - width + 1, 0) : left + width] = 0
        corners.append((int(top), int(left)))
    return corners
