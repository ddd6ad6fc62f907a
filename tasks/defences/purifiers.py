"""Purifiers: defences that change an image before the model sees it, and certify nothing."""

import io
from typing import Annotated, Self

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from pydantic import Field, model_validator

from tasks.core.devices import upload
from tasks.core.errors import InputError
from tasks.core.registry import register
from tasks.core.settings import Count, Pixels, Positive, Rate, Share
from tasks.defences.any_defence import AnyDefence


class Purifier(AnyDefence):
    """Base class of empirical defences, which change an image before the model sees it.

    To write one, subclass this, set `kind`, write `purify`, and decorate the class with `masksweep.register`.
    Annotated attributes become its settings. Its kind is then a value of `defence` in the attacks, which are the only
    way to judge it.
    """

    certifies = False
    fills = ("mean",)

    def purify(self, pixels: torch.Tensor) -> torch.Tensor:
        """Return changed copies of RGB images [N, 3, H, W] with values from 0 to 1, in the same shape and range.

        It need not be differentiable. Each result must depend on its own image, and not on the others in the batch.
        """
        raise NotImplementedError

    @classmethod
    def check_class(cls) -> None:
        """Raise `InputError` if the class lacks `purify`, or uses a reserved name."""
        if cls.purify is Purifier.purify:
            raise InputError(f"{cls.__name__} must define purify.")
        super().check_class()

    def needs_only_top_class(self) -> bool:
        return True


@register
class NoDefence(Purifier):
    """The bare model, which sees each image as it is."""

    kind = "none"

    def purify(self, pixels: torch.Tensor) -> torch.Tensor:
        return pixels


@register
class LocalGradientSmoothing(Purifier):
    """Local gradient smoothing (Naseer et al. 2019): darkens the edges in blocks that have many of them."""

    kind = "lgs"

    block: Pixels = 15
    """The side in pixels of the blocks in which edges are measured."""
    overlap: Count = 5
    """The pixels by which neighbouring blocks overlap."""
    threshold: Share = 0.1
    """A block is smoothed if its mean edge strength is above this share of the image's strongest edge."""
    smoothing: Rate = 2.3
    """How strongly an edge is darkened."""

    @model_validator(mode="after")
    def _check_overlap(self) -> Self:
        if self.overlap >= self.block:
            raise ValueError(f"overlap ({self.overlap}) must be below block ({self.block}).")
        return self

    def _blocks_along(self, side: int, device: torch.device) -> torch.Tensor:
        """Return a 0/1 matrix [blocks, side] of the pixels that each block spans. The border may cut the last short."""
        starts = np.arange(0, max(side - self.overlap, 1), self.block - self.overlap)[:, None]
        places = np.arange(side)
        return upload(((places >= starts) & (places < starts + self.block)).astype(np.float32), device)

    def purify(self, pixels: torch.Tensor) -> torch.Tensor:
        down = F.pad(pixels.diff(dim=2), (0, 0, 0, 1))
        across = F.pad(pixels.diff(dim=3), (0, 1))
        edges = torch.linalg.vector_norm(torch.stack([*down.unbind(1), *across.unbind(1)], dim=-1), dim=-1)
        edges = edges - edges.amin(dim=(1, 2), keepdim=True)
        edges = edges / edges.amax(dim=(1, 2), keepdim=True).clamp(min=1e-6)

        rows, columns = (self._blocks_along(side, pixels.device) for side in pixels.shape[2:])
        block_means = rows @ edges.detach() @ columns.T / torch.outer(rows.sum(dim=1), columns.sum(dim=1))
        is_in_busy_block = rows.T @ (block_means > self.threshold).float() @ columns > 0
        darkening = (self.smoothing * edges * is_in_busy_block).clamp(0, 1)
        return pixels * (1 - darkening[:, None])


@register
class Jpeg(Purifier):
    """Compresses each image as a JPEG file, and decodes it again."""

    kind = "jpeg"

    quality: Annotated[Positive, Field(le=100)] = 75
    """The JPEG quality, from 1 to 100."""

    def _recompressed(self, image: np.ndarray) -> np.ndarray:
        file = io.BytesIO()
        Image.fromarray(image).save(file, "JPEG", quality=self.quality)
        return np.asarray(Image.open(file))

    def purify(self, pixels: torch.Tensor) -> torch.Tensor:
        images = (pixels.detach() * 255).round().to(torch.uint8).permute(0, 2, 3, 1).cpu().numpy()
        decoded = upload(np.stack([self._recompressed(image) for image in images]), pixels.device)
        return decoded.permute(0, 3, 1, 2) / 255
