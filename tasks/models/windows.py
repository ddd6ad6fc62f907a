"""Windowed ViTs, after PatchCURE: the first blocks see one window of tokens at a time."""

import copy
from typing import Any, NoReturn

import numpy as np
import torch
from timm.models.vision_transformer import VisionTransformer
from torch import nn

from tasks.core.errors import InputError, NotApplicable
from tasks.core.sizes import MaskUnit, Size, image_size, size_of
from tasks.models.tokens import attention_for_any_shape, embedded, joined_by_count, rows_of, token_unit
from tasks.models.tokenwise import keeps_tokens_apart


class WindowedViT(VisionTransformer):
    """A timm ViT's own layers, under their own names, so that each loads the other's weights."""

    window: Size
    """In tokens."""
    local_blocks: int

    @property
    def all_local(self) -> bool:
        return self.local_blocks == len(self.blocks)

    @property
    def keeps_windows_apart(self) -> bool:
        """Whether nothing mixes the tokens before they are split into windows, as a group norm would."""
        return keeps_tokens_apart(self.patch_embed.norm) and keeps_tokens_apart(self.pos_drop)

    def window_tokens(self, image: Size) -> np.ndarray:
        """The numbers [windows, tokens] of each window's patch tokens."""
        rows, columns = (side // token for side, token in zip(image, self.patch_embed.patch_size, strict=True))
        down, across = self.window
        grid = np.arange(rows * columns).reshape(rows // down, down, columns // across, across)
        return grid.transpose(0, 2, 1, 3).reshape(-1, down * across)

    def windows(self, images: torch.Tensor) -> torch.Tensor:
        """[N * windows, prefix + tokens, D]. Each has its own copy of the prefix tokens, without their positions."""
        patches = embedded(self, images)[:, self.num_prefix_tokens :]
        numbers = self.window_tokens(image_size(images))
        patches = rows_of(patches.transpose(0, 1), numbers).permute(2, 0, 1, 3).flatten(0, 1)
        prefix = [token.expand(len(patches), -1, -1) for token in (self.cls_token, self.reg_token) if token is not None]
        return self.norm_pre(torch.cat([*prefix, patches], dim=1))

    def local(self, windows: torch.Tensor) -> torch.Tensor:
        """Each window's features: its tokens after the local blocks or, if all blocks are local, its logits."""
        with attention_for_any_shape():
            tokens = self.blocks[: self.local_blocks](windows)
        if not self.all_local:
            return tokens
        read = tokens[:, :1] if self.global_pool == "token" else tokens[:, self.num_prefix_tokens :]
        return self.head(self.head_drop(self.fc_norm(self.norm(read)).mean(dim=1)))

    def joined(self, features: torch.Tensor) -> torch.Tensor:
        """Logits [B, classes] from the features [B, windows, ...] of the windows that remain."""
        if self.all_local:
            return features.mean(dim=1)
        prefix = self.num_prefix_tokens
        tokens = torch.cat([features[:, :, :prefix].mean(dim=1), features[:, :, prefix:].flatten(1, 2)], dim=1)
        return self.forward_head(self.norm(self.blocks[self.local_blocks :](tokens)))

    def logits_of_kept(self, features: torch.Tensor, kept: np.ndarray, rows: np.ndarray) -> torch.Tensor:
        """For views that keep the windows flagged in kept [V, windows], whose features are at `rows` [V, windows].

        The other windows' features are never read. Taking them from a total would let them in through its rounding.
        """
        return joined_by_count(kept, lambda views, units: self.joined(rows_of(features, rows[views[:, None], units])))

    def forward(self, x: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        return self.joined(self.local(self.windows(x)).unflatten(0, (len(x), -1)))

    def forward_features(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise InputError("a windowed model has no one sequence of features. Call the model itself.")


def windowed(model: nn.Module, windows: str, local_blocks: int | None = None) -> WindowedViT:
    """A timm ViT with windows of rows x columns tokens, like "14x2". It shares its layers with `model`."""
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
    vit.__class__, vit.window, vit.local_blocks = WindowedViT, window, depth if local_blocks is None else local_blocks
    dropped_unit(vit, vit.patch_embed.img_size)
    return vit


def dropped_unit(model: nn.Module, image: Size) -> MaskUnit:
    """What a mask removes from this model's input: windows if it has any, else tokens. Raises `NotApplicable`."""
    token = token_unit(model, image, (WindowedViT,))
    if not isinstance(model, WindowedViT):
        return token
    (rows, columns), (down, across) = (image[axis] // token.size[axis] for axis in (0, 1)), model.window
    if rows % down or columns % across:
        raise InputError(
            f"windows of {down}x{across} tokens do not tile the model's {rows}x{columns}. Choose sides that divide it."
        )
    return MaskUnit((down * token.size[0], across * token.size[1]), one_must_remain=True)
