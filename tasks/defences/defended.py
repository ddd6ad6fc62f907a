"""Double masking around any classifier."""

from typing import Any

import numpy as np
import torch
from torch import nn

from tasks.core.errors import InputError
from tasks.core.settings import patch_size
from tasks.defences import double_masking
from tasks.defences.mask_sets import MaskSet, covering_set
from tasks.scoring.scorer import ViewScorer


class DefendedModel(nn.Module):
    """`model` behind PatchCleanser's double masking. Takes the model's own input [N, C, H, W]; gives labels [N].

    `fill` is what a masked pixel becomes in that input; 0 is the mean colour after normalisation.
    """

    def __init__(self, model: nn.Module, patch: str, masks: int = 6, fill: torch.Tensor | float = 0.0) -> None:
        super().__init__()
        self.model, self.patch, self.masks, self.fill = model, patch, masks, fill
        self._scorer: ViewScorer | None = None
        self._stamp: tuple[Any, ...] = ()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_scorer": None}

    def _ready(self, images: torch.Tensor) -> tuple[ViewScorer, MaskSet]:
        if images.ndim != 4 or not images.is_floating_point():
            raise InputError("images must be a float tensor [N, C, H, W], preprocessed for the model.")
        size = (images.shape[2], images.shape[3])
        masks = covering_set(size, patch_size(self.patch, size), self.masks)
        stamp = (str(self.fill), *(tensor.data_ptr() for tensor in self.model.state_dict().values()))
        if self._scorer is None or stamp != self._stamp:  # moved to another device, or given new layers
            self._scorer, self._stamp = ViewScorer(self.model, self.fill), stamp
        self._scorer.refresh(images)
        return self._scorer, masks

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        scorer, masks = self._ready(images)
        labels = double_masking.defend(scorer, images, masks) if len(images) else np.zeros(0, np.int64)
        return torch.from_numpy(labels).to(images.device)

    def certify(self, images: torch.Tensor, labels: Any, exhaustive: bool = False) -> list[double_masking.Certificate]:
        """One certificate for each image, given its true label."""
        scorer, masks = self._ready(images)
        truth = torch.as_tensor(labels).cpu().numpy()
        if truth.shape != (len(images),):
            raise InputError(f"there are {len(images)} images but labels of shape {list(truth.shape)}. Give one each.")
        return double_masking.certify(scorer, images, truth, masks, exhaustive) if len(images) else []
