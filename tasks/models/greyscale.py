"""Lets a model with one input channel take the three-channel images that the rest of masksweep works with.

The model keeps its own tensors. A hook turns each image grey on its way in, pixel by pixel, so a patch or a mask
covers the same pixels before and after.
"""

import copy
from typing import Any

import torch
from torch import nn

from tasks.core.sizes import Size

# The colours' shares of brightness in ITU-R 601, which Pillow and OpenCV use. Red has the rest.
_GREEN = 0.587
_BLUE = 0.114


def _to_grey(_: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """Convert a layer's input from colour [N, 3, H, W] to grey [N, 1, H, W], as a forward pre-hook.

    An image that is grey already keeps its exact values.
    """
    images, *rest = inputs
    if images.shape[1] != 3:
        return inputs
    red = images[:, :1]
    green = images[:, 1:2]
    blue = images[:, 2:]
    return red + _GREEN * (green - red) + _BLUE * (blue - red), *rest


def _accepts_channels(model: nn.Module, channels: int, size: Size) -> bool:
    """Return whether the model runs on one image with this many channels, and gives one row of output for it."""
    images = torch.zeros(1, channels, *size, device=next(model.parameters()).device)
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            answers = copy.deepcopy(model).eval()(images)
    except Exception as error:
        return "meta" in str(error).lower()  # a model on the meta device ran until it needed real values
    return not isinstance(answers, torch.Tensor) or answers.ndim == 0 or len(answers) == 1


def with_colour_input(model: nn.Module, size: Size, is_users_own: bool) -> nn.Module:
    """Return the same model, with hooks added that turn colour input grey if the model takes only one channel."""
    first = next((layer for layer in model.modules() if isinstance(layer, nn.Conv2d | nn.Linear)), None)
    has_grey_stem = isinstance(first, nn.Conv2d) and first.in_channels == 1
    flattens_one_channel = is_users_own and isinstance(first, nn.Linear) and first.in_features == size[0] * size[1]
    if first is None or not (has_grey_stem or flattens_one_channel):
        return model
    if is_users_own:
        # The user's model may turn its input grey by itself.
        if _accepts_channels(model, 3, size) or not _accepts_channels(model, 1, size):
            return model
        model.register_forward_pre_hook(_to_grey)
    if has_grey_stem:  # some evaluations call a model's layers one by one, which bypasses a hook on the whole model
        first.register_forward_pre_hook(_to_grey)
    return model


def takes_grey(model: nn.Module) -> bool:
    """Return whether the model has been given hooks that turn its colour input grey."""
    return any(_to_grey in layer._forward_pre_hooks.values() for layer in model.modules())
