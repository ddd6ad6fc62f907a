"""Training steps on a device, alone or in a team, against a plain loop on the CPU."""

import copy

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from tasks.checks.findings import CheckFailed, CheckWarning
from tasks.checks.specimens import plainly_masked, specimen
from tasks.core.devices import has_bfloat16, upload
from tasks.scoring.scorer import ViewScorer
from tasks.training.backward import Backward, placed_for_training
from tasks.training.team import Team

IMAGES, STEPS, RATE = 12, 3, 1e-3
SMALL_BUCKETS = 4096  # so that these small models, too, have several on their way at once
TOLERANCE, HALF_TOLERANCE = 0.005, 0.2  # of the weights' change; a CPU stays under 2e-5 and 0.04


def _weights(model: nn.Module) -> torch.Tensor:
    return torch.cat([parameter.detach().cpu().flatten() for parameter in model.parameters()])


def check_training(
    family: str, device: torch.device, mixed: bool = False, micro_batch: int = IMAGES, team: Team | None = None
) -> str:
    if mixed and not has_bfloat16(device):
        raise CheckWarning("no native bfloat16, so precision: mixed takes gradients in float32. Searches still gain.")
    case, team = specimen(family, IMAGES, smooth=True), team or Team()
    plain, start = case.model.train(), _weights(case.model)
    model = placed_for_training(copy.deepcopy(plain), device)
    backward = Backward(ViewScorer(model), micro_batch, team, mixed, SMALL_BUCKETS)
    ours, theirs = (torch.optim.SGD(one.parameters(), RATE, momentum=0.9) for one in (model, plain))
    own = slice(team.rank, None, team.size)
    for step in range(STEPS):
        boxes = case.masks.boxes[np.random.default_rng(step).integers(len(case.masks), size=(IMAGES, 2))]
        backward(upload(case.images[own], device), case.labels[own], boxes[own, None], seed=step)
        backward.gradients.buffer.div_(IMAGES)
        ours.step()
        theirs.zero_grad()
        F.cross_entropy(plain(plainly_masked(case.images, boxes)), torch.from_numpy(case.labels)).backward()
        theirs.step()
    error = float((_weights(model) - _weights(plain)).norm() / (_weights(plain) - start).norm())
    if not error <= (HALF_TOLERANCE if mixed else TOLERANCE):
        raise CheckFailed(f"the {family}'s weights differ from the plain CPU's by {error:.1e} of their change")
    return f"{family} updates within {error:.0e}"
