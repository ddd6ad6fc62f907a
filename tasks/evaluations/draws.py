"""Random draws for evaluations that depend only on the seed, the image and the condition.

Every model therefore sees the same occlusions, at any batch size and in any process. A tile is one square of a grid
laid over the image.
"""

import hashlib
import itertools
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from tasks.core.sizes import Size
from tasks.data.folders import composed

MOST_DRAWS_AHEAD = 1024
MOST_TILES_AHEAD = 1 << 22
"""The most tiles to draw ahead per image. At one bit per tile, a chunk then holds 64 MB of them."""


def image_rngs(seed: int, keys: Sequence[str], *condition: object) -> list[np.random.Generator]:
    """Return a random generator for each image, seeded from `seed`, the image's name in `keys`, and `condition`.

    `condition` is any values that tell these draws from others, such as an evaluation's kind and settings.
    """
    texts = (repr((seed, composed(key), *condition)).encode() for key in keys)
    return [np.random.default_rng(int.from_bytes(hashlib.sha256(text).digest()[:16])) for text in texts]


def random_tiles(rngs: list[np.random.Generator], grid: Size, share: float) -> np.ndarray:
    """Pick a random share of a grid's tiles with each of N generators, and return them as flags [N, h, w].

    Every generator picks the same number of tiles: `share` of them, rounded to a whole number.
    """
    tiles = grid[0] * grid[1]
    count = round(Fraction(str(share)) * tiles)
    flags = np.zeros((len(rngs), tiles), bool)
    if count:
        for row, rng in zip(flags, rngs, strict=True):
            row[rng.permutation(tiles)[:count]] = True
    return flags.reshape(-1, *grid)


@dataclass(frozen=True)
class TileDraw:
    """A request to pick a random share of a grid's tiles in each image, such as the tiles that an occlusion blanks.

    Picking can cost as much as decoding the image, so the workers that decode images can do it in advance.
    """

    grid: Size
    share: float
    repeat: int

    def packed(self, seed: int, keys: Sequence[str]) -> np.ndarray:
        """Pick random tiles for the images named in `keys`. Return a row of bytes per image, with a bit per tile."""
        rngs = image_rngs(seed, keys, "drop", "{}x{}".format(*self.grid), self.share, self.repeat)
        flags = random_tiles(rngs, self.grid, self.share)
        return np.packbits(flags.reshape(len(keys), self.grid[0] * self.grid[1]), axis=1)

    def unpack(self, packed: np.ndarray) -> np.ndarray:
        """Turn the bits from `packed` into flags [N, h, w] for the drawn tiles."""
        return np.unpackbits(packed, axis=1, count=self.grid[0] * self.grid[1]).view(bool).reshape(-1, *self.grid)


def draws_to_make_ahead(wanted: Iterable[Iterable[TileDraw]]) -> list[TileDraw]:
    """Choose which of the evaluations' random tile draws to make during decoding: the first that fit in memory.

    The others are made when they are needed.
    """
    draws: dict[TileDraw, None] = {}
    tiles = 0
    for draw in itertools.islice(itertools.chain.from_iterable(wanted), MOST_DRAWS_AHEAD):
        tiles += draw.grid[0] * draw.grid[1]
        if tiles <= MOST_TILES_AHEAD:
            draws[draw] = None
    return list(draws)


def draw_ahead(seed: int, draws: Sequence[TileDraw], keys: Sequence[str]) -> dict[Hashable, np.ndarray]:
    """Pick the random tiles of each of `draws` for the images named in `keys`, and return them as packed bits.

    This runs in the workers that decode the images.
    """
    return {draw: draw.packed(seed, keys) for draw in draws}
