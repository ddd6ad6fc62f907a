"""A test run of a user's own model during planning, so that one that cannot be certified is refused before training."""

from contextlib import suppress
from dataclasses import replace

import torch

from tasks.models import purity
from tasks.models.model import ModelInfo
from tasks.models.outputs import WithLogits
from tasks.scoring.twins import is_mistraced

# Joins the id of each step that scores a mistraced model, because a released version stored wrong results for those.
RESCORED = {"scoring": 2}


def examined(info: ModelInfo) -> ModelInfo:
    """Test a user-defined model on random images, and return a copy of its `ModelInfo` with the findings.

    They say whether its logits depend on more than the image (`impurity`), whether tracing it gives a wrong graph
    (`mistraced`), and what it outputs, such as logits or probabilities (`returns`). For a library's model, or one that
    cannot run here, `info` is returned unchanged.
    """
    if not info.architecture.backend.runs_users_code:
        return info
    # Errors are ignored because the model may run only on a GPU. The scorer examines it again on its real device.
    with suppress(Exception), torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = info.architecture.create(7).float().eval()
        images = torch.randn(2, 3, *info.size)
        logits = model(images.clone())
        if not isinstance(logits, torch.Tensor) or logits.ndim != 2:
            return info  # the scorer will refuse it
        unwrapped = model.wrapped if isinstance(model, WithLogits) else model
        returns = model.returns if isinstance(model, WithLogits) else "logits"
        impurity = purity.examine(model, images[:1]).fault
        return replace(info, impurity=impurity, mistraced=is_mistraced(unwrapped, images[:1]), returns=returns)
    return info
