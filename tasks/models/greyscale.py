"""Lets a model with one input channel take the three-channel images that the rest of masksweep works with.

The model keeps its own tensors. A hook turns each image grey on its way in, pixel by pixel, so a patch or a mask
covers the same pixels before and after.
"""

import copy
from typing import Any

import torch
from torch import nn

from tasks.core.sizes import Size

_GREEN, _BLUE = 0.587, 0.114  # their shares of brightness in ITU-R 601, which Pillow and OpenCV use


def _to_grey(_: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """A forward pre-hook from [N, 3, H, W] to [N, 1, H, W]. An image that is grey already keeps its exact values."""
    images, *rest = inputs
    if images.shape[1] != 3:
        return inputs
    red, green, blue = images[:, :1], images[:, 1:2], images[:, 2:]
    return red + _GREEN * (green - red) + _BLUE * (blue - red), *rest


def _runs(model: nn.Module, channels: int, size: Size) -> bool:
    """Whether a copy of the model gives one answer for one image with this many channels."""
    images = torch.zeros(1, channels, *size, device=next(model.parameters()).device)
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            answers = copy.deepcopy(model).eval()(images)
    except Exception as error:
        return "meta" in str(error).lower()  # a skeleton got as far as needing values
    return not isinstance(answers, torch.Tensor) or answers.ndim == 0 or len(answers) == 1


def taking_colour(model: nn.Module, size: Size, is_users_own: bool) -> nn.Module:
    """The model itself. If it can take only one channel, it is given hooks that turn its input grey."""
    first = next((layer for layer in model.modules() if isinstance(layer, nn.Conv2d | nn.Linear)), None)
    has_grey_stem = isinstance(first, nn.Conv2d) and first.in_channels == 1
    flattens_one_channel = is_users_own and isinstance(first, nn.Linear) and first.in_features == size[0] * size[1]
    if first is None or not (has_grey_stem or flattens_one_channel):
        return model
    if is_users_own:
        if _runs(model, 3, size) or not _runs(model, 1, size):  # it may turn its input grey by itself
            return model
        model.register_forward_pre_hook(_to_grey)
    if has_grey_stem:  # some studies call a model's layers one by one, and so pass by its own hook
        first.register_forward_pre_hook(_to_grey)
    return model


def takes_grey(model: nn.Module) -> bool:
    """Whether `taking_colour` has given this model its hooks."""
    return any(_to_grey in layer._forward_pre_hooks.values() for layer in model.modules())
