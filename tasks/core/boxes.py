"""Masks as boxes.

A box is four integers (top, left, bottom, right), with bottom and right exclusive. An empty box blanks nothing.
"""

from collections.abc import Sequence

import numpy as np
import torch

from tasks.core.errors import InputError
from tasks.core.sizes import MaskUnit, Size

NO_MASK = -1


def grid_boxes(size: Size, tops: Sequence[int], lefts: Sequence[int]) -> np.ndarray:
    """Equal boxes [len(tops) * len(lefts), 4], row by row."""
    return np.array([(top, left, top + size[0], left + size[1]) for top in tops for left in lefts])


def boxes_of_views(boxes: np.ndarray, *masks: np.ndarray) -> np.ndarray:
    """[V, K, 4] from K arrays of indices [V] into boxes [M, 4]. `NO_MASK` gives an empty box."""
    return np.vstack([boxes, np.zeros(4, int)])[np.stack(masks, axis=1)]


def lies_inside(boxes: np.ndarray) -> np.ndarray:
    """[M, M]: whether each of boxes [M, 4] lies wholly inside each."""
    return np.asarray(((boxes[:, None, :2] >= boxes[:, :2]) & (boxes[:, None, 2:] <= boxes[:, 2:])).all(axis=2))


def holds_patch(boxes: np.ndarray, image: Size, patch: Size) -> np.ndarray:
    """[M, tops, lefts]: whether each of boxes [M, 4] wholly covers the patch at each position."""
    rows, columns = (
        (starts >= boxes[:, axis, None]) & (starts + patch[axis] <= boxes[:, axis + 2, None])
        for axis in (0, 1)
        for starts in [np.arange(image[axis] - patch[axis] + 1)]
    )
    return rows[:, :, None] & columns[:, None, :]


def band_boxes(image: Size, starts: np.ndarray, band: int) -> np.ndarray:
    """Boxes [*starts.shape, 2, 4] that hide all but `band` columns from each start, wrapping round the edge."""
    (height, width), ends, zeros = image, starts + band, np.zeros_like(starts)
    left = [zeros, np.maximum(ends - width, 0), zeros + height, starts]
    right = [zeros, np.minimum(ends, width), zeros + height, zeros + width]
    return np.stack([np.stack(left, axis=-1), np.stack(right, axis=-1)], axis=-2)


def check_band(image: Size, band: int) -> None:
    if band > image[1]:
        raise InputError(f"a band of {band} px is wider than the model's {image[1]} px input. Choose a narrower band.")


def blank(images: torch.Tensor, boxes: torch.Tensor, fill: torch.Tensor | float = 0.0) -> torch.Tensor:
    """Views [V, C, H, W] of images [V, C, H, W] with boxes [V, K, 4] set to `fill` (a number, or [C, 1, 1])."""
    ys = torch.arange(images.shape[2], device=images.device)
    xs = torch.arange(images.shape[3], device=images.device)
    rows = (ys >= boxes[..., 0:1]) & (ys < boxes[..., 2:3])
    columns = (xs >= boxes[..., 1:2]) & (xs < boxes[..., 3:4])
    hidden = torch.zeros((len(images), *images.shape[2:]), dtype=torch.bool, device=images.device)
    for box in range(boxes.shape[1]):
        hidden |= rows[:, box, :, None] & columns[:, box, None, :]
    return torch.where(hidden[:, None], fill, images)


def make_views(images: torch.Tensor, boxes: torch.Tensor, fill: torch.Tensor | float) -> torch.Tensor:
    """Views [N * views, C, H, W], image by image, from boxes [N, views, masks, 4]."""
    return blank(images.repeat_interleave(boxes.shape[1], dim=0), boxes.flatten(0, 1), fill)


def remaining_units(boxes: np.ndarray, image: Size, unit: MaskUnit) -> tuple[np.ndarray, bool]:
    """Flags [V, units], row by row, of the units in which boxes [V, K, 4] leave a pixel.

    The second value says whether those units are all untouched. If a view hides every unit though one must remain,
    all of them remain, blanked.
    """
    inside, steps = [], []
    for axis in (0, 1):
        edges = boxes[..., axis::2]
        steps.append(step := int(np.gcd.reduce(edges, axis=None, initial=unit.size[axis])))  # no edge lies between
        starts = np.arange(0, image[axis], step)
        inside.append(((starts >= edges[..., :1]) & (starts < edges[..., 1:])).astype(np.float32))
    hidden = inside[0].transpose(0, 2, 1) @ inside[1] > 0
    (rows, down), (columns, across) = ((image[a] // unit.size[a], unit.size[a] // steps[a]) for a in (0, 1))
    hidden = hidden.reshape(len(boxes), rows, down, columns, across)
    kept, touched = (flags.reshape(len(boxes), -1) for flags in (~hidden.all(axis=(2, 4)), hidden.any(axis=(2, 4))))
    if unit.one_must_remain:
        kept |= ~kept.any(axis=1, keepdims=True)
    return kept, not (kept & touched).any()
