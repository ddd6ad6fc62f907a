"""Pictures of the patch positions at which an image's label is provably safe."""

import numpy as np

from tasks.core.sizes import Size
from tasks.defences.certifier import evenly_spaced

MOST_MAPS = 6
SAFE_COLOUR = (0, 114, 178)
UNSAFE_COLOUR = (230, 110, 0)


def most_telling(shares: np.ndarray) -> np.ndarray:
    """Choose the images to draw from their shares of safe positions [N], spread from the safest to the least safe."""
    _, distinct = np.unique(shares, return_index=True)
    repeats = np.setdiff1d(np.arange(len(shares)), distinct)
    chosen = np.concatenate([evenly_spaced(distinct, MOST_MAPS), repeats])[:MOST_MAPS]
    return chosen[np.argsort(-shares[chosen], kind="stable")]


def tinted(pixels: np.ndarray, safe: np.ndarray, patch: Size) -> np.ndarray:
    """Draw flags [top, left] for safe patch positions over an image's bytes [3, H, W], at the patch's centre.

    The border, where no patch can have its centre, is left grey.
    """
    picture = np.repeat(pixels.mean(axis=0, keepdims=True), 3, axis=0)
    top, left = patch[0] // 2, patch[1] // 2
    centres = picture[:, top : top + safe.shape[0], left : left + safe.shape[1]]
    colours = np.where(safe[..., None], SAFE_COLOUR, UNSAFE_COLOUR).transpose(2, 0, 1)
    centres[:] = 0.4 * centres + 0.6 * colours
    return np.asarray(picture.round(), np.uint8)
