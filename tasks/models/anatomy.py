"""Where a model's blocks and attention are, found from outside without changing its code."""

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
    """The forward pass cut at the sites: `parts[:k]` leads up to site k, counted from 1."""

    parts: list[list[Layer]]
    layout: Literal["tokens", "channels_last", "channels_first"]
    prefix_tokens: int = 0

    @property
    def sites(self) -> int:
        return len(self.parts) - 1

    def run(self, x: torch.Tensor, start: int, stop: int | None = None) -> torch.Tensor:
        """From site `start` (0 is the image) to site `stop`, or to the logits."""
        for part in self.parts[start:stop]:
            for layer in part:
                x = layer(x)
        return x


def stages_of(model: Any) -> Stages | None:
    """A transformer's sites are its blocks' inputs; a CNN's are its stages' inputs and the final pooling's."""
    if isinstance(model, WindowedViT):
        return None
    if isinstance(model, VisionTransformer):
        parts: list[list[Any]] = [[model.patch_embed, model._pos_embed, model.patch_drop, model.norm_pre]]
        parts += [[block] for block in model.blocks]
        parts[-1] += [model.norm, model.forward_head]
        return Stages(parts, "tokens", model.num_prefix_tokens)
    stem: list[Any]
    stages: list[Any]
    last: list[Any]
    if isinstance(model, SwinTransformer):
        parts, stages = [[model.patch_embed]], list(model.layers)
        for stage in stages:
            parts[-1].append(stage.downsample)
            parts += [[block] for block in stage.blocks]
        parts[-1] += [model.norm, model.forward_head]
        return Stages(parts, "channels_last")
    if isinstance(model, ResNet):
        stem, last = [model.conv1, model.bn1, model.act1, model.maxpool], []
        stages = [stage for name, stage in model.named_children() if name.startswith("layer")]
    elif isinstance(model, RegNet):
        stem, last = [model.stem], [model.final_conv]
        stages = [stage for name, stage in model.named_children() if name[0] == "s" and name[1:].isdigit()]
    elif isinstance(model, ConvNeXt | ResNetV2):
        stem, stages = [model.stem], list(model.stages)
        last = [model.norm_pre if isinstance(model, ConvNeXt) else model.norm]
    else:
        return None
    parts = [stem] + [[stage] for stage in stages] + [[model.forward_head]]
    parts[-2] += last
    return Stages(parts, "channels_first")


def _attentions(model: Any) -> list[Any]:
    if not isinstance(model, VisionTransformer) or isinstance(model, WindowedViT) or model.cls_token is None:
        return []
    found = [getattr(block, "attn", None) for block in model.blocks]
    return found if all(type(attention) is Attention for attention in found) else []


@contextmanager
def recorded_attention(model: Any, token: int = 0, last_only: bool = False) -> Iterator[list[torch.Tensor]]:
    """Collects one prefix token's attention to the patches, [N, heads, h, w], for each block as it runs.

    Fused attention never forms its weights, so this one row is computed again from the layer's input.
    """
    maps: list[torch.Tensor] = []

    def record(attention: Any, inputs: tuple[torch.Tensor, ...]) -> None:
        query, key, _ = attention.qkv(inputs[0]).unflatten(-1, (3, attention.num_heads, -1)).permute(2, 0, 3, 1, 4)
        query, key = attention.q_norm(query[:, :, token : token + 1]), attention.k_norm(key)
        with half_precision(key.device, enabled=False):  # the unscaled product can overflow float16
            scores = query.float() @ key.float().transpose(2, 3)
        weights = (scores[:, :, 0] * attention.scale).softmax(dim=-1)
        maps.append(weights[..., model.num_prefix_tokens :].unflatten(-1, model.patch_embed.grid_size))

    watched = _attentions(model)[-1:] if last_only else _attentions(model)
    hooks = [attention.register_forward_pre_hook(record) for attention in watched]
    try:
        yield maps
    finally:
        for hook in hooks:
            hook.remove()


@dataclass(frozen=True)
class Anatomy:
    parameters: int
    batch_norm: bool
    sites: int
    """0 if `feature_drop` does not know the architecture."""
    heads: int
    """0 unless the model is a ViT with a class token."""
    distilled: bool
    dropped: MaskUnit | str
    """What `fill: drop` removes, or why the model cannot drop anything."""
    local_share: float | None
    """The share of a windowed model's blocks that run once for all of an image's views. None for any other model."""
    mixes_windows: bool = False
    """It is a windowed model that mixes its tokens before it splits them, so that no two views can share a window."""

    @property
    def windowed(self) -> bool:
        return self.local_share is not None

    def mask_unit(self, fill: MaskFill) -> MaskUnit:
        """Raises `NotApplicable` if the model cannot take that fill."""
        if fill != "drop":
            return PIXELS
        if isinstance(self.dropped, str):
            raise NotApplicable(self.dropped)
        return self.dropped


def has_batch_norm(model: nn.Module) -> bool:
    return any(isinstance(module, _BatchNorm) for module in model.modules())


def anatomy_of(model: nn.Module, image: Size) -> Anatomy:
    stages, attentions = stages_of(model), _attentions(model)
    try:
        dropped: MaskUnit | str = dropped_unit(model, image)
    except NotApplicable as cause:
        dropped = str(cause)
    local_share, mixes_windows = None, False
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
