"""The small models and random images that device checks run on. Every process makes the same ones."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import timm
import torch
from torch import nn

from tasks.defences.mask_sets import MaskSet, covering_set

CLASSES = 10
SIZE = (48, 48)
PATCH = (8, 8)
_MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "ViT": ("vit_tiny_patch16_224", {"img_size": SIZE, "embed_dim": 32, "depth": 2, "num_heads": 2}),
    "CNN": ("resnet18", {"layers": (1, 1, 1, 1), "channels": (8, 16, 16, 32), "output_stride": 16}),
}
FAMILIES = tuple(_MODELS)
_MODELS["tokens"] = (_MODELS["ViT"][0], _MODELS["ViT"][1] | {"patch_size": 4})  # a ViT with enough tokens to drop


@dataclass(frozen=True)
class Specimen:
    """A small model with images, labels and a mask set, as the input of a device check."""

    model: nn.Module
    """The model, on the CPU and in evaluation mode."""
    images: torch.Tensor
    labels: np.ndarray
    masks: MaskSet


def specimen(family: str, images: int = 4, smooth: bool = False) -> Specimen:
    """Return a test case for checking a device: a small model with seeded random weights, random images and masks.

    `family` is "ViT", "CNN", or "tokens" for a ViT with enough tokens to test dropping them. `smooth` replaces the
    CNN's ReLU and max pooling, whose gradients can jump after a tiny rounding difference.
    """
    torch.manual_seed(0)
    name, options = _MODELS[family]
    if smooth and family == "CNN":
        options = options | {"act_layer": "gelu", "replace_stem_pool": True}
    model = timm.create_model(name, num_classes=CLASSES, **options).eval()
    for key, tensor in model.state_dict().items():  # nothing is left at zero or one, so that every layer matters
        if tensor.ndim == 1 and tensor.is_floating_point():
            low, high = (-0.2, 0.2) if key.endswith(("bias", "mean")) else (0.5, 1.0)
            tensor.uniform_(low, high)
        elif family != "CNN":
            tensor.normal_(std=tensor[0].numel() ** -0.5)
    return Specimen(model, torch.randn(images, 3, *SIZE), np.arange(images) % CLASSES, covering_set(SIZE, PATCH, 3))


def plainly_masked(images: torch.Tensor, boxes: np.ndarray) -> torch.Tensor:
    """Return the images [N, C, H, W] with their boxes [N, K, 4] zeroed, using none of the code under test."""
    views = images.clone()
    for view, view_boxes in zip(views, boxes, strict=True):
        for top, left, bottom, right in view_boxes:
            view[:, top:bottom, left:right] = 0
    return views
