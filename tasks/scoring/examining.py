"""A user's own model is really run while planning, so that what cannot be certified is refused before training."""

from contextlib import suppress
from dataclasses import replace

import torch

from tasks.models import purity
from tasks.models.model import ModelInfo
from tasks.models.outputs import WithLogits
from tasks.scoring.fusing import is_mistraced

RESCORED = {"scoring": 2}  # joins the id of a step that scores a model whose views were once scored wrongly


def examined(info: ModelInfo) -> ModelInfo:
    """The same info with `impurity`, `mistraced` and `returns` filled in."""
    if info.architecture.code is None:
        return info
    # It may run only on a GPU. The scorer examines it again, where it does run.
    with suppress(Exception), torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model, images = info.architecture.create(7).float().eval(), torch.randn(2, 3, *info.size)
        if isinstance(logits := model(images.clone()), torch.Tensor) and logits.ndim == 2:  # or the scorer refuses it
            own, returns = (model.wrapped, model.returns) if isinstance(model, WithLogits) else (model, "logits")
            impurity = purity.examine(model, images[:1]).fault
            return replace(info, impurity=impurity, mistraced=is_mistraced(own, images[:1]), returns=returns)
    return info
