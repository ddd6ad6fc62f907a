"""Running a timm ViT on some of an image's tokens."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from timm.layers import PatchEmbed
from timm.models.deit import VisionTransformerDistilled
from timm.models.vision_transformer import VisionTransformer
from torch import nn

from tasks.core.devices import upload
from tasks.core.errors import NotApplicable
from tasks.core.sizes import MaskUnit, Size
from tasks.models.modes import is_altered


def token_unit(model: Any, image: Size, classes: tuple[type, ...] = ()) -> MaskUnit:
    """Raises `NotApplicable` unless the model's forward pass is timm's own, on tokens that tile the image.

    `classes` are those that count beside timm's.
    """
    if type(model) not in (VisionTransformer, VisionTransformerDistilled, *classes):
        raise NotApplicable("only a plain timm ViT has tokens to drop")
    if is_altered(model):
        raise NotApplicable("dropping tokens would bypass the model's hooks or replaced methods")
    embedding = model.patch_embed
    if type(embedding) is not PatchEmbed or not _tiles(embedding.proj):
        raise NotApplicable("the model's tokens overlap, so that none can be dropped")
    if type(model.patch_drop) is not nn.Identity:
        raise NotApplicable("the model drops random tokens of its own (patch_drop_rate)")
    height, width = embedding.proj.kernel_size
    if image[0] % height or image[1] % width:
        raise NotApplicable(f"a {image[0]}x{image[1]} px input is not a whole number of {height}x{width} px tokens")
    return MaskUnit((height, width), one_must_remain=model.global_pool != "token")


def _tiles(layer: Any) -> bool:
    return type(layer) is nn.Conv2d and (layer.stride, layer.padding, layer.dilation) == (
        layer.kernel_size,
        (0, 0),
        (1, 1),
    )


def embedded(model: Any, images: torch.Tensor) -> torch.Tensor:
    """The prefix tokens and then the patch tokens [N, prefix + tokens, D], with their positions added."""
    return model._pos_embed(model.patch_embed(images))


def by_count(kept: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For flags [V, units], the views [B] that keep equally many, and which units [B, count] those are."""
    counts = kept.sum(axis=1)
    for count in np.unique(counts):
        views = np.flatnonzero(counts == count)
        yield views, np.nonzero(kept[views])[1].reshape(len(views), count)


@contextmanager
def attention_for_any_shape() -> Iterator[None]:
    """Keep PyTorch from choosing cuDNN's attention, as it does on an H100.

    That builds a plan for every new shape, and dropped tokens make hundreds. The other kernels need no plan.
    """
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


def joined_by_count(kept: np.ndarray, logits_of: Callable[[np.ndarray, np.ndarray], torch.Tensor]) -> torch.Tensor:
    """`logits_of` each batch of `by_count`, in the views' order. Padding would cost what dropping saves."""
    batches = list(by_count(kept))
    with attention_for_any_shape():
        logits = torch.cat([logits_of(views, units) for views, units in batches])
    if len(batches) == 1:
        return logits
    return rows_of(logits, np.argsort(np.concatenate([views for views, _ in batches])))


def rows_of(tensor: torch.Tensor, rows: np.ndarray) -> torch.Tensor:
    """`tensor[rows]`, with gradients that a CPU adds up in the same order every time."""
    return tensor.index_select(0, upload(rows.reshape(-1), tensor.device)).unflatten(0, rows.shape)


def logits_of_kept_tokens(model: Any, images: torch.Tensor, kept: np.ndarray) -> torch.Tensor:
    """For images [V, C, H, W], from the prefix tokens and the patch tokens that are flagged in kept [V, tokens]."""
    tokens, prefix = embedded(model, images), model.num_prefix_tokens

    def logits_of(views: np.ndarray, units: np.ndarray) -> torch.Tensor:
        own = np.hstack([np.tile(np.arange(prefix), (len(views), 1)), prefix + units])
        chosen = rows_of(tokens.flatten(0, 1), views[:, None] * tokens.shape[1] + own)
        return model.forward_head(model.norm(model.blocks(model.norm_pre(chosen))))

    return joined_by_count(kept, logits_of)
