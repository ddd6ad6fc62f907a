"""The two ways of pooling a ViT's tokens that converted models need, and that timm's ViT does not offer.

Each is switched on by one of the architecture's arguments. timm does not know those, so it refuses such a saved model
instead of loading it as another classifier.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

OWN_ARGUMENT_PREFIX = "masksweep_"
TOKEN_AND_MEAN = "masksweep_token_and_mean"
"""If true, the head reads the class token and the patches' mean side by side, as transformers' DINOv2 does."""
EMBEDDING = "masksweep_embedding"
"""If set, the head reads an embedding of length 1: the pooled tokens, projected to this width unless it is 0."""


class TokenAndMean(nn.Module):
    """Pools tokens [N, T, D] into the first token and the mean of the others, as [N, 2D]."""

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return torch.cat([tokens[:, 0], tokens[:, 1:].mean(dim=1)], dim=1)


class UnitEmbedding(nn.Module):
    """Projects features [N, D], if a width is given, and scales each row to length 1."""

    def __init__(self, features: int, width: int) -> None:
        super().__init__()
        self.projection = nn.Linear(features, width, bias=False) if width else nn.Identity()

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return F.normalize(self.projection(features), dim=-1)


def with_own_pooling(vit: Any, args: dict[str, Any]) -> nn.Module:
    """Change how a timm ViT pools its tokens, in place, if `args` has one of this module's arguments."""
    if args.get(TOKEN_AND_MEAN):
        vit.attn_pool = TokenAndMean()
        vit.global_pool = "map"  # timm's word for pooling by `attn_pool`
        vit.pool_include_prefix = True
        width = 2 * vit.embed_dim
    elif EMBEDDING in args:
        vit.fc_norm = UnitEmbedding(vit.embed_dim, args[EMBEDDING])
        width = args[EMBEDDING] or vit.embed_dim
    else:
        return vit  # type: ignore[no-any-return]
    if vit.num_classes:
        vit.head = nn.Linear(width, vit.num_classes)
    return vit  # type: ignore[no-any-return]
