"""Finds a model's blocks, stages and attention layers from outside, without changing the model's code."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import torch
from timm.layers import Attention
from timm.models import ConvNeXt, RegNet, ResNet, ResNetV2, SwinTransformer, VisionTransformer
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from tasks.core.devices import half_precision
from tasks.core.errors import NotApplicable
from tasks.core.settings import MaskFill
from tasks.core.sizes import PIXELS, MaskUnit, Size
from tasks.models.windows import WindowedViT, dropped_unit

Layer = Callable[[torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class Stages:
    """A model's forward pass, cut into parts so that the features between two parts can be read or changed.

    The cuts are called sites and are counted from 1, so running `parts[:k]` gives the features at site k.
    """

    parts: list[list[Layer]]
    layout: Literal["tokens", "channels_last", "channels_first"]
    """The features' axes: [N, tokens, C], [N, H, W, C] or [N, C, H, W]."""
    prefix_tokens: int = 0
    """How many class, distillation and register tokens come before the patch tokens."""

    @property
    def sites(self) -> int:
        """The number of places at which the forward pass is cut."""
        return len(self.parts) - 1

    def run(self, x: torch.Tensor, start: int, stop: int | None = None) -> torch.Tensor:
        """Run the part of the model between two cuts in its forward pass, on the features `x` at the first cut.

        A `start` of 0 means that `x` is the image, and a `stop` of None runs on to the logits.
        """
        for part in self.parts[start:stop]:
            for layer in part:
                x = layer(x)
        return x


def stages_of(model: Any) -> Stages | None:
    """Cut a timm model's forward pass into stages, or return None if its architecture is not supported.

    A transformer is cut before each block. A CNN is cut before each stage and before the final pooling.
    """
    if isinstance(model, WindowedViT):
        return None
    if isinstance(model, VisionTransformer):
        return _vit_stages(model)
    if isinstance(model, SwinTransformer):
        return _swin_stages(model)
    return _cnn_stages(model)


def _vit_stages(model: Any) -> Stages:
    parts = [[model.patch_embed, model._pos_embed, model.patch_drop, model.norm_pre]]
    parts += [[block] for block in model.blocks]
    parts[-1] += [model.norm, model.forward_head]
    return Stages(parts, "tokens", model.num_prefix_tokens)


def _swin_stages(model: Any) -> Stages:
    parts = [[model.patch_embed]]
    for stage in model.layers:
        parts[-1].append(stage.downsample)
        parts += [[block] for block in stage.blocks]
    parts[-1] += [model.norm, model.forward_head]
    return Stages(parts, "channels_last")


def _cnn_stages(model: Any) -> Stages | None:
    stem: list[Any]
    stages: list[Any]
    before_pooling: list[Any]
    if isinstance(model, ResNet):
        stem = [model.conv1, model.bn1, model.act1, model.maxpool]
        stages = [stage for name, stage in model.named_children() if name.startswith("layer")]
        before_pooling = []
    elif isinstance(model, RegNet):
        stem = [model.stem]
        stages = [stage for name, stage in model.named_children() if name[0] == "s" and name[1:].isdigit()]
        before_pooling = [model.final_conv]
    elif isinstance(model, ConvNeXt | ResNetV2):
        stem = [model.stem]
        stages = list(model.stages)
        before_pooling = [model.norm_pre if isinstance(model, ConvNeXt) else model.norm]
    else:
        return None
    parts = [stem] + [[stage] for stage in stages] + [[model.forward_head]]
    parts[-2] += before_pooling
    return Stages(parts, "channels_first")


def _attention_layers(model: Any) -> list[Any]:
    """Return each block's attention layer, or an empty list unless the model is a plain ViT with a class token."""
    if not isinstance(model, VisionTransformer) or isinstance(model, WindowedViT) or model.cls_token is None:
        return []
    found = [getattr(block, "attn", None) for block in model.blocks]
    return found if all(type(attention) is Attention for attention in found) else []


