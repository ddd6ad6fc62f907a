"""Pastes rectangular patches onto images, and cuts such rectangles out again."""

from collections.abc import Sequence

import numpy as np
import torch

from tasks.core.devices import upload


def _pixels_under(corners: np.ndarray, shape: Sequence[int], device: torch.device) -> tuple[torch.Tensor, ...]:
    """Return the indices of the image, row and column of each pixel [N, h, w] under patches at these corners [N, 2]."""
    top_left = upload(corners, device)
    image = torch.arange(len(corners), device=device)[:, None, None]
    rows = top_left[:, 0, None, None] + torch.arange(shape[0], device=device)[:, None]
    columns = top_left[:, 1, None, None] + torch.arange(shape[1], device=device)
    return image, rows, columns


def paste(images: torch.Tensor, patches: torch.Tensor, corners: np.ndarray) -> torch.Tensor:
    """Return a copy of images [N, C, H, W] with patches [N, C, h, w] at the given top left corners [N, 2]."""
    image, rows, columns = _pixels_under(corners, patches.shape[2:], images.device)
    patched = images.clone()
    patched[image, :, rows, columns] = patches.permute(0, 2, 3, 1)
    return patched


def cut_out(images: torch.Tensor, corners: np.ndarray, shape: Sequence[int]) -> torch.Tensor:
    """Return the rectangles [N, C, h, w] of images [N, C, H, W] that have this (h, w) and these corners [N, 2]."""
    image, rows, columns = _pixels_under(corners, shape, images.device)
    return images[image, :, rows, columns].permute(0, 3, 1, 2)
