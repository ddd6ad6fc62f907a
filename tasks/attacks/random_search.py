"""The attack method `random_search`, which needs only the model's scores (after Patch-RS; Croce et al. 2022)."""

import math

import numpy as np

from tasks.attacks.base import AttackMethod
from tasks.attacks.batch import AttackBatch
from tasks.core.registry import register
from tasks.core.settings import Positive
from tasks.core.sizes import Size

DEFAULT_QUERIES = 2000
MOVE_EVERY = 4
FIRST_SQUARES = 50
"""The number of squares that make up a starting patch."""
FIRST_SHARE = 0.4
"""The share of the patch that one repainted square covers at first."""
_HALVED_AT = (0, 0.001, 0.005, 0.02, 0.05, 0.1, 0.2, 0.4, 0.6, 0.8)
"""The shares of the queries at which that share has been halved 0, 1, 2 ... times."""
FIRST_REACH = 0.75
"""The longest move at first, as a share of the image's side."""


def _paint_square(patch: np.ndarray, side: int, rng: np.random.Generator) -> None:
    """Paint a square at a random place in a patch [3, h, w], in a corner of the RGB cube that it does not yet have."""
    height, width = (min(side, length) for length in patch.shape[1:])
    top, left, colour, other = rng.integers([patch.shape[1] - height + 1, patch.shape[2] - width + 1, 8, 7])
    square = patch[:, top : top + height, left : left + width]
    channel_bits = np.array([1, 2, 4])[:, None, None]
    if (square == (colour & channel_bits > 0)).all():
        colour = (colour + 1 + other) % 8
    square[:] = colour & channel_bits > 0


def coloured_squares(shape: Size, rng: np.random.Generator) -> np.ndarray:
    """Return a starting patch [3, h, w] made of squares of random sizes and colours."""
    patch = np.zeros((3, *shape), np.float32)
    for side in sorted(rng.integers(1, max(shape) + 1, FIRST_SQUARES), reverse=True):
        _paint_square(patch, side, rng)
    return patch


def repaint(patch: np.ndarray, spent: float, rng: np.random.Generator) -> None:
    """Repaint one square of a patch [3, h, w] in place. It shrinks as the share `spent` of the queries grows."""
    share = FIRST_SHARE / 2 ** np.interp(spent, _HALVED_AT, range(len(_HALVED_AT)))
    _paint_square(patch, max(round(math.sqrt(share * patch[0].size)), 1), rng)


def _corner_near(allowed: np.ndarray, corner: np.ndarray, reach: int, rng: np.random.Generator) -> np.ndarray:
    """Draw one of the corners flagged in `allowed` [top, left], at most `reach` pixels from `corner` on each axis."""
    first = np.maximum(corner - reach, 0)
    nearby = allowed[first[0] : corner[0] + reach + 1, first[1] : corner[1] + reach + 1]
    places = np.flatnonzero(nearby)
    return np.asarray(first + np.unravel_index(places[rng.integers(len(places))], nearby.shape))


@register
class RandomSearch(AttackMethod):
    """Repaints and moves the patch at random, and keeps each change that does not raise the margin."""

    kind = "random_search"

    queries: Positive = DEFAULT_QUERIES
    """The queries per image for random search. With the method gradient, it runs only for lack of one."""

    def passes(self) -> float:
        return self.queries

    def run(self, batch: AttackBatch) -> None:
        self.search(batch, batch.standing)

    def search(self, batch: AttackBatch, rows: np.ndarray) -> None:
        """Attack the images at `rows` until each has fallen or has had all its queries."""
        shape = batch.shapes[0]
        indices = range(batch.patch_count)
        longest = max(batch.size)
        allowed = {row: [batch.best_positions(row, shape, 0, index) for index in indices] for row in rows}
        corners = np.zeros((len(batch.rngs), batch.patch_count, 2), int)
        patches = np.zeros((len(batch.rngs), batch.patch_count, 3, *shape), np.float32)
        margins = np.full(len(batch.rngs), np.inf)
        for row in rows:
            for index in indices:
                corners[row, index] = _corner_near(allowed[row][index], corners[row, index], longest, batch.rngs[row])
                patches[row, index] = coloured_squares(shape, batch.rngs[row])

        for query in range(self.queries - 1):  # the last query submits the result
            if not len(rows):
                break
            spent = query / self.queries
            new_patches = patches[rows]
            new_corners = corners[rows]
            index = query // MOVE_EVERY % batch.patch_count
            for row, patch, corner in zip(rows, new_patches[:, index], new_corners[:, index], strict=True):
                if query % MOVE_EVERY == MOVE_EVERY - 1:
                    reach = math.ceil(FIRST_REACH * longest * (1 - spent))
                    corner[:] = _corner_near(allowed[row][index], corner, reach, batch.rngs[row])
                elif query:
                    repaint(patch, spent, batch.rngs[row])
            new_margins = batch.margins(rows, new_patches, new_corners)
            is_kept = new_margins <= margins[rows]
            margins[rows[is_kept]] = new_margins[is_kept]
            patches[rows[is_kept]] = new_patches[is_kept]
            corners[rows[is_kept]] = new_corners[is_kept]
            rows = np.intersect1d(rows, batch.standing)
        batch.submit(rows, patches[rows], corners[rows])
