"""Masks as boxes.

A box is four integers (top, left, bottom, right), with bottom and right exclusive. An empty box blanks nothing.
"""

from collections.abc import Sequence

import numpy as np
import torch

from tasks.core.sizes import Size

NO_MASK = -1


def grid_boxes(size: Size, tops: Sequence[int], lefts: Sequence[int]) -> np.ndarray:
    """Equal boxes [len(tops) * len(lefts), 4], row by row."""
    return np.array([(top, left, top + size[0], left + size[1]) for top in tops for left in lefts])


def boxes_of_pairs(boxes: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """[V, 2, 4] from indices [V] into boxes [M, 4]. `NO_MASK` gives an empty box."""
    return np.vstack([boxes, np.zeros(4, int)])[np.stack([first, second], axis=1)]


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
