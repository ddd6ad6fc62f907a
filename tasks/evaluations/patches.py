"""Pastes adversarial patches onto images, in a way that lets gradients reach the patches."""

import numpy as np
import torch

from tasks.core.devices import upload


def paste(images: torch.Tensor, patches: torch.Tensor, corners: np.ndarray) -> torch.Tensor:
    """Return a copy of images [N, C, H, W] with patches [N or 1, C, h, w] at the given top left corners [N, 2]."""
    height, width = patches.shape[2:]
    device = images.device
    top_left = upload(corners, device)
    image = torch.arange(len(images), device=device)[:, None, None]
    rows = top_left[:, 0, None, None] + torch.arange(height, device=device)[:, None]
    columns = top_left[:, 1, None, None] + torch.arange(width, device=device)
    patched = images.clone()
    patched[image, :, rows, columns] = patches.permute(0, 2, 3, 1)
    return patched
