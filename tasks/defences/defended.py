"""A defence around any classifier."""

from typing import Any, Literal

import numpy as np
import torch
from torch import nn

from tasks.core.errors import InputError
from tasks.core.sizes import image_size
from tasks.defences.base import Defence
from tasks.defences.options import DefenceOptions
from tasks.scoring.dropping import scorer_for
from tasks.scoring.scorer import ViewScorer

GivenFill = torch.Tensor | float | Literal["drop"]


def scorer_with(model: nn.Module, fill: GivenFill, drop: bool = False) -> ViewScorer:
    if isinstance(fill, str) and fill != "drop":
        raise InputError(f"fill cannot be '{fill}'. Give 'drop', or a masked pixel's value in the model's input.")
    return scorer_for(model, 0.0, True) if isinstance(fill, str) else scorer_for(model, fill, drop)


class DefendedModel(nn.Module):
    """`model` behind a defence. Takes the model's own input [N, C, H, W]; gives labels [N], or -1 for an alert.

    `fill` is what a masked pixel becomes in that input; 0 is the mean colour after normalisation. With
    `drop_tokens`, a ViT's masked tokens are removed, and `fill="drop"` is short for that. `defence` is "certify"
    (double masking), "detect" or "smooth", and `settings` are those of the evaluation of that name.
    """

    def __init__(
        self,
        model: nn.Module,
        patch: str,
        masks: int = 6,
        fill: GivenFill = 0.0,
        *,
        drop_tokens: bool = False,
        defence: str = "certify",
        **settings: Any,
    ) -> None:
        super().__init__()
        self.model, self.patch, self.masks, self.fill, self._drop = model, patch, masks, fill, drop_tokens
        self.settings = {"defence": defence, **settings}
        self._scorer: ViewScorer | None = None
        self._stamp: tuple[Any, ...] = ()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_scorer": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"_drop": False, "settings": {}} | state)

    def _ready(self, images: torch.Tensor) -> tuple[ViewScorer, Defence[Any]]:
        if images.ndim != 4 or not images.is_floating_point():
            raise InputError("images must be a float tensor [N, C, H, W], preprocessed for the model.")
        options = DefenceOptions.checked(patch=self.patch, masks=self.masks, **self.settings)
        stamp = (str(self.fill), *(tensor.data_ptr() for tensor in self.model.state_dict().values()))
        if self._scorer is None or stamp != self._stamp:  # moved to another device, or given new layers
            self._scorer, self._stamp = scorer_with(self.model, self.fill, self._drop), stamp
        self._scorer.refresh(images)
        return self._scorer, options.build(size := image_size(images), self._scorer.unit(size))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        scorer, defence = self._ready(images)
        labels = defence.predict(scorer, images) if len(images) else np.zeros(0, np.int64)
        return torch.from_numpy(labels).to(images.device)

    def certify(self, images: torch.Tensor, labels: Any, exhaustive: bool = False) -> list[Any]:
        """For each image, given its true label: a `Certificate`, a `Detection` or a `Vote`, as the defence is."""
        scorer, defence = self._ready(images)
        truth = torch.as_tensor(labels).cpu().numpy()
        if truth.shape != (len(images),):
            raise InputError(f"there are {len(images)} images but labels of shape {list(truth.shape)}. Give one each.")
        return defence.certify(scorer, images, truth, exhaustive) if len(images) else []
