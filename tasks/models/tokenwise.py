"""Which layers treat each token by itself. They are known by their exact class, since a subclass may do anything."""

from timm import layers
from torch import nn

_ELEMENTWISE = (
    *(nn.Identity, nn.Dropout, nn.GELU, nn.ReLU, nn.SiLU, nn.Sigmoid, nn.Tanh, nn.Mish, nn.Hardswish),
    *(layers.DropPath, layers.GELU, layers.GELUTanh, layers.QuickGELU, layers.Sigmoid, layers.Swish, layers.Mish),
)
_OVER_FEATURES = (nn.Linear, layers.LayerScale, layers.Mlp, layers.GluMlp, layers.SwiGLU)
_NORMS = (nn.LayerNorm, nn.RMSNorm, layers.LayerNorm, layers.RmsNorm)


def keeps_tokens_apart(module: nn.Module) -> bool:
    """Whether, of tokens [B, N, D], each one that comes out depends only on the one that went in at its place."""
    return all(map(_is_tokenwise, module.modules()))


def _is_tokenwise(layer: nn.Module) -> bool:
    if type(layer) in _NORMS:
        return len(layer.normalized_shape) == 1  # type: ignore[arg-type]
    if type(layer) is layers.GluMlp:
        return layer.chunk_dim == -1
    return type(layer) in (*_ELEMENTWISE, *_OVER_FEATURES)
