"""Putting a patch on images, so that gradients reach it."""

import numpy as np
import torch

from tasks.core.devices import upload


def paste(images: torch.Tensor, patches: torch.Tensor, corners: np.ndarray) -> torch.Tensor:
    """Images [N, C, H, W] with patches [N or 1, C, h, w] at their top left corners [N, 2]."""
    out, (height, width) = images.clone(), patches.shape[2:]
    place = upload(corners, images.device)
    rows = place[:, 0, None, None] + torch.arange(height, device=images.device)[:, None]
    columns = place[:, 1, None, None] + torch.arange(width, device=images.device)
    out[torch.arange(len(images), device=images.device)[:, None, None], :, rows, columns] = patches.permute(0, 2, 3, 1)
    return out
