"""The training loss: what a strategy's `loss` is given, and the checks that keep its gradients right."""

from dataclasses import dataclass
from typing import ClassVar, Protocol

import numpy as np
import torch
import torch.nn.functional as F

from tasks.core.errors import InputError, one_line

_SAMPLE_IMAGES = 4


class Outputs:
    """The model's outputs for N training images, handed to `Strategy.loss`.

    Attributes:
        logits: The float32 logits [N, views, classes] of each image's masked copies, with gradients.
        labels: Each image's true class [N], on the same device.
    """

    def __init__(
        self,
        logits: torch.Tensor,
        labels: torch.Tensor,
        unmasked: torch.Tensor | None = None,
        margin: float = 0.0,
        smoothing: float = 0.0,
    ) -> None:
        self.logits = logits
        self.labels = labels
        self._unmasked = unmasked
        self._margin = margin
        self._smoothing = smoothing

    @property
    def unmasked(self) -> torch.Tensor:
        """The logits [N, classes] of the images without masks, with gradients. They need `uses_unmasked`."""
        if self._unmasked is None:
            raise InputError("it reads outputs.unmasked, so set uses_unmasked = True on the class.")
        return self._unmasked

    def cross_entropy(self) -> torch.Tensor:
        """Return each view's usual loss [N, views], with the recipe's `margin` and `label_smoothing`."""
        images, views, classes = self.logits.shape
        logits = self.logits.flatten(0, 1)
        labels = self.labels[:, None].expand(images, views).flatten()
        if self._margin:
            logits = logits - self._margin * (labels[:, None] == torch.arange(classes, device=labels.device))
        return F.cross_entropy(logits, labels, reduction="none", label_smoothing=self._smoothing).view(images, views)


class HasLoss(Protocol):
    """The part of a `Strategy` that defines its loss."""

    views: ClassVar[int]
    uses_unmasked: ClassVar[bool]

    def loss(self, outputs: Outputs) -> torch.Tensor:
        """Return one loss for each image."""


@dataclass(frozen=True)
class Objective:
    """What one phase of a training minimises: a strategy's loss, with the recipe's margin and label smoothing.

    Without a strategy, it is the mean cross-entropy of each image's views.
    """

    strategy: HasLoss | None = None
    margin: float = 0.0
    smoothing: float = 0.0

    @property
    def unmasked_views(self) -> int:
        """How many views without masks follow each image's masked ones: 1 if the loss reads one, and otherwise 0."""
        return int(self.strategy is not None and self.strategy.uses_unmasked)

    def with_unmasked_view(
        self, unaltered: torch.Tensor, images: torch.Tensor, boxes: np.ndarray
    ) -> tuple[torch.Tensor, np.ndarray]:
        """Add a last view that hides nothing to a batch's images and boxes [N, views, masks, 4], if the loss needs it.

        `images` is `unaltered` [N, C, H, W], or else has an image for each view, [N, views, C, H, W].
        """
        if not self.unmasked_views:
            return images, boxes
        if images.ndim == 5:
            images = torch.cat([images, unaltered[:, None]], dim=1)
        return images, np.concatenate([boxes, np.zeros_like(boxes[:, :1])], axis=1)

    def per_image(self, logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        """Return each image's loss [N], from the logits [N, views, classes] of all its views, any unmasked one last."""
        unmasked = logits[:, -1] if self.unmasked_views else None
        masked = logits[:, :-1] if self.unmasked_views else logits
        outputs = Outputs(masked, labels, unmasked, self.margin, self.smoothing)
        if self.strategy is None:
            return outputs.cross_entropy().mean(dim=1)
        losses = type(self.strategy).loss(self.strategy, outputs)  # a plug-in may also have a setting called loss
        if not torch.is_tensor(losses) or losses.shape != labels.shape:
            found = list(losses.shape) if torch.is_tensor(losses) else type(losses).__name__
            raise InputError(
                f"loss() must return a tensor with one loss for each image, [{len(labels)}], not {found}. Average over "
                "the views with .mean(1), and leave the mean over the images to masksweep."
            )
        return losses

    def check(self, classes: int) -> None:
        """Try the strategy's loss on made-up logits, and raise `InputError` if training with it would go wrong."""
        assert self.strategy is not None
        random = torch.Generator().manual_seed(0)
        shape = _SAMPLE_IMAGES, self.strategy.views + self.unmasked_views, classes
        logits = torch.randn(shape, generator=random, requires_grad=True)
        labels = torch.arange(_SAMPLE_IMAGES) % classes
        try:
            with torch.enable_grad():
                together = self.per_image(logits, labels)
                apart = torch.cat([self.per_image(logits[i : i + 1], labels[i : i + 1]) for i in range(len(labels))])
                without_settings = Objective(self.strategy).per_image(logits, labels)
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"loss() failed: {type(error).__name__}: {one_line(error)}") from error
        if not together.requires_grad:
            raise InputError("loss() gives no gradient. Compute it from outputs.logits, without detach().")
        if not torch.allclose(together, apart, rtol=1e-4, atol=1e-5, equal_nan=True):
            raise InputError(
                "loss() gives an image another loss alone than in a batch, so the result would depend on how batches "
                "are split. Use each image's own row only, and nothing random."
            )
        if (self.margin or self.smoothing) and torch.equal(together, without_settings):
            raise InputError(
                f"train.{'margin' if self.margin else 'label_smoothing'} would have no effect, because loss() does not "
                "use outputs.cross_entropy(). Use that, or set it to 0 for this strategy."
            )
