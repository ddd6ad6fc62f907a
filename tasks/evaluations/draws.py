"""Random draws that depend on the seed, the image and the condition alone, so that they can be made anywhere."""

import hashlib
import itertools
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from tasks.core.sizes import Size
from tasks.data.folders import composed

MOST_DRAWS_AHEAD, MOST_CELLS_AHEAD = 1024, 1 << 22  # for one image: 64 MB a chunk, at a bit a cell


def image_rngs(seed: int, keys: Sequence[str], *condition: object) -> list[np.random.Generator]:
    texts = (repr((seed, composed(key), *condition)).encode() for key in keys)
    return [np.random.default_rng(int.from_bytes(hashlib.sha256(text).digest()[:16])) for text in texts]


def random_cells(rngs: list[np.random.Generator], grid: Size, share: float) -> np.ndarray:
    """Flags [N, h, w] with exactly round(share of the cells) set for each generator."""
    cells = grid[0] * grid[1]
    flags, count = np.zeros((len(rngs), cells), bool), round(Fraction(str(share)) * cells)
    for row, rng in zip(flags, rngs, strict=True) if count else ():
        row[rng.permutation(cells)[:count]] = True
    return flags.reshape(-1, *grid)


@dataclass(frozen=True)
class CellDraw:
    """A random share of a grid's cells. With a cell a pixel it costs about as much as decoding the image."""

    grid: Size
    share: float
    repeat: int

    def packed(self, seed: int, keys: Sequence[str]) -> np.ndarray:
        """A row of bytes for each image, with a bit for each cell."""
        rngs = image_rngs(seed, keys, "drop", "{}x{}".format(*self.grid), self.share, self.repeat)
        flags = random_cells(rngs, self.grid, self.share)
        return np.packbits(flags.reshape(len(keys), self.grid[0] * self.grid[1]), axis=1)

    def unpack(self, packed: np.ndarray) -> np.ndarray:
        """Flags [N, h, w]."""
        return np.unpackbits(packed, axis=1, count=self.grid[0] * self.grid[1]).view(bool).reshape(-1, *self.grid)


def worth_drawing_ahead(wanted: Iterable[Iterable[CellDraw]]) -> list[CellDraw]:
    """The first of all the evaluations' draws. Any others are made when they are needed."""
    draws: dict[CellDraw, None] = {}
    cells = 0
    for draw in itertools.islice(itertools.chain.from_iterable(wanted), MOST_DRAWS_AHEAD):
        cells += draw.grid[0] * draw.grid[1]
        if cells <= MOST_CELLS_AHEAD:
            draws[draw] = None
    return list(draws)


def draw_ahead(seed: int, draws: Sequence[CellDraw], keys: Sequence[str]) -> dict[Hashable, np.ndarray]:
    """For the workers that decode these images."""
    return {draw: draw.packed(seed, keys) for draw in draws}
