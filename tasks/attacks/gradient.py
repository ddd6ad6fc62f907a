"""The attack method `gradient`, which optimises each image's patch by signed gradient steps at a few positions."""

from typing import NamedTuple

import numpy as np
import torch

from tasks.attacks.base import DEFAULT_METHOD, AttackMethod
from tasks.attacks.batch import AttackBatch
from tasks.attacks.random_search import DEFAULT_QUERIES, RandomSearch
from tasks.core.devices import upload
from tasks.core.registry import register
from tasks.core.settings import Count, Positive, added_later
from tasks.core.sizes import Size

DEFAULT_STARTS = 20


class Stepping(NamedTuple):
    """How a patch's pixels are moved."""

    first_size: float
    """The size of the first step. It falls to zero by the last."""
    momentum: float = 0

    def moved(self, patches: torch.Tensor, gradient: torch.Tensor, step: int, steps: int) -> torch.Tensor:
        """Move each pixel of the patches against the sign of its gradient."""
        return (patches - self.first_size * (1 - step / steps) * gradient.sign()).clamp(0, 1)


FROM_NOISE = Stepping(0.3)
FROM_ONE_COLOUR = Stepping(0.1, momentum=0.75)
"""Small, steady steps keep a patch smooth, so that a purifier which looks for sharp edges leaves more of it."""


@register
class Gradient(AttackMethod):
    """Follows the gradient of the margin through the defence, from a few promising positions."""

    kind = DEFAULT_METHOD

    steps: Positive = 40
    """The number of optimiser steps at each position that is tried."""
    tries: Positive = 4
    """The number of patch positions to try on an uncertified image. A certified image gets half as many."""
    starts: Count | None = added_later(
        None,
        old=None,
        description="Each try starts from the best of this many one-colour patches at random positions, or from noise "
        "if 0. Default: 20, or 0 if a certified defence says where it is weak.",
    )
    queries: Positive = added_later(
        DEFAULT_QUERIES,
        old=2000,
        description="The queries per image for random search. With the method gradient, it runs only for lack of one.",
    )

    def passes(self) -> float:
        return self.tries * (3 * self.steps + (self.starts or 0))

    def run(self, batch: AttackBatch) -> None:
        starts = self.starts
        if starts is None:
            starts = 0 if batch.knows_weak_positions else DEFAULT_STARTS
        lacks_gradient = np.zeros(len(batch.rngs), bool)
        for attempt in range(self.tries):
            rows = batch.standing
            if 2 * attempt >= self.tries:
                rows = rows[~batch.certified[rows]]
            if not len(rows):
                break
            shape = batch.shapes[attempt % len(batch.shapes)]
            if starts:
                patches, corners = _best_plain_start(batch, rows, shape, attempt, starts)
            else:
                patches, corners = _noisy_start(batch, rows, shape, attempt)
            stepping = FROM_ONE_COLOUR if starts else FROM_NOISE
            lacks_gradient[self._optimise(batch, rows, upload(patches, batch.device), corners, stepping)] = True
        handed_over = np.intersect1d(batch.standing, np.flatnonzero(lacks_gradient))
        batch.handed_over[handed_over] = True
        RandomSearch(queries=self.queries).search(batch, handed_over)

    def _optimise(
        self, batch: AttackBatch, rows: np.ndarray, patches: torch.Tensor, corners: np.ndarray, stepping: Stepping
    ) -> list[int]:
        """Improve the patches at fixed corners and submit them. Return the images whose gradient gave out."""
        without_gradient: list[int] = []
        direction = torch.zeros_like(patches)
        for step in range(self.steps + 1):
            going_on = np.flatnonzero(np.isin(rows, np.setdiff1d(batch.standing, without_gradient)))
            rows, corners = rows[going_on], corners[going_on]
            on_device = upload(going_on, batch.device)
            patches, direction = patches[on_device], direction[on_device]
            if step == self.steps or not len(rows):
                break
            gradient, is_missing = batch.gradients(rows, patches, corners)
            without_gradient += rows[is_missing].tolist()
            mean_size = gradient.abs().mean(dim=(1, 2, 3, 4), keepdim=True)
            direction = stepping.momentum * direction + gradient / mean_size.clamp(min=1e-30)
            patches = stepping.moved(patches, direction, step, self.steps)
        batch.submit(rows, patches, corners)
        return without_gradient


def _place(batch: AttackBatch, row: int, shape: Size, attempt: int, preference: np.ndarray) -> list[tuple[int, int]]:
    """Return the (top, left) corner of each of an image's patches: the most preferred where its defence is weakest.

    `preference` [top, left] is positive, and is changed in place.
    """
    height, width = shape
    corners = []
    for patch_index in range(batch.patch_count):
        among_best = np.where(batch.best_positions(row, shape, attempt, patch_index), preference, -1)
        top, left = np.unravel_index(among_best.argmax(), preference.shape)
        # Steer the next patches away from positions that overlap this one.
        preference[max(top - height + 1, 0) : top + height, max(left - width + 1, 0) : left + width] = 0
        corners.append((int(top), int(left)))
    return corners


def _place_all(batch: AttackBatch, rows: np.ndarray, shape: Size, attempt: int, is_salient: np.ndarray) -> np.ndarray:
    """Choose corners [n, patches, 2]: where the model is most sensitive for the images flagged [n], else at random."""
    positions = tuple(np.subtract(batch.size, shape) + 1)
    saliency = batch.saliency(shape) if is_salient.any() else None
    corners = []
    for row, by_saliency in zip(rows, is_salient, strict=True):
        preference = saliency[row].copy() if by_saliency and saliency is not None else batch.rngs[row].random(positions)
        corners.append(_place(batch, row, shape, attempt, preference))
    return np.array(corners)


def _noisy_start(batch: AttackBatch, rows: np.ndarray, shape: Size, attempt: int) -> tuple[np.ndarray, np.ndarray]:
    """Return patches of noise and their corners. The first one or two attempts go where the model is most sensitive."""
    corners = _place_all(batch, rows, shape, attempt, attempt < np.where(batch.certified[rows], 1, 2))
    return np.array([batch.rngs[row].random((batch.patch_count, 3, *shape), np.float32) for row in rows]), corners


def _best_plain_start(
    batch: AttackBatch, rows: np.ndarray, shape: Size, attempt: int, starts: int
) -> tuple[np.ndarray, np.ndarray]:
    """Try patches of one random colour at `starts` positions, and return each image's best patches and corners."""
    patches = np.zeros((len(rows), batch.patch_count, 3, *shape), np.float32)
    corners = np.zeros((len(rows), batch.patch_count, 2), int)
    lowest = np.full(len(rows), np.inf)
    for start in range(starts):
        active = np.flatnonzero(np.isin(rows, batch.standing))
        if not len(active):
            break
        tried_corners = _place_all(batch, rows[active], shape, attempt, np.full(len(active), start == attempt == 0))
        colours = np.array([batch.rngs[row].random((batch.patch_count, 3, 1, 1), np.float32) for row in rows[active]])
        tried = np.tile(colours, shape)
        margins = batch.margins(rows[active], tried, tried_corners)
        is_better = margins < lowest[active]
        better = active[is_better]
        lowest[better], patches[better], corners[better] = (
            margins[is_better],
            tried[is_better],
            tried_corners[is_better],
        )
    return patches, corners
