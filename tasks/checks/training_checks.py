"""A device check of training: a few optimiser steps, alone or data-parallel, against a simple loop on the CPU."""

import copy

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from tasks.checks.findings import CheckFailed, CheckWarning
from tasks.checks.specimens import plainly_masked, specimen
from tasks.core.devices import has_bfloat16, upload
from tasks.scoring.scorer import ViewScorer
from tasks.training.backward import Backward, place_for_training
from tasks.training.team import Team

IMAGES = 12
STEPS = 3
LEARNING_RATE = 1e-3
SMALL_BUCKETS = 4096  # so that even these small models have several gradient buckets in transit at once
# Shares of the weights' change. A CPU stays under 2e-5 in float32, and under 0.04 in half precision.
TOLERANCE = 0.005
HALF_TOLERANCE = 0.2


def _weights(model: nn.Module) -> torch.Tensor:
    return torch.cat([parameter.detach().cpu().flatten() for parameter in model.parameters()])


def check_training(
    family: str, device: torch.device, mixed: bool = False, micro_batch: int = IMAGES, team: Team | None = None
) -> str:
    """Check that three optimiser steps on the device change the weights as they do on the CPU, and report the error."""
    if mixed and not has_bfloat16(device):
        raise CheckWarning("no native bfloat16, so precision: mixed takes gradients in float32. Searches still gain.")
    case = specimen(family, IMAGES, smooth=True)
    team = team or Team()
    plain = case.model.train()
    start = _weights(plain)
    model = place_for_training(copy.deepcopy(plain), device)
    backward = Backward(ViewScorer(model), micro_batch, team, mixed, SMALL_BUCKETS)
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE, momentum=0.9)
    plain_optimizer = torch.optim.SGD(plain.parameters(), LEARNING_RATE, momentum=0.9)
    share = slice(team.rank, None, team.size)
    for step in range(STEPS):
        boxes = case.masks.boxes[np.random.default_rng(step).integers(len(case.masks), size=(IMAGES, 2))]
        backward(upload(case.images[share], device), case.labels[share], boxes[share, None], seed=step)
        backward.gradients.buffer.div_(IMAGES)
        optimizer.step()
        plain_optimizer.zero_grad()
        F.cross_entropy(plain(plainly_masked(case.images, boxes)), torch.from_numpy(case.labels)).backward()
        plain_optimizer.step()
    error = float((_weights(model) - _weights(plain)).norm() / (_weights(plain) - start).norm())
    if not error <= (HALF_TOLERANCE if mixed else TOLERANCE):
        raise CheckFailed(f"the {family}'s weights differ from the plain CPU's by {error:.1e} of their change")
    return f"{family} updates within {error:.0e}"