@contextmanager
def recorded_attention(model: Any, token: int = 0, last_only: bool = False) -> Iterator[list[torch.Tensor]]:
    """Record a ViT's attention maps while the context is open, into the list that it yields.

    Each block that runs, or only the last with `last_only`, adds one map [N, heads, rows, columns]. It says how much
    the token at position `token` attends to each image token. Position 0 is the class token. The map is computed again
    from the layer's input, because fused attention kernels do not return their weights.
    """
    maps: list[torch.Tensor] = []

    def record(attention: Any, inputs: tuple[torch.Tensor, ...]) -> None:
        query, key, _ = attention.qkv(inputs[0]).unflatten(-1, (3, attention.num_heads, -1)).permute(2, 0, 3, 1, 4)
        query = attention.q_norm(query[:, :, token : token + 1])
        key = attention.k_norm(key)
        with half_precision(key.device, enabled=False):  # the unscaled product can overflow float16
            scores = query.float() @ key.float().transpose(2, 3)
        weights = (scores[:, :, 0] * attention.scale).softmax(dim=-1)
        maps.append(weights[..., model.num_prefix_tokens :].unflatten(-1, model.patch_embed.grid_size))

    watched = _attention_layers(model)[-1:] if last_only else _attention_layers(model)
    hooks = [attention.register_forward_pre_hook(record) for attention in watched]
    try:
        yield maps
    finally:
        for hook in hooks:
            hook.remove()


@dataclass(frozen=True)
class Anatomy:
    """Facts about a model's structure, from which planning decides which strategies and evaluations suit the model."""

    parameters: int
    """The number of values in all the model's parameters."""
    batch_norm: bool
    sites: int
    """The number of places at which `stages_of` cuts the forward pass. 0 if it does not support the architecture."""
    heads: int
    """The number of attention heads. 0 unless the model is a ViT with a class token."""
    distilled: bool
    """Whether the model has a distillation token, as a distilled DeiT does."""
    dropped: MaskUnit | str
    """The token or window that `fill: drop` removes or, as text, the reason why the model cannot drop any."""
    local_share: float | None
    """The share of a windowed model's blocks that run once for all of an image's views. None for any other model."""
    mixes_windows: bool = False
    """Whether a windowed model mixes its tokens before splitting them, so that views cannot share a window's result."""

    @property
    def windowed(self) -> bool:
        """Whether the model is a ViT whose first blocks see one window of tokens at a time."""
        return self.local_share is not None

    def mask_unit(self, fill: MaskFill) -> MaskUnit:
        """Return the smallest area that a mask can hide: a pixel or, with `fill: drop`, one ViT token or window.

        Raises `NotApplicable` for `fill: drop` if the model cannot drop tokens.
        """
        if fill != "drop":
            return PIXELS
        if isinstance(self.dropped, str):
            raise NotApplicable(self.dropped)
        return self.dropped


def has_batch_norm(model: nn.Module) -> bool:
    """Return whether the model has any batch norm layer."""
    return any(isinstance(module, _BatchNorm) for module in model.modules())


def anatomy_of(model: nn.Module, image: Size) -> Anatomy:
    """Return a model's `Anatomy`: its parameter count, attention heads, whether it can drop tokens, and so on.

    `image` is the input's (height, width). The model is not run, so it needs no weights.
    """
    stages = stages_of(model)
    attentions = _attention_layers(model)
    try:
        dropped: MaskUnit | str = dropped_unit(model, image)
    except NotApplicable as cause:
        dropped = str(cause)
    local_share = None
    mixes_windows = False
    if isinstance(model, WindowedViT):
        mixes_windows = not model.keeps_windows_apart
        local_share = 0.0 if mixes_windows else model.local_blocks / len(model.blocks)
    return Anatomy(
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        batch_norm=has_batch_norm(model),
        sites=stages.sites if stages else 0,
        heads=attentions[-1].num_heads if attentions else 0,
        distilled=hasattr(model, "dist_token"),
        dropped=dropped,
        local_share=local_share,
        mixes_windows=mixes_windows,
    )
