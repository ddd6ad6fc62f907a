"""Whether a model is a function of one image. Only then does a certificate mean anything."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from tasks.core.devices import half_precision, true_float32, upload
from tasks.core.errors import InputError

ROUNDING = 1e-3  # of the largest logit; batches of other sizes round differently, by a hundredth of this


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Evaluation mode, after which each module gets its own mode back."""
    training = [module for module in model.modules() if module.training]
    model.eval()
    try:
        yield
    finally:
        for module in training:
            module.training = True


def is_altered(module: nn.Module) -> bool:
    """It has a forward hook, or a method that was replaced on this one instance."""
    replaced = any(callable(getattr(type(module), name, None)) for name in vars(module))
    return replaced or bool(module._forward_hooks or module._forward_pre_hooks)


def _random_state(device: torch.device) -> object:
    """Of every generator that a model is likely to draw from."""
    on_device = [] if device.type == "cpu" else [torch.get_device_module(device.type).get_rng_state(device)]
    states = [state.numpy().tobytes() for state in (torch.get_rng_state(), *on_device)]
    return states, random.getstate(), [np.asarray(part).tobytes() for part in np.random.get_state()]


def impurity(model: nn.Module, image: torch.Tensor) -> str | None:
    """Why the model is not a function of one image, with the remedy. `image` [1, C, H, W] is on its device."""

    def first_logits(*images: torch.Tensor) -> torch.Tensor:
        return model(torch.cat(images).contiguous())[0].float().nan_to_num(0, 0, 0)

    noise = torch.randn(2, *image.shape[1:], generator=torch.Generator().manual_seed(0))
    others = upload(noise, image.device) * (image.abs().max() + 1)
    with evaluating(model), torch.no_grad(), true_float32(), half_precision(image.device, enabled=False):
        for name, module in model.named_modules():
            if isinstance(module, _BatchNorm) and (module.training or module.running_mean is None):
                return (
                    f"its batch norm layer '{name}' uses the statistics of the batch even in evaluation mode. "
                    "Give it running statistics (track_running_stats=True), or use GroupNorm"
                )
        before, first = _random_state(image.device), first_logits(image, others)
        between, again = _random_state(image.device), first_logits(image, others)
        if before != between != _random_state(image.device):  # a single change may be another thread's
            return (
                "it draws random numbers in evaluation mode. Draw only if self.training, and give F.dropout "
                "training=self.training"
            )
        limit = ROUNDING * float(first.abs().max())
        if float((first - again).abs().max()) > limit / 100:
            return "it gives other logits each time that it sees an image. Turn off its randomness, or its state"
        if float((first - first_logits(image, image)).abs().max()) > limit:
            return "an image's logits depend on the other images of its batch. Take no statistics over the batch"
    return None


def refusal(cause: str) -> InputError:
    return InputError(f"a certificate holds only for a model that is a function of one image, but {cause}.")
