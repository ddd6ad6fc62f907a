"""Switches a model's mode and gradients temporarily, and detects hooks or replaced methods on a module."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Put a model in evaluation mode while the context is open, and then restore each module's own mode."""
    training = [module for module in model.modules() if module.training]
    model.eval()
    try:
        yield
    finally:
        for module in training:
            module.training = True


@contextmanager
def without_parameter_gradients(model: nn.Module) -> Iterator[None]:
    """Turn off gradients for a model's parameters inside the context, so that fewer activations are kept."""
    learning = [parameter for parameter in model.parameters() if parameter.requires_grad]
    model.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in learning:
            parameter.requires_grad_()


def is_altered(module: nn.Module) -> bool:
    """Return whether a module has a forward hook, or a method that was replaced on this one instance."""
    replaced = any(callable(getattr(type(module), name, None)) for name in vars(module))
    return replaced or bool(module._forward_hooks or module._forward_pre_hooks)
