"""`DefendedModel`, which puts any PyTorch classifier behind a certified defence against patches."""

from typing import Any, Literal

import numpy as np
import torch
from torch import nn

from tasks.core.devices import upload
from tasks.core.errors import InputError
from tasks.core.locks import device_lock, device_of
from tasks.core.registry import DEFENCES
from tasks.core.sizes import Size, image_size
from tasks.defences.any_defence import AnyDefence
from tasks.defences.arguments import checked_images, checked_labels
from tasks.defences.base import Defence
from tasks.defences.certifier import Certifier
from tasks.defences.claims import DEFAULT_DEFENCE
from tasks.models.outputs import WithLogits, detect_output_kind
from tasks.scoring.scorer import ViewScorer
from tasks.scoring.token_scorers import TokenScorer, scorer_for

GivenFill = torch.Tensor | float | Literal["drop"]
"""The API's `fill` argument: a masked pixel's value in the model's input, or "drop" to remove masked tokens."""


def scorer_for_user_model(model: nn.Module, fill: GivenFill, drop_tokens: bool, images: torch.Tensor) -> ViewScorer:
    """Make the `ViewScorer` that runs a model, as passed to the Python API, on masked images.

    The first of `images` is run through the model, to see whether it returns logits or probabilities.
    """
    if isinstance(fill, str):
        if fill != "drop":
            raise InputError(f"fill cannot be '{fill}'. Give 'drop', or a masked pixel's value in the model's input.")
        drop_tokens = True
        fill = 0.0
    scorer = scorer_for(model, fill, drop_tokens)
    if not len(images):
        return scorer
    returns = detect_output_kind(model, upload(images[:1].detach(), scorer.device))
    if returns in ("logits", "one logit"):
        return scorer
    if isinstance(scorer, TokenScorer):
        raise InputError(f"masks can drop tokens only from a model that returns logits. Remove its final {returns}.")
    return scorer_for(WithLogits(model, returns), fill)


def _chosen_defence(defence: str | Defence, settings: dict[str, Any]) -> Defence:
    """Return the defence that the API's arguments name, with these settings in place of its own."""
    if isinstance(defence, Defence):
        defence.check_class()
        return defence.checked(**dict(defence) | settings) if settings else defence
    if isinstance(defence, type):
        raise InputError(f"defence must be a kind or a defence, not a class. Pass {defence.__name__}() instead.")
    cls = type(defence) if isinstance(defence, AnyDefence) else DEFENCES.find(defence)
    if not cls.certifies:
        raise InputError(f"the defence {cls.kind} certifies nothing. Only a sweep's attacks take it.")
    chosen: Defence = cls.checked(**settings)
    return chosen


class DefendedModel(nn.Module):
    """A classifier behind a certified defence against adversarial patches. Calling it returns labels, not logits.

    Threads may share one instance: calls on the same device take turns. Whether the masks fit is checked at the first
    call, since they depend on the size of the input.

    Args:
        model: Maps images [N, C, H, W] to logits or probabilities [N, classes], each image independently of the others.
        patch: The largest patch to defend against, as a share of the input ("3%") or in pixels ("39px", "16x64px").
        masks: The number of masks per side, so 6 (the default) gives a grid of 36.
        fill: A masked pixel's value in the model's input, as a number or a tensor [C, 1, 1]. After normalisation, 0 is
            the mean colour. "drop" is short for `fill=0, drop_tokens=True`.
        drop_tokens: Whether to remove a timm ViT's fully masked tokens, instead of only filling them.
        defence: "certify" (double masking), "detect" (the label or an alert), "smooth" (bands of columns vote), the
            kind of a registered `Defence`, or a `Defence` with its settings.
        **settings: The defence's other settings, as for the evaluation of the same name in a sweep file: `patches`,
            `shape`, `inference`, `cascade`, `positions`, `rule`, `threshold`, `band`, `stride`, or a plug-in's own.

    Raises:
        InputError: The defence is unknown, or one of its settings is invalid.
    """

    def __init__(
        self,
        model: nn.Module,
        patch: str,
        masks: int | None = None,
        fill: GivenFill = 0.0,
        *,
        drop_tokens: bool = False,
        defence: str | Defence = DEFAULT_DEFENCE,
        **settings: Any,
    ) -> None:
        super().__init__()
        self.model = model
        self.patch = patch
        self.fill = fill
        if masks is not None:
            settings["masks"] = masks
        self.defence = _chosen_defence(defence, settings)
        self.image_size: Size | None = None
        """The only input size that is accepted, if set. A model from a sweep has the size that was certified."""
        self._drop_tokens = drop_tokens
        self._scorer: ViewScorer | None = None
        self._scorer_made_for: tuple[Any, ...] = ()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_scorer": None}

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        """Predict a label for each image through the defence.

        Args:
            images: The model's own preprocessed input, [N, C, H, W].

        Returns:
            Labels [N] on the images' device, with `masksweep.ALERT` (-1) where a detector raises an alert.

        Raises:
            InputError: The images or settings are invalid, or the model cannot be certified, as when it is random.
        """
        images = checked_images(images)
        with device_lock(device_of(self.model)):
            scorer, certifier = self._ready(images)
            labels = certifier.predict(scorer, images) if len(images) else np.zeros(0, np.int64)
        return torch.from_numpy(labels).to(images.device)

    def certify(self, images: torch.Tensor, labels: Any, exhaustive: bool = False) -> list[Any]:
        """Predict each image through the defence, and check whether any patch could make that prediction wrong.

        Args:
            images: The model's own preprocessed input, [N, C, H, W].
            labels: The true class numbers [N], as a tensor, an array or a list.
            exhaustive: Whether double masking scores every pair of masks, instead of stopping at the first wrong one.

        Returns:
            One verdict per image: a `Certificate` for "certify", a `Detection` for "detect", a `Vote` for "smooth", or
            a `Verdict` for a plug-in.

        Raises:
            InputError: The images, labels or settings are invalid, or the model cannot be certified.
        """
        images = checked_images(images)
        true_labels = checked_labels(labels, len(images))
        with device_lock(device_of(self.model)):
            scorer, certifier = self._ready(images)
            return certifier.certify(scorer, images, true_labels, exhaustive) if len(images) else []

    def _ready(self, images: torch.Tensor) -> tuple[ViewScorer, Certifier[Any]]:
        """Return an up-to-date `ViewScorer` to run the model on masked images, and the defence for the images' size.

        The caller must hold the device's lock.
        """
        size = image_size(images)
        if self.image_size is not None and self.image_size != size:
            raise InputError(
                f"this model is defended for inputs of {self.image_size[0]}x{self.image_size[1]} px, and these are "
                f"{size[0]}x{size[1]}. Make them with the saved model's transform."
            )
        signature = self._model_signature()
        if self._scorer is None or signature != self._scorer_made_for:
            self._scorer = scorer_for_user_model(self.model, self.fill, self._drop_tokens, images)
            # An empty batch cannot show what the model returns, so the next call makes the scorer again.
            self._scorer_made_for = signature if len(images) else ()
        self._scorer.refresh(images)
        return self._scorer, self.defence.build(str(self.patch), size, self._scorer.unit(size))

    def _model_signature(self) -> tuple[Any, ...]:
        """Return a value that changes if the fill changes, or the model moves to another device or gets new layers."""
        addresses = (tensor.data_ptr() for tensor in self.model.state_dict().values())
        return (str(self.fill), *addresses, *map(id, self.model.modules()))
