"""An optimisation of a vision transformer's last block, which computes only the tokens that the head reads."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import Attention, DropPath, GluMlp, LayerScale, Mlp, RmsNorm, SwiGLU
from timm.models.deit import VisionTransformerDistilled
from timm.models.vision_transformer import Block, VisionTransformer
from torch import nn

from tasks.models.tokenwise_layers import keeps_tokens_apart
from tasks.models.windows import WindowedViT
from tasks.scoring.layers import linear

_TOKENWISE = (nn.Linear, nn.LayerNorm, nn.Identity, nn.Dropout, DropPath, GluMlp, LayerScale, Mlp, RmsNorm, SwiGLU)


class PrefixOnlyBlock(nn.Module):
    """A transformer block that outputs only the leading (class, distillation and register) tokens.

    It maps tokens [B, N, D] to [B, prefix, D]. Keys and values are computed for all tokens, and everything else for
    the prefix alone.
    """

    def __init__(self, block: Block, prefix: int) -> None:
        super().__init__()
        self.block: Any = block
        self.prefix = prefix

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        block = self.block
        attention = block.attn
        normed = block.norm1(x)
        weight, bias = attention.qkv.weight, attention.qkv.bias
        width = len(weight) // 3
        query = linear(normed[:, : self.prefix].contiguous(), weight[:width], None if bias is None else bias[:width])
        key, value = linear(normed, weight[width:], None if bias is None else bias[width:]).chunk(2, dim=-1)
        query, key, value = (t.unflatten(-1, (attention.num_heads, -1)).transpose(1, 2) for t in (query, key, value))
        attended = F.scaled_dot_product_attention(attention.q_norm(query), attention.k_norm(key), value)
        x = x[:, : self.prefix] + block.ls1(attention.proj(attention.norm(attended.transpose(1, 2).flatten(2))))
        return x + block.ls2(block.mlp(block.norm2(x)))


def looks_tokenwise(module: nn.Module) -> bool:
    """Return whether all of a module's layers are, or derive from, classes that treat each token separately.

    A subclass may still mix tokens, so never use this result to decide that an optimisation is safe.
    """
    return all(isinstance(part, _TOKENWISE) or _is_activation(part) for part in module.modules())


def _is_activation(module: nn.Module) -> bool:
    return type(module).__module__.startswith("timm.layers.activations") or type(module) in (nn.GELU, nn.ReLU, nn.SiLU)


def trim_last_block(model: Any, is_tokenwise: Callable[[nn.Module], bool] = keeps_tokens_apart) -> bool:
    """Make a vision transformer's last block skip the tokens that its head ignores, and return whether that was done.

    The model is changed in place, and only if its head reads the prefix tokens alone and nothing in the block but
    attention mixes tokens.
    """
    if type(model) not in (VisionTransformer, VisionTransformerDistilled, WindowedViT):
        return False
    if model.global_pool != "token" or model.attn_pool is not None or not len(model.blocks):
        return False
    last = model.blocks[-1]
    if type(last) is not Block:
        return False
    attention = last.attn
    if type(attention) is not Attention or type(attention.qkv) is not nn.Linear:
        return False
    parts = [*attention.children(), *(part for part in last.children() if part is not attention), model.norm]
    standard_attention = getattr(attention, "gate", None) is None and attention.scale == attention.head_dim**-0.5
    if not standard_attention or not all(map(is_tokenwise, parts)):
        return False
    model.blocks[-1] = PrefixOnlyBlock(last, model.num_prefix_tokens)
    return True
