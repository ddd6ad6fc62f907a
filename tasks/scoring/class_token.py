"""A ViT that classifies from its class token needs nothing else out of its last block."""

from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import Attention
from timm.models.deit import VisionTransformerDistilled
from timm.models.vision_transformer import Block, VisionTransformer
from torch import nn

from tasks.scoring.layers import linear


class PrefixOnlyBlock(nn.Module):
    """Tokens [B, N, D] to [B, prefix, D]: keys and values for all tokens, the rest for the prefix alone."""

    def __init__(self, block: Block, prefix: int) -> None:
        super().__init__()
        self.block: Any = block
        self.prefix = prefix

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        block, attention = self.block, self.block.attn
        normed = block.norm1(x)
        weight, bias = attention.qkv.weight, attention.qkv.bias
        width = len(weight) // 3
        query = linear(normed[:, : self.prefix].contiguous(), weight[:width], None if bias is None else bias[:width])
        key, value = linear(normed, weight[width:], None if bias is None else bias[width:]).chunk(2, dim=-1)
        query, key, value = (t.unflatten(-1, (attention.num_heads, -1)).transpose(1, 2) for t in (query, key, value))
        mixed = F.scaled_dot_product_attention(attention.q_norm(query), attention.k_norm(key), value)
        x = x[:, : self.prefix] + block.ls1(attention.proj(attention.norm(mixed.transpose(1, 2).flatten(2))))
        return x + block.ls2(block.mlp(block.norm2(x)))


def trim_last_block(model: Any) -> None:
    """Swap the last block in place, if the model is one whose head reads only prefix tokens."""
    if type(model) not in (VisionTransformer, VisionTransformerDistilled):
        return
    if model.global_pool != "token" or model.attn_pool is not None or not len(model.blocks):
        return
    last = model.blocks[-1]
    if type(last) is Block and type(last.attn) is Attention and getattr(last.attn, "gate", None) is None:
        model.blocks[-1] = PrefixOnlyBlock(last, model.num_prefix_tokens)
