"""Fingerprints what a model computes, by its first logits for one fixed image.

A user's own model can read a data file or a variable that no digest covers. The fingerprint shows when such an input
has changed.
"""

import numpy as np
import torch
from torch import nn

from tasks.core.devices import true_float32, upload
from tasks.core.locks import device_of
from tasks.core.sizes import Size
from tasks.models.modes import evaluating

LOGITS_KEPT = 16
TOLERANCE = 5e-3  # relative to the largest logit; leaves room for another device's rounding


def probe_logits(model: nn.Module, size: Size) -> list[float]:
    """Return a model's first few logits for one fixed random image, as a fingerprint of what the model computes."""
    image = np.random.default_rng(0).uniform(-1, 1, (1, 3, *size)).astype(np.float32)
    with evaluating(model), torch.no_grad(), true_float32():
        return model(upload(image, device_of(model)))[0, :LOGITS_KEPT].float().nan_to_num().tolist()


def matches_probe(model: nn.Module, size: Size, recorded: list[float]) -> bool:
    """Return whether a model still gives, up to rounding, the logits that `probe_logits` recorded for it."""
    return np.allclose(probe_logits(model, size), recorded, rtol=0, atol=TOLERANCE * np.abs(recorded).max())
