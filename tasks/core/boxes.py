"""Rectangular masks as boxes of pixel coordinates, and the masked images (views) that are made with them.

A box is four integers (top, left, bottom, right), with bottom and right exclusive. An empty box hides nothing.
In shapes, M counts the boxes of a mask set, V the views, and K the masks that are applied to each view.
"""

from collections.abc import Sequence

import numpy as np
import torch

from tasks.core.errors import InputError
from tasks.core.sizes import MaskUnit, Size

NO_MASK = -1


def grid_boxes(size: Size, tops: Sequence[int], lefts: Sequence[int]) -> np.ndarray:
    """Return boxes [len(tops) * len(lefts), 4] of one size, for every pair of a top and a left edge, row by row."""
    corners = np.stack([np.repeat(tops, len(lefts)), np.tile(lefts, len(tops))], axis=1)
    return np.hstack([corners, corners + size])


def boxes_of_views(boxes: np.ndarray, *masks: np.ndarray) -> np.ndarray:
    """Return the mask boxes [V, K, 4] of V masked images (views), each of which has K masks.

    `boxes` [M, 4] are the masks to choose from. `masks` are K arrays [V] of indices into `boxes`, one for each view's
    first mask, one for its second, and so on. The index `NO_MASK` gives an empty box.
    """
    return np.vstack([boxes, np.zeros(4, int)])[np.stack(masks, axis=1)]


def joined_views(parts: Sequence[np.ndarray]) -> np.ndarray:
    """Concatenate the boxes [V, K, 4] of several lists of views, padding them with empty boxes to the largest K."""
    most_boxes = max(boxes.shape[1] for boxes in parts)
    return np.concatenate([np.pad(boxes, ((0, 0), (0, most_boxes - boxes.shape[1]), (0, 0))) for boxes in parts])


def lies_inside(boxes: np.ndarray) -> np.ndarray:
    """Return flags [M, M] for boxes [M, 4], in which entry (i, j) says whether box i lies wholly inside box j."""
    return np.asarray(((boxes[:, None, :2] >= boxes[:, :2]) & (boxes[:, None, 2:] <= boxes[:, 2:])).all(axis=2))


def covers_patch(boxes: np.ndarray, image: Size, patch: Size) -> np.ndarray:
    """Return whether each box wholly covers an adversarial patch, for every position of that patch in the image.

    `boxes` are [M, 4], and `image` and `patch` are (height, width). The result is [M, rows, columns], indexed by the
    box and then by the pixel at the patch's top-left corner.
    """

    def covers_along(axis: int) -> np.ndarray:
        starts = np.arange(image[axis] - patch[axis] + 1)
        return (starts >= boxes[:, axis, None]) & (starts + patch[axis] <= boxes[:, axis + 2, None])

    return covers_along(0)[:, :, None] & covers_along(1)[:, None, :]


def band_boxes(image: Size, starts: np.ndarray, band: int) -> np.ndarray:
    """Return pairs of boxes [*starts.shape, 2, 4] that hide all of an image except a vertical band.

    Each band is `band` columns wide, begins at one of `starts`, and wraps round the right edge.
    """
    height, width = image
    ends = starts + band
    zeros = np.zeros_like(starts)
    left = [zeros, np.maximum(ends - width, 0), zeros + height, starts]
    right = [zeros, np.minimum(ends, width), zeros + height, zeros + width]
    return np.stack([np.stack(left, axis=-1), np.stack(right, axis=-1)], axis=-2)


def check_band(image: Size, band: int) -> None:
    """Raise `InputError` if a band of this many columns is wider than the model's input."""
    if band > image[1]:
        raise InputError(f"a band of {band} px is wider than the model's {image[1]} px input. Choose a narrower band.")


def blank(images: torch.Tensor, boxes: torch.Tensor, fill: torch.Tensor | float = 0.0) -> torch.Tensor:
    """Return a copy of images [V, C, H, W] in which the pixels under each image's boxes [V, K, 4] are set to `fill`.

    `fill` is one number, or a value per channel [C, 1, 1].
    """
    ys = torch.arange(images.shape[2], device=images.device)
    xs = torch.arange(images.shape[3], device=images.device)
    rows = (ys >= boxes[..., 0:1]) & (ys < boxes[..., 2:3])
    columns = (xs >= boxes[..., 1:2]) & (xs < boxes[..., 3:4])
    hidden = torch.zeros((len(images), *images.shape[2:]), dtype=torch.bool, device=images.device)
    for box in range(boxes.shape[1]):
        hidden |= rows[:, box, :, None] & columns[:, box, None, :]
    return torch.where(hidden[:, None], fill, images)


def make_views(images: torch.Tensor, boxes: torch.Tensor, fill: torch.Tensor | float) -> torch.Tensor:
    """Return several masked copies (views) of each image [N, C, H, W], given their boxes [N, views, masks, 4].

    The result is [N * views, C, H, W], with all the views of the first image first.
    """
    return blank(images.repeat_interleave(boxes.shape[1], dim=0), boxes.flatten(0, 1), fill)


def remaining_units(boxes: np.ndarray, image: Size, unit: MaskUnit) -> tuple[np.ndarray, bool]:
    """Find which of a ViT's tokens or windows (units) are still partly visible in each of V masked images.

    `boxes` [V, K, 4] are each image's K masks. Returns flags [V, units] for the visible units in row-major order, and
    one bool that is True if no flagged unit contains a masked pixel. If an image is wholly hidden and
    `unit.one_must_remain` is set, all of that image's units are flagged.
    """
    # No box edge or unit edge falls between multiples of `stride`, so one sample per stride stands for all its pixels.
    inside = []
    shape = [len(boxes)]
    for axis in (0, 1):
        edges = boxes[..., axis::2]
        stride = int(np.gcd.reduce(edges, axis=None, initial=unit.size[axis]))
        samples = np.arange(0, image[axis], stride)
        inside.append(((samples >= edges[..., :1]) & (samples < edges[..., 1:])).astype(np.float32))
        shape += [image[axis] // unit.size[axis], unit.size[axis] // stride]
    hidden = inside[0].transpose(0, 2, 1) @ inside[1] > 0
    hidden = hidden.reshape(shape)  # [V, rows of units, samples down a unit, columns of units, samples across a unit]
    kept = ~hidden.all(axis=(2, 4)).reshape(len(boxes), -1)
    touched = hidden.any(axis=(2, 4)).reshape(len(boxes), -1)
    if unit.one_must_remain:
        kept |= ~kept.any(axis=1, keepdims=True)
    return kept, not (kept & touched).any()
