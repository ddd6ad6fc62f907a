"""Runs a timm ViT on a subset of an image's tokens, so that masked tokens can be dropped instead of filled."""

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
    """Check that masked tokens can be dropped from a ViT, and return a `MaskUnit` with one token's size in pixels.

    Raises `NotApplicable` unless the model is an unaltered timm ViT whose tokens tile an image of this size without
    overlapping. `classes` lists further model classes to accept beside timm's.
    """
    if type(model) not in (VisionTransformer, VisionTransformerDistilled, *classes):
        raise NotApplicable("only a plain ViT (timm's, a DINOv2, or a zero-shot model's) has tokens to drop")
    if is_altered(model):
        raise NotApplicable("dropping tokens would bypass the model's hooks or replaced methods")
    embedding = model.patch_embed
    if type(embedding) is not PatchEmbed or not _has_disjoint_patches(embedding.proj):
        raise NotApplicable("the model's tokens overlap, so that none can be dropped")
    if type(model.patch_drop) is not nn.Identity:
        raise NotApplicable("the model drops random tokens of its own (patch_drop_rate)")
    height, width = embedding.proj.kernel_size
    if image[0] % height or image[1] % width:
        raise NotApplicable(f"a {image[0]}x{image[1]} px input is not a whole number of {height}x{width} px tokens")
    return MaskUnit((height, width), one_must_remain=model.global_pool != "token")


def _has_disjoint_patches(layer: Any) -> bool:
    """Return whether a layer is a plain convolution that reads each pixel for exactly one token."""
    if type(layer) is not nn.Conv2d:
        return False
    return layer.stride == layer.kernel_size and layer.padding == (0, 0) and layer.dilation == (1, 1)


def embed_tokens(model: Any, images: torch.Tensor) -> torch.Tensor:
    """Return a ViT's input tokens [N, tokens, width] for a batch of images, with position embeddings added.

    Any class and register tokens come first, followed by the image's own tokens.
    """
    return model._pos_embed(model.patch_embed(images))


def group_by_kept_count(kept: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Group masked images by how many tokens or windows they keep, so that each group can run as one batch.

    `kept` [V, units] flags what each image keeps. Yields each group's image indices [B] and kept units [B, count].
    """
    counts = kept.sum(axis=1)
    for count in np.unique(counts):
        views = np.flatnonzero(counts == count)
        yield views, np.nonzero(kept[views])[1].reshape(len(views), count)


@contextmanager
def attention_for_any_shape() -> Iterator[None]:
    """Turn off cuDNN's attention kernel while the context is open, because it is slow when shapes keep changing.

    PyTorch chooses that kernel on an H100. It builds a plan for every new shape, and dropped tokens make hundreds of
    shapes. The other kernels need no plan.
    """
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


def logits_by_kept_count(kept: np.ndarray, logits_of: Callable[[np.ndarray, np.ndarray], torch.Tensor]) -> torch.Tensor:
    """Compute the logits [V, classes] of V masked images that keep different numbers of tokens or windows (units).

    `kept` [V, units] flags the units that each image keeps. Images that keep the same number run as one batch, so no
    padding is needed. For each batch, `logits_of` is called with the images' indices [B] and the indices of their kept
    units [B, count]. The result is in the images' original order.
    """
    batches = list(group_by_kept_count(kept))
    with attention_for_any_shape():
        logits = torch.cat([logits_of(views, units) for views, units in batches])
    if len(batches) == 1:
        return logits
    return rows_of(logits, np.argsort(np.concatenate([views for views, _ in batches])))


def rows_of(tensor: torch.Tensor, rows: np.ndarray) -> torch.Tensor:
    """Return `tensor[rows]`, computed so that a CPU sums its gradients in the same order every time."""
    return tensor.index_select(0, upload(rows.reshape(-1), tensor.device)).unflatten(0, rows.shape)


def logits_of_kept_tokens(model: Any, images: torch.Tensor, kept: np.ndarray) -> torch.Tensor:
    """Run a ViT on images [V, C, H, W] with some tokens dropped, and return the logits [V, classes].

    `kept` [V, tokens] flags the image tokens to keep. Class and register tokens are always kept.
    """
    tokens = embed_tokens(model, images)
    prefix = model.num_prefix_tokens

    def logits_of(views: np.ndarray, units: np.ndarray) -> torch.Tensor:
        positions = np.hstack([np.tile(np.arange(prefix), (len(views), 1)), prefix + units])
        chosen = rows_of(tokens.flatten(0, 1), views[:, None] * tokens.shape[1] + positions)
        return model.forward_head(model.norm(model.blocks(model.norm_pre(chosen))))

    return logits_by_kept_count(kept, logits_of)
