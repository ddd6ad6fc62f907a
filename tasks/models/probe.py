"""A fingerprint of what a model computes: its first logits for one fixed image.

A user's own code can read a data file or a variable that no digest covers. The fingerprint shows that it has changed.
"""

import numpy as np
import torch
from torch import nn

from tasks.core.devices import true_float32, upload
from tasks.core.locks import device_of
from tasks.core.sizes import Size
from tasks.models.modes import evaluating

LOGITS_KEPT = 16
TOLERANCE = 5e-3  # of the largest logit, which leaves room for another device's rounding


def probe_logits(model: nn.Module, size: Size) -> list[float]:
    image = np.random.default_rng(0).uniform(-1, 1, (1, 3, *size)).astype(np.float32)
    with evaluating(model), torch.no_grad(), true_float32():
        return model(upload(image, device_of(model)))[0, :LOGITS_KEPT].float().nan_to_num().tolist()


def gives_probe(model: nn.Module, size: Size, recorded: list[float]) -> bool:
    """Whether the model still gives the logits that `probe_logits` once found."""
    return np.allclose(probe_logits(model, size), recorded, rtol=0, atol=TOLERANCE * np.abs(recorded).max())
