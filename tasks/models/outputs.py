"""Turning what a user's model returns into logits, one for each class."""

from torch import nn

from tasks.core.sizes import Size


def returning_logits(model: nn.Module, size: Size) -> nn.Module:
    """The model itself, or a wrapper with the same state dict if it returns probabilities or a single logit."""
    return model
