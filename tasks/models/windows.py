"""Windowed ViTs (after PatchCURE, Xiang et al. 2024), whose first blocks see one window of tokens at a time.

A mask removes whole windows. So those first blocks need to run only once per image, however many masks are tried.
"""

import copy
from typing import Any, NoReturn

import numpy as np
import torch
from timm.models.vision_transformer import VisionTransformer
from torch import nn

from tasks.core.errors import InputError, NotApplicable
from tasks.core.sizes import MaskUnit, Size, image_size, size_of
from tasks.models.tokens import attention_for_any_shape, embed_tokens, logits_by_kept_count, rows_of, token_unit
from tasks.models.tokenwise_layers import keeps_tokens_apart


class WindowedViT(VisionTransformer):
    """A ViT whose first ("local") blocks run separately on each window, a rectangular group of image tokens.

    Create one with `windowed`. Its layers have the same names as in a plain timm ViT, so each of the two models can
    load the other's weights.
    """

    window: Size
    """A window's (rows, columns), in tokens."""
    local_blocks: int
    """How many blocks, from the first, see only one window at a time."""

    @property
    def all_local(self) -> bool:
        """Whether every block sees only one window at a time, so that each window gives logits of its own."""
        return self.local_blocks == len(self.blocks)

    @property
    def keeps_windows_apart(self) -> bool:
        """Whether nothing mixes the tokens before they are split into windows, as a group norm would."""
        return keeps_tokens_apart(self.patch_embed.norm) and keeps_tokens_apart(self.pos_drop)

    def window_tokens(self, image: Size) -> np.ndarray:
        """Return the indices [windows, tokens per window] of each window's patch tokens, for images of this size."""
        rows, columns = (side // token for side, token in zip(image, self.patch_embed.patch_size, strict=True))
        down, across = self.window
        grid = np.arange(rows * columns).reshape(rows // down, down, columns // across, across)
        return grid.transpose(0, 2, 1, 3).reshape(-1, down * across)

    def windows(self, images: torch.Tensor) -> torch.Tensor:
        """Embed images [N, C, H, W], and return one token sequence per window, as [N * windows, tokens, width].

        Each sequence begins with its own copy of the class and register tokens, which get no position embeddings.
        """
        patches = embed_tokens(self, images)[:, self.num_prefix_tokens :]
        numbers = self.window_tokens(image_size(images))
        patches = rows_of(patches.transpose(0, 1), numbers).permute(2, 0, 1, 3).flatten(0, 1)
        prefix = [token.expand(len(patches), -1, -1) for token in (self.cls_token, self.reg_token) if token is not None]
        return self.norm_pre(torch.cat([*prefix, patches], dim=1))

    def local(self, windows: torch.Tensor) -> torch.Tensor:
        """Run the first, per-window blocks on each window of tokens, and return the window's output tokens.

        If every block is per-window, return the window's logits instead.
        """
        with attention_for_any_shape():
            tokens = self.blocks[: self.local_blocks](windows)
        if not self.all_local:
            return tokens
        read = tokens[:, :1] if self.global_pool == "token" else tokens[:, self.num_prefix_tokens :]
        return self.head(self.head_drop(self.fc_norm(self.norm(read)).mean(dim=1)))

    def joined(self, features: torch.Tensor) -> torch.Tensor:
        """Finish the forward pass from the outputs of `local` for each image's unmasked windows, and return the logits.

        `features` are [B, windows, ...], and the result is [B, classes]. If every block is per-window, the windows'
        logits are averaged. Otherwise their tokens run together through the remaining blocks and the head.
        """
        if self.all_local:
            return features.mean(dim=1)
        prefix = self.num_prefix_tokens
        prefix_tokens = features[:, :, :prefix].mean(dim=1)
        patch_tokens = features[:, :, prefix:].flatten(1, 2)
        tokens = torch.cat([prefix_tokens, patch_tokens], dim=1)
        return self.forward_head(self.norm(self.blocks[self.local_blocks :](tokens)))

    def logits_of_kept(self, features: torch.Tensor, kept: np.ndarray, rows: np.ndarray) -> torch.Tensor:
        """Return the logits [V, classes] of masked images, from the features that `local` computed for each window.

        `kept` [V, windows] flags the windows that each image keeps, and `rows` [V, windows] gives each window's index
        in `features`. The features of masked windows are never read, so they cannot affect the logits even by rounding.
        """

        def logits_of(views: np.ndarray, windows: np.ndarray) -> torch.Tensor:
            return self.joined(rows_of(features, rows[views[:, None], windows]))

        return logits_by_kept_count(kept, logits_of)

    def forward(self, x: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        return self.joined(self.local(self.windows(x)).unflatten(0, (len(x), -1)))

    def forward_features(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise InputError("a windowed model has no single sequence of features. Call the model itself.")


def windowed(model: nn.Module, windows: str, local_blocks: int | None = None) -> WindowedViT:
    """Turn a timm ViT into a windowed one (after PatchCURE), whose first blocks see one window of tokens at a time.

    Masks then remove whole windows, and those blocks run only once per image, which makes certification much faster.
    The result is a different classifier from `model`, and usually needs fine-tuning.

    Args:
        model: A plain timm `VisionTransformer` that pools by its class token or by the mean.
        windows: A window's rows x columns of tokens, like "14x2". The windows must tile the model's grid of tokens.
        local_blocks: How many blocks, from the first, see only one window. By default, all of them.

    Returns:
        A model from images [N, C, H, W] to logits [N, classes]. It shares its layers with `model`, so training either
        changes both.

    Raises:
        InputError: If the model cannot have windows, or `windows` or `local_blocks` does not suit it.
    """
    vit: Any = copy.copy(model)
    try:
        window = size_of(windows)
        if type(model) is not VisionTransformer or vit.global_pool not in ("token", "avg"):
            raise NotApplicable("only a plain timm ViT that pools by its class token or by the mean can have them")
        token_unit(vit, vit.patch_embed.img_size)
    except (NotApplicable, ValueError) as cause:
        raise InputError(f"windows: {str(cause).rstrip('.')}.") from None
    depth = len(vit.blocks)
    if local_blocks is not None and not 0 <= local_blocks <= depth:
        raise InputError(f"local_blocks must be from 0 to the model's {depth} blocks, not {local_blocks}.")
    vit.__class__ = WindowedViT
    vit.window = window
    vit.local_blocks = depth if local_blocks is None else local_blocks
    dropped_unit(vit, vit.patch_embed.img_size)  # raises unless the windows tile the grid of tokens
    return vit


def dropped_unit(model: nn.Module, image: Size) -> MaskUnit:
    """Return the area that a mask drops at a time from a ViT's input: one window if it has windows, else one token.

    Raises `NotApplicable` if the model cannot drop tokens, and `InputError` if its windows do not tile the image.
    """
    token = token_unit(model, image, (WindowedViT,))
    if not isinstance(model, WindowedViT):
        return token
    rows, columns = (image[axis] // token.size[axis] for axis in (0, 1))
    down, across = model.window
    if rows % down or columns % across:
        raise InputError(
            f"windows of {down}x{across} tokens do not tile the model's {rows}x{columns}. Choose sides that divide it."
        )
    return MaskUnit((down * token.size[0], across * token.size[1]), one_must_remain=True)
