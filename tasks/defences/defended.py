"""A defence around any classifier."""

from typing import Any, Literal

import numpy as np
import torch
from torch import nn

from tasks.core.devices import upload
from tasks.core.errors import InputError
from tasks.core.locks import device_lock, device_of
from tasks.core.sizes import Size, image_size
from tasks.defences.arguments import checked_images, checked_labels
from tasks.defences.base import Defence
from tasks.defences.options import DefenceOptions
from tasks.models.outputs import WithLogits, what_it_returns
from tasks.scoring.dropping import TokenScorer, scorer_for
from tasks.scoring.scorer import ViewScorer

GivenFill = torch.Tensor | float | Literal["drop"]


def scorer_with(model: nn.Module, fill: GivenFill, drop: bool, images: torch.Tensor) -> ViewScorer:
    """A scorer for a caller's own model. `images` are some that it takes, which show whether it returns logits."""
    if isinstance(fill, str) and fill != "drop":
        raise InputError(f"fill cannot be '{fill}'. Give 'drop', or a masked pixel's value in the model's input.")
    drop, value = drop or isinstance(fill, str), 0.0 if isinstance(fill, str) else fill
    scorer = scorer_for(model, value, drop)
    returns = what_it_returns(model, upload(images[:1].detach(), scorer.device)) if len(images) else "logits"
    if returns in ("logits", "one logit"):
        return scorer
    if isinstance(scorer, TokenScorer):
        raise InputError(f"masks can drop tokens only from a model that returns logits. Remove its final {returns}.")
    return scorer_for(WithLogits(model, returns), value)


class DefendedModel(nn.Module):
    """`model` behind a defence. Takes the model's own input [N, C, H, W]; gives labels [N], or -1 for an alert.

    `fill` is what a masked pixel becomes in that input; 0 is the mean colour after normalisation. With
    `drop_tokens`, a ViT's masked tokens are removed, and `fill="drop"` is short for that. `defence` is "certify"
    (double masking), "detect" or "smooth", and `settings` are those of the evaluation of that name.
    Threads may share one: they take turns.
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
        self.image_size: Size | None = None
        """The only input size that it takes, if it comes from a sweep."""
        self._scorer: ViewScorer | None = None
        self._stamp: tuple[Any, ...] = ()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_scorer": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"_drop": False, "settings": {}, "image_size": None} | state)

    def _ready(self, images: torch.Tensor) -> tuple[ViewScorer, Defence[Any]]:
        """The scorer and the defence for these images. The caller holds the device's lock."""
        size = image_size(images)
        if self.image_size not in (None, size):
            raise InputError(
                "this model is defended for inputs of {}x{} px, and these are {}x{}. ".format(*self.image_size, *size)
                + "Make them with the saved model's transform."
            )
        options = DefenceOptions.checked(patch=self.patch, masks=self.masks, **self.settings)
        tensors = (tensor.data_ptr() for tensor in self.model.state_dict().values())
        stamp = (str(self.fill), *tensors, *map(id, self.model.modules()))
        if self._scorer is None or stamp != self._stamp:  # moved to another device, or given new layers
            self._scorer = scorer_with(self.model, self.fill, self._drop, images)
            self._stamp = stamp if len(images) else ()
        self._scorer.refresh(images)
        return self._scorer, options.build(size, self._scorer.unit(size))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        images = checked_images(images)
        with device_lock(device_of(self.model)):
            scorer, defence = self._ready(images)
            labels = defence.predict(scorer, images) if len(images) else np.zeros(0, np.int64)
        return torch.from_numpy(labels).to(images.device)

    def certify(self, images: torch.Tensor, labels: Any, exhaustive: bool = False) -> list[Any]:
        """For each image, given its true label: a `Certificate`, a `Detection` or a `Vote`, as the defence is."""
        images = checked_images(images)
        truth = checked_labels(labels, len(images))
        with device_lock(device_of(self.model)):
            scorer, defence = self._ready(images)
            return defence.certify(scorer, images, truth, exhaustive) if len(images) else []
